"""Read the input of `recipes generate`, from --dataset_name or from --prompt.

Training may skip a row that it can't use. Here every row must get a result, so such a row is refused.
"""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.config.arguments import RowArguments
from recipes.config.values import instantiate
from recipes.data.formats.base import Format
from recipes.data.read.images import is_image_content
from recipes.data.read.options import ReadOptions
from recipes.data.read.sources import Source, find_collection, unused_files
from recipes.data.report import RowCounts
from recipes.data.rows import calls
from recipes.data.rows.shapes import Recogniser
from recipes.data.types import Example, Message, Row, new_turn
from recipes.inference.model import Model
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.generate import GenerateArguments

Columns = dict[str, Any]  # one input row's values, by column name
_MAX_UNUSED_FILES_SHOWN = 10


class Input(NamedTuple):
    examples: list[Example]  # one for each row, ready for the model
    columns: list[Columns]  # each row as it was read, for copying to a CSV output file


def open_data_set(data: RowArguments) -> Source | None:
    """Return the source of rows that --dataset_name names, or None without that flag. Report files that it skips."""
    if not data.dataset_name:
        return None
    read_options = instantiate(ReadOptions, vars(data))
    split = data.dataset_eval_split or "train"
    source = Source(find_collection(data.dataset_name), split, options=read_options)
    for reason, files in unused_files([source]).items():
        notice(
            f"These files of the data set are not read ({reason}): {', '.join(files[:_MAX_UNUSED_FILES_SHOWN])}. "
            "Continuing without them."
        )
    return source


def read_input(model: Model, row_format: Format, source: Source | None, options: GenerateArguments) -> Input:
    """Read the rows of `source`, or of --prompt if there is none, and prepare them for the model.

    Raise `Refusal` if any row can't be used.
    """
    recogniser = model.recogniser(row_format)
    prompt_column = model.prompt_column
    counts = RowCounts()
    if source:
        rows = _rows_of_data_set(source, recogniser, model.data.max_eval_samples, counts.notes)
    else:
        rows = _rows_of_flags(options, prompt_column)
    columns = [_with_image_placeholders(row.fields) for row in rows if isinstance(row.fields, dict)]

    uses_column_flags = recogniser.composer.is_used  # --prompt_template or --answer_columns
    if row_format.model_writes_answers and not uses_column_flags:
        _treat_plain_text_as_prompts(rows, prompt_column)
    examples = list(model.kept(recogniser.examples(rows, set()), row_format, counts, skips=True))

    _refuse_unusable_rows(counts, columns)
    if not rows:
        notice(f"{model.data.dataset_name} has no rows, so there are no results.")
    return Input(examples, columns)


def with_earlier_turns(model: Model, row_format: Format, examples: list[Example]) -> list[Example]:
    """Return the examples, each preceded by one for every earlier turn of its chat that has tool calls to check.

    The scorer `tool_call_match` scores each turn at which the model has to decide on a call, and not only the last.
    """
    all_turns = []
    for example in examples:
        all_turns += calls.earlier_turns(example, example.prompt)
        all_turns.append(example)
    return list(model.kept(all_turns, row_format, RowCounts(), skips=False))


def _rows_of_data_set(source: Source, recogniser: Recogniser, max_rows: int | None, notes: set[str]) -> list[Row]:
    """Return the first `max_rows` rows, or all for None.

    `notes` holds remarks about the data for the user. Reading the rows adds to it, and all of them are then printed.
    """
    rows = list(islice(source.rows(notes, recogniser.is_known), max_rows))
    if len(rows) == max_rows:
        notes.add(f"only the first {len(rows):,} rows are read, because of --max_eval_samples")
    for note in sorted(notes):
        notice(f"About the data: {note}.")
    return rows


def _rows_of_flags(options: GenerateArguments, prompt_column: str) -> list[Row]:
    """Return a row for each --prompt, with any --image attached. For a reward model, return one for each --answer."""
    rows = []
    for text in options.prompt or ():
        prompt: str | list[Message] = text
        if options.image:
            prompt = [new_turn("user", text) | {"images": options.image}]

        if options.answer:
            rows += [Row("--prompt", {prompt_column: prompt, "completion": answer}) for answer in options.answer]
        else:
            rows.append(Row("--prompt", {prompt_column: prompt}))
    return rows


def _with_image_placeholders(columns: Columns) -> Columns:
    """Return a copy of a row with "(image)" in place of each image's bytes, which a spreadsheet's cell can't hold."""
    return {name: "(image)" if is_image_content(value) else value for name, value in columns.items()}


def _treat_plain_text_as_prompts(rows: list[Row], prompt_column: str) -> None:
    """In each row whose only column is "text", such as a line of a .txt file, rename it to `prompt_column`."""
    for row in rows:
        if isinstance(row.fields, dict) and row.fields.keys() == {"text"}:
            row.fields[prompt_column] = row.fields.pop("text")


def _refuse_unusable_rows(counts: RowCounts, columns: list[Columns]) -> None:
    """If `counts` has a bad or dropped row, raise `Refusal` with the first one's location, the reason and a remedy."""
    if counts.first_bad_row:
        raise Refusal(counts.first_bad_row)
    if not counts.dropped:
        return

    reason, dropped_rows = next(iter(counts.dropped.items()))
    if reason == "too long":
        remedy = "Raise --max_length."
    elif reason == "empty prompt" and any(row.get("text") for row in columns):
        remedy = 'If the column `text` holds the prompt, pass --prompt_template "{text}".'
    else:
        remedy = "Correct or remove the row."
    location = dropped_rows["examples"][0]
    raise Refusal(f"{location}: {reason}. This row can't be skipped, because every row must get a result. {remedy}")
