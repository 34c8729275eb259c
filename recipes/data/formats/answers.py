"""Rows with an answer to learn. Only the answer and its end token are trained.

{"question": "2 + 3?", "answer": "5"}

input_ids   <user> 2 + 3 ? <end> <assistant> 5 <end>
labels        -    - - - -   -        -      5 <end>
"""

import os
from dataclasses import dataclass
from typing import Any, ClassVar

from recipes.data.formats.base import IGNORED, TruncatingFormat
from recipes.data.formats.verdicts import LABELLED_SHAPES
from recipes.data.render.tokenise import Text, Tokens, common_prefix_length
from recipes.data.types import Dropped, Example, Record, is_trained
from trainers.runtime.errors import Refusal


@dataclass
class Answers(TruncatingFormat):
    assistant_only_loss: bool = True
    completion_only_loss: bool | None = None
    packing: bool = False
    eval_packing: bool = False
    packing_strategy: str = "bfd"
    padding_free: bool = False
    split_chats: bool = True

    shapes = LABELLED_SHAPES
    intended_drops: ClassVar = {"labelled bad": "Use the kto recipe, which learns from bad answers too"}
    text_may_be_prompt = True
    stored_name = "AnswerEncoder"
    token_fields = ("assistant_only_loss", "completion_only_loss", "truncation_mode")
    defaults: ClassVar = {"assistant_only_loss": True}
    # The records have their labels already, so TRL must neither tokenise nor mask them.
    trainer_settings: ClassVar = {"assistant_only_loss": False, "dataset_kwargs": {"skip_prepare_dataset": True}}

    def check(self) -> None:
        """Raise `Refusal` for packing settings that are invalid, or that would give wrong results."""
        if self.packing and self.packing_strategy == "wrapped":
            raise Refusal(
                "--packing_strategy wrapped would let packed examples attend to each other. Use --packing_strategy "
                "bfd. To train on whole documents, use the clm recipe."
            )
        if self.packing_strategy not in ("bfd", "bfd_split", "wrapped"):
            raise Refusal("--packing_strategy must be bfd or bfd_split.")
        if (self.packing or self.eval_packing) and not self.max_length:
            raise Refusal("--packing needs a --max_length.")
        has_several_processes = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if self.eval_packing and self.padding_free and has_several_processes:
            raise Refusal(
                "On several processes, --eval_packing together with --padding_free gives inexact eval metrics. "
                "Remove one of them."
            )

    @property
    def uses_packing(self) -> bool:
        return self.packing or self.eval_packing or self.padding_free

    @property
    def packing_options(self) -> tuple[int, str] | None:
        """The length and the strategy for TRL's `pack_dataset`, or None if this split isn't packed."""
        is_packed = self.packing if self.is_train else self.eval_packing
        return (self.token_limit, self.packing_strategy) if is_packed else None

    @property
    def _packer_splits_long_rows(self) -> bool:
        return self.is_train and self.packing and self.packing_strategy == "bfd_split"

    @property
    def may_split_chats(self) -> bool:
        """Whether a chat may become several sequences, which needs --split_chats and a loss on answers only."""
        # If all tokens are trained, each of the sequences would train the earlier turns again.
        trains_only_answers = self.assistant_only_loss and self.completion_only_loss is not False
        return self.split_chats and trains_only_answers

    def token_settings(self) -> dict[str, Any]:
        """Return the settings that affect the tokens, including those that decide how long rows and chats are split."""
        settings = super().token_settings()
        if self._packer_splits_long_rows:
            settings["max_length"] = None
        if not self.split_chats:
            settings["split_chats"] = False
        return settings

    def parse(self, example: Example, notes: set[str]) -> Example:
        """Drop an answer that is labelled bad, and keep a pair's chosen one. Add data report remarks to `notes`."""
        if example.is_labelled_good is False:
            notes.add(
                "answers that are labelled bad are not trained on. The kto recipe learns from them too. If the label "
                "is a class, and not a rating of the answer, pass --columns label= to ignore it"
            )
            raise Dropped("labelled bad")
        return super().parse(example, notes)

    def texts(self, example: Example) -> list[Text]:
        """Return a chat's text with its answers marked. For plain text, return all of it and then its prompt."""
        if example.is_chat:
            return self.renderer.render_for_sft(example, self.may_split_chats)
        if example.prompt:
            return [self.renderer.render_full_text(example), self.renderer.prompt(example)]
        return [self.renderer.render_full_text(example)]

    def records(self, example: Example, tokens: list[Tokens]) -> list[Record]:
        """Return a record of ids and labels for each sequence that has a token to train on, or raise `Dropped`.

        `tokens` has the tokens of each of the example's `texts`. This also sets the example's `length`,
        `last_reply_index` and `truncation`.
        """
        sequences = self._with_answer_spans(example, tokens)
        example.length = max((len(ids) for ids, _ in sequences), default=0)
        limit = example.length if self._packer_splits_long_rows else self.token_limit
        is_too_long = example.length > limit
        if is_too_long and not self.cut_long_rows:
            raise Dropped("too long")

        keeps_end = self.truncation_mode == "keep_end"
        kept = slice(-limit, None) if keeps_end else slice(limit)
        records = []
        earlier_answers = 0
        for ids, answer_spans in sequences:
            labels = self._labels(example, ids, answer_spans)[kept]
            # Nothing comes before the first token, so it is never predicted.
            has_trained_token = max(labels[1:], default=IGNORED) != IGNORED
            if has_trained_token:
                records.append({"input_ids": ids[kept], "labels": labels})
                kept_answers = sum(keeps_end or start < limit for start, _ in answer_spans)
                example.last_reply_index = earlier_answers + kept_answers - 1
            earlier_answers += len(answer_spans)

        if not records:
            raise Dropped("too long" if is_too_long else "nothing to train on")
        if is_too_long:
            example.truncation = "start cut" if keeps_end else "end cut"
        return records

    def as_messages(self, example: Example) -> list[dict[str, Any]]:
        """Return one row for each trained turn, since TRL would train on all turns of a completion, the user's too."""
        if not example.is_chat:
            return [example.row]
        turns = example.answers[0]
        return [
            example.row | {"prompt": example.prompt + turns[:index], "completion": [turn]}
            for index, turn in enumerate(turns)
            if is_trained(turn)
        ]

    def _with_answer_spans(self, example: Example, tokens: list[Tokens]) -> list[Tokens]:
        """Return the example's sequences, each with the start and end of its answers. A chat's have them already."""
        if example.is_tokenised:
            ids = example.prompt + example.answers[0]
            return [Tokens(ids, [(len(example.prompt), len(ids))])]
        if example.is_chat:
            return tokens
        # A token that spans the end of the prompt and the start of the answer counts as part of the answer.
        ids = tokens[0].ids
        answer_start = common_prefix_length(tokens[1].ids, ids) if example.prompt else 0
        return [Tokens(ids, [(answer_start, len(ids))])]

    def _labels(self, example: Example, ids: list[int], answer_spans: list[tuple[int, int]]) -> list[int]:
        """Return a label for each token: its id if the token is trained on, and otherwise `IGNORED`."""
        if example.row.get("labels"):  # A tokenised row may bring its own.
            return example.row["labels"]
        trains_all_tokens = self.completion_only_loss is False or (example.is_chat and not self.assistant_only_loss)
        if trains_all_tokens:
            return ids
        labels = [IGNORED] * len(ids)
        for start, stop in answer_spans:
            labels[start:stop] = ids[start:stop]
        return labels
