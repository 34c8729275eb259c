"""Where a row's prompt ends and its answers begin, and the reasons to drop a row."""

from typing import Any

from recipes.data.rows.messages import as_structure, as_text, from_transcript
from recipes.data.types import ANSWER_ID_COLUMNS, BadRow, Dropped, Example, Message, is_trained, new_turn


def history_turns(pairs: Any) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("field history is not a list of [question, answer] pairs. Write it as one")
    return [
        new_turn(role, as_text(text, "history"))
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def split_chat(prompt: list[Message], answers: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Move the boundary to where the answers begin: the first assistant turn, or for a pair the first difference."""
    if not answers:
        prompt, answers = [], [prompt]
    elif (prompt or len(answers) == 1) and not any(a and a[0]["role"] in ("system", "user") for a in answers):
        return prompt, answers
    # From here the answers are whole chats, which repeat any prompt.
    first = answers[0]
    if len(answers) == 1:
        start = next((index for index, message in enumerate(first) if message["role"] == "assistant"), len(first))
    else:
        shortest = min(map(len, answers))
        start = next((index for index in range(shortest) if first[index] != answers[1][index]), max(shortest - 1, 0))
    if all(message["role"] == "system" for message in prompt):
        return prompt + first[:start], [answer[start:] for answer in answers]
    return first[:start], [answer[start:] for answer in answers]


def with_whole_answers(example: Example) -> Example:
    """Where two transcripts' last answers open alike, that opening belongs to the answers and not to the prompt."""
    if not (isinstance(example.prompt, str) and from_transcript(example.prompt)):
        return example
    opening = example.prompt.rpartition("Assistant:")[2]
    return example.with_prompt_and_answers(
        example.prompt.removesuffix(opening), [opening + answer for answer in example.answers]
    )


def tokenised_row(values: dict[str, Any], found: dict[str, str]) -> dict[str, list[int]]:
    def ids(field: str) -> list[int]:
        value = as_structure(values.get(field), found.get(field, field)) or []
        if not isinstance(value, list) or not set(map(type, value)) <= {int, bool}:
            raise BadRow(f"field {found[field]} is not a list of whole numbers. Write it as one")
        if "input_ids" in found and field != "input_ids" and len(value) != len(tokens):
            raise BadRow(f"field {found[field]} has {len(value)} items and input_ids {len(tokens)}. Make them equal")
        return value

    if "input_ids" not in found:
        return {"prompt_ids": ids("prompt_ids")} | {field: ids(field) for field in ANSWER_ID_COLUMNS if field in found}
    tokens = ids("input_ids")
    labels = ids("labels") if "labels" in found else tokens
    for mask in ("completion_mask", "assistant_masks"):
        if mask in found:
            labels = [label if bit else -100 for label, bit in zip(labels, ids(mask), strict=True)]
    if "attention_mask" in found:
        real = ids("attention_mask")
        tokens, labels = ([item for item, bit in zip(row, real, strict=True) if bit] for row in (tokens, labels))
    return {"input_ids": tokens, "labels": labels}


def drop_if_empty(example: Example, has_prompt: bool) -> None:
    if example.is_chat:
        replies = [[message for message in answer if message["role"] == "assistant"] for answer in example.answers]
        if not all(replies):
            raise Dropped("no assistant turn")
        if not all(any(map(is_trained, turns)) for turns in replies):
            raise Dropped("nothing to train on")
        if any(not reply["content"].strip() and "tool_calls" not in reply for turns in replies for reply in turns):
            raise Dropped("empty answer")
        if not example.prompt or (
            has_prompt and not any(m["content"].strip() for m in example.prompt if m["role"] != "system")
        ):
            raise Dropped("empty prompt")
    elif not all(answer if example.is_tokenised else answer.strip() for answer in example.answers):
        raise Dropped("empty answer" if has_prompt or len(example.answers) == 2 else "empty text")
    elif has_prompt and not example.prompt.strip():
        raise Dropped("empty prompt")
    if len(example.answers) == 2 and example.answers[0] == example.answers[1]:
        raise Dropped("equal sides")
