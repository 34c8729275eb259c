"""JSON and JSON Lines, told apart by their content and not their name."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from recipes.data.read.text import MAX_ROW_CHARACTERS, TOO_LARGE, TextFile, is_too_large
from recipes.data.rows import BadRow, Row
from trainers.runtime.errors import Refusal

MAX_DEPTH = 64
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it"
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "train")
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class SpelledFloat(float):
    """A number that remembers how it was written: 1.10 as text, and 1.1 as a tool call's argument."""

    spelling: str

    def __new__(cls, spelling: str) -> "SpelledFloat":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_float=SpelledFloat, parse_constant=lambda name: None if name == "NaN" else SpelledFloat(name), strict=False
)


def parse_json(text: str) -> Any:
    try:
        return _checked(_DECODER.decode(text), text)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(_invalid(error)) from None


def read_json(file: TextFile) -> Iterator[Row]:
    if not _is_line_based(file):
        yield from _read_document(file)
        return
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            value = BadRow(TOO_LARGE) if is_too_large(line) else parse_json(line)
        except BadRow as error:
            value = error
        yield from _rows(value, f"{file.name}, line {number}")


def _is_line_based(file: TextFile) -> bool:
    start = list(islice(filter(None, map(str.strip, file.lines())), 2))
    if start and start[0].startswith("["):
        return len(start) == 2 and start[0].endswith("]") and start[1].startswith("[")
    if not start or not start[0].startswith("{"):
        return True
    if start[0].endswith(("{", "[")):
        return False
    if len(start) == 1:
        return not is_too_large(start[0])
    return any(line.startswith("{") and line.endswith("}") for line in start)  # the other may be the broken one


def _read_document(file: TextFile) -> Iterator[Row]:
    """An array, or objects one after another. Items are parsed one at a time, so that each has a line number."""
    name, text = file.name, "".join(file.lines(whole=True))

    def skip(position: int, *marks: str) -> int:
        position = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        return skip(position + 1) if text.startswith(marks, position) else position

    is_array = text.startswith("[", skip(0))
    position, line, counted, item = skip(0, "["), 1, 0, 0
    while position < len(text) and not (is_array and text[position] == "]"):
        line, counted, item = line + text.count("\n", counted, position), position, item + 1
        try:
            value, end = _DECODER.raw_decode(text, position)
        except RecursionError:
            raise Refusal(f"{name}, line {line}: {_TOO_DEEP}.") from None
        except ValueError as error:  # past this point the items can't be told apart, so none can be skipped
            raise Refusal(f"{name}, line {getattr(error, 'lineno', line)}: {_invalid(error)}.") from None
        try:
            is_oversized = end - position > MAX_ROW_CHARACTERS and _unwrapped(value) is None
            value = BadRow(TOO_LARGE) if is_oversized else _checked(value, text[position:end])
        except BadRow as error:
            value = error
        yield from _rows(value, f"{name}, line {line} (item {item})")
        position = skip(end, ",")
    if is_array and text[position:].strip() != "]":
        problem = "text follows the array's end" if position < len(text) else "the array is never closed"
        raise Refusal(f"{name}, line {text.count(chr(10), 0, position) + 1}: {problem}. Is the file whole?")


def _rows(value: Any, location: str) -> Iterator[Row]:
    if (items := _unwrapped(value)) is not None:
        for number, item in enumerate(items, 1):
            yield from _rows(item, f"{location}, row {number}")
    elif isinstance(value, dict | BadRow):
        yield Row(location, value)
    elif isinstance(value, list) and value and isinstance(value[0], dict) and {"role", "from"} & value[0].keys():
        yield Row(location, {"messages": value})
    else:
        yield Row(location, BadRow('the row is not a JSON object. Write it as {"text": ...}, with named fields'))


def _unwrapped(value: Any) -> list | None:
    """The rows of {"data": [...]} and the like."""
    if not isinstance(value, dict) or len(value) > 4:
        return None
    lists = [key for key, item in value.items() if isinstance(item, list)]
    if len(lists) == 1 and lists[0] in _WRAPPERS and not {"text", "prompt", "question", "instruction"} & value.keys():
        with suppress(IndexError):
            if isinstance(value[lists[0]][0], dict) and not {"role", "from"} & value[lists[0]][0].keys():
                return value[lists[0]]
    return None


def _checked(value: Any, text: str) -> Any:
    if text.count("{") + text.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            children = (
                item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
            )
            level = [child for group in children for child in group if isinstance(child, dict | list)]
        if level:
            raise BadRow(_TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise BadRow("the row holds half of a character (a lone \\uD800-\\uDFFF escape). Remove or complete it")
    return value


def _invalid(error: ValueError) -> str:
    detail = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"not valid JSON ({detail}). Correct it there"
