"""Turn tokenised examples into `Question`s: the prompts that a model answers, with what is needed to score it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from recipes.data.formats.base import IGNORED, Format, TokenSequence
from recipes.data.rows.expected_calls import expected_calls
from recipes.data.types import Example, Message, Record, is_trained

# A document has no prompt, so at most this many of its first tokens are used as one.
_DOCUMENT_PROMPT_TOKENS = 32


class Question(NamedTuple):
    """A prompt for a model to answer, together with the right answer and the columns of the row that it came from.

    `Rollouts` stores `prompt`, `reference`, `columns`, `tools` and `calls` as JSON under these names, and checkpoints
    hold a hash of that JSON. So those fields can't be renamed.
    """

    location: str  # such as "train.jsonl, line 3"
    prompt: str | list[Message]
    prompt_ids: list[int]  # the prompt's tokens
    reference: str  # the text that scorers compare an answer with
    columns: dict[str, Any]  # the row as it was read
    tools: list[dict] | None = None  # the JSON schemas of the tools that the model may call
    # The tool calls that the right answer makes. [] means "must not call a tool", and None means "not scored".
    calls: list[dict] | None = None
    is_earlier_turn: bool = (
        False  # The question prompts for an earlier assistant turn of its chat, and not for the last.
    )
    prompt_key: int = 0  # the row's `PromptIdentity.id`, which is equal for rows with the same prompt
    choices: Sequence[str] = ()  # the options of a multiple-choice question
    template_kwargs: dict[str, Any] | None = None  # the row's own arguments for the chat template

    @property
    def right_answer(self) -> str:
        """The right answer as text: the expected tool calls as JSON if there are any, and otherwise the reference."""
        if not self.calls:
            return self.reference
        functions = [call["function"] for call in self.calls]
        return json.dumps(functions, ensure_ascii=False, default=str)


def question_from_prompt(example: Example) -> Question:
    """Return the question for an example that was tokenised in the `Prompts` format, and so holds only a prompt."""
    return Question(
        location=example.location,
        prompt=example.prompt,
        prompt_ids=example.records[0]["prompt_ids"],
        reference=example.reference,
        columns=example.columns,
        tools=example.row.get("tools"),
        calls=example.expected_tool_calls,
        is_earlier_turn=example.is_earlier_turn,
        prompt_key=example.prompt_identity.id,
        choices=example.choices,
        template_kwargs=example.row.get("chat_template_kwargs"),
    )


def last_target_record(example: Example, format: Format) -> Record | None:
    """Return the record whose answer a model should reproduce: the example's last one that isn't labelled bad.

    Return None if all of its answers are labelled bad.
    """
    for record in reversed(example.records):
        if format.sequences(record)[0].is_target:
            return record
    return None


def question_from_record(example: Example, record: Record, format: Format) -> Question:
    """Return the question that prompts for the last answer in `record`, which is one of the example's records."""
    prompt_ids, answer_ids = split_at_last_answer(format.sequences(record)[0])
    prompt = example.prompt
    reference = example.reference
    calls = example.expected_tool_calls

    has_prompt_text = prompt and not example.is_tokenised
    if not has_prompt_text:
        prompt = format.tokenizer.decode(prompt_ids)
        reference = format.tokenizer.decode(answer_ids, skip_special_tokens=True)
    elif example.answers:
        # The reference comes from the row's text, since the record's tokens may be truncated.
        reference = reference or example.replies()[example.last_reply_index]
        if example.is_chat:
            answer_turns = example.answers[0]
            trained_indices = [index for index, turn in enumerate(answer_turns) if is_trained(turn)]
            reply_index = trained_indices[example.last_reply_index]
            prompt = prompt + answer_turns[:reply_index]
            calls = expected_calls(prompt, answer_turns[reply_index])

    return Question(
        location=example.location,
        prompt=prompt,
        prompt_ids=prompt_ids,
        reference=reference,
        columns=example.columns,
        tools=example.row.get("tools"),
        calls=calls,
        prompt_key=example.prompt_identity.id,
        choices=example.choices,
        template_kwargs=example.row.get("chat_template_kwargs"),
    )


def split_at_last_answer(sequence: TokenSequence) -> tuple[list[int], list[int]]:
    """Split a sequence at its last answer. Return the ids that come before that answer, and the answer's own ids.

    The last answer is the last run of trained tokens. If no untrained token precedes that run, as in a document, the
    first few tokens serve as the prompt. If no token is trained, the whole sequence is the prompt.
    """
    ids = sequence.ids
    labels = sequence.labels
    last_trained = max((index for index, label in enumerate(labels) if label != IGNORED), default=len(ids) - 1)
    answer_end = last_trained + 1

    answer_start = min(_DOCUMENT_PROMPT_TOKENS, answer_end // 2)
    for index in reversed(range(answer_end)):
        if labels[index] == IGNORED:
            answer_start = index + 1
            break
    return ids[:answer_start], ids[answer_start:answer_end]
