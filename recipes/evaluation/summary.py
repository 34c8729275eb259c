"""What `evaluate` says of each model's answers, and its closing tables."""

from typing import Any

from recipes.data.rows import calls
from recipes.data.tools import load_tools
from recipes.evaluation.evaluators import Result, column, without_missing
from recipes.evaluation.intervals import LEAST_PROMPTS
from recipes.evaluation.labels import describe_labels, label_reports
from recipes.evaluation.measure import Measurement, last_turns
from trainers.runtime.console import gist, notice, say, table

_WORST_SHOWN = 3


def look_at_answers(measurement: Measurement, results: list[Result]) -> dict[str, Any]:
    """Show the worst rows and the labels. Returns what evaluation.json keeps of that."""
    name = measurement.model.name
    missing = sum("missing" in result for result in results)
    results = without_missing(results)
    answered = [result for result in results if "answer" in result]
    if not answered:
        return {}
    metrics = measurement.scoring.metrics if measurement.scoring else []
    _show_worst(name, answered, metrics[0] if metrics else "choice_accuracy")
    found: dict[str, Any] = {
        "answers_missing": missing,
        "answers_cut": sum("cut" in result for result in answered),
        "answers_empty": sum(not (result["answer"].strip() or "tool_calls" in result) for result in answered),
        "unscored": {
            metric: 0 if metric == calls.SCORER else sum(metric not in result for result in last_turns(answered))
            for metric in metrics
            if "/" not in metric
        },
    }
    decisions = [result for result in answered if calls.SCORER in result]
    if decisions:
        found["never_calling"] = share = sum("expects_call" not in result for result in decisions) / len(decisions)
        say(f"\n{name}: {calls.SCORER} is over {len(decisions):,} turns. Never calling a tool gets {share:.3f}.")
    waiting = sum("tool_calls" in result and "expects_call" not in result for result in answered)
    if waiting and load_tools(measurement.model.data.tools).functions and not (decisions or measurement.tool_rounds):
        notice(f"{waiting:,} answers are tool calls; with --max_tool_calling_iterations 5 they are run and answered")
    rows = measurement.with_labels(results)
    probabilities = [result["probability"] for result in rows if "probability" in result]
    reports = label_reports(column(rows, "answer"), column(rows, "reference"), measurement.labels, probabilities)
    if reports:
        say(f"\n{name}: by label\n{describe_labels(reports)}")
    return found | ({"labels": reports} if reports else {})


def tables(models: dict[str, Any]) -> str:
    first, *others = models
    counts = {"prompts": [entry["prompts"] for entry in models.values()]}
    counts["left out, as the server gave no answer"] = [entry.get("answers_missing", 0) for entry in models.values()]
    counts["answers cut at --max_new_tokens"] = [entry.get("answers_cut", 0) for entry in models.values()]
    counts["empty answers"] = [entry.get("answers_empty", 0) for entry in models.values()]
    for name in models[first].get("unscored", ()):
        counts[f"answers without a {name} score"] = [entry["unscored"][name] for entry in models.values()]
    count_rows = [[name, *(f"{count:,}" for count in row)] for name, row in counts.items() if any(row)]
    text = table([*_rows(models, "metrics", ""), *count_rows])
    if others:
        differences = table(_rows({name: models[name] for name in others}, "difference_from_first", "+"))
        text += f"\n\nThe difference from {first}, on the same rows:\n{differences}"
    parts = (entry.get(part, {}) for entry in models.values() for part in ("metrics", "difference_from_first"))
    lows = [estimate["low"] for part in parts for estimate in part.values()]
    text += "\n\n"
    if any(low is not None for low in lows):
        text += "In brackets, 95% intervals over prompts. "
    if None in lows:
        text += (
            f"A figure has no interval if it is from fewer than {LEAST_PROMPTS} prompts, or if every prompt has the "
            "same value. "
        )
    return text


def _rows(entries: dict[str, Any], part: str, sign: str) -> list[list[str]]:
    def cell(estimate: dict[str, float] | None) -> str:
        if not estimate:
            return "-"
        interval = "" if estimate["low"] is None else " [{low:{0}.3f}, {high:{0}.3f}]".format(sign, **estimate)
        return f"{estimate['value']:{sign}.3f}{interval}"

    names = dict.fromkeys(metric for entry in entries.values() for metric in entry[part])
    return [["", *entries], *([name, *(cell(entry[part].get(name)) for entry in entries.values())] for name in names)]


def _show_worst(name: str, answered: list[Result], metric: str) -> None:
    scored = sorted((result for result in answered if metric in result), key=lambda result: result[metric])
    # Where 1 means right, a row that has it is not among the worst.
    worst = [result for result in scored[:_WORST_SHOWN] if result[metric] != 1 or scored[-1][metric] > 1]
    if worst:
        say(f"\n{name}: the worst rows by {metric}")
    for result in worst:
        say(f"  {result['row']} ({result[metric]:.3g})")
        for part in ("prompt", "reference", "answer"):
            say(f"    {part:10} {gist(result[part])}")
        for call in result.get("tool_calls", ()):
            say(f"    {'call':10} {gist('{name} {arguments}'.format(**call['function']))}")
