"""One model's results on each row of a data set, and the metrics that they add up to."""

import copy
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from recipes.data.formats.base import Format
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question, last_target_record, question_from_prompt, question_from_record
from recipes.data.read.sources import unused_files
from recipes.data.report import RowCounts
from recipes.data.rows import calls
from recipes.data.selection import EVAL_SAMPLE_SEED, Selection, select_train_and_eval_rows
from recipes.data.tools import load_tools
from recipes.evaluation.evaluators import ChoiceEvaluator, Evaluator, Result, column, mean
from recipes.evaluation.intervals import Estimate
from recipes.evaluation.labels import labelled, macro_f1
from recipes.inference.answers import Answer
from recipes.inference.model import Model
from recipes.inference.saved_model import SavedModel
from recipes.inference.tool_use import answers_with_tools
from recipes.scoring.scorers import Scoring
from recipes.scoring.settings import JudgeArguments
from recipes.task.train_rows import trained_locations
from trainers.runtime.errors import Refusal

# A result's other entries and the evaluators' metrics, which no scorer may be named after.
_TAKEN = (
    "model", "row", "prompt_key", "prompt", "reference", "answer", "reasoning", "tool_calls", "cut", "tokens",
    "log_prob", "correct_tokens", "entropy", "perplexity", "token_accuracy", "margin", "label", "gain",
    "chosen_is_longer", "chosen_is_likelier", "preference_accuracy", "probability", "choice_accuracy",
    "choice_accuracy_norm", "macro_f1", "turns", "unreadable_call", "is_earlier_turn", "expects_call", "missing",
    "reference_log_prob",
)  # fmt: skip


class Measurement:
    """The rows are read at once, for the first of `evaluators` that matches them. The weights load in `results`."""

    def __init__(self, model: Model, evaluators: Sequence[Evaluator]) -> None:
        self.model, self.seed = model, model.args.seed
        self.scoring: Scoring | None = None
        self.reference: SavedModel | None = None
        self.labels: Sequence[str] = ()  # where they are known beforehand
        self.tool_rounds = 0  # how often the functions of --tools may be run for an answer
        self._earlier: list[tuple[int, Question]] = []  # what the chats ask before their last turn, with their keys
        self.evaluator = next(filter(self._matches, evaluators[:-1]), evaluators[-1])
        self.format = model.format(self.evaluator.format)
        self.selection, counts = self._selection(self.format), RowCounts()
        examples = model.kept(self.selection.examples(counts.notes), self.format, counts, model.data.skip_bad_rows)
        # Each document is cut into blocks by itself, so that it is one unit of the intervals.
        self.rows = [(example, record) for example in examples for record in self.format.assemble(example.records)]
        counts.examples = len(self.rows)
        counts.check(self.format, model.data.max_dropped_fraction)
        self.summary = counts.summary(self.selection.label, self.format)
        self.files, self.unused_files = self.selection.files(), unused_files(self.selection.sources)

    @property
    def locations(self) -> set[str]:
        return {example.location for example, _ in self.rows}

    def trained_locations(self, fingerprints: np.ndarray) -> set[str]:
        """Return the file and line of each row that this model was trained on.

        With --eval_fraction its train side is searched too, since another model may be evaluated on those rows.
        """
        model = self.model
        examples = [example for example, _ in self.rows]
        selections = [self.selection] if self.selection.split else []
        if model.record.prompt_template not in (None, model.data.prompt_template):  # it may have used other columns
            as_trained = copy.copy(model)
            as_trained.data = replace(model.data, prompt_template=model.record.prompt_template)
            selections.append(replace(self.selection, recogniser=as_trained.recogniser_as_trained(self.format)))
        for selection in selections:
            whole = replace(selection, split=None, limit=None) if selection.can_read_in_advance else selection
            examples += [example for example in whole.examples(set()) if not example.problem]
        return trained_locations(examples, fingerprints, model.record.system_prompt or "")

    def leave_out(self, locations: Collection[str]) -> None:
        self.rows = [(example, record) for example, record in self.rows if example.location not in locations]

    def questions(self) -> dict[int, Question]:
        """By the row's index."""
        return {
            index: question_from_record(example, record, self.format)
            for index, (example, record) in enumerate(self.rows)
            if record is last_target_record(example, self.format)
        }

    def plan_scoring(self, names: Sequence[str], judge: JudgeArguments) -> None:
        model, questions = self.model, list(self.questions().values())
        for index, question in self.questions().items() if calls.SCORER in names else ():
            example = self.rows[index][0]
            turns = model.kept(calls.earlier_turns(example, question.prompt), self._prompts, RowCounts(), skips=True)
            self._earlier += [(example.prompt_identity.id, question_from_prompt(turn)) for turn in turns]
        questions += [question for _, question in self._earlier]
        args = replace(model.args, model_revision=None, max_length=None)
        has_functions = bool(load_tools(model.data.tools).functions)
        self.scoring = Scoring(
            names, questions, model.tokenizer, args, model.data.cache_dir, judge=judge, has_tool_functions=has_functions
        )
        self.scoring.check(_TAKEN)

    @cached_property
    def _prompts(self) -> Format:
        return self.model.format(Prompts, sys.maxsize)

    def results(self) -> list[Result]:
        model, format, records = self.model, self.format, [record for _, record in self.rows]
        has_likelihoods = isinstance(model, SavedModel) and not format.model_writes_answers
        nothing: list[Any] = [[] for _ in records]
        scores = model.scores(format, records) if has_likelihoods else nothing  # type: ignore[attr-defined]
        questions = self.questions() if self.scoring or isinstance(self.evaluator, ChoiceEvaluator) else {}
        questions |= {index: question for index, (_, question) in enumerate(self._earlier, len(records))}
        answers, judged = self._answers(list(questions.values()))
        model.release()  # to make room for a reference or a reward model
        baselines = self.reference.scores(format, records) if self.reference else nothing
        results = [
            {"row": example.location, "prompt_key": example.prompt_identity.id}
            | self.evaluator.measure(record, own, baseline)
            for (example, record), own, baseline in zip(self.rows, scores, baselines, strict=True)
        ]
        results += [{"row": one.location, "prompt_key": key, "is_earlier_turn": True} for key, one in self._earlier]
        if self.scoring:
            self.scoring.use_journal(model.journal)
            scored = self.scoring.scores(answers)
            judged = [one | other for one, other in zip(judged, scored, strict=True)]
        for (index, question), answer, found in zip(questions.items(), answers, judged, strict=True):
            asked = {"prompt": question.prompt, "reference": question.right_answer}
            results[index] |= asked | ({"expects_call": True} if question.calls else {}) | answer.to_json() | found
        return results

    def metrics(self, results: list[Result]) -> dict[str, Estimate]:
        found = self.evaluator.metrics(last_turns(results), self.seed) | self._label_metrics(results)
        for name in self.scoring.metrics if self.scoring else ():
            scored = [result for result in results if name in result]
            if scored:
                found[name] = mean(scored, name, self.seed)
        return found

    def differences(self, results: list[Result], other: "Measurement", theirs: list[Result]) -> dict[str, Estimate]:
        """From another model's results, over the rows that both have."""
        found: dict[str, Estimate] = {}
        mine, others = _paired(last_turns(results), last_turns(theirs))
        if mine:
            own = self.evaluator.metrics(mine, self.seed) | self._label_metrics(mine)
            base = other.evaluator.metrics(others, self.seed) | other._label_metrics(others)
            paired = (name for name in own if name in base and len(own[name].pulls) == len(base[name].pulls))
            found = {name: own[name].minus(base[name], self.seed) for name in paired}
        for name in self.scoring.metrics if self.scoring else ():  # a scorer may not apply to every answer
            mine, others = _paired(*([result for result in side if name in result] for side in (results, theirs)))
            if mine:
                found[name] = mean(mine, name, self.seed).minus(mean(others, name, self.seed), self.seed)
        return found

    def _answers(self, questions: list[Question]) -> tuple[list[Answer], list[Result]]:
        """With what the evaluator makes of each."""
        if not isinstance(self.evaluator, ChoiceEvaluator):
            functions = load_tools(self.model.data.tools).functions
            answers = answers_with_tools(questions, functions, self.tool_rounds, self._ask) if questions else []
            return answers, [{} for _ in questions]
        chosen = self.model.choose([example for example, _ in self.rows], self.evaluator.labels)
        judged = [self.evaluator.judged(*pair) for pair in zip(chosen, questions, strict=True)]
        return [Answer(one.text, one.text, is_cut=one.is_cut, missing=one.missing) for one in chosen], judged

    def _ask(self, questions: list[Question]) -> list[Answer]:
        """A chat that tools have made too long for the model has no answer."""
        questions = list(map(self.model.with_tokens, questions))
        fits = [len(question.prompt_ids) < getattr(self.model, "positions", sys.maxsize) for question in questions]
        answers = iter(self.model.answers(list(compress(questions, fits))))
        return [next(answers) if has_room else Answer("", "", is_cut=True) for has_room in fits]

    def _label_metrics(self, results: list[Result]) -> dict[str, Estimate]:
        answered = self.with_labels(results)
        pairs = labelled(column(answered, "answer"), column(answered, "reference"), self.labels)
        return {"macro_f1": macro_f1(pairs, column(answered, "prompt_key"))} if pairs else {}

    def with_labels(self, results: list[Result]) -> list[Result]:
        """Those whose answers may be labels. A row's own choices are none."""
        if isinstance(self.evaluator, ChoiceEvaluator) and not self.evaluator.labels:
            return []
        if any("expects_call" in result or calls.SCORER in result for result in results):
            return []
        return [result for result in results if result.get("reference", "").strip()]

    def _matches(self, evaluator: Evaluator) -> bool:
        try:
            rows = self._selection(self.model.format(evaluator.format))
            start = replace(rows, limit=100, split=None, sample_seed=None)
            return evaluator.matches_rows(list(start.examples(set())))
        except Refusal:  # --columns may name a field of another format; any other fault shows again with the last
            return False

    def _selection(self, format: Format) -> Selection:
        """The eval rows if there are any, and otherwise the data set itself."""
        args = self.model.data
        recogniser = self.model.recogniser_as_trained(format)
        train, held = select_train_and_eval_rows(args, recogniser, self.model.split_seed, True, self.model.split_rule)
        chosen = held or train
        if not chosen:
            raise Refusal("Name the data with --dataset_name.")
        if args.max_eval_samples and args.sample_rows == "random":
            chosen = replace(chosen, sample_seed=EVAL_SAMPLE_SEED)
        return replace(chosen, limit=min(filter(None, (args.max_eval_samples, chosen.limit)), default=None))


def last_turns(results: list[Result]) -> list[Result]:
    return [result for result in results if "is_earlier_turn" not in result]


def _paired(first: list[Result], second: list[Result]) -> list[list[Result]]:
    """Each side's results for the rows that both have, with the same keys: a prompt has another in another format."""
    common = set(column(first, "row"))
    keys = {result["row"]: result["prompt_key"] for result in second if result["row"] in common}
    return [[r | {"prompt_key": keys[r["row"]]} for r in side if r["row"] in keys] for side in (first, second)]
