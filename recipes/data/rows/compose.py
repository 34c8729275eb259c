"""Make a prompt and an answer from any columns. Values are put in as text, and never evaluated.

row                                   {"Subject": "Refund", "Body": "Charged twice.", "Team": "billing", "Urgent": "no"}
--prompt_template "{Subject}: {Body}"  Refund: Charged twice.
--answer_columns Team Urgent           {"Team": "billing", "Urgent": "no"}
"""

import re

from recipes.data.read.class_labels import is_unlabelled
from recipes.data.reasons import UNLABELLED
from recipes.data.rows.columns import cell
from recipes.data.rows.messages import are_messages
from recipes.data.rows.values import as_text_or_json
from recipes.data.types import IMAGE_PLACEHOLDER, Columns, Dropped, normalised_column_name
from trainers.runtime.errors import Refusal

# The names of the two columns that are made. They are those of their flags, since messages show them.
PROMPT_COLUMN = "prompt_template"
ANSWER_COLUMN = "answer_columns"

# A brace that holds no name is text, as in a JSON example.
_PART = re.compile(
    r"""\{(?P<doubled>\{[^{}"\n]+\})\}"""
    r"""|\{(?P<column>[^{}"\n]*[^{}"\s][^{}"\n]*)\}"""
    r"|\\(?P<escaped>[nt\\])"  # A shell leaves \n as it is typed.
)
_ESCAPED_CHARACTERS = {"n": "\n", "t": "\t", "\\": "\\"}


class Composer:
    """Applies --prompt_template and --answer_columns."""

    def __init__(
        self,
        template: str | None = None,
        answer_columns: list[str] | None = None,
        unwraps: bool = False,
        answer_is_label: bool = False,
    ) -> None:
        """With `unwraps`, an answer that is a list of one value is that value. A label loses its surrounding spaces."""
        self.template = template
        self.answer_columns = answer_columns or []
        self.unwraps = unwraps
        self.answer_is_label = answer_is_label
        self.prompt_columns = [match["column"] for match in _PART.finditer(template or "") if match["column"]]
        if template and not self.prompt_columns and IMAGE_PLACEHOLDER not in template:
            raise Refusal(
                f"--prompt_template names no column. Write each in braces, as in {{Subject}}, or an "
                f"{IMAGE_PLACEHOLDER}."
            )
        self._names_in_use = {normalised_column_name(name) for name in (*self.prompt_columns, *self.answer_columns)}

    @property
    def is_used(self) -> bool:
        return bool(self.template or self.answer_columns)

    def composed(self, row: Columns) -> Columns:
        """Return the new columns: the prompt if there is a template, and the answer if there are answer columns."""
        columns: Columns = {}
        if self.template:
            columns[PROMPT_COLUMN] = self._prompt(self.template, row)
        if self.answer_columns:
            columns[ANSWER_COLUMN] = self._answer(row)
        return columns

    def prompt_values(self, row: Columns) -> list[str] | None:
        """Return the cells that the template puts into the prompt, or None if there is no template."""
        if not self.template:
            return None
        return list(self._prompt_texts(row).values())

    def _prompt_texts(self, row: Columns) -> dict[str, str]:
        cells = {name: cell(row, name, PROMPT_COLUMN, self._names_in_use) for name in self.prompt_columns}
        return {name: as_text_or_json(value, name) for name, value in cells.items()}

    def _prompt(self, template: str, row: Columns) -> str:
        """Return the filled-in template, or "" if the row gives it nothing."""
        texts = self._prompt_texts(row)
        has_content = IMAGE_PLACEHOLDER in template or any(text.strip() for text in texts.values())
        return _fill(template, texts) if has_content else ""

    def _answer(self, row: Columns) -> object:
        """Return the answer's text, which for several columns is a JSON object. Messages are returned as they are."""
        flag = "label_column" if self.answer_is_label else ANSWER_COLUMN
        values = {name: cell(row, name, flag, self._names_in_use) for name in self.answer_columns}
        if any(map(is_unlabelled, values.values())):
            raise Dropped(UNLABELLED)
        if len(values) > 1 and any(as_text_or_json(value, name).strip() for name, value in values.items()):
            return as_text_or_json(values, ANSWER_COLUMN)

        column = self.answer_columns[0]
        answer = values[column]
        if are_messages(answer):
            return answer
        is_one_value = isinstance(answer, list) and len(answer) == 1 and not isinstance(answer[0], dict | list)
        if self.unwraps and is_one_value:
            answer = answer[0]
        text = as_text_or_json(answer, column)
        return text.strip() if self.answer_is_label else text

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
        return _fill(template, values)

    def fixed_parts(self) -> list[str]:
        """Return the template's own text before, between and after its columns."""
        separator = "\0"  # A flag's value can't contain this character.
        values = dict.fromkeys(self.prompt_columns, separator)
        return _fill(self.template or "", values).split(separator)


def _fill(template: str, texts: dict[str, str]) -> str:
    """Return the template with each column's text in place of its name. Braces in those texts stay as they are."""

    def replacement(match: re.Match[str]) -> str:
        if match["column"]:
            return texts[match["column"]]
        return match["doubled"] or _ESCAPED_CHARACTERS[match["escaped"]]

    return _PART.sub(replacement, template)
