"""Tokenise the choices that may follow a prompt. The tokens in [[ ]] are scored.

a question's own choices, as in lm-eval     Question: ... Answer:[[ plum]]
labels, as they were trained                <user> ... <assistant> [[card <end>]]

A label's end token is scored too, so that `card` doesn't get the probability of `card_fee`.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from recipes.data.encode import encode_chunk
from recipes.data.formats.base import Format
from recipes.data.questions import Question, split_at_last_answer
from recipes.data.types import BadRow, Example, Message, images_in, new_turn
from recipes.inference.labels import LabelSet
from trainers.choosing.tree import ChoiceTree
from trainers.models.endings import PROBE_QUESTION

# A choice's tokens depend only on the end of its prompt. So they are found after a short stand-in for the prompt.
_STAND_IN_CHARACTERS = 200
_CACHED_SETS_OF_CHOICES = 8


class TokenisedChoices(NamedTuple):
    tree: ChoiceTree
    ids: list[list[int]]  # of each choice
    indices: dict[str, int]  # of each choice, by its text
    as_labels: LabelSet


class ChoiceTokeniser:
    """Gives choices exactly the tokens that they would have as the answers of training rows."""

    def __init__(self, answer_format: Format, context_length: int) -> None:
        """`answer_format` is the model's `Answers` format, without a length limit."""
        self._format = answer_format
        self._context_length = context_length
        added_tokens = answer_format.tokenizer.get_added_vocab()
        self._marker_ids = {token_id for token, token_id in added_tokens.items() if token.strip()}
        self._cached_choices = lru_cache(_CACHED_SETS_OF_CHOICES)(self._tokenise_choices)

    def tokenise(
        self, question: Question, choices: Sequence[str], are_labels: bool
    ) -> tuple[list[int], TokenisedChoices]:
        """Return the tokens of a question's prompt, and those of its choices. Raise `BadRow` if that is impossible."""
        prompt = question.prompt
        if not isinstance(prompt, str) and not isinstance(prompt[0], dict):
            raise BadRow("choices can't follow token ids. Give the prompt as text")
        stand_in = prompt[-_STAND_IN_CHARACTERS:] if isinstance(prompt, str) else [PROBE_QUESTION]
        stand_in_row = json.dumps(_row(stand_in, question._replace(tools=None)), default=str)
        tokenised = self._cached_choices(stand_in_row, tuple(choices), are_labels)

        [(prompt_ids, answer_ids)] = self._encode(_row(prompt, question), choices[:1], are_labels)
        sequence = prompt_ids + answer_ids
        first_choice = tokenised.ids[0]
        if sequence[-len(first_choice) :] != first_choice:  # This template writes an answer by what came before it.
            tokenised = self._tokenise_choices(json.dumps(_row(prompt, question), default=str), choices, are_labels)
        prompt_ids = sequence[: -len(tokenised.ids[0])]

        room_for_prompt = self._context_length - tokenised.tree.depth
        if len(prompt_ids) <= room_for_prompt:
            return prompt_ids, tokenised
        if are_labels or images_in(prompt) or room_for_prompt < 1:
            raise BadRow(f"the prompt has {len(prompt_ids):,} tokens, which leaves no room for the longest choice")
        return prompt_ids[-room_for_prompt:], tokenised  # lm-eval also drops the start of a long question.

    def _tokenise_choices(self, row_json: str, choices: Sequence[str], are_labels: bool) -> TokenisedChoices:
        """Tokenise each choice after a row's prompt. The row is given as JSON, so that it can be a cache's key."""
        sequences = self._encode(json.loads(row_json), choices, are_labels)
        # In plain text, a token may join the prompt's end with a choice's start. All are scored from the same token.
        start = min(len(prompt_ids) for prompt_ids, _ in sequences)
        ids = [prompt_ids[start:] + answer_ids for prompt_ids, answer_ids in sequences]
        indices = {choice: index for index, choice in enumerate(choices)}
        return TokenisedChoices(ChoiceTree(ids), ids, indices, LabelSet(choices))

    def _encode(self, row: dict, choices: Sequence[str], keeps_end: bool) -> list[tuple[list[int], list[int]]]:
        """Return the ids of the prompt and of the answer, for the row with each choice as its answer."""
        example = Example("", row)
        answers = [[new_turn("assistant", choice)] if example.is_chat else choice for choice in choices]
        rows = [example.with_prompt_and_answers(example.prompt, [answer]) for answer in answers]

        sequences = []
        for choice, encoded in zip(choices, encode_chunk(self._format, rows).examples, strict=True):
            if encoded.problem:
                raise BadRow(f"the choice {choice!r} can't be scored: {encoded.problem}")
            prompt_ids, answer_ids = split_at_last_answer(self._format.sequences(encoded.records[-1])[0])
            while not keeps_end and len(answer_ids) > 1 and answer_ids[-1] in self._marker_ids:
                answer_ids = answer_ids[:-1]
            sequences.append((prompt_ids, answer_ids))
        return sequences


def _row(prompt: str | list[Message], question: Question) -> dict:
    """Return a row in TRL's form that has this prompt, with the question's tools and chat template arguments."""
    row = {"prompt": prompt, "tools": question.tools, "chat_template_kwargs": question.template_kwargs}
    return {name: value for name, value in row.items() if value}
