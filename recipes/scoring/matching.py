"""Decide whether an answer equals its reference. The reference's form decides how they are compared.

reference                              compared
{"team": "billing", "urgent": 2}       as JSON
1,200   \\frac{1}{2}   ... #### 1200    by final value, with math-verify
SELECT ... LIMIT 10                    as text, ignoring case and outer spaces

math-verify finds Mary equal to Army, 10:30 to 5:15 and 5 kg to 5 g, so it is asked only about mathematics.
"""

import re

from trl.rewards import accuracy_reward

from recipes.scoring.final_answers import WORD, marked_answer
from recipes.scoring.json_values import is_same_json, parse_json
from recipes.scoring.numbers import (
    DECORATION,
    LATEX_TEXT,
    LONGEST_VALUE,
    SEARCHED_CHARACTERS,
    Number,
    is_same_number,
    parse_number,
    without_formatting,
)

_NUMBER_IN_PROSE = re.compile(
    r"(?:(?:\\sqrt|[√^_])\{?|(?<![A-Za-z\d.]))-?\.?\d"  # its first digit, with any root or power that it is in
    # its other digits, and any arithmetic that it is part of
    r"(?:[\d,:/]|\.\d|[eE]-?\d|[ )}]{0,9}(?:[-+*/^x\u00d7\u00f7]|\\times|\\cdot|\\div)[ ({-]{0,9}\d)*"
    r"(?: ?(?:[%°]|\\pi|\\sqrt|[^\W\d_]+))?"  # the word after it
)
# What makes the number after it a part of something else: \frac{x}{5}, sqrt(5), x < 5, n + 1, 12 500, 3 or 4.
_BEFORE_PART_OF_EXPRESSION = re.compile(
    r"(\}\{|\w[({]|[<≤≥+/^]|(?<![-=>])>|\\(?!approx)[a-z]+|\d[ \u00a0]|\d,? or|\b[b-z] [-*]) ?$"
)
# One number in LaTeX, such as 2\frac{1}{2} or 3 \times 10^8.
_ONE_LATEX_NUMBER = re.compile(r"-?[\d.]* ?(\\[dt]?frac\{-?\d+\}\{-?\d+\}|(\\times|\\cdot) ?10\^\{?-?\d+\}?)")
_CODE = re.compile(r"\d+(-\d+)+|\d+([./]\d+){2,}|0\d+")  # a date, a version or a phone number


def is_exact_match(answer: str, reference: str) -> bool:
    """Return whether an answer equals its reference. Any reasoning must have been removed from both."""
    answer = answer.strip()
    reference = reference.strip()

    expected = parse_json(reference)
    is_list_of_one_text = isinstance(expected, list) and len(expected) == 1 and isinstance(expected[0], str)
    if is_list_of_one_text and not answer.startswith("["):  # Some data sets store a single right answer that way.
        return is_exact_match(answer, expected[0])
    # If the answer is in a box, a reference such as [1, 2] is an interval, and not JSON.
    if isinstance(expected, dict) or (isinstance(expected, list) and "\\boxed" not in answer):
        return is_same_json(parse_json(answer), expected)

    if answer.casefold() == reference.casefold():
        return True
    if parse_json(answer) == [reference]:  # A reference that was a list of one label has lost its brackets.
        return True
    return _has_same_final_value(answer, reference)


def _has_same_final_value(answer: str, reference: str) -> bool:
    """Compare an answer and its reference as mathematics. Return False if neither shows any sign of being that."""
    marked_in_answer = marked_answer(answer)
    marked_in_reference = marked_answer(reference)
    expected = without_formatting(marked_in_reference or reference)
    expected_number = parse_number(expected)

    answer_is_prose = marked_in_answer is None and not parse_number(without_formatting(answer))
    if expected_number and answer_is_prose:
        return _last_number_is(answer, expected_number)

    both_have_latex = "\\" in reference and "\\" in answer
    if not (expected_number or marked_in_answer or marked_in_reference or both_have_latex):
        return False
    return _is_same_value(without_formatting(marked_in_answer or answer), expected)


def _last_number_is(text: str, expected: Number) -> bool:
    """Return whether the last number in prose is the expected one. In "131 = 78 + 53", the sum only explains 131."""
    text = DECORATION.sub("", text[-SEARCHED_CHARACTERS:])
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = LATEX_TEXT.sub(r"\1", text)
    text = re.sub(r"(?<!\d)[\u2212\u2013]", "-", text)  # a typographic minus, unless it is the dash of a range
    text = text.replace("{,}", ",").replace("\\%", "%")

    matches = list(_NUMBER_IN_PROSE.finditer(text))
    if not matches:
        return False
    text_before_last = text[: matches[-1].start()][-20:]
    if _BEFORE_PART_OF_EXPRESSION.search(text_before_last):
        return False

    *earlier, last = [match[0].rstrip(",:") for match in matches]
    last_number = parse_number(last)
    if last_number:
        return is_same_number(last_number, expected)
    ends_with_equation = earlier and re.search(rf"{re.escape(earlier[-1])} ?= ?{re.escape(last)}", text)
    if ends_with_equation:
        return _is_same_value(f"{earlier[-1]} = {last}", str(expected.value))
    return False


def _is_same_value(given: str, expected: str) -> bool:
    """Return whether two final answers, both without formatting, are the same number or expression."""
    if not given or max(len(given), len(expected)) > LONGEST_VALUE:
        return False
    if _plain_spelling(given) == _plain_spelling(expected):
        return True

    expected_number = parse_number(expected)
    if expected_number:
        return _equals_number(given, expected, expected_number)
    return _is_same_expression(given, expected)


def _equals_number(given: str, expected: str, expected_number: Number) -> bool:
    """Return whether a final answer equals a number. `expected` is that number's text."""
    is_whole_number = expected_number.value.denominator == 1
    given_number = parse_number(given)
    if given_number:
        if is_same_number(given_number, expected_number):
            return True
        # math-verify accepts 0.333333 for 1/3.
        may_be_rounded = given_number.is_fraction != expected_number.is_fraction and not is_whole_number
        return may_be_rounded and not given_number.unit and _math_verify_agrees(given, expected)

    if "=" in given:  # "78 + 53 = 131", or "131 = 78 + 53" if the sum is right
        first, *_, last = [side.strip() for side in given.split("=")]
        if parse_number(last):
            return _is_same_value(last, expected)
        return bool(parse_number(first)) and _is_same_value(first, expected) and _math_verify_agrees(last, expected)

    # Anything but one number still has to be worked out, and could be a copy of the question.
    if (is_whole_number and "frac" in given) or not _ONE_LATEX_NUMBER.fullmatch(given):
        return False
    return _is_same_expression(given, expected)


def _is_same_expression(given: str, expected: str) -> bool:
    """Ask math-verify, unless one of the two is a time, a code or a word, or they have different words in them."""
    if any(":" in value or _CODE.fullmatch(value) or value.isalpha() for value in (given, expected)):
        return False
    return WORD.findall(given) == WORD.findall(expected) and _math_verify_agrees(given, expected)


def _plain_spelling(value: str) -> str:
    """Return a value in lower case, without spaces beside signs, and without the brackets of a choice such as (B)."""
    value = re.sub(r"(?<!\w) | (?!\w)", "", value)
    return re.sub(r"^\((\w)\)$", r"\1", value).casefold()


def _math_verify_agrees(given: str, expected: str) -> bool:
    """Compare two values with math-verify. TRL runs it in a process that it ends if, say, 9^9^9^9 keeps it busy."""
    try:
        return accuracy_reward([[{"content": f"\\boxed{{{given}}}"}]], [f"\\boxed{{{expected}}}"]) == [1]
    except (RuntimeError, OSError):  # It ran out of memory, or SymPy raised an error.
        return False
