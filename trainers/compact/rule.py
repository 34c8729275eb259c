"""The one rule by which the recipes and `speed_up` decide whether to train on the fast path.

It needs no weights, so a run can apply it before it prints its plan. A model that passes must still pass the trial in
`trial.py`, once its weights are loaded.
"""

from collections.abc import Callable, Sequence

import torch
from peft import PeftModel
from transformers import PreTrainedModel, TrainingArguments

from trainers.compact.kernel_trial import kernel_mismatch_reason
from trainers.compact.positions import Positions, skipped_share
from trainers.compact.support import agreed_reason, slowdown_reason, unsupported_training_reason

# The share of a batch's positions that the fast path must skip to be used on a GPU. In the one measurement on a GPU, it
# was slower when it skipped 37%, and faster from 50% up.
_LEAST_SKIPPED_SHARE = 0.5


def why_no_fast_path(
    model: PreTrainedModel | PeftModel,
    args: TrainingArguments,
    weight_dtype: torch.dtype,
    sample_batches: Callable[[], Sequence[Positions]],
    chosen_attention: str | None,
    must_be_faster: bool = True,
) -> str | None:
    """Return why training should not use the fast path, or None if it should. All processes get the same verdict.

    Args:
        model: The model to train. It may be on the meta device.
        weight_dtype: The dtype that its weights are loaded in.
        sample_batches: Returns the positions of some typical batches. It is called only if they matter.
        chosen_attention: The `attn_implementation` that the user gave the model, if any.
        must_be_faster: Whether being slower is a reason too, and not only being inexact.
    """
    dtype = _compute_dtype(args, weight_dtype)
    reason = unsupported_training_reason(model, args, args.parallelism_config)
    if reason is None and must_be_faster and chosen_attention:
        # The fast path brings its own attention, which must not silently replace one that may be as fast.
        reason = f"attn_implementation is set to {chosen_attention}, which the fast path would replace"
    if reason is None and must_be_faster:
        reason = _why_not_faster(model, args.device, dtype, sample_batches)
    if reason is None:
        reason = kernel_mismatch_reason(model.config.get_text_config(), args.device, dtype)
    return agreed_reason(reason)


def _compute_dtype(args: TrainingArguments, weight_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which the model computes: that of mixed precision if it is on, or else the weights' own."""
    if args.bf16:
        return torch.bfloat16
    if args.fp16:
        return torch.float16
    return weight_dtype


def _why_not_faster(
    model: PreTrainedModel | PeftModel,
    device: torch.device,
    dtype: torch.dtype,
    sample_batches: Callable[[], Sequence[Positions]],
) -> str | None:
    """Return why the fast path isn't expected to be faster for this model, device and data, or None if it is."""
    reason = slowdown_reason(model, device, dtype)
    if reason or device.type == "cpu":
        return reason

    condition = f"on a GPU it is known to save time only if it skips {_LEAST_SKIPPED_SHARE:.0%} of a batch's positions"
    batches = sample_batches()
    if not batches:  # Only a trainer that was given to `speed_up` has no sample.
        return f"{condition}, and this trainer's batches can't be looked at in advance (force=True turns it on anyway)"
    share = skipped_share(batches)
    if share < _LEAST_SKIPPED_SHARE:
        return f"{condition}, and padding and shared prefixes are {max(share, 0):.0%} of them here"
    return None
