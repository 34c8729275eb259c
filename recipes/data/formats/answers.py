"""Rows with an answer to learn. The labels are the answer and its end token.

{"question": "2 + 3?", "answer": "5"}

input_ids   <user> 2 + 3 ? <end> <assistant> 5 <end>
labels        -    - - - -   -        -      5 <end>
"""

import os
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from datasets import Dataset
from trl.data_utils import common_prefix_length, pack_dataset

from recipes.data.formats.base import Format
from recipes.data.rows import Dropped, Encoded, Example, Record, Spans
from trainers.runtime.errors import Refusal


@dataclass
class Answers(Format):
    assistant_only_loss: bool = True
    completion_only_loss: bool | None = None
    truncation_mode: str = "keep_start"
    packing: bool = False
    eval_packing: bool = False
    packing_strategy: str = "bfd"
    padding_free: bool = False

    stored_name = "AnswerEncoder"
    token_fields = ("assistant_only_loss", "completion_only_loss", "truncation_mode")

    def check(self) -> None:
        if self.packing and self.packing_strategy == "wrapped":
            raise Refusal(
                "--packing_strategy wrapped lets examples attend to each other. Use bfd, or the clm recipe for "
                "documents."
            )
        if self.packing_strategy not in ("bfd", "bfd_split", "wrapped"):
            raise Refusal("--packing_strategy takes bfd or bfd_split.")
        if (self.packing or self.eval_packing) and not self.max_length:
            raise Refusal("--packing needs a --max_length.")
        if self.eval_packing and self.padding_free and _has_peers():
            raise Refusal(
                "--eval_packing with --padding_free can't be scored exactly on several processes. Leave one out."
            )

    @property
    def cut_length(self) -> int | None:
        packer_splits_rows = self.is_train and self.packing and self.packing_strategy == "bfd_split"
        return None if packer_splits_rows else self.max_length

    @property
    def packs(self) -> bool:
        return self.packing or self.eval_packing or self.padding_free

    @property
    def fills_rows(self) -> bool:
        return self.packing if self.is_train else self.eval_packing

    @property
    def trainer_settings(self) -> dict[str, Any]:
        # The labels say which tokens count, and the rows are packed already.
        skips = {"dataset_kwargs": {"skip_prepare_dataset": True}} if self.packing or self.eval_packing else {}
        return {"assistant_only_loss": False, **skips}

    def texts(self, example: Example) -> tuple[list[str], Spans]:
        if example.is_chat:
            text, spans = self.chat.answered(example)
            return [text], spans
        whole = self.with_end(example.prompt + example.answers[0])
        return [whole, example.prompt] if example.prompt else [whole], []

    def finish(self, example: Example, tokens: list[list[int]], trained: Spans) -> Encoded | Dropped:
        ids = example.prompt + example.answers[0] if example.is_tokenised else tokens[0]
        if example.is_tokenised:
            trained = [(len(example.prompt), len(ids))]
        elif not example.is_chat:
            trained = [(common_prefix_length(tokens[1], ids) if example.prompt else 0, len(ids))]
        if self.completion_only_loss is False or (example.is_chat and not self.assistant_only_loss):
            trained = [(0, len(ids))]
        labels = [-100] * len(ids)
        for start, stop in trained:
            labels[start:stop] = ids[start:stop]
        labels = example.labels or labels
        kept, cut = slice(self.limit), "end cut"
        if self.truncation_mode == "keep_end":
            kept, cut = slice(-self.limit, None), "start cut"
        is_cut = len(ids) > self.limit
        if max(labels[kept][1:], default=-100) == -100:
            return Dropped("too long" if is_cut else "nothing to train on")
        return Encoded([{"input_ids": ids[kept], "labels": labels[kept]}], len(ids), cut if is_cut else None)

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        examples = super().arrange(examples, seed)
        if not self.fills_rows:
            return examples
        # In memory for several processes, which would race to write the same cache file.
        return pack_dataset(examples, self.max_length, self.packing_strategy, {"keep_in_memory": _has_peers()})

    def reference_answer(self, example: Example, record: Record) -> str:
        if not example.is_chat:
            return super().reference_answer(example, record)
        # The cut may have taken whole turns.
        turns = sum(trained for trained, _ in groupby(label != -100 for label in record["labels"]))
        return example.replies()[:turns][-1]


def _has_peers() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1
