"""Read what `recipes evaluate` has stored, as one `Comparison` for each data set. This needs no heavy library.

    evaluation.json          {"models": {MODEL: ENTRY, ...}, "regression_sets": {NAME: {"models": {...}}, ...}, ...}
    evaluation_rows.jsonl    {"model": MODEL, "row": "test.csv, line 2", ...}, with "regression_set": NAME if it is one

Earlier releases wrote the same files with fewer entries, so every entry that they lack is optional here.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipes.config.arguments import DEFAULT_SEED
from recipes.evaluation.metrics import (
    Entry,
    Result,
    StoredEstimate,
    direction,
    have_same_tokens,
    main_metric,
    paired_difference,
)
from trainers.runtime.errors import Refusal
from trainers.runtime.files import read_versioned

SUMMARY_FILE = "evaluation.json"
ROWS_FILE = "evaluation_rows.jsonl"
REPORT_FILE = "report.html"
_METRICS_PER_TOKEN = ("perplexity", "token_accuracy", "entropy")

Evaluation = dict[str, Any]  # the content of evaluation.json, with the lines of evaluation_rows.jsonl under "rows"


@dataclass
class Comparison:
    """The results of one or more models on one data set. The first model is the baseline."""

    name: str  # the data's name, such as "test.csv"
    entries: dict[str, Entry]  # by model
    results: dict[str, list[Result]] = field(default_factory=dict)  # by model. It is empty if the rows are unknown.
    is_regression_set: bool = False
    # For each model, how many of the scored rows it was trained on. That is 0 without --keep_train_rows.
    train_rows_scored: dict[str, int] = field(default_factory=dict)
    seed: int = DEFAULT_SEED

    @property
    def baseline(self) -> str:
        return next(iter(self.entries))

    @property
    def metric(self) -> str | None:
        """The main metric, or None if the models have none in common."""
        return main_metric(self.entries.values())

    def score(self, model: str) -> StoredEstimate:
        """Return a model's main metric."""
        return self.entries[model]["metrics"][self.metric]

    def ranked(self, models: list[str]) -> list[str]:
        """Return these models with the best first, by the main metric."""
        better_direction = direction(str(self.metric))
        return sorted(models, key=lambda model: -better_direction * self.score(model)["value"])

    def difference(self, model: str, other: str) -> StoredEstimate | None:
        """Return one model's main metric minus another's, on the rows that both have. None if there are none."""
        metric = str(self.metric)
        if other == self.baseline and metric in self.entries[model].get("difference_from_first", {}):
            return self.entries[model]["difference_from_first"][metric]
        if model == self.baseline and metric in self.entries[other].get("difference_from_first", {}):
            return negated(self.entries[other]["difference_from_first"][metric])

        difference = paired_difference(metric, self.results.get(model, []), self.results.get(other, []), self.seed)
        return difference.to_json() if difference else None

    def can_compare(self, model: str, other: str, metric: str | None = None) -> bool:
        """Return False for a metric per token, if two models have different tokens. The default is the main metric."""
        if (metric or self.metric) not in _METRICS_PER_TOKEN:
            return True
        return have_same_tokens(self.results.get(model, []), self.results.get(other, []))


def read_evaluation(folder: Path) -> Evaluation:
    """Return the evaluation in a folder. Its "rows" are empty if their file has been removed."""
    summary_file = folder / SUMMARY_FILE
    try:
        summary = read_versioned(summary_file)
    except (OSError, ValueError) as error:
        raise Refusal(f"{summary_file} can't be read ({error}). Run `recipes evaluate` again.") from None
    if "models" not in summary:
        raise Refusal(f"{summary_file} has no results of models, so there is nothing to show. Name another folder.")

    rows = []
    rows_file = folder / ROWS_FILE
    lines = rows_file.read_bytes().splitlines() if rows_file.is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise Refusal(f"{rows_file}, line {number} is damaged. Run `recipes evaluate` again.") from None
    return summary | {"rows": rows}


def comparisons_in(evaluation: Evaluation) -> list[Comparison]:
    """Return a comparison for an evaluation's main data, if it had any, and then one for each regression set."""
    results: dict[str | None, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for row in evaluation["rows"]:
        result = row | {"prompt_key": int(row["prompt_key"], 16)}
        results[row.get("regression_set")][row["model"]].append(result)

    comparisons = []
    for regression_set, stored in {None: evaluation, **evaluation.get("regression_sets", {})}.items():
        entries = stored["models"]
        if not entries:
            continue
        were_train_rows_kept = not stored.get("rows_left_out")
        comparison = Comparison(
            name=regression_set or next(iter(entries.values()))["data"]["source"],
            entries=entries,
            results=dict(results[regression_set]),
            is_regression_set=regression_set is not None,
            train_rows_scored=stored.get("rows_trained_on", {}) if were_train_rows_kept else {},
            seed=evaluation.get("seed", DEFAULT_SEED),
        )
        comparisons.append(comparison)
    return comparisons


def negated(difference: StoredEstimate) -> StoredEstimate:
    """Return the difference B - A, given A - B."""
    value = 0.0 - difference["value"]  # With a plain minus sign, 0 would become -0.
    if difference["low"] is None:
        return {"value": value, "low": None, "high": None}
    return {"value": value, "low": -difference["high"], "high": -difference["low"]}
