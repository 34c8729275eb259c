"""Multiple choice: the answer is one of the row's choices, named by its index, its letter or its text.

{"question": "A fruit?", "choices": ["brick", "plum"], "answer": 1}        {"question": "A fruit?", "answer": "plum"}
"""

from string import ascii_uppercase
from typing import Any, NamedTuple

from recipes.data.read.class_labels import is_unlabelled
from recipes.data.rows.values import as_bare_text, as_text, parsed_if_structure
from recipes.data.types import BadRow, Example

_LONGEST_INDEX = 9  # digits


class CountsFromOne(Exception):
    """Raised for an answer which shows that the data numbers its choices from 1, so that no row can be trusted."""


class Choices(NamedTuple):
    texts: list[str]
    names: list[str]  # by which an answer may pick each choice: A, B, C and so on, unless the row has its own
    # In a table all is text, and so is an answer among choices that are numbers. "2" may then be a choice or an index.
    numbers_are_ambiguous: bool

    def picked_by(self, answer: Any, column: str) -> str:
        """Return the text of the choice that an answer picks, or "" for an empty answer."""
        text = as_bare_text(answer, column)
        if not text or is_unlabelled(answer):
            return ""

        by_text = next((choice for choice in self.texts if choice.strip() == text), None)
        by_name = self._named(text)
        index = _as_index(text)
        by_index = self.texts[index] if index is not None and index < len(self.texts) and not by_name else None
        if self.numbers_are_ambiguous and by_text and by_index and by_text != by_index:
            raise BadRow(
                f"field {column} is {text}, which is a choice and another one's index. Write its letter, A to Z"
            )

        is_number = isinstance(answer, int) and not isinstance(answer, bool)
        picked = (by_name or by_index) if is_number else (by_text or by_name or by_index)
        if picked:
            return picked
        if index == len(self.texts):
            raise CountsFromOne(
                f"field {column} is {text}, but the {index} choices are numbered from 0. The data probably counts "
                "them from 1, and every row would then get the wrong answer"
            )
        raise BadRow(f"field {column} is {text[:40]!r}, which is no choice. Write one, its letter, or its index from 0")

    def _named(self, name: str) -> str | None:
        for spelling in (name, name.upper(), without_brackets(name).upper()):
            if spelling in self.names:
                return self.texts[self.names.index(spelling)]
        return None


def as_choices(cell: Any, field: str) -> Choices:
    """Return the choices in a cell, which is a list of texts, or has a name for each as ARC and CommonsenseQA do."""
    values, names = _values_and_names(parsed_if_structure(cell))
    if not isinstance(values, list) or len(values) < 2 or any(isinstance(value, list | dict) for value in values):
        raise BadRow(f'field {field} is not a list of choices. Write it as ["one", "other"]')
    texts = [as_text(value, field) for value in values]
    if not all(map(str.strip, texts)):
        raise BadRow(f"field {field} has an empty choice. Remove it")

    numbers_are_ambiguous = isinstance(cell, str) or any(isinstance(value, int | float) for value in cell)
    return Choices(texts, names[: len(texts)], numbers_are_ambiguous)


def without_brackets(answer: str) -> str:
    """Return "B" for an answer such as "(B)", "B)" or "B."."""
    return answer.strip().strip("().")


def has_choices(cell: object) -> bool:
    try:
        as_choices(cell, "")
    except BadRow:
        return False
    return True


def with_choices(example: Example, choices: Choices) -> Example:
    """Return the example with its choices. After a raw prompt, they and the answer get a space, as in lm-eval."""
    example.choices = choices.texts
    needs_space = example.prompt_format == "plain" and example.prompt[-1:].strip()
    if not needs_space:
        return example
    example.choices = [f" {choice}" for choice in choices.texts]
    answers = [f" {answer}" if answer else "" for answer in example.answers]
    return example.with_prompt_and_answers(example.prompt, answers)


def _values_and_names(value: Any) -> tuple[Any, list[str]]:
    """Return a cell's choices, still unchecked, and the names by which an answer may pick them."""
    if isinstance(value, dict) and value.keys() == {"text", "label"}:
        return value["text"], [str(name) for name in value["label"] or ()]
    if isinstance(value, dict):
        return list(value.values()), list(value)
    if isinstance(value, list) and all(isinstance(item, dict) and item.keys() >= {"text", "label"} for item in value):
        return [item["text"] for item in value], [str(item["label"]) for item in value]
    return value, list(ascii_uppercase)


def _as_index(text: str) -> int | None:
    digits = text.removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) <= _LONGEST_INDEX else None
