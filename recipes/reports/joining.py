"""Put the models of separate evaluations side by side, if they were measured on the same rows by the same metric."""

import math
from collections.abc import Collection
from dataclasses import replace

from recipes.evaluation.metrics import Result, column, definition_of, last_turns, main_metric, row_score
from recipes.evaluation.stored import Comparison
from recipes.reports.privacy import unused_name

# A model that is measured twice gives the same scores up to rounding, which depends on the batches.
_SAME_SCORE_TOLERANCE = 1e-3


def join_comparisons(labelled: list[tuple[str, Comparison]], run_names: Collection[str]) -> list[Comparison]:
    """Return one comparison for each set of rows. Those with the most models come first, and regression sets last.

    Each comparison comes with the label of its evaluation. A baseline that is no run, such as a base model, is
    preferred as the baseline of all.
    """
    joined: list[Comparison] = []
    for label, comparison in sorted(labelled, key=lambda pair: pair[1].baseline in run_names):
        index = next((index for index, earlier in enumerate(joined) if _can_join(earlier, comparison)), None)
        if index is None:
            joined.append(comparison)
        else:
            joined[index] = _join(joined[index], comparison, label)
    return sorted(joined, key=lambda comparison: (comparison.is_regression_set, -len(comparison.entries)))


def _can_join(first: Comparison, second: Comparison) -> bool:
    metric = first.metric
    metric_of_all = main_metric([*first.entries.values(), *second.entries.values()])
    if metric is None or metric != second.metric or metric != metric_of_all:
        return False
    first_entry = first.entries[first.baseline]
    second_entry = second.entries[second.baseline]
    if definition_of(metric, first_entry) != definition_of(metric, second_entry):
        return False

    digest = first_entry.get("rows_digest")  # Release 0.1.0 stored none.
    has_same_rows = digest is not None and digest == second_entry.get("rows_digest")
    has_all_rows = 0 < len(_locations(first)) == len(_locations(second))
    if not (has_same_rows and has_all_rows) or first.is_regression_set != second.is_regression_set:
        return False
    # Whether a model has forgotten something shows only against its own baseline.
    return not first.is_regression_set or _have_same_baseline(first, second)


def _have_same_baseline(first: Comparison, second: Comparison) -> bool:
    baseline = first.baseline
    if baseline != second.baseline:
        return False
    return _are_same(str(first.metric), first.results[baseline], second.results[baseline])


def _join(first: Comparison, second: Comparison, label: str) -> Comparison:
    """Return the first comparison with the second's models added. Results that both have appear once."""
    # The two may name the file differently, for example by its absolute path.
    location_in_first = dict(zip(_locations(second), _locations(first), strict=True))
    entries = dict(first.entries)
    results = dict(first.results)
    train_rows_scored = dict(first.train_rows_scored)

    has_same_baseline = _have_same_baseline(first, second)
    for model, entry in second.entries.items():
        own_results = second.results.get(model, [])
        if model in results and _are_same(str(first.metric), results[model], own_results):
            continue

        name = model
        if model in entries:
            difference = "another prompt" if entry.get("has_other_prompt") else label
            name = unused_name(f"{model} ({difference})", list(entries))
        # The stored differences are from the second comparison's baseline.
        entries[name] = entry if has_same_baseline else entry | {"difference_from_first": {}}
        results[name] = [row | {"row": location_in_first.get(row["row"], row["row"])} for row in own_results]
        train_rows_scored[name] = second.train_rows_scored.get(model, 0)
    return replace(first, entries=entries, results=results, train_rows_scored=train_rows_scored)


def _locations(comparison: Comparison) -> list[str]:
    results = last_turns(comparison.results.get(comparison.baseline, []))
    return list(dict.fromkeys(column(results, "row")))


def _are_same(metric: str, results: list[Result], other_results: list[Result]) -> bool:
    """Return whether two measurements of a model have the same prompt, answer and score in every row."""
    if len(results) != len(other_results):
        return False
    for result, other in zip(results, other_results, strict=True):
        if any(result.get(name) != other.get(name) for name in ("prompt", "texts", "answer")):
            return False
        score = row_score(metric, result) or 0.0
        other_score = row_score(metric, other) or 0.0
        if not math.isclose(score, other_score, rel_tol=_SAME_SCORE_TOLERANCE, abs_tol=_SAME_SCORE_TOLERANCE):
            return False
    return True
