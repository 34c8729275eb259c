"""Find the header of a table, and turn the cells below it into rows. CSV files and workbooks share this code.

    Support tickets,            a title, which is skipped with a note
    ,
    question,answer             the header: the first row with a known column name
    Why?,Because.               {"question": "Why?", "answer": "Because."}

A known column is one that the recipe can use, such as `question` or a column in --prompt_template. Every cell is read
as text. `row_word` is what messages call a row of the table: "line" in a CSV file, and "row" in a workbook.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from recipes.data.read.cells import UnreadableCell, cell_problem
from recipes.data.read.options import fields_or_bad_row
from recipes.data.read.text import TextFile
from recipes.data.types import BadRow, Row, normalised_column_name
from recipes.storage.escaping import ESCAPED_COLUMN, unescape
from trainers.runtime.errors import Refusal

IsKnownColumn = Callable[[str], bool]  # Says whether the recipe can use a column of the given name.
NumberedCells = tuple[int, list[str] | BadRow]  # The number of a line or row, and its cells.

HEADER_SEARCH_ROWS = 30  # The header must be among this many rows at the top.
_MAX_COLUMN_NAME_CHARACTERS = 100


class HeaderMatch(NamedTuple):
    """The row that is most likely a table's header."""

    row_index: int
    known_names: int  # The number of different known column names in the row.
    filled_cells: int  # The number of its cells that aren't blank.


def knows_no_column(name: str) -> bool:
    """The `IsKnownColumn` for the rows that go to --map, whose function may use columns of any name."""
    return False


def find_header(rows: list[list[str]], is_known_column: IsKnownColumn) -> HeaderMatch:
    """Return the header among a table's first rows, which is the first row with a known column name.

    If no row has one, it is the first row with several filled cells, or else the first row with any.
    """
    if not rows:
        return HeaderMatch(row_index=0, known_names=0, filled_cells=0)
    known_counts = [len({cell for cell in row if is_known_column(cell) or cell == ESCAPED_COLUMN}) for row in rows]
    filled_counts = [_count_filled(row) for row in rows]
    candidates = [index for index, count in enumerate(known_counts) if count]

    if candidates:
        index = candidates[0]
        if _is_title(index, filled_counts):  # A title such as "Text" may happen to be a known name too.
            index = next((later for later in candidates if filled_counts[later] > 1), index)
    else:
        wide_rows = [index for index, count in enumerate(filled_counts) if count > 1]
        index = wide_rows[0] if wide_rows else filled_counts.index(max(filled_counts))
        is_followed_by_empty_row = len(wide_rows) > 1 and not filled_counts[index + 1]
        if is_followed_by_empty_row and len(rows[index]) < len(rows[wide_rows[1]]):  # a title with a comma in it
            index = wide_rows[1]
    return HeaderMatch(index, known_counts[index], filled_counts[index])


def _is_title(index: int, filled_counts: list[int]) -> bool:
    """Return whether the row at `index` has a single filled cell, while most rows below it have several."""
    counts_below = [count for count in filled_counts[index + 1 :] if count]
    return filled_counts[index] == 1 and counts_below.count(1) < len(counts_below) / 2


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def check_rows_above_header(rows: list[list[str]], header_index: int, file: TextFile, row_word: str) -> None:
    """Note in the data report that the rows above the header are skipped as a title, if there are any.

    Raise `Refusal` if they look like data, because the supposed header may then be a row of data too.
    """
    filled_counts = [_count_filled(row) for row in rows[:header_index]]
    if not any(filled_counts):
        return

    header = rows[header_index]
    header_width = _count_filled(header)
    full_rows_directly_above = 0
    for count in reversed(filled_counts):
        if count < header_width:
            break
        full_rows_directly_above += 1
    # Above a table of one column, a title is as wide as the header.
    allowed_full_rows = 0 if header_width > 1 else 1
    if full_rows_directly_above > allowed_full_rows:
        names = ", ".join(cell[:40] for cell in header[:5])
        raise Refusal(
            f"{file.name}: {row_word} {header_index + 1} ({names}) might be the header, but the {row_word}s above it "
            f"look like data. Put the column names in the first {row_word}, or leave an empty {row_word} between a "
            "title and the header."
        )

    title = next(cell for row in rows for cell in row if cell.strip())
    if title.startswith("```"):  # The closing fence would be read as a row.
        raise Refusal(
            f"{file.name} is wrapped in a Markdown code fence. Remove the lines with ``` before and after the table."
        )
    file.notes.add(
        f"{file.name}: the header is in {row_word} {header_index + 1}, and the text above it is not used: "
        f"{title[:60]!r}"
    )


class _Header:
    """The names of a table's columns, and whether this package's `csv_lines` escaped the cells below them."""

    def __init__(self, cells: list[str], previous: "_Header | None") -> None:
        """A header that repeats a `previous` one takes over its spellings, so that all rows have the same keys."""
        self.is_escaped = ESCAPED_COLUMN in cells
        self.comparable_cells = _comparable_cells(cells)
        self.names = ["" if cell == ESCAPED_COLUMN else self.unescaped(cell) for cell in cells]
        if previous:
            spellings = {normalised_column_name(name): name for name in previous.names if name not in self.names}
            self.names = [spellings.get(normalised_column_name(name), name) for name in self.names]
        self.named_indexes = [index for index, name in enumerate(self.names) if name.strip()]
        self.keys = _unique_keys(self.names)

    def unescaped(self, cell: str) -> str:
        """Return a cell's original text, by undoing the escaping if this package wrote the table."""
        if self.is_escaped and not isinstance(cell, UnreadableCell):
            return unescape(cell)
        return cell


def rows_below_header(
    rows: Iterable[NumberedCells],
    file: TextFile,
    row_word: str,
    is_known_column: IsKnownColumn,
    is_workbook: bool = False,
) -> Iterator[Row]:
    """Take the first row that isn't blank as the header, and yield the later rows with their cells by column name.

    Blank rows are skipped. If files were joined, the header may come again with its columns in another order, and
    then applies to the rows below it. With --column_names, the table needs no header.
    """
    given_names = file.options.column_names
    header = _Header(given_names, previous=None) if given_names else None
    has_noted_repeat = False
    for number, cells in rows:
        location = f"{file.name}, {row_word} {number}"
        if isinstance(cells, BadRow):
            yield Row(location, cells)
            continue
        comparable_cells = _comparable_cells(cells)
        if not comparable_cells:
            continue
        if header and comparable_cells != header.comparable_cells:
            yield Row(location, _cells_by_column(cells, header, file, is_known_column, is_workbook))
            continue

        if header and not has_noted_repeat:
            file.notes.add(
                f"{location} repeats the header. Each such {row_word} gives the column names for the {row_word}s "
                "below it, and is not read as data"
            )
            has_noted_repeat = True
        header = _Header(cells, previous=header)
        _refuse_duplicate_columns(header, location, is_known_column)


def _refuse_duplicate_columns(header: _Header, location: str, is_known_column: IsKnownColumn) -> None:
    """Raise `Refusal` if two columns have the same known name, since it is then unclear which one to use."""
    known_names = [name.strip().lower() for name in header.names if is_known_column(name)]
    duplicates = {name for name in known_names if known_names.count(name) > 1}
    if duplicates:
        raise Refusal(f"{location}: two columns are named {min(duplicates)}. Rename one of them.")


def _cells_by_column(
    cells: list[str], header: _Header, file: TextFile, is_known_column: IsKnownColumn, is_workbook: bool
) -> dict[str, str] | BadRow:
    """Return a row's cells by column name, or a `BadRow`. An empty cell in a column without a name is omitted.

    A workbook's row may be shorter or longer than the header. In a CSV file, a longer row is a sign of a missing quote.
    """
    if _is_header_of_another_table(cells, header, is_known_column):
        return BadRow(
            "the row has column names in place of data, as if files with different columns were joined. Pass the "
            "separate files as a folder or a glob"
        )

    keys = header.keys
    header_width = len(keys)
    extra_cells = len(cells) - header_width
    if is_workbook:
        if extra_cells > 0:
            keys = _unique_keys(header.names + [""] * extra_cells)
        else:
            cells = cells + [""] * (header_width - len(cells))
    elif extra_cells > 0:
        cells_after_last_name = cells[header.named_indexes[-1] + 1 :]
        if any(cell.strip() for cell in cells_after_last_name):
            return BadRow(
                f"the row has more cells than the header, which has {header_width}. Put quotes around any text that "
                "contains the separator"
            )

    fields = {}
    for index, (key, cell) in enumerate(zip(keys, cells, strict=False)):
        has_name = index < header_width and header.names[index].strip()
        if not has_name and not cell.strip():
            continue
        if index < header.named_indexes[0]:  # pandas and R write their row numbers in a first column without a name.
            file.notes.add(f"{file.name}: column {index + 1} has no name, and is not used")
            continue
        problem = cell_problem(cell)
        if problem and is_known_column(key):
            return BadRow(f"field {key} {problem}")
        fields[key] = header.unescaped(cell)
    # The size of a CSV row has been checked while its lines were read.
    return fields_or_bad_row(fields) if is_workbook else fields


def _is_header_of_another_table(cells: list[str], header: _Header, is_known_column: IsKnownColumn) -> bool:
    """Return whether a row looks like the header of another table, whose columns may be in a different order.

    That takes at least two known column names, and either no other cells or all known names of the current header.
    """
    if any(len(cell) > _MAX_COLUMN_NAME_CHARACTERS for cell in cells):
        return False
    values = {normalised_column_name(cell) for cell in cells if cell.strip()}
    known_values = {value for value in values if is_known_column(value)}
    if len(known_values) < 2:
        return False
    if known_values == values:
        return True
    known_in_header = {normalised_column_name(name) for name in header.names if is_known_column(name)}
    return len(known_in_header) > 1 and known_in_header <= known_values


def _comparable_cells(cells: list[str]) -> list[str]:
    """Return a row's filled cells in a form that ignores their order, case and spacing, to find a repeated header."""
    filled = (cell for cell in cells if cell.strip() and cell != ESCAPED_COLUMN)
    return sorted(normalised_column_name(cell) if len(cell) <= _MAX_COLUMN_NAME_CHARACTERS else cell for cell in filled)


def _unique_keys(names: list[str]) -> list[str]:
    """Return a unique key for each column, as pandas does: "Unnamed: 3" for no name, and "note.1" for a second note."""
    keys: dict[str, None] = {}  # This is used as an ordered set.
    for index, name in enumerate(names):
        stem = name if name.strip() else f"Unnamed: {index}"
        key = stem
        copies = 0
        while key in keys:
            copies += 1
            key = f"{stem}.{copies}"
        keys[key] = None
    return list(keys)
