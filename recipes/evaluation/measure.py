"""`Measurement`: one model's results on each row of a data set, and the metrics that they add up to."""

import copy
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from recipes.data.formats.base import Format
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question, last_target_record, question_from_prompt, question_from_record
from recipes.data.read.sources import unused_files
from recipes.data.report import RowCounts
from recipes.data.rows import expected_calls
from recipes.data.selection import EVAL_SAMPLE_SEED, Selection, select_train_and_eval_rows
from recipes.data.tools import load_tools
from recipes.evaluation.choice_evaluators import ChoiceEvaluator, LabelEvaluator
from recipes.evaluation.evaluators import Evaluator, Scores
from recipes.evaluation.intervals import Estimate
from recipes.evaluation.labels import labelled, macro_f1, may_have_labels
from recipes.evaluation.metrics import (
    OWN_METRICS,
    Result,
    column,
    estimate,
    last_turns,
    on_common_rows,
    paired_difference,
    scored,
)
from recipes.evaluation.row_texts import texts_of_record
from recipes.inference.answers import Answer
from recipes.inference.local import LocalModel
from recipes.inference.model import Model
from recipes.inference.tool_use import answers_with_tools
from recipes.scoring.base import Scorer
from recipes.scoring.scorers import Scoring
from recipes.scoring.settings import JudgeArguments
from recipes.task.train_rows import trained_locations
from trainers.runtime.errors import Refusal

# No scorer may have one of these names, since a result's other entries and the evaluators' metrics have them. A scorer
# may be called "accuracy", unless the model is a classifier.
_RESERVED_NAMES = (
    "model", "row", "prompt_key", "prompt", "reference", "answer", "reasoning", "tool_calls", "cut", "tokens",
    "log_prob", "correct_tokens", "label", "gain", "probability", "turns", "unreadable_call", "is_earlier_turn",
    "expects_call", "missing", "reference_log_prob", "unsure_label", "texts", "offered", "regression_set",
    *(name for name in OWN_METRICS if name != "accuracy"),
)  # fmt: skip
_ROWS_TO_CHOOSE_AN_EVALUATOR = 100


class Measurement:
    """Creating it reads the rows. The model's weights are loaded only when `results` is called."""

    def __init__(self, model: Model, evaluators: Sequence[Evaluator]) -> None:
        """Read the model's rows for the first of `evaluators` that suits them, or else for the last."""
        self.model = model
        self.seed = model.args.seed
        self.evaluator = next((one for one in evaluators[:-1] if self._suits_rows(one)), evaluators[-1])
        self.format = model.format(self.evaluator.format)
        self.selection = self._select_rows(self.format)

        counts = RowCounts()
        examples = self.selection.examples(counts.notes)
        usable = model.usable_examples(examples, self.format, counts, model.data.skip_bad_rows)
        # Each document is split into blocks by itself, so that it counts as one observation in the intervals.
        self.rows = [(example, record) for example in usable for record in self.format.assemble(example.records)]
        counts.examples = len(self.rows)
        counts.check(self.format, model.data.max_dropped_fraction)

        self.summary = counts.summary(self.selection.label, self.format)
        self.files = self.selection.files()
        self.unused_files = unused_files(self.selection.sources)

        # The planning of the evaluation sets these.
        self.scoring: Scoring | None = None
        self.reference: LocalModel | None = None
        self.tool_rounds = 0  # how often the functions of --tools may be run for one answer
        self._earlier_turns: list[Question] = []  # what the chats ask before their last turn

    @property
    def labels(self) -> Sequence[str]:
        """The labels that every answer is one of, or () if the answers are free text."""
        return self.model.labels

    # Choosing the rows.

    @property
    def locations(self) -> set[str]:
        """The file and line of each row."""
        return {example.location for example, _ in self.rows}

    def trained_locations(self, fingerprints: np.ndarray) -> set[str]:
        """Return the file and line of each row that this model was trained on.

        With --eval_fraction its train side is searched too, since another model may be evaluated on those rows.
        """
        model = self.model
        selections = [self.selection] if self.selection.split else []
        if model.task.prompt_template not in (None, model.prompt_template):
            # The user's template may have other columns than the one by which the train rows were recorded.
            as_trained = copy.copy(model)
            as_trained.data = replace(model.data, prompt_template=model.task.prompt_template)
            recogniser = as_trained.recogniser(self.format, keeps_raw_prompts=True)
            selections.append(replace(self.selection, recogniser=recogniser))

        examples = [example for example, _ in self.rows]
        for selection in selections:
            all_rows = replace(selection, split=None, limit=None) if selection.can_read_in_advance else selection
            examples += [example for example in all_rows.examples(set()) if not example.problem]
        return trained_locations(examples, fingerprints, model.task.system_prompt or "")

    def leave_out(self, locations: Collection[str]) -> None:
        self.rows = [(example, record) for example, record in self.rows if example.location not in locations]

    def _suits_rows(self, evaluator: Evaluator) -> bool:
        """Return whether an evaluator suits the first rows of the data."""
        try:
            rows = self._select_rows(self.model.format(evaluator.format))
            first_rows = replace(rows, limit=_ROWS_TO_CHOOSE_AN_EVALUATOR, split=None, sample_seed=None)
            return evaluator.matches_rows(list(first_rows.examples(set())))
        except Refusal:  # --columns may name a field of another format. Any other fault shows again with the last one.
            return False

    def _select_rows(self, format: Format) -> Selection:
        """Return the data's eval rows if it has any, and otherwise all of its rows."""
        model = self.model
        args = model.data
        recogniser = model.recogniser(format, keeps_raw_prompts=True)
        train_rows, eval_rows = select_train_and_eval_rows(
            args, recogniser, model.split_seed, finds_eval_split=True, split_rule=model.split_rule
        )
        rows = eval_rows or train_rows
        if not rows:
            raise Refusal("There are no rows to evaluate on. Name the data with --dataset_name.")

        if args.max_eval_samples and args.sample_rows == "random":
            rows = replace(rows, sample_seed=EVAL_SAMPLE_SEED)
        limits = [limit for limit in (args.max_eval_samples, rows.limit) if limit]
        return replace(rows, limit=min(limits, default=None))

    # Measuring.

    def questions(self) -> dict[int, Question]:
        """Return the question of each row that has a right answer or none, by the row's index."""
        return {
            index: question_from_record(example, record, self.format)
            for index, (example, record) in enumerate(self.rows)
            if record is last_target_record(example, self.format)
        }

    def plan_scoring(
        self, names: Sequence[str], judge: JudgeArguments, flag: str = "--metrics", first_scorer: Scorer | None = None
    ) -> None:
        """Load the scorers that `flag` names, and check them against the rows. `first_scorer` comes before them."""
        model = self.model
        questions = self.questions()
        if expected_calls.SCORER in names:  # It also scores the tool calls before a chat's last turn.
            self._earlier_turns = self._questions_of_earlier_turns(questions)

        self.scoring = Scoring(
            names,
            [*questions.values(), *self._earlier_turns],
            model.tokenizer,
            replace(model.args, model_revision=None, max_length=None),  # These two are not meant for a reward model.
            model.data.cache_dir,
            flag=flag,
            judge=judge,
            has_tool_functions=bool(load_tools(model.data.tools).functions),
            first_scorer=first_scorer,
        )
        accuracy_names = [self.evaluator.accuracy_name] if isinstance(self.evaluator, ChoiceEvaluator) else []
        self.scoring.check([*_RESERVED_NAMES, *accuracy_names])

    def results(self) -> list[Result]:
        """Run the model and the scorers. Return a result for each row, and then for each earlier turn of a chat."""
        model = self.model
        scores = self._likelihoods(model)
        questions = self._questions_to_answer()
        answers = self._answer(list(questions.values()))
        model.release()  # A reference model or a reward model may need the memory.
        reference_scores = self._likelihoods(self.reference)

        results = []
        for index, (example, record) in enumerate(self.rows):
            measured = self.evaluator.measure(record, scores[index], reference_scores[index])
            if index not in questions:  # The other results get their prompt and reference with their answer.
                measured = measured | {"texts": texts_of_record(example, record, self.format)}
            results.append({"row": example.location, "prompt_key": example.prompt_identity.id} | measured)
        for question in self._earlier_turns:
            results.append({"row": question.location, "prompt_key": question.prompt_key, "is_earlier_turn": True})

        answer_scores = self._score(answers)
        for (index, question), answer, by_scorer in zip(questions.items(), answers, answer_scores, strict=True):
            results[index] |= self._result_of_answer(question, answer) | by_scorer
        return results

    def _questions_of_earlier_turns(self, questions: dict[int, Question]) -> list[Question]:
        """Return a question for each assistant turn before the last one of the rows' chats."""
        prompts = self.model.format(Prompts, sys.maxsize)
        earlier = []
        for index, question in questions.items():
            example, _ = self.rows[index]
            turns = self.model.tokenise(expected_calls.earlier_turns(example, question.prompt), prompts)
            earlier += [question_from_prompt(turn) for turn in turns if not turn.problem]
        return earlier

    def _likelihoods(self, model: Model | None) -> Sequence[Scores]:
        """Return a model's scores of each row's sequences. They are empty if the model or the rows have none."""
        if not isinstance(model, LocalModel) or self.format.model_writes_answers:
            return [[] for _ in self.rows]
        model.journal = self.model.journal
        return model.scores(self.format, [record for _, record in self.rows])

    def _questions_to_answer(self) -> dict[int, Question]:
        """Return the questions whose answers are needed, by the index of their result."""
        needs_answers = self.scoring or isinstance(self.evaluator, ChoiceEvaluator)
        questions = self.questions() if needs_answers else {}
        return questions | dict(enumerate(self._earlier_turns, len(self.rows)))

    def _answer(self, questions: list[Question]) -> list[Answer]:
        """Return the model's last answer to each question, after running its tool calls if that is asked for."""
        if not questions:
            return []
        functions = load_tools(self.model.data.tools).functions
        return answers_with_tools(questions, functions, self.tool_rounds, self._answer_once)

    def _answer_once(self, questions: list[Question]) -> list[Answer]:
        """Return an answer to each question. If tools' results have filled the context, that is empty and truncated."""
        model = self.model
        questions = [model.with_tokens(question) for question in questions]
        answerable = [question for question in questions if model.has_room_for_answer(question)]
        answers = iter(model.answer(model.queries(answerable)))
        no_room = Answer("", "", is_cut=True)
        return [next(answers) if model.has_room_for_answer(question) else no_room for question in questions]

    def _score(self, answers: list[Answer]) -> list[dict[str, float]]:
        if self.scoring is None:
            return [{} for _ in answers]
        self.scoring.use_journal(self.model.journal)
        return self.scoring.scores(answers)

    def _result_of_answer(self, question: Question, answer: Answer) -> Result:
        """Return the entries of a result that show a question and its answer, and say whether a choice is right."""
        result: Result = {"prompt": question.prompt, "reference": question.right_answer}
        if question.calls:
            result["expects_call"] = True
        if question.choices or question.tools:
            tool_names = [tool.get("function", tool).get("name") for tool in question.tools or ()]
            result["offered"] = {"choices": list(question.choices), "tools": tool_names}
        result |= answer.to_json()
        if isinstance(self.evaluator, ChoiceEvaluator) and not answer.missing:
            result |= self.evaluator.judge(question, answer)
        return result

    # Adding up.

    def metrics(self, results: list[Result]) -> dict[str, Estimate]:
        """Return the evaluator's metrics, the macro-F1 if the answers are labels, and each scorer's mean."""
        metrics = self._own_metrics(last_turns(results))
        for name in self._scorer_metrics:
            if scored(name, results):
                metrics[name] = estimate(name, results, self.seed)
        return metrics

    def differences(
        self, results: list[Result], other: "Measurement", other_results: list[Result]
    ) -> dict[str, Estimate]:
        """Return each metric minus another model's, on the rows that both have results for."""
        differences = {}
        ours, theirs = on_common_rows(last_turns(results), last_turns(other_results))
        if ours:
            their_metrics = other._own_metrics(theirs)
            for name, own in self._own_metrics(ours).items():
                if name in their_metrics and len(own.pulls) == len(their_metrics[name].pulls):
                    differences[name] = own.minus(their_metrics[name], self.seed)

        for name in self._scorer_metrics:  # A scorer may not apply to every answer.
            difference = paired_difference(name, results, other_results, self.seed)
            if difference:
                differences[name] = difference
        return differences

    def with_labels(self, results: list[Result]) -> list[Result]:
        """Return the results whose answers may be labels. A question's own choices and tool calls are none."""
        has_own_choices = isinstance(self.evaluator, ChoiceEvaluator) and not isinstance(self.evaluator, LabelEvaluator)
        has_tool_calls = any("expects_call" in result or expected_calls.SCORER in result for result in results)
        if has_own_choices or has_tool_calls:
            return []
        return may_have_labels(results)

    @property
    def _scorer_metrics(self) -> list[str]:
        return self.scoring.metrics if self.scoring else []

    def _own_metrics(self, results: list[Result]) -> dict[str, Estimate]:
        """Return the metrics that need no scorer."""
        metrics = self.evaluator.metrics(results, self.seed)
        answered = self.with_labels(results)
        label_pairs = labelled(column(answered, "answer"), column(answered, "reference"), self.labels)
        if label_pairs:
            metrics["macro_f1"] = macro_f1(label_pairs, column(answered, "prompt_key"))
        return metrics
