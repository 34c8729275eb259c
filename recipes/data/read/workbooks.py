"""xlsx: the one sheet that has known columns, with each cell as the text that Excel shows."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import chain, islice, product
from typing import Any
from xml.etree.ElementTree import ParseError, iterparse

import openpyxl
from openpyxl.utils import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.worksheet import Worksheet

from recipes.data.read.cells import Unreadable, cell_text
from recipes.data.read.options import MAX_ROW_CHARACTERS
from recipes.data.read.tables import HEADER_WITHIN, Cells, IsKnown, check_above_header, find_header, named_rows
from recipes.data.read.text import TextFile, open_bytes
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

_LARGEST_HELD = 256_000_000  # bytes, of the file and of its table of texts, which openpyxl holds in memory
_PARSED_PARTS = re.compile(r"xl/(worksheets/[^/]+|sharedStrings|styles|workbook)\.xml")
_HIDDEN = "the row is hidden, as by a filter. Show it, or delete it"
_UNCOMPUTED = Unreadable("has a formula that was never computed. Open the workbook in a spreadsheet, and save it")
_MERGED = Unreadable("is merged with another cell. Unmerge them, and give each its text")


def read_xlsx(file: TextFile, is_known: IsKnown) -> Iterator[Row]:
    with open_bytes(file.path) as opened:
        content = opened.read(_LARGEST_HELD + 1)
    try:
        _refuse_beyond_limits(content, file.name)
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        # Libraries that write formulas ask for this, and some put 0 in place of each result.
        is_stale = b'fullCalcOnLoad="1"' in zipfile.ZipFile(io.BytesIO(content)).read("xl/workbook.xml")
        yield from _rows(book, file, is_known, is_stale)
    except Refusal:
        raise
    except (LookupError, ValueError, RuntimeError, ParseError) as error:  # a part of it is missing or damaged
        raise zipfile.BadZipFile(str(error).partition("\n")[0]) from error


def _rows(book: openpyxl.Workbook, file: TextFile, is_known: IsKnown, is_stale: bool) -> Iterator[Row]:
    def cells(sheet: Worksheet) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # some writers store a wrong size
        return ([cell_text(cell) for cell in row] for row in sheet.iter_rows())

    starts = {sheet: list(islice(cells(sheet), HEADER_WITHIN)) for sheet in book.worksheets}
    headers = {sheet: find_header(start, is_known) for sheet, start in starts.items()}
    with_data = [sheet for sheet, ((known, _), _) in headers.items() if known and sheet.sheet_state == "visible"]
    if len(with_data) > 1:
        titles = ", ".join(sheet.title for sheet in with_data)
        raise Refusal(
            f"{file.name} has several sheets of data ({titles}). Save the one that you want as a file of its own."
        )
    sheet = with_data[0] if with_data else book.active
    index = headers[sheet][1]
    check_above_header(starts[sheet], index, file, "row", is_known)
    rows: Iterator[Cells] = islice(enumerate(cells(sheet), 1), index, None)
    used = [column for column, name in enumerate(starts[sheet][index] if starts[sheet] else ()) if is_known(name)]
    rows = chain(islice(rows, 1), _marked(rows, sheet, used, is_stale))
    for other in filter(lambda other: other is not sheet, book.worksheets):
        count = sum(map(any, cells(other)))
        if count:
            file.notes.add(f"{file.name}: the sheet {other.title}, with {count:,} rows, is not read")
    yield from named_rows(rows, file, "row", is_known, pad=True)


def _marked(rows: Iterator[Any], sheet: Worksheet, used: list[int], is_stale: bool) -> Iterator[Cells]:
    """With the faults that values don't show. openpyxl gives those only for a sheet that it holds in memory."""
    hidden, faults = set(), {}
    for _, element in iterparse(sheet._get_source()):
        tag = element.tag.rpartition("}")[2]
        if tag == "c" and element.get("r") and element.find("{*}f") is not None:
            result = element.findtext("{*}v")
            if (not result and element.get("t") != "str") or (is_stale and result == "0"):
                faults[coordinate_to_tuple(element.get("r"))] = _UNCOMPUTED
        elif tag == "row":
            if element.get("hidden") in ("1", "true"):
                hidden.add(int(element.get("r", 0)))
            element.clear()
        elif tag == "mergeCell":
            area = CellRange(element.get("ref"))
            covered = product(range(area.min_row, area.max_row + 1), (column + 1 for column in used))
            for row, column in covered:
                if area.min_col <= column <= area.max_col and (row, column) != (area.min_row, area.min_col):
                    faults[row, column] = _MERGED
    for number, cells in rows:
        has_text = any(cells)
        for column in used:
            fault = faults.get((number, column + 1))
            if fault is _UNCOMPUTED or (fault and has_text):
                cells += [""] * (column + 1 - len(cells))
                cells[column] = fault
        yield number, BadRow(_HIDDEN) if has_text and number in hidden else cells


def _refuse_beyond_limits(content: bytes, name: str) -> None:
    too_large = Refusal(f"{name} or its texts take more than {_LARGEST_HELD // 10**6} MB. Save it as CSV.")
    if len(content) > _LARGEST_HELD:
        raise too_large
    archive = zipfile.ZipFile(io.BytesIO(content))
    for part in archive.infolist():
        if "sharedStrings" in part.filename and part.file_size > _LARGEST_HELD:
            raise too_large
        if _PARSED_PARTS.fullmatch(part.filename) and part.file_size > 4 * MAX_ROW_CHARACTERS:
            with archive.open(part) as stream:  # the parser holds a whole row, or a whole text
                unbroken = 0
                while block := stream.read(1 << 20):
                    unbroken = 0 if b"row>" in block or b"si>" in block else unbroken + len(block)
                    if unbroken > 4 * MAX_ROW_CHARACTERS:
                        raise Refusal(f"{name} has a row of more than {MAX_ROW_CHARACTERS:,} characters. Split it.")
