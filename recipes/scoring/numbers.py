"""Read and compare numbers as people and models write them: "1,200", "$5", "50%", "3/4", "x = 2.5 kg"."""

import re
from fractions import Fraction
from typing import NamedTuple

# These limits, in characters, keep the regular expressions quick on any answer.
LONGEST_VALUE = 500  # a final answer
SEARCHED_CHARACTERS = 20_000  # at each end of the text around it

# Without a leading zero, since 007 is a code.
_DECIMAL = r"(?:(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(
    r"(?:[a-z] ?= ?)?"  # a variable that it is the value of
    rf"(?P<value>[-+]?{_DECIMAL}(?:/[1-9]\d*)?) ?"
    r"(?P<unit>[%°]|[^\W\d_](?:[^\W\d_]|[ /]|\^[23])*)?"
)
_VARIABLES = re.compile("[a-z]|[abcnxyz]+")  # directly after a number, as in 2x, they are a factor and not a unit
# Words after a number that change its value, so that they can't be ignored as a unit can.
_MAGNITUDE = re.compile(
    r"(?i:hundred|thousand|[mb]illion|trillion|dozen|lakh|crore)|(squared|cubed|pi|bn|[kKMB])\b|[十百千万亿π²³½¼¾]"
)
LATEX_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\{([^{}]*)\}")
# Currency signs, Markdown's bold, and LaTeX's delimiters and spaces.
DECORATION = re.compile(r"\\?\$|[€£¥]|\*\*|(?<!\\)\\[()\[\]!,; ]|\\left|\\right")
_FINAL_LATEX_FRACTION = re.compile(r"(?<![\d}])\\[dt]?frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))$")


class Number(NamedTuple):
    value: Fraction
    unit: str  # "" if it has none
    is_fraction: bool  # It is written with a slash.


def without_formatting(value: str) -> str:
    r"""Return a final answer without what only changes its look, so that "$\frac{1}{2}$." becomes "1/2"."""
    value = DECORATION.sub("", value[: LONGEST_VALUE + 1])
    value = value.replace("{,}", ",").replace("\u2212", "-")
    value = LATEX_TEXT.sub(r"\1", value)
    value = re.sub(r"\^\{?\\circ\}?", "°", value)
    value = value.replace("\\%", "%").replace("~", " ")
    value = re.sub(r"\\sqrt(\d)", r"\\sqrt{\1}", value)
    value = _FINAL_LATEX_FRACTION.sub(r"\1\2/\3\4", value.strip())
    return " ".join(value.split()).rstrip(".。")


def parse_number(text: str) -> Number | None:
    """Return the number that is the whole text, with any unit, or None if the text is anything else."""
    if len(text) > LONGEST_VALUE:
        return None
    match = _NUMBER.fullmatch(text)
    if not match or _VARIABLES.fullmatch(text[match.end("value") :]):
        return None
    numerator, _, denominator = match["value"].replace(",", "").partition("/")
    value = Fraction(numerator) / int(denominator or 1)
    return Number(value, unit=(match["unit"] or "").strip(), is_fraction=bool(denominator))


def is_same_number(given: Number, expected: Number) -> bool:
    """Return whether two numbers are equal. One of them may lack the unit, and 50% equals both 50 and 0.5."""
    expects_whole_number = expected.value.denominator == 1 and not expected.is_fraction
    if given.is_fraction and expects_whole_number:
        return False  # 168/2 still has to be worked out, and could be a copy of the question.
    if given.unit == expected.unit:
        return given.value == expected.value
    if given.unit and expected.unit:
        return False
    if _MAGNITUDE.match(given.unit or expected.unit):
        return False
    return bool(_possible_values(given) & _possible_values(expected))


def _possible_values(number: Number) -> set[Fraction]:
    """Return what a number may be equal to when it is compared with one that has no unit."""
    if number.unit == "%":
        return {number.value, number.value / 100}
    return {number.value}
