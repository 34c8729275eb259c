"""Causal attention over the flat row of `layout.py`: each branch attends to its own sequence, and to no other.

`flat_row_attention` is registered with transformers, whose layers then call it in place of SDPA. It chooses a kernel:

    varlen_attention       on an Ampere or newer GPU in half precision, without dropout
    block_attention        on a CPU, without dropout (see `blocks.py`)
    attention_by_branch    in all other cases

Each kernel takes queries, keys and values as (heads, tokens, head_dim), and returns (tokens, heads, head_dim).
"""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from trainers.compact.blocks import block_attention
from trainers.compact.layout import Branch, Layout

FLAT_ROW_ATTENTION = "recipes_compact"  # The value of `config._attn_implementation` that selects `flat_row_attention`.
MAX_FLASH_HEAD_DIM = 256


class AttentionLayer(Protocol):
    """One of transformers' attention modules, which passes itself to the attention function that it calls."""

    layer_idx: int


class UnsupportedAttention(Exception):
    """The model's attention has a feature that this package's attention functions lack. The text says which."""


def check_attention_is_supported(module: AttentionLayer, kwargs: Mapping[str, object]) -> None:
    """Raise `UnsupportedAttention` unless a layer asks for plain causal attention, with or without a sliding window.

    `kwargs` are the extra arguments that the layer passed to its attention function.
    """
    has_attention_sinks = kwargs.get("s_aux") is not None
    if kwargs.get("softcap") or has_attention_sinks or kwargs.get("position_bias") is not None:
        raise UnsupportedAttention("the model's attention scores are capped or have a bias added")
    if not getattr(module, "is_causal", True):
        raise UnsupportedAttention("the model's attention is not causal")
    if "sliding_window" not in kwargs:
        config = getattr(module, "config", None)
        if getattr(config, "sliding_window", None):
            raise UnsupportedAttention("the model applies its sliding window through an attention mask")


def flat_row_attention(
    module: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    compact_layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Compute a layer's attention over the flat row that `compact_layout` describes, with the device's best kernel.

    As transformers' `AttentionInterface` requires, the inputs are (1, heads, tokens, head_dim), and the result is the
    output as (1, tokens, heads, head_dim), with None in place of the attention weights.
    """
    if compact_layout is None or attention_mask is not None:
        raise UnsupportedAttention("the model's layers build their own attention masks")
    check_attention_is_supported(module, kwargs)

    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    # The backward pass of a squeeze is a view, whereas that of `query[0]` would fill and copy a tensor.
    query = query.squeeze(0).to(dtype)
    key = key.squeeze(0).to(dtype)
    value = value.squeeze(0).to(dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = attend_over_flat_row(query, key, value, compact_layout, scale, kwargs.get("sliding_window"), dropout)
    return output.unsqueeze(0), None


AttentionInterface.register(FLAT_ROW_ATTENTION, flat_row_attention)


def attend_over_flat_row(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Compute attention over a flat row with the kernel that suits the inputs' device, dtype and head size."""
    suits_flash_kernel = query.dtype in layout.flash_dtypes and query.shape[-1] == value.shape[-1] <= MAX_FLASH_HEAD_DIM
    if suits_flash_kernel and not dropout:
        return varlen_attention(query, key, value, layout, scale, window)
    if query.device.type == "cpu" and not dropout:
        return block_attention(query, key, value, layout, scale, window)
    return attention_by_branch(query, key, value, layout, scale, window, dropout)


def varlen_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, scale: float, window: int | None
) -> torch.Tensor:
    """Compute attention over a whole flat row with one call of PyTorch's variable-length flash kernel.

    The inputs are (heads, tokens, head_dim), and the result is (tokens, heads, head_dim). A branch's queries are the
    last tokens of its sequence. That suits the kernel, which aligns its causal mask with the end of the keys.
    """
    query = query.transpose(0, 1)
    key = key.transpose(0, 1)
    value = value.transpose(0, 1)
    if layout.has_shared_tokens:  # The kernel needs a copy of a shared prefix's keys and values for each branch.
        key = key.index_select(0, layout.key_indices)
        value = value.index_select(0, layout.key_indices)

    # `torch.nn.attention.varlen.varlen_attn` makes this same call, but runs more Python in both passes of every layer.
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        layout.query_offsets,
        layout.key_offsets,
        layout.max_query_length,
        layout.max_key_length,
        dropout_p=0.0,
        is_causal=not window,  # A sliding window is causal already, since its right size is zero.
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else -1,
        window_size_right=0,
    )
    return output


@torch.compiler.disable  # The loop differs for each batch, so it would be compiled again each time.
def attention_by_branch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Compute attention over a flat row with one SDPA call for each branch. This works with any device and dropout.

    The inputs are (heads, tokens, head_dim) in any precision, and the result is (tokens, heads, head_dim).
    """
    key_indices = layout.key_indices.to(key.device)
    query_heads_per_key_head = len(query) // len(key)

    def gather_for_each_branch(states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for_all_heads = states.index_select(1, key_indices).repeat_interleave(query_heads_per_key_head, 0)
        return for_all_heads[None].split(layout.key_lengths, 2)

    keys = gather_for_each_branch(key)
    values = gather_for_each_branch(value)
    queries = query[None].split([branch.length for branch in layout.branches], 2)

    outputs = []
    for branch, branch_query, branch_key, branch_value in zip(layout.branches, queries, keys, values, strict=True):
        mask = _branch_mask(branch, window, branch_query)
        output = F.scaled_dot_product_attention(branch_query, branch_key, branch_value, mask, dropout, scale=scale)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _branch_mask(branch: Branch, window: int | None, query: torch.Tensor) -> torch.Tensor:
    """Return SDPA's causal mask for a branch, whose queries are the last tokens of its sequence, within `window`."""
    num_keys = branch.prefix_length + branch.length
    is_within_window = not window or num_keys <= window
    if is_within_window and query.device.type == "cuda":  # CUDA's kernels apply this mask without building it.
        return causal_lower_right(branch.length, num_keys)
    causal = query.new_ones(branch.length, num_keys, dtype=torch.bool).tril(branch.prefix_length)
    return causal.triu(branch.prefix_length - window + 1) if window else causal
