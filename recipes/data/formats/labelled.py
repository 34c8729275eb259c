"""Rows with one answer that is labelled good or bad. A preference pair gives one record of each kind.

{"question": "2 + 3?", "answer": "6", "label": false}

prompt_ids   <user> 2 + 3 ? <end> <assistant>       completion_ids   6 <end>       label   false
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from recipes.data.formats.base import (
    CHAT_FIELDS,
    IDS,
    PAIR,
    PAIR_AFTER_CHAT,
    TOKENISED_PAIR,
    TokenSequence,
    with_whole_answers,
)
from recipes.data.formats.completions import Completions, answer_sequence
from recipes.data.formats.verdicts import not_a_verdict
from recipes.data.render.tokenise import Tokens
from recipes.data.types import Example, Record, Shape
from trainers.runtime.console import notice

if TYPE_CHECKING:
    from datasets import Dataset

DESIRABLE = "desirable"
UNDESIRABLE = "undesirable"
_SUSPICIOUSLY_MANY_EQUAL_LABELS = 100


@dataclass
class Labelled(Completions):
    label_is_verdict: bool = True
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    loss_type: str = "kto"

    shapes = (
        Shape(("prompt_ids", "completion_ids", "label")),
        TOKENISED_PAIR,
        PAIR_AFTER_CHAT,
        Shape(("messages", "completion", "label"), CHAT_FIELDS),
        Shape(("messages", "label"), CHAT_FIELDS),
        Shape(("prompt", "completion", "label"), ("input", "history", *CHAT_FIELDS)),
        PAIR,
    )
    required_fields = "prompt, completion and label, or messages and label, or chosen and rejected"
    columns_hint = "prompt=COLUMN,completion=COLUMN,label=COLUMN"
    schema = pa.schema({"prompt_ids": IDS, "completion_ids": IDS, "label": pa.bool_()})
    stored_name = "Labelled"
    _has_warned_of_sorted_stream = False

    def parse(self, example: Example, notes: set[str]) -> Example:
        """Return a pair, or one answer with its good or bad label in `row`. Add data report remarks to `notes`."""
        if len(example.answers) == 2:
            notes.add("the rows are preference pairs, so each gives one desirable and one undesirable example")
            return with_whole_answers(example)
        if example.is_labelled_good is None:
            value, column = example.annotations["label"]
            raise not_a_verdict(value, column)
        example.row["label"] = example.is_labelled_good
        if example.is_chat:
            return _with_last_reply_as_answer(example, notes)
        return example

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Return a record for each answer, with its label. A pair gives a desirable and an undesirable record."""
        prompt, answers = self.prompt_and_answers(example, tokens)
        labels = [True, False] if len(answers) == 2 else [example.row["label"]]
        return [
            {"prompt_ids": prompt, "completion_ids": answer, "label": label}
            for answer, label in zip(answers, labels, strict=True)
        ]

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        """Always shuffle. KTO reads its rows in order, and needs both labels and different prompts in each batch."""
        is_chunk_of_stream = seed is None
        if is_chunk_of_stream:
            self._warn_if_sorted_by_label(examples)
        return examples.shuffle(seed=seed or 0, keep_in_memory=True)

    def sequences(self, record: Record) -> list[TokenSequence]:
        """Return the record's prompt and answer as one sequence, named desirable or undesirable by its label."""
        name = DESIRABLE if record["label"] else UNDESIRABLE
        return [answer_sequence(record["prompt_ids"], record["completion_ids"], name, is_target=record["label"])]

    def advice(self, labels: Counter) -> list[str]:
        """Suggest a weight if the good and the bad answers are out of balance."""
        good = labels[DESIRABLE]
        bad = labels[UNDESIRABLE]
        if not (good and bad):
            return ["all labels are the same, but KTO learns best from both good and bad answers"]

        # KTO's paper recommends a ratio from 1 to 4/3. A ratio that is just below 1 needs no remark.
        ratio = self.desirable_weight * good / (self.undesirable_weight * bad)
        if 0.9 <= ratio <= 4 / 3:
            return []
        if good < bad:
            flag = f"--desirable_weight {self.undesirable_weight * bad / good:.3g}"
        else:
            flag = f"--undesirable_weight {self.desirable_weight * good / bad:.3g}"
        return [f"in the loss, good answers count {ratio:.2g} times as much as bad ones. Pass {flag} to balance them"]

    def _warn_if_sorted_by_label(self, chunk: Dataset) -> None:
        """Print a notice, at most once, if a large chunk of a stream has only one label."""
        if self._has_warned_of_sorted_stream or len(chunk) < _SUSPICIOUSLY_MANY_EQUAL_LABELS:
            return
        if len(set(chunk["label"])) == 1:
            self._has_warned_of_sorted_stream = True
            notice(
                f"{len(chunk):,} consecutive examples of the stream have the same label. They are trained on anyway. "
                "If the data is sorted by label, shuffle the file, or raise --shuffle_buffer_size to the file's number "
                "of rows."
            )


def _with_last_reply_as_answer(example: Example, notes: set[str]) -> Example:
    """Return a chat with all but its last reply moved into the prompt. The label is about that reply alone.

    The reply is everything after the user's last turn, so it includes any tool calls and their results.
    Remarks for the data report are added to `notes`.
    """
    turns = example.answers[0]
    while turns and turns[-1]["role"] != "assistant":
        notes.add("turns after the assistant's last reply in a chat are not used")
        turns = turns[:-1]
    reply_start = max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return example.with_prompt_and_answers(example.prompt + turns[:reply_start], [turns[reply_start:]])
