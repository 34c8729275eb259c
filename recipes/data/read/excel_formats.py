"""Format numbers and dates with Excel's format codes, as Excel does in English.

    value        format code     text
    2.5          0               3
    -1234.5      "$"#,##0.00     -$1,234.50
    2024-03-09   d mmm yyyy      9 Mar 2024

A format code is first split into tokens. A token is a placeholder such as `0` or `mmm`, or a literal such as `"$"`.
"""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

DateValue = datetime.date | datetime.time | datetime.timedelta

# A literal is quoted text, an escaped character, padding (`_x` or `*x`), or anything in square brackets.
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'

_NUMBER_TOKEN = re.compile(rf"{_LITERAL}|General|[Ee][+-]0+|.", re.DOTALL)
_GENERAL_IN_ANY_CASE = re.compile(r'general(?!")', re.IGNORECASE)
_EXPONENT_TOKEN = re.compile(r"[Ee][+-]0+")
_DIGIT_PLACEHOLDERS = ("0", "#", "?")
_THOUSANDS_BOUNDARY = re.compile(r"(?<=\d)(?=(\d{3})+$)")
_SIGNIFICANT_DIGITS = 15  # Excel keeps no more of a number.
_EXCEL_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)

_DATE_TOKEN = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+(?:\.0+)?|.", re.DOTALL | re.IGNORECASE)
_DATE_FIELD = re.compile(r"\[?[ymdhs]+[].0]*")  # For example yyyy, mm, ss.00 or [h].
_SYSTEM_DEPENDENT_DATE_FORMAT = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(F[48]00|x-sys).*|General", re.IGNORECASE)
_REGIONAL_DATE_CODE = re.compile(r"g+e|e+(?![+-])|bb|aaa|A/P", re.IGNORECASE)  # Eras, weekdays and halves of the day.
_DAY_ZERO = datetime.datetime(1899, 12, 30)  # Excel counts days from here.
_SECONDS_PER_UNIT = {"h": 3600, "m": 60}


def format_number(value: float, format_code: str) -> str:
    """Return a number as Excel shows it. Raise `NotImplementedError` for a format with fractions or conditions."""
    sections = _number_sections(format_code)
    has_negative_section = len(sections) > 1
    if value < 0 and has_negative_section:
        tokens = sections[1]
    elif value == 0 and len(sections) > 2:
        tokens = sections[2]
    else:
        tokens = sections[0]

    rounded_digits = f"{abs(value):.{_SIGNIFICANT_DIGITS}g}"
    magnitude = Decimal(rounded_digits)
    if "General" in tokens:
        digits = rounded_digits.upper() if isinstance(value, float) else str(abs(value))
        text = "".join(digits if token == "General" else _literal_text(token) for token in tokens)
    else:
        magnitude = magnitude.scaleb(2 * tokens.count("%"))  # Each percent sign multiplies by 100.
        text, magnitude = _fill_placeholders(tokens, magnitude)

    # A section for negative numbers has its own way to show the sign, and a number that was rounded to zero has none.
    needs_minus = value < 0 and not has_negative_section and magnitude != 0
    sign = "-" if needs_minus else ""
    return sign + text.strip()


def _number_sections(format_code: str) -> list[list[str]]:
    """Return the tokens of a format's sections for positive numbers, negative numbers and zero, as far as it has them.

    Sections are separated by semicolons. A section for text, which has an `@`, is omitted.
    """
    sections: list[list[str]] = [[]]
    for token in _NUMBER_TOKEN.findall(_GENERAL_IN_ANY_CASE.sub("General", format_code)):
        is_fraction_or_condition = token == "/" or token.startswith(("[<", "[>", "[="))
        if is_fraction_or_condition:
            raise NotImplementedError
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    number_sections = [section for section in sections[:3] if "@" not in section]
    return number_sections or [["General"]]


def _fill_placeholders(tokens: list[str], number: Decimal) -> tuple[str, Decimal]:
    """Write a number that isn't negative into the digit placeholders of one section of a format.

    Returns the text, and the number as it was scaled and rounded for that text.
    """
    # A "place" is the index of a token. `texts` holds what each token is shown as.
    digit_places = [place for place, token in enumerate(tokens) if token in _DIGIT_PLACEHOLDERS]
    if not digit_places:
        return "".join(_literal_text(token) for token in tokens), number
    point_place = tokens.index(".") if "." in tokens else len(tokens)
    integer_places = [place for place in digit_places if place < point_place]
    decimal_places = [place for place in digit_places if place > point_place]
    comma_places = [place for place, token in enumerate(tokens) if token == ","]
    texts = ["" if token == "," or token in _DIGIT_PLACEHOLDERS else _literal_text(token) for token in tokens]

    # Each comma after the last placeholder divides by 1000, so that 0.0,, shows millions.
    trailing_commas = sum(place > digit_places[-1] for place in comma_places)
    number = number.scaleb(-3 * trailing_commas)
    precision = Decimal(1).scaleb(-len(decimal_places))
    for place, token in enumerate(tokens):
        if _EXPONENT_TOKEN.fullmatch(token):
            exponent = _scientific_exponent(number, max(len(integer_places), 1), precision)
            number = number.scaleb(-exponent)
            texts[place] = _exponent_text(token, exponent)
    number = number.quantize(precision, context=_EXCEL_ROUNDING)

    # Only the placeholder 0 shows leading and trailing zeros.
    min_integer_digits = sum(tokens[place] == "0" for place in integer_places)
    min_decimal_digits = sum(tokens[place] == "0" for place in decimal_places)
    integer_digits, _, decimal_digits = f"{number:f}".partition(".")
    integer_digits = integer_digits.lstrip("0").zfill(min_integer_digits)
    decimal_digits = decimal_digits.rstrip("0").ljust(min_decimal_digits, "0")

    for place, digit in zip(decimal_places, decimal_digits, strict=False):
        texts[place] = digit
    groups_thousands = integer_places and any(integer_places[0] < place < integer_places[-1] for place in comma_places)
    if groups_thousands:
        integer_digits = _THOUSANDS_BOUNDARY.sub(",", integer_digits)
    else:
        # There may be literals between the placeholders, as in 000-0000, so they are filled one by one from the right.
        for place in reversed(integer_places[1:]):
            texts[place] = integer_digits[-1:]
            integer_digits = integer_digits[:-1]
    # All remaining digits go into the first placeholder, or before the decimal point if there is no placeholder.
    first_place = integer_places[0] if integer_places else point_place
    texts[first_place] = integer_digits + texts[first_place]
    return "".join(texts), number


def _scientific_exponent(number: Decimal, integer_digits: int, precision: Decimal) -> int:
    """Return the power of ten for showing `number` in scientific notation, rounded to `precision`.

    The exponent is a multiple of `integer_digits`, the number of placeholders before the decimal point.
    """
    exponent = number.adjusted() // integer_digits * integer_digits if number else 0
    mantissa = number.scaleb(-exponent).quantize(precision, context=_EXCEL_ROUNDING)
    if mantissa >= 10**integer_digits:  # Rounding has added a digit, as from 9.99 to 10.0.
        exponent += integer_digits
    return exponent


def _exponent_text(token: str, exponent: int) -> str:
    """Return the text for an exponent token. For the exponent 4, `E+00` gives "E+04" and `E-00` gives "E04"."""
    letter = token[0]
    width = token.count("0")
    if exponent < 0:
        sign = "-"
    elif "+" in token:
        sign = "+"
    else:
        sign = ""
    return f"{letter}{sign}{abs(exponent):0{width}}"


def has_regional_date_code(format_code: str) -> bool:
    """Return whether a date format has a code that `format_date` doesn't know, such as that for a Japanese era."""
    without_literals = re.sub(_LITERAL, "", format_code)
    return bool(_REGIONAL_DATE_CODE.search(without_literals))


def format_iso_date(value: DateValue) -> str:
    """Return a date as 2024-03-09, followed by the time unless that is midnight."""
    return str(value).removesuffix(" 00:00:00")


def format_date(value: DateValue, format_code: str) -> str:
    """Return a date, time or duration as Excel shows it. Raise `NotImplementedError` for an unsupported format.

    If what Excel shows depends on the computer's regional settings, the ISO form is returned.
    """
    if _SYSTEM_DEPENDENT_DATE_FORMAT.fullmatch(format_code):
        return format_iso_date(value)
    moment = _as_datetime(value)
    shows_fraction_of_second = ".0" in format_code
    if not shows_fraction_of_second:
        moment += datetime.timedelta(seconds=0.5)  # This rounds to the nearest second.

    tokens = _DATE_TOKEN.findall(format_code)
    if ";" in tokens:  # Only the first section applies to dates.
        tokens = tokens[: tokens.index(";")]
    codes = [token.lower() for token in tokens]
    fixed_texts = _names_and_years(moment)
    texts = [fixed_texts.get(code) or _literal_text(token) for code, token in zip(codes, tokens, strict=True)]

    # A field's unit is its letter: y, m, d, h or s.
    field_places = [place for place, code in enumerate(codes) if _DATE_FIELD.fullmatch(code)]
    units = [codes[place].strip("[]")[0] for place in field_places]
    uses_12_hours = "am/pm" in codes
    for index, place in enumerate(field_places):
        if codes[place] in fixed_texts:
            continue
        # The code m means minutes after hours or before seconds, and otherwise the month.
        follows_hours = index > 0 and units[index - 1] == "h"
        precedes_seconds = index + 1 < len(units) and units[index + 1] == "s"
        m_is_minutes = follows_hours or precedes_seconds
        texts[place] = _numeric_date_field(moment, codes[place], units[index], m_is_minutes, uses_12_hours)
    return "".join(texts).strip()


def _as_datetime(value: DateValue) -> datetime.datetime:
    """Return the value as a datetime. A duration or a time of day is counted from Excel's day zero."""
    if isinstance(value, datetime.timedelta):
        return _DAY_ZERO + value
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(_DAY_ZERO, value)
    if isinstance(value, datetime.datetime):
        return value
    return datetime.datetime.combine(value, datetime.time())


def _names_and_years(moment: datetime.datetime) -> dict[str, str]:
    """Return the text for each of Excel's date codes that stands for a year, the name of a month or day, or AM/PM."""
    return {
        "am/pm": "AM" if moment.hour < 12 else "PM",
        "yy": f"{moment:%y}",
        "yyyy": f"{moment:%Y}",
        "mmm": calendar.month_abbr[moment.month],
        "mmmm": calendar.month_name[moment.month],
        "ddd": calendar.day_abbr[moment.weekday()],
        "dddd": calendar.day_name[moment.weekday()],
    }


def _numeric_date_field(
    moment: datetime.datetime, code: str, unit: str, m_is_minutes: bool, uses_12_hours: bool
) -> str:
    """Return the digits for one of Excel's date codes, such as dd, h, ss.00 or [h]. `unit` is the code's letter."""
    code, _, fraction_zeros = code.partition(".")
    if code.startswith("["):  # Brackets ask for the total elapsed time, as in 26:03.
        elapsed_seconds = int((moment - _DAY_ZERO).total_seconds())
        elapsed_units = elapsed_seconds // _SECONDS_PER_UNIT.get(unit, 1)
        width = len(code) - len("[]")
        return f"{elapsed_units:0{width}}"

    hour_on_12_hour_clock = moment.hour % 12 or 12
    numbers = {
        "m": moment.minute if m_is_minutes else moment.month,
        "d": moment.day,
        "h": hour_on_12_hour_clock if uses_12_hours else moment.hour,
        "s": moment.second,
    }
    if unit not in numbers or len(code) > 2:
        raise NotImplementedError
    text = f"{numbers[unit]:0{len(code)}}"
    if fraction_zeros:
        text += "." + f"{moment.microsecond:06}"[: len(fraction_zeros)]
    return text


def _literal_text(token: str) -> str:
    """Return the text that Excel shows for a token of a format code that is not a placeholder."""
    if len(token) == 1:
        return token
    if token.startswith("[$"):  # It is a currency symbol and a locale, as in [$€-407]. Either may be missing.
        symbol, _, _ = token[2:-1].partition("-")
        return symbol
    if token.startswith(("[", "_", "*")):  # It is a colour or padding.
        return ""
    if token.startswith('"'):
        return token[1:-1]
    return token.removeprefix("\\")
