"""Read one cell of a row as text, a number, a truth value, or a list or an object.

`field` is always what an error message calls the cell.
"""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from recipes.data.read.class_labels import ClassNumber, with_class_names
from recipes.data.read.json_files import SpelledFloat, parse_json
from recipes.data.read.options import fields_or_bad_row, without_null_keys
from recipes.data.types import BadRow

# What code raises when a nested value lacks a key, or has another type than its format prescribes.
MALFORMED = (AttributeError, LookupError, TypeError)

_TRUE_SPELLINGS = ("true", "1", "+1", "1.0")
_FALSE_SPELLINGS = ("false", "0", "-1", "0.0", "-1.0")
_STARTS_LIKE_STRUCTURE = re.compile(r"\s*[\[{]")
# pandas prints NumPy's arrays without commas, and nested ones as calls.
_PRINTED_ARRAYS = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""  # It is matched only so that its inside is skipped.
    r"|(?P<missing_comma>\})\s+(?=\{)"
    r"|array\(|,\s*dtype=\w+\)"
)


def as_text(value: Any, field: str) -> str:
    """Return a cell as text: a number or a boolean as it was spelled, a class by its name, and null as ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, ClassNumber):
        return value.name
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"field {field} holds a {type(value).__name__} where text is expected. Write it as a string")
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def as_text_or_json(value: Any, field: str) -> str:
    """Return a cell as text, and a list or an object as JSON."""
    if isinstance(value, dict | list):
        return json.dumps(with_class_names(value), ensure_ascii=False, default=str)
    return as_text(value, field)


def as_bare_text(value: Any, field: str) -> str:
    """Return a cell that may be meant as a number, as text without surrounding spaces. A class gives its number."""
    if isinstance(value, ClassNumber):
        return str(int(value))
    return as_text(value, field).strip()


def as_number(value: Any, field: str) -> float:
    """Return a cell as a finite number. An empty cell is zero."""
    text = as_bare_text(value, field)
    with suppress(ValueError):
        number = float(text or 0)
        if math.isfinite(number):
            return number
    raise BadRow(f"field {field} is {text[:40]!r}, which is not a number. Write it as 0.5")


def as_truth(value: Any, field: str) -> bool | None:
    """Return True for true or 1, False for false, 0 or -1, and None for anything else."""
    if isinstance(value, list | dict):
        return None
    text = as_bare_text(value, field).lower()
    if text in _TRUE_SPELLINGS:
        return True
    if text in _FALSE_SPELLINGS:
        return False
    return None


def as_structure(value: Any, field: str) -> Any:
    """Return a cell that must be a list or an object. A table holds those as JSON text, or as Python prints them."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BadRow as json_error:
        printed = _parse_python_literal(value)
        if not isinstance(printed, list | dict):
            raise BadRow(f"field {field}: {json_error}") from None

    checked = fields_or_bad_row({field: printed})
    if isinstance(checked, BadRow):
        raise checked
    return without_null_keys(printed)


def parsed_if_structure(value: Any) -> Any:
    """Return the list or the object that a text spells. Return any other text, and any other value, unchanged."""
    if isinstance(value, str) and _STARTS_LIKE_STRUCTURE.match(value):
        with suppress(BadRow):
            return as_structure(value, "")
    return value


def is_blank(value: object) -> bool:
    """Return whether a cell is null or "". A JSON file has the first where a table has the second."""
    return value is None or (isinstance(value, str) and not value)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _parse_python_literal(text: str) -> object:
    """Return the value that Python or pandas has printed as `text`, or None if it isn't such a text."""

    def as_plain_python(match: re.Match[str]) -> str:
        if match["missing_comma"]:
            return "},"
        return match["string"] or ""

    try:
        return ast.literal_eval(_PRINTED_ARRAYS.sub(as_plain_python, text.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
