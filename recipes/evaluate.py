"""Compare models, local or served, on a data set, with 95% intervals over prompts."""

import importlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipes.config.arguments import DataArguments
from recipes.config.command import Command
from recipes.config.commands import RECIPES
from recipes.config.given import DATA_SOURCES
from recipes.config.values import fields_of, setting
from recipes.data.report import describe
from recipes.data.tools import load_tools
from recipes.evaluation import evaluators
from recipes.evaluation.agreement import agreement, describe_agreement, graded_rows
from recipes.evaluation.evaluators import ChoiceEvaluator, Evaluator, Result, column, without_missing
from recipes.evaluation.held_out import hold_out_as_in_training
from recipes.evaluation.measure import Measurement
from recipes.evaluation.summary import look_at_answers, tables
from recipes.inference import choices
from recipes.inference.model import InferenceArguments, Model
from recipes.inference.saved_model import SavedModel
from recipes.inference.served_model import ServedModel, ServerArguments, open_models
from recipes.scoring.judge import Judge
from recipes.scoring.settings import SCORER_CHOICES, JudgeArguments
from recipes.storage.files import full_disk_explained
from recipes.storage.journal import Journal, journal_of
from recipes.storage.written import WrittenFiles
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import FORMAT_VERSION

_SUMMARY_FILE, _ROWS_FILE = "evaluation.json", "evaluation_rows.jsonl"


@dataclass
class EvaluateArguments:
    model_name_or_path: list[str] | None = setting(None, "One or more models, adapters, runs or a server's models.")
    metrics: list[str] | None = setting(None, f"Also answer each prompt, and score that: {SCORER_CHOICES}")
    choices: list[str] | None = setting(None, choices.HELP)
    max_tool_calling_iterations: int | None = setting(
        None, "Run the functions of --tools for up to this many rounds, and score the last answer.", "positive"
    )
    keep_train_rows: bool = setting(False, "Also score the rows that one of the models was trained on.")
    judge_grades: str | None = setting(None, "In place of models: compare the judge with your grades in this column.")
    ref_model_name_or_path: str | None = setting(None, "The reference for preferences. By default a run's own.")
    output_dir: str = setting("outputs/evaluation", "The folder for the two result files (outputs/evaluation).")


def _evaluate(
    options: EvaluateArguments,
    args: InferenceArguments,
    data: DataArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> dict[str, Any]:
    if not any(vars(data)[name] for name in (*DATA_SOURCES, "eval_dataset_name")):
        raise Refusal("Name the data with --dataset_name.")
    if options.max_tool_calling_iterations and not (load_tools(data.tools).functions and options.metrics):
        raise Refusal("--max_tool_calling_iterations needs functions in --tools, and --metrics. Add them.")
    judge.check_judge([Judge.name] if options.judge_grades else options.metrics or (), bool(server.base_url))
    if server.base_url:
        judge = judge.beside_served_model()
    if options.judge_grades:
        return _check_judge(options, args, data, Judge(judge))
    models = open_models(options.model_name_or_path or (), args, data, server)
    dtype = _treat_alike(models)
    # All that can be refused, for every model, before any weights load.
    labels = choices.read_labels(options.choices, data.encoding) if options.choices else None
    planned = [_read_rows(model, _evaluators(model, models, labels, bool(options.metrics))) for model in models]
    summary = {"format_version": FORMAT_VERSION, "dtype": dtype, **_leave_out_train_rows(planned, options)}
    for measurement in planned:
        _plan(measurement, options, judge)
        measurement.labels = labels or next((one.record.labels for one in models if one.record.labels), ())
    files = _output(options, [file for measurement in planned for file in measurement.files])
    with journal_of(files.private / "evaluation.answers", files.folder) as journal:
        found = _measure(planned, summary, files, journal)
    say(f"\n{tables(found['models'])}" + (f"Computed in {dtype}. " if dtype else "") + f"Saved to {files.folder}")
    return found


def _treat_alike(models: list[Model]) -> str | None:
    """The same columns, length and precision for all. Returns the precision."""
    # A model that remembers no columns, such as the base, is given another's.
    composed = next(
        (model.record for model in models if model.record.prompt_template or model.record.answer_columns), None
    )
    for model in models:
        if composed:
            has_own = model.record.prompt_template or model.record.answer_columns
            model.use_columns_of(model.record if has_own else composed, needs_answers=True, finds_eval_split=True)
    hold_out_as_in_training(models)
    if len({model.system_prompt for model in models}) > 1:
        notice(
            "each model is asked with the system prompt of its training, or none; --system_prompt gives all the same"
        )
    local = [model for model in models if isinstance(model, SavedModel)]
    if not local:
        return None
    longest = max(model.block_length for model in local)
    for model in local:
        model.block_length = min(longest, model.positions)
        model.pick_dtype(wants_exact=True)  # half precision moves a long answer's log-probability by about a nat
    dtype: Any = next((model.options.dtype for model in local if model.options.dtype != "float32"), "float32")
    for model in local:
        model.options.dtype = dtype
    return dtype


def _evaluators(model: Model, models: list[Model], labels: list[str] | None, has_scorers: bool) -> list[Evaluator]:
    """To try on the rows in turn. Thumbs up or down are read only where one of the models was trained on them."""
    if not model.writes_text:
        return [evaluators.RewardModelEvaluator()]
    if labels:
        return [ChoiceEvaluator(labels)]
    if isinstance(model, ServedModel):
        return [ChoiceEvaluator(), evaluators.PromptEvaluator()]
    names = [one.record.recipe for one in models if one.record.recipe in RECIPES]
    formats = [importlib.import_module(f"recipes.{name}").RECIPE.format for name in names]
    found: list[Evaluator] = [evaluators.LabelEvaluator()] if evaluators.LabelEvaluator.format in formats else []
    found += [evaluators.PairEvaluator(), evaluators.DocumentEvaluator()]
    return [ChoiceEvaluator(), *found, *([evaluators.PromptEvaluator()] if has_scorers else []), Evaluator()]


def _read_rows(model: Model, candidates: list[Evaluator]) -> Measurement:
    measurement = Measurement(model, candidates)
    say(f"{model.name}\n" + describe({"eval": measurement.summary, "unused_files": measurement.unused_files}))
    return measurement


def _leave_out_train_rows(planned: list[Measurement], options: EvaluateArguments) -> dict[str, Any]:
    """Returns what evaluation.json says of that."""
    rows, trained = set().union(*(measurement.locations for measurement in planned)), {}
    for measurement in planned:
        model, fingerprints = measurement.model, measurement.model.train_fingerprints()
        if fingerprints is not None:
            trained[model.name] = rows & measurement.trained_locations(fingerprints)
        elif model.record.recipe:
            notice(f"{model.name} has no record of its train rows, so any among these are scored")
    for name in filter(trained.get, trained):
        say(f"{name} was trained on the prompts of {len(trained[name]):,} of these {len(rows):,} rows.")
    left_out = set() if options.keep_train_rows else set().union(*trained.values())
    for measurement in planned:
        measurement.leave_out(left_out)
        if not measurement.rows:
            raise Refusal(
                "No row is left that none of the models was trained on. Name other data, hold out the same rows as "
                "training did with its --eval_fraction, or score them anyway with --keep_train_rows."
            )
    if left_out:
        say(f"Those {len(left_out):,} rows are left out for all models; --keep_train_rows keeps them in.")
    return {"rows_trained_on": {name: len(found) for name, found in trained.items()}, "rows_left_out": len(left_out)}


def _plan(measurement: Measurement, options: EvaluateArguments, judge: JudgeArguments) -> None:
    model, evaluator = measurement.model, measurement.evaluator
    if (options.metrics or options.choices) and not (model.writes_text and measurement.format.has_prompts):
        raise Refusal("--metrics and --choices need a language model, and rows with a prompt and an answer.")
    if isinstance(evaluator, ChoiceEvaluator):
        evaluator.check([example for example, _ in measurement.rows])
    elif isinstance(model, ServedModel) and not options.metrics:
        raise Refusal(f"A server shows no likelihoods. Say how {model.name}'s answers are scored, with --metrics.")
    if options.metrics:
        measurement.plan_scoring(options.metrics, judge)
        measurement.tool_rounds = options.max_tool_calling_iterations or 0
        model.notice_missing_tools(example for example, _ in measurement.rows)
    if isinstance(model, SavedModel) and evaluator.uses_reference:
        measurement.reference = model.reference(options.ref_model_name_or_path)
    elif isinstance(model, SavedModel) and options.ref_model_name_or_path:
        raise Refusal("--ref_model_name_or_path has no effect but on a language model and preferences. Leave it out.")


def _measure(
    planned: list[Measurement], summary: dict[str, Any], files: WrittenFiles, journal: Journal
) -> dict[str, Any]:
    """The files are written anew after each model."""
    entries: dict[str, Any] = {}
    rows: list[Result] = []
    first = None
    for measurement in planned:
        measurement.model.journal = journal
        name, all_results = measurement.model.name, measurement.results()
        results = without_missing(all_results)
        if not results:
            raise RunFailure(f"{name} answered no row, such as {all_results[0]['row']}: {all_results[0]['missing']}.")
        measurement.reference = None  # so that its memory is free for the next model
        entries[name] = {
            "metrics": {metric: estimate.to_json() for metric, estimate in measurement.metrics(results).items()},
            "prompts": len({result["prompt_key"] for result in results}),
            "data": measurement.summary,
            **look_at_answers(measurement, all_results),
        }
        if first:
            differences = measurement.differences(results, *first)
            own, theirs = set(column(results, "row")), set(column(first[1], "row"))
            if own != theirs:
                notice(f"{name} has other rows than the first; {len(own & theirs):,} are in both")
            entries[name]["difference_from_first"] = {metric: one.to_json() for metric, one in differences.items()}
        first = first or (measurement, results)
        rows += [{"model": name, **result, "prompt_key": f"{result['prompt_key']:016x}"} for result in all_results]
        found = _write(files, summary | {"models": entries}, rows)
    return found


def _check_judge(
    options: EvaluateArguments, args: InferenceArguments, data: DataArguments, judge: Judge
) -> dict[str, Any]:
    if options.model_name_or_path:
        raise Refusal("--judge_grades has the judge grade the rows' own answers. Name no model with it.")
    data = replace(data, columns={"label": ""} | (data.columns or {}))  # an answer that is graded 0 is wanted too
    reader = ServedModel(str(judge.options.judge_model), args, data, judge.endpoint, None)
    measurement = _read_rows(reader, [evaluators.PromptEvaluator()])
    examples = [example for example, _ in measurement.rows if example.own_answer]
    if not examples:
        raise Refusal("--judge_grades needs rows with the answers that you graded. Name them with --answer_columns.")
    files = _output(options, measurement.files)
    with journal_of(files.private / "evaluation.answers", files.folder) as judge.journal:
        rows = graded_rows(judge, examples, str(options.judge_grades))
        found = _write(files, {"format_version": FORMAT_VERSION, "judge_agreement": agreement(rows)}, rows)
    say(f"\n{describe_agreement(found['judge_agreement'])}\n\nSaved to {files.folder}")
    return found


def _output(options: EvaluateArguments, inputs: list[str]) -> WrittenFiles:
    files = WrittenFiles(Path(options.output_dir).expanduser(), inputs)
    for taken in filter(files.is_input, (_SUMMARY_FILE, _ROWS_FILE)):
        raise Refusal(f"The results would replace the data in {files.folder / taken}. Choose another --output_dir.")
    return files


def _write(files: WrittenFiles, summary: dict[str, Any], rows: list[Result]) -> dict[str, Any]:
    with full_disk_explained("the results", files.folder):
        files.write_json(_SUMMARY_FILE, summary)
        files.write(_ROWS_FILE, "".join(json.dumps(row) + "\n" for row in rows))
    return summary | {"rows": rows}


COMMAND = Command(
    "evaluate MODEL ...",
    __doc__,
    "evaluate HuggingFaceTB/SmolLM2-135M-Instruct outputs/sft --dataset_name test.jsonl",
    (EvaluateArguments, InferenceArguments, DataArguments, ServerArguments, JudgeArguments),
    _evaluate,
    also_shown=(
        "dataset_name", "dataset_eval_split", "eval_fraction", "max_eval_samples", "max_new_tokens", "max_length",
        "columns", "system_prompt", "prompt_template", "answer_columns", "chat_template", "tools", "dtype",
        "base_url", "api_key_env", "judge_model", "judge_base_url", "judge_rubric", "judge_rubric_file",
        "system_prompt_file",
    ),
    in_place_of_model="judge_grades",
)  # fmt: skip
main, run, SETTINGS = COMMAND.main, COMMAND.run, frozenset(fields_of(COMMAND.classes))

if __name__ == "__main__":
    main()
