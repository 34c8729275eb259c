"""Score tool calls: the right tools with the right arguments, in any order, or rightly none."""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from recipes.data.questions import Question
from recipes.inference.answers import Answer

ERRORS = ("no_call", "needless_call", "wrong_tool", "wrong_arguments", "unreadable")


def call_error(question: Question, answer: Answer) -> str | None:
    """What is wrong with the calls of its first turn."""
    given = answer.turns[0].get("tool_calls", ()) if answer.turns else answer.tool_calls
    if not given and (answer.turns or answer.has_unreadable_call):  # turns follow only what was meant as a call
        return "unreadable"
    sides = [[call["function"] for call in calls] for calls in (given, question.calls or ())]
    names, right_names = (Counter(call["name"] for call in side) for side in sides)
    if names < right_names:
        return "no_call"
    if names != right_names:
        return "needless_call" if names > right_names else "wrong_tool"
    if not given and not answer.content.strip():  # it never came to a decision
        return "unreadable"
    values, right_values = (Counter(_as_value(call, question.tools or ()) for call in side) for side in sides)
    return None if values == right_values else "wrong_arguments"


def _as_value(call: dict[str, Any], tools: Sequence[dict[str, Any]]) -> Hashable:
    """An argument that is left out has its schema's default."""
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    for tool in (tool.get("function", tool) for tool in tools):
        if tool.get("name") == call["name"] and isinstance(arguments, dict):
            with suppress(AttributeError, KeyError, TypeError):
                properties = tool["parameters"]["properties"].items()
                arguments = {name: one["default"] for name, one in properties if "default" in one} | arguments
    return call["name"], _hashable(arguments)


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", *map(_hashable, value)
    return ("bool", value) if isinstance(value, bool) else value  # in Python, True is 1
