"""What every scorer has, and the scorers that need no more than an answer and its reference."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from recipes.data.questions import Question
from recipes.data.render.tools import with_tool_place
from recipes.data.rows import calls
from recipes.inference.answers import Answer
from recipes.scoring.matching import is_exact_match, is_valid_json, json_fields, right_fields
from recipes.scoring.tool_calls import ERRORS, call_error
from trainers.runtime.errors import Refusal

Scores = dict[str, float]  # of one answer, by metric. One that doesn't apply to it is left out
Context = Mapping[str, Any]  # What a trainer passes to reward functions beside the columns.
PER_ANSWER_CONTEXT = ("prompts", "completions", "completion_ids", "environments")  # These are lists.
_MOST_FIELDS = 20


class Scorer:
    name: str
    applies_to_all = False  # then an answer without its score can't be compared with the others

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        return [self.name]

    def higher_is_better(self, metric: str) -> bool:
        """Return the direction of one of its `metrics`."""
        return True

    def identity(self) -> str:
        """Changes when its scores may."""
        return self.name

    def imports(self) -> str:
        """Changes with the user's modules that it imports."""
        return ""

    def check(self, questions: Sequence[Question]) -> None:
        """Raise `Refusal` for what can be seen without a model's answers."""

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        references = (Answer.from_text(question.reference).content for question in questions)
        return [self.score(answer.content, reference) for answer, reference in zip(answers, references, strict=True)]

    def score(self, answer: str, reference: str) -> Scores:
        raise NotImplementedError

    def finish(self) -> None:
        """Raise `RunFailure` if, now that it has seen all rows, it has failed on each."""

    def load(self) -> None:
        """Do now what the first call would have to."""

    def release(self) -> None:
        """Give back the memory that scoring took."""


class ExactMatch(Scorer):
    name = "exact_match"

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        found = super().__call__(questions, answers, context)
        for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
            if question.calls:
                found[index] = {self.name: not call_error(question, answer)}
            elif found[index] and (answer.tool_calls or answer.has_unreadable_call):  # its arguments are no answer
                found[index] = {self.name: False}
        return found

    def check(self, questions: Sequence[Question]) -> None:
        if not any(question.right_answer.strip() for question in questions):
            raise Refusal(
                "exact_match needs rows with a right answer. Name their column with --answer_columns, or use another "
                "scorer."
            )

    def score(self, answer: str, reference: str) -> Scores:
        return {self.name: is_exact_match(answer, reference)} if reference.strip() else {}


class ToolCallMatch(Scorer):
    """Beside it, the share of each kind of error."""

    name = calls.SCORER

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.tokenizer = tokenizer

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        return [self.name, *(f"{self.name}/{error}" for error in ERRORS)]

    def higher_is_better(self, metric: str) -> bool:
        return metric == self.name

    def check(self, questions: Sequence[Question]) -> None:
        if not any(question.calls or (question.tools and question.calls == []) for question in questions):
            raise Refusal(f"{self.name} needs chats with tools, and the calls or answers that are right. Add some.")
        if self.tokenizer and not with_tool_place(self.tokenizer).response_template:
            raise Refusal(
                f"{self.name} can't read this chat template's calls. Serve the model and give --base_url, or add a "
                "response_template to its tokenizer_config.json."
            )

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        found: list[Scores] = []
        for question, answer in zip(questions, answers, strict=True):
            error = call_error(question, answer)
            scores: Scores = {self.name: not error} | {f"{self.name}/{kind}": kind == error for kind in ERRORS}
            found.append({} if question.calls is None else scores)
        return found


class JsonValid(Scorer):
    name = "json_valid"

    def score(self, answer: str, reference: str) -> Scores:
        return {self.name: is_valid_json(answer)}


class FieldAccuracy(Scorer):
    """The share of a JSON reference's fields that are right, and each of the first fields by itself."""

    name = "field_accuracy"

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        references = (Answer.from_text(question.reference).content for question in questions)
        fields = dict.fromkeys(field for reference in references for field in json_fields(reference))
        return [self.name, *(f"{self.name}/{field}" for field in list(fields)[:_MOST_FIELDS])]

    def check(self, questions: Sequence[Question]) -> None:
        if len(self.metrics(questions)) == 1:
            raise Refusal("field_accuracy needs answers that are JSON objects. Use exact_match for others.")

    def score(self, answer: str, reference: str) -> Scores:
        right: Scores = {f"{self.name}/{field}": hit for field, hit in right_fields(answer, reference).items()}
        return {self.name: sum(right.values()) / len(right), **right} if right else {}
