"""`StreamedSplit`: train rows that are tokenised while training reads them, in one pass over the data after another.

Each pass shuffles the rows and tokenises them a chunk at a time. A checkpoint stores the `Position` at which a chunk
starts. To resume, the stream parses the rows before that chunk again, but doesn't tokenise them.
"""

import copy
import json
import math
import random
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset
from torch.utils.data import IterableDataset

from recipes.config.arguments import DataArguments
from recipes.data.encode import chunks, json_digest, tokenise_usable_examples
from recipes.data.formats.base import Format
from recipes.data.report import RowCounts
from recipes.data.selection import Selection
from recipes.data.splits.base import Split, pack_in_memory, token_identity
from recipes.data.types import Example, Record
from trainers.runtime.console import notice

# With fewer rows than this, the share of dropped rows means too little to stop a run.
_MIN_ROWS_TO_CHECK_DROPS = 200
_ROWS_PER_SUBSET = 10_000  # as many as the default shuffle buffer holds
# The data loader reads ahead of training, so a checkpoint needs the stream's state of a little while ago.
_REMEMBERED_CHUNKS = 64
_REMEMBERED_DIGESTS = 1 << 17


@dataclass
class Position:
    """A place in a stream, with what is known about the rows before it. Checkpoints store the start of a chunk."""

    examples: int = 0  # the number of examples before this place, in all passes
    pass_number: int = 0
    chunk: int = 0  # the index of the chunk within its pass
    counts: RowCounts = field(default_factory=RowCounts)  # of the first pass, as far as it has been read
    shared_keys: set[int] = field(default_factory=set)  # the hashes of the prompts that the eval data has too
    # A running hash of all examples before this place. None after resuming from a checkpoint that didn't store one.
    digest: int | None = 0


class StreamedSplit(Split, IterableDataset):
    """An endless, shuffled stream of train examples, which can resume from a checkpoint."""

    fingerprints: "array[int]"

    def __init__(self, rows: Selection, format: Format, args: DataArguments, eval_prompt_hashes: set[int]) -> None:
        """Set up the stream and tokenise its first rows, so that problems with them show before the model is loaded."""
        self.source = f"{rows.label}, streamed"
        self.format = format
        self.dataset = self
        self.size = None
        self.fingerprints = array("Q")  # It grows as rows are drawn for training.
        # True once `load_state_dict` has restored a position. Otherwise Trainer has to skip the examples it has seen.
        self.resumes_itself = False
        self._selection = rows
        self._args = args
        self._eval_prompt_hashes = eval_prompt_hashes

        self._recent_positions: deque[Position] = deque(maxlen=_REMEMBERED_CHUNKS)
        # Each entry is a number of examples, and the running hash after that many.
        self._recent_digests: deque[tuple[int, int | None]] = deque(maxlen=_REMEMBERED_DIGESTS)
        self._replayed_states: dict[int, dict[str, Any]] = {}  # by the number of examples that were read again
        self._examples_to_skip = 0
        self._subset_count, self._is_partly_shuffled = _plan_shuffling(rows, args.shuffle_buffer_size)

        self._first_records = next((records for records in self._unshuffled_chunks() if records), [])
        self.counts.check(format, args.max_dropped_fraction)

        self.digest = json_digest([rows.identity(), token_identity(format)])
        if self.counts.with_images and rows.can_read_in_advance:
            image_digests = [file["digest"] for file in rows.images()]
            self.digest = json_digest([self.digest, image_digests])

    def __iter__(self) -> Iterator[Record]:
        """Yield training examples without end. After `load_state_dict`, start behind those that were trained on."""
        examples_to_skip = self._examples_to_skip
        self._examples_to_skip = 0
        position = copy.deepcopy(self._last_position_within(examples_to_skip))
        self._report_on(position)
        self._recent_positions.clear()

        while True:
            rows = self._shuffled_pass(position.counts.notes, position.pass_number)
            for chunk in islice(chunks(rows), position.chunk, None):
                self._recent_positions.append(copy.deepcopy(position))
                for record in self._training_examples(chunk, position):
                    position.examples += 1
                    if position.digest is not None:
                        position.digest = xxhash.xxh3_64_intdigest(json.dumps(record).encode(), position.digest)
                    self._recent_digests.append((position.examples, position.digest))
                    if position.examples > examples_to_skip:
                        yield record
                position.chunk += 1

            position.counts.check(self.format, self._args.max_dropped_fraction)
            position.pass_number += 1
            position.chunk = 0

    def records(self) -> Iterator[Record]:
        """Return all records once, in file order, reading and tokenising the data chunk by chunk."""
        return chain.from_iterable(self._unshuffled_chunks())

    def records_of_run(self, count: int) -> Iterator[Record]:
        """Return up to `count` records, in file order, of the first `count` rows that the shuffled stream gives."""
        first_shuffled_rows = islice(self._shuffled_pass(set(), pass_number=0), count)
        locations = {example.location for example in first_shuffled_rows}
        rows_in_file_order = (example for example in self._selection.examples(set()) if example.location in locations)

        position = Position()
        self._report_on(position)
        records_by_chunk = (self._tokenise(chunk, position) for chunk in chunks(islice(rows_in_file_order, count)))
        return islice(chain.from_iterable(records_by_chunk), count)

    def placeholder_dataset(self) -> Dataset:
        """Return a one-row `datasets.Dataset` to construct the trainer with, as TRL rejects torch's iterable ones."""
        return self.format.for_trainer(self._arrange_and_pack(self._first_records[:1]))

    def sample(self) -> list[Record]:
        """Return the records of the stream's first rows, or none if the trainer's rows are packed."""
        if self.format.packing_options:
            return []
        return self._first_records

    def content_digest(self) -> str:
        """Return one digest of the contents of all the stream's files."""
        return json_digest(self._selection.file_digests())

    def summary(self) -> dict[str, Any]:
        """Return the stream's entry in data_report.json. It is marked as partial until the first pass is complete."""
        is_partial = self._reported_position.pass_number == 0
        summary = self.counts.summary(self.source, self.format, is_partial)
        if self._is_partly_shuffled:
            summary["notes"].append(
                "the stream is read from its start, and is shuffled only within a buffer of "
                f"{self._args.shuffle_buffer_size:,} rows (--shuffle_buffer_size)"
            )
        return summary | {"partial": is_partial}

    def add_fingerprints(self, earlier: np.ndarray) -> None:
        """Add the hashes of the prompts that a resumed run trained on before."""
        self.fingerprints.extend(earlier)

    # Resuming.

    def state_dict(self, rows_seen: int) -> dict[str, Any]:
        """Return what a checkpoint stores to resume after `rows_seen` examples.

        That is the start of the chunk that training has reached, and a hash of exactly the examples that it has seen.
        """
        position = self._last_position_within(rows_seen)
        counts = position.counts.to_json()
        if position.counts.shared_system_prompt:
            # The system prompt may be private. On resuming, it is taken from the stream's first rows instead.
            counts["shared_system_prompt"] = None
        if position.counts.shared_tools:  # So may the tools.
            counts["shared_tools"] = None

        stream_state = {
            "examples": position.examples,
            "pass_number": position.pass_number,
            "chunk": position.chunk,
            "shared_keys": sorted(position.shared_keys),
            "digest": position.digest,
            "tally": counts,
            "seen_digest": self._digest_after(rows_seen),
        }
        return {"stream": stream_state}

    def load_state_dict(self, state: dict[str, Any], rows_seen: int) -> None:
        """Restore the result of `state_dict`, so that the next iteration starts after `rows_seen` examples."""
        stored = state["stream"]
        counts = RowCounts.from_json(stored["tally"])
        if counts.shared_system_prompt is None:  # `state_dict` doesn't store it.
            counts.shared_system_prompt = self.counts.shared_system_prompt
        if counts.shared_tools is None:
            counts.shared_tools = self.counts.shared_tools
        position = Position(
            examples=stored["examples"],
            pass_number=stored["pass_number"],
            chunk=stored["chunk"],
            counts=counts,
            shared_keys=set(stored["shared_keys"]),
            digest=stored.get("digest"),
        )
        self._recent_positions.append(position)
        self._examples_to_skip = rows_seen
        self.resumes_itself = True

        # A run that resumes at its last step reads nothing more, so its data report has to use the stored counts.
        if counts.read >= self.counts.read:
            self._report_on(position)

    def state_if_unchanged(self, state: dict[str, Any], rows_seen: int) -> dict[str, Any] | None:
        """Return this stream's state after `rows_seen` examples, if those are the examples that a checkpoint has seen.

        `state` is from a checkpoint that was made before the data changed. Return None if the examples differ, or if
        the checkpoint has no hash of them.
        """
        digest_in_checkpoint = state.get("stream", {}).get("seen_digest")
        if digest_in_checkpoint is None:
            return None
        if rows_seen not in self._replayed_states:
            notice(
                f"The train data has changed. Its first {rows_seen:,} examples are read again, to check that they are "
                "still the examples that the run was trained on. The check may take a while."
            )
            self._replayed_states[rows_seen] = self._replay(rows_seen)

        replayed_state = self._replayed_states[rows_seen]
        if replayed_state["stream"]["seen_digest"] != digest_in_checkpoint:
            return None
        return replayed_state

    def _replay(self, example_count: int) -> dict[str, Any]:
        """Read this many examples from a copy of the stream, and return the copy's `state_dict` after them."""
        replay = copy.copy(self)
        replay._recent_positions = deque(maxlen=1)
        replay._recent_digests = deque(maxlen=1)
        for _ in islice(replay, example_count):
            pass
        return replay.state_dict(example_count)

    def _last_position_within(self, example_count: int) -> Position:
        """Return the latest remembered start of a chunk that has at most `example_count` examples before it.

        Return the start of the stream if there is none.
        """
        if example_count == 0:
            return Position()
        for position in reversed(self._recent_positions):
            if position.examples <= example_count:
                return position
        return Position()

    def _digest_after(self, example_count: int) -> int | None:
        """Return the hash of the stream's first `example_count` examples, or None if it isn't remembered."""
        for count, running_digest in reversed(self._recent_digests):
            if count == example_count:
                return running_digest
        return None

    # Tokenising.

    def _report_on(self, position: Position) -> None:
        """Make the data report show this position's counts, which keep growing as the position advances."""
        self._reported_position = position
        self.counts = position.counts
        self.prompt_hashes = position.shared_keys

    def _unshuffled_chunks(self) -> Iterator[list[Record]]:
        """Return the records of each chunk of one pass in file order. The data report then counts this pass."""
        position = Position()
        self._report_on(position)
        rows = self._selection.examples(position.counts.notes)
        return (self._tokenise(chunk, position) for chunk in chunks(rows))

    def _training_examples(self, chunk: list[Example], position: Position) -> Dataset | list[Record]:
        """Return the examples that the trainer gets from a chunk of rows. Refuse if too many rows were dropped so far.

        The rows are counted, and their prompts recorded as trained on, only in the first pass over the data.
        """
        if position.pass_number == 0:
            records = self._tokenise(chunk, position)
            for example in chunk:
                if not example.problem:
                    self.fingerprints.extend(example.prompt_identity.fingerprints())
        else:
            records = self._tokenise(chunk, Position())

        # Some row is usable, as the stream has found when it was opened. But --map may leave out all of the first.
        if position.counts.kept and position.counts.read >= _MIN_ROWS_TO_CHECK_DROPS:
            position.counts.check(self.format, self._args.max_dropped_fraction)
        if not records:
            return []
        return self._arrange_and_pack(records)

    def _tokenise(self, chunk: list[Example], position: Position) -> list[Record]:
        """Return the records of a chunk of rows. Add the rows' counts, and any eval prompts in them, to `position`."""
        examples = list(tokenise_usable_examples(chunk, self.format, position.counts, self._args.skip_bad_rows))
        for example in examples:
            position.shared_keys |= self._eval_prompt_hashes.intersection(example.prompt_identity.fingerprints())
        records = list(self.format.assemble(record for example in examples for record in example.records))
        position.counts.examples += len(records)
        return records

    def _arrange_and_pack(self, records: list[Record]) -> Dataset:
        """Return a chunk's records as a data set in the order in which the trainer gets them, packed if asked for."""
        if any("image_files" in record for record in records):
            # `Dataset.from_list` takes its columns from the first record, which may have no images.
            records = [{"image_files": []} | record for record in records]
        examples = self.format.arrange(Dataset.from_list(records), None)
        if not self.format.packing_options:
            return examples
        length, strategy = self.format.packing_options
        return pack_in_memory(examples, length, strategy)

    # Shuffling.

    def _shuffled_pass(self, notes: set[str], pass_number: int) -> Iterator[Example]:
        """Yield every row once, in this pass's random order.

        A shuffle buffer alone can't mix a file that is sorted. So if the data is quick to read, its rows are divided
        at random into subsets, and it is read once for each subset.
        Remarks for the data report are added to `notes`.
        """
        seed = f"{self._selection.seed} {pass_number}"
        for subset in range(self._subset_count):
            row_mask = _subset_mask(subset, self._subset_count, random.Random(f"{seed} shares"))
            rows = self._selection.examples(notes, row_mask)
            yield from _shuffle_with_buffer(rows, self._args.shuffle_buffer_size, random.Random(seed))


def _plan_shuffling(rows: Selection, buffer_size: int) -> tuple[int, bool]:
    """Return the number of random subsets to read the rows in, and whether a subset is larger than the shuffle buffer.

    A subset that is larger is only partly shuffled, and the data report says so.
    """
    user_wants_shuffling = rows.sample_seed is not None and buffer_size > 1
    if not user_wants_shuffling:
        return 1, False
    if rows.limit:
        return 1, rows.limit > buffer_size
    if not rows.samples_whole_dataset:  # The stream is too large to be counted, or to be read several times.
        return 1, True

    total_rows = sum(rows.source_sizes)
    subset_count = max(math.ceil(total_rows / _ROWS_PER_SUBSET), 1)
    return subset_count, total_rows / subset_count > buffer_size


def _subset_mask(subset: int, subset_count: int, rng: random.Random) -> Iterator[bool]:
    """Assign one row after another to a random subset, and yield for each whether it is in `subset`.

    If `rng` starts in the same state for all subsets, every row is in exactly one of them.
    """
    while True:
        yield rng.randrange(subset_count) == subset


def _shuffle_with_buffer(examples: Iterator[Example], buffer_size: int, rng: random.Random) -> Iterator[Example]:
    """Yield the examples in a roughly random order, holding at most `buffer_size` of them in memory."""
    buffer = list(islice(examples, max(buffer_size, 1)))
    for example in examples:
        index = rng.randrange(len(buffer))
        yield buffer[index]
        buffer[index] = example
    rng.shuffle(buffer)
    yield from buffer
