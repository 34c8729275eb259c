"""What `evaluate` measures on each kind of row, apart from any scorers.

An evaluator names the format that its rows are read in, makes a result of each row, and adds the results up to metrics.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format
from recipes.data.formats.documents import Documents
from recipes.data.formats.labelled import DESIRABLE, UNDESIRABLE, Labelled
from recipes.data.formats.pairs import Pairs, ScoredPairs
from recipes.data.formats.prompts import Prompts
from recipes.data.types import BadRow, Example, Record
from recipes.evaluation import intervals
from recipes.evaluation.intervals import Estimate
from recipes.evaluation.metrics import Result, column, estimate

Scores = Sequence[dict[str, float]]  # a model's scores of each of a record's sequences


class Evaluator:
    """Measures how likely the model finds the tokens of each row's answer."""

    format: ClassVar[type[Format]] = Answers
    uses_reference = False  # True if it compares the model with a reference model.

    def matches_rows(self, first_rows: list[Example]) -> bool:
        """Return whether this evaluator suits data whose first rows came out like this in its format."""
        return any(not example.problem for example in first_rows)

    def measure(self, record: Record, scores: Scores, reference_scores: Scores) -> Result:
        """Return a record's result. `reference_scores` is empty if there is no reference model."""
        return scores[0]

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        """Return each metric with its interval. `seed` is for the intervals that are bootstrapped."""
        tokens = column(results, "tokens")
        prompts = column(results, "prompt_key")
        return {
            "perplexity": estimate("perplexity", results, seed),
            "token_accuracy": intervals.share(np.divide, [column(results, "correct_tokens"), tokens], prompts),
            "entropy": intervals.ratio(column(results, "entropy"), tokens, prompts, seed).within(0.0),
        }


class DocumentEvaluator(Evaluator):
    """Measures how likely the model finds all tokens of plain documents."""

    format = Documents

    def matches_rows(self, first_rows: list[Example]) -> bool:
        usable = [example for example in first_rows if not example.problem]
        return bool(usable) and "text" in usable[0].row


class PromptEvaluator(Evaluator):
    """Measures nothing by itself. Rows that have a prompt and no answer are measured by scorers alone."""

    format = Prompts

    def matches_rows(self, first_rows: list[Example]) -> bool:
        has_answers = any(example.reference or example.expected_tool_calls for example in first_rows)
        has_bad_rows = any(isinstance(example.problem, BadRow) for example in first_rows)
        return super().matches_rows(first_rows) and not (has_answers or has_bad_rows)

    def measure(self, record: Record, scores: Scores, reference_scores: Scores) -> Result:
        return {}

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        return {}


class PairEvaluator(Evaluator):
    """Measures whether a language model prefers the chosen answer of each pair."""

    format = Pairs
    uses_reference = True

    def measure(self, record: Record, scores: Scores, reference_scores: Scores) -> Result:
        chosen, rejected = column(scores, "log_prob")
        result = {"chosen_is_longer": _chosen_is_longer(record), **scores[0], "rejected_log_prob": rejected}
        if reference_scores:
            chosen_before, rejected_before = column(reference_scores, "log_prob")
            result["reference_log_prob"] = chosen_before
            result["reference_rejected_log_prob"] = rejected_before
            # This is how much more the model prefers the chosen answer than its reference does.
            result["margin"] = (chosen - chosen_before) - (rejected - rejected_before)
        return result

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        metrics = super().metrics(results, seed)
        metrics["chosen_is_likelier"] = estimate("chosen_is_likelier", results, seed)
        return metrics | _preference_metrics(results, seed)


class RewardModelEvaluator(Evaluator):
    """Measures whether a reward model gives the chosen answer of each pair the higher score."""

    format = ScoredPairs

    def measure(self, record: Record, scores: Scores, reference_scores: Scores) -> Result:
        chosen, rejected = column(scores, "score")
        return {
            "chosen_is_longer": _chosen_is_longer(record),
            "chosen_score": chosen,
            "rejected_score": rejected,
            "margin": chosen - rejected,
        }

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        return _preference_metrics(results, seed)


class ThumbsEvaluator(Evaluator):
    """Measures whether a model has made the answers labelled good likelier, and those labelled bad less likely."""

    format = Labelled
    uses_reference = True

    def matches_rows(self, first_rows: list[Example]) -> bool:
        # This format reads pairs too, but `PairEvaluator` measures those better.
        return any("label" in example.annotations for example in first_rows)

    def measure(self, record: Record, scores: Scores, reference_scores: Scores) -> Result:
        result = {"label": record["label"], **scores[0]}
        if reference_scores:
            result["reference_log_prob"] = reference_scores[0]["log_prob"]
            result["gain"] = result["log_prob"] - result["reference_log_prob"]
        return result

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        good = [result for result in results if result["label"]]
        bad = [result for result in results if not result["label"]]
        metrics = super().metrics(good, seed) if good else {}
        has_reference = "gain" in results[0]
        if has_reference and good:
            metrics[f"{DESIRABLE}_gain"] = estimate("gain", good, seed)
        if has_reference and bad:
            metrics[f"{UNDESIRABLE}_gain"] = estimate("gain", bad, seed)
        if has_reference and good and bad:
            metrics["margin"] = estimate("margin", results, seed)
        return metrics


def _chosen_is_longer(record: Record) -> float:
    """Return 1 if a pair's chosen answer has more tokens, 0 if it has fewer, and 0.5 for a tie."""
    return float(np.heaviside(len(record["chosen_ids"]) - len(record["rejected_ids"]), 0.5))


def _preference_metrics(results: list[Result], seed: int) -> dict[str, Estimate]:
    """Return how often the margin is positive, the mean margin, and how often the chosen answer is the longer one."""
    metrics = {}
    if "margin" in results[0]:
        metrics["preference_accuracy"] = estimate("preference_accuracy", results, seed)
        metrics["margin"] = estimate("margin", results, seed)
    metrics["chosen_is_longer"] = estimate("chosen_is_longer", results, seed)
    return metrics
