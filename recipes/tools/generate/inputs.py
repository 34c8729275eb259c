"""Read the input of `recipes generate`, from --dataset_name or from --prompt.

Every row gets a result. One that can't be used gets an empty answer with the reason, and the others are answered.
"""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from recipes.config.arguments import RowArguments
from recipes.config.values import instantiate
from recipes.data.formats.prompts import Prompts
from recipes.data.read.images import is_image_content
from recipes.data.read.mapping import RowMap, location_before_map
from recipes.data.read.options import ReadOptions
from recipes.data.read.sources import Source, find_collection, unused_files
from recipes.data.report import describe_bad_row
from recipes.data.rows import expected_calls
from recipes.data.rows.compose import Composer
from recipes.data.types import BadRow, Columns, Example, Row
from recipes.inference.model import Model
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.generate import GenerateArguments

_MAX_UNUSED_FILES_SHOWN = 10


class Input(NamedTuple):
    examples: list[Example]  # one for each row, ready for the model unless it has a `problem`
    rows: list[Row]


def open_data_set(data: RowArguments) -> Source | None:
    """Return the source of rows that --dataset_name names, or None without that flag. Report files that it skips."""
    if not data.dataset_name:
        if data.map:
            raise Refusal("--map converts the rows of --dataset_name, and not a --prompt. Remove --map.")
        return None
    read_options = instantiate(ReadOptions, vars(data))
    split = data.dataset_eval_split or "train"
    source = Source(find_collection(data.dataset_name), split, options=read_options, row_map=RowMap.named(data.map))
    for reason, files in unused_files([source]).items():
        notice(
            f"These files of the data set are not read ({reason}): {', '.join(files[:_MAX_UNUSED_FILES_SHOWN])}. "
            "Continuing without them."
        )
    return source


def read_input(model: Model, source: Source | None, options: GenerateArguments, needs_answers: bool) -> Input:
    """Read the rows of `source`, or of --prompt and --image if there is none, and prepare them for the model.

    `needs_answers` also reads each row's right answer, for a scorer. Raise `Refusal` if no row can be used.
    """
    rows = _rows_of_data_set(source, model) if source else _rows_of_flags(options, model)
    if not rows:
        notice(f"{model.data.dataset_name} has no rows, so there are no results.")
    examples = model.read_rows(rows, needs_answers)
    _report_unusable_rows(examples, [row.fields for row in rows if isinstance(row.fields, dict)])
    return Input(examples, rows)


def columns_to_copy(rows: list[Row], source: Source | None) -> list[Columns]:
    """Return each row as its file has it, for a CSV output file. With --map, this reads the file again."""
    columns_before_map = source.columns_before_map() if source else {}
    originals = [columns_before_map.get(location_before_map(row.location), row.fields) for row in rows]
    return [_with_image_placeholders(fields) if isinstance(fields, dict) else {} for fields in originals]


def with_earlier_turns(model: Model, examples: list[Example]) -> list[Example]:
    """Return the examples, each preceded by one for every earlier turn of its chat that has tool calls to check.

    The scorer `tool_call_match` scores each turn at which the model has to decide on a call, and not only the last.
    """
    all_turns: list[Example] = []
    for example in examples:
        if not example.problem:
            all_turns += model.tokenise(expected_calls.earlier_turns(example, example.prompt), model.format(Prompts))
        all_turns.append(example)
    return all_turns


def _rows_of_data_set(source: Source, model: Model) -> list[Row]:
    """Return the first --max_eval_samples rows, or all of them, and print any remarks about how they were read."""
    max_rows = model.data.max_eval_samples
    notes: set[str] = set()
    is_known_column = model.recogniser(model.format(Prompts)).is_known
    rows = list(islice(source.rows(notes, is_known_column), max_rows))
    model.refuse_if_map_is_missing(next((row.fields for row in rows if isinstance(row.fields, dict)), None))
    if len(rows) == max_rows:
        notes.add(f"only the first {len(rows):,} rows are read, because of --max_eval_samples")
    for note in sorted(notes):
        notice(f"About the data: {note}.")
    return rows


def _rows_of_flags(options: GenerateArguments, model: Model) -> list[Row]:
    """Return a row for each --prompt, with any --image attached. For a reward model, return one for each --answer."""
    if not options.prompt:
        template = model.prompt_template
        if not template or Composer(template).prompt_columns:
            raise Refusal(f"--image needs a --prompt, because {model.name} wasn't trained with one fixed prompt.")
        return [Row("--image", {"images": options.image})]
    if options.answer:
        [text] = options.prompt
        asked = model.text_row(text, options.image) if options.image else {model.prompt_column: text}
        return [Row("--prompt", asked | {"completion": answer}) for answer in options.answer]
    return [Row("--prompt", model.text_row(text, options.image or ())) for text in options.prompt]


def _with_image_placeholders(columns: Columns) -> Columns:
    """Return a copy of a row with "(image)" in place of each image's bytes, which a spreadsheet's cell can't hold."""
    return {name: "(image)" if is_image_content(value) else value for name, value in columns.items()}


def _report_unusable_rows(examples: list[Example], columns: list[Columns]) -> None:
    """Tell the user how many rows can't be answered. If that is all of them, raise `Refusal` with the first reason."""
    unusable = [example for example in examples if example.problem]
    if not unusable:
        return
    first = f"{unusable[0].location}: {unusable[0].problem}."
    if len(unusable) < len(examples):
        notice(
            f"{len(unusable):,} of {len(examples):,} rows can't be used. They get an empty answer, with the reason "
            f"under `missing`. The first is {first}"
        )
        return

    if isinstance(unusable[0].problem, BadRow):
        raise Refusal(describe_bad_row(unusable[0]))
    if any(row.get("text") for row in columns) and not unusable[0].prompt:
        raise Refusal(f'{first} If the column `text` holds the prompt, pass --prompt_template "{{text}}".')
    raise Refusal(f"{first} No row can be answered. Correct the prompts, or raise --max_length if you have set it.")
