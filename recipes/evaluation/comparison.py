"""The work of `recipes evaluate`: check the settings, plan each model's measurement, measure, and report.

All models are planned before any is measured, so that a bad setting or a bad row is refused before any weights load.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.config.arguments import DataArguments
from recipes.config.given import DATA_SOURCES
from recipes.data.tools import load_tools
from recipes.evaluation.evaluators import Result, column, without_missing
from recipes.evaluation.judge_check import compare_judge_with_user
from recipes.evaluation.measure import Measurement
from recipes.evaluation.planning import plan_evaluation
from recipes.evaluation.result_folder import ResultFolder
from recipes.evaluation.summary import look_at_answers, tables
from recipes.inference.served_model import open_models
from recipes.inference.settings import InferenceArguments, ServerArguments
from recipes.scoring.judge import Judge
from recipes.scoring.settings import JudgeArguments
from recipes.storage.journal import Journal
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import FORMAT_VERSION

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments


class _MeasuredModel(NamedTuple):
    measurement: Measurement
    results: list[Result]  # one for each row
    usable_results: list[Result]  # the same, without the rows that a server gave no answer to


def evaluate(
    options: EvaluateArguments,
    inference: InferenceArguments,
    data: DataArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> dict[str, Any]:
    """Evaluate the models, or with --judge_grades the judge. Print the results, save them, and return them."""
    _check_settings(options, data, server, judge)
    if server.base_url:
        judge = judge.beside_served_model()
    if options.judge_grades:
        return compare_judge_with_user(Judge(judge), options, inference, data)

    models = open_models(options.model_name_or_path or (), inference, data, server)
    plan = plan_evaluation(models, options, judge, data.encoding)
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


def _check_settings(
    options: EvaluateArguments, data: DataArguments, server: ServerArguments, judge: JudgeArguments
) -> None:
    """Refuse missing or conflicting flags, as far as that is possible without opening a model or reading the data."""
    names_data = any(getattr(data, name) for name in (*DATA_SOURCES, "eval_dataset_name"))
    if not names_data:
        raise Refusal("No data set was given. Name the data to evaluate on with --dataset_name.")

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

    `header` has that file's entries other than "models". The result files are rewritten after each model, so that
    a later model's failure doesn't lose the earlier results.
    """
    entries_by_model: dict[str, Any] = {}
    rows: list[Result] = []
    first_model = None
    for measurement in measurements:
        name = measurement.model.name
        measured = _measure(measurement, journal)

        entries_by_model[name] = _summarise(measured)
        if first_model is None:
            first_model = measured
        else:
            entries_by_model[name]["difference_from_first"] = _difference_from_first(measured, first_model)

        for result in measured.results:
            rows.append({"model": name, **result, "prompt_key": f"{result['prompt_key']:016x}"})
        evaluation = folder.save(header | {"models": entries_by_model}, rows)
    return evaluation


def _measure(measurement: Measurement, journal: Journal) -> _MeasuredModel:
    """Run one model on its rows and return the results. Raise `RunFailure` if a server answered none of the rows."""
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
