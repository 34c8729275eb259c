r"""Find the final answer that a text marks: in <answer> tags, after ####, in \boxed{}, or after "A:"."""

import re

from recipes.scoring.numbers import SEARCHED_CHARACTERS, parse_number, without_formatting

WORD = re.compile(r"(?<![\\A-Za-z{])[^\W\d_]{3,}")  # three or more letters that are not a LaTeX command
_MATH_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[(\[])")  # $, \( or \[
_START_OF_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"(?<!\\)[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$,;\\()]|and|or)*")
_LINE_AFTER_A = re.compile(r"(?m)^A:(.*)$(?!\s*B:)")  # If "B:" follows, it is a list of choices.


def marked_answer(text: str) -> str | None:
    """Return the final answer that a text marks, or None if it marks none.

    Of several marked lines, the first counts, since a model that fails to stop goes on to invent further questions.
    """
    if len(text) > 2 * SEARCHED_CHARACTERS:
        text = f"{text[:SEARCHED_CHARACTERS]}\n{text[-SEARCHED_CHARACTERS:]}"

    _, opening_tag, rest = text.partition("<answer>")
    if opening_tag and "</answer>" in rest:
        inside = rest.partition("</answer>")[0].strip()
        return _boxed_answer(inside) or inside

    for line in re.findall(r"####(.*)", text):
        line = line.strip()
        # A Markdown heading has the same marker, but it neither ends the text nor is a number.
        if line and (text.endswith(line) or _is_number(line)):
            return _boxed_answer(line) or line

    boxed = _boxed_answer(text)
    if boxed:
        return boxed
    for line in _LINE_AFTER_A.findall(text):
        line = line.strip()
        if len(line.split()) == 1 or _is_number(line):
            return line
    return None


def boxed_reference(reference: str) -> str:
    r"""Return the reference's final value in `\boxed{}`, or the reference itself if it is prose without a marker.

    math-verify reads letters and LaTeX only between delimiters: it would take a bare `2\sqrt{2}` for 2, and find
    nothing in `B`. Prose has a word before any LaTeX, and math-verify finds the number in it by itself.
    """
    reference = reference.strip()
    value = marked_answer(reference)
    if value is not None:
        return f"\\boxed{{{value}}}"
    if reference.isascii() and reference.isalpha() and len(reference) > 1:
        return f"\\boxed{{\\text{{{reference}}}}}"  # As a product of its letters, "east" would equal "seat".
    before_latex = reference.partition("\\")[0]
    is_prose = WORD.search(before_latex) and not reference.isalpha()
    if not reference or is_prose or _MATH_DELIMITER.search(reference):
        return reference
    return f"\\boxed{{{reference}}}"


def _is_number(text: str) -> bool:
    return parse_number(without_formatting(text)) is not None


def _boxed_answer(text: str) -> str | None:
    r"""Return the content of a text's last \boxed{}, or None if there is none.

    Boxes that are listed directly before it are included, with commas between them, so "3 or 4" doesn't pass for 4.
    """
    contents: list[str] = []
    for after_opening in reversed(_START_OF_BOX.split(text)[1:]):
        end = _closing_brace(after_opening)
        if end is None:
            break
        is_listed_with_next_box = _BETWEEN_LISTED_BOXES.fullmatch(after_opening[end + 1 :])
        if contents and not is_listed_with_next_box:
            break
        contents.insert(0, after_opening[:end].strip())
    return ", ".join(dict.fromkeys(contents)) or None


def _closing_brace(text: str) -> int | None:
    """Return the position of the } that closes a { just before `text`, or None if that is never closed."""
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return None
