"""A workbook's cell as Excel shows it in English.

value        format          text
2.5          0               3
-1234.5      "$"#,##0.00     -$1,234.50
2024-03-09   d mmm yyyy      9 Mar 2024
"""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_NUMBER_PART = re.compile(rf"{_LITERAL}|General|[Ee][+-]0+|.", re.DOTALL)
_DATE_PART = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+(?:\.0+)?|.", re.DOTALL | re.IGNORECASE)
_FOLLOWS_THE_SYSTEM = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(F[48]00|x-sys).*|General", re.IGNORECASE)
_REGIONAL_DATES = (*range(27, 37), *range(50, 59), *range(71, 82))  # built-in formats that openpyxl takes for General
_REGIONAL_CODE = re.compile(r"g+e|e+(?![+-])|bb|aaa|A/P", re.IGNORECASE)  # eras, weekdays, half days
_ESCAPED_CONTROL = re.compile(r"_x00([01][0-9A-Fa-f]|5[Ff])_")
_DIGITS = ("0", "#", "?")
_EXCEL = Context(prec=400, rounding=ROUND_HALF_UP)


class Unreadable(str):
    """In place of a cell's text: why it has none."""

    value: str

    def __new__(cls, reason: str, value: object = "") -> "Unreadable":
        made = super().__new__(cls, reason)
        made.value = str(value)
        return made


def cell_text(cell: ReadOnlyCell) -> str:
    """What `_displayed` gives, but a date in a regional format is in ISO form."""
    value = cell.value
    if isinstance(value, str) and cell.data_type != "e":
        # Only control characters, and an underscore that starts an escape, have to be escaped.
        # Any other escape that is left was typed.
        return _ESCAPED_CONTROL.sub(lambda match: unescape(match[0]), value).replace("\r\n", "\n")
    if type(value) in (int, float) and cell.style_array.numFmtId in _REGIONAL_DATES and 0 <= value < 2_958_466:
        return shown_date(from_excel(value, cell.parent.parent.epoch), "General")
    is_date = isinstance(value, datetime.date | datetime.time)
    if is_date and _REGIONAL_CODE.search(re.sub(_LITERAL, "", cell.number_format)):
        return shown_date(value, "General")
    return _displayed(cell)


def _displayed(cell: ReadOnlyCell) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds Excel's error {value}. Correct the formula, or remove the row", value)
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    try:
        return (shown_number if isinstance(value, int | float) else shown_date)(value, cell.number_format or "General")
    except (NotImplementedError, ArithmeticError):
        return Unreadable(
            f"has the format {cell.number_format}, which can't be shown here. Save the sheet as CSV", value
        )


def shown_number(value: float, format: str) -> str:
    """A format may have sections for positive numbers, negative ones and zero."""
    sections: list[list[str]] = [[]]
    for part in _NUMBER_PART.findall(re.sub(r'(?i)general(?!")', "General", format)):
        if part == ";":
            sections.append([])
        else:
            sections[-1].append(part)
    if any(part == "/" or part.startswith(("[<", "[>", "[=")) for section in sections for part in section):
        raise NotImplementedError  # fractions and conditions
    sections = [section for section in sections[:3] if "@" not in section] or [["General"]]
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    parts, number = sections[index], Decimal(f"{abs(value):.15g}")  # Excel keeps 15 digits
    if "General" in parts:
        digits = f"{abs(value):.15g}".upper() if isinstance(value, float) else str(abs(value))
        text = "".join(digits if part == "General" else _literal(part) for part in parts)
    else:
        text, number = _filled(parts, number.scaleb(2 * parts.count("%")))
    return ("-" if value < 0 and index == 0 and number else "") + text.strip()


def _filled(parts: list[str], number: Decimal) -> tuple[str, Decimal]:
    """`parts` with the digits in their places, and the number as it was rounded."""
    places = [index for index, part in enumerate(parts) if part in _DIGITS]
    if not places:
        return "".join(map(_literal, parts)), number
    point = parts.index(".") if "." in parts else len(parts)
    whole, decimals = [i for i in places if i < point], [i for i in places if i > point]
    shown = ["" if part == "," else _literal(part) for part in parts]
    commas = [index for index, part in enumerate(parts) if part == ","]
    number = number.scaleb(-3 * sum(index > places[-1] for index in commas))  # a closing comma counts thousands
    step = Decimal(1).scaleb(-len(decimals))
    for index, part in enumerate(parts):
        if re.fullmatch(r"[Ee][+-]0+", part):
            width = max(len(whole), 1)
            power = number.adjusted() // width * width if number else 0
            if number.scaleb(-power).quantize(step, context=_EXCEL) >= 10**width:
                power += width
            sign = "-" if power < 0 else part[1].strip("-")
            number, shown[index] = number.scaleb(-power), f"{part[0]}{sign}{abs(power):0{len(part) - 2}}"
    number = number.quantize(step, context=_EXCEL)
    before, _, after = f"{number:f}".partition(".")
    before = before.lstrip("0").zfill(sum(parts[index] == "0" for index in whole))
    after = after.rstrip("0").ljust(sum(parts[index] == "0" for index in decimals), "0")
    for index in places:
        shown[index] = ""
    for index, digit in zip(decimals, after, strict=False):
        shown[index] = digit
    if whole and any(whole[0] < index < whole[-1] for index in commas):
        before = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", before)
    else:  # from the right, as in 000-0000
        for index in reversed(whole[1:]):
            before, shown[index] = before[:-1], before[-1:]
    first = whole[0] if whole else point
    shown[first] = before + shown[first]
    return "".join(shown), number


def shown_date(value: datetime.date | datetime.time | datetime.timedelta, format: str) -> str:
    """Where what is shown depends on the reader's system, the ISO form."""
    if _FOLLOWS_THE_SYSTEM.fullmatch(format):
        return str(value).removesuffix(" 00:00:00")
    day_zero = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta):
        value = day_zero + value
    elif isinstance(value, datetime.time):
        value = datetime.datetime.combine(day_zero, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    if ".0" not in format:
        value += datetime.timedelta(seconds=0.5)
    parts = _DATE_PART.findall(format)
    parts = parts[: parts.index(";")] if ";" in parts else parts
    codes = [part.lower() for part in parts]
    hour = (value.hour % 12 or 12) if "am/pm" in codes else value.hour
    elapsed = int((value - day_zero).total_seconds())
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    words = {"am/pm": "AM" if value.hour < 12 else "PM", "yy": f"{value:%y}", "yyyy": f"{value:%Y}"}
    words |= {"mmm": calendar.month_abbr[value.month], "mmmm": calendar.month_name[value.month]}
    words |= {"ddd": calendar.day_abbr[value.weekday()], "dddd": calendar.day_name[value.weekday()]}
    units = [
        (index, code.strip("[]")[0]) for index, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+[].0]*", code)
    ]
    for order, (index, unit) in enumerate(units):
        code, _, fraction = codes[index].partition(".")
        neighbours = [other for _, other in units[max(order - 1, 0) : order + 2]]
        if code.startswith("["):
            parts[index] = f'"{elapsed // {"h": 3600, "m": 60}.get(unit, 1):0{len(code) - 2}}"'
        elif code not in words:
            if unit not in numbers or len(code) > 2:
                raise NotImplementedError
            is_minute = unit == "m" and (neighbours[0] == "h" or neighbours[-1] == "s")
            rest = f".{value.microsecond:06}"[: len(fraction) + 1] if fraction else ""
            parts[index] = f'"{value.minute if is_minute else numbers[unit]:0{len(code)}}{rest}"'
    return "".join(words.get(part.lower()) or _literal(part) for part in parts).strip()


def _literal(part: str) -> str:
    if len(part) == 1:
        return part
    if part.startswith("["):  # a currency, or else a colour or a locale
        return part[2:-1].partition("-")[0] if part.startswith("[$") else ""
    return {'"': part[1:-1], "\\": part[1:], "_": "", "*": ""}.get(part[0], part)
