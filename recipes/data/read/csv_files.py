"""Read CSV and TSV files: detect the separator, split the lines into cells, and catch stray quotes.

A stray quote at the start of a cell makes a CSV parser join the following lines into that cell, up to the next quote:

    question,answer
    q1,"Opening quote
    q2,it is 5"

This could be one row or two, so the file is refused, and --table_quotes settles it.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from recipes.data.read.options import MAX_ROW_CHARACTERS, TOO_LARGE
from recipes.data.read.tables import (
    HEADER_SEARCH_ROWS,
    IsKnownColumn,
    NumberedCells,
    check_rows_above_header,
    find_header,
    rows_below_header,
)
from recipes.data.read.text import TextFile, is_line_too_long
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\s*')  # Excel accepts a first line such as `sep=;`.
_MAX_HEADER_CHARACTERS = 100_000
# A number such as the one in "costs $1,200". At the start of a cell, the same characters may well be two cells.
_GROUPED_NUMBER_IN_TEXT = re.compile(r"(?<=[^\w,.:/-])\d{1,3}(,\d{3})+\b")


class _Dialect(NamedTuple):
    """How the cells of a CSV file are separated."""

    delimiter: str
    has_space_after_delimiter: bool  # The file was typed as `a, b`, and that space is not part of the cell.


def read_csv(file: TextFile, is_known_column: IsKnownColumn) -> Iterator[Row]:
    """Yield the rows below the header of a CSV or TSV file, with every cell as text."""
    lines = _lines_within_limit(file)
    first_lines = list(islice(lines, HEADER_SEARCH_ROWS))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))

    hint = _DELIMITER_HINT.fullmatch(first_lines[0]) if first_lines else None
    if hint:
        delimiter = hint[1]
        first_lines[0] = "\n"  # Blanking the hint, and not removing it, keeps the line numbers right.
    else:
        delimiter = _detect_delimiter(first_lines, file.name, is_known_column)

    first_rows = _split_each_line(first_lines, delimiter)
    header_index = 0 if file.options.column_names else find_header(first_rows, is_known_column).row_index
    check_rows_above_header(first_rows, header_index, file, "line")

    # A file that was typed as `a, b` has that space in its header too. In any other file, a leading space is text.
    header_line = first_lines[header_index] if first_lines else ""
    has_spaces = delimiter in header_line and header_line.count(delimiter) == header_line.count(delimiter + " ")
    lines_from_header = chain(first_lines[header_index:], lines)
    parser = _RowParser(lines_from_header, header_index + 1, file, _Dialect(delimiter, has_spaces))
    yield from rows_below_header(parser.rows(), file, "line", is_known_column)


def _lines_within_limit(file: TextFile) -> Iterator[str]:
    """Yield the file's lines, and raise `Refusal` at a line that is longer than a row may be."""
    for line_number, line in enumerate(file.lines(), 1):
        if is_line_too_long(line):
            raise Refusal(f"{file.name}, line {line_number}: {TOO_LARGE}.")
        yield line


def _split_each_line(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return the cells of each line, parsed on its own so that an open quote can't affect the search for the header."""
    return [next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter), []) for line in lines]


def _detect_delimiter(first_lines: list[str], file_name: str, is_known_column: IsKnownColumn) -> str:
    """Return the delimiter that gives a header with known column names, or else the one that splits the most lines.

    If nothing tells two delimiters apart, the usual one for the file's extension wins.
    """
    usual = "\t" if ".tsv" in file_name.lower() else ","
    delimiters = [usual, *_DELIMITERS.replace(usual, "")]
    headers = {
        delimiter: find_header(_split_each_line(first_lines, delimiter), is_known_column) for delimiter in delimiters
    }

    def score_by_names(delimiter: str) -> tuple[bool, int, int, int]:
        header = headers[delimiter]
        is_convincing = header.known_names > 0 and header.filled_cells > 1
        # Among convincing headers the earliest wins, since cells in the rows below it may contain known names too.
        earliness = -header.row_index if is_convincing else 0
        return is_convincing, earliness, header.known_names, header.filled_cells

    def score_by_lines(delimiter: str) -> tuple[int, int, int]:
        header = headers[delimiter]
        # A title with a comma can make up for a header without one. In such a tie, the later start is the table's.
        return _count_split_lines(first_lines, delimiter), header.row_index, header.filled_cells

    has_known_name = any(header.known_names for header in headers.values())
    return max(delimiters, key=score_by_names if has_known_name else score_by_lines)


def _count_split_lines(lines: list[str], delimiter: str) -> int:
    """Return how many of the lines belong to a row that has several cells with this delimiter."""
    reader = csv.reader(lines, delimiter=delimiter)
    split_lines = 0
    lines_before_row = 0
    with suppress(csv.Error):  # A cell is too large. If this is the file's delimiter, `_RowParser` will say so.
        for cells in reader:
            if len(cells) > 1:
                split_lines += reader.line_num - lines_before_row
            lines_before_row = reader.line_num
    return split_lines


class _RowParser:
    """Splits the lines of a CSV file into cells, starting at its header, and watches for stray quotes."""

    def __init__(self, lines: Iterator[str], first_line_number: int, file: TextFile, dialect: _Dialect) -> None:
        self._lines = lines
        self._file = file
        self._dialect = dialect
        self._line_number = first_line_number  # The line on which the current row starts.
        self._row_lines: list[str] = []  # The lines of the current row. A quoted cell can span several.
        self._column_count = 0
        # Stray quotes are not looked for once the user or the file has shown how quotes are meant.
        self._trusts_quotes = file.options.table_quotes != "auto"

    def rows(self) -> Iterator[NumberedCells]:
        """Yield the line number and the cells of each row, or a `BadRow` for a line with invalid quotes."""
        reader = csv.reader(
            self._recorded_lines(),
            delimiter=self._dialect.delimiter,
            strict=True,
            skipinitialspace=self._dialect.has_space_after_delimiter,
            quoting=csv.QUOTE_NONE if self._file.options.table_quotes == "text" else csv.QUOTE_MINIMAL,
        )
        while True:
            self._line_number += len(self._row_lines)
            self._row_lines.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield self._line_number, self._bad_row_for(error)
                continue
            self._check_for_stray_quote(cells)
            yield self._line_number, cells

    def _recorded_lines(self) -> Iterator[str]:
        """Yield the lines for `csv.reader`, and record those of the current row. Refuse a row that grows too large."""
        row_size = 0
        for line in self._lines:
            if not self._row_lines:
                row_size = 0
            row_size += len(line)
            if row_size > MAX_ROW_CHARACTERS + 1:  # The final newline doesn't count.
                raise self._refusal(f"a quote is never closed, or {TOO_LARGE}.")
            self._row_lines.append(line)
            yield line

    def _bad_row_for(self, error: csv.Error) -> BadRow:
        """Return the `BadRow` for a line that `csv.reader` can't parse. Raise `Refusal` if it spans several lines."""
        problem = (
            f'a quote is misplaced or never closed ({error}). Put quotes around the whole cell and double each " in '
            "it, or pass --table_quotes text if no cell is quoted"
        )
        # The open quote has swallowed other rows. Skipping it as one bad row would lose them without counting them.
        if len(self._row_lines) > 1:
            raise self._refusal(f"{problem}.") from None
        return BadRow(problem)

    def _check_for_stray_quote(self, cells: list[str]) -> None:
        """Raise `Refusal` if the current row spans several lines that each look like a complete row."""
        if not self._column_count:  # This row is the header.
            self._column_count = len(cells)
            if self._quotes_every_cell(cells):
                self._trusts_quotes = True
        if not self._trusts_quotes and self._has_doubled_quote(cells):
            self._trusts_quotes = True
        if self._trusts_quotes or self._column_count < 2:
            return

        filled_lines = [line for line in self._row_lines if line.strip()]
        if len(filled_lines) > 1 and all(self._looks_like_complete_row(line) for line in filled_lines):
            last_line_number = self._line_number + len(self._row_lines) - 1
            raise self._refusal(
                f"a quoted cell continues to line {last_line_number}, but these lines look like separate rows. If they "
                "are separate rows, pass --table_quotes text. If they are one cell, pass --table_quotes csv."
            )

    def _quotes_every_cell(self, cells: list[str]) -> bool:
        """Return whether each cell of the current row is in quotes.

        A program that writes such rows, as this package's `csv_lines` does, writes no stray quotes.
        """
        all_quoted = self._dialect.delimiter.join(f'"{cell}"' for cell in cells)
        return self._row_lines[0].strip() == all_quoted

    def _has_doubled_quote(self, cells: list[str]) -> bool:
        """Return whether the current row escapes a quote as "". A program that does so writes no stray quotes."""
        return any('"' in cell and cell.replace('"', '""') in "".join(self._row_lines) for cell in cells)

    def _looks_like_complete_row(self, line: str) -> bool:
        """Return whether a line has a first cell, and enough delimiters for all columns.

        This is rarely true of a line inside a cell: the commas of prose, which come before a space or within a number,
        aren't counted, and indented code has nothing before its tabs.
        """
        line = _GROUPED_NUMBER_IN_TEXT.sub("0", line)
        delimiter = self._dialect.delimiter
        pattern = re.escape(delimiter)
        if not self._dialect.has_space_after_delimiter and delimiter != "\t":
            pattern += r"(?!\s)"
        has_enough_delimiters = len(re.findall(pattern, line)) >= self._column_count - 1
        first_cell, _, _ = line.partition(delimiter)
        return has_enough_delimiters and bool(first_cell.strip())

    def _refusal(self, problem: str) -> Refusal:
        """Return a `Refusal` that names the file and the line on which the current row starts."""
        return Refusal(f"{self._file.name}, line {self._line_number}: {problem}")
