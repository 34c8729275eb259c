"""Look up the column that a flag names. Every flag does so through this module.

A name is matched whatever its case and spacing. It may go on as a dotted path, with keys and list indices:

    row                          {"Question": {"stem": "Why?"}, "label.responses": ["billing", "bug"]}
    question.stem                "Why?"
    label.responses.0            "billing"
"""

import difflib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from recipes.data.rows.values import is_blank, parsed_if_structure
from recipes.data.types import BadRow, normalised_column_name

_MAX_NAMES_LISTED = 20


def column_of(row: Mapping[str, Any], name: str) -> str | None:
    """Return the row's column that has this name, or that holds this dotted path. Return None if there is none."""
    column, _ = _split_path(row, name)
    return column


def has_column(row: Mapping[str, Any], name: str) -> bool:
    return column_of(row, name) is not None


def is_path(row: Mapping[str, Any], name: str) -> bool:
    """Return whether the name leads to a value inside one of the row's columns, and not to a whole column."""
    column, rest = _split_path(row, name)
    return column is not None and bool(rest)


def possible_columns(name: str) -> set[str]:
    """Return the normalised names of the columns that could hold a name. For "a.b", those are "a.b" and "a"."""
    parts = name.split(".")
    return {normalised_column_name(".".join(parts[:length])) for length in range(1, len(parts) + 1)}


def cell(row: Mapping[str, Any], name: str, flag: str, names_in_use: Collection[str] = ()) -> Any:
    """Return the value that a flag names, or raise `BadRow`. A path that leads through an empty value gives None.

    If the column is missing, the message suggests another one, but none of the normalised `names_in_use`.
    """
    column, rest = _split_path(row, name)
    if column is None:
        suggestion = _suggestion(row, name, names_in_use)
        raise BadRow(f"field {name}, which --{flag} names, is missing. {suggestion}The columns are: {listed(row)}")

    value = row[column]
    while rest and not is_blank(value):
        holder = parsed_if_structure(value)
        key, rest = _key_inside(holder, rest, name)
        value = holder[key]
    return None if rest else value


class PythonLookup(NamedTuple):
    """Python code that gets a value from the variable `row`, for a --map function that a message recommends."""

    code: str  # such as "row['question']['stem']"
    module: str | None  # the one that the code must import, if any


def python_lookup(row: Mapping[str, Any], name: str, parses_result: bool = False) -> PythonLookup:
    """Return the code for a name that the row has. With `parses_result`, JSON text at its end is parsed too."""
    column, rest = _split_path(row, name)
    value = row[column] if column else None
    code = f"row[{column!r}]"
    module = None
    while rest or (parses_result and isinstance(value, str)):
        if isinstance(value, str):
            module, function = ("json", "loads") if _is_json(value) else ("ast", "literal_eval")
            code = f"{module}.{function}({code})"
            value = parsed_if_structure(value)
        if not rest:
            break
        key, rest = _key_inside(value, rest, name)
        code += f"[{key!r}]"
        value = value[key]  # type: ignore[index]
    return PythonLookup(code, module)


def key_to_replace(row: Mapping[str, Any], name: str) -> str:
    """Return the key under which a new value takes the place of the one that a name leads to.

    That is the column as the row spells it, or the whole path, since a column with dots in its name is found first.
    """
    column, rest = _split_path(row, name)
    return name if rest or column is None else column


def with_inner_values(columns: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each column, and the path and the value of each entry of an object in one."""
    for name, value in columns.items():
        value = parsed_if_structure(value)
        yield name, value
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())


def listed(names: Collection[str]) -> str:
    """Return the first of some columns' names, for a message."""
    return ", ".join(map(str, list(names)[:_MAX_NAMES_LISTED])) or "none"


def _split_path(fields: Mapping[str, Any], path: str) -> tuple[str | None, str]:
    """Return the key at which a path starts, or None, and the rest of the path. A key may itself contain dots."""
    if path in fields:
        return path, ""
    spellings = {normalised_column_name(str(key)): key for key in fields}
    parts = path.split(".")
    for length in range(len(parts), 0, -1):
        start = ".".join(parts[:length])
        key = start if start in fields else spellings.get(normalised_column_name(start))
        if key is not None:
            return key, ".".join(parts[length:])
    return None, path


def _key_inside(holder: object, path: str, name: str) -> tuple[str | int, str]:
    """Return the key or the index of `holder` at which `path` starts, and the rest of it. `name` is the whole path."""
    first, _, rest = path.partition(".")
    problem = f"field {name} is missing: what holds it has no {first}."

    if isinstance(holder, dict):
        key, rest = _split_path(holder, path)
        if key is None:
            raise BadRow(f"{problem} Its keys are: {listed(holder)}")
        return key, rest
    if not isinstance(holder, list):
        raise BadRow(f"{problem} It is neither a list nor an object, so shorten the path")
    if not (first.removeprefix("-").isdecimal() and -len(holder) <= int(first) < len(holder)):
        raise BadRow(f"{problem} It is a list of {len(holder):,} items, which are numbered from 0")
    return int(first), rest


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _suggestion(row: Mapping[str, Any], name: str, names_in_use: Collection[str]) -> str:
    """Return a question that names the column which is most like a missing one, or "" if no column is free."""
    spellings = {normalised_column_name(column): column for column in row}
    free_names = spellings.keys() - set(names_in_use)
    nearest = difflib.get_close_matches(normalised_column_name(name), free_names, n=1, cutoff=0)
    return f"Did you mean {spellings[nearest[0]]}? " if nearest else ""
