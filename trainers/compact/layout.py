"""Lay the distinct token prefixes of a padded or packed batch out as one flat row.

batch            flat row   a b c d x y      The second row shares "a b", so its branch is "x y".
a b c d          positions  0 1 2 3 2 3
a b x y          paths      0 1 2 3 | 0 1 4 5    (what each branch attends to, as places in the flat row)
"""

from typing import NamedTuple

import numpy as np
import torch


class Branch(NamedTuple):
    """The tokens of one sequence that no earlier sequence shares."""

    start: int  # in the flat row
    length: int
    shared: int  # tokens before them, which an earlier branch holds


class Layout:
    """Index tensors between a batch and its flat row. They are built on the host, so layers never wait for it."""

    def __init__(self, input_ids: torch.Tensor, spans: list[tuple[int, int]]) -> None:
        tokens = input_ids.cpu().numpy().reshape(-1)
        flat_index = np.zeros_like(tokens)
        self.branches: list[Branch] = []
        sources, positions, paths = [], [], []
        previous = path = tokens[:0]
        size = 0
        # In sorted order, the sequence that shares most with this one is the one before it.
        for start, stop in sorted(spans, key=lambda span: tokens[span[0] : span[1]].tobytes()):
            sequence = tokens[start:stop]
            shared = _shared_length(previous, sequence)
            length = len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(size, size + length)])
            flat_index[start:stop] = path
            if length:
                self.branches.append(Branch(size, length, shared))
                sources.append(np.arange(start + shared, stop))
                positions.append(np.arange(shared, len(sequence)))
                paths.append(path)
            previous, size = sequence, size + length

        def on_device(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(input_ids.device)

        self.input_ids = on_device(tokens[np.concatenate(sources)])[None]
        self.position_ids = on_device(np.concatenate(positions))[None]
        # For each branch in turn, the flat index of every token that it sees.
        self.paths = on_device(np.concatenate(paths))
        self.path_lengths = [len(path) for path in paths]
        # Where each branch starts in the flat row, and each path in `paths`, as flash attention takes them.
        self.branch_offsets = on_device(np.array([*(branch.start for branch in self.branches), size], np.int32))
        self.path_offsets = on_device(np.cumsum([0, *self.path_lengths], dtype=np.int32))
        self._flat_index = on_device(flat_index)
        self._batch_shape = input_ids.shape

    def restore(self, flat: torch.Tensor) -> torch.Tensor:
        """From 1 x tokens x width to the batch's shape. Padding gets the first token's values; no loss reads them."""
        return flat[0].index_select(0, self._flat_index.to(flat.device)).view(*self._batch_shape, -1)


def find_layout(
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    labels: torch.Tensor | None = None,
    left_padded: bool = False,
) -> Layout | None:
    """The layout of a right-padded or packed batch, and None for any other.

    With `left_padded` a row may start with padding too. Its positions count from its first token, as in `generate`.
    """
    rows, width = input_ids.shape
    columns = np.broadcast_to(np.arange(width), (rows, width))
    positions = columns if position_ids is None else np.broadcast_to(position_ids.cpu().numpy(), (rows, width))
    if attention_mask is not None:
        if attention_mask.shape != input_ids.shape:
            return None
        real = attention_mask.cpu().numpy().astype(bool)
        first = real.argmax(1) if left_padded else np.zeros(rows, int)
        stop = first + real.sum(1)
        if (real != ((first[:, None] <= columns) & (columns < stop[:, None]))).any():
            return None
        if (positions != columns)[real].any():
            return None
        spans = [(int(row * width + first[row]), int(row * width + stop[row])) for row in np.flatnonzero(real.any(1))]
    else:
        if positions[:, 0].any() or ((np.diff(positions) != 1) & (positions[:, 1:] != 0)).any():
            return None
        starts = np.flatnonzero(positions == 0).tolist()
        spans = list(zip(starts, [*starts[1:], rows * width], strict=True))
    if labels is not None:
        # A packed row's padding looks like one more sequence; it shows by having nothing to predict.
        predicts = np.pad(labels.cpu().numpy()[:, 1:] != -100, ((0, 0), (0, 1))).reshape(-1)
        spans = [(start, stop) for start, stop in spans if predicts[start:stop].any()] or spans[:1]
    return Layout(input_ids, spans) if spans else None


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
