"""Rows as a scorer sees them: what was asked, the right answer, and the row's own columns."""

import json
from typing import Any, NamedTuple

from recipes.data.formats.base import Format, TokenSequence
from recipes.data.rows.calls import expected_calls
from recipes.data.types import Example, Message, Record, is_trained


class Question(NamedTuple):
    location: str
    prompt: str | list[Message]
    prompt_ids: list[int]
    reference: str
    columns: dict[str, Any]
    tools: list[dict] | None = None
    calls: list[dict] | None = None  # the right ones, where the row shows whether any are due
    is_earlier: bool = False  # than its row's last turn
    prompt_key: int = 0  # the id of its row's `PromptIdentity`

    @property
    def right_answer(self) -> str:
        """The reference, or its calls as JSON."""
        calls = [call["function"] for call in self.calls or ()]
        return json.dumps(calls, ensure_ascii=False, default=str) if calls else self.reference


def prompt_question(example: Example) -> Question:
    """Of a row in the format `Prompts`."""
    return Question(
        example.location,
        example.prompt,
        example.records[0]["prompt_ids"],
        example.reference,
        example.columns,
        tools=example.row.get("tools"),
        calls=example.calls,
        is_earlier=example.is_earlier,
        prompt_key=example.prompt_identity.id,
    )


def asked_record(example: Example, format: Format) -> Record | None:
    """The one whose answer the model is to give itself: a chat's last, and never one that is labelled bad."""
    return next((record for record in reversed(example.records) if format.sequences(record)[0].is_target), None)


def question_of(example: Example, record: Record, format: Format) -> Question:
    prompt_ids, answer_ids = prompt_and_answer(format.sequences(record)[0])
    prompt, reference, calls = example.prompt, example.reference, example.calls
    if example.is_tokenised or not prompt:
        prompt = format.tokenizer.decode(prompt_ids)
        reference = format.tokenizer.decode(answer_ids, skip_special_tokens=True)
    elif example.answers:
        reference = reference or example.replies()[example.reply]  # whole, where the record's may be cut
        if example.is_chat:
            trained = [index for index, turn in enumerate(example.answers[0]) if is_trained(turn)]
            prompt = prompt + example.answers[0][: trained[example.reply]]
            calls = expected_calls(prompt, example.answers[0][trained[example.reply]])
    return Question(
        example.location,
        prompt,
        prompt_ids,
        reference,
        example.columns,
        tools=example.row.get("tools"),
        calls=calls,
        prompt_key=example.prompt_identity.id,
    )


def prompt_and_answer(sequence: TokenSequence) -> tuple[list[int], list[int]]:
    """Its last answer, and all that precedes it. A document is split after its first few tokens."""
    ids, labels = sequence.ids, sequence.labels
    stop = max((index + 1 for index, label in enumerate(labels) if label != -100), default=len(ids))
    start = next((index + 1 for index in reversed(range(stop)) if labels[index] == -100), min(32, stop // 2))
    return ids[:start], ids[start:stop]
