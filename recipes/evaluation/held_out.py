"""Evaluate a run on the rows that its training held out, or was evaluated on.

Without data flags, the run's folder says where those rows are. With --eval_fraction, the user names the data, and the
run says which of its rows were held out.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.data.holding_out import HeldOutShare
from recipes.data.selection import PromptSplit, Selection
from recipes.evaluation.measure import Measurement
from recipes.inference.in_memory import ModelInMemory
from recipes.inference.local import LocalModel
from recipes.inference.model import Model
from recipes.inference.names import best_run_if_sweep, is_folder
from recipes.storage.files import read_fingerprints
from recipes.task.eval_data import EvalData, changed_data_refusal, find_eval_data, starting_model_in_settings
from recipes.task.held_out_rows import ListedSplit, TrainedRun, store_split
from trainers.models.heads import LM_HEAD
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

# These say which rows are meant, so they make sense only together with the name of some data.
_SETTINGS_THAT_SELECT_ROWS = ("eval_fraction", "eval_rows", "eval_fold", "dataset_eval_split")


class RunRows(NamedTuple):
    """The eval rows of one run, on which all models of the command are evaluated."""

    run: TrainedRun
    eval_data: EvalData

    @classmethod
    def of_first_run(cls, names: Sequence[str], data: DataArguments) -> "RunRows | None":
        """Return the rows of the first of these models that is a run with eval rows, or None if there is none."""
        for setting in _SETTINGS_THAT_SELECT_ROWS:
            if getattr(data, setting):
                raise Refusal(f"--{setting} needs data. Name that with --dataset_name, or remove --{setting}.")
        for name in names:
            run = TrainedRun.find(best_run_if_sweep(name))
            eval_data = find_eval_data(run) if run else None
            if run and eval_data:
                eval_data.check_unchanged(run)
                eval_data.check_map(run, data.map)
                return cls(run, eval_data)
        return None

    def with_data_settings(self, data: DataArguments) -> DataArguments:
        """Return the user's settings together with those that lead to the run's rows. The user's own win."""
        defaults = {field.name: field.default for field in fields(data)}
        stored = self.eval_data.settings
        return replace(data, **{name: stored[name] for name in stored if getattr(data, name) == defaults[name]})

    def hold_out_for(self, models: Sequence[Model]) -> None:
        """Have all models read this run's held-out rows, whichever rows their own training held out."""
        listed_rows = self.eval_data.held_out_rows
        for model in models:
            model.split_seed = self.run.seed  # It also draws a mixture's rows.
            if listed_rows is None:
                model.split_rule = partial(_split_as_run, self.run)
            else:
                model.split_rule = partial(ListedSplit, row_hashes=set(listed_rows))

    def check_row_count(self, measurement: Measurement, data: DataArguments) -> None:
        """Refuse the data of an older run, which stored no digest of it, if it now has another number of eval rows."""
        expected = self.eval_data.row_count
        has_same_limit = data.max_eval_samples == self.eval_data.settings.get("max_eval_samples")
        if expected is not None and has_same_limit and measurement.summary["rows_read"] != expected:
            raise changed_data_refusal(measurement.files, self.run)


def model_before_training(run: TrainedRun, model: Model) -> LocalModel | None:
    """Return the model that a run started from, or None if that can't be measured in the same way as its `model`."""
    eval_data = find_eval_data(run)
    started_from = eval_data.started_from if eval_data else starting_model_in_settings(run)
    if not (started_from and isinstance(model, LocalModel) and model.writes_text):
        return None
    name = started_from["name"]
    try:
        base = LocalModel.open(name, replace(model.args, model_revision=started_from["revision"]), model.data)
    except Refusal:
        notice(f"The run started from {name}, which can't be opened any more. Continuing without that model.")
        return None
    if base.source.head is not LM_HEAD or base.source.name == model.source.name:
        return None

    if run.starting_weights not in (None, base.identity()):
        notice(f"The run started from {name}, whose weights have changed since. Continuing without that model.")
        return None
    base.given_labels = model.given_labels
    base.min_probability = model.min_probability
    return base


def hold_out_as_in_training(models: Sequence[Model]) -> None:
    """With --eval_fraction, make each fine-tuned model be evaluated on the rows that its training held out.

    A model that no recipe trained, such as the base, is evaluated on the same rows as the first fine-tuned one.
    """
    if not size_to_hold_out(vars(models[0].data)):
        return
    runs = {model.name: _run_of(model) for model in models if model.task.recipe}
    if not runs:
        return
    first_run = next(iter(runs.values()))
    for model in models:
        run = runs.get(model.name, first_run)
        model.split_seed = run.seed  # It also draws a mixture's rows.
        model.split_rule = partial(_split_as_run, run)


def train_fingerprints(model: Model) -> np.ndarray | None:
    """Return the hashes of the prompts that a model was trained on, or None if they are unknown."""
    if isinstance(model, ModelInMemory):
        fingerprints = model.train_fingerprints
    elif is_folder(model.name):
        fingerprints = read_fingerprints(Path(best_run_if_sweep(model.name)).expanduser())
    else:
        return None
    return fingerprints if len(fingerprints) else None


def _run_of(model: Model) -> TrainedRun:
    """Return the run that trained a model, from its folder if that is known, and otherwise from the model's task."""
    given = vars(model.data) | {"seed": model.args.seed}
    from_folder = TrainedRun.find(best_run_if_sweep(model.name))
    return from_folder or TrainedRun.from_task(model.task, train_fingerprints(model), given)


def _split_as_run(run: TrainedRun, rows: Selection, share: HeldOutShare) -> PromptSplit:
    """Return the split that a run made of these rows, or a new one if the run had other data."""
    split = run.split(rows, share)
    if run.folder:
        store_split(run.folder, split)
    return split or PromptSplit(rows, share)
