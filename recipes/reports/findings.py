"""The verdict on what `recipes evaluate` hasn't measured together: a sweep's trials, and separate runs."""

from pathlib import Path
from typing import Any, NamedTuple

from recipes.evaluation.metrics import is_beyond_chance
from recipes.evaluation.stored import negated
from recipes.evaluation.verdict import Finding, why_unsure
from recipes.reports.privacy import public_message, public_name
from recipes.reports.stored_runs import StoredRun
from recipes.storage.files import SWEEP_FILE
from trainers.runtime.console import format_estimate
from trainers.runtime.errors import Refusal
from trainers.runtime.files import read_versioned


class Sweep(NamedTuple):
    """The ranking in a sweep.json."""

    folder: Path
    metric: str
    trials: list[dict[str, Any]]  # those that have a score, with the best first
    cautions: list[str]


def read_sweep(folder: Path) -> Sweep | None:
    """Return the ranking of the sweep in a folder, or None if there is none."""
    path = folder / SWEEP_FILE
    if not path.is_file():
        return None
    try:
        stored = read_versioned(path)
        trials = [trial | {"name": public_name(trial["name"])} for trial in stored["trials"] if "score" in trial]
        unscored = [trial for trial in stored["trials"] if "score" not in trial]
        cautions = [f"The trial {trial['name']} has no score, as it {trial['status']}." for trial in unscored]
        cautions += stored.get("cautions", [])
        return Sweep(folder.resolve(), stored["metric"], trials, [public_message(text) for text in cautions])
    except (OSError, ValueError, KeyError, TypeError):
        raise Refusal(f"{path} is damaged. Run the sweep's command again, which writes it anew.") from None


def findings_on_sweep(sweep: Sweep) -> list[Finding]:
    """Compare a sweep's best trial with its runner-up."""
    if not sweep.trials:
        return [Finding(f"No trial of the sweep {sweep.folder.name} has finished.", "bad")]
    best, *others = sweep.trials
    if not others:
        return [Finding(f"{best['name']} is the only trial with a score: {sweep.metric} {best['score']:.3f}.")]

    runner_up = others[0]
    lead = negated(runner_up["difference_from_best"])
    figures = (
        f"{sweep.metric} {best['score']:.3f} against {runner_up['score']:.3f} for {runner_up['name']}, a difference of "
        f"{format_estimate(lead, '+')}"
    )
    count = len(sweep.trials)
    if is_beyond_chance(lead):
        return [Finding(f"{best['name']} is the best of {count} trials: {figures}, which is beyond chance.", "good")]
    return [Finding(f"{best['name']} ranks first of {count} trials: {figures}, which {why_unsure(lead)}.")]


def have_comparable_scores(runs: list[StoredRun]) -> bool:
    """Return whether all runs have a score from training, by the same metric on the same eval rows."""
    score_keys = {run.headline["score_key"] for run in runs}
    return len(score_keys) == 1 and None not in score_keys and all(run.score is not None for run in runs)


def findings_on_runs(runs: list[StoredRun]) -> list[Finding]:
    """Rank runs by the scores on their own eval rows, if those are the same rows. A single run is described."""
    finished = [run for run in runs if run.state == "finished"]
    if not finished:
        return [Finding("No run has finished yet, so there is no result to compare.")]
    if len(finished) == 1:
        return [_before_and_after(finished[0])]

    if not have_comparable_scores(finished):
        return [
            Finding(
                f"The {len(finished)} finished runs can't be ranked together, since not all are known to have been "
                "measured on the same rows. To rank them, evaluate them together."
            )
        ]

    headline = finished[0].headline
    best, runner_up, *_ = sorted(finished, key=lambda run: run.score or 0.0, reverse=headline["higher_is_better"])
    if best.score == runner_up.score:
        outcome = f"{best.name} and {runner_up.name} tie with {headline['metric']} {best.score:.3f} on their eval rows."
    else:
        outcome = (
            f"{best.name} has the best {headline['metric']} on the runs' eval rows: {best.score:.3f} against "
            f"{runner_up.score:.3f} for {runner_up.name}."
        )
    return [Finding(f"{outcome} Training gives no interval, so this may be chance. Evaluating the runs gives one.")]


def _before_and_after(run: StoredRun) -> Finding:
    if run.score is None:
        return Finding(f"{run.name} had no eval rows, so its quality is unknown. Evaluate it on some test rows.")
    metric = run.headline["metric"]
    before = run.curve(f"eval_{metric}").get(0)
    change = f"{run.score:.3f}" if before is None else f"{run.score:.3f}, against {before:.3f} before training"
    return Finding(f"On its eval rows, {run.name} has {metric} {change}. Evaluating it adds an interval.")
