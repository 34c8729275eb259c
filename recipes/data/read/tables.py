"""CSV, TSV and xlsx. Every cell is text, and the header is the first row that names known columns."""

import csv
import datetime
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import openpyxl

from recipes.data.read.text import MAX_ROW_CHARACTERS, TOO_LARGE, TextFile, is_too_large, open_bytes
from recipes.data.rows import BadRow, Row
from trainers.runtime.errors import Refusal

IsKnown = Callable[[str], bool]
Cells = tuple[int, list[str] | BadRow]
_HEADER_WITHIN = 30  # rows


def read_csv(file: TextFile, is_known: IsKnown) -> Iterator[Row]:
    name = file.name

    def checked_lines() -> Iterator[str]:
        for number, line in enumerate(file.lines(), 1):
            if is_too_large(line):
                raise Refusal(f"{name}, line {number}: {TOO_LARGE}.")
            yield line

    lines = checked_lines()
    start = list(islice(lines, _HEADER_WITHIN))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    usual = "\t" if ".tsv" in name.lower() else ","
    if start and (declared := re.fullmatch(r'"?sep=(.)"?\s*', start[0])):  # Excel's own hint
        delimiters, start[0] = [declared[1]], "\n"
    else:
        delimiters = [usual, *(mark for mark in ",;\t|" if mark != usual)]

    def header(delimiter: str) -> tuple[tuple[int, int], int]:
        return _find_header([next(csv.reader([line], delimiter=delimiter), []) for line in start], is_known)

    delimiter = max(delimiters, key=lambda mark: header(mark)[0])
    skipped = header(delimiter)[1]
    # A file typed as `a, b` has that space in its header too. Elsewhere a leading space belongs to the text.
    spaced = (
        bool(start)
        and delimiter in start[skipped]
        and start[skipped].count(delimiter) == start[skipped].count(delimiter + " ")
    )
    reader = csv.reader(chain(start[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)

    def cells() -> Iterator[Cells]:
        while True:
            number = skipped + reader.line_num + 1
            try:
                yield number, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                problem = (
                    f'a quote is misplaced or never closed ({error}). Quote the whole cell, and double each " in it'
                )
                if skipped + reader.line_num > number:  # it swallowed other rows, which skipping would lose uncounted
                    raise Refusal(f"{name}, line {number}: {problem}.") from None
                yield number, BadRow(problem)

    yield from _named(cells(), f"{name}, line", is_known)


def read_xlsx(path: str, name: str, is_known: IsKnown) -> Iterator[Row]:
    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    book = openpyxl.load_workbook(content, read_only=True, data_only=True)

    def cells(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # some writers store a wrong size
        return ([_displayed(cell) for cell in row] for row in sheet.iter_rows())

    headers = {sheet: _find_header(list(islice(cells(sheet), _HEADER_WITHIN)), is_known) for sheet in book.worksheets}
    with_data = [sheet for sheet, ((known, _), _) in headers.items() if known and sheet.sheet_state == "visible"]
    if len(with_data) > 1:
        titles = ", ".join(sheet.title for sheet in with_data)
        raise Refusal(f"{name} has several sheets of data ({titles}). Save the one that you want as a file of its own.")
    sheet = with_data[0] if with_data else book.active
    rows = islice(enumerate(cells(sheet), 1), headers[sheet][1], None)
    yield from _named(rows, f"{name}, row", is_known, pad=True)


def _find_header(rows: list[list[str]], is_known: IsKnown) -> tuple[tuple[int, int], int]:
    """The likeliest header's (known names, filled cells), and its index."""
    scores = [(len({c for c in row if is_known(c)}), sum(bool(cell.strip()) for cell in row)) for row in rows]
    # A title may be a known name too, but a header of several columns comes before any data.
    index = next((i for i, (known, filled) in enumerate(scores) if known and filled > 1), None)
    lone = next((i for i, (known, _) in enumerate(scores) if known), None)
    if index is None or (
        lone is not None and lone < index and scores[index][0] < 2 and scores[index][1] != len(rows[-1])
    ):
        index = lone
    if index is None:
        index = max(range(len(scores)), key=lambda i: min(scores[i][1], 2), default=0)
    return scores[index] if scores else (0, 0), index


def _named(rows: Iterable[Cells], location: str, is_known: IsKnown, pad: bool = False) -> Iterator[Row]:
    header: list[str] = []
    for number, cells in rows:
        if isinstance(cells, BadRow):
            yield Row(f"{location} {number}", cells)
        elif not any(cell.strip() for cell in cells) or cells == header:  # a header repeats where files were joined
            continue
        elif not header:
            header = cells
            names = [cell.strip().lower() for cell in header if is_known(cell)]
            if twice := {name for name in names if names.count(name) > 1}:
                raise Refusal(f"{location} {number}: two columns are named {min(twice)}. Rename one.")
        elif any(cell.strip() for cell in cells[_width(header) :]) and not pad:
            problem = f"the row has more cells than the header's {_width(header)}. Quote text that holds the separator"
            yield Row(f"{location} {number}", BadRow(problem))
        else:
            if pad:
                cells = cells + [""] * (len(header) - len(cells))
            yield Row(
                f"{location} {number}", {key: cell for key, cell in zip(header, cells, strict=False) if key.strip()}
            )


def _width(header: list[str]) -> int:
    return max(index for index, cell in enumerate(header, 1) if cell.strip())


def _displayed(cell: Any) -> str:
    """A cell as the spreadsheet shows it, for the plain number formats. Dates come out in ISO form."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return openpyxl.utils.escape.unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    with suppress(TypeError, ValueError):
        if plain := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format):
            grouped, digits, decimals, percent = (part or "" for part in plain.groups())
            width = len(digits) + len(decimals) + bool(decimals)
            return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
