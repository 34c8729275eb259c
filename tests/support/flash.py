"""A stand-in on the CPU for PyTorch's variable-length flash kernel. Its autograd and shape rules are the real ones."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from trainers.compact import layout


def plain(query, key, value, query_offsets, key_offsets, max_q, max_k, scale, left, right):
    """The kernel's contract: each sequence alone, key heads shared in groups, the mask aligned at the end."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    query_lengths, key_lengths = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    assert (max_q, max_k) == (max(query_lengths), max(key_lengths))
    for q, k, v in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        visible = (behind >= -right) & (behind <= (left if left >= 0 else len(k)))
        yield q, k, v, (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -torch.inf).softmax(-1)


def forward(query, key, value, *sizes, scale, window_size_left, window_size_right):
    parts = plain(query, key, value, *sizes[:4], scale, window_size_left, window_size_right)
    output = torch.cat([torch.einsum("hqk,khd->qhd", weights, v) for _, _, v, weights in parts])
    unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)
    return torch.empty_like(query).copy_(output), torch.zeros(query.shape[1], len(query)), *unused


def backward(grad, query, key, value, _, __, *sizes, scale, window_size_left, window_size_right):
    found, parts = [], plain(query, key, value, *sizes[:4], scale, window_size_left, window_size_right)
    for (q, k, v, weights), own in zip(parts, grad.split(sizes[0].diff().tolist()), strict=True):
        by_weight = torch.einsum("qhd,khd->hqk", own, v)
        by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True)) * scale
        by_head = torch.einsum("hqk,qhd->khd", by_score, q), torch.einsum("hqk,qhd->khd", weights, own)
        grouped = (one.unflatten(1, (key.shape[1], -1)).sum(2) for one in by_head)
        found.append((torch.einsum("hqk,khd->qhd", by_score, k), *grouped))
    grads = map(torch.cat, zip(*found, strict=True))
    return tuple(torch.empty_like(states).copy_(one) for states, one in zip((query, key, value), grads, strict=True))


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_flash_attention_forward", forward, "CPU")
_LIBRARY.impl("_flash_attention_backward", backward, "CPU")


@contextmanager
def as_on_a_gpu():
    with patch.object(layout, "flash_kernel_dtypes", lambda _: (torch.float32,)):
        yield
