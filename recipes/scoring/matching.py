"""Whether an answer is the reference's. The reference decides how they are compared.

reference                              compared
{"team": "billing", "urgent": 2}       as JSON
1,200   \\frac{1}{2}   ... #### 1200    by final value, with math-verify
SELECT ... LIMIT 10                    as text, ignoring case and outer spaces

math-verify finds Mary equal to Army, 10:30 to 5:15 and 5 kg to 5 g, so it is asked only about mathematics.
"""

import json
import re
from fractions import Fraction
from typing import Any, NamedTuple

from trl.rewards import accuracy_reward

_LONGEST_VALUE, _SEARCHED = 500, 20_000  # characters: of a final answer, and at each end of the text around it
_DECIMAL = r"(?:(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"  # 007 is a code
_NUMBER = re.compile(rf"(?:[a-z] ?= ?)?([-+]?{_DECIMAL}(?:/[1-9]\d*)?) ?([%°]|[^\W\d_](?:[^\W\d_]|[ /]|\^[23])*)?")
_MAGNITUDE = re.compile(
    r"(?i:hundred|thousand|[mb]illion|trillion|dozen|lakh|crore)|(squared|cubed|pi|bn|[kKMB])\b|[十百千万亿π²³½¼¾]"
)
# A number in prose, with the arithmetic that it is part of and the word after it.
_IN_PROSE = re.compile(
    r"(?:(?:\\sqrt|[√^_])\{?|(?<![A-Za-z\d.]))-?\.?\d"
    r"(?:[\d,:/]|\.\d|[eE]-?\d|[ )}]{0,9}(?:[-+*/^x\u00d7\u00f7]|\\times|\\cdot|\\div)[ ({-]{0,9}\d)*"
    r"(?: ?(?:[%°]|\\pi|\\sqrt|[^\W\d_]+))?"
)
_ONE_NUMBER = re.compile(r"-?[\d.]* ?(\\[dt]?frac\{-?\d+\}\{-?\d+\}|(\\times|\\cdot) ?10\^\{?-?\d+\}?)")
_CODE = re.compile(r"\d+(-\d+)+|\d+([./]\d+){2,}|0\d+")  # a date, a version, a phone number
_WORD = re.compile(r"(?<![\\A-Za-z{])[^\W\d_]{3,}")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\?\$|[€£¥]|\*\*|(?<!\\)\\[()\[\]!,; ]|\\left|\\right")
# What makes the number after it a part of something else: \frac{x}{5}, sqrt(5), x < 5, n + 1, 12 500, 3 or 4.
_BEFORE_A_PART = re.compile(
    r"(\}\{|\w[({]|[<≤≥+/^]|(?<![-=>])>|\\(?!approx)[a-z]+|\d[ \u00a0]|\d,? or|\b[b-z] [-*]) ?$"
)
_MATH_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[(\[])")
_NO_JSON = object()


class Number(NamedTuple):
    value: Fraction
    unit: str
    is_fraction: bool


def is_exact_match(answer: str, reference: str) -> bool:
    """Both are without reasoning."""
    answer, reference = answer.strip(), reference.strip()
    expected = _json(reference)
    if isinstance(expected, list) and len(expected) == 1 and isinstance(expected[0], str) and answer[:1] != "[":
        return is_exact_match(answer, expected[0])  # as data sets store one right answer
    if isinstance(expected, dict | list) and (isinstance(expected, dict) or "\\boxed" not in answer):  # or an interval
        return _same_json(_json(answer), expected)
    # A reference that was a list of one label has lost its brackets.
    if answer.casefold() == reference.casefold() or _json(answer) == [reference]:
        return True
    expected, given = _plain(_marked(reference) or reference), _marked(answer)
    number = _number(expected)
    if number and given is None and not _number(_plain(answer)):
        return _ends_in(answer, number)
    # Text that nobody has marked or written in LaTeX is no mathematics.
    is_value = bool(number or given or _marked(reference) or ("\\" in reference and "\\" in answer))
    return is_value and _same_value(_plain(given or answer), expected)


def boxed_reference(reference: str) -> str:
    r"""Return the reference's final value in `\boxed{}`, or the reference itself if it is prose without a marker.

    math-verify reads letters and LaTeX only between delimiters: it would take a bare `2\sqrt{2}` for 2, and find
    nothing in `B`. Prose has a word before any LaTeX, and math-verify finds the number in it by itself.
    """
    reference = reference.strip()
    value = _marked(reference)
    if value is not None:
        return f"\\boxed{{{value}}}"
    if reference.isascii() and reference.isalpha() and len(reference) > 1:
        return f"\\boxed{{\\text{{{reference}}}}}"  # As a product of its letters, "east" would equal "seat".
    before_latex = reference.partition("\\")[0]
    is_prose = _WORD.search(before_latex) and not reference.isalpha()
    if not reference or is_prose or _MATH_DELIMITER.search(reference):
        return reference
    return f"\\boxed{{{reference}}}"


def is_valid_json(answer: str) -> bool:
    return _json(answer) is not _NO_JSON


def json_fields(text: str) -> dict[str, Any]:
    """Empty for a text that is no JSON object."""
    value = _json(text)
    return value if isinstance(value, dict) else {}


def right_fields(answer: str, reference: str) -> dict[str, bool]:
    given = json_fields(answer)
    return {name: _same_json(given.get(name, _NO_JSON), value) for name, value in json_fields(reference).items()}


def _json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _NO_JSON


def _same_json(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same_json(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same_json, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)  # in Python, True is 1


def _marked(text: str) -> str | None:
    """The final answer, where it is marked. Of lines the first, as a model that doesn't stop asks itself more."""
    text = text if len(text) <= 2 * _SEARCHED else f"{text[:_SEARCHED]}\n{text[-_SEARCHED:]}"
    _, opened, rest = text.partition("<answer>")
    if opened and "</answer>" in rest:
        inside = rest.partition("</answer>")[0].strip()
        return _boxed(inside) or inside
    for line in map(str.strip, re.findall(r"####(.*)", text)):
        if line and (text.endswith(line) or _number(_plain(line))):  # Markdown's headings have the same marker
            return _boxed(line) or line
    lines = map(str.strip, re.findall(r"(?m)^A:(.*)$(?!\s*B:)", text))
    return _boxed(text) or next((line for line in lines if len(line.split()) == 1 or _number(_plain(line))), None)


def _boxed(text: str) -> str | None:
    """The last box, with those that are listed before it: "3 or 4" is not 4."""
    boxes: list[str] = []
    for part in reversed(re.split(r"\\(?:boxed|fbox) ?\{", text)[1:]):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", part):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                break
        if depth or (boxes and not re.fullmatch(r"(?:[\s$,;\\()]|and|or)*", part[brace.end() :])):
            break
        boxes.insert(0, part[: brace.start()].strip())
    return ", ".join(dict.fromkeys(boxes)) or None


def _plain(value: str) -> str:
    """Without what only changes how it looks."""
    value = _DECORATION.sub("", value[: _LONGEST_VALUE + 1]).replace("{,}", ",").replace("\u2212", "-")
    value = _TEXT.sub(r"\1", value)
    value = re.sub(r"\^\{?\\circ\}?", "°", value).replace("\\%", "%").replace("~", " ")
    value = re.sub(r"\\sqrt(\d)", r"\\sqrt{\1}", value)
    value = re.sub(r"(?<![\d}])\\[dt]?frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))$", r"\1\2/\3\4", value.strip())
    return " ".join(value.split()).rstrip(".。")


def _number(value: str) -> Number | None:
    match = _NUMBER.fullmatch(value) if len(value) <= _LONGEST_VALUE else None
    if not match or re.fullmatch("[a-z]|[abcnxyz]+", value[match.end(1) :]):  # 2x has no unit
        return None
    top, _, bottom = match[1].replace(",", "").partition("/")
    return Number(Fraction(top) / int(bottom or 1), (match[2] or "").strip(), bool(bottom))


def _same_number(given: Number, expected: Number) -> bool:
    if given.is_fraction and expected.value.denominator == 1 and not expected.is_fraction:
        return False  # 168/2 is left to work out, and could be the question
    units = {given.unit, expected.unit} - {""}
    if len(units) > 1 or (given.unit != expected.unit and any(map(_MAGNITUDE.match, units))):
        return False
    values = [
        {one.value, one.value / 100} if one.unit == "%" and given.unit != expected.unit else {one.value}
        for one in (given, expected)
    ]
    return bool(values[0] & values[1])


def _ends_in(text: str, expected: Number) -> bool:
    """Whether the last number in prose is that one. In "131 = 78 + 53" the sum only explains it."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _DECORATION.sub("", text[-_SEARCHED:]))
    text = re.sub(r"(?<!\d)[\u2212\u2013]", "-", _TEXT.sub(r"\1", text)).replace("{,}", ",").replace("\\%", "%")
    matches = list(_IN_PROSE.finditer(text))
    if not matches or _BEFORE_A_PART.search(text[: matches[-1].start()][-20:]):
        return False
    found = [match[0].rstrip(",:") for match in matches]
    last = _number(found[-1])
    if last is None and len(found) > 1 and re.search(rf"{re.escape(found[-2])} ?= ?{re.escape(found[-1])}", text):
        return _same_value(f"{found[-2]} = {found[-1]}", str(expected.value))
    return last is not None and _same_number(last, expected)


def _same_value(given: str, expected: str) -> bool:
    if not given or max(len(given), len(expected)) > _LONGEST_VALUE:
        return False
    if _spelling(given) == _spelling(expected):
        return True
    number, own = _number(expected), _number(given)
    if number and own:
        is_rounded = number.is_fraction != own.is_fraction and number.value.denominator > 1 and not own.unit
        return _same_number(own, number) or (is_rounded and _library_agrees(given, expected))
    if number and "=" in given:
        first, *_, last = map(str.strip, given.split("="))
        if _number(last):
            return _same_value(last, expected)
        return bool(_number(first)) and _same_value(first, expected) and _library_agrees(last, expected)
    is_fraction_for_whole = number and number.value.denominator == 1 and "frac" in given
    if is_fraction_for_whole or (number and not _ONE_NUMBER.fullmatch(given)):
        return False  # it is left to work out, and could be the question
    if any(":" in one or _CODE.fullmatch(one) or one.isalpha() for one in (given, expected)):
        return False
    return _WORD.findall(given) == _WORD.findall(expected) and _library_agrees(given, expected)


def _spelling(value: str) -> str:
    return re.sub(r"^\((\w)\)$", r"\1", re.sub(r"(?<!\w) | (?!\w)", "", value)).casefold()


def _library_agrees(given: str, expected: str) -> bool:
    """TRL runs math-verify in a process of its own, which it ends if an answer such as 9^9^9^9 keeps it busy."""
    try:
        return accuracy_reward([[{"content": f"\\boxed{{{given}}}"}]], [f"\\boxed{{{expected}}}"]) == [1]
    except (RuntimeError, OSError):  # it ran out of memory, or SymPy raised
        return False
