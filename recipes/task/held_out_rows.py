"""Hold out the rows that another run held out: to evaluate it, to train it further, or to compare a new run with it.

For a run of today's release, its seed gives them again. A run that was split in another way lists them in
.recipes/held_out_rows.json, as a hash of each row's columns, under a digest of the data and the share.
"""

import importlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainingArguments

from recipes.compat.folders import current_state
from recipes.compat.prompts import FirstTurnSplit, splits_by_first_turn
from recipes.compat.settings import current_run_yaml
from recipes.config.arguments import RowArguments, size_to_hold_out
from recipes.config.commands import RECIPES
from recipes.config.yaml_files import read_yaml
from recipes.data.encode import digest
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import for_any_model
from recipes.data.holding_out import HeldOutShare
from recipes.data.rows.shapes import Recogniser
from recipes.data.selection import PromptSplit, Selection
from recipes.data.types import Example
from recipes.storage.files import STATE_FILE, read_record, read_run_fingerprints
from recipes.storage.written import WrittenFiles, settings_file
from recipes.task.record import TrainingRecord
from recipes.task.train_rows import trained_locations
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION, read_versioned, write_json

_FILE = "held_out_rows.json"  # in .recipes/, so it is never pushed


class ListedSplit(PromptSplit):
    """Holds out the rows that have these hashes, whichever recipe or model reads them."""

    def __init__(self, rows: Selection, share: HeldOutShare, row_hashes: set[str]) -> None:
        super().__init__(rows, share)
        self.row_hashes = row_hashes

    @classmethod
    def of(cls, split: PromptSplit) -> PromptSplit:
        """Return the rows that `split` holds out as a list. A stream that is too large to be listed keeps its rule."""
        if not split.rows.is_at_hand:
            return split
        return cls(split.rows, split.share, set(map(_row_hash, split.held_out_examples())))

    def is_held_out(self, example: Example) -> bool:
        return _row_hash(example) in self.row_hashes

    def identity(self) -> list[str]:
        return []  # the data and the share decide, and a stream's checkpoints have those already

    def cache_key(self) -> str:
        return digest(sorted(self.row_hashes))


def without_trained_rows(split: PromptSplit, fingerprints: np.ndarray) -> PromptSplit:
    """Return a split that holds out the same rows, except those whose prompts a model was trained on.

    `fingerprints` are the hashes of those prompts. If no held-out row has one, `split` itself is returned.
    """
    rows = split.rows
    if not rows.is_at_hand:  # each of its rows is held out by its own hash, so none can change sides
        return split
    held_out = list(split.held_out_examples())
    trained = trained_locations(held_out, fingerprints, rows.recogniser.system_prompt)
    if not trained:
        return split
    if len(trained) == len(held_out):
        raise Refusal(
            f"The run has trained on all rows that {split.share.flag} would hold out. Name other eval rows with "
            "--eval_dataset_name instead."
        )
    return ListedSplit(rows, split.share, {_row_hash(one) for one in held_out if one.location not in trained})


def stored_split(run_folder: Path, rows: Selection, share: HeldOutShare) -> ListedSplit | None:
    """Return the rows that a run has listed for this data and share, if it has."""
    lists = _stored_lists(run_folder)
    row_hashes = lists.get(split_key(rows, share)) if lists else None
    return None if row_hashes is None else ListedSplit(rows, share, set(row_hashes))


def store_split(run_folder: Path, split: PromptSplit | None) -> None:
    """List a run's held-out rows in its folder, unless its seed gives them."""
    if not isinstance(split, ListedSplit):
        return
    lists = _stored_lists(run_folder)
    key = split_key(split.rows, split.share)
    row_hashes = sorted(split.row_hashes)
    if lists.get(key) == row_hashes:
        return
    path = held_out_file(run_folder)
    with suppress(OSError):  # a run may be read-only to whoever evaluates it
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION, "lists": lists | {key: row_hashes}})


def held_out_file(run_folder: Path) -> Path:
    return WrittenFiles(run_folder).private / _FILE


@dataclass(frozen=True)
class TrainedRun:
    """The stored settings of an earlier run, from which the rows that it held out can be found again."""

    release: str | None
    settings: dict[str, Any]  # by the names of the flags, with `recipe`
    prompt_format: str | None
    folder: Path | None = None
    fingerprints: np.ndarray | None = None  # of its train rows, for a model without that folder

    @classmethod
    def find(cls, name: str) -> "TrainedRun | None":
        """Return the run that a folder is, or of which it is a checkpoint or the merged model. Otherwise None."""
        path = Path(name).expanduser().resolve()
        runs = [folder for folder in (path, path.parent) if path.is_dir() and (folder / STATE_FILE).is_file()]
        if not (runs and settings_file(runs[0]).is_file()):
            return None
        folder = runs[0]
        try:
            release = current_state(folder)["origin"]["release"]
        except (ValueError, KeyError):  # it is damaged, or only a push wrote it
            return None
        settings = current_run_yaml(read_yaml(settings_file(folder)), settings_file(folder))
        report = read_record(folder / "data_report.json")
        return cls(release, settings, report.get("train", {}).get("prompt_format"), folder)

    @classmethod
    def of_record(cls, record: TrainingRecord, fingerprints: np.ndarray | None, given: dict[str, Any]) -> "TrainedRun":
        """Describe the run that trained a model from the model's recipe.json, where the run's folder isn't at hand.

        That is so for a model that was copied, or that comes from the hub. recipe.json doesn't say which share was held
        out, so the command's own data settings, `given`, supply the rest.
        """
        settings = given | {
            "recipe": record.recipe,
            "data_seed": record.held_out_seed,
            "prompt_template": record.prompt_template,
            "system_prompt": record.system_prompt,
            "system_prompt_file": None,
        }
        return cls(record.release, settings, record.prompt_format, fingerprints=fingerprints)

    @property
    def seed(self) -> int:
        mixture = self.settings.get("dataset_mixture") or {}
        seeds = [mixture.get("seed"), self.settings.get("data_seed"), self.settings.get("seed")]
        return next((seed for seed in seeds if seed is not None), TrainingArguments.seed)

    def split(self, rows: Selection, share: HeldOutShare) -> PromptSplit | None:
        """Return the rows of this data that the run held out, or None if it had other data or another share."""
        stored = stored_split(self.folder, rows, share) if self.folder else None
        if stored:
            return stored
        if size_to_hold_out(self.settings) != share.size:
            return None
        is_split_as_today = not splits_by_first_turn(self.release)
        if is_split_as_today and self.seed == share.seed:
            return PromptSplit(rows, share)
        try:
            as_trained = replace(rows, recogniser=self._recogniser(rows.recogniser), seed=self.seed, split=None)
            as_trained.streaming = bool(self.settings.get("streaming"))
            if not self._was_trained_on_some(as_trained):
                return None
            own_share = replace(share, seed=self.seed)
            if is_split_as_today:
                return ListedSplit.of(PromptSplit(as_trained, own_share))
            return ListedSplit.of(FirstTurnSplit(as_trained, own_share, self.folder, self.settings))
        except Refusal:  # the run couldn't have read or split these rows, so it had others
            return None

    def _recogniser(self, todays: Recogniser) -> Recogniser:
        """Return one that reads rows as the run did, with the flags that today's reading may have asked for."""
        settings = self.settings
        system_file = settings.get("system_prompt_file")
        arguments = RowArguments(
            columns=todays.given_columns | (settings.get("columns") or {}),
            prompt_template=settings.get("prompt_template"),
            answer_columns=settings.get("answer_columns"),
            system_prompt=settings.get("system_prompt"),
            system_prompt_file=system_file if system_file and os.path.isfile(os.path.expanduser(system_file)) else None,
            fetch_image_urls=bool(settings.get("fetch_image_urls")),
        )
        recipe = settings.get("recipe")
        kind = importlib.import_module(f"recipes.{recipe}").RECIPE.format if recipe in RECIPES else Answers
        chat_template = settings.get("chat_template", "auto")
        if settings.get("tools"):
            chat_template = "tokenizer"
        elif self.prompt_format == "question":  # its model had no template
            chat_template = "messages"
        format = for_any_model(kind, settings.get("dataset_text_field"))
        return Recogniser(format, arguments, chat_template)

    def _was_trained_on_some(self, rows: Selection) -> bool:
        fingerprints = read_run_fingerprints(self.folder) if self.folder else self.fingerprints
        if fingerprints is None or not len(fingerprints) or not rows.is_at_hand:
            return True  # nothing shows otherwise
        examples = (example for example in rows.all_examples(set()) if not example.problem)
        return bool(trained_locations(examples, fingerprints, rows.recogniser.system_prompt))


def split_key(rows: Selection, share: HeldOutShare) -> str:
    """Return a digest of the data and the share that is held out of it."""
    return digest([[source.identity() for source in rows.sources], share.size, share.fold or 1])


def _row_hash(example: Example) -> str:
    return digest(example.columns)[:16]


def _stored_lists(run_folder: Path) -> dict[str, list[str]]:
    with suppress(OSError, ValueError, KeyError):
        return read_versioned(held_out_file(run_folder))["lists"]
    return {}
