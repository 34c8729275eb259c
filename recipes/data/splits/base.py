"""What a run asks of its train or eval data, however the rows are held."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from datasets import Dataset
from trl.data_utils import pack_dataset

from recipes.data.encode import digest
from recipes.data.formats.base import Format
from recipes.data.questions import Question
from recipes.data.report import RowCounts
from recipes.data.types import Record


class Split:
    source: str
    format: Format
    counts: RowCounts
    digest: str  # changes when the tokens do
    dataset: Any  # for the trainer
    size: int | None  # of that; a stream has no end
    prompt_ids: Any = ()  # of the prompts that are known to be in it, with a train chat's earlier ones
    fingerprints: Any = ()  # by which `evaluate` recognises its rows

    def records(self) -> Iterator[Record]:
        """One pass in file order, before any shuffling or packing."""
        raise NotImplementedError

    def records_of_run(self, count: int) -> Iterator[Record]:
        """Those that a run of `count` examples chooses from, in file order."""
        return self.records()

    def placeholder_dataset(self) -> Any:
        """What a trainer is built with: `dataset`, unless TRL's trainers wouldn't take its class."""
        return self.format.for_trainer(self.dataset)

    def sample(self) -> list[Record]:
        """Records that stand for the trainer's rows. Without any, each row is taken to be as long as it may be."""
        return []

    @cached_property
    def questions(self) -> list[Question]:
        """One for each row that has a right answer, with the whole text of that."""
        return []

    @cached_property
    def earlier_questions(self) -> list[Question]:
        """Those that its chats ask before their last turn."""
        return []

    def batch_keys(self) -> np.ndarray | None:
        """Return `Example.batch_key` for each of the trainer's rows, or None if the rows can't be reordered."""
        return None

    def row_prompt_ids(self) -> np.ndarray | None:
        """Return the prompt's id for each of the trainer's rows, or None for packed rows and documents."""
        return None

    def add_fingerprints(self, earlier: np.ndarray) -> None:
        """Also count the prompts of a resumed run's earlier steps as trained on."""
        self.fingerprints = np.union1d(np.asarray(self.fingerprints, np.uint64), earlier)

    def content_digest(self) -> str:
        """Return a digest of the files that it is read from, which doesn't depend on how they are read."""
        raise NotImplementedError

    def linked_files(self) -> list[str]:
        """Return the files that its rows name and that are data too: images, or a corpus's documents."""
        return []

    def summary(self) -> dict[str, Any]:
        """The split's entry in data_report.json."""
        return self.counts.summary(self.source, self.format)

    def state_dict(self, rows_seen: int) -> dict[str, Any]:
        """What a checkpoint must hold to go on after that many rows, beyond the trainer's own state."""
        return {}

    def state_if_unchanged(self, state: dict[str, Any], rows_seen: int) -> dict[str, Any] | None:
        """For a `state` of other data: this data's own, if a run that has seen that many rows can go on with it."""
        return None

    def load_state_dict(self, state: dict[str, Any], rows_seen: int) -> None:
        pass


def packed(examples: Dataset, length: int, strategy: str) -> Dataset:
    return pack_dataset(examples, length, strategy, {"keep_in_memory": True})


def token_identity(format: Format) -> list[Any]:
    """All that decides which tokens a row gives."""
    tokenizer = format.tokenizer
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    tokens = digest([vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map])
    return [format.stored_name, format.token_settings(), tokens]
