"""Compare an answer's tool calls with the right ones. Their order doesn't matter, and making none may be right."""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from recipes.data.questions import Question
from recipes.inference.answers import Answer

ERRORS = ("no_call", "needless_call", "wrong_tool", "wrong_arguments", "unreadable")


def call_error(question: Question, answer: Answer) -> str | None:
    """Return which of `ERRORS` the tool calls in an answer's first turn have, or None if they are right."""
    tool_calls = answer.turns[0].get("tool_calls", ()) if answer.turns else answer.tool_calls
    # An answer has several turns only if its first was meant as a call.
    tried_to_call = answer.turns or answer.has_unreadable_call
    if tried_to_call and not tool_calls:
        return "unreadable"

    given = [call["function"] for call in tool_calls]
    expected = [call["function"] for call in question.calls or ()]
    given_names = Counter(call["name"] for call in given)
    expected_names = Counter(call["name"] for call in expected)
    if given_names < expected_names:
        return "no_call"
    if given_names > expected_names:
        return "needless_call"
    if given_names != expected_names:
        return "wrong_tool"
    if not given and not answer.content.strip():  # The model never came to a decision.
        return "unreadable"

    tools = question.tools or ()
    if Counter(_comparable(call, tools) for call in given) != Counter(_comparable(call, tools) for call in expected):
        return "wrong_arguments"
    return None


def _comparable(call: dict[str, Any], tools: Sequence[dict[str, Any]]) -> Hashable:
    """Return a call's name and arguments as one hashable value. An omitted argument has its schema's default."""
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    if isinstance(arguments, dict):
        for tool in tools:
            schema = tool.get("function", tool)
            if schema.get("name") == call["name"]:
                arguments = _default_arguments(schema) | arguments
    return call["name"], _hashable(arguments)


def _default_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that a tool's JSON schema gives its parameters, or {} if the schema is malformed."""
    try:
        parameters = schema["parameters"]["properties"]
        return {name: parameter["default"] for name, parameter in parameters.items() if "default" in parameter}
    except (AttributeError, KeyError, TypeError):
        return {}


def _hashable(value: Any) -> Hashable:
    """Return a JSON value in a form that can be hashed, and in which true doesn't equal 1."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", *map(_hashable, value)
    if isinstance(value, bool):
        return "bool", value
    return value
