"""Decide what `recipes evaluate` measures for each model, and on which rows. No model's weights are loaded here."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from recipes.config.commands import RECIPES
from recipes.data.report import format_data_report
from recipes.evaluation.evaluators import (
    ChoiceEvaluator,
    DocumentEvaluator,
    Evaluator,
    LabelEvaluator,
    PairEvaluator,
    PromptEvaluator,
    RewardModelEvaluator,
)
from recipes.evaluation.held_out import hold_out_as_in_training
from recipes.evaluation.measure import Measurement
from recipes.inference.choices import read_labels
from recipes.inference.model import Model
from recipes.inference.saved_model import SavedModel
from recipes.inference.served_model import ServedModel
from recipes.scoring.settings import JudgeArguments
from recipes.task.record import TrainingRecord
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments


class TrainRows(NamedTuple):
    """How many of the rows to evaluate were also used in the models' training."""

    count_by_model: dict[str, int]  # for each model that has a record of its train rows
    count_left_out: int  # the rows that any model was trained on, or 0 with --keep_train_rows


class EvaluationPlan(NamedTuple):
    measurements: list[Measurement]  # one for each model
    dtype: str | None  # the precision of all local models, or None if every model is served
    train_rows: TrainRows


def plan_evaluation(
    models: list[Model], options: EvaluateArguments, judge: JudgeArguments, encoding: str | None
) -> EvaluationPlan:
    """Give the models comparable settings, read each one's rows, and set up its scorers and its reference model.

    `encoding` is that of the labels' file, if --choices names one.
    """
    _share_column_settings(models)
    hold_out_as_in_training(models)
    _warn_of_different_system_prompts(models)
    local_models = [model for model in models if isinstance(model, SavedModel)]
    _use_same_block_length(local_models)
    dtype = _use_same_dtype(local_models)

    labels = read_labels(options.choices, encoding) if options.choices else None
    measurements = []
    for model in models:
        candidates = _candidate_evaluators(model, models, labels, has_scorers=bool(options.metrics))
        measurements.append(read_and_describe_rows(model, candidates))
    train_rows = _leave_out_train_rows(measurements, options.keep_train_rows)

    for measurement in measurements:
        _check_rows_can_be_scored(measurement, options)
        _set_up_scorers(measurement, options, judge)
        _set_up_reference_model(measurement, options.ref_model_name_or_path)
        measurement.labels = labels or _labels_from_training(models)
    return EvaluationPlan(measurements, dtype, train_rows)


def read_and_describe_rows(model: Model, candidates: list[Evaluator]) -> Measurement:
    """Read the model's rows for the first of the candidate evaluators that fits them, and print the data report."""
    measurement = Measurement(model, candidates)
    report = {"eval": measurement.summary, "unused_files": measurement.unused_files}
    say(f"{model.name}\n{format_data_report(report)}")
    return measurement


# Making the models comparable.


def _share_column_settings(models: list[Model]) -> None:
    """Make each model use the --prompt_template and --answer_columns that it was trained with.

    A model that was trained with neither, such as the base model, uses those of the first model that has any.
    """
    records = [model.record for model in models if _has_column_settings(model.record)]
    if not records:
        return
    for model in models:
        record = model.record if _has_column_settings(model.record) else records[0]
        model.use_columns_of(record, needs_answers=True, finds_eval_split=True)


def _has_column_settings(record: TrainingRecord) -> bool:
    return bool(record.prompt_template or record.answer_columns)


def _warn_of_different_system_prompts(models: list[Model]) -> None:
    system_prompts = {model.system_prompt for model in models}
    if len(system_prompts) > 1:
        notice(
            "The models get different system prompts: each gets the one that it was trained with, or none. Pass "
            "--system_prompt to give them all the same one."
        )


def _use_same_block_length(models: list[SavedModel]) -> None:
    """Split documents into blocks of the longest length that any model uses, as far as each one's context allows."""
    longest = max((model.block_length for model in models), default=0)
    for model in models:
        model.block_length = min(longest, model.positions)


def _use_same_dtype(models: list[SavedModel]) -> str | None:
    """Make all models compute in one precision, and return it, or None if there are no models.

    Without --dtype, that is float32 if every model fits in memory that way, since half precision changes a long
    answer's log-probability by about one nat.
    """
    if not models:
        return None
    for model in models:
        model.pick_dtype(wants_exact=True)

    lower_precisions = [model.options.dtype for model in models if model.options.dtype != "float32"]
    dtype = lower_precisions[0] if lower_precisions else "float32"
    for model in models:
        model.options.dtype = dtype
    return dtype


# Choosing the evaluator and the rows.


def _candidate_evaluators(
    model: Model, all_models: list[Model], labels: list[str] | None, has_scorers: bool
) -> list[Evaluator]:
    """Return the evaluators that could measure `model`, in order of preference. The first that fits the rows is used.

    `labels` are those of --choices, and `has_scorers` says whether --metrics was given.
    """
    if not model.writes_text:
        return [RewardModelEvaluator()]
    if labels:
        return [ChoiceEvaluator(labels)]
    if isinstance(model, ServedModel):  # A server returns no log-probabilities, which the other evaluators need.
        return [ChoiceEvaluator(), PromptEvaluator()]

    candidates: list[Evaluator] = [ChoiceEvaluator()]
    if any(_was_trained_on_thumbs(other) for other in all_models):
        candidates.append(LabelEvaluator())
    candidates += [PairEvaluator(), DocumentEvaluator()]
    if has_scorers:
        candidates.append(PromptEvaluator())
    candidates.append(Evaluator())
    return candidates


def _was_trained_on_thumbs(model: Model) -> bool:
    """Return whether the model's recipe trains on answers that are labelled with a thumbs up or down, as KTO does."""
    recipe_name = model.record.recipe
    if recipe_name not in RECIPES:
        return False
    recipe = importlib.import_module(f"recipes.{recipe_name}").RECIPE
    return recipe.format == LabelEvaluator.format


def _leave_out_train_rows(measurements: list[Measurement], keep_train_rows: bool) -> TrainRows:
    """Remove from every measurement the rows that any model was trained on, unless `keep_train_rows`. Count them."""
    all_rows = set().union(*(measurement.locations for measurement in measurements))
    train_rows_by_model = _find_train_rows(measurements, all_rows)
    count_by_model = {name: len(rows) for name, rows in train_rows_by_model.items()}
    for name, count in count_by_model.items():
        if count:
            say(f"{name} was trained on the prompts of {count:,} of these {len(all_rows):,} rows.")

    left_out = set() if keep_train_rows else set().union(*train_rows_by_model.values())
    for measurement in measurements:
        measurement.leave_out(left_out)
        if not measurement.rows:
            raise Refusal(
                "No rows are left to evaluate, because each was used to train one of the models. Name other data, or "
                "pass the training's --eval_fraction to evaluate on its held-out rows, or pass --keep_train_rows to "
                "score the train rows anyway."
            )
    if left_out:
        say(
            f"Rows that any model was trained on are left out for all models: {len(left_out):,} of {len(all_rows):,}. "
            "Pass --keep_train_rows to score them too."
        )
    return TrainRows(count_by_model, len(left_out))


def _find_train_rows(measurements: list[Measurement], all_rows: set[str]) -> dict[str, set[str]]:
    """Return, by model name, which of `all_rows` the model was trained on. Rows are named by their file and line.

    A model that has no record of its train rows has no entry.
    """
    train_rows_by_model = {}
    for measurement in measurements:
        model = measurement.model
        fingerprints = model.train_fingerprints()
        if fingerprints is not None:
            train_rows_by_model[model.name] = all_rows & measurement.trained_locations(fingerprints)
        elif model.record.recipe:
            notice(
                f"{model.name} has no record of the rows that it was trained on. If any of them are in this data set, "
                "they are scored like the other rows."
            )
    return train_rows_by_model


# Setting up what is measured.


def _check_rows_can_be_scored(measurement: Measurement, options: EvaluateArguments) -> None:
    """Refuse --metrics and --choices if the model or its rows don't suit them, and a served model with no scorer."""
    model = measurement.model
    can_answer_rows = model.writes_text and measurement.format.has_prompts
    if (options.metrics or options.choices) and not can_answer_rows:
        raise Refusal(
            "--metrics and --choices need a language model, and rows that have a prompt and an answer. Remove these "
            "flags to evaluate a reward model, or to evaluate on documents."
        )

    if isinstance(measurement.evaluator, ChoiceEvaluator):
        measurement.evaluator.check([example for example, _ in measurement.rows])
    elif isinstance(model, ServedModel) and not options.metrics:
        raise Refusal(
            f"{model.name} is a served model, so it returns no likelihoods and only its answers can be scored. Name "
            "a scorer with --metrics, such as --metrics exact_match."
        )


def _set_up_scorers(measurement: Measurement, options: EvaluateArguments, judge: JudgeArguments) -> None:
    """With --metrics, make the measurement generate answers, run any tool calls, and score the answers."""
    if not options.metrics:
        return
    measurement.plan_scoring(options.metrics, judge)
    measurement.tool_rounds = options.max_tool_calling_iterations or 0
    measurement.model.notice_missing_tools(example for example, _ in measurement.rows)


def _set_up_reference_model(measurement: Measurement, ref_model_name: str | None) -> None:
    """Give a local model its reference, if it is measured on preferences: `ref_model_name`, or else its run's own."""
    model = measurement.model
    if not isinstance(model, SavedModel):
        return
    if measurement.evaluator.uses_reference:
        measurement.reference = model.reference(ref_model_name)
    elif ref_model_name:
        raise Refusal(
            "--ref_model_name_or_path has no effect here. It applies only when a language model is evaluated on "
            "preference data. Remove it."
        )


def _labels_from_training(models: list[Model]) -> Sequence[str]:
    """Return the labels of the first model that was trained as a classifier, or () if none was."""
    for model in models:
        if model.record.labels:
            return model.record.labels
    return ()
