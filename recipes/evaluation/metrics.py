"""What a metric means for single rows, which way is better, and which metric is an evaluation's main one.

`evaluate` and `report` both work these out here, from results as evaluation_rows.jsonl stores them. So this module
imports no heavy library.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from recipes.evaluation import intervals
from recipes.evaluation.intervals import Estimate

Result = dict[str, Any]  # all that was measured on one record, as a line of evaluation_rows.jsonl has it
Entry = dict[str, Any]  # what evaluation.json stores about one model on one data set
StoredEstimate = Mapping[str, Any]  # the "value", "low" and "high" of an `Estimate`

# Without a scorer, the main metric is the first of these that all models have.
_MAIN_METRICS = ("accuracy", "choice_accuracy", "preference_accuracy", "chosen_is_likelier", "margin", "perplexity")
# The metrics that `evaluate` computes by itself. Any other metric is a scorer's.
OWN_METRICS = (
    *_MAIN_METRICS, "token_accuracy", "entropy", "chosen_is_longer", "desirable_gain", "undesirable_gain", "labelled",
    "accuracy_if_labelled", "choice_accuracy_norm", "macro_f1",
)  # fmt: skip
_LOWER_IS_BETTER = ("perplexity", "undesirable_gain")
_NEITHER_IS_BETTER = ("entropy", "chosen_is_longer", "labelled")
_START_OF_ERROR_RATES = "tool_call_match/"
_LARGEST_LOSS = 700  # The exponential of a larger number doesn't fit into a float.


def main_metric(entries: Iterable[Entry]) -> str | None:
    """Return the metric by which these models are compared: the first scorer's, or else the most telling other one.

    Return None if the models have no such metric in common.
    """
    first, *others = entries
    shared = [name for name in first["metrics"] if all(name in entry["metrics"] for entry in others)]
    scorers = [name for name in scorer_metrics(first) if name in shared]
    own = [name for name in _MAIN_METRICS if name in shared]
    return next(iter(scorers + own), None)


def scorer_metrics(entry: Entry) -> list[str]:
    """Return the names of the metrics that came from --metrics, such as exact_match, in the order of that flag.

    The others, such as perplexity, are those that `evaluate` computes by itself.
    """
    named_scorers = entry.get("scorers", ())  # A user's scorer may be called "accuracy".
    return [name for name in entry["metrics"] if name not in OWN_METRICS or name in named_scorers]


def definition_of(metric: str, entry: Entry) -> str | None:
    """Return a hash of the scorer or the reference model that gives a metric its meaning, or None if it has neither."""
    if metric in ("preference_accuracy", "margin"):
        return entry.get("reference_digest")
    return entry.get("scorers", {}).get(metric)


def direction(metric: str) -> int:
    """Return 1 if a higher value of the metric is better, -1 if a lower one is, and 0 if it only describes."""
    if metric in _NEITHER_IS_BETTER:
        return 0
    if metric in _LOWER_IS_BETTER or metric.startswith(_START_OF_ERROR_RATES):
        return -1
    return 1


def finite_or_none(value: object) -> float | None:
    """Return a finite number as it is, and None for anything else. JSON and charts have no NaN or infinity."""
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    return None


def is_beyond_chance(difference: StoredEstimate) -> bool:
    """Return whether a difference has an interval, and that leaves out 0."""
    return difference["low"] is not None and not difference["low"] <= 0 <= difference["high"]


def is_clearly_worse(metric: str, difference: StoredEstimate) -> bool:
    """Return whether a difference in a metric is a change for the worse, beyond chance."""
    return is_beyond_chance(difference) and direction(metric) * difference["value"] < 0


# Choosing results.


def column(results: Sequence[Result], name: str) -> list[Any]:
    return [result[name] for result in results]


def without_missing(results: list[Result]) -> list[Result]:
    """Return the results of the rows that count. A row that got no answer is neither right nor wrong."""
    return [result for result in results if "missing" not in result]


def last_turns(results: list[Result]) -> list[Result]:
    """Return the results of the rows themselves, without those of their chats' earlier turns."""
    return [result for result in results if "is_earlier_turn" not in result]


def on_common_rows(first: list[Result], second: list[Result]) -> tuple[list[Result], list[Result]]:
    """Return both models' results for the rows that both have.

    Both get the second's prompt keys, since a row has another key in another model's prompt format.
    """
    first_rows = set(column(first, "row"))
    key_by_row = {result["row"]: result["prompt_key"] for result in second if result["row"] in first_rows}

    def rekeyed(results: list[Result]) -> list[Result]:
        return [result | {"prompt_key": key_by_row[result["row"]]} for result in results if result["row"] in key_by_row]

    return rekeyed(first), rekeyed(second)


def scored(metric: str, results: list[Result]) -> list[Result]:
    """Return the results to which a metric applies."""
    return [result for result in results if row_score(metric, result) is not None]


# Single rows. These functions take a scorer's metric, or one that can be the main metric.


def row_score(metric: str, result: Result) -> float | None:
    """Return a metric's value on one row, or None if it doesn't apply to that row."""
    if "missing" in result:
        return None
    if metric == "perplexity":
        is_labelled_bad = not result.get("label", True)
        if is_labelled_bad or "log_prob" not in result:
            return None
        loss = -result["log_prob"] / max(result["tokens"], 1)
        return math.exp(min(loss, _LARGEST_LOSS))
    if metric == "preference_accuracy" and "margin" in result:
        return float(result["margin"] > 0)
    if metric == "chosen_is_likelier" and "rejected_log_prob" in result:
        return float(result["log_prob"] > result["rejected_log_prob"])
    if metric == "margin" and "gain" in result:
        return result["gain"] if result["label"] else -result["gain"]
    return float(result[metric]) if metric in result else None


def one_means_right(metric: str, results: Iterable[Result]) -> bool:
    """Return whether all scores lie between 0 and 1. A row with a score below 1 then counts as wrong."""
    if metric in ("perplexity", "margin"):
        return False
    scores = (row_score(metric, result) for result in results)
    return all(0 <= score <= 1 for score in scores if score is not None)


def worst_first(metric: str, result: Result) -> tuple[float, float]:
    """Return a sort key that puts the worst score first, and among equal scores the most confident mistake."""
    score = row_score(metric, result)
    if score is None:
        return math.inf, 0.0
    confidence = _confidence(metric, result)
    return direction(metric) * score, confidence if score == 1 else -confidence


def _confidence(metric: str, result: Result) -> float:
    """Return a number that is higher the surer a model was of its answer or its preference, or 0 if that is unknown."""
    if metric == "preference_accuracy":
        return abs(result["margin"])
    if metric == "chosen_is_likelier":
        return abs(result["log_prob"] - result["rejected_log_prob"])
    return result.get("probability") or 0.0


# Adding up.


def estimate(metric: str, results: list[Result], seed: int) -> Estimate:
    """Return a metric's value over the results to which it applies, with its interval over prompts."""
    results = scored(metric, results)
    prompts = column(results, "prompt_key")
    if metric == "perplexity":
        losses = [-log_prob for log_prob in column(results, "log_prob")]
        return intervals.perplexity(losses, column(results, "tokens"), prompts, seed)
    if metric == "margin" and "gain" in results[0]:
        return _gain_of_good_minus_bad(results, seed)
    return intervals.mean([row_score(metric, result) or 0.0 for result in results], prompts, seed)


def paired_difference(metric: str, results: list[Result], other_results: list[Result], seed: int) -> Estimate | None:
    """Return a metric minus another model's, on the rows that it applies to for both. None if there are none."""
    ours, theirs = on_common_rows(scored(metric, results), scored(metric, other_results))
    if not ours:
        return None
    return estimate(metric, ours, seed).minus(estimate(metric, theirs, seed), seed)


def have_same_tokens(results: list[Result], other_results: list[Result]) -> bool:
    """Return whether two models were scored on equally many tokens in each row, as comparing perplexities needs."""
    ours, theirs = on_common_rows(scored("perplexity", results), scored("perplexity", other_results))
    return column(ours, "tokens") == column(theirs, "tokens")


def _gain_of_good_minus_bad(results: list[Result], seed: int) -> Estimate:
    """Return the mean gain of the good answers minus that of the bad ones."""
    gains = np.array(column(results, "gain"))
    is_good = np.array(column(results, "label"), float)
    is_bad = 1 - is_good

    def difference(good_gain: np.ndarray, good: np.ndarray, bad_gain: np.ndarray, bad: np.ndarray) -> np.ndarray:
        return good_gain / good - bad_gain / bad

    summands = [values.tolist() for values in (gains * is_good, is_good, gains * is_bad, is_bad)]
    return intervals.estimate(difference, summands, column(results, "prompt_key"), seed)
