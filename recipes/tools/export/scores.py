"""Score an export in llama-server on its run's eval rows, beside the original model in transformers.

A quantized export is scored together with the 16-bit file that it was made from, because two things change its answers:

    original  ->  16-bit file       llama.cpp's way to run a model: its rounding, its images, its choice of a label
    16-bit    ->  quantized file    the quantizing

The rows, the scorers and the intervals are those of `recipes evaluate`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.config.arguments import DataArguments
from recipes.data.questions import Question
from recipes.evaluation.choice_evaluators import ChoiceEvaluator, LabelEvaluator
from recipes.evaluation.evaluators import Evaluator, PromptEvaluator
from recipes.evaluation.held_out import RunRows, train_fingerprints
from recipes.evaluation.measure import Measurement
from recipes.evaluation.metrics import Entry, Result, estimate, last_turns, without_missing
from recipes.evaluation.summary import differences_table, tables
from recipes.inference.answers import Answer
from recipes.inference.client.connection import RequestFailure
from recipes.inference.client.endpoint import Endpoint
from recipes.inference.labels import LabelSet
from recipes.inference.local import LocalModel, use_same_dtype
from recipes.inference.model import Model
from recipes.inference.names import best_run_if_sweep
from recipes.inference.queries import Query
from recipes.inference.served import ServedModel
from recipes.inference.settings import InferenceArguments
from recipes.scoring.built_in import ExactMatch, FieldAccuracy, JsonValid, ToolCallMatch
from recipes.scoring.settings import LABEL_ACCURACY, JudgeArguments
from recipes.task.eval_data import find_eval_data
from recipes.task.held_out_rows import TrainedRun
from recipes.task.record import Task
from recipes.tools.export.files import ExportedFiles
from recipes.tools.export.programs import HOST
from recipes.tools.export.servers import llama_server_url
from recipes.tools.export.templates import DEFAULT_CONTEXT_LENGTH
from trainers.runtime.console import notice, progress, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import FORMAT_VERSION

if TYPE_CHECKING:
    from recipes.export import ExportArguments

_ORIGINAL = "original"
_SAME_ANSWER = "same_answer"
_SAME_START = "same_start"
# These run no code of the user's and cost nothing, so they are taken from the run without being asked for.
_BUILT_IN_SCORERS = (ExactMatch.name, JsonValid.name, FieldAccuracy.name, ToolCallMatch.name)


class _Scored(NamedTuple):
    """One model's results."""

    measurement: Measurement
    results: list[Result]  # without the rows that got no answer
    missing_count: int

    def minus(self, other: _Scored) -> dict[str, Any]:
        """Return each metric's difference from another model's, with its paired interval."""
        differences = self.measurement.differences(self.results, other.measurement, other.results)
        return {metric: estimate.to_json() for metric, estimate in differences.items()}


class ExportScorer:
    """Scores the files of one export. Make one with `ExportScorer.for_model`."""

    def __init__(self, model: LocalModel, options: ExportArguments, run_rows: RunRows, server_program: str) -> None:
        """Read the run's eval rows, without loading any weights. Raise `Refusal` if they can't be used."""
        self._run_rows = run_rows
        self._server_program = server_program

        # An older run's data is known to be unchanged only by its number of rows, which a needless limit would hide.
        row_count = run_rows.eval_data.row_count
        limit = None if row_count and row_count <= options.max_eval_samples else options.max_eval_samples
        # `model.data` has the system prompt and the template arguments that are built into the export.
        data = run_rows.with_data_settings(replace(model.data, max_eval_samples=limit, map=options.map))
        inference = InferenceArguments(
            trust_remote_code=options.trust_remote_code, max_new_tokens=options.eval_max_new_tokens
        )
        original = LocalModel.open(model.name, inference, data)
        self._dtype = use_same_dtype([original])

        self._original = self._read_rows(original)
        run_rows.check_row_count(self._original, data)
        fingerprints = train_fingerprints(original)
        if fingerprints is not None:  # Separate eval data may repeat some train rows.
            self._original.leave_out(self._original.trained_locations(fingerprints))
        self._questions = list(self._original.questions().values())
        if not self._questions:
            raise Refusal("The model was trained on all of its eval rows.")
        self._scorer_names: list[str] = []

    @classmethod
    def for_model(cls, model: LocalModel, options: ExportArguments, server_program: str | None) -> ExportScorer | None:
        """Return a scorer, or say why the export can't be scored and return None. Refuse only a wrong --metrics."""
        try:
            run_rows = _eval_rows_of(model)
            run_rows.eval_data.check_map(run_rows.run, options.map)
            if not server_program:
                raise Refusal("The llama-server program is not on the PATH.")
            scorer = cls(model, options, run_rows, server_program)
            if not options.metrics:
                scorer._use_scorers(scorer._default_scorers())
        except (Refusal, RunFailure) as reason:
            notice(f"Exporting without scores. {reason}")
            return None
        if options.metrics:
            scorer._use_scorers(options.metrics)
        return scorer

    def score(self, exports: Sequence[ExportedFiles], task: Task, log_folder: Path) -> dict[str, Any]:
        """Print the scores of the original and of `exports`, and return them. They hold no row's text and no path.

        `exports` has the 16-bit files, and then any quantized ones. `task` is the task that they were exported with.
        """
        # The original comes last, because PyTorch would keep GPU memory that the server needs.
        served = [self._answer_in_server(files, task, log_folder) for files in exports]
        say(f"Scoring the original on the same rows, in {self._dtype}.")
        original = _measure(self._original)

        entries = {_ORIGINAL: _entry(original)}
        for scored in served:
            entry = _entry(scored) | {"difference_from_first": scored.minus(original)}
            entry["metrics"] |= _agreement(scored, original)
            entries[scored.measurement.model.name] = entry
        shown = tables(entries).replace("--max_new_tokens", "--eval_max_new_tokens")  # Here, that flag is the limit.
        say(f"\n{shown.rstrip()}\n{self._legend(entries)}\n")

        if len(served) == 2:
            unquantized, quantized = served
            entries[quantized.measurement.model.name] |= _show_cost_of_quantizing(quantized, unquantized)
        return {"format_version": FORMAT_VERSION, "dtype": self._dtype, "models": entries}

    def _read_rows(self, model: Model) -> Measurement:
        """Return a measurement of the model's answers. No likelihoods are measured, since a server gives none."""
        self._run_rows.hold_out_for([model])
        evaluators: list[Evaluator] = [ChoiceEvaluator(), PromptEvaluator()]
        if model.labels:
            by_labels = LabelEvaluator(LABEL_ACCURACY, may_abstain=False)
            by_labels.labels = LabelSet(model.labels)
            evaluators = [by_labels]
        return Measurement(model, evaluators)

    def _default_scorers(self) -> list[str]:
        """Return the built-in scorers among the run's --metrics, or else one that suits the rows."""
        of_run = self._run_rows.run.settings.get("metrics") or []
        of_run = [of_run] if isinstance(of_run, str) else of_run
        left_out = [str(name) for name in of_run if name not in (*_BUILT_IN_SCORERS, LABEL_ACCURACY)]
        if left_out:
            notice(
                f"Of the run's --metrics, the export is not scored with {', '.join(left_out)}. Only built-in scorers "
                "are used by default. Name any other, except the judge, with --metrics."
            )
        built_in = [name for name in of_run if name in _BUILT_IN_SCORERS]
        if built_in or isinstance(self._original.evaluator, ChoiceEvaluator):
            return built_in
        if any(question.calls for question in self._questions):
            return [ToolCallMatch.name]
        return [ExactMatch.name] if any(question.reference.strip() for question in self._questions) else []

    def _use_scorers(self, names: list[str]) -> None:
        self._scorer_names = names
        self._plan_scoring(self._original)

    def _plan_scoring(self, measurement: Measurement) -> None:
        # With no names too, this is what makes a measurement generate its answers.
        measurement.plan_scoring(self._scorer_names, JudgeArguments())

    def _answer_in_server(self, files: ExportedFiles, task: Task, log_folder: Path) -> _Scored:
        """Return the results of exported files, on the rows that the original is scored on."""
        original = self._original.model
        context_length = _context_length(self._questions, original.args.max_new_tokens)
        server = _ServerSettings(self._server_program, files, log_folder, context_length)
        measurement = self._read_rows(_ExportedModel(server, task, original.args, original.data))
        measurement.leave_out(measurement.locations - self._original.locations)
        self._plan_scoring(measurement)
        say(f"Scoring {files.gguf.name} in llama-server on {len(measurement.rows):,} of the run's eval rows.")
        return _measure(measurement)

    def _legend(self, entries: dict[str, Entry]) -> str:
        """Return what the export's own metrics mean, and why even a 16-bit file may answer differently."""
        sentences = [f"{_SAME_ANSWER} is the share of answers that equal the original's."]
        if any(_SAME_START in entry["metrics"] for entry in entries.values()):
            sentences.append(f"{_SAME_START} is the share of an answer's words before it departs from the original's.")
        if self._original.labels:
            sentences.append(
                "The original takes the likeliest label. llama-server writes a label token by token, so even a 16-bit "
                "file may give another."
            )
        if self._original.model.task.uses_images:
            sentences.append("llama.cpp resizes and tiles images in its own way, so even a 16-bit file may differ.")
        return "\n".join(sentences)


class _ServerSettings(NamedTuple):
    """The arguments of `llama_server_url`."""

    program: str
    files: ExportedFiles
    log_folder: Path
    context_length: int


class _ExportedModel(ServedModel):
    """Exported files, for which llama-server runs only while they answer. So only one model is in memory at a time."""

    gives_probabilities = False

    def __init__(self, server: _ServerSettings, task: Task, args: InferenceArguments, data: DataArguments) -> None:
        # This endpoint gets no request. The real one's port is known only once the server runs.
        super().__init__(server.files.gguf.name, task, args, data, _local_endpoint(f"http://{HOST}:0"))
        self._server = server
        self.asks_only_once = True  # A greedy answer would fail in the same way again.

    def answer(self, queries: Sequence[Query]) -> list[Answer]:
        """Send one request at a time, because the server's rounding depends on which of them share a batch."""
        with llama_server_url(*self._server) as base_url:
            self.endpoint = _local_endpoint(base_url)
            return [self._answer_or_none(query) for query in progress(queries, "Scoring")]

    def _answer_or_none(self, query: Query) -> Answer:
        """Return a missing answer if the server fails on this row, as it does when a model writes invalid UTF-8."""
        try:
            return super().answer([query])[0]
        except RequestFailure as failure:
            return Answer.none(failure.problem)


def _local_endpoint(base_url: str) -> Endpoint:
    return Endpoint(base_url, api_key_env=None, concurrency=1)


def _eval_rows_of(model: LocalModel) -> RunRows:
    """Return the eval rows of the run that trained a model. Raise `Refusal` if there are none, or they have changed."""
    run = TrainedRun.find(best_run_if_sweep(model.name))
    if run is None:
        raise Refusal(f"{model.name} is not in the folder of a run, so it has no held-out rows.")
    eval_data = find_eval_data(run)
    if eval_data is None:
        raise Refusal(f"The run in {run.folder} has no held-out rows. To get some, train with --eval_fraction.")
    if model.task.recipe == "clm":
        raise Refusal(f"The run in {run.folder} held out documents, which have no prompts to answer.")
    try:
        eval_data.check_unchanged(run)
    except Refusal:  # Its message names flags that only `evaluate` has.
        raise Refusal(
            f"The data of the run in {run.folder} is gone, has changed, or was passed from Python. To score the export "
            "on other data, use `recipes evaluate` with --base_url."
        ) from None
    return RunRows(run, eval_data)


def _context_length(questions: Sequence[Question], max_new_tokens: int) -> int:
    """Return a context that holds any prompt and its answer, with room for images that llama.cpp makes longer."""
    return max(len(question.prompt_ids) for question in questions) + max_new_tokens + DEFAULT_CONTEXT_LENGTH


def _measure(measurement: Measurement) -> _Scored:
    """Run a model on its rows. Raise `RunFailure` if none got an answer."""
    results = measurement.results()
    answered = without_missing(results)
    reasons = [result["missing"] for result in results if "missing" in result]
    name = measurement.model.name
    if not answered:
        raise RunFailure(f"{name} gave no answer to any row. The first reason was: {reasons[0]}")
    if reasons:
        notice(f"{name} gave no answer to {len(reasons):,} rows, which are left out. The first reason: {reasons[0]}")
    return _Scored(measurement, answered, len(reasons))


def _entry(scored: _Scored) -> Entry:
    """Return a model's metrics and counts, under the keys that evaluation.json has for them."""
    estimates = scored.measurement.metrics(scored.results)
    return {
        "metrics": {metric: estimate.to_json() for metric, estimate in estimates.items()},
        "prompts": len({result["prompt_key"] for result in last_turns(scored.results)}),
        "answers_missing": scored.missing_count,
        "answers_cut": sum("cut" in result for result in scored.results),
    }


def _show_cost_of_quantizing(quantized: _Scored, unquantized: _Scored) -> Entry:
    """Print and return how a quantized file differs from its 16-bit file, both in llama-server."""
    name = quantized.measurement.model.name
    compared = _compare_answers(quantized, unquantized)
    changed_count = sum(not row[_SAME_ANSWER] for row in compared)
    differences = quantized.minus(unquantized)

    say(f"Quantizing alone changed {changed_count:,} of {len(compared):,} answers.")
    if differences:
        say(f"The difference from {unquantized.measurement.model.name}:\n{differences_table({name: differences})}")
    say()
    return {"difference_from_unquantized": differences, "answers_changed_by_quantizing": changed_count}


def _agreement(scored: _Scored, original: _Scored) -> dict[str, Any]:
    """Return how far a model's answers are the original's. That needs no right answers, so it suits any text."""
    compared = _compare_answers(scored, original)
    is_free_text = not isinstance(scored.measurement.evaluator, ChoiceEvaluator)
    metrics = [_SAME_ANSWER, _SAME_START] if is_free_text else [_SAME_ANSWER]
    return {metric: estimate(metric, compared, scored.measurement.seed).to_json() for metric in metrics if compared}


def _compare_answers(first: _Scored, second: _Scored) -> list[Result]:
    """Return, for each row that both models answered, whether the answers are the same, and how long they stay so."""
    second_by_row = {result["row"]: result for result in last_turns(second.results)}
    compared = []
    for result in last_turns(first.results):
        if result["row"] not in second_by_row:
            continue
        words = _words(result)
        other_words = _words(second_by_row[result["row"]])
        is_same = words == other_words
        same_start = 1.0 if is_same else len(commonprefix([words, other_words])) / max(len(words), len(other_words))
        compared.append({"prompt_key": result["prompt_key"], _SAME_ANSWER: is_same, _SAME_START: same_start})
    return compared


def _words(result: Result) -> list[str]:
    """Return the words of a result's reasoning and answer, followed by each of its tool calls as one word."""
    text = f"{result.get('reasoning') or ''} {result['answer']}"
    calls = [call["function"] for call in result.get("tool_calls", ())]
    return [*text.split(), *(f"{call['name']} {call['arguments']}" for call in calls)]
