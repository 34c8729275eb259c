"""Recognise the cells of a table that have no usable text, such as Excel's error values."""

import re

# These are the errors as Excel writes them in English, German, French and Spanish, and as Google Sheets does.
_EXCEL_ERROR = re.compile(
    r"\s*#(N/[AD]|NV|[¡¿]?(VALUE|WERT|VALEUR|VALOR|REF|BEZUG|DIV/0|NAME|NOM|NOMBRE|NUM|ZAHL|NULL|SPILL|CALC|ERROR)[!?])\s*"
)


class UnreadableCell(str):
    """Stands in for the text of a workbook cell that can't be read. The string is the reason.

    The reason completes a message that starts with "field NAME ". `value` is the cell's raw value as text.
    """

    value: str

    def __new__(cls, reason: str, value: object = "") -> "UnreadableCell":
        """Create a cell whose text is the reason why it can't be read, and that keeps its content in `value`."""
        cell = super().__new__(cls, reason)
        cell.value = str(value)
        return cell


def cell_problem(cell: str) -> str | None:
    """Return why a cell can't be used, as the rest of a message that starts with "field NAME ", or None if it can."""
    if _EXCEL_ERROR.fullmatch(cell):
        return excel_error_reason(cell.strip())
    if isinstance(cell, UnreadableCell):
        return cell
    return None


def excel_error_reason(error: str) -> str:
    """Return the end of the message for a cell that holds an Excel error, such as #DIV/0!."""
    return f"holds Excel's error {error}. Correct the formula, or remove the row"
