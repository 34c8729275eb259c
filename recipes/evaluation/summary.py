"""What `evaluate` prints: a look at each model's answers, and at the end the tables that compare the models."""

from functools import partial
from typing import Any

from recipes.data.rows import expected_calls
from recipes.data.tools import load_tools
from recipes.evaluation.choice_evaluators import ChoiceEvaluator
from recipes.evaluation.intervals import LEAST_PROMPTS
from recipes.evaluation.labels import describe_labels, label_reports, likeliest_label
from recipes.evaluation.measure import Measurement
from recipes.evaluation.metrics import (
    Entry,
    Result,
    column,
    last_turns,
    one_means_right,
    scored,
    without_missing,
    worst_first,
)
from trainers.runtime.console import format_estimate, gist, notice, say, table

_WORST_ROWS_SHOWN = 3
# The counts under the table of metrics, by their keys in an entry.
_COUNT_TITLES = {
    "prompts": "prompts",
    "answers_missing": "left out, as they got no answer",
    "answers_cut": "answers cut at --max_new_tokens",
    "answers_empty": "empty answers",
}


# One model's answers.


def look_at_answers(measurement: Measurement, results: list[Result], is_regression_set: bool) -> Entry:
    """Print a model's worst rows and its results by label. Return the counts and reports for its entry.

    A regression set's worst rows are left to the report, so that they don't bury those of the main data.
    """
    name = measurement.model.name
    missing_count = sum("missing" in result for result in results)
    results = without_missing(results)
    answered = [result for result in results if "answer" in result]
    if not answered:
        return {}

    metrics = measurement.scoring.metrics if measurement.scoring else []
    if is_regression_set:
        _warn_of_unfinished_reasoning(name, answered)
    elif metrics:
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
        entry["known_labels"] = list(measurement.labels)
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


def _warn_of_unfinished_reasoning(name: str, answered: list[Result]) -> None:
    count = sum("cut" in result and _is_empty(result) for result in answered)
    if count:
        notice(
            f"{name} reached the length limit before it began {count:,} answers, which count as wrong. A model that "
            "reasons first needs a higher --regression_max_new_tokens, such as 2048."
        )


def _show_worst_rows(name: str, answered: list[Result], metric: str) -> None:
    """Print the rows with the worst scores, and among those the ones where the model was most confident."""
    worst = sorted(scored(metric, answered), key=partial(worst_first, metric))[:_WORST_ROWS_SHOWN]
    if one_means_right(metric, answered):
        worst = [result for result in worst if result[metric] != 1]
    if not worst:
        return

    has_probability = worst[0].get("probability") is not None
    say(f"\n{name}: the worst rows by {metric}{', the most confident first' if has_probability else ''}")
    for result in worst:
        details = f"{result[metric]:.3g}"
        if result.get("probability") is not None:
            details += f", probability {result['probability']:.3f}"
        say(f"  {result['row']} ({details})")
        for part in ("prompt", "reference", "answer"):
            say(f"    {part:10} {gist(result[part])}")
        for call in result.get("tool_calls", ()):
            call_text = f"{call['function']['name']} {call['function']['arguments']}"
            say(f"    {'call':10} {gist(call_text)}")


def _show_score_of_never_calling(name: str, turns: list[Result]) -> float:
    """Print and return the score of a model that never calls a tool, which is the baseline to beat."""
    score = sum("expects_call" not in result for result in turns) / len(turns)
    say(f"\n{name}: {expected_calls.SCORER} is over {len(turns):,} turns. Never calling a tool gets {score:.3f}.")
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
    likeliest_labels = [likeliest_label(result) for result in rows]
    reports = label_reports(
        column(rows, "answer"), column(rows, "reference"), measurement.labels, probabilities, likeliest_labels
    )
    if reports:
        say(f"\n{measurement.model.name}: by label\n{describe_labels(reports)}")
    return reports


# The closing tables.


def tables(models: dict[str, Entry], regression_sets: dict[str, dict[str, Entry]] | None = None) -> str:
    """Return a table of the models' metrics, a table of their differences from the first model, and a legend.

    `models` has the entries for the main data, if there is any. The rows of each regression set start with its name.
    """
    entries_by_prefix = {"": models} if models else {}
    for name, entries in (regression_sets or {}).items():
        entries_by_prefix[f"{name}: "] = entries
    first, *others = next(iter(entries_by_prefix.values()))

    metric_rows = []
    difference_rows = []
    all_entries: list[Entry] = []
    for prefix, by_model in entries_by_prefix.items():
        first_entry, *other_entries = by_model.values()
        all_entries += [first_entry, *other_entries]
        metrics = _metric_rows([entry["metrics"] for entry in by_model.values()])
        counts = _count_rows(list(by_model.values()), is_regression_set=bool(prefix))
        differences = _metric_rows([entry["difference_from_first"] for entry in other_entries], sign="+")
        metric_rows += [[prefix + title, *cells] for title, *cells in metrics + counts]
        difference_rows += [[prefix + title, *cells] for title, *cells in differences]

    parts = [table([["", first, *others], *metric_rows])]
    if difference_rows:
        parts.append(f"The difference from {first}, on the same rows:\n{table([['', *others], *difference_rows])}")
    parts.append(_legend(all_entries))
    return "\n\n".join(parts)


def differences_table(differences_by_model: dict[str, dict[str, Any]]) -> str:
    """Return a table with a column for each model, of its metrics' signed differences from some other model."""
    return table([["", *differences_by_model], *_metric_rows(list(differences_by_model.values()), sign="+")])


def _metric_rows(estimates_by_column: list[dict[str, Any]], sign: str = "") -> list[list[str]]:
    """Return a row for each metric that any column has an estimate of. `sign` is "+" to show every sign."""
    metrics = dict.fromkeys(metric for estimates in estimates_by_column for metric in estimates)
    return [
        [metric, *(format_estimate(estimates.get(metric), sign) for estimates in estimates_by_column)]
        for metric in metrics
    ]


def _count_rows(entries: list[Entry], is_regression_set: bool) -> list[list[str]]:
    """Return a row for each count, unless it is 0 for every model."""
    counts_by_title = {}
    for key, title in _COUNT_TITLES.items():
        if is_regression_set:
            title = title.replace("--max_new_tokens", "the length limit")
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
