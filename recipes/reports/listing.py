"""The output of `recipes runs`: a table for people, or JSON for programs."""

import textwrap
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from recipes.evaluation.metrics import direction, finite_or_none, is_clearly_worse
from recipes.reports.differences import differing_settings, setting_as_text
from recipes.reports.privacy import public_name
from recipes.reports.stored_runs import StoredRun
from recipes.storage.evaluations import Score
from trainers.runtime.console import gist, table

_IN_THE_TABLE = ("recipe", "model_name_or_path", "dataset_name")  # The list of settings doesn't repeat these.
_LINE_WIDTH = 120
_LONGEST_VALUE = 60
_BEST_MARK = " *"


class _Rankable(NamedTuple):
    key: str  # Only scores with the same key can be compared.
    value: float  # Higher is better.


def describe_runs(runs: list[StoredRun]) -> list[dict[str, Any]]:
    """Return what --json prints. docs/guides/report.md lists the fields."""
    descriptions = []
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        score = None
        if run.score is not None:
            score = {name: run.headline[name] for name in ("metric", "higher_is_better")} | {"value": run.score}
        description = {
            "folder": run.name,
            "state": run.state,
            "started": run.started or None,
            "step": run.step,
            "steps": run.planned_steps,
            "recipe": run.settings.get("recipe"),
            "base": run.base or None,
            "data": run.data or None,
            "score": score,
            "train_loss": run.train_loss,
            "test_scores": [_describe_score(score) for score in run.record.newest_scores()],
            "settings": settings,
        }
        descriptions.append(description)
    return descriptions


def listing_as_text(runs: list[StoredRun]) -> str:
    """Return the table of runs, followed by the settings that differ."""
    best_in_training = _best_runs({run.name: _rankable_score(run) for run in runs})
    best_in_test = _best_runs({run.name: _rankable_test_score(run) for run in runs})
    columns = {
        "run": [run.name for run in runs],
        "state": [run.progress for run in runs],
        "started": [run.started for run in runs],
        "recipe": [run.settings.get("recipe", "") for run in runs],
        "base": [public_name(run.base) for run in runs],
        "data": [public_name(run.data) for run in runs],
        "eval score": [describe_score(run) + _BEST_MARK * (run.name in best_in_training) for run in runs],
        "test score": [describe_test_score(run) + _BEST_MARK * (run.name in best_in_test) for run in runs],
        "regression sets": [describe_regression_scores(run) for run in runs],
    }

    # A value that all runs share is said once, to keep the table narrow.
    shared = [title for title in ("recipe", "base", "data") if len(runs) > 1 and len(set(columns[title])) == 1]
    paragraphs = []
    if shared:
        paragraphs.append("All runs have " + ", ".join(f"the {title} {columns[title][0]}" for title in shared) + ".")
    shown = {title: cells for title, cells in columns.items() if any(cells) and title not in shared}
    rows = [[gist(cell, _LINE_WIDTH) for cell in row] for row in zip(*shown.values(), strict=True)]
    paragraphs.append(table([list(shown), *rows], text_columns=len(shown)))

    if best_in_training or best_in_test:
        paragraphs.append("* is the best of the scores on the same rows. `recipes evaluate` shows if it may be chance.")
    paragraphs += [f"{run.name} is unreadable. {run.problem}" for run in runs if run.problem]
    paragraphs += _settings_paragraph(runs)
    return "\n\n".join(paragraphs)


def describe_score(run: StoredRun) -> str:
    """Return the run's main score on its own eval rows, or else its training loss, or ""."""
    if run.score is not None:
        return f"{run.headline['metric']} {run.score:.3f}"
    if run.train_loss is not None:
        return f"none (training loss {run.train_loss:.3f})"
    return ""


def describe_test_score(run: StoredRun) -> str:
    score = run.test_score
    if score is None:
        return ""
    details = f"{score.prompts:,} prompts of {public_name(score.data)}"
    if score.remarks:
        details += f"; {score.remarks}"
    return f"{score.metric} {score.estimate['value']:.3f} ({details})"


def describe_regression_scores(run: StoredRun) -> str:
    """Return each regression set's score, and its change from the base model if that is a loss beyond chance."""
    parts = []
    for score in run.regression_scores:
        text = f"{public_name(score.data)}: {score.metric} {score.estimate['value']:.3f}"
        change = score.change_from_base
        if change and is_clearly_worse(score.metric, change):
            text += f" (worse, {change['value']:+.3f})"
        parts.append(text)
    return ", ".join(parts)


def _describe_score(score: Score) -> dict[str, Any]:
    estimate = {name: finite_or_none(value) for name, value in score.estimate.items()}
    change = score.change_from_base and {name: finite_or_none(value) for name, value in score.change_from_base.items()}
    return {
        "data": score.data,
        "is_regression_set": score.is_regression_set,
        "prompts": score.prompts,
        "metric": score.metric,
        **estimate,
        "change_from_base": change,
        "remarks": score.remarks,
    }


def _rankable_score(run: StoredRun) -> _Rankable | None:
    if run.score is None or not run.headline["score_key"]:
        return None
    return _Rankable(run.headline["score_key"], run.score if run.headline["higher_is_better"] else -run.score)


def _rankable_test_score(run: StoredRun) -> _Rankable | None:
    score = run.test_score
    return _Rankable(score.key, direction(score.metric) * score.estimate["value"]) if score else None


def _best_runs(scores: dict[str, _Rankable | None]) -> set[str]:
    """Return the names of the runs that no comparable run beats, and that beat at least one."""
    values_by_key = defaultdict(list)
    for score in filter(None, scores.values()):
        values_by_key[score.key].append(score.value)
    return {
        name
        for name, score in scores.items()
        if score and min(values_by_key[score.key]) < score.value == max(values_by_key[score.key])
    }


def _settings_paragraph(runs: list[StoredRun]) -> list[str]:
    """Return the settings that differ, run by run. A value that most runs have is listed once, before the others."""
    texts_by_run = {}
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        texts_by_run[run.name] = [
            (name, setting_as_text(value)) for name, value in settings.items() if name not in _IN_THE_TABLE
        ]

    counts = Counter(pair for pairs in texts_by_run.values() for pair in pairs)
    usual = sorted(pair for pair, count in counts.items() if count > len(runs) / 2)
    lines = [_settings_line("most runs", usual)] if usual else []
    for name, pairs in texts_by_run.items():
        unusual = [pair for pair in pairs if pair not in usual]
        if unusual:
            lines.append(_settings_line(name, unusual))
    return ["\n".join(["Settings that differ:", *lines])] if lines else []


def _settings_line(title: str, pairs: list[tuple[str, str]]) -> str:
    settings = ", ".join(f"{name}={gist(value, _LONGEST_VALUE)}" for name, value in pairs)
    return textwrap.fill(
        f"{title}: {settings}",
        _LINE_WIDTH,
        initial_indent="  ",
        subsequent_indent="      ",
        break_long_words=False,
        break_on_hyphens=False,
    )
