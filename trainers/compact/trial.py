"""Check that the fast path is exact for a model, by running a small batch with and without it."""

import torch
from transformers import PreTrainedModel

from trainers.compact.inputs import IGNORED_LABEL
from trainers.compact.path import Forward, ModelFastPath
from trainers.runtime.eval_mode import eval_mode
from trainers.runtime.processes import on_any_process, preserve_random_state

# What TRL's fused head can report for each token besides its log-probability.
_HEAD_STATISTICS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs")

# These are relative errors. In half precision, rounding alone makes a percent or two, and wrong attention makes tens.
_FP32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.08
_HALF_PRECISION_GENERATION_TOLERANCE = 0.05


def mismatch_reason(
    path: ModelFastPath, forward: Forward, pads_left: bool = False, checks_loss: bool = False
) -> str | None:
    """Run a small batch with and without the fast path, and return how the two differ, or None if they agree.

    All processes get the same verdict. This also sets `path.head_statistics` to what the model's own head reports.

    `forward` is the model as its trainer calls it, with any wrappers. `pads_left` adds a left-padded row to the batch.
    `checks_loss` is for a trainer that uses the model's own loss, which may have more terms than the fused head's.
    """
    is_fp32 = not path.is_mixed_precision and all(weight.dtype == torch.float32 for weight in path.model.parameters())
    tolerance = _FP32_TOLERANCE if is_fp32 else _HALF_PRECISION_TOLERANCE

    reason = None
    try:
        with eval_mode(path.model):
            difference = _relative_difference(path, forward, pads_left, checks_loss)
        is_close = difference < tolerance  # This is false for NaN too.
        if not is_close:
            reason = f"on a trial batch, the outputs differ from the unmodified model's by {difference:.1e} (relative)"
    except Exception as error:  # An untested kind of model may fail in any way, and can still use its original forward.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__

    if on_any_process(reason is not None):
        return reason or "on another process, a trial batch's outputs differ from the unmodified model's"
    return None


def _relative_difference(path: ModelFastPath, forward: Forward, pads_left: bool, checks_loss: bool) -> float:
    """Return the largest relative error that the fast path makes on the trial batch, and set `path.head_statistics`."""
    with preserve_random_state(), torch.no_grad(), path.autocast():
        expected = _run_trial_batch(path, forward, pads_left)
        if "log_probs" in expected:
            path.head_statistics = tuple(name for name in _HEAD_STATISTICS if name in expected)
        with path.active():
            actual = _run_trial_batch(path, forward, pads_left)

        compared: list[str] = [name for name in ("hidden", "log_probs") if name in expected]
        if checks_loss:
            expected["loss"] = _run_trial_batch(path, forward, pads_left, uses_fused_head=False)["loss"]
            compared.append("loss")
    return max(float((actual[name] - expected[name]).norm() / expected[name].norm()) for name in compared)


def _run_trial_batch(
    path: ModelFastPath, forward: Forward, pads_left: bool, uses_fused_head: bool = True
) -> dict[str, torch.Tensor]:
    """Return the model's outputs on the trial batch, and under "hidden" the last hidden states of its real tokens."""
    input_ids, is_real = _trial_batch(path.model, pads_left)
    inputs = {"input_ids": input_ids, "attention_mask": is_real.long(), "use_cache": False}
    has_lm_head = path.model.get_output_embeddings() is not None
    if has_lm_head:
        # A token can be predicted only from a real token before it.
        has_label = is_real & is_real.roll(1, 1)
        inputs["labels"] = input_ids.masked_fill(~has_label, IGNORED_LABEL)
        if uses_fused_head:
            inputs["fused_lm_head"] = True

    hidden_states: list[torch.Tensor] = []

    def record_hidden_states(_backbone: torch.nn.Module, _args: tuple, output: tuple[torch.Tensor, ...]) -> None:
        hidden_states.append(output[0][is_real].float())

    with path.backbone.register_forward_hook(record_hidden_states):
        output = forward(**inputs)
    return {"hidden": hidden_states[0], **output}


def _trial_batch(model: PreTrainedModel, pads_left: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ids and the boolean attention mask of three fixed rows: two share a prefix, and two are padded."""
    vocab_size = model.config.get_text_config().vocab_size
    input_ids = torch.randint(3, min(vocab_size, 1000), (3, 12), generator=torch.Generator().manual_seed(0))
    input_ids[1, :5] = input_ids[0, :5]

    lengths = torch.tensor([[12], [9], [6]])
    is_real = torch.arange(12) < lengths
    if pads_left:
        is_real[2, :2] = False

    device = next(model.parameters()).device
    return input_ids.to(device), is_real.to(device)


def logits_agree(model: PreTrainedModel, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether the logits of two trial generations are equal, as far as the model's precision allows."""
    is_fp32 = model.dtype == torch.float32 and not torch.is_autocast_enabled(model.device.type)
    tolerance = _FP32_TOLERANCE if is_fp32 else _HALF_PRECISION_GENERATION_TOLERANCE
    return bool((actual - expected).norm() < tolerance * expected.norm())
