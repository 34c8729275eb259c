"""Escape a CSV file's cells so that a spreadsheet won't run or convert them, in a way that can be undone exactly.

    original        escaped
    id,prompt       "id","prompt","(cells escaped with ')"
    007,=1+1        "'007","'=1+1",""
    8,'tis          "8","''tis",""

The empty last column marks the file as escaped. That mark survives copying and a spreadsheet's "Save as". The data
readers unescape a file only if it has the mark.
"""

import re

ESCAPED_COLUMN = "(cells escaped with ')"

# East Asian versions of Excel also start a formula at the full-width forms of these four characters.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,10}")  # A spreadsheet would show a longer one as 1.23E+11.
_MAY_BE_CONVERTED = re.compile(
    r"""
    true | false
    | \W* \d [\d\W]*  # 007, 1-2, $5, a card's number
    | ((jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) [a-z]{0,6})? \W* \d .{0,24}  # 1e5, 3 PM, MAR1
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Reading a text file changes or refuses these three characters, so they get the codes that Excel has for them, such
# as _x000D_. An underscore that would look like the start of a code gets one too.
_NEEDS_CODE = re.compile("[\r\0\ufeff]|_(?=x(?:000D|0000|FEFF|005F))")
_CODE = re.compile("_x(000D|0000|FEFF|005F)_")


def escape(text: str) -> str:
    """Return the text as a cell that a spreadsheet neither runs as a formula nor turns into a number or a date."""
    if _PLAIN_INTEGER.fullmatch(text):  # It does become a number, but is shown and saved with the same digits.
        return text

    cell = _NEEDS_CODE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    stripped = text.strip()
    is_at_risk = stripped.startswith(_FORMULA_STARTS) or _MAY_BE_CONVERTED.fullmatch(stripped)
    looks_escaped = text.startswith("'") or text == ESCAPED_COLUMN
    if is_at_risk or looks_escaped:
        return f"'{cell}"
    return cell


def unescape(cell: str) -> str:
    """Undo `escape`: remove the leading apostrophe, and turn codes such as _x000D_ back into their characters."""
    return _CODE.sub(lambda match: chr(int(match[1], 16)), cell.removeprefix("'"))
