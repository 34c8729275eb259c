"""Find a run's best evaluation: to keep that model, to stop early, or to warn that the last model is worse.

Everything is read from the trainer's `log_history`, which checkpoints store, so a resumed run decides in the same way.
"""

from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.config.settings import Settings
from recipes.core.job import Job
from recipes.core.metrics import Metric, objective_of
from trainers.runtime.console import notice, say

# The last score is clearly worse than the best if they differ by more than this share of the best score.
_CLEARLY_WORSE_SHARE = 0.05
# For a best score closer to zero than this, the share is taken of this value instead.
_SMALLEST_SCALE = 0.2


def with_greater_is_better(settings: Settings, metrics: Sequence[Metric]) -> Settings:
    """Return the settings with --greater_is_better set to suit --metric_for_best_model, unless the user gave it.

    Trainer would assume that higher is better for every metric whose name doesn't end in "loss".
    """
    name = _without_eval_prefix(settings.given_or_chosen.get("metric_for_best_model"))
    if not name or settings.given.get("greater_is_better") is not None:
        return settings
    metric = next(metric for metric in (*metrics, objective_of(metrics)) if metric.name == name)

    saved_name = _without_eval_prefix(settings.saved_settings.get("metric_for_best_model"))
    saved_direction = settings.saved_settings.get("greater_is_better")
    started_in_other_direction = saved_name == name and saved_direction not in (None, metric.higher_is_better)
    if not started_in_other_direction:
        return settings.with_chosen(greater_is_better=metric.higher_is_better)

    # The checkpoints that were best in the metric's own direction may have been deleted, so the run can't switch.
    kept = "highest" if saved_direction else "lowest"
    better = "lower" if saved_direction else "higher"
    notice(
        f"This run keeps the model with the {kept} eval_{name}, as it did when it started, although {better} is "
        f"better for that metric. To keep the model with the {better} value, train again with a new --output_dir."
    )
    return settings.with_chosen(greater_is_better=saved_direction)


class SaveBestAndStopEarly(TrainerCallback):
    """Saves a checkpoint at each new best evaluation, and stops after `patience` evaluations without a new best.

    Trainer itself keeps a best model only if its step is one that is saved anyway.
    """

    def __init__(self, patience: int | None, metrics: Sequence[Metric]) -> None:
        self.patience = patience
        self._metrics_where_later_wins = {metric.name for metric in metrics if metric.later_wins_ties}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Stop at once if the restored evaluations have already used up the patience."""
        # A resumed run may have been killed after it had stopped early.
        self._stop_if_out_of_patience(args, state, control)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Ask for a checkpoint if this evaluation is the best so far, and stop if the patience is used up."""
        is_new_best = state.global_step > 0 and _evaluations_since_best(args, state) == 0
        if is_new_best:
            control.should_save = True
        elif self._wins_tie(args, state):
            control.should_save = True
            state.best_metric = None  # Trainer then takes this evaluation as the best so far.
        self._stop_if_out_of_patience(args, state, control)

    def _wins_tie(self, args: TrainingArguments, state: TrainerState) -> bool:
        """Return whether this evaluation of a run in progress equals the best, by a metric where the later one wins."""
        if _without_eval_prefix(args.metric_for_best_model) not in self._metrics_where_later_wins:
            return False
        score = _scores_by_step(state, args.metric_for_best_model).get(state.global_step)
        return score is not None and score == state.best_metric

    def _stop_if_out_of_patience(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        has_steps_left = state.global_step < state.max_steps
        if self.patience and has_steps_left and _evaluations_since_best(args, state) >= self.patience:
            say(
                f"Stopping early at step {state.global_step}: the last {self.patience} evaluations didn't improve on "
                "the best one."
            )
            control.should_training_stop = True


class SetEarlierEvaluationsAside(TrainerCallback):
    """Hides the earlier scores of a run that resumes with other eval data, as they can't be compared with new ones.

    They stay in the log history as `earlier_eval_loss` and so on, where they don't reach the results table, the curves
    or the choice of the best model.
    """

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Rename the logged eval metrics to earlier_eval_*, and forget the best checkpoint so far."""
        for entry in state.log_history:
            eval_names = [name for name in entry if name.startswith("eval_")]
            for name in eval_names:
                entry[f"earlier_{name}"] = entry.pop(name)
        state.best_metric = None
        state.best_global_step = None
        state.best_model_checkpoint = None


def step_of_kept_model(args: TrainingArguments, state: TrainerState) -> int:
    """Return the step whose weights the trainer holds after training: the best if it reloads that, or else the last."""
    if _reloads_best_model(args, state):
        return int(state.best_model_checkpoint.rpartition("-")[2])  # The path ends in checkpoint-STEP.
    return state.global_step


def describe_kept_model(args: TrainingArguments, state: TrainerState) -> str | None:
    """Return a sentence that says which step's model was kept as the best, or None if the run keeps its last model."""
    if not _reloads_best_model(args, state):
        return None
    metric_name = _without_eval_prefix(args.metric_for_best_model)
    extreme = "highest" if args.greater_is_better else "lowest"
    return (
        f"The model from step {step_of_kept_model(args, state):,} of {state.global_step:,} is kept, because it had the "
        f"{extreme} eval_{metric_name}."
    )


def warning_if_worse_than_best(job: Job, state: TrainerState) -> str | None:
    """Return a warning if the run keeps its last model although an earlier one scored clearly better, or else None."""
    if job.settings.training.load_best_model_at_end:
        return None
    for name, higher_is_better in _metrics_to_watch(job).items():
        scores = _scores_by_step(state, name)
        if state.global_step not in scores:
            continue
        best_step = _best_step(scores, higher_is_better)
        best_score = scores[best_step]
        last_score = scores[state.global_step]

        tolerance = _CLEARLY_WORSE_SHARE * max(abs(best_score), _SMALLEST_SCALE)
        if abs(last_score - best_score) > tolerance:
            flags = "--load_best_model_at_end"
            if name != job.objective.name:
                flags += f" --metric_for_best_model {name}"
            return (
                f"The run's eval_{name} ended at {last_score:.4g}, which is worse than the {best_score:.4g} that it "
                f"had at step {best_step}. A run with {flags} keeps its best model, and one with "
                "--early_stopping_patience N also stops sooner."
            )
    return None


def _metrics_to_watch(job: Job) -> dict[str, bool]:
    """Return the names of the metrics that show whether the model got worse, each with whether higher is better.

    That is --metric_for_best_model if it is set. Otherwise they are the first of --metrics and the recipe's objective.
    """
    args = job.settings.training
    if args.metric_for_best_model:
        return {_without_eval_prefix(args.metric_for_best_model): args.greater_is_better}
    scorers = [metric for metric in job.metrics if metric.is_scorer]
    return {metric.name: metric.higher_is_better for metric in (*scorers[:1], job.objective)}


def _evaluations_since_best(args: TrainingArguments, state: TrainerState) -> int:
    """Return how many evaluations have followed the one with the best --metric_for_best_model."""
    scores = _scores_by_step(state, args.metric_for_best_model)
    if not scores:
        return 0
    best_step = _best_step(scores, args.greater_is_better)
    return sum(step > best_step for step in scores)


def _scores_by_step(state: TrainerState, metric_name: str) -> dict[int, float]:
    """Return a metric's value in each evaluation. Step 0 is left out, as the untrained model is never the one kept."""
    key = f"eval_{_without_eval_prefix(metric_name)}"
    return {entry["step"]: entry[key] for entry in state.log_history if key in entry and entry["step"]}


def _best_step(scores: dict[int, float], higher_is_better: bool) -> int:
    """Return the step with the best score. Of equal scores the earliest wins, as in Trainer."""
    if higher_is_better:
        return max(scores, key=lambda step: scores[step])
    return min(scores, key=lambda step: scores[step])


def _reloads_best_model(args: TrainingArguments, state: TrainerState) -> bool:
    return bool(args.load_best_model_at_end and state.best_model_checkpoint)


def _without_eval_prefix(metric_name: str | None) -> str:
    return (metric_name or "").removeprefix("eval_")
