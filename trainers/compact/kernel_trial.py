"""Check the fast path's attention kernel on this machine, forward and backward, on random inputs.

This needs no weights, so it can run before a model is loaded. It is also the only check of gradients for a sharded
model, whose backward pass can't be run outside a training step.
"""

import torch
import torch.nn.functional as F
from transformers import PreTrainedConfig

from trainers.compact.attention import attend_over_flat_row
from trainers.compact.layout import Layout, find_layout
from trainers.compact.support import head_sizes
from trainers.compact.trial import (
    FLOAT32_TOLERANCE,
    describe_error,
    gradient_mode,
    has_full_precision,
    relative_error,
    trial_batches,
)

# This is a relative error. Rounding to bf16 makes about 0.005.
_HALF_PRECISION_TOLERANCE = 0.03
_TRIAL_WINDOW = 4  # A sliding window must be shorter than the trial's rows to have any effect.
_RESULTS = ("outputs", "gradients of the queries", "gradients of the keys", "gradients of the values")


@gradient_mode(is_enabled=True)
def kernel_mismatch_reason(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return how the kernel differs from PyTorch's attention for this model's heads, or None if the two agree."""
    tolerance = FLOAT32_TOLERANCE if has_full_precision(device, dtype) else _HALF_PRECISION_TOLERANCE
    windows = (None, _TRIAL_WINDOW) if getattr(config, "sliding_window", None) else (None,)
    for input_ids, is_real in trial_batches(config.vocab_size, device):
        for window in windows:
            try:
                errors = _relative_errors(config, input_ids, is_real, window, dtype)
            except Exception as error:  # A build of PyTorch or a driver may lack the kernel, and fail in any way.
                return f"its attention kernel fails on this machine ({describe_error(error)})"
            for name, error_size in zip(_RESULTS, errors, strict=True):
                if not error_size <= tolerance:  # Unlike `>`, this holds for NaN too.
                    return (
                        f"its attention kernel gives wrong {name} on this machine (they differ from PyTorch's by "
                        f"{error_size:.1%}, and {tolerance:.1%} is allowed)"
                    )
    return None


def _relative_errors(
    config: PreTrainedConfig, input_ids: torch.Tensor, is_real: torch.Tensor, window: int | None, dtype: torch.dtype
) -> list[float]:
    """Attend over one batch in both ways, and return the kernel's relative error in each of `_RESULTS`."""
    layout = find_layout(input_ids, is_real)
    assert layout is not None
    generator = torch.Generator().manual_seed(0)

    def random_states(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(input_ids.device, dtype)

    tokens = layout.input_ids.numel()
    query_heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or query_heads
    key_size, value_size = head_sizes(config)
    query = random_states(query_heads, tokens, key_size).requires_grad_()
    key = random_states(key_heads, tokens, key_size).requires_grad_()
    value = random_states(key_heads, tokens, value_size).requires_grad_()
    output_grad = random_states(int(is_real.sum()), query_heads * value_size).float()

    def output_and_gradients(batch_output: torch.Tensor) -> list[torch.Tensor]:
        output = batch_output[is_real].float()
        return [output.detach(), *torch.autograd.grad(output, (query, key, value), output_grad)]

    flat_output = attend_over_flat_row(query, key, value, layout, key_size**-0.5, window)
    actual = output_and_gradients(layout.to_batch_shape(flat_output.flatten(1)[None]))
    expected = output_and_gradients(_attend_in_padded_batch(query, key, value, layout, window))
    return [relative_error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)]


def _attend_in_padded_batch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, window: int | None
) -> torch.Tensor:
    """Copy a flat row's states into the batch's shape, and return SDPA's float32 output as (rows, length, width)."""

    def in_batch_shape(states: torch.Tensor) -> torch.Tensor:
        for_each_query_head = states.float().repeat_interleave(len(query) // len(states), 0)
        by_token = for_each_query_head.transpose(0, 1).flatten(1)
        return layout.to_batch_shape(by_token[None]).unflatten(2, (len(query), -1)).transpose(1, 2)

    queries = in_batch_shape(query)
    length = queries.shape[2]
    is_visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    if window:
        is_visible = is_visible.triu(1 - window)
    output = F.scaled_dot_product_attention(queries, in_batch_shape(key), in_batch_shape(value), is_visible)
    return output.transpose(1, 2).flatten(2)
