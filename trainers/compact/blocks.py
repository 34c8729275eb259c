"""Attention over a flat row on a CPU, as plain matrix products over blocks of queries, which beat SDPA there.

The attention weights are computed again in the backward pass, so memory stays linear in the length. Each pass is one
custom operator, so that torch.compile doesn't trace its loops.

Inside the operators, queries are (key heads, tokens, query heads per key head, head_dim), and keys and values are
(key heads, tokens, head_dim).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from trainers.compact.cpu_linear import bmm
from trainers.compact.layout import Branch, Layout

_BLOCK_SIZE = 128  # The number of queries in a block.
# A block's keys are padded to a multiple of this. That halves the time of a bf16 softmax, and oneDNN has to compile
# kernels for fewer shapes. The padding lies in the future of all the block's queries, so the causal mask hides it.
_KEY_MULTIPLE = 32
_NO_WINDOW = 0

# Adding this to a block's scores for its own tokens hides each query's future. It broadcasts over the query heads.
_CAUSAL_BIAS = torch.full((_BLOCK_SIZE, _BLOCK_SIZE + _KEY_MULTIPLE), -torch.inf).triu(1)
_CAUSAL_BIAS_BY_DTYPE = {
    dtype: _CAUSAL_BIAS.to(dtype)[:, None] for dtype in (torch.float32, torch.bfloat16, torch.float16)
}


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None
) -> Tensor:
    """Compute causal attention over a flat row on a CPU, a block of queries at a time.

    The inputs are (heads, tokens, head_dim), and the result is (tokens, heads, head_dim).
    """
    # The query heads that share a key head are put side by side, so that one matrix product serves them all.
    query = (query * scale).unflatten(0, (len(key), -1)).transpose(1, 2).contiguous()
    output = _attention_forward(
        query, key, value, layout.key_indices, layout.query_offsets, layout.key_offsets, window or _NO_WINDOW
    )
    return output.transpose(0, 1).flatten(1, 2)


@torch.library.custom_op("recipes::block_attention", mutates_args=())
def _attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_indices: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    window: int,
) -> Tensor:
    """Return the attention output for queries that are scaled already. The indices and offsets are a `Layout`'s."""
    output = query.new_empty(*query.shape[:3], value.shape[-1])
    for branch, indices in _branches_with_key_indices(key_indices, query_offsets, key_offsets):
        keys = key.index_select(1, indices)
        values = value.index_select(1, indices)
        for block, visible, weights in _query_blocks(query, keys, branch, window):
            output[:, block] = bmm(weights, values[:, visible]).view_as(output[:, block])
    return output


@torch.library.custom_op("recipes::block_attention_backward", mutates_args=())
def _attention_backward(
    output_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_indices: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `_attention_forward`'s query, key and value, computing each block's weights again."""
    output_grad = output_grad.contiguous()
    query_grad = query.new_empty(query.shape)
    # These are sums over blocks and branches, so they are kept in fp32 until the end.
    key_grad = torch.zeros(key.shape)
    value_grad = torch.zeros(value.shape)

    for branch, indices in _branches_with_key_indices(key_indices, query_offsets, key_offsets):
        keys = key.index_select(1, indices)
        values = value.index_select(1, indices)
        branch_key_grad = torch.zeros(keys.shape)
        branch_value_grad = torch.zeros(values.shape)
        for block, visible, weights in _query_blocks(query, keys, branch, window):
            block_grad = output_grad[:, block].flatten(1, 2)
            weights_grad = bmm(block_grad, values[:, visible].mT)
            # Softmax's own backward kernel takes a single pass, and sums in fp32.
            scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            query_grad[:, block] = bmm(scores_grad, keys[:, visible]).view_as(query_grad[:, block])
            branch_key_grad[:, visible] += bmm(scores_grad.mT, query[:, block].flatten(1, 2))
            branch_value_grad[:, visible] += bmm(weights.mT, block_grad)
        key_grad.index_add_(1, indices, branch_key_grad)
        value_grad.index_add_(1, indices, branch_value_grad)
    return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype)


class _AutogradContext(FunctionCtx):
    """Declares, for type checkers, what the forward operator leaves for the backward pass."""

    saved_tensors: tuple[Tensor, ...]
    window: int


def _save_inputs_for_backward(ctx: _AutogradContext, inputs: tuple, output: Tensor) -> None:
    """Store the arguments of `_attention_forward` in `ctx`, for the backward pass."""
    *tensors, window = inputs
    ctx.save_for_backward(*tensors)
    ctx.window = window


def _input_gradients(ctx: _AutogradContext, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    """Return a gradient for each argument of `_attention_forward`. The indices, offsets and window have none."""
    query_grad, key_grad, value_grad = _attention_backward(output_grad, *ctx.saved_tensors, ctx.window)
    return query_grad, key_grad, value_grad, None, None, None, None


_attention_forward.register_autograd(_input_gradients, setup_context=_save_inputs_for_backward)


@_attention_forward.register_fake
def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    """Tell torch.compile the shape of the attention output, without computing it."""
    return query.new_empty(*query.shape[:3], value.shape[-1])


@_attention_backward.register_fake
def _fake_backward(output_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    """Tell torch.compile the shapes of the attention's gradients, without computing them."""
    return tuple(states.new_empty(states.shape) for states in (query, key, value))


def _branches_with_key_indices(
    key_indices: Tensor, query_offsets: Tensor, key_offsets: Tensor
) -> Iterator[tuple[Branch, Tensor]]:
    """Yield each branch of a flat row, with the flat indices of the tokens that it attends to, and some padding.

    The branches are rebuilt from these tensors because a custom operator can't take a `Layout` as an argument.
    """
    lengths = query_offsets.diff().tolist()
    key_lengths = key_offsets.diff().tolist()
    starts = query_offsets[:-1].tolist()
    for start, length, indices in zip(starts, lengths, key_indices.split(key_lengths), strict=True):
        padded_indices = F.pad(indices, (0, -len(indices) % _KEY_MULTIPLE))
        yield Branch(start, length, prefix_length=len(indices) - length), padded_indices


class _QueryBlock(NamedTuple):
    queries: slice  # Where the block is in the flat row.
    visible_keys: slice  # The part of the branch's keys that any query of the block attends to.
    weights: Tensor  # (key heads, queries * query heads per key head, visible keys)


def _query_blocks(query: Tensor, keys: Tensor, branch: Branch, window: int) -> Iterator[_QueryBlock]:
    """Split a branch's queries into blocks, and yield each block with its causal attention weights.

    `query` holds the whole flat row, and `keys` only the branch's own sequence. A `window` of 0 means no window.
    """
    sequence_length = branch.prefix_length + branch.length
    for start in range(0, branch.length, _BLOCK_SIZE):
        first_position = branch.prefix_length + start
        end_position = min(first_position + _BLOCK_SIZE, sequence_length)
        size = end_position - first_position
        block = slice(branch.start + start, branch.start + start + size)
        first_visible = max(0, first_position - window + 1) if window else 0
        visible = slice(first_visible, end_position + -end_position % _KEY_MULTIPLE)

        scores = bmm(query[:, block].flatten(1, 2), keys[:, visible].mT)
        scores_by_query = scores.unflatten(1, (size, -1))  # This is a view, so masking it masks `scores`.
        masked_keys = visible.stop - first_position
        scores_by_query[..., -masked_keys:] += _CAUSAL_BIAS_BY_DTYPE[scores.dtype][:size, :, :masked_keys]
        if window and end_position > window:
            query_positions = torch.arange(first_position, end_position)[:, None, None]
            distance = query_positions - torch.arange(visible.start, visible.stop)
            scores_by_query.masked_fill_(distance >= window, -torch.inf)
        yield _QueryBlock(block, visible, scores.softmax(-1))
