"""CSV and TSV, and the header of any table. Every cell is text, and the header is the first row with known names."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from recipes.data.read.cells import Unreadable
from recipes.data.read.options import MAX_ROW_CHARACTERS, TOO_LARGE, within_limits
from recipes.data.read.text import TextFile, is_too_large
from recipes.data.types import BadRow, Row, normalised
from recipes.storage.escaping import ESCAPED_COLUMN, unescape
from trainers.runtime.errors import Refusal

IsKnown = Callable[[str], bool]
Cells = tuple[int, list[str] | BadRow]
HEADER_WITHIN = 30  # rows
_LONGEST_HEADER, _LONGEST_NAME = 100_000, 100  # characters
# As Excel writes them in English, German, French and Spanish, and as Google Sheets does.
_EXCEL_ERRORS = re.compile(
    r"\s*#(N/[AD]|NV|[¡¿]?(VALUE|WERT|VALEUR|VALOR|REF|BEZUG|DIV/0|NAME|NOM|NOMBRE|NUM|ZAHL|NULL|SPILL|CALC|ERROR)[!?])\s*"
)


def read_csv(file: TextFile, is_known: IsKnown) -> Iterator[Row]:
    def checked_lines() -> Iterator[str]:
        for number, line in enumerate(file.lines(), 1):
            if is_too_large(line):
                raise Refusal(f"{file.name}, line {number}: {TOO_LARGE}.")
            yield line

    lines = checked_lines()
    start = list(islice(lines, HEADER_WITHIN))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    usual = "\t" if ".tsv" in file.name.lower() else ","
    declared = re.fullmatch(r'"?sep=(.)"?\s*', start[0]) if start else None  # Excel's own hint
    if declared:
        delimiters, start[0] = [declared[1]], "\n"
    else:
        delimiters = [usual, *(mark for mark in ",;\t|" if mark != usual)]
    starts = {
        mark: [next(csv.reader([line[:_LONGEST_HEADER]], delimiter=mark), []) for line in start] for mark in delimiters
    }
    delimiter = max(delimiters, key=lambda mark: _rank_of_header(starts[mark], is_known))
    skipped = find_header(starts[delimiter], is_known)[1]
    check_above_header(starts[delimiter], skipped, file, "line", is_known)
    # A file typed as `a, b` has that space in its header too. Elsewhere a leading space belongs to the text.
    header = start[skipped] if start else ""
    spaced = delimiter in header and header.count(delimiter) == header.count(delimiter + " ")
    cells = _cells(chain(start[skipped:], lines), skipped, file, delimiter, spaced)
    yield from named_rows(cells, file, "line", is_known)


def _rank_of_header(rows: list[list[str]], is_known: IsKnown) -> tuple[int, ...]:
    """Return how well a separator fits. The earliest header wins, whatever names the rows below it hold."""
    (known, filled), index = find_header(rows, is_known)
    if known and filled > 1:
        return 1, -index, known, filled
    return 0, 0, known, filled


def _cells(lines: Iterator[str], skipped: int, file: TextFile, delimiter: str, spaced: bool) -> Iterator[Cells]:
    row_lines: list[str] = []
    number, width = skipped + 1, 0

    def gathered() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line) + (size if row_lines else 0)
            if size > MAX_ROW_CHARACTERS + 1:
                raise Refusal(f"{file.name}, line {number}: a quote is never closed, or {TOO_LARGE}.")
            row_lines.append(line)
            yield line

    quotes_are_text = file.options.table_quotes == "text"
    quotes_are_sure = file.options.table_quotes != "auto"
    reader = csv.reader(
        gathered(), delimiter=delimiter, strict=True, skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
    )  # fmt: skip
    while True:
        number += len(row_lines)
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = (
                f'a quote is misplaced or never closed ({error}). Quote the whole cell, and double each " in it, or '
                "pass --table_quotes text if no cell is quoted"
            )
            if len(row_lines) > 1:  # it swallowed other rows, which skipping would lose uncounted
                raise Refusal(f"{file.name}, line {number}: {problem}.") from None
            yield number, BadRow(problem)
            continue
        if not width:
            width = len(cells)
            # A program that quotes every cell, as `csv_lines` does, writes no stray quotes.
            quotes_are_sure = quotes_are_sure or row_lines[0].strip() == delimiter.join(f'"{cell}"' for cell in cells)
        # A program that doubles its quotes writes no stray ones.
        quotes_are_sure = quotes_are_sure or any(
            '"' in cell and cell.replace('"', '""') in "".join(row_lines) for cell in cells
        )
        filled = [line for line in row_lines if line.strip()]
        may_be_rows = width > 1 and len(filled) > 1 and not quotes_are_sure
        if may_be_rows and all(_is_whole_row(line, delimiter, width, spaced) for line in filled):
            raise Refusal(
                f"{file.name}, line {number}: a quoted cell runs on to line {number + len(row_lines) - 1}, and those "
                "lines look like rows of their own. If they are, pass --table_quotes text; if it is one cell, "
                "--table_quotes csv."
            )
        yield number, cells


def _is_whole_row(line: str, delimiter: str, width: int, spaced: bool) -> bool:
    """Prose has a space after its commas, and code has nothing before its tabs."""
    separator = re.escape(delimiter) + ("" if spaced or delimiter == "\t" else r"(?!\s)")
    return len(re.findall(separator, line)) >= width - 1 and bool(line.partition(delimiter)[0].strip())


def check_above_header(rows: list[list[str]], index: int, file: TextFile, unit: str, is_known: IsKnown) -> None:
    """What stands there is passed over as a title, unless it looks like data: then the header may be a row too."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows[: index + 1]]
    if not any(filled[:index]):
        return
    width = filled[index]
    alike = next((count for count, cells in enumerate(reversed(filled[:index])) if cells < width), index)
    if alike > 1 or (alike and width > 1):
        names = ", ".join(cell[:40] for cell in rows[index][:5])
        raise Refusal(
            f"{file.name}: {unit} {index + 1} ({names}) might be the header, but what is above it looks like data. "
            f"Put the columns' names on the first {unit}, or leave an empty {unit} between a title and the header."
        )
    title = next(cell for row in rows for cell in row if cell.strip())
    if title.startswith("```"):  # its other end would be read as a row
        raise Refusal(f"{file.name} is inside a Markdown fence. Remove the lines with ``` before and after the table.")
    file.notes.add(
        f"{file.name}: the header is on {unit} {index + 1}, and what is above it is not used: {title[:60]!r}"
    )


def find_header(rows: list[list[str]], is_known: IsKnown) -> tuple[tuple[int, int], int]:
    """Return the header's counts of known names and of filled cells, and its index."""
    if not rows:
        return (0, 0), 0
    known = [len({cell for cell in row if is_known(cell) or cell == ESCAPED_COLUMN}) for row in rows]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    candidates = [index for index, count in enumerate(known) if count]
    if candidates:
        index = candidates[0]
        # A title may be a known name too. It is one cell, above a table of several columns.
        below = [count for count in filled[index + 1 :] if count]
        if filled[index] == 1 and below.count(1) < len(below) / 2:
            index = next((later for later in candidates if filled[later] > 1), index)
    else:
        index = next((index for index, count in enumerate(filled) if count > 1), filled.index(max(filled)))
    return (known[index], filled[index]), index


class _Header:
    """The names of a table's columns, and whether `csv_lines` escaped the cells below them."""

    def __init__(self, cells: list[str], earlier: "_Header | None") -> None:
        """A header that repeats an `earlier` one takes over its spellings, so that all rows have the same keys."""
        self.is_escaped = ESCAPED_COLUMN in cells
        self.comparable_names = _comparable_names(cells)
        self.names = ["" if cell == ESCAPED_COLUMN else self.text(cell) for cell in cells]
        if earlier:
            spellings = {normalised(name): name for name in earlier.names if name not in self.names}
            self.names = [spellings.get(normalised(name), name) for name in self.names]
        self.named_columns = [index for index, name in enumerate(self.names) if name.strip()]
        self.keys = _unique_keys(self.names)

    def text(self, cell: str) -> str:
        if self.is_escaped and not isinstance(cell, Unreadable):
            return unescape(cell)
        return cell


def named_rows(rows: Iterable[Cells], file: TextFile, unit: str, is_known: IsKnown, pad: bool = False) -> Iterator[Row]:
    """Yield the rows below the header. With `pad`, as for a workbook, a row may be shorter or longer than it."""
    header: _Header | None = None
    has_noted_repeat = False
    for number, cells in rows:
        location = f"{file.name}, {unit} {number}"
        if isinstance(cells, BadRow):
            yield Row(location, cells)
            continue
        names = _comparable_names(cells)
        if not names:
            continue
        if header and names != header.comparable_names:
            yield Row(location, _fields(cells, header, file, is_known, pad))
            continue
        if header and not has_noted_repeat:
            file.notes.add(f"{location} repeats the header. Such a {unit} names the columns below it, and is no data")
            has_noted_repeat = True
        header = _Header(cells, header)
        known = [name.strip().lower() for name in header.names if is_known(name)]
        twice = {name for name in known if known.count(name) > 1}
        if twice:
            raise Refusal(f"{location}: two columns are named {min(twice)}. Rename one.")


def _fields(cells: list[str], header: _Header, file: TextFile, is_known: IsKnown, pad: bool) -> dict[str, str] | BadRow:
    """Return a row's cells by their columns' keys. A column without a name is left out where its cell is empty."""
    if _is_another_header(cells, header, is_known):
        return BadRow("it has column names in place of data. Give the files that were joined as a folder or a glob")
    keys = header.keys
    width = len(keys)
    if pad:
        cells = cells + [""] * (width - len(cells))
        if len(cells) > width:
            keys = _unique_keys(header.names + [""] * (len(cells) - width))
    elif len(cells) > width and any(cell.strip() for cell in cells[header.named_columns[-1] + 1 :]):
        return BadRow(f"the row has more cells than the header's {width}. Quote text that holds the separator")
    fields = {}
    for index, (key, cell) in enumerate(zip(keys, cells, strict=False)):
        is_named = index < width and header.names[index].strip()
        if not is_named and not cell.strip():
            continue
        if index < header.named_columns[0]:  # pandas and R write their row numbers there
            file.notes.add(f"{file.name}: column {index + 1} has no name, and is not used")
        elif _fault(cell) and is_known(key):
            return BadRow(f"field {key} {_fault(cell)}")
        else:
            fields[key] = header.text(cell)
    return within_limits(fields) if pad else fields


def _is_another_header(cells: list[str], header: _Header, is_known: IsKnown) -> bool:
    """Whether the row holds nothing but column names, or all those that are used. Its rows may be in another order."""
    if any(len(cell) > _LONGEST_NAME for cell in cells):
        return False
    names = {normalised(cell) for cell in cells if cell.strip()}
    known = set(filter(is_known, names))
    if len(known) < 2:
        return False
    used = {normalised(name) for name in header.names if is_known(name)}
    return known == names or (len(used) > 1 and used <= known)


def _comparable_names(cells: list[str]) -> list[str]:
    """Return a row's filled cells in a form that ignores their order, case and spacing."""
    filled = (cell for cell in cells if cell.strip() and cell != ESCAPED_COLUMN)
    return sorted(normalised(cell) if len(cell) <= _LONGEST_NAME else cell for cell in filled)


def _unique_keys(names: list[str]) -> list[str]:
    """Return a key for each column. As in pandas, a name that is missing or comes again gets a number."""
    keys: dict[str, None] = {}
    for index, name in enumerate(names):
        stem = name if name.strip() else f"Unnamed: {index}"
        key = stem
        copies = 0
        while key in keys:
            copies += 1
            key = f"{stem}.{copies}"
        keys[key] = None
    return list(keys)


def _fault(cell: str) -> str | None:
    if _EXCEL_ERRORS.fullmatch(cell):
        return f"holds Excel's error {cell.strip()}. Correct the formula, or remove the row"
    return cell if isinstance(cell, Unreadable) else None
