"""The scorers that need nothing but an answer and its reference."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from recipes.data.questions import Question
from recipes.data.render.tools import with_tool_support
from recipes.data.rows import expected_calls
from recipes.inference.answers import Answer
from recipes.inference.labels import LabelSet
from recipes.scoring.base import Context, Scorer, Scores, without_reasoning
from recipes.scoring.json_values import is_valid_json, json_fields, right_fields
from recipes.scoring.matching import is_exact_match
from recipes.scoring.settings import LABEL_ACCURACY
from recipes.scoring.tool_calls import ERRORS, call_error
from trainers.runtime.errors import Refusal

_MOST_FIELDS_REPORTED = 20


class ExactMatch(Scorer):
    """1 if the answer equals the reference, as `matching.py` defines that. A row without a reference gets no score."""

    name = "exact_match"

    def check(self, questions: Sequence[Question]) -> None:
        """Raise `Refusal` if no question has a right answer to compare with."""
        if not any(question.right_answer.strip() for question in questions):
            raise Refusal(
                "exact_match needs rows that have a right answer. Name its column with --answer_columns, or use "
                "another scorer."
            )

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        """Compare the tool calls where the right answer is a call, and the texts otherwise."""
        all_scores = super().__call__(questions, answers, context)
        for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
            tries_to_call_tool = answer.tool_calls or answer.has_unreadable_call
            if question.calls:
                all_scores[index] = {self.name: call_error(question, answer) is None}
            elif all_scores[index] and tries_to_call_tool:  # The right number among a call's arguments doesn't count.
                all_scores[index] = {self.name: False}
        return all_scores

    def score(self, answer: str, reference: str) -> Scores:
        """Return whether the answer matches the reference, or no score if the reference is empty."""
        if not reference.strip():
            return {}
        return {self.name: is_exact_match(answer, reference)}


class LabelAccuracy(Scorer):
    """1 if a classifier's answer is the row's label. Labels are compared as they are, and never as numbers or words."""

    name = LABEL_ACCURACY

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = LabelSet(labels)

    def score(self, answer: str, reference: str) -> Scores:
        right_label = self._labels.find(reference)
        return {self.name: right_label is not None and right_label == self._labels.find(answer)}


class ToolCallMatch(Scorer):
    """1 if the answer makes exactly the right tool calls. Each kind of error is also a metric of its own."""

    name = expected_calls.SCORER

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.tokenizer = tokenizer

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        """Return the name of the overall match, and a name for each kind of error in a tool call."""
        return [self.name, *(f"{self.name}/{error}" for error in ERRORS)]

    def higher_is_better(self, metric: str) -> bool:
        """Return True for the overall match, and False for the error rates."""
        return metric == self.name

    def check(self, questions: Sequence[Question]) -> None:
        """Raise `Refusal` if no row shows which call is right, or if the template's tool calls can't be parsed."""

        def shows_right_decision(question: Question) -> bool:
            must_not_call = bool(question.tools) and question.calls == []
            return bool(question.calls) or must_not_call

        if not any(shows_right_decision(question) for question in questions):
            raise Refusal(
                f"{self.name} needs chats that have tools and show the right calls or answers. Add such chats to the "
                "data, or use another scorer."
            )
        if self.tokenizer and not with_tool_support(self.tokenizer).response_template:
            raise Refusal(
                f"{self.name} can't parse tool calls in the format of this chat template. Serve the model and pass "
                "--base_url, or add a response_template to its tokenizer_config.json."
            )

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        """Return the scores of each answer's tool calls."""
        return [self._score_calls(question, answer) for question, answer in zip(questions, answers, strict=True)]

    def _score_calls(self, question: Question, answer: Answer) -> Scores:
        """Return whether the answer made the expected calls, and for each kind of error whether it made that one."""
        if question.calls is None:  # The row doesn't show whether a call is right here.
            return {}
        error = call_error(question, answer)
        scores: Scores = {self.name: error is None}
        return scores | {f"{self.name}/{kind}": kind == error for kind in ERRORS}


class JsonValid(Scorer):
    name = "json_valid"

    def score(self, answer: str, reference: str) -> Scores:
        """Return whether the answer is valid JSON. The reference isn't used."""
        return {self.name: is_valid_json(answer)}


class FieldAccuracy(Scorer):
    """The share of a JSON reference's fields that the answer has right. The first fields are also metrics each."""

    name = "field_accuracy"

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        """Return the name of the overall accuracy, and a name for each of the first fields in the references."""
        references = [without_reasoning(question.reference) for question in questions]
        fields = list(dict.fromkeys(field for reference in references for field in json_fields(reference)))
        return [self.name, *(f"{self.name}/{field}" for field in fields[:_MOST_FIELDS_REPORTED])]

    def check(self, questions: Sequence[Question]) -> None:
        """Raise `Refusal` if no reference is a JSON object with fields."""
        if self.metrics(questions) == [self.name]:
            raise Refusal(
                "field_accuracy needs references (the rows' right answers) that are JSON objects. For other answers, "
                "use exact_match."
            )

    def score(self, answer: str, reference: str) -> Scores:
        """Return the share of the reference's JSON fields that the answer has right, and a score for each field."""
        by_field = right_fields(answer, reference)
        if not by_field:
            return {}
        scores: Scores = {self.name: sum(by_field.values()) / len(by_field)}
        return scores | {f"{self.name}/{field}": is_right for field, is_right in by_field.items()}
