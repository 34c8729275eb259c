"""`Split`: the interface through which a run uses its train or eval data, however the rows are held."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from datasets import Dataset
from trl.data_utils import pack_dataset

from recipes.data.encode import json_digest
from recipes.data.formats.base import Format
from recipes.data.questions import Question
from recipes.data.report import RowCounts
from recipes.data.types import Record

if TYPE_CHECKING:
    from torch.utils.data import Dataset as TorchDataset

TrainerDataset: TypeAlias = "Dataset | TorchDataset"


class Split:
    """A run's tokenised train or eval data. The methods here are defaults for splits that lack a feature."""

    source: str  # the data's name in the data report
    format: Format
    counts: RowCounts
    digest: str  # changes whenever the tokens do
    dataset: TrainerDataset  # what the trainer iterates over
    size: int | None  # the length of `dataset`, or None for a stream, which has no end
    # The hashes of the prompts that are known to be in the split, to find those that train and eval data share. A train
    # chat's earlier prompts count too.
    prompt_hashes: Collection[int] = ()
    # The hashes that are saved with the model, by which `evaluate` recognises the rows that it was trained on.
    fingerprints: Collection[int] = ()

    # The records.

    def records(self) -> Iterator[Record]:
        """Return all records once, in file order, before any shuffling or packing."""
        raise NotImplementedError

    def records_of_run(self, count: int) -> Iterator[Record]:
        """Return, in file order, the records that a run may use if it trains on `count` examples."""
        return self.records()

    def placeholder_dataset(self) -> TrainerDataset:
        """Return the data set to construct the trainer with. It is a stand-in if TRL would reject `dataset`'s class."""
        return self.format.for_trainer(self.dataset)

    def sample(self) -> list[Record]:
        """Return some records that are typical of the trainer's rows, to estimate the size of a batch.

        If the list is empty, callers assume that every row has the maximum length.
        """
        return []

    # The prompts.

    @cached_property
    def questions(self) -> list[Question]:
        """One question for each row that has a right answer. Its reference is the full, untruncated answer."""
        return []

    @cached_property
    def earlier_questions(self) -> list[Question]:
        """Questions for the assistant turns before each chat's last, to score whether the model calls tools there."""
        return []

    def batch_keys(self) -> np.ndarray | None:
        """Return `Example.batch_key` for each of the trainer's rows, or None if the rows can't be reordered."""
        return None

    def row_prompt_hashes(self) -> np.ndarray | None:
        """Return the prompt's hash for each of the trainer's rows, or None for packed rows and documents."""
        return None

    def add_fingerprints(self, earlier: np.ndarray) -> None:
        """Add the hashes of the prompts that a resumed run trained on before, so that they are saved with the model."""
        self.fingerprints = np.union1d(np.asarray(self.fingerprints, np.uint64), earlier)

    # The files and the report.

    def content_digest(self) -> str:
        """Return a digest of the split's files. Unlike `digest`, it doesn't depend on how they are read."""
        raise NotImplementedError

    def linked_files(self) -> list[str]:
        """Return the paths of further data files that the rows refer to: images, or a tokenised corpus's documents."""
        return []

    def summary(self) -> dict[str, Any]:
        """Return the split's entry in data_report.json."""
        return self.counts.summary(self.source, self.format)

    # Resuming. Only a stream has any state, since Trainer itself finds its place in other data.

    def state_dict(self, rows_seen: int) -> dict[str, Any]:
        """Return what a checkpoint must store, beyond Trainer's own state, to resume after `rows_seen` examples."""
        return {}

    def state_if_unchanged(self, state: dict[str, Any], rows_seen: int) -> dict[str, Any] | None:
        """Return the state with which a run can resume on this data, although its checkpoint was made with other data.

        `state` is from that checkpoint. Return None unless the first `rows_seen` examples are known to be the same.
        """
        return None

    def load_state_dict(self, state: dict[str, Any], rows_seen: int) -> None:
        """Restore the result of `state_dict`, so that reading continues after the first `rows_seen` examples."""


def pack_in_memory(examples: Dataset, length: int, strategy: str) -> Dataset:
    """Pack examples into rows of at most `length` tokens with TRL's `pack_dataset`, without writing a cache file."""
    return pack_dataset(examples, length, strategy, {"keep_in_memory": True})


def token_identity(format: Format) -> list[object]:
    """Return JSON values for all that decides a row's tokens: the kind of row, its settings and the tokenizer."""
    tokenizer = format.tokenizer
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    tokenizer_digest = json_digest([vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map])
    return [format.stored_name, format.token_settings(), tokenizer_digest]
