"""Cut rows out of JSON text, and leave every other character as it is.

    {"version": 1.10, "data": [{"id": 1}, {"id": 2}, {"id": 3}]}
    {"version": 1.10, "data": [{"id": 1}, {"id": 3}]}                without the row at the position (1, 2)

A position is the number of a top-level value, or of an item of the top-level array, followed by the row's number inside
that value if it is a wrapper such as {"data": [...]}.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable

Position = tuple[int, ...]
Span = tuple[int, int]

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,:\ufeff]*")


def without_json_rows(text: str, positions: Iterable[Position]) -> str:
    """Return a JSON file's text without the rows at these positions, or "" if no row is left."""
    start = _skip_separators(text, 0)
    is_array = text.startswith("[", start)
    return _without_values(text, start + 1 if is_array else start, positions)


def joined_arrays(texts: list[str]) -> str:
    """Return one JSON array with the items of all these arrays, none of which may be empty."""
    contents = [text.strip().removeprefix("[").removesuffix("]").rstrip().removesuffix(",") for text in texts]
    return "[" + ",".join(contents) + "\n]\n"


def _without_values(text: str, start: int, positions: Iterable[Position]) -> str:
    """Return the text without some of the values that follow one another from `start`, or "" if none is left."""
    inner_positions = defaultdict(set)
    for position in positions:
        inner_positions[position[0]].add(position[1:])

    spans = _value_spans(text, start)
    next_starts = [span[0] for span in spans[1:]] + [spans[-1][1]]
    pieces = []
    for number, ((value_start, value_end), next_start) in enumerate(zip(spans, next_starts, strict=True), 1):
        value = text[value_start:value_end]
        if () in inner_positions[number]:
            continue
        if inner_positions[number]:
            value = _without_values(value, _start_of_wrapped_rows(value), inner_positions[number])
        if value:  # A wrapper goes with its last row, since {"data": []} would be read as a row.
            pieces += [value, text[value_end:next_start]]
    if not pieces:
        return ""
    pieces.pop()  # No comma may follow the last value.
    return text[: spans[0][0]] + "".join(pieces) + text[spans[-1][1] :]


def _start_of_wrapped_rows(wrapper: str) -> int:
    """Return the index after the "[" of a wrapper's only list."""
    keys_and_values = _value_spans(wrapper, 1)
    return next(start + 1 for start, _ in keys_and_values if wrapper[start] == "[")


def _value_spans(text: str, start: int) -> list[Span]:
    """Return where each value starts and ends, from `start` to the end of the array, the object or the text."""
    spans = []
    start = _skip_separators(text, start)
    while start < len(text) and text[start] not in "]}":
        _, end = _DECODER.raw_decode(text, start)
        spans.append((start, end))
        start = _skip_separators(text, end)
    return spans


def _skip_separators(text: str, start: int) -> int:
    match = _BETWEEN_VALUES.match(text, start)
    return match.end() if match else start
