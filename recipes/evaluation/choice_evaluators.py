"""The evaluators for answers that are chosen and not written: a classifier's labels, and multiple choice."""

from collections.abc import Sequence

import numpy as np

from recipes.data.questions import Question
from recipes.data.types import Example
from recipes.evaluation import intervals
from recipes.evaluation.evaluators import PromptEvaluator
from recipes.evaluation.intervals import Estimate
from recipes.evaluation.metrics import Result, column, estimate
from recipes.inference.answers import Answer
from recipes.inference.labels import LabelSet
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

CHOICE_ACCURACY = "choice_accuracy"


class ChoiceEvaluator(PromptEvaluator):
    """Measures whether the model picks the right one of each row's own choices."""

    accuracy_name = CHOICE_ACCURACY

    def matches_rows(self, first_rows: list[Example]) -> bool:
        return any(example.choices for example in first_rows)

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse a row that has no choices, or no right answer."""
        for example in examples:
            if not example.choices:
                raise Refusal(f"{example.location} has no choices, and other rows have. Add them, or remove the row.")
            _refuse_row_without_answer(example)

    def judge(self, question: Question, answer: Answer) -> Result:
        """Return whether an answer is right. If its probabilities are known, add what follows from those."""
        right_choice = question.reference.strip()
        result: Result = {self.accuracy_name: answer.content == right_choice}
        if answer.choice and answer.choice.best_per_character is not None:
            result["choice_accuracy_norm"] = answer.choice.best_per_character == right_choice
        return result | _reference_log_prob(answer)

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        names = (self.accuracy_name, "choice_accuracy_norm")
        return {name: estimate(name, results, seed) for name in names if name in results[0]}


class LabelEvaluator(ChoiceEvaluator):
    """Measures whether the model gives each row its right label."""

    def __init__(self, accuracy_name: str, may_abstain: bool) -> None:
        """`may_abstain` says that --min_probability leaves some rows unlabelled. Set `labels` before measuring."""
        self.accuracy_name = accuracy_name
        self.labels = LabelSet([])
        self._may_abstain = may_abstain

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse rows without a right answer. Report those whose answer is no label, and refuse if all are."""
        for example in examples:
            _refuse_row_without_answer(example)
        unknown = [example for example in examples if self._label_of(example.reference) is None]
        if len(unknown) == len(examples):
            raise Refusal(
                f"No row's right answer is one of the labels. For example, that of {unknown[0].location} is not. Name "
                "the column of the labels with --label_column, or write --choices as the rows do. To evaluate a "
                'classifier on other text, pass --label_column "".'
            )
        if unknown:
            notice(
                f"In {len(unknown):,} rows, such as {unknown[0].location}, the right answer is none of the labels. "
                "They count as wrong."
            )

    def judge(self, question: Question, answer: Answer) -> Result:
        right_label = self._label_of(question.reference)
        is_right = right_label is not None and right_label == self._label_of(answer.content)
        return {self.accuracy_name: is_right} | _reference_log_prob(answer)

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        metrics = {self.accuracy_name: estimate(self.accuracy_name, results, seed)}
        if not self._may_abstain:
            return metrics

        prompts = column(results, "prompt_key")
        is_labelled = ["unsure_label" not in result for result in results]
        metrics["labelled"] = intervals.mean(is_labelled, prompts, seed)
        if any(is_labelled):
            is_right = column(results, self.accuracy_name)
            metrics["accuracy_if_labelled"] = intervals.share(np.divide, [is_right, is_labelled], prompts)
        return metrics

    def _label_of(self, text: str) -> str | None:
        """Return the label that a text is, with or without reasoning before it, or None if it is no label."""
        return self.labels.find(text) or self.labels.find(Answer.from_text(text).content)


def _refuse_row_without_answer(example: Example) -> None:
    if not example.reference.strip():
        raise Refusal(
            f"{example.location} has no right answer. Add it, or name its column with --label_column or "
            "--answer_columns."
        )


def _reference_log_prob(answer: Answer) -> Result:
    if answer.choice is None or answer.choice.reference_log_prob is None:
        return {}
    return {"reference_log_prob": answer.choice.reference_log_prob}
