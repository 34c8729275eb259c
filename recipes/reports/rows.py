"""Turn a comparison's results into the JSON from which the page's script shows the rows and the confusion matrix.

    {"name": "test.csv", "metric": "accuracy", "models": ["base", "run"], "total": 3080, ...,
     "rows": [{"location": "test.csv, line 2", "position": 0, "prompt": [0, 1], "reference": [2],
               "cells": [{"answer": [3], "score": 0.0, "rank": 17, "labels": {"answer": ["bug", "billing"]}}, ...]}]}

The lists of numbers refer to `Turns`. A row has a cell for each model, which is null if the model lacks that row. The
script only filters and shows: every score, and every row's rank among a model's worst, is worked out here.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

from recipes.evaluation.metrics import (
    Result,
    direction,
    finite_or_none,
    one_means_right,
    row_score,
    scorer_metrics,
    worst_first,
)
from recipes.evaluation.stored import Comparison
from recipes.reports.classifier import Classified
from recipes.reports.privacy import public_message, public_name
from recipes.reports.turns import Turns

DEFAULT_MAX_ROWS = 20_000
DEFAULT_MAX_MEGABYTES = 20
_BYTES_OF_A_CELL = 100  # without its turns
# A row's scores of preferences, each with the words that explain it on the page.
_PREFERENCE_SCORES = {
    "margin": "margin for the chosen answer",
    "chosen_score": "chosen answer's score",
    "rejected_score": "rejected answer's score",
    "gain": "log-probability gained over its reference model",
}

_RowKey = tuple[str, bool, int]  # a location, whether it is a chat's earlier turn, and which of that row's results


def rows_as_json(
    comparison: Comparison, classified: dict[str, Classified], turns: Turns, max_rows: int | None
) -> dict[str, Any]:
    """Return one data set's JSON, and add its texts to `turns`. If it has too many rows, the worst are kept.

    With None as `max_rows`, the default limits on the number and the size of the rows apply.
    """
    metric = comparison.metric or ""
    models = list(comparison.entries)
    results = {model: _by_row_key(comparison.results.get(model, [])) for model in models}
    ranks = {model: _ranks(metric, by_key) for model, by_key in results.items()}
    all_keys = dict.fromkeys(key for by_key in results.values() for key in by_key)
    positions = {key: position for position, key in enumerate(all_keys)}
    scorers = {model: scorer_metrics(entry) for model, entry in comparison.entries.items()}

    rows: list[dict[str, Any]] = []
    size_before = turns.size
    for key in sorted(_worst_of_each_model_in_turn(ranks), key=partial(_is_right_for_all, metric, results)):
        size = turns.size - size_before + len(rows) * len(models) * _BYTES_OF_A_CELL
        if _is_full(len(rows), size, max_rows):
            break
        # The last model is usually the fine-tuned one, whose prompt is the one to show if they differ.
        shown = next(results[model][key] for model in reversed(models) if key in results[model])
        row: dict[str, Any] = _row(shown, turns) | {"position": positions[key], "cells": []}
        for model in models:
            result = results[model].get(key)
            cell = None
            if result is not None:
                cell = _cell(result, metric, scorers[model], row["prompt"], turns) | {"rank": ranks[model][key]}
                if model in classified and id(result) in classified[model].pairs_by_result:
                    cell["labels"] = classified[model].pairs_by_result[id(result)]
            row["cells"].append(cell)
        rows.append(row)

    all_results = [result for by_key in results.values() for result in by_key.values()]
    return {
        "name": comparison.name,
        "metric": metric,
        "direction": direction(metric),
        "hasRightAndWrong": bool(metric) and one_means_right(metric, all_results),
        "models": models,
        "modelToShow": comparison.ranked(models[1:] or models)[0] if metric else models[-1],
        "total": len(positions),
        "rows": rows,
        "confusions": [_confusions(classified.get(model)) for model in models],
    }


def _by_row_key(results: list[Result]) -> dict[_RowKey, Result]:
    """Return a model's results under keys by which another model's results for the same prompts are found."""
    by_key = {}
    seen: Counter[tuple[str, bool]] = Counter()
    for result in results:
        kind = (result["row"], "is_earlier_turn" in result)
        by_key[(*kind, seen[kind])] = result
        seen[kind] += 1
    return by_key


def _ranks(metric: str, results: dict[_RowKey, Result]) -> dict[_RowKey, int]:
    """Return the rank of each of a model's rows, in that order. Its worst row has the rank 0."""
    sort_key = partial(worst_first, metric)
    ordered = sorted(results, key=lambda key: sort_key(results[key]))
    return {key: rank for rank, key in enumerate(ordered)}


def _worst_of_each_model_in_turn(ranks: dict[str, dict[_RowKey, int]]) -> Iterator[_RowKey]:
    """Yield every row once: each model's worst, then each model's second worst, and so on."""
    keys = (key for keys_of_rank in zip_longest(*reversed(ranks.values())) for key in keys_of_rank if key)
    yield from dict.fromkeys(keys)


def _is_right_for_all(metric: str, results: dict[str, dict[_RowKey, Result]], key: _RowKey) -> bool:
    return all(key in by_key and row_score(metric, by_key[key]) == 1 for by_key in results.values())


def _is_full(row_count: int, size: int, max_rows: int | None) -> bool:
    if max_rows is not None:
        return row_count >= max_rows
    return row_count >= DEFAULT_MAX_ROWS or size >= DEFAULT_MAX_MEGABYTES * 1e6


def _row(result: Result, turns: Turns) -> dict[str, Any]:
    """Return what all models have in common in a row."""
    location = public_name(result["row"])
    row = {
        "location": f"{location} (an earlier turn)" if "is_earlier_turn" in result else location,
        "prompt": _prompt(result, turns),
        "reference": turns.of_reference(result),
    }
    optional = {
        "rejected": turns.of_completion(result.get("texts", {}).get("rejected")),
        "isLabelledBad": not result.get("label", True),
        **result.get("offered", {}),
    }
    return row | {name: value for name, value in optional.items() if value}


def _prompt(result: Result, turns: Turns) -> list[int]:
    texts = result.get("texts", {})
    return turns.of_prompt(result.get("prompt") or texts.get("prompt") or texts.get("text"))


def _cell(result: Result, metric: str, scorers: list[str], row_prompt: list[int], turns: Turns) -> dict[str, Any]:
    """Return one model's answer and scores in a row."""
    cell: dict[str, Any] = {"answer": turns.of_answer(result), "score": _for_json(row_score(metric, result))}
    if result.get("probability") is not None:
        cell["probability"] = _for_json(result["probability"])
    prompt = _prompt(result, turns)
    if prompt != row_prompt:
        cell["prompt"] = prompt
    notes = _notes(result) + _other_scores(result, metric, scorers)
    if notes:
        cell["notes"] = notes
    return cell


def _notes(result: Result) -> list[str]:
    notes = []
    if "missing" in result:
        notes.append(f"no answer: {public_message(result['missing'])}")
    if result.get("cut"):
        notes.append("truncated at the length limit")
    if "unreadable_call" in result:
        notes.append("has a tool call that can't be parsed")
    if "rejected_log_prob" in result:
        side = "chosen" if row_score("chosen_is_likelier", result) else "rejected"
        notes.append(f"finds the {side} answer likelier")
    if "unsure_label" in result:
        notes.append(f"left unlabelled; the likeliest label is {result['unsure_label']}")
    return notes


def _other_scores(result: Result, main_metric: str, scorers: list[str]) -> list[str]:
    """Return a row's other scores as text. A part of a score, such as one JSON field's, is listed only if it is bad."""
    texts = []
    for name in (*scorers, *_PREFERENCE_SCORES):
        if name == main_metric or name not in result:
            continue
        is_good_part = "/" in name and result[name] == (1 if direction(name) > 0 else 0)
        if not is_good_part:
            texts.append(f"{_PREFERENCE_SCORES.get(name, name)} {result[name]:.3g}")
    return texts


def _confusions(classified: Classified | None) -> dict[str, list[list[Any]]]:
    """Return [right label, given label, rows] for each pair that occurs, by report."""
    counts = classified.counts if classified else {}
    return {report: [[*pair, rows] for pair, rows in pairs.items()] for report, pairs in counts.items()}


def _for_json(value: float | None) -> float | None:
    """Return a number without the digits that the page never shows, or None if JSON can't hold it."""
    if finite_or_none(value) is None:
        return None
    return float(f"{value:.7g}")
