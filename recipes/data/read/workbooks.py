"""Read an xlsx workbook: the one sheet that has known columns, with each cell as the text that Excel shows."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, NamedTuple
from xml.etree.ElementTree import Element, ParseError, iterparse

import openpyxl
from openpyxl.utils import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.worksheet import Worksheet

from recipes.data.read.cells import UnreadableCell
from recipes.data.read.options import MAX_ROW_CHARACTERS
from recipes.data.read.tables import (
    HEADER_SEARCH_ROWS,
    IsKnownColumn,
    NumberedCells,
    check_rows_above_header,
    find_header,
    rows_below_header,
)
from recipes.data.read.text import TextFile, open_bytes
from recipes.data.read.workbook_cells import cell_text
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

# The file and its table of shared strings are held in memory, so each has this limit.
_MAX_BYTES_IN_MEMORY = 256_000_000
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # A character takes at most 4 bytes in UTF-8.
_PARSED_XML_FILES = re.compile(r"xl/(worksheets/[^/]+|sharedStrings|styles|workbook)\.xml")

_HIDDEN_ROW = "the row is hidden, for example by a filter. Unhide it, or delete it"
_UNCOMPUTED = UnreadableCell("has a formula that was never computed. Open the workbook in a spreadsheet, and save it")
_MERGED = UnreadableCell("is merged with another cell. Unmerge them, and give each its text")


class _SheetProblems(NamedTuple):
    """The problems of a sheet that the values of its cells don't show. Rows and columns are numbered from 1."""

    hidden_rows: set[int]
    unreadable_cells: dict[tuple[int, int], UnreadableCell]  # The key is (row, column).


def read_xlsx(file: TextFile, is_known_column: IsKnownColumn) -> Iterator[Row]:
    """Yield the rows of a workbook's data sheet. Raise `zipfile.BadZipFile` if the workbook is damaged."""
    with open_bytes(file.path) as opened:
        content = opened.read(_MAX_BYTES_IN_MEMORY + 1)
    try:
        _refuse_if_too_large(content, file.name)
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        # Libraries that write formulas set this attribute, and some of them store 0 in place of each result.
        workbook_xml = zipfile.ZipFile(io.BytesIO(content)).read("xl/workbook.xml")
        needs_recalculation = b'fullCalcOnLoad="1"' in workbook_xml
        yield from _read_data_sheet(workbook, file, is_known_column, needs_recalculation)
    except Refusal:
        raise
    except (LookupError, ValueError, RuntimeError, ParseError) as error:  # A part of the file is missing or damaged.
        first_line, _, _ = str(error).partition("\n")
        raise zipfile.BadZipFile(first_line) from error


def _read_data_sheet(
    workbook: openpyxl.Workbook, file: TextFile, is_known_column: IsKnownColumn, needs_recalculation: bool
) -> Iterator[Row]:
    """Choose the sheet that holds the data, and yield the rows below its header."""
    first_rows_by_sheet = {sheet: list(islice(_text_rows(sheet), HEADER_SEARCH_ROWS)) for sheet in workbook.worksheets}
    sheet = _sheet_with_known_columns(first_rows_by_sheet, file.name, is_known_column) or workbook.active
    first_rows = first_rows_by_sheet[sheet]
    given_names = file.options.column_names
    header_index = 0 if given_names else find_header(first_rows, is_known_column).row_index
    check_rows_above_header(first_rows, header_index, file, "row")

    header_cells = given_names or (first_rows[header_index] if first_rows else [])
    known_columns = [column for column, name in enumerate(header_cells, 1) if is_known_column(name)]
    rows = islice(enumerate(_text_rows(sheet), 1), header_index, None)
    header_row = islice(rows, 0 if given_names else 1)
    data_rows = _with_problems_marked(rows, sheet, known_columns, needs_recalculation)

    _note_other_sheets(workbook, sheet, file)
    yield from rows_below_header(chain(header_row, data_rows), file, "row", is_known_column, is_workbook=True)


def _text_rows(sheet: Worksheet) -> Iterator[list[str]]:
    """Return the sheet's rows, lazily, each as the text of its cells."""
    sheet.reset_dimensions()  # Some programs store a wrong size for the sheet.
    return ([cell_text(cell) for cell in row] for row in sheet.iter_rows())


def _sheet_with_known_columns(
    first_rows_by_sheet: dict[Worksheet, list[list[str]]], file_name: str, is_known_column: IsKnownColumn
) -> Worksheet | None:
    """Return the visible sheet whose header has a known column name, or None. Raise `Refusal` if there are several."""
    sheets = [
        sheet
        for sheet, first_rows in first_rows_by_sheet.items()
        if find_header(first_rows, is_known_column).known_names and sheet.sheet_state == "visible"
    ]
    if len(sheets) > 1:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise Refusal(
            f"{file_name} has several sheets with data ({titles}), but only one can be read. Save the sheet that you "
            "want as a file of its own."
        )
    return sheets[0] if sheets else None


def _note_other_sheets(workbook: openpyxl.Workbook, data_sheet: Worksheet, file: TextFile) -> None:
    """Add a note to the data report for each sheet that has content and is not read."""
    for sheet in workbook.worksheets:
        if sheet is data_sheet:
            continue
        row_count = sum(any(cells) for cells in _text_rows(sheet))
        if row_count:
            file.notes.add(f"{file.name}: the sheet {sheet.title}, with {row_count:,} rows, is not read")


def _with_problems_marked(
    rows: Iterator[tuple[int, list[str]]], sheet: Worksheet, known_columns: list[int], needs_recalculation: bool
) -> Iterator[NumberedCells]:
    """Yield the numbered rows, with `BadRow` for a hidden row and `UnreadableCell` for a merged or uncomputed cell.

    Only the cells in `known_columns`, which are numbered from 1, are checked.
    """
    problems = _find_problems(sheet, known_columns, needs_recalculation)
    for row_number, cells in rows:
        has_text = any(cells)
        for column in known_columns:
            problem = problems.unreadable_cells.get((row_number, column))
            # An empty row is skipped later, unless it is only empty because its formulas were never computed.
            if problem is _UNCOMPUTED or (problem and has_text):
                cells += [""] * (column - len(cells))
                cells[column - 1] = problem
        if has_text and row_number in problems.hidden_rows:
            yield row_number, BadRow(_HIDDEN_ROW)
        else:
            yield row_number, cells


def _find_problems(sheet: Worksheet, known_columns: list[int], needs_recalculation: bool) -> _SheetProblems:
    """Return the sheet's hidden rows, its uncomputed formulas, and its merged cells in `known_columns`.

    The sheet's XML is parsed here, because openpyxl gives this information only for a sheet that it holds in memory.
    """
    problems = _SheetProblems(hidden_rows=set(), unreadable_cells={})
    for _, element in iterparse(sheet._get_source()):
        _, _, tag = element.tag.rpartition("}")  # The namespace comes first, in braces.
        if tag == "c":
            address = element.get("r")
            if address and _is_uncomputed_formula(element, needs_recalculation):
                problems.unreadable_cells[coordinate_to_tuple(address)] = _UNCOMPUTED
        elif tag == "row":
            if element.get("hidden") in ("1", "true"):
                problems.hidden_rows.add(int(element.get("r", 0)))
            element.clear()  # This frees the memory of the row's cells.
        elif tag == "mergeCell":
            for cell in _cells_covered_by_merge(CellRange(element.get("ref")), known_columns):
                problems.unreadable_cells[cell] = _MERGED
    return problems


def _is_uncomputed_formula(cell: Element, needs_recalculation: bool) -> bool:
    """Return whether a cell's XML element has a formula (<f>) without a real result (<v>)."""
    if cell.find("{*}f") is None:
        return False
    result = cell.findtext("{*}v")
    if not result:
        return cell.get("t") != "str"  # A formula that gives text may have the empty string as its result.
    return needs_recalculation and result == "0"


def _cells_covered_by_merge(area: CellRange, columns: list[int]) -> Iterator[tuple[int, int]]:
    """Yield (row, column) for each cell of a merged area in `columns`, except the top left one, which has the text."""
    top_left = (area.min_row, area.min_col)
    for row in range(area.min_row, area.max_row + 1):
        for column in columns:
            if area.min_col <= column <= area.max_col and (row, column) != top_left:
                yield row, column


def _refuse_if_too_large(content: bytes, file_name: str) -> None:
    """Raise `Refusal` if the workbook, its table of shared strings, or one of its rows would take too much memory."""
    too_large = Refusal(
        f"{file_name} is too large: the file or the text in it takes more than {_MAX_BYTES_IN_MEMORY // 10**6} MB. "
        "Save it as CSV."
    )
    if len(content) > _MAX_BYTES_IN_MEMORY:
        raise too_large

    archive = zipfile.ZipFile(io.BytesIO(content))
    for member in archive.infolist():
        if "sharedStrings" in member.filename and member.file_size > _MAX_BYTES_IN_MEMORY:
            raise too_large
        if _PARSED_XML_FILES.fullmatch(member.filename) and member.file_size > _MAX_ROW_BYTES:
            with archive.open(member) as xml:
                if _has_oversized_element(xml):
                    raise Refusal(
                        f"{file_name} has a row of more than {MAX_ROW_CHARACTERS:,} characters. Split it into several "
                        "rows."
                    )


def _has_oversized_element(xml: IO[bytes]) -> bool:
    """Return whether the XML runs for more than `_MAX_ROW_BYTES` without a tag for a row or a shared string (<si>).

    The XML parser would hold all of such a row or string in memory.
    """
    bytes_since_tag = 0
    while block := xml.read(1 << 20):
        if b"row>" in block or b"si>" in block:
            bytes_since_tag = 0
        else:
            bytes_since_tag += len(block)
        if bytes_since_tag > _MAX_ROW_BYTES:
            return True
    return False
