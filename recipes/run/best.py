"""Choosing among a run's evaluations. All is read from the logged history, so a resumed run decides alike."""

from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.config.settings import Settings
from recipes.core.job import Job
from recipes.core.metrics import Metric, objective_of
from trainers.runtime.console import notice, say

_CLEARLY_WORSE = 0.05  # of the best value, and at least a fifth of this in all


def with_direction_of_best(settings: Settings, metrics: Sequence[Metric]) -> Settings:
    """Return the settings with --greater_is_better taken from the metric that picks the best model.

    Trainer would take higher for better unless the name ends in "loss". A direction that the user gave stays.
    """
    name = (settings.given_or_chosen.get("metric_for_best_model") or "").removeprefix("eval_")
    if not name or settings.given.get("greater_is_better") is not None:
        return settings
    [metric, *_] = [metric for metric in (*metrics, objective_of(metrics)) if metric.name == name]
    stored = settings.saved_settings.get("greater_is_better")
    is_same_metric = (settings.saved_settings.get("metric_for_best_model") or "").removeprefix("eval_") == name
    if is_same_metric and stored not in (None, metric.higher_is_better):
        # The checkpoints that were best in the other direction may be deleted by now, so the run can't switch.
        kept, better = ("highest", "lower") if stored else ("lowest", "higher")
        notice(
            f"this run keeps the model with the {kept} eval_{name}, as it did when it started. To keep the one with "
            f"the {better} value, train again with a new --output_dir"
        )
        return settings.with_chosen(greater_is_better=stored)
    return settings.with_chosen(greater_is_better=metric.higher_is_better)


def curve(state: TrainerState, metric: str) -> dict[int, float]:
    """By step. The model before training is not one that could be kept."""
    name = f"eval_{metric.removeprefix('eval_')}"
    return {entry["step"]: entry[name] for entry in state.log_history if name in entry and entry["step"]}


def best_step(values: dict[int, float], higher_is_better: bool) -> int:
    """The first of equals, as in Trainer."""
    return (max if higher_is_better else min)(values, key=values.__getitem__)


class KeepBest(TrainerCallback):
    """Saves each new best, which Trainer does only on a step that is saved anyway, and stops when patience runs out."""

    def __init__(self, patience: int | None) -> None:
        self.patience = patience

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step and self._evaluations_since_best(args, state) == 0:
            control.should_save = True
        self.on_train_begin(args, state, control)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_over = state.global_step >= state.max_steps
        if self.patience and not is_over and self._evaluations_since_best(args, state) >= self.patience:
            say(f"Stopping early at step {state.global_step}: {self.patience} evaluations brought no new best.")
            control.should_training_stop = True

    def _evaluations_since_best(self, args: TrainingArguments, state: TrainerState) -> int:
        values = curve(state, args.metric_for_best_model)
        best = best_step(values, args.greater_is_better) if values else 0
        return sum(step > best for step in values)


class SetEarlierEvaluationsAside(TrainerCallback):
    """For a run that resumes with other eval data: its earlier scores can't be compared with the ones to come.

    They stay in the history as `earlier_eval_loss` and so on, where no table, curve or choice of the best reads them.
    """

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        for entry in state.log_history:
            for name in [name for name in entry if name.startswith("eval_")]:
                entry[f"earlier_{name}"] = entry.pop(name)
        state.best_metric = None
        state.best_global_step = None
        state.best_model_checkpoint = None


def kept_step(args: TrainingArguments, state: TrainerState) -> int:
    """The step whose weights the trainer holds once it has trained."""
    if args.load_best_model_at_end and state.best_model_checkpoint:
        return int(state.best_model_checkpoint.rpartition("-")[2])
    return state.global_step


def kept_sentence(args: TrainingArguments, state: TrainerState) -> str | None:
    if not (args.load_best_model_at_end and state.best_model_checkpoint):
        return None
    metric = args.metric_for_best_model.removeprefix("eval_")
    best = "highest" if args.greater_is_better else "lowest"
    return (
        f"The model of step {kept_step(args, state):,} of {state.global_step:,} is kept: its eval_{metric} was {best}."
    )


def worse_than_best(job: Job, state: TrainerState) -> str | None:
    """By the metric that was named, or else by the first scorer and by the recipe's objective."""
    args = job.settings.training
    if args.load_best_model_at_end:
        return None
    if args.metric_for_best_model:
        directions = {args.metric_for_best_model.removeprefix("eval_"): args.greater_is_better}
    else:
        scorers = [metric for metric in job.metrics if metric.is_scorer]
        directions = {metric.name: metric.higher_is_better for metric in (*scorers[:1], job.objective)}
    for name, higher_is_better in directions.items():
        values = curve(state, name)
        if state.global_step not in values:
            continue
        step, last = best_step(values, higher_is_better), values[state.global_step]
        if abs(last - values[step]) > _CLEARLY_WORSE * max(abs(values[step]), 0.2):
            flags = "--load_best_model_at_end"
            if name != job.objective.name:
                flags += f" --metric_for_best_model {name}"
            return (
                f"eval_{name} ended at {last:.4g}, and was {values[step]:.4g} at step {step}. A run with {flags} "
                "keeps its best model, and one with --early_stopping_patience N also stops sooner"
            )
    return None
