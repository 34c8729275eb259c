"""Read JSON and JSON Lines files. The two are told apart by their content, and not by their extension.

    {"text": "a"}                 [{"text": "a"},            {"data": [{"text": "a"},
    {"text": "b"}                  {"text": "b"}]                      {"text": "b"}]}

All three give the same two rows. The third form, an object with the rows under a key such as "data", is called a
wrapper here.

Arrays are streamed through Python's own decoder, so that a row is read in the same way in every form. The ijson library
would change the spelling of 1e-05, refuse NaN, and turn half of a surrogate pair into a question mark.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from recipes.data.read.options import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, fields_or_bad_row
from recipes.data.read.text import TextFile, is_line_too_long
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "instances", "train")
_WRAPPER_START = re.compile(rf'\s*\{{.*?"({"|".join(_WRAPPER_KEYS)})"\s*:\s*\[\s*\{{', re.DOTALL)
# An object with more keys than this, or with one of the fields below, is a row and not a wrapper.
_MAX_WRAPPER_KEYS = 4
_ROW_FIELDS = {"text", "prompt", "question", "instruction"}
_LARGE_WRAPPER = object()  # What `_JsonStream.read_value` returns for a wrapper that is too large to parse at once.

_LOOKAHEAD_CHARACTERS = 1 << 16
# A number or a word such as `true` that ends this close to the end of the buffer may continue in the unread text.
_BUFFER_MARGIN_CHARACTERS = 32
_EXCERPT_CHARACTERS = 30
_NOT_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class SpelledFloat(float):
    """A float that remembers how the file spelled it.

    The JSON number 1.10 must become "1.10" where it is used as text, but stay a number in a tool call's arguments.
    """

    __slots__ = ("spelling",)
    spelling: str

    def __new__(cls, spelling: str) -> "SpelledFloat":
        """Create a float that remembers how the file spelled it, such as "1.50"."""
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def _parse_constant(name: str) -> SpelledFloat | None:
    """Return the value of NaN, Infinity or -Infinity. NaN becomes None, since pandas writes it for a missing value."""
    return None if name == "NaN" else SpelledFloat(name)


_DECODER = json.JSONDecoder(parse_float=SpelledFloat, parse_constant=_parse_constant, strict=False)


def parse_json(text: str) -> Any:
    """Parse JSON text in the same way as a row of a file. Raise `BadRow` if it is invalid or exceeds a row's limits."""
    value = _parse_or_bad_row(text)
    if isinstance(value, BadRow):
        raise value
    return value


def read_json(file: TextFile) -> Iterator[Row]:
    """Yield the rows of a JSON or JSON Lines file."""
    if not _is_json_lines(file):
        yield from _read_multiline_json(file)
        return
    for line_number, line in enumerate(file.lines(), 1):
        if line.strip() or is_line_too_long(line):
            yield from parse_json_line(line, f"{file.name}, line {line_number}")


def parse_json_line(line: str, location: str) -> Iterator[Row]:
    """Return the rows in one line of JSON. That is a single row, unless the line is a wrapper like {"data": [...]}."""
    value = BadRow(TOO_LARGE) if is_line_too_long(line) else _parse_or_bad_row(line)
    return _rows_in_value(value, location)


def _is_json_lines(file: TextFile) -> bool:
    """Return whether the file has one JSON value per line, judging by its first two lines that aren't blank."""
    first_lines: list[str] = []
    for line in file.lines():
        if is_line_too_long(line) and not first_lines:
            # This line may never end, so the decision must be made without reading any further.
            starts_array = line.lstrip().startswith("[")
            return not (starts_array or _WRAPPER_START.match(line[:_LOOKAHEAD_CHARACTERS]))
        if line.strip():
            first_lines.append(line.strip())
        if len(first_lines) == 2:
            break
    if not first_lines:
        return True

    first = first_lines[0]
    if first.startswith("["):  # This is one array of rows, unless each line is an array, such as a list of messages.
        return len(first_lines) == 2 and first.endswith("]") and first_lines[1].startswith("[")
    if not first.startswith("{"):
        return True
    if first.endswith(("{", "[")):  # The object continues on the next line.
        return False
    if len(first_lines) == 1:
        return True
    # One complete object is enough, because the other line may be a broken row.
    return any(line.startswith("{") and line.endswith("}") for line in first_lines)


class _JsonStream:
    """Reads the JSON values of a file one at a time, and keeps little more than the current value in memory."""

    def __init__(self, file: TextFile) -> None:
        self.line_number = 1  # The line of the file that `_position` is in.
        self._file_name = file.name
        self._unread_pieces = file.line_pieces()
        self._buffer = ""
        self._position = 0  # The index in `_buffer` of the first character that has not been consumed.
        # A row that is too large can only be skipped if its end is found, so the search then goes further.
        self._max_value_characters = 4 * MAX_ROW_CHARACTERS if file.options.skip_bad_rows else MAX_ROW_CHARACTERS

    def peek(self) -> str:
        """Skip white space, and return the next character without consuming it, or "" at the end of the file."""
        while True:
            match = _NOT_SPACE.search(self._buffer, self._position)
            self._advance_to(match.start() if match else len(self._buffer))
            if match or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def accept(self, character: str) -> bool:
        """Consume `character` if it comes next after white space, and return whether it did."""
        is_next = self.peek() == character
        if is_next:
            self._position += 1
        return is_next

    def read_value(self, may_be_wrapper: bool = False) -> object:
        """Consume and return the next JSON value, or a `BadRow` if it exceeds a row's limits.

        With `may_be_wrapper`, an object like {"data": [...]} that is larger than a row may be is not consumed.
        `_LARGE_WRAPPER` is returned, and the caller must read the object piece by piece.
        """
        self.peek()
        while True:  # Decode the value again with more of the file, until the buffer is sure to hold all of it.
            value, end = self._try_to_decode()
            size = end - self._position
            is_too_large = size > MAX_ROW_CHARACTERS
            if is_too_large and may_be_wrapper and self._is_at_wrapper():
                return _LARGE_WRAPPER
            if size > self._max_value_characters and isinstance(value, json.JSONDecodeError):
                raise self.refusal(f"{TOO_LARGE}.")
            ends_inside_buffer = end < len(self._buffer) - _BUFFER_MARGIN_CHARACTERS
            if ends_inside_buffer or not self._read_more():
                break

        # After a syntax error there is no telling where the next value starts, so this row can't be skipped.
        if isinstance(value, json.JSONDecodeError):
            self._advance_to(value.pos)
            excerpt = self._buffer[self._position : self._position + _EXCERPT_CHARACTERS]
            raise self.syntax_refusal(f"{value.msg.removesuffix(' at')} at {excerpt!r}")
        text = self._buffer[self._position : end]
        self._advance_to(end)
        return BadRow(TOO_LARGE) if is_too_large else _value_or_bad_row(value, text)

    def read_array_items(self) -> Iterator[tuple[int, object]]:
        """Yield the line number and the value of each item of the array whose "[" has just been consumed."""
        while not self.accept("]"):
            if not self.peek():
                raise self.refusal("the JSON array is never closed. Check that the file is complete.")
            yield self.line_number, self.read_value()
            self.accept(",")

    def refusal(self, problem: str) -> Refusal:
        """Return the error for a problem at the current line."""
        return Refusal(f"{self._file_name}, line {self.line_number}: {problem}")

    def syntax_refusal(self, detail: str) -> Refusal:
        """Return the error for invalid JSON at the current line."""
        return self.refusal(f"{_invalid_json(detail)}.")

    def _is_at_wrapper(self) -> bool:
        """Return whether the next value starts like a wrapper, such as {"data": [{...}]}."""
        start = self._buffer[self._position : self._position + _LOOKAHEAD_CHARACTERS]
        return bool(_WRAPPER_START.match(start))

    def _try_to_decode(self) -> tuple[object, int]:
        """Return the next value in the buffer or the `JSONDecodeError`, and the index that the decoder reached."""
        try:
            return _DECODER.raw_decode(self._buffer, self._position)
        except json.JSONDecodeError as error:
            # For a string without an end, `error.pos` is where the string starts.
            if error.msg.startswith("Unterminated"):
                return error, len(self._buffer)
            return error, error.pos
        except RecursionError:
            raise self.refusal(f"{TOO_DEEP}.") from None
        except ValueError as error:  # An integer has more digits than Python converts.
            raise self.syntax_refusal(str(error)) from None

    def _advance_to(self, position: int) -> None:
        """Consume the buffer up to `position`, and count the lines that are passed."""
        self.line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Add more of the file to the buffer, and drop the consumed text. Return False at the end of the file.

        The unconsumed text is about doubled each time, so that a long value is decoded only a few times.
        """
        unconsumed_characters = len(self._buffer) - self._position
        wanted_characters = min(max(unconsumed_characters, _LOOKAHEAD_CHARACTERS), MAX_ROW_CHARACTERS // 2)
        pieces = []
        for piece in self._unread_pieces:
            pieces.append(piece)
            wanted_characters -= len(piece)
            if wanted_characters <= 0:
                break
        if not pieces:
            return False
        self._buffer = "".join([self._buffer[self._position :], *pieces])
        self._position = 0
        return True


def _read_multiline_json(file: TextFile) -> Iterator[Row]:
    """Yield the rows of a file that is not JSON Lines: either one array, or objects one after another."""
    stream = _JsonStream(file)
    if stream.accept("["):
        for item_number, (line_number, value) in enumerate(stream.read_array_items(), 1):
            yield from _rows_in_value(value, f"{file.name}, line {line_number} (item {item_number})")
        if stream.peek():
            raise stream.refusal("there is more text after the end of the JSON array. Check that the file is intact.")
        return

    item_number = 0
    while stream.peek():
        item_number += 1
        location = f"{file.name}, line {stream.line_number} (item {item_number})"
        value = stream.read_value(may_be_wrapper=True)
        if value is _LARGE_WRAPPER:
            yield from _read_large_wrapper(stream, location)
        else:
            yield from _rows_in_value(value, location)
        stream.accept(",")


def _read_large_wrapper(stream: _JsonStream, location: str) -> Iterator[Row]:
    """Yield the rows of an object like {"data": [...]} one at a time, since it is too large to parse at once."""
    stream.accept("{")
    has_read_rows = False
    while not stream.accept("}"):
        key = stream.read_value()
        if not stream.accept(":"):
            raise stream.syntax_refusal("a colon is missing")
        is_list = stream.accept("[")
        if not is_list:
            stream.read_value()  # The wrapper's other entries are metadata, and are skipped.
        elif has_read_rows or key not in _WRAPPER_KEYS:
            raise stream.refusal(
                f"the JSON object has a second list, {key}, besides the list of rows. Save each list in a file of its "
                "own."
            )
        else:
            has_read_rows = True
            for row_number, (_, value) in enumerate(stream.read_array_items(), 1):
                yield from _rows_in_value(value, f"{location}, row {row_number}")
        stream.accept(",")


def _rows_in_value(value: object, location: str) -> Iterator[Row]:
    """Yield a parsed JSON value as a row, or each of its rows if it is a wrapper. A list of messages is a chat."""
    wrapped_rows = _wrapped_rows(value)
    if wrapped_rows:
        for row_number, row in enumerate(wrapped_rows, 1):
            yield from _rows_in_value(row, f"{location}, row {row_number}")
    elif isinstance(value, dict | BadRow):
        yield Row(location, value)
    elif isinstance(value, list) and value and _is_message(value[0]):
        yield Row(location, {"messages": value})
    else:
        yield Row(location, BadRow('the row is not a JSON object. Write it with named fields, such as {"text": ...}'))


def _wrapped_rows(value: object) -> list:
    """Return the rows inside a wrapper such as {"data": [{...}, {...}]}, or [] if the value is not a wrapper."""
    if not isinstance(value, dict) or len(value) > _MAX_WRAPPER_KEYS or _ROW_FIELDS & value.keys():
        return []
    list_keys = [key for key, item in value.items() if isinstance(item, list)]
    if len(list_keys) != 1 or list_keys[0] not in _WRAPPER_KEYS:
        return []
    items = value[list_keys[0]]
    # A list of messages is the chat of a single row.
    holds_rows = items and isinstance(items[0], dict) and not _is_message(items[0])
    return items if holds_rows else []


def _is_message(value: object) -> bool:
    """Return whether a JSON value looks like one message of a chat."""
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _parse_or_bad_row(text: str) -> object:
    """Return the value of JSON text, or a `BadRow` if the text is invalid or the value exceeds a row's limits."""
    text = text.rstrip("\r\n")  # An error at the end of a line would be reported as column 1 of the next.
    try:
        return _value_or_bad_row(_DECODER.decode(text), text)
    except RecursionError:
        return BadRow(TOO_DEEP)
    except json.JSONDecodeError as error:
        return BadRow(_invalid_json(f"{error.msg.removesuffix(' at')} at column {error.colno}"))
    except ValueError as error:  # An integer has more digits than Python converts.
        return BadRow(_invalid_json(str(error)))


def _invalid_json(detail: str) -> str:
    return f"not valid JSON ({detail}). Correct the syntax"


def _value_or_bad_row(value: object, text: str) -> object:
    """Return the value that was parsed from `text`, or a `BadRow` if it is nested too deeply or isn't valid Unicode.

    Searching the text is cheap, and shows for most values that they don't need the slower checks.
    """
    may_be_too_deep = text.count("{") + text.count("[") > MAX_DEPTH
    if may_be_too_deep and isinstance(value, dict | list):
        value = fields_or_bad_row(value)
    if isinstance(value, BadRow):
        return value
    # The decoder joins each valid pair of surrogates into one character, so any that remains in the value is unpaired.
    if _SURROGATE_ESCAPE.search(text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        return BadRow(
            "the row contains half of a Unicode character (an unpaired surrogate escape, \\uD800-\\uDFFF). Remove or "
            "complete it"
        )
    return value
