"""Rows with one answer and a thumbs up or down. A pair gives one record of each kind.

{"question": "2 + 3?", "answer": "6", "label": false}

prompt_ids   <user> 2 + 3 ? <end> <assistant>       completion_ids   6 <end>       label   false
"""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import Trainer
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

from recipes.data.formats.base import CHAT_FIELDS, IDS, PAIR_SHAPES, TokenSequence
from recipes.data.formats.completions import Completions, completed
from recipes.data.formats.verdicts import not_a_verdict
from recipes.data.render.tokenise import Tokens
from recipes.data.rows.sides import with_whole_answers
from recipes.data.types import Example, Record, Shape
from trainers.runtime.console import notice
from trainers.runtime.wrapping import Batch, around
from trainers.sampling import PromptGroupSampler, has_repeats

DESIRABLE, UNDESIRABLE = "desirable", "undesirable"


@dataclass
class Labelled(Completions):
    label_is_verdict: bool = True
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    loss_type: str = "kto"  # which compares each answer with another prompt's in its batch, for a KL term

    shapes = (
        Shape(("prompt_ids", "completion_ids", "label")),
        *PAIR_SHAPES[:2],
        Shape(("messages", "completion", "label"), CHAT_FIELDS),
        Shape(("messages", "label"), CHAT_FIELDS),
        Shape(("prompt", "completion", "label"), ("input", "history", *CHAT_FIELDS)),
        PAIR_SHAPES[2],
    )
    needs = "prompt, completion and label, or messages and label, or chosen and rejected"
    columns_hint = "prompt=COLUMN,completion=COLUMN,label=COLUMN"
    schema = pa.schema({"prompt_ids": IDS, "completion_ids": IDS, "label": pa.bool_()})
    stored_name = "Labelled"
    _noticed_one_label = False

    def parse(self, example: Example, notes: set[str]) -> Example:
        if len(example.answers) == 2:
            notes.add("the rows are pairs: each gives a desirable and an undesirable example")
            return with_whole_answers(example)
        if example.verdict is None:
            raise not_a_verdict(*example.annotations["label"])
        example.row["label"] = example.verdict
        if not example.is_chat:
            return example
        turns = example.answers[0]  # the label judges the last reply, with any tool calls in it
        while turns and turns[-1]["role"] != "assistant":
            notes.add("turns after a chat's last reply are left out")
            turns = turns[:-1]
        start = max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        return example.with_sides(example.prompt + turns[:start], [turns[start:]])

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        prompt, answers = self.prompt_and_answers(example, tokens)
        labels = [True, False] if len(answers) == 2 else [example.row["label"]]
        return [
            {"prompt_ids": prompt, "completion_ids": answer, "label": label}
            for answer, label in zip(answers, labels, strict=True)
        ]

    def arrange(self, examples: Dataset, seed: int | None) -> Dataset:
        """KTO reads its rows in order, and needs both labels and unrelated prompts in a batch."""
        if seed is None and len(examples) >= 100 and len(set(examples["label"])) == 1 and not self._noticed_one_label:
            self._noticed_one_label = True
            notice(
                f"{len(examples):,} streamed examples in a row have the same label. If the data is sorted by label, "
                "shuffle the file, or raise --shuffle_buffer_size to its number of rows"
            )
        return examples.shuffle(seed=seed or 0, keep_in_memory=True)

    def sequences(self, record: Record) -> list[TokenSequence]:
        name = DESIRABLE if record["label"] else UNDESIRABLE
        return [completed(record["prompt_ids"], record["completion_ids"], name, record["label"])]

    def advice(self, labels: Counter) -> list[str]:
        good, bad = labels[DESIRABLE], labels[UNDESIRABLE]
        if not (good and bad):
            return ["all labels are the same, and KTO learns best from both kinds"]
        # KTO's paper recommends a ratio from 1 to 4/3. A split that is nearly even needs no remark.
        balance = self.desirable_weight * good / (self.undesirable_weight * bad)
        if 0.9 <= balance <= 4 / 3:
            return []
        if good < bad:
            remedy = f"--desirable_weight {self.undesirable_weight * bad / good:.3g}"
        else:
            remedy = f"--undesirable_weight {self.desirable_weight * good / bad:.3g}"
        return [f"the desirable examples weigh {balance:.2g} times as much as the others; {remedy} evens that out"]

    def feed(self, trainer: Trainer, train_prompts: np.ndarray | None, eval_prompts: np.ndarray | None) -> None:
        super().feed(trainer, train_prompts, eval_prompts)
        if self.loss_type != "kto" or type(trainer.data_collator) is not DataCollatorForUnpairedPreference:
            return
        trainer.train_prompts = None  # the reference pass must score training's own batches
        collator = trainer.data_collator = _KLCollator(**vars(trainer.data_collator))
        collator.reaches_across = self.train_sampling_strategy == "group_by_prompt"

        @around(trainer)
        def get_eval_dataloader(stock: Callable, *args: Any, **kwargs: Any) -> DataLoader:
            trainer.data_collator = copy.copy(collator)
            trainer.data_collator.reaches_across = has_repeats(eval_prompts)
            try:
                return stock(*args, **kwargs)
            finally:
                trainer.data_collator = collator

    def _groups(self, prompts: np.ndarray, batch_size: int, seed: int) -> PromptGroupSampler:
        sampler = super()._groups(prompts, batch_size, seed)
        if self.loss_type == "kto":  # half a batch is left to other prompts, and the same ones in each epoch
            sampler.largest_part, sampler.follows_epoch = max(batch_size // 2, 1), False
        return sampler

    def _eval_order(self, prompts: np.ndarray, batch_size: int) -> list[int]:
        if self.loss_type == "kto":
            return list(self._groups(prompts, batch_size, seed=0))
        return super()._eval_order(prompts, batch_size)


class _KLCollator(DataCollatorForUnpairedPreference):
    """Each prompt also gets its neighbour's completion, for the KL estimate. TRL does that while it tokenises."""

    reaches_across = False  # to the batch's other half, where neighbours share their prompt

    def torch_call(self, examples: list[Record]) -> Batch:
        back = len(examples) // 2 if self.reaches_across else 1
        rows = [
            row | {"KL_completion_ids": examples[index - back]["completion_ids"]} for index, row in enumerate(examples)
        ]
        return super().torch_call(rows)
