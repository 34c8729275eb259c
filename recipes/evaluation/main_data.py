"""Open the models of `recipes evaluate`, and find its main data: what the flags name, or else a run's own eval rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.config.arguments import DataArguments
from recipes.evaluation.checks import check_settings_without_main_data, names_data
from recipes.evaluation.held_out import RunRows, hold_out_as_in_training, model_before_training
from recipes.evaluation.planning import EvaluationPlan, plan_evaluation
from recipes.inference.model import Model
from recipes.inference.names import best_run_if_sweep
from recipes.inference.opening import open_models
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.scoring.settings import JudgeArguments
from recipes.task.held_out_rows import TrainedRun
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments


def open_and_plan(
    options: EvaluateArguments,
    inference: InferenceArguments,
    data: DataArguments,
    labels: LabelArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> tuple[list[Model], EvaluationPlan | None]:
    """Return the models to compare, and the plan for the main data. That is None if there are only regression sets."""
    names = options.model_name_or_path or []
    if names_data(data):
        models = open_models(names, inference, data, labels, server)
        hold_out_as_in_training(models)
        return models, plan_evaluation(models, options, judge)

    run_rows = RunRows.of_first_run(names, data)
    if run_rows:
        models = open_models(names, inference, run_rows.with_data_settings(data), labels, server)
        plan = _plan_on_rows_of_run(models, run_rows, options, judge)
        return [measurement.model for measurement in plan.measurements], plan

    check_settings_without_main_data(options, inference, data, labels)
    models = open_models(names, inference, data, labels, server)
    run = TrainedRun.find(best_run_if_sweep(names[0])) if len(models) == 1 else None
    base = model_before_training(run, models[0]) if run else None
    return [base, *models] if base else models, None


def _plan_on_rows_of_run(
    models: list[Model], run_rows: RunRows, options: EvaluateArguments, judge: JudgeArguments
) -> EvaluationPlan:
    """Plan to evaluate the models on a run's own eval rows. A single model is compared with the one it started from."""

    def plan_for(chosen_models: list[Model]) -> EvaluationPlan:
        run_rows.hold_out_for(chosen_models)
        plan = plan_evaluation(chosen_models, options, judge)
        run_rows.check_row_count(plan.measurements[-1], chosen_models[-1].data)
        return plan

    base = model_before_training(run_rows.run, models[0]) if len(models) == 1 else None
    if base is None:
        return plan_for(models)
    try:
        return plan_for([base, *models])
    except Refusal as refusal_with_base:
        # The base may be unable to read the rows, as when it has no chat template. Any other fault shows again here.
        plan = plan_for(models)
        notice(f"Continuing without {base.name}, which the run started from. {refusal_with_base}")
        return plan
