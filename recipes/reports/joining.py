"""Put the models of separate evaluations side by side, if they were measured on the same rows by the same metric."""

import math
from dataclasses import replace

from recipes.evaluation.metrics import Result, column, main_metric, row_score
from recipes.evaluation.stored import Comparison
from recipes.reports.privacy import unused_name

# A model that is measured twice gives the same scores up to rounding, which depends on the batches.
_SAME_SCORE_TOLERANCE = 1e-3


def join_comparisons(labelled: list[tuple[str, Comparison]]) -> list[Comparison]:
    """Return one comparison for each set of rows. Those with the most models come first, and regression sets last.

    Each comparison comes with the label of its evaluation.
    """
    joined: list[Comparison] = []
    for label, comparison in labelled:
        index = next((index for index, earlier in enumerate(joined) if _can_join(earlier, comparison)), None)
        if index is None:
            name = unused_name(comparison.name, [earlier.name for earlier in joined])
            joined.append(replace(comparison, name=name))
        else:
            joined[index] = _join(joined[index], comparison, label)
    return sorted(joined, key=lambda comparison: (comparison.is_regression_set, -len(comparison.entries)))


def _can_join(first: Comparison, second: Comparison) -> bool:
    digest = first.entries[first.baseline].get("rows_digest")  # Release 0.1.0 stored none.
    has_same_rows = digest is not None and digest == second.entries[second.baseline].get("rows_digest")
    if not has_same_rows or first.is_regression_set != second.is_regression_set:
        return False
    row_count = len(_locations(first))
    has_all_rows = row_count > 0 and row_count == len(_locations(second))
    metric_of_all = main_metric([*first.entries.values(), *second.entries.values()])
    return has_all_rows and metric_of_all is not None and first.metric == second.metric == metric_of_all


def _join(first: Comparison, second: Comparison, label: str) -> Comparison:
    """Return the first comparison with the second's models added. Results that both have appear once."""
    # The two may name the file differently, for example by its absolute path.
    location_in_first = dict(zip(_locations(second), _locations(first), strict=True))
    entries = dict(first.entries)
    results = dict(first.results)
    train_rows_scored = dict(first.train_rows_scored)

    has_same_baseline = False
    for model, entry in second.entries.items():
        own_results = second.results.get(model, [])
        if model in results and _are_same(str(first.metric), results[model], own_results):
            has_same_baseline |= model == second.baseline == first.baseline
            continue

        name = unused_name(f"{model} ({label})", list(entries)) if model in entries else model
        # The stored differences are from the second comparison's baseline.
        entries[name] = entry if has_same_baseline else entry | {"difference_from_first": {}}
        results[name] = [row | {"row": location_in_first.get(row["row"], row["row"])} for row in own_results]
        train_rows_scored[name] = second.train_rows_scored.get(model, 0)
    return replace(first, entries=entries, results=results, train_rows_scored=train_rows_scored)


def _locations(comparison: Comparison) -> list[str]:
    results = [result for result in comparison.results.get(comparison.baseline, []) if "is_earlier_turn" not in result]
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
