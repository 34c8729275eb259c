"""The work of `recipes evaluate`: check the settings, plan each model's measurement, measure, and report.

All models are planned before any is measured, so that a bad setting or a bad row is refused before any weights load.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.config.arguments import DataArguments
from recipes.config.given import DATA_SOURCES
from recipes.data.tools import load_tools
from recipes.evaluation.evaluators import Result, column, without_missing
from recipes.evaluation.held_out import RunRows, hold_out_as_in_training
from recipes.evaluation.judge_check import compare_judge_with_user
from recipes.evaluation.measure import Measurement
from recipes.evaluation.planning import EvaluationPlan, plan_evaluation
from recipes.evaluation.result_folder import ResultFolder
from recipes.evaluation.summary import look_at_answers, tables
from recipes.inference.model import Model
from recipes.inference.opening import open_models
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.scoring.judge import Judge
from recipes.scoring.settings import JudgeArguments
from recipes.storage.journal import Journal
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import FORMAT_VERSION

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments


_SETTINGS_ABOUT_A_MODEL = ("metrics", "choices", "min_probability", "ref_model_name_or_path", "keep_train_rows")


class _MeasuredModel(NamedTuple):
    measurement: Measurement
    results: list[Result]  # one for each row
    usable_results: list[Result]  # the same, without the rows that got no answer


def evaluate(
    options: EvaluateArguments,
    inference: InferenceArguments,
    data: DataArguments,
    labels: LabelArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> dict[str, Any]:
    """Evaluate the models, or with --judge_grades the judge. Print the results, save them, and return them."""
    _check_settings(options, data, labels, server, judge)
    if server.base_url:
        judge = judge.beside_served_model()
    if options.judge_grades:
        return compare_judge_with_user(Judge(judge), options, inference, data)

    names = options.model_name_or_path or []
    if _names_data(data):
        models = open_models(names, inference, data, labels, server)
        hold_out_as_in_training(models)
        plan = plan_evaluation(models, options, judge)
    else:
        run_rows = RunRows.of_first_run(names, data)
        models = open_models(names, inference, run_rows.with_data_settings(data), labels, server)
        plan = _plan_on_rows_of_run(models, run_rows, options, judge)
    header = {
        "format_version": FORMAT_VERSION,
        "dtype": plan.dtype,
        "rows_trained_on": plan.train_rows.count_by_model,
        "rows_left_out": plan.train_rows.count_left_out,
    }

    data_files = [file for measurement in plan.measurements for file in measurement.files]
    folder = ResultFolder(options.output_dir, data_files)
    with folder.answers_journal() as journal:
        evaluation = _measure_and_save(plan.measurements, header, folder, journal)

    precision_sentence = f"Computed in {plan.dtype}. " if plan.dtype else ""
    say(f"\n{tables(evaluation['models'])}{precision_sentence}Saved to {folder.path}")
    return evaluation


def _names_data(data: DataArguments) -> bool:
    return any(getattr(data, name) for name in (*DATA_SOURCES, "eval_dataset_name"))


def _plan_on_rows_of_run(
    models: list[Model], run_rows: RunRows, options: EvaluateArguments, judge: JudgeArguments
) -> EvaluationPlan:
    """Plan to evaluate the models on a run's own eval rows. A single model is compared with the one it started from."""

    def plan_for(chosen_models: list[Model]) -> EvaluationPlan:
        run_rows.hold_out_for(chosen_models)
        plan = plan_evaluation(chosen_models, options, judge)
        run_rows.check_row_count(plan.measurements[-1], chosen_models[-1].data)
        return plan

    base = run_rows.model_before_training(models[0]) if len(models) == 1 else None
    if base is None:
        return plan_for(models)
    try:
        return plan_for([base, *models])
    except Refusal as refusal_with_base:
        # The base may be unable to read the rows, as when it has no chat template. Any other fault shows again here.
        plan = plan_for(models)
        notice(f"Continuing without {base.name}, which the run started from. {refusal_with_base}")
        return plan


def _check_settings(
    options: EvaluateArguments,
    data: DataArguments,
    labels: LabelArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> None:
    """Refuse missing or conflicting flags, as far as that is possible without opening a model or reading the data."""
    if options.judge_grades:
        if not _names_data(data):
            raise Refusal("--judge_grades needs the answers that you graded. Name their file with --dataset_name.")
        for name in _SETTINGS_ABOUT_A_MODEL:
            if (vars(options) | vars(labels))[name]:
                raise Refusal(f"--{name} has no effect with --judge_grades, which evaluates no model. Remove it.")

    if options.max_tool_calling_iterations:
        has_functions = bool(load_tools(data.tools).functions)
        if not (has_functions and options.metrics):
            raise Refusal(
                "--max_tool_calling_iterations needs Python functions to run, in --tools, and a scorer for the final "
                "answer, in --metrics. Pass both."
            )

    scorer_names = [Judge.name] if options.judge_grades else options.metrics
    judge.check_judge(scorer_names or (), has_served_model=bool(server.base_url))


def _measure_and_save(
    measurements: list[Measurement], header: dict[str, Any], folder: ResultFolder, journal: Journal
) -> dict[str, Any]:
    """Measure one model after the other, and return the content of evaluation.json, with the rows under "rows".

    `header` has that file's entries other than "models". If a later model fails, the earlier results are saved.
    """
    entries_by_model: dict[str, Any] = {}
    rows: list[Result] = []
    first_model = None
    try:
        for measurement in measurements:
            name = measurement.model.name
            measured = _measure(measurement, journal)

            entry = _summarise(measured)
            if first_model is None:
                first_model = measured
            else:
                entry["difference_from_first"] = _difference_from_first(measured, first_model)
            entries_by_model[name] = entry
            for result in measured.results:
                rows.append({"model": name, **result, "prompt_key": f"{result['prompt_key']:016x}"})
    except (Refusal, RunFailure):
        if entries_by_model:
            folder.save(header | {"models": entries_by_model}, rows)
        raise
    return folder.save(header | {"models": entries_by_model}, rows)


def _measure(measurement: Measurement, journal: Journal) -> _MeasuredModel:
    """Run one model on its rows and return the results. Raise `RunFailure` if no row got an answer."""
    model = measurement.model
    model.journal = journal
    results = measurement.results()

    usable_results = without_missing(results)
    if not usable_results:
        first_result = results[0]
        raise RunFailure(
            f"{model.name} gave no answer to any row, so there is nothing to score. For the first row "
            f"({first_result['row']}), the reason was: {first_result['missing']}."
        )
    measurement.reference = None  # This frees the reference model's memory for the next model.
    return _MeasuredModel(measurement, results, usable_results)


def _summarise(measured: _MeasuredModel) -> dict[str, Any]:
    """Return one model's entry in evaluation.json. Also print its worst answers and its results by label, if any."""
    measurement = measured.measurement
    estimates = measurement.metrics(measured.usable_results)
    return {
        "metrics": {metric: estimate.to_json() for metric, estimate in estimates.items()},
        "prompts": len({result["prompt_key"] for result in measured.usable_results}),
        "data": measurement.summary,
        **look_at_answers(measurement, measured.results),
    }


def _difference_from_first(measured: _MeasuredModel, first_model: _MeasuredModel) -> dict[str, Any]:
    """Return each metric's difference between a model and the first model, on the rows that both have results for."""
    measurement = measured.measurement
    differences = measurement.differences(measured.usable_results, first_model.measurement, first_model.usable_results)

    rows = set(column(measured.usable_results, "row"))
    first_models_rows = set(column(first_model.usable_results, "row"))
    if rows != first_models_rows:
        notice(
            f"{measurement.model.name} was not scored on the same rows as the first model. The difference between "
            f"them is computed on the {len(rows & first_models_rows):,} rows that are in both."
        )
    return {metric: estimate.to_json() for metric, estimate in differences.items()}
