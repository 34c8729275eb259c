"""Say in words which model is better, by how much, and whether that is beyond chance.

The console and the report print the same sentences. A difference is *beyond chance* if its paired 95% interval leaves
out 0.
"""

from typing import Literal, NamedTuple

from recipes.evaluation.intervals import LEAST_PROMPTS
from recipes.evaluation.metrics import StoredEstimate, direction, is_beyond_chance, is_clearly_worse
from recipes.evaluation.stored import Comparison
from trainers.runtime.console import format_estimate


class Finding(NamedTuple):
    text: str
    tone: Literal["good", "bad", "neutral"] = "neutral"  # from the side of whoever hopes to beat the baseline


def verdict(comparisons: list[Comparison]) -> list[Finding]:
    """Return the findings on each main data set, and then those on the regression sets."""
    regression_sets = [comparison for comparison in comparisons if comparison.is_regression_set]
    findings = []
    for comparison in comparisons:
        if not comparison.is_regression_set:
            findings += _ranking(comparison)
    findings += _forgetting(regression_sets)
    for comparison in comparisons:
        findings += _train_row_warnings(comparison)
    return findings


def _ranking(comparison: Comparison) -> list[Finding]:
    """Compare the best model with the baseline, and with the runner-up if that is a third model."""
    metric = comparison.metric
    if metric is None:
        return [Finding(f"The models have no metric in common on {comparison.name}, so they can't be ranked.")]
    if len(comparison.entries) == 1:
        return [_score_of_only_model(comparison)]

    ranked = sorted(comparison.entries, key=lambda model: -direction(metric) * comparison.score(model)["value"])
    best, runner_up, *_ = ranked
    rivals = [model for model in dict.fromkeys([comparison.baseline, runner_up]) if model != best]
    return [_compare(comparison, best, rival) for rival in rivals]


def _score_of_only_model(comparison: Comparison) -> Finding:
    model = comparison.baseline
    score = format_estimate(comparison.score(model))
    return Finding(f"{model} has {comparison.metric} {score} {_on_prompts(comparison, model)}.")


def _compare(comparison: Comparison, model: str, other: str) -> Finding:
    """Return a sentence about `model`, which has the better score, and `other`."""
    metric = str(comparison.metric)
    scores = f"{metric} {comparison.score(model)['value']:.3f} against {comparison.score(other)['value']:.3f}"
    if not comparison.can_compare(model, other):
        return Finding(
            f"{model} and {other} split the texts into different tokens, so their {scores} doesn't show which is "
            "better. Compare their answers with --metrics."
        )
    difference = comparison.difference(model, other)
    if difference is None:
        return Finding(f"{model} and {other} have no rows in common, so their {scores} doesn't show which is better.")

    figures = f"{scores} {_on_prompts(comparison, model)}, a difference of {format_estimate(difference, '+')}"
    if not _have_same_rows(comparison, model, other):
        figures = f"{scores} on {comparison.name}, a difference of {format_estimate(difference, '+')} on common rows"
    if not is_beyond_chance(difference):
        return Finding(f"Neither {model} nor {other} is clearly better: {figures}, which {why_unsure(difference)}.")

    # The scores are over each model's own rows. If those differ, the rows in common may favour the other model.
    winner, loser = (model, other) if direction(metric) * difference["value"] > 0 else (other, model)
    return Finding(
        f"{winner} is better than {loser}: {figures}, which is beyond chance.",
        "bad" if winner == comparison.baseline else "good",
    )


def _on_prompts(comparison: Comparison, model: str) -> str:
    count = comparison.entries[model]["prompts"]
    return f"on {count:,} {'prompt' if count == 1 else 'prompts'} ({comparison.name})"


def _have_same_rows(comparison: Comparison, model: str, other: str) -> bool:
    def answered_rows(name: str) -> set[str]:
        return {result["row"] for result in comparison.results.get(name, ()) if "missing" not in result}

    return answered_rows(model) == answered_rows(other)


def why_unsure(difference: StoredEstimate) -> str:
    """Return the end of a sentence about a difference that is not beyond chance, to follow "which"."""
    if difference["low"] is None:
        return f"has no interval, as that needs {LEAST_PROMPTS} prompts whose scores vary"
    return "may be chance"


def _forgetting(regression_sets: list[Comparison]) -> list[Finding]:
    """Return, for each model after the baseline, the regression sets on which it is worse beyond chance."""
    findings = [_score_of_only_model(one) for one in regression_sets if len(one.entries) == 1 and one.metric]

    sets_by_pair: dict[tuple[str, str], list[Comparison]] = {}
    for comparison in regression_sets:
        baseline, *others = comparison.entries
        for model in others:
            sets_by_pair.setdefault((model, baseline), []).append(comparison)
    for (model, baseline), comparisons in sets_by_pair.items():
        findings += _forgetting_of_model(model, baseline, comparisons)
    return findings


def _forgetting_of_model(model: str, baseline: str, regression_sets: list[Comparison]) -> list[Finding]:
    """Return a sentence for the sets on which a model is worse, one for those where it isn't, and one for the rest."""
    worse = []
    not_worse = []
    undecided = []
    for comparison in regression_sets:
        metric = comparison.metric
        is_comparable = metric and comparison.can_compare(model, baseline)
        difference = comparison.difference(model, baseline) if is_comparable else None
        if metric is None or difference is None:
            undecided.append(f"{comparison.name} (their scores can't be compared)")
            continue

        description = f"{comparison.name} ({metric} {format_estimate(difference, '+')})"
        if is_clearly_worse(metric, difference):
            worse.append(description)
        elif difference["low"] is None and difference["value"] != 0:
            undecided.append(f"{description}, as that {why_unsure(difference)}")
        else:
            not_worse.append(description)

    findings = []
    if worse:
        findings.append(Finding(f"{model} is worse than {baseline} beyond chance on {' and '.join(worse)}.", "bad"))
    if not_worse:
        findings.append(Finding(f"{model} is not clearly worse than {baseline} on {' or '.join(not_worse)}."))
    if undecided:
        findings.append(Finding(f"It is unknown whether {model} is worse than {baseline} on {' or '.join(undecided)}."))
    return findings


def _train_row_warnings(comparison: Comparison) -> list[Finding]:
    return [
        Finding(f"{model} was trained on {count:,} of the rows of {comparison.name}, so its score is inflated.", "bad")
        for model, count in comparison.train_rows_scored.items()
        if count
    ]
