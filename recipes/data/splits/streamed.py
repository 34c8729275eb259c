"""Rows tokenised as training needs them, pass after pass, from a position that a checkpoint can record."""

import copy
import json
import math
import random
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset
from torch.utils.data import IterableDataset

from recipes.config.arguments import DataArguments
from recipes.data.encode import chunks, digest, kept_examples
from recipes.data.formats.base import Format
from recipes.data.report import RowCounts
from recipes.data.selection import Selection
from recipes.data.splits.base import Split, packed, token_identity
from recipes.data.types import Example, Record
from trainers.runtime.console import notice

_ROWS_BEFORE_JUDGING = 200  # the share of dropped rows means little sooner
_SHARE = 10_000  # rows, as in the default buffer


@dataclass
class Position:
    """The start of a chunk. Reading on from it needs the rows before it parsed again, but not tokenised."""

    examples: int = 0
    pass_number: int = 0
    chunk: int = 0
    counts: RowCounts = field(default_factory=RowCounts)  # of the first pass, as far as that has been read
    shared_keys: set[int] = field(default_factory=set)  # of the prompts that the eval data has too
    digest: int | None = 0  # of all examples before it, where that is known


class StreamedSplit(Split, IterableDataset):
    def __init__(self, rows: Selection, format: Format, args: DataArguments, eval_keys: set[int]) -> None:
        self.source, self.format, self.dataset, self.size = f"{rows.label}, streamed", format, self, None
        self.resumes_itself = False  # or else the trainer skips the rows that it has seen
        self._selection, self._args, self._eval_keys = rows, args, eval_keys
        self._positions: deque[Position] = deque(maxlen=64)  # the loader reads a little ahead of training
        self._digests: deque[tuple[int, int | None]] = deque(maxlen=1 << 17)  # by the number of examples
        self._replayed: dict[int, dict[str, Any]] = {}
        self._start = 0
        self.fingerprints = array("Q")  # of the rows that have been drawn for training
        self._shares, self._note = 1, ""
        if rows.sample_seed is not None and args.shuffle_buffer_size > 1:
            total = rows.limit or (sum(rows.sizes) if rows.samples_whole_dataset else math.inf)
            if rows.samples_whole_dataset and not rows.limit:
                self._shares = max(math.ceil(total / _SHARE), 1)
            if total / self._shares > args.shuffle_buffer_size:
                self._note = f"it is read from its start, and shuffled only within {args.shuffle_buffer_size:,} rows"
        # The first chunk, so that its faults show before the model loads.
        self._sample = next(filter(None, self._chunks_in_order()), [])
        self.counts.check(format, args.max_dropped_fraction)
        self.digest = digest([rows.identity(), token_identity(format)])
        if self.counts.with_images and rows.is_at_hand:
            self.digest = digest([self.digest, [file["digest"] for file in rows.images()]])

    def __iter__(self) -> Iterator[Record]:
        start, self._start = self._start, 0
        position = self._follow(copy.deepcopy(self._position_before(start)))
        self._positions.clear()
        while True:
            items = self._pass(position.counts.notes, position.pass_number)
            for chunk in islice(chunks(items), position.chunk, None):
                self._positions.append(copy.deepcopy(position))
                examples = self._examples(chunk, position if position.pass_number == 0 else Position())
                if position.pass_number == 0:
                    self._note_fingerprints(chunk)
                if position.counts.read >= _ROWS_BEFORE_JUDGING:
                    position.counts.check(self.format, self._args.max_dropped_fraction)
                for record in self._rows(examples) if examples else ():
                    position.examples += 1
                    if position.digest is not None:
                        position.digest = xxhash.xxh3_64_intdigest(json.dumps(record).encode(), position.digest)
                    self._digests.append((position.examples, position.digest))
                    if position.examples > start:
                        yield record
                position.chunk += 1
            position.counts.check(self.format, self._args.max_dropped_fraction)
            position.pass_number, position.chunk = position.pass_number + 1, 0

    def records(self) -> Iterator[Record]:
        return chain.from_iterable(self._chunks_in_order())

    def records_of_run(self, count: int) -> Iterator[Record]:
        chosen = {example.location for example in islice(self._pass(set(), 0), count)}
        rows = islice((example for example in self._selection.examples(set()) if example.location in chosen), count)
        position = self._follow(Position())
        return islice(chain.from_iterable(self._examples(chunk, position) for chunk in chunks(rows)), count)

    def content_digest(self) -> str:
        return digest(self._selection.file_digests())

    def sample(self) -> list[Record]:
        return [] if self.format.packing_options else self._sample

    def summary(self) -> dict[str, Any]:
        is_partial = self._latest.pass_number == 0
        summary = self.counts.summary(self.source, self.format, is_partial)
        if self._note:
            summary["notes"].append(self._note)
        return summary | {"partial": is_partial}

    def placeholder_dataset(self) -> Dataset:
        return self.format.for_trainer(self._rows(self._sample[:1]))

    def state_dict(self, rows_seen: int) -> dict[str, Any]:
        position = self._position_before(rows_seen)
        stored: dict[str, Any] = vars(position) | {
            "tally": position.counts.to_json(),
            "shared_keys": sorted(position.shared_keys),
        }
        del stored["counts"]
        if position.counts.shared_system_prompt:  # it may be private, and the first rows have it too
            stored["tally"]["shared_system_prompt"] = None
        seen = next((digest for count, digest in reversed(self._digests) if count == rows_seen), None)
        return {"stream": stored | {"seen_digest": seen}}

    def state_if_unchanged(self, state: dict[str, Any], rows_seen: int) -> dict[str, Any] | None:
        expected = state.get("stream", {}).get("seen_digest")
        if expected is None:
            return None
        if rows_seen not in self._replayed:
            notice(f"the train data has changed, so its first {rows_seen:,} examples are read again and compared")
            replay = copy.copy(self)
            replay._positions, replay._digests = deque(maxlen=1), deque(maxlen=1)
            deque(islice(replay, rows_seen), maxlen=0)
            self._replayed[rows_seen] = replay.state_dict(rows_seen)
        replayed = self._replayed[rows_seen]
        return replayed if replayed["stream"]["seen_digest"] == expected else None

    def load_state_dict(self, state: dict[str, Any], rows_seen: int) -> None:
        stored = state["stream"]
        counts, keys = RowCounts.from_json(stored["tally"]), set(stored["shared_keys"])
        if counts.shared_system_prompt is None:
            counts.shared_system_prompt = self.counts.shared_system_prompt
        place = stored["examples"], stored["pass_number"], stored["chunk"]
        self._positions.append(Position(*place, counts, keys, stored.get("digest")))
        self._start, self.resumes_itself = rows_seen, True
        if counts.read >= self.counts.read:  # a run resumed at its last step reads no further
            self._follow(self._positions[-1])

    def add_fingerprints(self, earlier: np.ndarray) -> None:
        self.fingerprints.extend(earlier)

    def _note_fingerprints(self, chunk: list[Example]) -> None:
        for example in chunk:
            if not example.problem:
                self.fingerprints.extend(example.prompt_identity.fingerprints())

    def _rows(self, examples: list[Record]) -> Dataset:
        if any("image_files" in example for example in examples):  # the first one decides the columns
            examples = [{"image_files": []} | example for example in examples]
        arranged = self.format.arrange(Dataset.from_list(examples), None)
        return packed(arranged, *self.format.packing_options) if self.format.packing_options else arranged

    def _chunks_in_order(self) -> Iterator[list[Record]]:
        position = self._follow(Position())
        return (self._examples(chunk, position) for chunk in chunks(self._selection.examples(position.counts.notes)))

    def _follow(self, position: Position) -> Position:
        """Have the report describe `position` as it moves on."""
        self._latest, self.counts, self.prompt_ids = position, position.counts, position.shared_keys
        return position

    def _position_before(self, rows: int) -> Position:
        return next((known for known in reversed(self._positions) if rows and known.examples <= rows), Position())

    def _examples(self, chunk: list[Example], position: Position) -> list[Record]:
        rows = list(kept_examples(chunk, self.format, position.counts, self._args.skip_bad_rows))
        for row in rows:
            position.shared_keys |= self._eval_keys.intersection(row.prompt_identity.fingerprints())
        examples = list(self.format.assemble(record for row in rows for record in row.records))
        position.counts.examples += len(examples)
        return examples

    def _pass(self, notes: set[str], pass_number: int) -> Iterator[Example]:
        """A file that is at hand is read once for each random share of it, so that it may be sorted."""
        for share in range(self._shares):
            draw = random.Random(f"{self._selection.seed} {pass_number} shares")
            shares = map(draw.randrange, repeat(self._shares))
            yield from self._shuffled(self._selection.examples(notes, map(share.__eq__, shares)), pass_number)

    def _shuffled(self, items: Iterator[Example], pass_number: int) -> Iterator[Example]:
        draw = random.Random(f"{self._selection.seed} {pass_number}")
        buffer = list(islice(items, max(self._args.shuffle_buffer_size, 1)))
        for item in items:
            index = draw.randrange(len(buffer))
            yield buffer[index]
            buffer[index] = item
        draw.shuffle(buffer)
        yield from buffer
