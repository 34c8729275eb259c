"""Find the rows that an earlier run held out, to evaluate it, to train it further, or to compare a new run with it.

Usually the run's seed gives the same rows again. A run whose rows were chosen in any other way, such as by an earlier
release, lists them in .recipes/held_out_rows.json:

    {"format_version": ..., "lists": {DIGEST_OF_THE_DATA_AND_THE_SHARE: [HASH_OF_A_ROWS_COLUMNS, ...]}}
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
from recipes.data.encode import json_digest
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format, for_any_model
from recipes.data.holding_out import HeldOutShare
from recipes.data.rows.recogniser import Recogniser
from recipes.data.selection import PromptSplit, Selection
from recipes.data.types import Example
from recipes.storage.files import read_record, read_run_fingerprints, run_folder_of
from recipes.storage.written import WrittenFiles, settings_file
from recipes.task.record import Task
from recipes.task.train_rows import trained_locations
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION, read_versioned, write_json


class ListedSplit(PromptSplit):
    """Holds out a fixed list of rows. They are known by a hash of their columns, so any recipe or model finds them."""

    def __init__(self, rows: Selection, share: HeldOutShare, row_hashes: set[str]) -> None:
        super().__init__(rows, share)
        self.row_hashes = row_hashes

    @classmethod
    def of(cls, split: PromptSplit) -> PromptSplit:
        """Return a split that lists the rows which `split` holds out, or `split` itself for a large stream."""
        if not split.rows.can_read_in_advance:
            return split
        row_hashes = {row_hash(example) for example in split.held_out_examples()}
        return cls(split.rows, split.share, row_hashes)

    def is_held_out(self, example: Example) -> bool:
        """Return whether the row's hash is in the list of held-out rows."""
        return row_hash(example) in self.row_hashes

    def identity(self) -> list[str]:
        """Add nothing to a stream's checkpoints. They have the data and the share already, which decide the list."""
        return []

    def cache_key(self) -> str:
        """Return a digest of the listed rows, by which the token cache tells this split from others."""
        return json_digest(sorted(self.row_hashes))


def partition_held_out_rows(split: PromptSplit, fingerprints: np.ndarray) -> tuple[list[Example], list[Example]]:
    """Return the held-out rows whose prompts a model was trained on, and the other held-out rows.

    `fingerprints` are the hashes of that model's train prompts.
    """
    held_out = list(split.held_out_examples())
    locations = trained_locations(held_out, fingerprints, split.rows.recogniser.prompting.system_prompt)
    trained = [example for example in held_out if example.location in locations]
    untrained = [example for example in held_out if example.location not in locations]
    return trained, untrained


def holding_out_only(split: PromptSplit, examples: list[Example]) -> ListedSplit:
    """Return a split of the same data that holds out just these rows."""
    return ListedSplit(split.rows, split.share, {row_hash(example) for example in examples})


def without_trained_rows(split: PromptSplit, fingerprints: np.ndarray) -> PromptSplit:
    """Return a split that holds out the same rows, except those whose prompts a model was trained on.

    `fingerprints` are the hashes of those prompts. If no held-out row has one, `split` itself is returned. Raise
    `Refusal` if all of them have.
    """
    # In a stream that can't be counted, a row's own hash decides whether it is held out. So no row can change sides.
    if not split.rows.can_read_in_advance:
        return split

    trained, untrained = partition_held_out_rows(split, fingerprints)
    if not trained:
        return split
    if not untrained:
        raise Refusal(
            f"The run has already trained on all rows that {split.share.flag} would hold out. Name separate eval data "
            "with --eval_dataset_name instead."
        )
    return holding_out_only(split, untrained)


def row_hash(example: Example) -> str:
    """Return a 64-bit hex hash of a row's columns as they were read, which is the same for every recipe and model."""
    return json_digest(example.columns)[:16]


# The lists in a run's folder.


def held_out_file(run_folder: Path) -> Path:
    """Return the path of the file that lists a run's held-out rows. It is in .recipes/, so it is never pushed."""
    return WrittenFiles(run_folder).private / "held_out_rows.json"


def split_key(rows: Selection, share: HeldOutShare) -> str:
    """Return a digest of the data, and of the size and fold that are held out of it. It doesn't include the seed."""
    source_identities = [source.identity() for source in rows.sources]
    mapped_digests = [source.mapped_rows_digest for source in rows.sources if source.row_map]
    return json_digest([source_identities, share.size, share.fold or 1, *mapped_digests])


def stored_split(run_folder: Path, rows: Selection, share: HeldOutShare) -> ListedSplit | None:
    """Return the held-out rows that a run's folder lists for this data and share, or None if it has no such list."""
    lists = _read_lists(run_folder)
    if not lists:  # This saves hashing the data files for the key.
        return None
    row_hashes = lists.get(split_key(rows, share))
    if row_hashes is None:
        return None
    return ListedSplit(rows, share, set(row_hashes))


def store_split(run_folder: Path, split: PromptSplit | None) -> None:
    """Save a `ListedSplit`'s rows in a run's folder. Any other split needs no list, since the run's seed gives it."""
    if not isinstance(split, ListedSplit):
        return
    lists = _read_lists(run_folder)
    key = split_key(split.rows, split.share)
    row_hashes = sorted(split.row_hashes)
    if lists.get(key) == row_hashes:
        return

    path = held_out_file(run_folder)
    with suppress(OSError):  # The folder may be read-only for whoever evaluates the run.
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION, "lists": lists | {key: row_hashes}})


def _read_lists(run_folder: Path) -> dict[str, list[str]]:
    """Return a run's lists of held-out row hashes by their `split_key`, or {} if the file is missing or damaged."""
    try:
        return read_versioned(held_out_file(run_folder))["lists"]
    except (OSError, ValueError, KeyError):
        return {}


# Finding an earlier run's rows again.


@dataclass(frozen=True)
class TrainedRun:
    """The stored settings of an earlier run, from which the rows that it held out can be found again."""

    release: str | None  # the release of this package that started the run
    settings: dict[str, Any]  # the values of its flags by name, and its `recipe`
    prompt_format: str | None
    folder: Path | None = None  # None if only the trained model is available.
    fingerprints: np.ndarray | None = None  # the hashes of its train prompts, if there is no folder to read them from

    @classmethod
    def find(cls, name: str) -> "TrainedRun | None":
        """Return the run at the path `name`, which may also be one of a run's checkpoints or its merged model.

        Return None if the path belongs to no run, or if the run's settings or state are missing.
        """
        folder = run_folder_of(Path(name).expanduser())
        if folder is None or not settings_file(folder).is_file():
            return None
        try:
            release = current_state(folder)["origin"]["release"]
        except (ValueError, KeyError):  # The state file is damaged, or was written by a push and not by training.
            return None

        run_yaml = settings_file(folder)
        settings = current_run_yaml(read_yaml(run_yaml), run_yaml)
        train_report = read_record(folder / "data_report.json").get("train", {})
        return cls(release, settings, train_report.get("prompt_format"), folder)

    @classmethod
    def from_task(cls, task: Task, fingerprints: np.ndarray | None, given: dict[str, Any]) -> "TrainedRun":
        """Describe the run that trained a model from the model's recipe.json, when the run's folder isn't available.

        That is the case for a model that was copied, or that comes from the hub. recipe.json doesn't say which share
        was held out, so `given`, the data settings of the current command, supplies the rest.
        """
        settings = given | {
            "recipe": task.recipe,
            "data_seed": task.held_out_seed,
            "prompt_template": task.prompt_template,
            "system_prompt": task.system_prompt,
            "system_prompt_file": None,
        }
        return cls(task.release, settings, task.prompt_format, fingerprints=fingerprints)

    @property
    def starting_weights(self) -> str | None:
        """The `identity` of the model that the run started from, or None if the run didn't store it."""
        return (self.settings.get("expected_weights") or {}).get("model")

    @property
    def seed(self) -> int:
        """The seed that chose the run's held-out rows: the mixture's, or else --data_seed, --seed or the default."""
        mixture = self.settings.get("dataset_mixture") or {}
        for seed in (mixture.get("seed"), self.settings.get("data_seed"), self.settings.get("seed")):
            if seed is not None:
                return seed
        return TrainingArguments.seed

    def split(self, rows: Selection, share: HeldOutShare) -> PromptSplit | None:
        """Return a split of `rows` that holds out the rows which this run held out.

        Return None if the run had other data, or held out another share of it.
        """
        stored = stored_split(self.folder, rows, share) if self.folder else None
        if stored:
            return stored
        if size_to_hold_out(self.settings) != share.size:
            return None
        new_split_is_the_same = not splits_by_first_turn(self.release) and self.seed == share.seed
        if new_split_is_the_same:
            return PromptSplit(rows, share)
        try:
            return self._repeat_split(rows, share)
        except Refusal:  # The run couldn't have read or split these rows, so it must have had other data.
            return None

    def _repeat_split(self, rows: Selection, share: HeldOutShare) -> PromptSplit | None:
        """Read and split the data again with this run's settings, seed and release, and list the held-out rows.

        Return None if the run was trained on none of these rows.
        """
        run_rows = replace(
            rows,
            recogniser=self._recogniser_of_run(rows.recogniser),
            seed=self.seed,
            streaming=bool(self.settings.get("streaming")),
            split=None,
        )
        if not self._may_have_trained_on(run_rows):
            return None
        run_share = replace(share, seed=self.seed)
        if splits_by_first_turn(self.release):
            return ListedSplit.of(FirstTurnSplit(run_rows, run_share, self.folder, self.settings))
        return ListedSplit.of(PromptSplit(run_rows, run_share))

    def _recogniser_of_run(self, current: Recogniser) -> Recogniser:
        """Return a recogniser that reads rows as this run did.

        It also takes the --columns of `current`, the current command's recogniser, since this release may require some
        that the run's release didn't.
        """
        settings = self.settings
        system_prompt_file = settings.get("system_prompt_file")
        file_still_exists = system_prompt_file and os.path.isfile(os.path.expanduser(system_prompt_file))
        arguments = RowArguments(
            columns=current.named.given | (settings.get("columns") or {}),
            prompt_template=settings.get("prompt_template"),
            answer_columns=settings.get("answer_columns"),
            label_column=settings.get("label_column"),
            system_prompt=settings.get("system_prompt"),
            system_prompt_file=system_prompt_file if file_still_exists else None,
            image_dir=current.images.finder.image_dir,
            fetch_image_urls=bool(settings.get("fetch_image_urls")),
        )
        format = for_any_model(self._format_class(), settings.get("dataset_text_field"))
        return Recogniser(format, arguments, self._chat_template_setting())

    def _format_class(self) -> type[Format]:
        """Return the kind of row that the run's recipe trains on, or `Answers` if it isn't one of this package's."""
        recipe_name = self.settings.get("recipe")
        if recipe_name not in RECIPES:
            return Answers
        return importlib.import_module(f"recipes.{recipe_name}").RECIPE.format

    def _chat_template_setting(self) -> str:
        """Return the --chat_template value that turns the same rows into chats as in the run, without its tokenizer."""
        if self.settings.get("tools"):  # With tools, every prompt became a chat.
            return "tokenizer"
        if self.prompt_format == "question":  # The run's model had no chat template, so questions stayed plain text.
            return "messages"
        return self.settings.get("chat_template", "auto")

    def _may_have_trained_on(self, rows: Selection) -> bool:
        """Return whether the run was trained on at least one of these rows, or True if that can't be checked."""
        fingerprints = read_run_fingerprints(self.folder) if self.folder else self.fingerprints
        if fingerprints is None or len(fingerprints) == 0 or not rows.can_read_in_advance:
            return True
        examples = (example for example in rows.all_examples(set()) if not example.problem)
        return bool(trained_locations(examples, fingerprints, rows.recogniser.prompting.system_prompt))
