"""A data set's rows as the recipes understand them, without a model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from recipes.config.arguments import DEFAULT_SEED, DataArguments
from recipes.config.values import instantiate, with_python_values
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format, for_any_model
from recipes.data.formats.labelled import Labelled
from recipes.data.formats.pairs import Pairs
from recipes.data.formats.prompts import Prompts
from recipes.data.read.sources import unused_files
from recipes.data.rows.shapes import Recogniser
from recipes.data.selection import Selection, select
from recipes.data.types import BadRow, Example
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

_ROWS_TO_RECOGNISE = 100


class ListedRow(NamedTuple):
    split: str  # train or eval
    location: str  # "train.jsonl, line 3"
    row: dict[str, Any]  # in TRL's form, with a prompt and answers as messages
    columns: dict[str, Any]  # as they were read
    problem: str | None  # why a recipe would refuse or drop it
    prompt_id: int  # equal for rows with the same prompt, as in holding out and in `evaluate`
    earlier_prompt_ids: list[int]  # of a chat, the ids that it would have if it ended at an earlier turn of the user


def read_rows(**settings: Any) -> tuple[list[str], Iterator[ListedRow]]:
    """The files, and all train rows and then all eval rows. Settings that aren't about data are passed over."""
    args = instantiate(DataArguments, with_python_values(settings) | {"max_train_samples": None, "sanity_check": False})
    seed = settings.get("data_seed", settings.get("seed", DEFAULT_SEED))

    def selections(kind: type[Format]) -> dict[str, Selection]:
        format = for_any_model(kind, settings.get("dataset_text_field"))
        format.label_is_verdict = settings.get("label_is_verdict", False)  # no recipe is there to settle it
        train, held = select(args, Recogniser(format, args, "tokenizer"), seed, finds_eval_split=True)
        if not train:
            raise Refusal("Name the data with --dataset_name.")
        return {"train": train} | ({"eval": replace(held, limit=None)} if held else {})

    def fits(kind: type[Format]) -> bool:
        try:
            first = replace(selections(kind)["train"], limit=_ROWS_TO_RECOGNISE, split=None, sample_seed=None)
            start = list(first.examples(set()))
        except Refusal:
            if kind is Answers:  # the kinds after it would pass over the doubt, and read the rows as bare prompts
                raise
            return False  # it may be only about this kind, and otherwise shows again
        return sum(not isinstance(example.problem, BadRow) for example in start) > len(start) / 2

    chosen = selections(next(filter(fits, (Pairs, Labelled, Answers, Prompts)), Answers))
    for reason, files in unused_files([source for rows in chosen.values() for source in rows.sources]).items():
        notice(f"not read ({reason}): {', '.join(files[:10])}")
    rows = (_listed(split, example) for split, rows in chosen.items() for example in rows.examples(set()))
    return [file for rows in chosen.values() for file in rows.files()], rows


def _listed(split: str, example: Example) -> ListedRow:
    row = example.row | ({"choices": example.choices} if example.choices else {})
    problem = str(example.problem) if example.problem else None
    prompt = example.prompt_identity
    return ListedRow(split, example.location, row, example.columns, problem, prompt.id, prompt.earlier_ids)
