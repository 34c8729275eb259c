"""Lay out the metrics for the page: each model's value and its difference from the baseline, with intervals drawn."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from recipes.evaluation.labels import WHOLE_ANSWER
from recipes.evaluation.metrics import StoredEstimate, direction, finite_or_none, is_beyond_chance, main_metric
from recipes.evaluation.stored import Comparison
from recipes.reports.findings import Sweep
from trainers.runtime.console import format_estimate

_MARGIN_PERCENT = 4  # of a bar's width on each side, so that a dot at the end of the scale isn't cut off
_NOT_SHARES = ("perplexity", "entropy", "margin", "desirable_gain", "undesirable_gain")
_DIRECTIONS = {1: "higher is better", -1: "lower is better", 0: ""}
# What a reader must know to interpret a model's scores, by the keys that count it in evaluation.json.
_CAVEATS = {
    "answers_missing": "rows that got no answer, and are left out",
    "answers_cut": "answers that were truncated at the length limit",
    "answers_empty": "empty answers",
}
# The main metrics whose names don't explain them to a reader who is sent the page.
_MEANINGS = {
    "perplexity": "how surprised a model is by the tokens of the right answers",
    "chosen_is_likelier": "the share of pairs in which a model finds the chosen answer likelier than the rejected one",
    "preference_accuracy": (
        "the share of pairs in which a reward model scores the chosen answer higher, or in which training has moved a "
        "model towards the chosen answer"
    ),
    "pass_rate": (
        "the share of answers that pass a program's check, on the set general: short, model-written prompts about "
        "facts, words, reading, sums and formats. A classifier that only has to classify can do without these skills"
    ),
}


class Scale(NamedTuple):
    """The range of values that a column of bars covers."""

    least: float
    most: float

    def percent(self, value: float) -> float:
        share = (value - self.least) / (self.most - self.least)
        return round(_MARGIN_PERCENT + share * (100 - 2 * _MARGIN_PERCENT), 2)


class Bar(NamedTuple):
    """An estimate as text, and as positions in percent of the bar's width. A position is None if it isn't drawn."""

    text: str
    value: float | None
    low: float | None
    high: float | None


class Line(NamedTuple):
    model: str
    score: Bar
    difference: Bar | None
    outcome: str  # "better" or "worse" if the difference is beyond chance, and otherwise ""


class MetricTable(NamedTuple):
    """All models' values of one metric on one data set."""

    data: str
    metric: str
    details: str  # such as "300 prompts, higher is better"
    baseline: str
    scale: Scale
    difference_scale: Scale
    lines: list[Line]


def main_table(comparison: Comparison) -> MetricTable | None:
    """Return the table of a comparison's main metric, or None if its models have none in common."""
    if comparison.metric is None:
        return None
    baseline, *others = comparison.entries
    differences = {
        model: comparison.difference(model, baseline) for model in others if comparison.can_compare(model, baseline)
    }
    return _table_of_comparison(comparison, comparison.metric, differences)


def other_tables(comparison: Comparison) -> list[MetricTable]:
    """Return a table for each of a comparison's other metrics, with the differences that `evaluate` has stored."""
    metrics = dict.fromkeys(metric for entry in comparison.entries.values() for metric in entry["metrics"])
    baseline, *others = comparison.entries
    tables = []
    for metric in metrics:
        if metric == comparison.metric:
            continue
        differences = {
            model: comparison.entries[model].get("difference_from_first", {}).get(metric)
            for model in others
            if comparison.can_compare(model, baseline, metric)
        }
        tables.append(_table_of_comparison(comparison, metric, differences))
    return tables


def sweep_table(sweep: Sweep) -> MetricTable:
    """Return the table of a sweep's ranking, in which the best trial is the baseline."""
    estimates = {trial["name"]: {"value": trial["score"], "low": None, "high": None} for trial in sweep.trials}
    differences = {trial["name"]: trial.get("difference_from_best") for trial in sweep.trials}
    best = sweep.trials[0]
    lead = best["score"] - sweep.trials[-1]["score"]
    better_direction = int(math.copysign(1, lead)) if lead else 0
    data = f"the sweep {sweep.folder.name}"
    return _table(data, sweep.metric, "on its eval rows", better_direction, best["name"], estimates, differences)


def meanings(comparisons: list[Comparison]) -> list[str]:
    """Return a sentence that explains each model's main metric, unless its name does."""
    metrics = [comparison.metric for comparison in comparisons]
    metrics += [main_metric([entry]) for comparison in comparisons for entry in comparison.entries.values()]
    return [f"{metric} is {meaning}." for metric, meaning in _MEANINGS.items() if metric in metrics]


def trivial_scores(comparison: Comparison) -> list[str]:
    """Return a sentence for each score that needs no model, and that a useful one must beat."""
    entry = comparison.entries[comparison.baseline]
    sentences = []
    if "never_calling" in entry:
        sentences.append(f"Never calling a tool gets {entry['never_calling']:.3f} on {comparison.name}.")
    commonest = entry.get("labels", {}).get(WHOLE_ANSWER, {}).get("commonest_label")
    if commonest:
        sentences.append(
            f"Always giving the most common label ({commonest['label']}) gets {commonest['accuracy']:.3f} on "
            f"{comparison.name}."
        )
    return sentences


def caveats(comparison: Comparison) -> list[str]:
    """Return a sentence for each model that has missing, truncated or empty answers."""
    sentences = []
    for model, entry in comparison.entries.items():
        counts = [f"{text}: {entry[key]:,}" for key, text in _CAVEATS.items() if entry.get(key)]
        if counts:
            sentences.append(f"{model} on {comparison.name}, {'; '.join(counts)}.")
    return sentences


def _table_of_comparison(
    comparison: Comparison, metric: str, differences: Mapping[str, StoredEstimate | None]
) -> MetricTable:
    estimates = {
        model: entry["metrics"][metric] for model, entry in comparison.entries.items() if metric in entry["metrics"]
    }
    counts = sorted({entry["prompts"] for entry in comparison.entries.values()})
    size = f"{counts[0]:,} prompts" if len(counts) == 1 else f"{counts[0]:,} to {counts[-1]:,} prompts"
    if "/" in metric:  # A part of a scorer's result may be over fewer rows.
        size = ""
    return _table(comparison.name, metric, size, direction(metric), comparison.baseline, estimates, differences)


def _table(
    data: str,
    metric: str,
    size: str,
    better_direction: int,
    baseline: str,
    estimates: Mapping[str, StoredEstimate],
    differences: Mapping[str, StoredEstimate | None],
) -> MetricTable:
    """Return a table whose scale is 0 to 1 for a share, and otherwise covers 0 and all intervals."""
    values = _finite_numbers(list(estimates.values()))
    is_share = metric not in _NOT_SHARES and all(0 <= value <= 1 for value in values)
    scale = Scale(0, 1) if is_share else _scale_around([0, *values])
    widest = max(map(abs, _finite_numbers([one for one in differences.values() if one])), default=0) or 1
    difference_scale = Scale(-widest, widest)

    lines = []
    for model, estimate in estimates.items():
        difference = differences.get(model)
        outcome = ""
        if difference and better_direction and is_beyond_chance(difference):
            outcome = "better" if better_direction * difference["value"] > 0 else "worse"
        difference_bar = _bar(difference, difference_scale, "+") if difference else None
        lines.append(Line(model, _bar(estimate, scale), difference_bar, outcome))
    details = ", ".join(filter(None, [size, _DIRECTIONS[better_direction]]))
    return MetricTable(data, metric, details, baseline, scale, difference_scale, lines)


def _finite_numbers(estimates: list[StoredEstimate]) -> list[float]:
    numbers = [number for estimate in estimates for number in estimate.values()]
    return [number for number in numbers if finite_or_none(number) is not None]


def _scale_around(values: list[float]) -> Scale:
    return Scale(min(values), max(values)) if min(values) < max(values) else Scale(0, 1)


def _bar(estimate: StoredEstimate, scale: Scale, sign: str = "") -> Bar:
    def position(name: str) -> float | None:
        value = finite_or_none(estimate[name])
        return None if value is None else scale.percent(value)

    return Bar(format_estimate(estimate, sign), position("value"), position("low"), position("high"))
