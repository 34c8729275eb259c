"""Make a prompt and an answer from any columns. Values are put in as text, and never evaluated.

row                                   {"Subject": "Refund", "Body": "Charged twice.", "Team": "billing", "Urgent": "no"}
--prompt_template "{Subject}: {Body}"  Refund: Charged twice.
--answer_columns Team Urgent           {"Team": "billing", "Urgent": "no"}
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from recipes.data.rows.messages import as_structure, as_text
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, normalised_column_name
from trainers.runtime.errors import Refusal

PROMPT_COLUMN, ANSWER_COLUMN = "prompt_template", "answer_columns"
# A brace that holds no name is text, as in a JSON example.
_PART = re.compile(r"""\{(\{[^{}"\n]+\})\}|\{([^{}"\n]*[^{}"\s][^{}"\n]*)\}|\\([nt\\])""")


class Composer:
    def __init__(
        self,
        template: str | None = None,
        answer_columns: list[str] | None = None,
        unwraps: bool = False,
        answer_is_label: bool = False,
    ) -> None:
        """With `unwraps`, an answer that is a list of one value is that value. A label loses its surrounding spaces."""
        self.unwraps = unwraps
        self.answer_is_label = answer_is_label
        self.template, self.answer_columns = template, answer_columns or []
        self.prompt_columns = [match[2] for match in _PART.finditer(template or "") if match[2]]
        if template and not self.prompt_columns and IMAGE_PLACEHOLDER not in template:
            raise Refusal(
                f"--prompt_template names no column. Write each in braces, as in {{Subject}}, or an "
                f"{IMAGE_PLACEHOLDER}."
            )
        self.names = {normalised_column_name(name) for name in (*self.prompt_columns, *self.answer_columns)}
        self.holders = {name.partition(".")[0] for name in self.names}  # the columns, for names such as `a.b`

    @property
    def is_used(self) -> bool:
        return bool(self.template or self.answer_columns)

    def prompt_values(self, row: dict[str, Any]) -> list[str] | None:
        """Return the cells that the template puts into the prompt, or None if there is no template."""
        if not self.template:
            return None
        names = dict.fromkeys(self.prompt_columns)
        return [_text(_cell(row, name, PROMPT_COLUMN), name) for name in names]

    def composed(self, row: dict[str, Any]) -> dict[str, Any]:
        """`row`, with the two new columns in place of those that they are made from."""
        made = {name: item for name, item in row.items() if normalised_column_name(name) not in self.names}
        if self.template:
            texts = {name: _text(_cell(row, name, PROMPT_COLUMN, self.names), name) for name in self.prompt_columns}
            is_empty = IMAGE_PLACEHOLDER not in self.template and not any(text.strip() for text in texts.values())
            made[PROMPT_COLUMN] = "" if is_empty else _PART.sub(lambda match: _filled(match, texts), self.template)
        answer_flag = "label_column" if self.answer_is_label else ANSWER_COLUMN
        values = {name: _cell(row, name, answer_flag, self.names) for name in self.answer_columns}
        if len(values) > 1 and any(_text(item, name).strip() for name, item in values.items()):
            made[ANSWER_COLUMN] = _text(values, ANSWER_COLUMN)
        elif values:
            answer = values[self.answer_columns[0]]
            is_one_value = isinstance(answer, list) and len(answer) == 1 and not isinstance(answer[0], dict | list)
            if self.unwraps and is_one_value:
                answer = answer[0]
            text = _text(answer, self.answer_columns[0])
            made[ANSWER_COLUMN] = text.strip() if self.answer_is_label else text
        return made

    def has_written(self, prompt: str) -> bool:
        """Return whether a prompt has the template's form: its fixed text in the same order, with any values."""
        start, *later_parts = self.fixed_parts()
        if not later_parts:
            return prompt.strip() == start.strip()
        *middle_parts, end = later_parts
        start = start.lstrip()
        end = end.rstrip()

        rest = prompt.lstrip()
        if not rest.startswith(start):
            return False
        rest = rest.removeprefix(start)
        for part in filter(None, middle_parts):
            _, found, rest = rest.partition(part)
            if not found:
                return False
        return rest.rstrip().endswith(end)

    def around(self, text: str) -> str | None:
        """Return the template with `text` as the value of its column, or None unless it has exactly one column.

        If the template has places for images, they replace those in the text. It then needs no column for a prompt
        that is only images.
        """
        template = self.template or ""
        if IMAGE_PLACEHOLDER in template:
            text = text.replace(IMAGE_PLACEHOLDER, "")
        values = dict.fromkeys(self.prompt_columns, text)
        has_place_for_text = len(values) == 1 or not (values or text.strip())
        if not has_place_for_text:
            return None
        return _PART.sub(lambda match: _filled(match, values), template)

    def fixed_parts(self) -> list[str]:
        """Return the template's own text before, between and after its columns."""
        separator = "\0"  # A flag's value can't contain this character.
        values = dict.fromkeys(self.prompt_columns, separator)
        return _PART.sub(lambda match: _filled(match, values), self.template or "").split(separator)


def has_column(row: Mapping[str, Any], name: str) -> bool:
    """Return whether a row has the column that a flag names, in any case and spacing, or that holds a dotted path."""
    present = {normalised_column_name(column) for column in row}
    holder, _, _ = name.partition(".")
    return normalised_column_name(name) in present or normalised_column_name(holder) in present


def _cell(row: dict[str, Any], name: str, flag: str, names_in_use: Collection[str] = ()) -> Any:
    """Return the value that a flag names: a column in any case and spacing, or a dotted path inside one.

    If it is missing, the message suggests another column, but none of `names_in_use`.
    """
    if name in row:
        return row[name]
    spellings = {normalised_column_name(column): column for column in row}
    if normalised_column_name(name) in spellings:
        return row[spellings[normalised_column_name(name)]]
    column, *path = name.split(".")
    if path and normalised_column_name(column) in spellings:
        return _inside(row[spellings[normalised_column_name(column)]], path, name)
    nearest = difflib.get_close_matches(normalised_column_name(name), spellings.keys() - set(names_in_use), 1, 0)
    suggestion = f"Did you mean {spellings[nearest[0]]}? " if nearest else ""
    raise BadRow(f"field {name}, which --{flag} names, is missing. {suggestion}The columns are: {', '.join(row)}")


def _inside(value: Any, path: list[str], name: str) -> Any:
    """By an object's keys and a list's indices, as in reward_model.ground_truth or answers.0."""
    with suppress(BadRow):  # a table holds it as JSON text
        value = as_structure(value, name)
    for key in path:
        try:
            value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            keys = f" Its keys are: {', '.join(value)}" if isinstance(value, dict) else " Correct the name or the row"
            raise BadRow(f"field {name} is missing: what holds it has no {key}.{keys}") from None
    return value


def _filled(match: re.Match, texts: dict[str, str]) -> str:
    doubled, name, escaped = match.groups()
    if name:
        return texts[name]
    return doubled or {"n": "\n", "t": "\t", "\\": "\\"}[escaped]  # a shell leaves \n as it is typed


def _text(value: Any, field: str) -> str:
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else as_text(value, field)
    )
