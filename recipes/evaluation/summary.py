"""What `evaluate` prints: a look at each model's answers, and at the end the tables that compare the models."""

from typing import Any

from recipes.data.rows import expected_calls
from recipes.data.tools import load_tools
from recipes.evaluation.choice_evaluators import ChoiceEvaluator
from recipes.evaluation.evaluators import Result, column, without_missing
from recipes.evaluation.intervals import LEAST_PROMPTS
from recipes.evaluation.labels import describe_labels, label_reports
from recipes.evaluation.measure import Measurement, last_turns
from trainers.runtime.console import gist, notice, say, table

Entry = dict[str, Any]  # what evaluation.json stores about one model

_WORST_ROWS_SHOWN = 3
# The counts under the table of metrics, by their keys in an entry.
_COUNT_TITLES = {
    "prompts": "prompts",
    "answers_missing": "left out, as they got no answer",
    "answers_cut": "answers cut at --max_new_tokens",
    "answers_empty": "empty answers",
}


# One model's answers.


def look_at_answers(measurement: Measurement, results: list[Result]) -> Entry:
    """Print a model's worst rows and its results by label. Return the counts and reports for its entry."""
    name = measurement.model.name
    missing_count = sum("missing" in result for result in results)
    results = without_missing(results)
    answered = [result for result in results if "answer" in result]
    if not answered:
        return {}

    metrics = measurement.scoring.metrics if measurement.scoring else []
    if metrics:
        _show_worst_rows(name, answered, metrics[0])
    elif isinstance(measurement.evaluator, ChoiceEvaluator):
        _show_worst_rows(name, answered, measurement.evaluator.accuracy_name)
    entry: Entry = {
        "answers_missing": missing_count,
        "answers_cut": sum("cut" in result for result in answered),
        "answers_empty": sum(_is_empty(result) for result in answered),
        "unscored": _count_unscored(answered, metrics),
    }

    scored_on_calls = [result for result in answered if expected_calls.SCORER in result]
    if scored_on_calls:
        entry["never_calling"] = _show_score_of_never_calling(name, scored_on_calls)
    elif not measurement.tool_rounds:
        _suggest_running_tools(measurement, answered)

    reports = _show_labels(measurement, results)
    if reports:
        entry["labels"] = reports
    return entry


def _is_empty(result: Result) -> bool:
    return not (result["answer"].strip() or "tool_calls" in result or "unsure_label" in result)


def _count_unscored(answered: list[Result], metrics: list[str]) -> dict[str, int]:
    """Return, for each scorer, how many answers it gave no score."""
    counts = {}
    for metric in metrics:
        if "/" in metric:  # This is one part of a scorer's result, such as one JSON field's accuracy.
            continue
        if metric == expected_calls.SCORER:  # This one scores only the turns where a tool could be called.
            counts[metric] = 0
        else:
            counts[metric] = sum(metric not in result for result in last_turns(answered))
    return counts


def _show_worst_rows(name: str, answered: list[Result], metric: str) -> None:
    scored = [result for result in answered if metric in result]
    scored.sort(key=lambda result: result[metric])
    worst = scored[:_WORST_ROWS_SHOWN]
    one_means_right = all(result[metric] <= 1 for result in scored)
    if one_means_right:
        worst = [result for result in worst if result[metric] != 1]
    if not worst:
        return

    say(f"\n{name}: the worst rows by {metric}")
    for result in worst:
        say(f"  {result['row']} ({result[metric]:.3g})")
        for part in ("prompt", "reference", "answer"):
            say(f"    {part:10} {gist(result[part])}")
        for call in result.get("tool_calls", ()):
            call_text = f"{call['function']['name']} {call['function']['arguments']}"
            say(f"    {'call':10} {gist(call_text)}")


def _show_score_of_never_calling(name: str, scored: list[Result]) -> float:
    """Print and return the score of a model that never calls a tool, which is the baseline to beat."""
    score = sum("expects_call" not in result for result in scored) / len(scored)
    say(f"\n{name}: {expected_calls.SCORER} is over {len(scored):,} turns. Never calling a tool gets {score:.3f}.")
    return score


def _suggest_running_tools(measurement: Measurement, answered: list[Result]) -> None:
    """Name the flag that runs tools, if some answers are calls where text was expected, and the tools can be run."""
    count = sum("tool_calls" in result and "expects_call" not in result for result in answered)
    if count and load_tools(measurement.model.data.tools).functions:
        notice(f"{count:,} answers are tool calls; with --max_tool_calling_iterations 5 they are run and answered")


def _show_labels(measurement: Measurement, results: list[Result]) -> dict[str, Any]:
    """Print and return the reports by label. There are none unless the task is a classification."""
    rows = measurement.with_labels(results)
    probabilities = [result.get("probability") for result in rows]
    likeliest_labels = [result.get("unsure_label") or result["answer"] for result in rows]
    reports = label_reports(
        column(rows, "answer"), column(rows, "reference"), measurement.labels, probabilities, likeliest_labels
    )
    if reports:
        say(f"\n{measurement.model.name}: by label\n{describe_labels(reports)}")
    return reports


# The closing tables.


def tables(models: dict[str, Entry]) -> str:
    """Return a table of the models' metrics, a table of their differences from the first model, and a legend."""
    first, *others = models
    parts = [table([*_metric_rows(models, "metrics"), *_count_rows(list(models.values()))])]
    if any(models[name]["difference_from_first"] for name in others):
        differences = differences_table({name: models[name]["difference_from_first"] for name in others})
        parts.append(f"The difference from {first}, on the same rows:\n{differences}")
    parts.append(_legend(list(models.values())))
    return "\n\n".join(parts)


def differences_table(differences_by_model: dict[str, dict[str, Any]]) -> str:
    """Return a table with a column for each model, of its metrics' signed differences from some other model."""
    entries = {name: {"differences": differences} for name, differences in differences_by_model.items()}
    return table(_metric_rows(entries, "differences", sign="+"))


def _metric_rows(models: dict[str, Entry], key: str, sign: str = "") -> list[list[str]]:
    """Return a header, and a row for each metric under `key` in the entries. `sign` is "+" to show every sign."""
    metrics = dict.fromkeys(metric for entry in models.values() for metric in entry[key])
    rows = [["", *models]]
    for metric in metrics:
        cells = [_format_estimate(entry[key].get(metric), sign) for entry in models.values()]
        rows.append([metric, *cells])
    return rows


def _format_estimate(estimate: dict[str, float | None] | None, sign: str) -> str:
    if not estimate:
        return "-"
    value = f"{estimate['value']:{sign}.3f}"
    if estimate["low"] is None:
        return value
    return f"{value} [{estimate['low']:{sign}.3f}, {estimate['high']:{sign}.3f}]"


def _count_rows(entries: list[Entry]) -> list[list[str]]:
    """Return a row for each count, unless it is 0 for every model."""
    counts_by_title = {}
    for key, title in _COUNT_TITLES.items():
        counts_by_title[title] = [entry.get(key, 0) for entry in entries]
    for metric in entries[0].get("unscored", ()):
        counts_by_title[f"answers without a {metric} score"] = [entry["unscored"][metric] for entry in entries]

    rows = []
    for title, counts in counts_by_title.items():
        if any(counts):
            rows.append([title, *(f"{count:,}" for count in counts)])
    return rows


def _legend(entries: list[Entry]) -> str:
    """Return what the brackets mean, and why some figures have none, as far as either occurs."""
    estimates = []
    for entry in entries:
        estimates += entry.get("metrics", {}).values()
        estimates += entry.get("difference_from_first", {}).values()

    legend = ""
    if any(estimate["low"] is not None for estimate in estimates):
        legend += "In brackets, 95% intervals over prompts. "
    if any(estimate["low"] is None for estimate in estimates):
        legend += (
            f"A figure has no interval if it is from fewer than {LEAST_PROMPTS} prompts, or if every prompt has the "
            "same value. "
        )
    return legend
