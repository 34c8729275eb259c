"""`Scorer`: the base class of everything that gives an answer a number."""

from collections.abc import Mapping, Sequence
from typing import Any

from recipes.data.questions import Question
from recipes.inference.answers import Answer

Scores = dict[str, float]  # one answer's scores by metric. A metric that doesn't apply to the answer is left out.
Context = Mapping[str, Any]  # what a trainer passes to reward functions besides the columns
# The entries of a `Context` that are lists, with one item for each answer.
PER_ANSWER_CONTEXT = ("prompts", "completions", "completion_ids", "environments")


class Scorer:
    """A simple scorer overrides `score`. One that needs more than an answer's text overrides `__call__`."""

    name: str
    # True if every answer should get its score, so that one which got none can't be ranked against the others.
    applies_to_all = False

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        """Return the names of the metrics that the scorer reports for these questions."""
        return [self.name]

    def higher_is_better(self, metric: str) -> bool:
        """Return the direction of one of the scorer's `metrics`."""
        return True

    def identity(self) -> str:
        """Return a text that changes whenever the scores could. A run resumes only if its rewards have the same."""
        return self.name

    def imports(self) -> str:
        """Return a hash of the user's modules that the scorer imports, or "" if it imports none."""
        return ""

    def check(self, questions: Sequence[Question]) -> None:
        """Raise `Refusal` if it is clear, before any answer is generated, that these questions can't be scored."""

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        """Return the scores of each answer."""
        return [
            self.score(answer.content, without_reasoning(question.reference))
            for question, answer in zip(questions, answers, strict=True)
        ]

    def score(self, answer: str, reference: str) -> Scores:
        """Return the scores of one answer. Any reasoning has been removed from both texts."""
        raise NotImplementedError

    def finish(self) -> None:
        """Raise `RunFailure` if the scorer, having seen all rows, has failed on every one."""

    def load(self) -> None:
        """Load now whatever the first call would have to load."""

    def release(self) -> None:
        """Free the memory that scoring took."""


def without_reasoning(text: str) -> str:
    """Return an answer's text without any <think> block."""
    return Answer.from_text(text).content
