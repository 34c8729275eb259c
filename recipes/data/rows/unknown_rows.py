"""Explain why a row has no shape that the recipe can use, and say which flag gives it one."""

import re
import shlex

from recipes.data.formats.base import Format
from recipes.data.rows.columns import listed
from recipes.data.rows.compose import ANSWER_COLUMN, PROMPT_COLUMN
from recipes.data.rows.messages import ROLES
from recipes.data.rows.named_columns import NamedColumns
from recipes.data.rows.remedies import columns_flag
from recipes.data.rows.shapes import Fields, field_named
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Columns, normalised_column_name
from trainers.runtime.errors import Refusal

_LOCATION_IN_TABLE = re.compile(r"\.(csv|tsv|xlsx)(\.\w+)?, ", re.IGNORECASE)
_MAX_COLUMNS_NAMED = 10


def unknown_shape(location: str, row: Columns, format: Format, named: NamedColumns) -> BadRow:
    """Return the error for a row that fits none of the recipe's shapes."""
    columns = [name for name in row if name not in (PROMPT_COLUMN, ANSWER_COLUMN)]
    present = set(map(normalised_column_name, row))
    renamed_winner_columns = [column for field, column in named.winner_fields.items() if column != field]
    missing = [
        column for column in (*named.fields.values(), *renamed_winner_columns) if column and column not in present
    ]

    if missing:
        message = f"field {missing[0]}, which --columns names, is missing. The columns are: {listed(columns)}"
    elif _is_one_message(row):
        return BadRow(_one_message_a_row(row))
    else:
        message = (
            f"the columns are: {listed(columns)}. This recipe needs {format.required_fields}: add what is missing, or "
            f"pass --columns {format.columns_hint}"
        )
    if _LOCATION_IN_TABLE.search(location) and not any(map(field_named, present)):
        message += f". If the table has no header, name its {len(columns)} columns with --column_names NAME NAME ..."
    return BadRow(message)


def image_without_prompt(row: Columns, fields: Fields | None) -> BadRow:
    """Return the error for a row that has an image, and only a caption, a label or nothing beside it."""
    if fields is None and "label" in row:
        template = shlex.quote(f"{IMAGE_PLACEHOLDER}What is this?")
        remedy = f"To classify images, pass --prompt_template {template} --label_column label"
    else:
        template = shlex.quote(f"{IMAGE_PLACEHOLDER}Describe this.")
        column = fields.columns.get("text", "COLUMN") if fields else "COLUMN"
        remedy = f"For captions, pass --prompt_template {template} --answer_columns {shlex.quote(column)}"
    return BadRow(f"an image needs a prompt and an answer. The other columns are: {listed(row)}. {remedy}")


def refuse_doubtful_document(location: str, fields: Fields, format: Format, named: NamedColumns) -> None:
    """Refuse a row whose only field is `text`, if that may be one turn of a chat, or a prompt for another column."""
    if fields.columns.keys() != {"text"} or "text" in named.fields:
        return
    column = fields.columns["text"]
    as_document = columns_flag(named.given, text=column)
    if _is_one_message(fields.row):
        raise BadRow(f"{_one_message_a_row(fields.row)}, or train on each text alone with {as_document}")

    others = [name for name, value in fields.unused.items() if value not in (None, "")]
    if others and format.text_may_be_prompt and not format.text_field_is_given:
        raise Refusal(
            f"{location}: {column} could be a prompt or a document, and {', '.join(others[:_MAX_COLUMNS_NAMED])} would "
            f"go unused. To learn an answer to it, pass --prompt_template {shlex.quote(f'{{{column}}}')} "
            f"--answer_columns {shlex.quote(others[-1])}. To learn the text itself, pass {as_document}."
        )


def _is_one_message(row: Columns) -> bool:
    speakers = [value for name, value in row.items() if normalised_column_name(name) in ("role", "speaker", "from")]
    return any(isinstance(speaker, str) and speaker.strip().lower() in ROLES for speaker in speakers)


def _one_message_a_row(row: Columns) -> str:
    return f"each row looks like one message of a chat ({listed(row)}). Gather each chat's into a list of messages"
