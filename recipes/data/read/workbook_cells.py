"""Turn a workbook's cell into the text that Excel shows for it in English."""

import datetime
import re

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

from recipes.data.read.cells import UnreadableCell, excel_error_reason
from recipes.data.read.excel_formats import format_date, format_iso_date, format_number, has_regional_date_code

_ERROR_TYPE = "e"  # openpyxl's `data_type` for a cell such as #N/A.
# These built-in formats are regional dates. openpyxl takes them for General, and so returns the date as a number.
_REGIONAL_DATE_FORMAT_IDS = (*range(27, 37), *range(50, 59), *range(71, 82))
_DAY_NUMBER_OF_YEAR_10000 = 2_958_466  # Excel has no dates from this day on.
# A workbook only has to escape control characters (_x000D_) and an underscore that would start an escape (_x005F_).
# Anything else that looks like an escape was typed by the user, and is kept.
_REQUIRED_ESCAPE = re.compile(r"_x00([01][0-9A-Fa-f]|5[Ff])_")


def cell_text(cell: ReadOnlyCell) -> str:
    """Return the text that Excel shows for a cell, or an `UnreadableCell` for an error or an unsupported format.

    A date in a regional format is returned in ISO form.
    """
    value = cell.value
    if value is None:
        return ""
    is_error = cell.data_type == _ERROR_TYPE
    if isinstance(value, str) and not is_error:
        text = _REQUIRED_ESCAPE.sub(lambda match: unescape(match[0]), value)
        return text.replace("\r\n", "\n")

    has_regional_format_id = type(value) in (int, float) and cell.style_array.numFmtId in _REGIONAL_DATE_FORMAT_IDS
    if has_regional_format_id and 0 <= value < _DAY_NUMBER_OF_YEAR_10000:
        workbook = cell.parent.parent
        return format_iso_date(from_excel(value, workbook.epoch))
    if isinstance(value, datetime.date | datetime.time) and has_regional_date_code(cell.number_format):
        return format_iso_date(value)

    if is_error:
        return UnreadableCell(excel_error_reason(value), value)
    if isinstance(value, bool):
        return str(value).upper()
    return _formatted_number_or_date(cell)


def _formatted_number_or_date(cell: ReadOnlyCell) -> str:
    """Return a cell's number or date in the cell's format, or an `UnreadableCell` if that format is not supported."""
    format_code = cell.number_format or "General"
    try:
        if isinstance(cell.value, int | float):
            return format_number(cell.value, format_code)
        return format_date(cell.value, format_code)
    except (NotImplementedError, ArithmeticError):
        reason = f"has the format {cell.number_format}, which can't be shown here. Save the sheet as CSV"
        return UnreadableCell(reason, cell.value)
