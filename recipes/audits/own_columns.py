"""Add a row's own columns to its line of audit.csv, so that the user can find the row by its id."""

import re
from collections.abc import Iterable
from typing import Any

_PREFIX = "row_"
_BASE64_IMAGE = re.compile(r"(data:[\w/+.-]*;base64,|iVBORw0KGg|/9j/)[\w+/=\s]{32}")  # a data URL, a PNG or a JPEG


def names_beside(audit_columns: Iterable[str], own_columns: Iterable[str]) -> dict[str, str]:
    """Return the name in audit.csv of each own column: `answer` becomes `row_answer`, since the audit has that name."""
    own_columns = list(dict.fromkeys(own_columns))
    reserved = {_comparable(name) for name in audit_columns}
    taken = reserved | {_comparable(name) for name in own_columns}

    names = {}
    for column in own_columns:
        name = column
        if _comparable(column) in reserved:
            while _comparable(name) in taken:
                name = _PREFIX + name
            taken.add(_comparable(name))
        names[column] = name
    return names


def without_file_content(value: Any) -> Any:
    """Return a row's value with a short description in place of each image or other file that it holds."""
    if isinstance(value, dict):
        return {key: without_file_content(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_file_content(item) for item in value]
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    if isinstance(value, str) and _BASE64_IMAGE.match(value):
        return f"({len(value):,} characters of base64)"
    return value


def _comparable(name: str) -> str:
    """Return a column's name as spreadsheets and the data readers compare it: `Answer` is the same as `answer`."""
    return name.strip().lower()
