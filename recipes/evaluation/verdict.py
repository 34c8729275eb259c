"""Say in words which model is better, by how much, and whether that is beyond chance.

The console and the report print the same sentences. A difference is *beyond chance* if its paired 95% interval leaves
out 0.
"""

import math
from typing import Literal, NamedTuple

from recipes.evaluation.intervals import LEAST_PROMPTS
from recipes.evaluation.metrics import (
    StoredEstimate,
    direction,
    is_beyond_chance,
    is_clearly_worse,
    main_metric,
    without_missing,
)
from recipes.evaluation.stored import Comparison, negated
from trainers.runtime.console import format_estimate

_WHY_NO_INTERVAL = f"an interval needs at least {LEAST_PROMPTS} prompts whose scores vary"

Tone = Literal["good", "bad", "neutral"]  # from the side of whoever hopes to beat the baseline


class Finding(NamedTuple):
    text: str
    tone: Tone = "neutral"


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
    """Compare the best model with the baseline, and with the best of the other models."""
    metric = comparison.metric
    if metric is None:
        return [Finding(f"The models have no metric in common on {comparison.name}, so they can't be ranked.")]
    if len(comparison.entries) == 1:
        return [_score_of_only_model(comparison)]

    broken = [model for model in comparison.entries if not _is_finite(comparison.score(model))]
    findings = [_without_a_score(comparison, model) for model in broken]
    models = [model for model in comparison.entries if model not in broken]
    if len(models) >= 2:
        best, *rest = comparison.ranked(models)
        first = models[0]
        runner_up = next((model for model in rest if model != first), first)
        rivals = [model for model in dict.fromkeys([first, runner_up]) if model != best]
        findings += [_compare(comparison, best, rival) for rival in rivals]
    return findings + _scores_that_others_lack(comparison)


def _is_finite(estimate: StoredEstimate) -> bool:
    return math.isfinite(estimate["value"])


def _without_a_score(comparison: Comparison, model: str) -> Finding:
    score = f"{comparison.metric} {comparison.score(model)['value']}"
    return Finding(f"{model} has {score} on {comparison.name}. Its training has probably diverged.", "bad")


def _scores_that_others_lack(comparison: Comparison) -> list[Finding]:
    """Give a model's own main metric, if it isn't the shared one. A DPO model has one that its base can't have."""
    findings = []
    for model, entry in comparison.entries.items():
        own_metric = main_metric([entry])
        if own_metric and own_metric != comparison.metric:
            score = format_estimate(entry["metrics"][own_metric])
            findings.append(Finding(f"{model} also has {own_metric} {score}, which not all of the models have."))
    return findings


def _score_of_only_model(comparison: Comparison) -> Finding:
    model = comparison.baseline
    score = format_estimate(comparison.score(model))
    return Finding(f"{model} has {comparison.metric} {score} {_on_prompts(comparison, model)}.")


def _compare(comparison: Comparison, model: str, other: str) -> Finding:
    """Return a sentence about `model`, which has the better score, and `other`."""
    metric = str(comparison.metric)

    def scores(first: str, second: str) -> str:
        return f"{metric} {comparison.score(first)['value']:.3f} against {comparison.score(second)['value']:.3f}"

    if not comparison.can_compare(model, other):
        return Finding(
            f"{model} and {other} split the texts into different tokens, so their {scores(model, other)} doesn't show "
            "which is better. Compare their answers with --metrics."
        )
    difference = comparison.difference(model, other)
    if difference is None:
        return Finding(
            f"{model} and {other} have no rows in common, so their {scores(model, other)} doesn't show which is better."
        )
    # The scores are over each model's own rows. If those differ, the rows in common may favour the other model.
    if direction(metric) * difference["value"] < 0:
        model, other = other, model
        difference = negated(difference)

    lead = format_estimate(difference, "+")
    own_rows = _answered_rows(comparison, model)
    other_rows = _answered_rows(comparison, other)
    if own_rows == other_rows:
        figures = f"{scores(model, other)} {_on_prompts(comparison, model)}, a difference of {lead}"
    else:
        common = f"the {len(own_rows & other_rows):,} rows that both were scored on ({comparison.name})"
        figures = f"on {common}, the difference in {metric} is {lead}"

    if not is_beyond_chance(difference):
        return Finding(f"Neither {model} nor {other} is clearly better: {figures}, which {why_unsure(difference)}.")
    tone: Tone = "bad" if model == comparison.baseline else "good"
    return Finding(f"{model} is better than {other}: {figures}, which is beyond chance.", tone)


def _on_prompts(comparison: Comparison, model: str) -> str:
    count = comparison.entries[model]["prompts"]
    return f"on {count:,} {'prompt' if count == 1 else 'prompts'} ({comparison.name})"


def _answered_rows(comparison: Comparison, model: str) -> set[str]:
    return {result["row"] for result in without_missing(comparison.results.get(model, []))}


def why_unsure(difference: StoredEstimate) -> str:
    """Return the end of a sentence about a difference that is not beyond chance, to follow "which"."""
    if difference["low"] is None:
        return f"may be chance: {_WHY_NO_INTERVAL}"
    return "may be chance"


def _forgetting(regression_sets: list[Comparison]) -> list[Finding]:
    """Return sentences that say whether each model got worse than its baseline on the regression sets.

    A model that was measured alone has no baseline, so only its scores are given.
    """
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
    """Return a sentence for each outcome that a model has on any of the sets, with the losses first."""
    worse = []
    better = []
    level = []
    undecided = []
    for comparison in regression_sets:
        metric = comparison.metric
        is_comparable = metric and comparison.can_compare(model, baseline)
        difference = comparison.difference(model, baseline) if is_comparable else None
        if metric is None or difference is None:
            undecided.append(f"{comparison.name}: their scores can't be compared")
            continue

        description = f"{comparison.name} ({metric} changed by {format_estimate(difference, '+')})"
        doubt = _why_no_loss_could_show(comparison, difference)
        if is_clearly_worse(metric, difference):
            worse.append(description)
        elif doubt:
            undecided.append(f"{description}: {doubt}")
        elif is_beyond_chance(difference):
            better.append(description)
        else:
            level.append(description)

    findings = []
    if worse:
        findings.append(Finding(f"{model} is worse than {baseline} beyond chance on {' and '.join(worse)}.", "bad"))
    if better:
        findings.append(Finding(f"{model} is better than {baseline} beyond chance on {' and '.join(better)}.", "good"))
    if level:
        findings.append(Finding(f"{model} is not clearly worse than {baseline} on {' or '.join(level)}."))
    return findings + [Finding(f"It is unknown whether {model} got worse on {text}.") for text in undecided]


def _why_no_loss_could_show(comparison: Comparison, difference: StoredEstimate) -> str:
    """Return why a regression set can't clear a model of forgetting, or "" if it can."""
    if not _is_finite(difference):
        return "a model's training has probably diverged"

    baseline_results = comparison.results.get(comparison.baseline, [])
    are_documents = any("text" in result.get("texts", {}) for result in baseline_results)
    if comparison.metric == "perplexity" and not are_documents:
        # A model that has learnt to be brief finds short answers likelier, even if it no longer knows any of them.
        return (
            "perplexity follows the style of the answers, and can fall while a model forgets. Score the answers with "
            "--regression_metrics"
        )
    if difference["low"] is None:
        return _WHY_NO_INTERVAL
    if comparison.score(comparison.baseline)["value"] == 0 == difference["value"]:
        return "both models score 0, so there was nothing to lose"
    return ""


def _train_row_warnings(comparison: Comparison) -> list[Finding]:
    return [
        Finding(f"{model} was trained on {count:,} of the rows of {comparison.name}, so its score is inflated.", "bad")
        for model, count in comparison.train_rows_scored.items()
        if count
    ]
