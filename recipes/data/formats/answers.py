"""Rows with an answer to learn. The labels are the answer and its end token.

{"question": "2 + 3?", "answer": "5"}

input_ids   <user> 2 + 3 ? <end> <assistant> 5 <end>
labels        -    - - - -   -        -      5 <end>
"""

import os
from dataclasses import dataclass
from typing import Any, ClassVar

from trl.data_utils import common_prefix_length

from recipes.data.formats.base import Format
from recipes.data.formats.verdicts import LABELLED_SHAPES
from recipes.data.render.tokenise import Text, Tokens
from recipes.data.types import Dropped, Example, Record, is_trained
from trainers.runtime.errors import Refusal


@dataclass
class Answers(Format):
    assistant_only_loss: bool = True
    completion_only_loss: bool | None = None
    cut_long_rows: bool = False
    truncation_mode: str = "keep_start"
    packing: bool = False
    eval_packing: bool = False
    packing_strategy: str = "bfd"
    padding_free: bool = False
    split_chats: bool = True

    shapes = LABELLED_SHAPES
    filters: ClassVar = {"labelled bad": "Use the kto recipe, which learns from bad answers too"}
    asks_about_text = True
    stored_name = "AnswerEncoder"
    token_fields = ("assistant_only_loss", "completion_only_loss", "truncation_mode")
    defaults: ClassVar = {"assistant_only_loss": True}
    trainer_settings: ClassVar = {"assistant_only_loss": False, "dataset_kwargs": {"skip_prepare_dataset": True}}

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
        if self.eval_packing and self.padding_free and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise Refusal(
                "--eval_packing with --padding_free can't be scored exactly on several processes. Leave one out."
            )

    @property
    def packs(self) -> bool:
        return self.packing or self.eval_packing or self.padding_free

    @property
    def packed_as(self) -> tuple[int, str] | None:
        is_packed = self.packing if self.is_train else self.eval_packing
        return (self.limit, self.packing_strategy) if is_packed else None

    @property
    def _packer_splits_rows(self) -> bool:
        return self.is_train and self.packing and self.packing_strategy == "bfd_split"

    @property
    def may_split(self) -> bool:
        """Not where all tokens are trained, which would train the earlier turns again and again."""
        return self.split_chats and self.assistant_only_loss and self.completion_only_loss is not False

    def token_settings(self) -> dict[str, Any]:
        settings = super().token_settings() | ({"max_length": None} if self._packer_splits_rows else {})
        return settings if self.split_chats else settings | {"split_chats": False}

    def parse(self, example: Example, notes: set[str]) -> Example:
        if example.verdict is False:
            notes.add(
                "answers that are labelled bad are left out; the kto recipe learns from them too. If the label is a "
                "class and no verdict, pass --columns label="
            )
            raise Dropped("labelled bad")
        return super().parse(example, notes)

    def texts(self, example: Example) -> list[Text]:
        if example.is_chat:
            return self.renderer.trained_turns(example, self.may_split)
        whole = self.renderer.whole(example)
        return [whole, self.renderer.prompt(example)] if example.prompt else [whole]

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        if example.is_tokenised:
            ids = example.prompt + example.answers[0]
            tokens = [Tokens(ids, [(len(example.prompt), len(ids))])]
        elif not example.is_chat:
            ids = tokens[0].ids
            tokens = [Tokens(ids, [(common_prefix_length(tokens[1].ids, ids) if example.prompt else 0, len(ids))])]
        example.length = max((len(ids) for ids, _ in tokens), default=0)
        limit = example.length if self._packer_splits_rows else self.limit
        if example.length > limit and not self.cut_long_rows:
            raise Dropped("too long")
        trains_all = self.completion_only_loss is False or (example.is_chat and not self.assistant_only_loss)
        keeps_end = self.truncation_mode == "keep_end"
        kept = slice(-limit, None) if keeps_end else slice(limit)
        records, earlier_turns = [], 0
        for ids, spans in tokens:
            labels = [-100] * len(ids)
            for start, stop in [(0, len(ids))] if trains_all else spans:
                labels[start:stop] = ids[start:stop]
            labels = example.row.get("labels") or labels
            if max(labels[kept][1:], default=-100) != -100:
                records.append({"input_ids": ids[kept], "labels": labels[kept]})
                example.reply = earlier_turns + sum(keeps_end or start < limit for start, _ in spans) - 1
            earlier_turns += len(spans)
        if not records:
            raise Dropped("too long" if example.length > limit else "nothing to train on")
        if example.length > limit:
            example.cut = "start cut" if keeps_end else "end cut"
        return records

    def as_messages(self, example: Example) -> list[dict[str, Any]]:
        """One for each trained turn, as TRL would train on all turns of a completion, the user's too."""
        if not example.is_chat:
            return [example.row]
        turns = example.answers[0]
        return [
            example.row | {"prompt": example.prompt + turns[:index], "completion": [turn]}
            for index, turn in enumerate(turns)
            if is_trained(turn)
        ]
