"""The work of `recipes evaluate`: check the settings, plan each model's measurement, measure, and report.

All models are planned before any is measured, so that a bad setting or a bad row is refused before any weights load.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.config.arguments import DataArguments
from recipes.evaluation.checks import check_settings
from recipes.evaluation.conditions import conditions_of
from recipes.evaluation.judge_check import compare_judge_with_user
from recipes.evaluation.main_data import open_and_plan
from recipes.evaluation.measure import Measurement
from recipes.evaluation.metrics import Entry, Result, column, without_missing
from recipes.evaluation.planning import EvaluationPlan
from recipes.evaluation.regression import plan_regression_set
from recipes.evaluation.remembering import MeasuredRun, find_measured_runs, remember_with_runs
from recipes.evaluation.result_folder import ResultFolder
from recipes.evaluation.stored import REPORT_FILE, Evaluation, comparisons_in
from recipes.evaluation.summary import look_at_answers, tables
from recipes.evaluation.verdict import verdict
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.reports.gathering import contents_of_evaluation
from recipes.reports.page import render_page
from recipes.scoring.judge import Judge
from recipes.scoring.settings import JudgeArguments
from recipes.storage.evaluations import paths_to
from recipes.storage.journal import Journal
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import FORMAT_VERSION

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments


_Plans = dict[str | None, EvaluationPlan]  # the main data's plan under None, and each regression set's under its name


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
    check_settings(options, data, labels, server, judge)
    if server.base_url:
        judge = judge.beside_served_model()
    if options.judge_grades:
        return compare_judge_with_user(Judge(judge), options, inference, data)

    models, main_plan = open_and_plan(options, inference, data, labels, server, judge)
    plans: _Plans = {None: main_plan} if main_plan else {}
    for name in dict.fromkeys(options.regression_sets or ()):
        plans[name] = plan_regression_set(name, models, options, data, judge)
    if options.regression_sets and len(models) == 1:
        notice("To see whether the model has got worse on the regression sets, name its base model before it.")

    runs = find_measured_runs(models)
    data_files = [file for plan in plans.values() for measurement in plan.measurements for file in measurement.files]
    folder = ResultFolder(options.output_dir, data_files)
    with folder.answers_journal() as journal:
        evaluation = _measure_and_save(plans, runs, folder, journal)
        _say_results(evaluation)
        _remember_and_report(evaluation, runs, folder)
    say(f"\nSaved to {folder.path}. To read each row's results, open {folder.path / REPORT_FILE}")
    return evaluation


def _measure_and_save(
    plans: _Plans, runs: dict[str, MeasuredRun], folder: ResultFolder, journal: Journal
) -> Evaluation:
    """Measure each model on one data set after the other. Return the content of evaluation.json, with "rows".

    If a later model fails, the earlier results are saved.
    """
    summary = _summary_without_results(plans, runs, folder)
    rows: list[Result] = []
    try:
        for regression_set, plan in plans.items():
            stored = summary["regression_sets"][regression_set] if regression_set else summary
            for name, entry, model_rows in _measure_models(plan, regression_set, journal):
                stored["models"][name] = entry
                rows += model_rows
    except (Refusal, RunFailure):
        if rows:
            _remember_and_report(folder.save(summary, rows), runs, folder)
        raise
    return folder.save(summary, rows)


def _remember_and_report(evaluation: Evaluation, runs: dict[str, MeasuredRun], folder: ResultFolder) -> None:
    remember_with_runs(runs, comparisons_in(evaluation), folder.path)
    folder.save_report(render_page(contents_of_evaluation(evaluation, folder.path)))


def _summary_without_results(plans: _Plans, runs: dict[str, MeasuredRun], folder: ResultFolder) -> dict[str, Any]:
    """Return the content of evaluation.json, with no entry yet under any data set's "models"."""
    first_plan = next(iter(plans.values()))
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "dtype": first_plan.dtype,
        "seed": first_plan.measurements[0].seed,
        "runs": {
            name: {"folders": paths_to(run.folder, folder.path), "result": run.result} for name, run in runs.items()
        },
        "rows_trained_on": {},
        "rows_left_out": 0,
        "models": {},
        "regression_sets": {},
    }
    for regression_set, plan in plans.items():
        data_set = {
            "rows_trained_on": plan.train_rows.count_by_model,
            "rows_left_out": plan.train_rows.count_left_out,
            "models": {},
        }
        if regression_set:
            summary["regression_sets"][regression_set] = data_set
        else:
            summary |= data_set
    return summary


def _measure_models(
    plan: EvaluationPlan, regression_set: str | None, journal: Journal
) -> Iterator[tuple[str, Entry, list[Result]]]:
    """Measure each model on one data set. Yield its name, its entry in evaluation.json, and its stored rows."""
    marker = {"regression_set": regression_set} if regression_set else {}
    first_model = None
    for measurement in plan.measurements:
        name = measurement.model.name
        if regression_set:
            say(f"Measuring {name} on {regression_set}")
        measured = _measure(measurement, journal)

        entry = _summarise(measured, is_regression_set=bool(regression_set))
        if first_model is None:
            first_model = measured
        else:
            entry["difference_from_first"] = _difference_from_first(measured, first_model)
        rows = [
            {"model": name, **marker, **result, "prompt_key": f"{result['prompt_key']:016x}"}
            for result in measured.results
        ]
        yield name, entry, rows


def _say_results(evaluation: Evaluation) -> None:
    """Print the tables of metrics, and the verdict."""
    regression_sets = {name: stored["models"] for name, stored in evaluation["regression_sets"].items()}
    precision_sentence = f"Computed in {evaluation['dtype']}." if evaluation["dtype"] else ""
    say(f"\n{tables(evaluation['models'], regression_sets)}{precision_sentence}\n")
    for finding in verdict(comparisons_in(evaluation)):
        say(finding.text)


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
    if measurement.reference:
        measurement.reference.release()  # The next model needs the memory.
    return _MeasuredModel(measurement, results, usable_results)


def _summarise(measured: _MeasuredModel, is_regression_set: bool) -> Entry:
    """Return one model's entry in evaluation.json. Also print its worst answers and its results by label, if any."""
    measurement = measured.measurement
    estimates = measurement.metrics(measured.usable_results)
    return {
        "metrics": {metric: estimate.to_json() for metric, estimate in estimates.items()},
        "prompts": len({result["prompt_key"] for result in measured.usable_results}),
        "data": measurement.summary,
        **conditions_of(measurement),
        **look_at_answers(measurement, measured.results, is_regression_set),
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
