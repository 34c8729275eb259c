"""Translate the rows of other training tools and services. Any rarer form is left to the user's --map.

{"contents": [{"role": "model", "parts": [{"text": "Hi"}]}]}        {"messages": [{"role": "model", "parts": ...}]}
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from recipes.data.rows.shapes import FIELDS, ShapeFinder
from recipes.data.rows.values import MALFORMED, is_blank, parsed_if_structure, without_nulls
from recipes.data.types import Columns, new_turn


class Dialect(NamedTuple):
    columns: tuple[str, ...]  # A row that has all of these is translated, and loses them.
    translate: Callable[..., Columns]  # takes their values, and returns the columns that replace them
    only_if_unknown: bool = False  # A recipe that can use the row as it is does so.


def translated(row: Columns, shapes: ShapeFinder) -> Columns:
    """Return the row with the columns of every dialect that it fits replaced by TRL's."""
    for dialect in _DIALECTS:
        if dialect.columns[0] not in row or not _applies(dialect, row, shapes):
            continue
        try:
            new_columns = dialect.translate(*(_structure_or_text(row[name], name) for name in dialect.columns))
        except MALFORMED:
            continue  # Only the columns' names are alike. The message about an unknown shape lists them.

        others = {name: value for name, value in row.items() if name not in dialect.columns}
        # A table of mixed shapes has nulls in other shapes' columns, and those must not replace the new values.
        kept = {name: value for name, value in others.items() if value is not None or name not in new_columns}
        row = without_nulls(new_columns) | kept
    return row


def _applies(dialect: Dialect, row: Columns, shapes: ShapeFinder) -> bool:
    for name in dialect.columns:
        if is_blank(row.get(name)):
            return False
        has_meaning_from_user = name not in FIELDS and name.lower() in shapes.named_columns.values()
        if has_meaning_from_user:
            return False
    return not (dialect.only_if_unknown and shapes.find(row))


def _structure_or_text(value: object, column: str) -> object:
    """Return the list or object that a table's cell spells. A response stays text, since an answer may be JSON."""
    if isinstance(value, str) and value.startswith(("[{", "{")) and "response" not in column:
        return parsed_if_structure(value)
    return value


def _pair(chosen: object, rejected: object) -> Columns:
    return {"chosen": chosen, "rejected": rejected}


def _openai_pair(request: Columns, chosen: object, rejected: object) -> Columns:
    return {"messages": request["messages"], "tools": request.get("tools")} | _pair(chosen, rejected)


def _openai_functions(messages: list, functions: list) -> Columns:
    return {"messages": messages, "tools": [{"function": function} for function in functions]}


def _gemini_chat(contents: list) -> Columns:
    return {"messages": [{"role": "user"} | turn for turn in contents]}


def _gemini_pair(completions: list[Columns]) -> Columns:
    by_score = {completion["score"]: completion["completion"] for completion in completions}
    return _pair(chosen=by_score[1], rejected=by_score[0])


def _bedrock_pair(messages: list) -> Columns:
    prompt = messages[:-1]
    last_turn = messages[-1]
    by_label = {
        answer["preferenceLabel"]: new_turn("assistant", answer["content"]) for answer in last_turn["candidates"]
    }
    return {"messages": prompt} | _pair(chosen=by_label["preferred"], rejected=by_label["non-preferred"])


def _swift_pair(messages: list, rejected: Any) -> Columns:
    if isinstance(rejected, list) and len(rejected) == 1 and isinstance(rejected[0], str):
        rejected = rejected[0]
    return {"messages": messages[:-1]} | _pair(chosen=messages[-1:], rejected=rejected)


def _exchanges_as_chat(exchanges: list[Columns]) -> Columns:
    return {"messages": [new_turn(role, exchange[role]) for exchange in exchanges for role in ("user", "assistant")]}


_DIALECTS = (
    # OpenAI's fine-tuning files
    Dialect(("input", "preferred_output", "non_preferred_output"), _openai_pair),
    Dialect(("messages", "functions"), _openai_functions),
    # Gemini
    Dialect(("contents",), _gemini_chat, only_if_unknown=True),
    Dialect(("completions",), _gemini_pair),
    Dialect(("systemInstruction",), lambda system: {"system": system}),
    Dialect(("system_instruction",), lambda system: {"system": system}),
    # Bedrock
    Dialect(("toolConfig",), lambda config: {"tools": config["tools"]}),
    Dialect(("messages",), _bedrock_pair),
    # ms-swift
    Dialect(("messages", "rejected_response"), _swift_pair, only_if_unknown=True),
    Dialect(("messages", "rejected_messages"), _pair, only_if_unknown=True),
    Dialect(("response", "rejected_response"), _pair, only_if_unknown=True),
    # LLaMA-Factory
    Dialect(("chosen_messages", "rejected_messages"), _pair),
    # The Cauldron and FineVision: [{"user": ..., "assistant": ...}, ...]
    Dialect(("texts",), _exchanges_as_chat, only_if_unknown=True),
)
DIALECT_COLUMNS = frozenset(name.lower() for dialect in _DIALECTS for name in dialect.columns)
