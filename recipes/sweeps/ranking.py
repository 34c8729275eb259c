"""Rank a sweep's trials, and say how far that ranking can be trusted."""

import json
import math
from pathlib import Path
from typing import Any

from recipes.sweeps.grid import value_as_text
from recipes.sweeps.trials import Trial, have_same_eval_tokens
from recipes.toolkit import gist, paired_interval, table

Entry = dict[str, Any]  # a trial's entry in sweep.json. It has a "score" only if the trial finished with a finite one.


def rank(trials: list[Trial], metric: str, higher_is_better: bool) -> list[Entry]:
    """Return the trials' entries with the best first, and those without a score last."""
    # Scorers such as exact_match often give a tie, which the recipe's own metric then decides, if it is comparable.
    breaks_ties = have_same_eval_tokens(trials)
    tie_breaker = trials[0].recipe.compared_by
    tie_breaker_is_higher = trials[0].plan["metrics"].get(tie_breaker, {}).get("higher_is_better", False)

    def sort_key(entry: Entry) -> tuple[float, float]:
        score = _lowest_first(entry["score"], higher_is_better) if "score" in entry else math.inf
        tie_value = entry.get("metrics", {}).get(f"eval_{tie_breaker}", 0) if breaks_ties else 0
        return score, _lowest_first(tie_value, tie_breaker_is_higher)

    ranked = sorted(((_entry(trial, metric), trial) for trial in trials), key=lambda pair: sort_key(pair[0]))
    best_entry, best_trial = ranked[0]
    for entry, trial in ranked[1:]:
        if "score" in entry:
            interval = paired_interval(_evaluation_file(trial), _evaluation_file(best_trial), metric)
            low, high = interval or (None, None)
            entry["difference_from_best"] = {"value": entry["score"] - best_entry["score"], "low": low, "high": high}
    return [entry for entry, _ in ranked]


def as_table(entries: list[Entry], metric: str, other_metrics: list[str]) -> str:
    """Return the ranked trials as a table, followed by the errors of those that didn't finish."""
    rows = [[*entries[0]["values"], metric, "difference from the best", *other_metrics]]
    for entry in entries:
        cells = [value_as_text(value) for value in entry["values"].values()]
        if "score" in entry:
            cells += [f"{entry['score']:.4f}", _describe_difference(entry)]
            cells += [f"{entry['metrics'].get(f'eval_{name}', math.nan):.4f}" for name in other_metrics]
        else:
            cells += [entry["status"], ""]
            cells += [""] * len(other_metrics)
        rows.append(cells)
    errors = [f"{entry['name']}: {gist(entry['error'], 400)}" for entry in entries if entry["error"]]
    return "\n".join([table(rows), "", *errors])


def cautions(entries: list[Entry]) -> list[str]:
    """Return sentences that say what the ranking doesn't show, and what to try next."""
    sentences = _values_at_edge_of_grid(entries)
    differences = {entry["name"]: entry["difference_from_best"] for entry in entries[1:] if "score" in entry}
    with_interval = {name: difference for name, difference in differences.items() if difference["low"] is not None}

    too_close = [name for name, difference in with_interval.items() if difference["low"] <= 0 <= difference["high"]]
    if too_close:
        sentences.append(f"The best trial is not significantly better than {' or '.join(too_close)}.")
    if len(with_interval) < len(differences):
        sentences.append(
            "A difference without an interval may be chance. An interval needs at least 20 eval prompts, and a metric "
            "that is measured for each prompt."
        )
    if with_interval:
        sentences.append(
            "The brackets show paired 95% intervals over the eval prompts. They don't include the variation between "
            "seeds."
        )
    if differences:
        sentences.append(
            "The best score is optimistic, because the same rows were used to choose it. For a figure to quote, run "
            "`recipes evaluate` on other rows."
        )
    return sentences


def _lowest_first(value: float, higher_is_better: bool) -> float:
    """Return a sort key by which the better value comes first."""
    return -value if higher_is_better else value


def _entry(trial: Trial, metric: str) -> Entry:
    """Return a trial's entry in the ranking. It has a score only if the trial finished with a finite `metric`."""
    outcome = trial.outcome
    entry: Entry = {
        "name": trial.name,
        "values": trial.values,
        "status": outcome.get("status", "failed"),
        "error": outcome.get("error"),
    }
    if entry["status"] != "finished":
        return entry

    entry["metrics"] = json.loads((trial.folder / "all_results.json").read_bytes())
    score = entry["metrics"].get(f"eval_{metric}", math.nan)
    if math.isfinite(score):
        entry["score"] = score
    else:
        entry["status"] = "diverged"
        entry["error"] = f"Its {metric} is {score}."
    return entry


def _evaluation_file(trial: Trial) -> Path:
    """Return the file with each eval prompt's metrics, for the checkpoint that the trial kept as its model."""
    state = trial.trainer_state()
    step = state["global_step"]
    if trial.plan["settings"]["load_best_model_at_end"] and state["best_model_checkpoint"]:
        step = state["best_model_checkpoint"].rpartition("-")[2]
    return trial.folder / "evaluations" / f"step-{step}.json"


def _describe_difference(entry: Entry) -> str:
    """Return a trial's difference from the best one as table text, with its confidence interval if it has one."""
    difference = entry.get("difference_from_best")
    if not difference:
        return "best"
    if difference["low"] is None:
        return f"{difference['value']:+.4f}"
    return f"{difference['value']:+.4f} [{difference['low']:+.4f}, {difference['high']:+.4f}]"


def _values_at_edge_of_grid(entries: list[Entry]) -> list[str]:
    """Return a sentence for each numeric setting whose best value is the lowest or the highest that was tried."""
    sentences = []
    for name, best_value in entries[0]["values"].items():
        is_number = type(best_value) in (int, float)
        if name == "seed" or not is_number or best_value == 0:
            continue
        tried = {entry["values"][name] for entry in entries} - {None}
        if len(tried) > 1 and best_value in (min(tried), max(tried)):
            side = "higher" if best_value == max(tried) else "lower"
            sentences.append(f"The best {name} lies at the grid's edge. Add a {side} value, and run the sweep again.")
    return sentences
