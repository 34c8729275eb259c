"""Explain why a row has no shape that the recipe can use, and say which flag gives it one."""

import re
import shlex

from recipes.data.formats.base import Format
from recipes.data.rows.columns import listed
from recipes.data.rows.compose import ANSWER_COLUMN, PROMPT_COLUMN
from recipes.data.rows.meaning import is_named_like_answer, path_to_answer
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
    missing = [name for name in (*named.fields.values(), *renamed_winner_columns) if name and name not in present]

    if missing:
        message = f"field {missing[0]}, which --columns names, is missing. The columns are: {listed(columns)}"
    elif _is_one_message(row):
        message = _one_message_a_row(row)
    else:
        message = (
            f"the columns are: {listed(columns)}. This recipe needs {format.required_fields}. "
            f"{_how_to_name_columns(row, format, named)}. To build them with a function of your own, pass --map "
            "FILE.py:FUNCTION"
        )
    if _LOCATION_IN_TABLE.search(location) and not any(map(field_named, present)):
        message += ". If the table has no header, pass --column_names NAMES, with a name for each of its columns"
    return BadRow(message)


def _how_to_name_columns(row: Columns, format: Format, named: NamedColumns) -> str:
    """Return the sentence that says which flag is missing. It names a column where one suggests itself."""
    fields_present = {field_named(normalised_column_name(name)) for name in row} | set(named.fields)
    has_prompt = bool(fields_present & {"prompt", "messages"})
    has_answer = "completion" in fields_present
    takes_one_answer = format.has_prompts and not (format.is_pair or format.label_is_verdict)
    answer_columns = [name for name in row if is_named_like_answer(name)]

    if takes_one_answer and has_answer and not has_prompt:
        texts = [name for name, value in row.items() if isinstance(value, str) and name not in answer_columns]
        prompt_columns = ["text"] if "text" in texts else texts[:_MAX_COLUMNS_NAMED]
        template = "\\n".join(f"{{{column}}}" for column in prompt_columns or ["COLUMN"])
        return f"Name the columns of the prompt: for example, pass --prompt_template {shlex.quote(template)}"
    if takes_one_answer and has_prompt and not has_answer:
        column = path_to_answer(answer_columns[0], row[answer_columns[0]]) if answer_columns else "COLUMN"
        return f"Name the answer's column: for example, pass {columns_flag(named.given, answer=column)}"
    return f"To name their columns, pass --columns {format.columns_hint}"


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
        raise BadRow(f"{_one_message_a_row(fields.row)}. To train on each text alone, pass {as_document}")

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
