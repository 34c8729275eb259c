"""Rows tokenised as training needs them, pass after pass, from a place that a checkpoint can record."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset

from recipes.data.encoders import Encoder
from recipes.data.prepare import chunks, encode_chunk, kept_rows
from recipes.data.report import RowCounts
from recipes.data.rows import Record
from recipes.data.selection import Item, Selection

_ROWS_BEFORE_JUDGING = 200  # the share of dropped rows means little sooner


@dataclass
class Mark:
    """The start of a chunk. Reading on from it needs the rows before it parsed again, but not tokenised."""

    examples: int = 0
    pass_number: int = 0
    chunk: int = 0
    tally: RowCounts = field(default_factory=RowCounts)
    shared_keys: set[int] = field(default_factory=set)


@dataclass(eq=False)
class RowStream(IterableDataset):
    selection: Selection
    encoder: Encoder
    buffer_size: int
    skip_bad_rows: bool
    max_dropped_fraction: float
    eval_keys: set[int]
    arrange: Callable[[list[Record]], Iterable[Record]]  # from a chunk's examples to the trainer's rows

    def __post_init__(self) -> None:
        self.latest = Mark()  # its counts cover the first pass, as far as that has been read
        self._marks: deque[Mark] = deque([Mark()], maxlen=64)  # the loader reads a little ahead of training
        self._start = 0

    def __iter__(self) -> Iterator[Record]:
        start, self._start = self._start, 0
        mark = self.latest = copy.deepcopy(self._mark_before(start))
        self._marks.clear()
        for mark.pass_number in count(mark.pass_number):  # noqa: B020
            is_first = mark.pass_number == 0
            items = self._shuffled(self.selection.items(mark.tally.notes), mark.pass_number)
            for chunk in islice(chunks(items), mark.chunk, None):
                self._marks.append(copy.deepcopy(mark))
                examples = self._examples(chunk, mark if is_first else Mark())
                if mark.tally.read >= _ROWS_BEFORE_JUDGING:
                    mark.tally.check("train", self.max_dropped_fraction)
                for record in self.arrange(examples) if examples else ():
                    mark.examples += 1
                    if mark.examples > start:
                        yield record
                mark.chunk += 1
            mark.tally.check("train", self.max_dropped_fraction)
            mark.chunk = 0

    def in_file_order(self) -> Iterator[Record]:
        """One pass without shuffling or packing. The counts follow it in `latest`."""
        mark = self.latest = Mark()
        for chunk in chunks(self.selection.items(mark.tally.notes)):
            yield from self._examples(chunk, mark)

    def skip_to(self, examples: int) -> None:
        self._start = examples

    def position(self, examples: int) -> dict[str, Any]:
        mark = self._mark_before(examples)
        return vars(mark) | {"tally": mark.tally.to_json(), "shared_keys": sorted(mark.shared_keys)}

    def restore(self, position: dict[str, Any]) -> None:
        parts: dict[str, Any] = {
            "tally": RowCounts.from_json(position["tally"]),
            "shared_keys": set(position["shared_keys"]),
        }
        self._marks.append(mark := Mark(**position | parts))
        if mark.tally.read >= self.latest.tally.read:  # a run resumed at its last step reads no further
            self.latest = mark

    def _mark_before(self, examples: int) -> Mark:
        return next((mark for mark in reversed(self._marks) if examples and mark.examples <= examples), Mark())

    def _examples(self, chunk: list[Item], counts: Mark) -> list[Record]:
        rows = list(kept_rows(chunk, encode_chunk(self.encoder, chunk), counts.tally, self.skip_bad_rows))
        counts.shared_keys |= {example.prompt_key() for _, example, _ in rows} & self.eval_keys
        examples = list(self.encoder.assemble(record for *_, record in rows))
        counts.tally.examples += len(examples)
        return examples

    def _shuffled(self, items: Iterator[Item], pass_number: int) -> Iterator[Item]:
        draw = random.Random(f"{self.selection.seed} {pass_number}")
        buffer = list(islice(items, max(self.buffer_size, 1)))
        for item in items:
            index = draw.randrange(len(buffer))
            yield buffer[index]
            buffer[index] = item
        draw.shuffle(buffer)
        yield from buffer
