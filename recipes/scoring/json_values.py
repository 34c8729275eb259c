"""Read an answer as JSON, and compare it with a reference."""

import json
from typing import Any, NoReturn

_NOT_JSON = object()


def is_valid_json(answer: str) -> bool:
    return parse_json(answer) is not _NOT_JSON


def json_fields(text: str) -> dict[str, Any]:
    """Return the fields of the JSON object that a text is, or {} if it is anything else."""
    value = parse_json(text)
    return value if isinstance(value, dict) else {}


def right_fields(answer: str, reference: str) -> dict[str, bool]:
    """Return, for each field of a JSON reference, whether the JSON answer has the same value."""
    given = json_fields(answer)
    return {name: is_same_json(given.get(name, _NOT_JSON), value) for name, value in json_fields(reference).items()}


def parse_json(text: str) -> Any:
    """Return the JSON value that a text is, or an object that equals no such value. NaN and Infinity aren't JSON."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _NOT_JSON


def is_same_json(one: object, other: object) -> bool:
    """Compare two JSON values. Unlike with Python's ==, true doesn't equal 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same_json(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same_json, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)
