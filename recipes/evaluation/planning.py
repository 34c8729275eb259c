"""Decide what `recipes evaluate` measures for each model, and on which rows. No model's weights are loaded here."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, NamedTuple

from recipes.config.commands import RECIPES
from recipes.data.report import format_data_report
from recipes.data.source_settings import find_eval_sources, find_train_sources
from recipes.evaluation.choice_evaluators import CHOICE_ACCURACY, ChoiceEvaluator, LabelEvaluator
from recipes.evaluation.evaluators import (
    DocumentEvaluator,
    Evaluator,
    PairEvaluator,
    PromptEvaluator,
    RewardModelEvaluator,
    ThumbsEvaluator,
)
from recipes.evaluation.held_out import train_fingerprints
from recipes.evaluation.measure import Measurement
from recipes.evaluation.references import open_reference
from recipes.inference.labels import LabelSet
from recipes.inference.local import LocalModel, use_same_dtype
from recipes.inference.model import Model
from recipes.inference.opening import check_labels
from recipes.inference.served import ServedModel
from recipes.scoring.settings import LABEL_ACCURACY, JudgeArguments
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


def plan_evaluation(models: list[Model], options: EvaluateArguments, judge: JudgeArguments) -> EvaluationPlan:
    """Give the models comparable settings, read each one's rows, and set up its scorers and its reference model."""
    for model in models:
        _refuse_missing_map(model)
    _share_task(models)
    _warn_of_different_system_prompts(models)
    dtype = make_local_models_comparable(models)

    measurements = []
    for model in models:
        candidates = candidate_evaluators(model, models, has_scorers=bool(options.metrics))
        measurement = read_and_describe_rows(model, candidates)
        _settle_labels(measurement)
        measurements.append(measurement)
    train_rows = leave_out_train_rows(measurements, options.keep_train_rows)

    for measurement in measurements:
        _check_rows_can_be_scored(measurement, options)
        _set_up_scorers(measurement, options, judge)
        set_up_reference_model(measurement, options.ref_model_name_or_path)
    return EvaluationPlan(measurements, dtype, train_rows)


def read_and_describe_rows(model: Model, candidates: list[Evaluator]) -> Measurement:
    """Read the model's rows for the first of the candidate evaluators that fits them, and print the data report."""
    measurement = Measurement(model, candidates)
    report = {"eval": measurement.summary, "unused_files": measurement.unused_files}
    say(f"{model.name}\n{format_data_report(report)}")
    return measurement


# Making the models comparable.


def _share_task(models: list[Model]) -> None:
    """Have each model that has no task of its own, such as the base, borrow that of the first model that has one.

    A model that was trained without a template or named columns borrows those too, since it couldn't read the rows.
    """
    with_columns = [model.task for model in models if model.task.has_column_settings]
    trained = [model.task for model in models if model.task.recipe]
    for model in models:
        if with_columns and not model.task.has_column_settings:
            model.borrow_task(with_columns[0])
        elif trained and not (model.task.recipe or model.task.has_column_settings):
            model.borrow_task(trained[0])


def _warn_of_different_system_prompts(models: list[Model]) -> None:
    # `recipes serve` adds a model's system prompt by itself, and doesn't show it.
    system_prompts = {model.system_prompt for model in models if isinstance(model, LocalModel) or model.system_prompt}
    if len(system_prompts) > 1:
        notice(
            "The models get different system prompts: each gets the one that it was trained with. Pass "
            "--system_prompt to give them all the same one."
        )


def make_local_models_comparable(models: list[Model]) -> str | None:
    """Give the local models one precision and one length for documents' blocks. Return that precision, if any.

    The length is the longest that any model uses, as far as each one's context allows.
    """
    local_models = [model for model in models if isinstance(model, LocalModel)]
    longest = max((model.block_length for model in local_models), default=0)
    for model in local_models:
        model.block_length = min(longest, model.positions)
    return use_same_dtype(local_models)


# Choosing the evaluator and the rows.


def _refuse_missing_map(model: Model) -> None:
    """Raise `Refusal` if the rows to evaluate need the --map function of the model's training, and none is given."""
    if not model.task.map:
        return
    train_sources = find_train_sources(model.data)
    for source in find_eval_sources(model.data, train_sources, finds_eval_split=True) or train_sources:
        model.refuse_if_map_is_missing(source.first_row_before_map())


def candidate_evaluators(model: Model, all_models: list[Model], has_scorers: bool) -> list[Evaluator]:
    """Return the evaluators that could measure `model`, in order of preference. The first that fits the rows is used.

    `has_scorers` says whether --metrics was given.
    """
    if not model.writes_text:
        return [RewardModelEvaluator()]
    if model.labels or model.data.label_column:
        accuracy_name = CHOICE_ACCURACY if model.given_labels else LABEL_ACCURACY
        by_labels = LabelEvaluator(accuracy_name, may_abstain=bool(model.min_probability))
        return [PromptEvaluator(), by_labels] if has_scorers else [by_labels]
    if isinstance(model, ServedModel):  # A server returns no log-probabilities, which the other evaluators need.
        return [ChoiceEvaluator(), PromptEvaluator()]

    candidates: list[Evaluator] = [ChoiceEvaluator()]
    if any(_was_trained_on_thumbs(other) for other in all_models):
        candidates.append(ThumbsEvaluator())
    candidates += [PairEvaluator(), DocumentEvaluator()]
    if has_scorers:
        candidates.append(PromptEvaluator())
    candidates.append(Evaluator())
    return candidates


def _was_trained_on_thumbs(model: Model) -> bool:
    """Return whether the model's recipe trains on answers that are labelled with a thumbs up or down, as KTO does."""
    recipe_name = model.task.recipe
    if recipe_name not in RECIPES:
        return False
    recipe = importlib.import_module(f"recipes.{recipe_name}").RECIPE
    return recipe.format == ThumbsEvaluator.format


def _settle_labels(measurement: Measurement) -> None:
    """Give the evaluator the model's labels. With --label_column, a model that has none gets those in the rows."""
    model = measurement.model
    if model.data.label_column and model.writes_text and not model.labels:
        model.given_labels = tuple(sorted({example.reference for example, _ in measurement.rows} - {""}))
    check_labels(model)
    if isinstance(measurement.evaluator, LabelEvaluator):
        measurement.evaluator.labels = LabelSet(model.labels)


def leave_out_train_rows(measurements: list[Measurement], keep_train_rows: bool) -> TrainRows:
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
        fingerprints = train_fingerprints(model)
        if fingerprints is not None:
            train_rows_by_model[model.name] = all_rows & measurement.trained_locations(fingerprints)
        elif model.task.recipe:
            notice(
                f"{model.name} has no record of the rows that it was trained on. If any of them are in this data set, "
                "they are scored like the other rows."
            )
    return train_rows_by_model


# Setting up what is measured.


def _check_rows_can_be_scored(measurement: Measurement, options: EvaluateArguments) -> None:
    """Refuse --metrics if the model or its rows don't suit it, and a served model with no scorer."""
    model = measurement.model
    can_answer_rows = model.writes_text and measurement.format.has_prompts
    if options.metrics and not can_answer_rows:
        raise Refusal(
            "--metrics needs a language model, and rows that have a prompt and an answer. Remove that flag "
            "to evaluate a reward model, or to evaluate on documents."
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


def set_up_reference_model(measurement: Measurement, ref_model_name: str | None) -> None:
    """Give a local model its reference, if it is measured on preferences: `ref_model_name`, or else its run's own."""
    model = measurement.model
    if not isinstance(model, LocalModel):
        return
    if measurement.evaluator.uses_reference:
        measurement.reference = open_reference(model, ref_model_name)
    elif ref_model_name:
        raise Refusal(
            "--ref_model_name_or_path has no effect here. It applies only when a language model is evaluated on "
            "preference data. Remove it."
        )
