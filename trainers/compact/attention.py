"""Causal attention over a flat row: each branch's queries see the keys on its own path, and no others."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from trainers.compact.layout import Branch, Layout

IMPLEMENTATION = "recipes_compact"
_BLOCK = 128
# torch 2.11 takes grouped key heads as they are. Later releases want to be told.
_GROUPED_HEADS: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Unsupported(Exception):
    """The model's attention does something that this one doesn't."""


def compact_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    compact_layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if compact_layout is None or attention_mask is not None:
        raise Unsupported("its layers build their own attention masks")
    if any(kwargs.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise Unsupported("its attention scores are capped or biased")
    if not getattr(module, "is_causal", True):
        raise Unsupported("its attention is not causal")
    if "sliding_window" not in kwargs and getattr(getattr(module, "config", None), "sliding_window", None):
        raise Unsupported("its sliding window is applied through a mask")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states[0].to(dtype) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = kwargs.get("sliding_window")
    if device == "cpu" and not dropout:
        output = _BlockAttention.apply(query, key, value, compact_layout, scale, window)
    elif has_varlen_kernel(query.device, dtype) and not dropout and query.shape[-1] == value.shape[-1] <= 256:
        output = varlen_attention(query, key, value, compact_layout, scale, window)
    else:
        output = attention_by_branch(query, key, value, compact_layout, scale, window, dropout)
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, compact_attention)


def has_varlen_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """PyTorch's flash kernel needs half precision, and an Ampere GPU or a newer one."""
    return device.type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability(device) >= (8, 0)


def varlen_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, scale: float, window: int | None
) -> torch.Tensor:
    """One kernel call for the whole batch. Takes heads x tokens x width, gives tokens x heads x width.

    A branch's queries are the last tokens of its path, which is where the kernel aligns its causal mask.
    """
    query, key, value = (states.transpose(0, 1) for states in (query, key, value))
    if len(layout.paths) > len(key):  # some tokens are shared, and so lie on several paths
        key, value = key.index_select(0, layout.paths), value.index_select(0, layout.paths)
    output: Any = varlen_attn(
        query,
        key,
        value,
        layout.branch_offsets,
        layout.path_offsets,
        max(branch.length for branch in layout.branches),
        max(layout.path_lengths),
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        **_GROUPED_HEADS,
    )
    return output


def attention_by_branch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """The same with one call of SDPA a branch, for any device, precision and dropout."""
    paths, group = layout.paths.to(key.device), len(query) // len(key)
    keys, values = (
        states.index_select(1, paths).repeat_interleave(group, 0)[None].split(layout.path_lengths, 2)
        for states in (key, value)
    )
    queries = query[None].split([branch.length for branch in layout.branches], 2)
    outputs = []
    for branch, q, k, v in zip(layout.branches, queries, keys, values, strict=True):
        seen = branch.shared + branch.length
        mask: Any = causal_lower_right(branch.length, seen)
        if window and seen > window:
            mask = (
                q.new_ones(branch.length, seen, dtype=torch.bool)
                .tril(branch.shared)
                .triu(seen - branch.length - window + 1)
            )
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)[0].transpose(0, 1))
    return torch.cat(outputs)


class _BlockAttention(torch.autograd.Function):
    """Plain matrix products over blocks of queries, which on a CPU are faster than the fused kernel.

    The weights are computed again in the backward pass, so memory stays linear in the length.
    """

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, scale: float, window: int
    ) -> torch.Tensor:
        # Heads that share a key head lie side by side, so one product serves them all.
        query = (query * scale).unflatten(0, (len(key), -1)).transpose(1, 2).contiguous()
        output = query.new_empty(*query.shape[:3], value.shape[-1])
        for branch, path in zip(layout.branches, layout.paths.split(layout.path_lengths), strict=True):
            keys, values = key.index_select(1, path), value.index_select(1, path)
            for own, seen, weights in _block_weights(query, keys, branch, window):
                output[:, own] = torch.bmm(weights, values[:, seen]).view_as(output[:, own])
        ctx.save_for_backward(query, key, value)
        ctx.settings = layout, scale, window
        return output.transpose(0, 1).flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        layout, scale, window = ctx.settings
        grad = grad.unflatten(1, (len(key), -1)).transpose(0, 1).contiguous()
        query_grad = torch.empty_like(query)
        key_grad, value_grad = (torch.zeros(states.shape) for states in (key, value))
        for branch, path in zip(layout.branches, layout.paths.split(layout.path_lengths), strict=True):
            keys, values = key.index_select(1, path), value.index_select(1, path)
            keys_grad, values_grad = torch.zeros(keys.shape), torch.zeros(values.shape)
            for own, seen, weights in _block_weights(query, keys, branch, window):
                block_grad = grad[:, own].flatten(1, 2)
                weights_grad = torch.bmm(block_grad, values[:, seen].mT)
                # Softmax's own backward kernel: one pass, summed in fp32.
                scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
                query_grad[:, own] = torch.bmm(scores_grad, keys[:, seen]).view_as(query_grad[:, own])
                keys_grad[:, seen] += torch.bmm(scores_grad.mT, query[:, own].flatten(1, 2))
                values_grad[:, seen] += torch.bmm(weights.mT, block_grad)
            key_grad.index_add_(1, path, keys_grad)
            value_grad.index_add_(1, path, values_grad)
        query_grad = query_grad.mul_(scale).transpose(1, 2).flatten(0, 1)
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None, None, None


_FUTURE = torch.full((_BLOCK, _BLOCK), -torch.inf).triu(1)
_FUTURE_BY_DTYPE = {dtype: _FUTURE.to(dtype)[:, None] for dtype in (torch.float32, torch.bfloat16, torch.float16)}


def _block_weights(
    query: torch.Tensor, keys: torch.Tensor, branch: Branch, window: int | None
) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    """For each block of a branch: its place in the flat row, the keys that it sees, and its attention weights."""
    for offset in range(0, branch.length, _BLOCK):
        count = min(_BLOCK, branch.length - offset)
        first = branch.shared + offset
        own = slice(branch.start + offset, branch.start + offset + count)
        seen = slice(max(0, first - window + 1) if window else 0, first + count)
        scores = torch.bmm(query[:, own].flatten(1, 2), keys[:, seen].mT)
        by_query = scores.unflatten(1, (count, -1))
        by_query[..., -count:] += _FUTURE_BY_DTYPE[scores.dtype][:count, :, :count]
        if window and seen.stop > window:
            distance = torch.arange(first, seen.stop)[:, None, None] - torch.arange(seen.start, seen.stop)
            by_query.masked_fill_(distance >= window, -torch.inf)
        yield own, seen, scores.softmax(-1)
