"""Copy JSON, CSV and plain text files without some rows. The encoding and the line endings stay as they are."""

import io
import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from recipes.config.data_files import CSV, file_format
from recipes.data.copies.json_text import joined_arrays, without_json_rows
from recipes.data.copies.originals import CannotCopy, Original
from recipes.data.read.charsets import EncodingDetector, obvious_utf_encoding
from recipes.data.read.text import TextFile, open_bytes

_BYTE_ORDER_MARK = "\ufeff"
_BYTES_TO_FIND_ENCODING = 1 << 16
# With this error handler, bytes that aren't valid in the encoding are written back as they were read.
_KEEP_BYTES = "surrogateescape"


def copy_text_files(originals: list[Original], removed: set[str], copy: Path) -> None:
    """Write the files one after another to `copy`, without the rows whose locations are in `removed`."""
    decoded = [_decode(original.file) for original in originals]
    texts = [text.removeprefix(_BYTE_ORDER_MARK) for text, _ in decoded]
    first_text, encoding = decoded[0]

    if file_format(originals[0].file.name) in CSV:
        content = _copy_tables(originals, texts, removed)
    else:
        content = _copy_json_or_lines(originals, texts, removed)
    mark = _BYTE_ORDER_MARK if first_text.startswith(_BYTE_ORDER_MARK) else ""
    copy.write_bytes((mark + content).encode(encoding, _KEEP_BYTES))


def _decode(file: TextFile) -> tuple[str, str]:
    """Return a file's text with its own line endings, and the encoding that turns the text back into its bytes."""
    with open_bytes(file.path) as opened:
        content = opened.read()
    encoding = obvious_utf_encoding(content) or file.options.encoding
    start = content[:_BYTES_TO_FIND_ENCODING]
    if not encoding and b"\0" in start:  # This is UTF-16 or UTF-32 without a byte-order mark.
        encoding = EncodingDetector(file.name).detect(start, 1)
    encoding = encoding or "utf-8"  # Windows-1252 passes through UTF-8 unchanged, thanks to `_KEEP_BYTES`.
    return content.decode(encoding, _KEEP_BYTES), encoding


def _copy_json_or_lines(originals: list[Original], texts: list[str], removed: set[str]) -> str:
    """Return the text of the copy of JSON, JSON Lines or plain text files."""
    parts = [_without_rows(original, text, removed) for original, text in zip(originals, texts, strict=True)]
    if len(parts) == 1:
        return parts[0]

    places = [place for original in originals for place in original.places.values()]
    if not any(place.item or place.inner_rows for place in places):
        return _joined_lines(parts)
    are_arrays = all(place.item for place in places) and all(text.lstrip().startswith("[") for text in texts)
    if are_arrays:
        return joined_arrays([part for part in parts if part])
    raise CannotCopy("its files are neither all JSON Lines nor all JSON arrays. Audit each file on its own.")


def _without_rows(original: Original, text: str, removed: set[str]) -> str:
    """Return the text of one JSON, JSON Lines or plain text file without the removed rows."""
    places = original.places_of(removed)
    if any(place.item for place in places):
        return without_json_rows(text, [(place.item or 1, *place.inner_rows) for place in places])

    lines = _lines(text)
    wrapped_rows_by_line = defaultdict(list)
    for place in places:
        if place.inner_rows:
            wrapped_rows_by_line[place.line].append((1, *place.inner_rows))
        else:
            lines[place.line - 1] = ""
    for line_number, positions in wrapped_rows_by_line.items():
        lines[line_number - 1] = without_json_rows(lines[line_number - 1], positions)
    return "".join(lines)


def _copy_tables(originals: list[Original], texts: list[str], removed: set[str]) -> str:
    """Return the text of the copy of CSV files: all that the first file has above its rows, and then the kept rows."""
    tables = [_split_table(original, text, removed) for original, text in zip(originals, texts, strict=True)]
    first_head, _ = tables[0]
    for original, (head, _) in zip(originals, tables, strict=True):
        if _header_line(head) != _header_line(first_head):
            raise CannotCopy(
                f"{original.file.name} and {originals[0].file.name} have different headers. Audit each file on its own."
            )
    return "".join(first_head) + _joined_lines([body for _, body in tables])


def _split_table(original: Original, text: str, removed: set[str]) -> tuple[list[str], str]:
    """Return the lines above a CSV file's first row, and the text of the rows that are kept."""
    lines = _lines(text)
    starts = [place.line - 1 for place in original.places.values()]
    head = lines[: starts[0]]
    header_words = _sorted_words(_header_line(head))

    kept_lines = []
    # A cell may have line breaks, so a row's lines are all those before the next row.
    for location, (start, end) in zip(original.places, pairwise([*starts, len(lines)]), strict=True):
        if location not in removed:
            kept_lines += lines[start:end]
        elif header_words:  # In files that were joined, a repeated header names the columns of the rows below it.
            kept_lines += [line for line in lines[start + 1 : end] if _sorted_words(line) == header_words]
    return head, "".join(kept_lines)


def _header_line(head: list[str]) -> str:
    """Return the last line that has a word, without its line ending, or "" for a table without a header."""
    return next((line.strip() for line in reversed(head) if _sorted_words(line)), "")


def _sorted_words(line: str) -> list[str]:
    return sorted(re.findall(r"[^\W_]+", line.lower()))


def _lines(text: str) -> list[str]:
    """Split a text where the readers do. `str.splitlines` would also split at characters such as U+2028."""
    return io.StringIO(text, newline="").readlines()


def _joined_lines(parts: list[str]) -> str:
    """Join texts so that each starts on a line of its own."""
    *earlier_parts, last_part = parts
    ended_parts = [part if part.endswith(("\n", "\r")) else f"{part}\n" for part in earlier_parts if part]
    return "".join([*ended_parts, last_part])
