"""Rows with a better and a worse answer to one prompt.

{"question": "2 + 3?", "chosen": "5", "rejected": "6"}

prompt_ids   <user> 2 + 3 ? <end> <assistant>       chosen_ids   5 <end>       rejected_ids   6 <end>
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa

from recipes.data.formats.base import IDS, PAIR, PAIR_AFTER_CHAT, TOKENISED_PAIR, Format, TokenSequence
from recipes.data.formats.completions import Completions, answer_sequence
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.rows.values import as_number
from recipes.data.types import Example, Record, Shape

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass
class Pairs(Completions):
    shapes: ClassVar[tuple[Shape, ...]] = (TOKENISED_PAIR, PAIR_AFTER_CHAT, PAIR)
    required_fields = "chosen and rejected"
    columns_hint = "prompt=COLUMN,chosen=COLUMN,rejected=COLUMN"
    schema = pa.schema({"prompt_ids": IDS, "chosen_ids": IDS, "rejected_ids": IDS})
    stored_name = "PairEncoder"
    is_pair = True

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Return one record with the token ids of the prompt, the chosen answer and the rejected answer."""
        prompt, answers = self.prompt_and_answers(example, tokens)
        return [{"prompt_ids": prompt, "chosen_ids": answers[0], "rejected_ids": answers[-1]}]

    def sequences(self, record: Record) -> list[TokenSequence]:
        """Return the prompt with the chosen answer, and the prompt with the rejected answer."""
        return [
            answer_sequence(record["prompt_ids"], record["chosen_ids"], "chosen", is_target=True),
            answer_sequence(record["prompt_ids"], record["rejected_ids"], "rejected", is_target=False),
        ]


@dataclass
class ScoredPairs(Pairs):
    """Pairs for a reward model. They keep all that the template writes after an answer, as they will in use."""

    schema = Pairs.schema.append(pa.field("margin", pa.float64()))
    stored_name = "ScoredPairEncoder"
    truncates_answers = False  # The score is read at the last token.
    takes_images = False
    trainer_settings: ClassVar = {"remove_unused_columns": False}  # `for_trainer` needs the column prompt_ids.

    def parse(self, example: Example, notes: set[str]) -> Example:
        """Return the example, with the number from its margin column, if it has one, stored in `row`."""
        if "margin" in example.annotations:
            value, column = example.annotations["margin"]
            example.row["margin"] = as_number(value, column)
        return example

    def texts(self, example: Example) -> list[Text]:
        """Return the prompt's text, followed by the whole text of the prompt with each answer."""
        with_answers = [self.renderer.render_full_text(example, side) for side in range(len(example.answers))]
        return [self.renderer.prompt(example), *with_answers]

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Return the pair's one record with its margin added, which is 0 if the row has none."""
        [record] = super().records(example, tokens)
        return [record | {"margin": example.row.get("margin", 0.0)}]

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        """Return the examples in training order, with the columns that TRL's reward trainer reads."""
        # A stream's chunks reach the trainer through this method alone, so it converts them too.
        return self.for_trainer(super().arrange(examples, seed))

    def for_trainer(self, examples: Dataset) -> Dataset:
        """Put the prompt before each answer, since `RewardTrainer` takes complete sequences."""
        return examples.with_transform(_prepend_prompts)


@dataclass
class ScoredAnswers(ScoredPairs):
    """Rows that a trained reward model scores. Each is a pair, or one answer that is stored as both of its sides."""

    shapes = (*Pairs.shapes, *Format.shapes)
    is_pair = False
    required_fields = Format.required_fields
    columns_hint = Format.columns_hint


def _prepend_prompts(batch: dict[str, list]) -> dict[str, list]:
    """Return the batch with the prompt's ids put in front of both answers' ids, and with its margins."""
    columns = {}
    for name in ("chosen_ids", "rejected_ids"):
        columns[name] = [prompt + answer for prompt, answer in zip(batch["prompt_ids"], batch[name], strict=True)]
    return columns | {"margin": batch["margin"]}
