"""Check that the fast path is exact for a model on this machine, by running a few short rows with and without it.

The rows run on the model's own device and in its precision, without dropout. For a model that is trained, the
gradients are compared too. The weights, their `.grad` and the random state are left as they were.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from trainers.compact import layout
from trainers.compact.inputs import IGNORED_LABEL
from trainers.compact.path import Forward, ModelFastPath
from trainers.compact.support import agreed_reason
from trainers.runtime.processes import preserve_random_state

NamedWeights = Mapping[str, torch.Tensor]

# What TRL's fused head can report for each token besides its log-probability.
_HEAD_STATISTICS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
# The results that are compared, if the model has them, each with its name in a message.
_COMPARED = {
    "hidden": "hidden states",
    "log_probs": "log-probabilities",
    "loss": "losses",
    "gradients": "gradients",
    # Early in training these are far smaller than the others, among which an error in them would go unnoticed.
    "lora_a_gradients": "gradients of LoRA's A matrices",
}

# These are relative errors. In half precision, rounding alone makes a percent or two, and wrong attention makes tens.
FLOAT32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.08
_HALF_PRECISION_GENERATION_TOLERANCE = 0.05
# The backward pass magnifies the forward pass's rounding: to 5% for SmolLM2 in bf16, and to 14% with 8-bit weights.
_FLOAT32_GRADIENT_TOLERANCE = 0.01
_HALF_PRECISION_GRADIENT_TOLERANCE = 0.25

_ROW_LENGTHS = (12, 9, 6)
_SHARED_PREFIX_LENGTH = 5
_TRIAL_ADAPTER_STD = 0.01


def mismatch_reason(
    path: ModelFastPath,
    forward: Forward,
    pads_left: bool = False,
    checks_loss: bool = False,
    checks_gradients: bool = False,
) -> str | None:
    """Run the trial's rows with and without the fast path, and return how the two differ, or None if they agree.

    All processes get the same verdict. This also sets `path.head_statistics` to what the model's own head reports.

    Args:
        forward: The model as its trainer calls it, with any wrappers.
        pads_left: Pad one of the rows on the left too.
        checks_loss: The trainer uses the model's own loss, which may have more terms than the fused head's.
        checks_gradients: Also compare the gradients of the weights that are trained.
    """
    trained_weights = {}
    if checks_gradients:
        trained_weights = {name: weight for name, weight in path.model.named_parameters() if weight.requires_grad}
    trains = bool(trained_weights)
    adapters = _adapters_moved_from_zero(path.model) if trains else nullcontext()
    try:
        with _without_dropout(path.model, trains), preserve_random_state(), adapters, gradient_mode(trains):
            # Every batch is run even after a mismatch, since the other processes of a sharded model wait for this one.
            mismatches = list(_find_mismatches(path, forward, trained_weights, pads_left, checks_loss))
        reason = mismatches[0] if mismatches else None
    except Exception as error:  # An untested kind of model may fail in any way, and can still use its original forward.
        reason = describe_error(error)
    return agreed_reason(reason)


def _find_mismatches(
    path: ModelFastPath, forward: Forward, weights: NamedWeights, pads_left: bool, checks_loss: bool
) -> Iterator[str]:
    """Yield a description of each result that differs by more than its tolerance."""
    device = next(path.model.parameters()).device
    vocab_size = path.model.config.get_text_config().vocab_size
    for input_ids, is_real in trial_batches(vocab_size, device, pads_left):
        expected = _run_batch(path, forward, input_ids, is_real, {} if checks_loss else weights)
        if "log_probs" in expected and not path.keeps_own_head:
            path.head_statistics = tuple(name for name in _HEAD_STATISTICS if name in expected)
        if checks_loss:  # The loss and the gradients to match are those of the model's own forward.
            expected |= _run_batch(path, forward, input_ids, is_real, weights, uses_fused_head=False)
        with path.active():
            actual = _run_batch(path, forward, input_ids, is_real, weights)

        for name in [name for name in _COMPARED if name in expected]:
            error = relative_error(actual[name], expected[name])
            tolerance = _tolerance(path, name)
            if not error <= tolerance:  # Unlike `>`, this holds for NaN too.
                cause = "" if _is_in_float32(path) else " (some models magnify half precision's rounding that much)"
                yield (
                    f"its {_COMPARED[name]} on a trial batch differ from the unmodified model's by {error:.1%}, and "
                    f"{tolerance:.1%} is allowed{cause}"
                )


def _tolerance(path: ModelFastPath, result_name: str) -> float:
    """Return the relative error that rounding may cause in one of the compared results."""
    is_gradient = result_name.endswith("gradients")
    if _is_in_float32(path):
        return _FLOAT32_GRADIENT_TOLERANCE if is_gradient else FLOAT32_TOLERANCE
    return _HALF_PRECISION_GRADIENT_TOLERANCE if is_gradient else _HALF_PRECISION_TOLERANCE


def _is_in_float32(path: ModelFastPath) -> bool:
    has_float32_weights = all(has_full_precision(weight.device, weight.dtype) for weight in path.model.parameters())
    return has_float32_weights and not path.is_mixed_precision


def trial_batches(
    vocab_size: int, device: torch.device, pads_left: bool = False
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the ids and the boolean attention mask of each fixed trial batch.

    In the first, two rows share a prefix and a third doesn't. The flash kernel is called in another way if no row
    shares anything, so a device that has it gets such a batch too.
    """
    shape = (len(_ROW_LENGTHS), max(_ROW_LENGTHS))
    distinct_rows = torch.randint(3, min(vocab_size, 1000), shape, generator=torch.Generator().manual_seed(0))
    sharing_rows = distinct_rows.clone()
    sharing_rows[1, :_SHARED_PREFIX_LENGTH] = sharing_rows[0, :_SHARED_PREFIX_LENGTH]

    is_real = torch.arange(shape[1]) < torch.tensor(_ROW_LENGTHS)[:, None]
    if pads_left:
        is_real[-1, :2] = False

    yield sharing_rows.to(device), is_real.to(device)
    if layout.flash_kernel_dtypes(device):
        yield distinct_rows.to(device), is_real.to(device)


def _run_batch(
    path: ModelFastPath,
    forward: Forward,
    input_ids: torch.Tensor,
    is_real: torch.Tensor,
    weights: NamedWeights,
    uses_fused_head: bool = True,
) -> dict[str, torch.Tensor]:
    """Return the model's outputs, its real tokens' last states as "hidden", and the gradients of `weights`."""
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

    with path.backbone.register_forward_hook(record_hidden_states), path.autocast():
        output = forward(**inputs)
    results = {"hidden": hidden_states[0], **output}

    # The fast path changes no other head than an LM's, so a fixed random one can stand in for a model's own.
    loss = results["loss"] if "loss" in results else _random_projection(results["hidden"]).mean()
    if weights and loss.requires_grad:
        results |= _gradient_summaries(loss, weights)
    return {name: value.detach() for name, value in results.items() if torch.is_tensor(value)}


def _gradient_summaries(loss: torch.Tensor, weights: NamedWeights) -> dict[str, torch.Tensor]:
    """Return "gradients" and any "lora_a_gradients" as vectors, with one number for each row of each weight.

    The gradients themselves are freed at once, so the trial never holds more of them than a training step does. A
    random projection keeps relative errors as they are, on average.
    """
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True, materialize_grads=True)
    parts_by_result: dict[str, list[torch.Tensor]] = {}
    for name, gradient in zip(weights, gradients, strict=True):
        result_name = "lora_a_gradients" if ".lora_A." in name else "gradients"
        parts_by_result.setdefault(result_name, []).append(_random_projection(gradient))
    return {result_name: torch.cat(parts) for result_name, parts in parts_by_result.items()}


def _random_projection(values: torch.Tensor) -> torch.Tensor:
    """Multiply each row of a matrix by the same fixed random vector. Each number of a vector counts as one row."""
    rows = values.reshape(-1, values.shape[-1] if values.dim() > 1 else 1)
    direction = torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0))
    return (rows @ direction.to(rows.device, rows.dtype)).float()


@contextmanager
def _without_dropout(model: PreTrainedModel, trains: bool) -> Iterator[None]:
    """Switch every module's training flag off inside the block, and restore each one afterwards.

    `model.eval()` would also replace transformers' hub kernels for training with those for inference.
    """
    flags = {module: module.training for module in model.modules()}
    try:
        model.train(trains)  # This selects the hub kernels.
        for module in flags:
            module.training = False
        yield
    finally:
        model.train(flags[model])
        for module, flag in flags.items():
            module.training = flag


@contextmanager
def _adapters_moved_from_zero(model: PreTrainedModel) -> Iterator[None]:
    """Give a new LoRA adapter's B matrices small random values inside the block.

    They start as zeros, with which the adapter changes no output, and its A matrices get no gradient to compare.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    matrices = [matrix for layer in layers for matrix in layer.lora_B.parameters()]
    zero_matrices = [matrix.data for matrix in matrices if not matrix.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for matrix in zero_matrices:
            matrix.copy_(_TRIAL_ADAPTER_STD * torch.randn(matrix.shape, generator=generator))
        yield
    finally:
        for matrix in zero_matrices:
            matrix.zero_()


@contextmanager
def gradient_mode(is_enabled: bool) -> Iterator[None]:
    """Turn gradients on or off inside the block, even if the caller is in inference mode."""
    with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
        yield


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return `norm(actual - expected) / norm(expected)`, or 0 if the tensors are equal, even if they are all zeros."""
    difference = (actual.float() - expected.float()).norm()
    return float(difference / expected.float().norm()) if difference else 0.0


def has_full_precision(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether products in this dtype are exact to float32. With TF32, a GPU rounds their inputs."""
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return dtype == torch.float32 and not uses_tf32


def describe_error(error: Exception) -> str:
    """Return the first line of an error's message, to be used within a sentence."""
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def logits_agree(model: PreTrainedModel, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether the logits of two trial generations are equal, as far as the model's precision allows."""
    is_exact = has_full_precision(model.device, model.dtype) and not torch.is_autocast_enabled(model.device.type)
    tolerance = FLOAT32_TOLERANCE if is_exact else _HALF_PRECISION_GENERATION_TOLERANCE
    return relative_error(actual, expected) <= tolerance
