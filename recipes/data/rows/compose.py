"""Make a prompt and an answer from any columns. Values are put in as text, and never evaluated.

row                                   {"Subject": "Refund", "Body": "Charged twice.", "Team": "billing", "Urgent": "no"}
--prompt_template "{Subject}: {Body}"  Refund: Charged twice.
--answer_columns Team Urgent           {"Team": "billing", "Urgent": "no"}
"""

import difflib
import json
import re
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
        self, template: str | None = None, answer_columns: list[str] | None = None, unwraps: bool = False
    ) -> None:
        """With `unwraps`, an answer that is a list of one value is that value."""
        self.unwraps = unwraps
        self.template, self.answer_columns = template, answer_columns or []
        self.prompt_columns = [match[2] for match in _PART.finditer(template or "") if match[2]]
        if template is not None and not self.prompt_columns and IMAGE_PLACEHOLDER not in template:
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
            texts = {name: _text(_cell(row, name, PROMPT_COLUMN), name) for name in self.prompt_columns}
            is_empty = IMAGE_PLACEHOLDER not in self.template and not any(text.strip() for text in texts.values())
            made[PROMPT_COLUMN] = "" if is_empty else _PART.sub(lambda match: _filled(match, texts), self.template)
        values = {name: _cell(row, name, ANSWER_COLUMN) for name in self.answer_columns}
        if len(values) > 1 and any(_text(item, name).strip() for name, item in values.items()):
            made[ANSWER_COLUMN] = _text(values, ANSWER_COLUMN)
        elif values:
            answer = values[self.answer_columns[0]]
            is_one_value = isinstance(answer, list) and len(answer) == 1 and not isinstance(answer[0], dict | list)
            if self.unwraps and is_one_value:
                answer = answer[0]
            made[ANSWER_COLUMN] = _text(answer, self.answer_columns[0])
        return made


def _cell(row: dict[str, Any], name: str, flag: str) -> Any:
    """Return the value that a flag names: a column in any case and spacing, or a dotted path inside one."""
    if name in row:
        return row[name]
    spellings = {normalised_column_name(column): column for column in row}
    if normalised_column_name(name) in spellings:
        return row[spellings[normalised_column_name(name)]]
    column, *path = name.split(".")
    if path and normalised_column_name(column) in spellings:
        return _inside(row[spellings[normalised_column_name(column)]], path, name)
    nearest = difflib.get_close_matches(normalised_column_name(name), spellings, 1, 0)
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
