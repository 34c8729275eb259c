"""List a data set's rows as the recipes would read them, without loading a model or a tokenizer.

    files, rows = read_rows(dataset_name="train.jsonl", eval_fraction=0.1)
    for row in rows:
        print(row.split, row.location, row.problem)

`recipes audit` runs without torch and transformers, so this module must not import them, even indirectly.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from recipes.config.arguments import DEFAULT_SEED, DataArguments
from recipes.config.data_files import DOCUMENTS, file_format
from recipes.config.values import instantiate, with_python_values
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format, for_any_model
from recipes.data.formats.labelled import Labelled
from recipes.data.formats.pairs import Pairs
from recipes.data.formats.prompts import Prompts
from recipes.data.read.folders import BECAUSE_OF_OTHER_FILES, is_documentation
from recipes.data.read.mapping import location_before_map
from recipes.data.read.sources import unused_files
from recipes.data.reasons import INTENDED_DROPS, LEFT_OUT_BY_MAP
from recipes.data.rows.recogniser import Recogniser
from recipes.data.selection import Selection, select_train_and_eval_rows
from recipes.data.source_settings import find_eval_sources, find_train_sources
from recipes.data.types import BadRow, Columns, Example
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

_ROWS_TO_DETECT_FORMAT = 100
_MAX_FILES_NAMED = 10


class ListedRow(NamedTuple):
    """One row of data, as `read_rows` returns it."""

    split: str  # "train" or "eval"
    location: str  # such as "train.jsonl, line 3"
    row: dict[str, Any]  # the row in TRL's form, with its prompt and answers as messages
    columns: dict[str, Any]  # the row as it was read
    problem: str | None  # why a recipe would refuse or drop the row
    # A hash that is equal for rows with the same prompt. Holding out rows and `evaluate` use the same hash.
    prompt_id: int
    # For a chat, the `prompt_id` that it would have if it ended at each of the user's earlier turns.
    earlier_prompt_ids: list[int]
    # The row of the file that --map has made this row from, or else this row.
    # A copy of the data keeps or omits that row as a whole.
    source_location: str
    source_columns: dict[str, Any]

    @property
    def is_dropped_on_purpose(self) -> bool:
        """Whether the data itself says that the row is not to be used, as a log does of a failed call."""
        return self.problem in INTENDED_DROPS


def read_rows(**settings: Any) -> tuple[list[str], Iterator[ListedRow]]:
    """Return the names of the data's files, and an iterator over all train rows followed by all eval rows.

    `settings` have the names of the flags. Those that aren't about data are ignored, and so are limits on the number
    of rows.
    """
    selections = select_rows(**settings)
    sources = [source for selection in selections.values() for source in selection.sources]
    for reason, unread in unused_files(sources).items():
        notice(
            f"These files were not read ({reason}): {', '.join(unread[:_MAX_FILES_NAMED])}. Continuing without them."
        )

    files = [file for selection in selections.values() for file in selection.files()]
    return files, _listed_rows(selections)


def unread_documents(**settings: Any) -> dict[str, list[str]]:
    """Return the documents that `read_rows` passes over only because of other files in their folder, by the reason."""
    args = instantiate(DataArguments, with_python_values(settings))
    sources = find_train_sources(args)
    sources += find_eval_sources(args, sources, finds_eval_split=True)
    documents_by_reason = {}
    for reason, files in unused_files(sources).items():
        documents = [file for file in files if file_format(file) in DOCUMENTS and not is_documentation(file)]
        if documents and reason in BECAUSE_OF_OTHER_FILES:
            documents_by_reason[reason] = documents
    return documents_by_reason


def select_rows(**settings: Any) -> dict[str, Selection]:
    """Return the rows that `read_rows` lists: those under "train", and under "eval" if there are any."""
    without_row_limits = {"max_train_samples": None, "sanity_check": False}
    args = instantiate(DataArguments, with_python_values(settings) | without_row_limits)
    return _select_splits(_detect_format(args, settings), args, settings)


def _detect_format(args: DataArguments, settings: Mapping[str, Any]) -> type[Format]:
    """Return the most specific kind of row that the first train rows can be parsed as, or `Answers` if none fits."""
    for format_class in (Pairs, Labelled, Answers, Prompts):
        try:
            if _parses_most_rows(_select_splits(format_class, args, settings)["train"]):
                return format_class
        except Refusal:
            # `Answers` refuses ambiguous columns. `Prompts` would hide that, and read the rows as bare prompts.
            if format_class is Answers:
                raise
            # Any other refusal may apply only to this kind of row. If it doesn't, it is raised again later.
    return Answers


def _parses_most_rows(selection: Selection) -> bool:
    """Return whether more than half of the selection's first rows can be parsed."""
    first_rows = replace(selection, limit=_ROWS_TO_DETECT_FORMAT, split=None, sample_seed=None)
    examples = list(first_rows.examples(set()))
    parsed_count = sum(not isinstance(example.problem, BadRow) for example in examples)
    return parsed_count > len(examples) / 2


def _select_splits(
    format_class: type[Format], args: DataArguments, settings: Mapping[str, Any]
) -> dict[str, Selection]:
    """Return the rows under "train", and under "eval" if there are any, to be read as this kind of row."""
    format = for_any_model(format_class, settings.get("dataset_text_field"))
    # In training, the recipe knows whether a `label` rates the answer. Here the caller has to say so.
    format.label_is_verdict = settings.get("label_is_verdict", False)
    recogniser = Recogniser(format, args, "tokenizer")
    seed = settings.get("data_seed", settings.get("seed", DEFAULT_SEED))

    train_rows, eval_rows = select_train_and_eval_rows(args, recogniser, seed, finds_eval_split=True)
    if not train_rows:
        raise Refusal("No data set was given. Name one with --dataset_name.")
    selections = {"train": train_rows}
    if eval_rows:
        selections["eval"] = replace(eval_rows, limit=None)
    return selections


def _listed_rows(selections: dict[str, Selection]) -> Iterator[ListedRow]:
    """Yield every row of every split that --map doesn't leave out. Remarks for the data report are discarded."""
    # Held-out rows have the same sources as the train rows.
    distinct_sources = {id(source): source for selection in selections.values() for source in selection.sources}
    columns_before_map: dict[str, Columns] = {}
    for source in distinct_sources.values():
        columns_before_map |= source.columns_before_map()

    for split, selection in selections.items():
        for example in selection.examples(set()):
            if str(example.problem) != LEFT_OUT_BY_MAP:
                yield _as_listed_row(split, example, columns_before_map)


def _as_listed_row(split: str, example: Example, columns_before_map: dict[str, Columns]) -> ListedRow:
    """Return what a listing shows of an example: its fields, location, any problem and its prompt's hashes."""
    source_location = location_before_map(example.location) if columns_before_map else example.location
    row = dict(example.row)
    if example.choices:
        row["choices"] = example.choices
    return ListedRow(
        split=split,
        location=example.location,
        row=row,
        columns=example.columns,
        problem=str(example.problem) if example.problem else None,
        prompt_id=example.prompt_identity.id,
        earlier_prompt_ids=example.prompt_identity.earlier_ids,
        source_location=source_location,
        source_columns=columns_before_map.get(source_location, example.columns),
    )
