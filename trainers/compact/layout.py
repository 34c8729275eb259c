"""Lay out the distinct token prefixes of a padded or packed batch as one flat row.

    batch          flat row      a b c d x y
    a b c d        positions     0 1 2 3 2 3
    a b x y        key indices   0 1 2 3 | 0 1 4 5

A *branch* is the part of a sequence that no earlier sequence shares: here "a b c d", and then "x y". A branch attends
to its whole sequence, and the key indices say where in the flat row that sequence's tokens are.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from trainers.compact.inputs import IGNORED_LABEL

# Once any token is shared, the flash kernel needs a gather of keys and values in every layer. So with that kernel,
# prefixes are shared only if they make up at least this fraction of a batch's tokens.
_MIN_SHARED_FRACTION = 0.05
# A GPU selects its matrix kernels again for each new length, so there the flat row is padded to a multiple of this.
_LENGTH_MULTIPLE = 64
_AMPERE_CAPABILITY = (8, 0)


def flash_kernel_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """Return the dtypes that PyTorch's variable-length flash attention kernel supports on `device`.

    The result is empty unless the device is an Ampere GPU or a newer one.
    """
    has_kernel = device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE_CAPABILITY
    return (torch.bfloat16, torch.float16) if has_kernel else ()


class Span(NamedTuple):
    """Where one sequence's tokens are in `input_ids.flatten()`."""

    start: int
    stop: int


class Branch(NamedTuple):
    """The tokens of one sequence that no earlier sequence shares."""

    start: int  # The index of the branch's first token in the flat row.
    length: int
    prefix_length: int  # How many tokens of the sequence come before the branch. Earlier branches hold them.


class Layout:
    """A batch as one flat row without padding or repeated prefixes, with the indices that attention needs for it.

    The indices are built once on the host, so that a GPU never has to synchronise with the host inside a layer.
    """

    def __init__(self, input_ids: torch.Tensor, spans: list[Span]) -> None:
        """Lay out the sequences that `spans` locates in `input_ids`. All other tokens are left out."""
        self.flash_dtypes = flash_kernel_dtypes(input_ids.device)
        tokens = input_ids.cpu().numpy().reshape(-1)
        row = _build_flat_row(tokens, spans, has_flash_kernel=bool(self.flash_dtypes))

        def on_device(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(input_ids.device)

        self.branches = row.branches
        self.has_shared_tokens = row.has_shared_tokens
        self.input_ids = on_device(tokens[np.concatenate(row.batch_indices)])[None]
        self.position_ids = on_device(np.concatenate(row.positions))[None]

        # For each branch in turn, the flat index of every token that the branch attends to.
        self.key_indices = on_device(np.concatenate(row.key_indices))
        self.key_lengths = [len(indices) for indices in row.key_indices]

        # Where each branch starts in the flat row and in `key_indices`, in the form that flash attention takes.
        branch_starts = [branch.start for branch in self.branches]
        self.query_offsets = on_device(np.array([*branch_starts, row.length], np.int32))
        self.key_offsets = on_device(np.cumsum([0, *self.key_lengths], dtype=np.int32))
        self.max_query_length = max(branch.length for branch in self.branches)
        self.max_key_length = max(self.key_lengths)

        self._flat_indices = on_device(row.flat_indices)
        self.batch_shape = input_ids.shape

    def to_batch_shape(self, flat_states: torch.Tensor) -> torch.Tensor:
        """Copy the flat row's states, (1, tokens, width), into the original batch's shape, (batch, length, width).

        Padding positions get the states of the flat row's first token. No loss may read them.
        """
        states = flat_states.squeeze(0).index_select(0, self._flat_indices.to(flat_states.device))
        return states.view(*self.batch_shape, -1)


def find_layout(
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    labels: torch.Tensor | None = None,
    left_padded: bool = False,
) -> Layout | None:
    """Return the flat layout of a right-padded or packed batch, or None for any other kind of batch.

    With `left_padded`, a row may also start with padding. Its positions then count from its first real token, as in
    `generate`. With `labels`, the sequences that have no token to predict are left out.
    """
    spans = find_spans(input_ids, attention_mask, position_ids, left_padded)
    if not spans:
        return None
    if labels is not None:
        spans = _spans_with_labels(spans, labels)
    return Layout(input_ids, spans)


def flat_row_length(tokens: np.ndarray, spans: list[Span], device: torch.device) -> int:
    """Return how many positions a `Layout` on `device` would have for the sequences at `spans` in `tokens`."""
    return _build_flat_row(tokens, spans, has_flash_kernel=bool(flash_kernel_dtypes(device))).length


def find_spans(
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    left_padded: bool = False,
) -> list[Span] | None:
    """Return where each sequence of a padded or packed batch is, or None for any other kind of batch."""
    columns = np.broadcast_to(np.arange(input_ids.shape[1]), input_ids.shape)
    positions = columns
    if position_ids is not None:
        positions = np.broadcast_to(position_ids.cpu().numpy(), input_ids.shape)

    if attention_mask is None:
        return _packed_spans(positions)
    if attention_mask.shape == input_ids.shape:
        return _padded_spans(attention_mask, positions, columns, left_padded)
    return None


def _padded_spans(
    attention_mask: torch.Tensor, positions: np.ndarray, columns: np.ndarray, left_padded: bool
) -> list[Span] | None:
    """Return the span of the real tokens in each row of a padded batch, skipping rows that are all padding.

    Return None if a row has padding in an unexpected place, or if a token's position is not its column's number.
    """
    num_rows, width = attention_mask.shape
    is_real = attention_mask.cpu().numpy().astype(bool)
    starts = is_real.argmax(1) if left_padded else np.zeros(num_rows, int)
    stops = starts + is_real.sum(1)

    is_in_span = (starts[:, None] <= columns) & (columns < stops[:, None])
    if (is_real != is_in_span).any():
        return None
    if (positions != columns)[is_real].any():
        return None
    rows_with_tokens = np.flatnonzero(is_real.any(1))
    return [Span(int(row * width + starts[row]), int(row * width + stops[row])) for row in rows_with_tokens]


def _packed_spans(positions: np.ndarray) -> list[Span] | None:
    """Return the span of each sequence in a packed batch, where a new sequence starts at every position 0.

    Return None if a row doesn't start at position 0, or if positions don't count up by one within a sequence.
    """
    if positions[:, 0].any():
        return None
    is_jump = (np.diff(positions) != 1) & (positions[:, 1:] != 0)
    if is_jump.any():
        return None
    starts = np.flatnonzero(positions == 0).tolist()
    return [Span(start, stop) for start, stop in pairwise([*starts, positions.size])]


def _spans_with_labels(spans: list[Span], labels: torch.Tensor) -> list[Span]:
    """Return the spans in which some token predicts a label, or the first span alone if there is no such span.

    This removes the padding of a packed row, which looks like one more sequence but has nothing to predict.
    """
    next_token_has_label = labels.cpu().numpy()[:, 1:] != IGNORED_LABEL
    predicts_label = np.pad(next_token_has_label, ((0, 0), (0, 1))).reshape(-1)  # The last column predicts nothing.
    labelled_spans = [span for span in spans if predicts_label[span.start : span.stop].any()]
    return labelled_spans or spans[:1]


class _FlatRow:
    """The indices of a flat row while it is being built. Each list has one entry for each branch."""

    def __init__(self, tokens: np.ndarray) -> None:
        self.length = 0
        self.has_shared_tokens = False
        self.flat_indices = np.zeros_like(tokens)  # For each token of the batch, its index in the flat row.
        self.branches: list[Branch] = []
        self.batch_indices: list[np.ndarray] = []  # Where the branch's tokens are in the flattened batch.
        self.positions: list[np.ndarray] = []
        self.key_indices: list[np.ndarray] = []
        self._previous_key_indices = tokens[:0]

    def add_sequence(self, span: Span, prefix_length: int) -> None:
        """Append a sequence, without the first `prefix_length` tokens, which it shares with the previous sequence."""
        sequence_length = span.stop - span.start
        branch_length = sequence_length - prefix_length
        branch_indices = np.arange(self.length, self.length + branch_length)
        key_indices = np.concatenate([self._previous_key_indices[:prefix_length], branch_indices])
        self.flat_indices[span.start : span.stop] = key_indices
        self._previous_key_indices = key_indices
        if prefix_length:
            self.has_shared_tokens = True

        if branch_length:  # A duplicate of the previous sequence needs no branch.
            self.branches.append(Branch(self.length, branch_length, prefix_length))
            self.batch_indices.append(np.arange(span.start + prefix_length, span.stop))
            self.positions.append(np.arange(prefix_length, sequence_length))
            self.key_indices.append(key_indices)
            self.length += branch_length

    def add_filler(self, length: int, batch_index: int) -> None:
        """Pad the flat row with a branch whose outputs nothing reads. It repeats the batch's token at `batch_index`."""
        self.branches.append(Branch(self.length, length, prefix_length=0))
        self.batch_indices.append(np.full(length, batch_index))
        self.positions.append(np.zeros(length, int))
        self.key_indices.append(np.arange(self.length, self.length + length))
        self.length += length


def _build_flat_row(tokens: np.ndarray, spans: list[Span], has_flash_kernel: bool) -> _FlatRow:
    """Join the sequences that `spans` locates in `tokens` into one row, in which a shared prefix appears once."""
    # In sorted order, the earlier sequence that shares the longest prefix with a sequence is the one just before it.
    spans = sorted(spans, key=lambda span: tokens[span.start : span.stop].tobytes())
    sequences = [tokens[span.start : span.stop] for span in spans]
    prefix_lengths = [0, *(_common_prefix_length(previous, sequence) for previous, sequence in pairwise(sequences))]
    if has_flash_kernel and sum(prefix_lengths) < _MIN_SHARED_FRACTION * sum(map(len, sequences)):
        prefix_lengths = [0] * len(spans)

    row = _FlatRow(tokens)
    for span, prefix_length in zip(spans, prefix_lengths, strict=True):
        row.add_sequence(span, prefix_length)

    filler_length = -row.length % _LENGTH_MULTIPLE
    if has_flash_kernel and filler_length:
        row.add_filler(filler_length, batch_index=spans[0].start)
    return row


def _common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
