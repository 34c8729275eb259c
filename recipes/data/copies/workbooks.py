"""Copy an xlsx workbook without some rows of its data sheet. Cells keep their types and formats.

A formula is replaced by its result, because it would refer to the wrong cells once the rows have moved up.
"""

import io
import re
import zipfile
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path

import openpyxl
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.worksheet import Worksheet

from recipes.data.copies.originals import Original
from recipes.data.read.tables import HEADER_SEARCH_ROWS, IsKnownColumn, find_header
from recipes.data.read.text import TextFile, open_bytes

_FORMULA_TAG = re.compile(rb"<(\w+:)?f[ >]")


def copy_workbooks(originals: list[Original], removed: set[str], copy: Path, is_known_column: IsKnownColumn) -> None:
    """Write the first workbook to `copy` with the rows of the others below its own, without the removed rows."""
    first, *others = originals
    sheet = _load_data_sheet(first.file, is_known_column)
    _delete_rows(sheet, sorted(place.line for place in first.places_of(removed)))
    for other in others:
        kept_rows = [place.line for location, place in other.places.items() if location not in removed]
        _append_rows(sheet, _load_data_sheet(other.file, is_known_column), kept_rows)
    _prepare_cells_for_saving(sheet)
    sheet.parent.save(copy)


def _load_data_sheet(file: TextFile, is_known_column: IsKnownColumn) -> Worksheet:
    """Load a workbook, and return the sheet that the reader takes the rows from. Note in `file` if it has formulas."""
    with open_bytes(file.path) as opened:
        content = io.BytesIO(opened.read())
    archive = zipfile.ZipFile(content)
    if any(_FORMULA_TAG.search(archive.read(name)) for name in archive.namelist() if name.startswith("xl/worksheets/")):
        file.notes.add(f"{file.name} has formulas. The copy has their results in their place.")

    workbook = openpyxl.load_workbook(content, data_only=True, rich_text=True)
    for sheet in workbook.worksheets:
        first_rows = sheet.iter_rows(max_row=min(sheet.max_row, HEADER_SEARCH_ROWS), values_only=True)
        texts = [["" if value is None else str(value) for value in row] for row in first_rows]
        if sheet.sheet_state == "visible" and find_header(texts, is_known_column).known_names:
            return sheet
    return workbook.active


def _delete_rows(sheet: Worksheet, row_numbers: list[int]) -> None:
    """Delete the rows with these sorted numbers. `Worksheet.delete_rows` would move all later rows for each of them."""
    if not row_numbers:
        return
    last_row = sheet.max_row
    last_column = sheet.max_column
    merged_areas = [CellRange(area.coord) for area in sheet.merged_cells.ranges if area.max_row >= row_numbers[0]]
    for area in merged_areas:
        sheet.unmerge_cells(area.coord)

    for distance, (deleted, next_deleted) in enumerate(pairwise([*row_numbers, last_row + 1]), 1):
        if next_deleted > deleted + 1:
            between = CellRange(min_col=1, max_col=last_column, min_row=deleted + 1, max_row=next_deleted - 1)
            sheet.move_range(between, rows=-distance)
    sheet.delete_rows(last_row - len(row_numbers) + 1, len(row_numbers))

    # Merges and a row's height, or its being hidden, belong to row numbers and don't move with the cells.
    for area in merged_areas:
        deleted_above = bisect_left(row_numbers, area.min_row)
        is_complete = deleted_above == bisect_left(row_numbers, area.max_row + 1)
        if is_complete:
            area.shift(row_shift=-deleted_above)
            sheet.merge_cells(area.coord)
    for row_number in [number for number in sheet.row_dimensions if number >= row_numbers[0]]:
        del sheet.row_dimensions[row_number]


def _append_rows(sheet: Worksheet, other: Worksheet, row_numbers: list[int]) -> None:
    """Add these rows of another workbook's sheet at the end of `sheet`."""
    column_numbers = range(1, other.max_column + 1)
    for new_row_number, row_number in enumerate(row_numbers, sheet.max_row + 1):
        for column_number in column_numbers:
            cell = other.cell(row_number, column_number)
            new_cell = sheet.cell(new_row_number, column_number, cell.value)
            new_cell.data_type = cell.data_type  # Otherwise the text =1+1 would become a formula.
            new_cell.number_format = cell.number_format


def _prepare_cells_for_saving(sheet: Worksheet) -> None:
    """Keep what openpyxl would get wrong: a number's digits after the 16th, and the place of a link that has moved."""
    for row in sheet.iter_rows():
        for cell in row:
            if type(cell.value) in (int, float):
                cell.value = repr(cell.value)
                cell.data_type = "n"
            if cell.hyperlink:
                cell.hyperlink.ref = cell.coordinate
