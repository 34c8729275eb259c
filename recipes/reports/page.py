"""Fill the page's template. The result is one HTML file that holds its styles, its script, its data and its images.

Users' text reaches the page in two ways, and stays text in both. Jinja escapes what the template shows. The rows are
JSON in a script element that never runs, and the page's script shows them only as text nodes. Beyond that, a content
security policy lets the browser apply only this one script and this one style sheet, and load nothing.
"""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from recipes import __version__
from recipes.evaluation.labels import NO_LABEL
from recipes.evaluation.stored import Comparison
from recipes.reports import charts, listing, metric_tables
from recipes.reports.classifier import Classified, classify
from recipes.reports.differences import differing_settings, setting_as_text
from recipes.reports.gathering import Contents
from recipes.reports.privacy import public_name, public_setting
from recipes.reports.rows import rows_as_json
from recipes.reports.stored_runs import StoredRun
from recipes.reports.turns import Turns
from recipes.storage.escaping import ESCAPED_COLUMN

_TEMPLATE_FOLDER = Path(__file__).with_name("template")
_SCRIPTS = ("elements.js", "filters.js", "rows.js", "matrix.js", "coverage.js", "csv.js", "main.js")
_COLOURS = 8  # as many as report.css has
_DASH_PATTERNS = 3


def render_page(contents: Contents, max_rows: int | None = None) -> str:
    """Return the page's HTML. `max_rows` replaces the default limits on each data set's rows."""
    data, coverage_charts = _data_for_script(contents.comparisons, max_rows)
    style = _read_template_file("report.css")
    script = "\n".join(['"use strict";', *(_read_template_file(name) for name in _SCRIPTS)])

    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.jinja").render(
        version=__version__,
        policy=_content_security_policy(style, script),
        style=Markup(style),
        script=Markup(script),
        data=Markup(_as_inert_json(data)),
        has_data_sets=bool(data["dataSets"]),
        holds_rows=any(data_set["rows"] for data_set in data["dataSets"]),
        findings=contents.findings,
        notes=_notes(contents),
        line_classes=_line_classes(contents),
        main_tables=_main_tables(contents),
        other_tables=[table for one in contents.comparisons for table in metric_tables.other_tables(one)],
        runs=[_describe_run(run) for run in contents.runs],
        settings=_settings_that_differ(contents.runs),
        curves=charts.training_curves(contents.runs),
        coverage_charts=coverage_charts,
        layout=charts,
    )
    # Half of a character, which JSON and file names may hold, can't be saved as UTF-8. JSON reads this spelling back.
    return page.encode(errors="backslashreplace").decode()


def _read_template_file(name: str) -> str:
    return (_TEMPLATE_FOLDER / name).read_text(encoding="utf-8")


def _content_security_policy(style: str, script: str) -> str:
    """Return a policy that allows this style sheet, this script and embedded images, and nothing else."""

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    rules = (
        "default-src 'none'",
        f"style-src {source(style)}",
        f"script-src {source(script)}",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
    )
    return "; ".join(rules)


def _as_inert_json(data: dict[str, Any]) -> str:
    """Return JSON without the character <, so that no text in it can end its script element or start a comment."""
    text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c")


def _data_for_script(
    comparisons: list[Comparison], max_rows: int | None
) -> tuple[dict[str, Any], dict[int, charts.Chart]]:
    """Return the JSON for the page's script, and the chart of accuracy against coverage by each data set's index."""
    turns = Turns()
    data_sets = []
    coverage_charts = {}
    for index, comparison in enumerate(one for one in comparisons if one.results):
        classified = {}
        for model, entry in comparison.entries.items():
            labels = classify(entry, comparison.results.get(model, []))
            if labels:
                classified[model] = labels
        data_set = rows_as_json(comparison, classified, turns, max_rows)

        chart, thresholds = _coverage(classified)
        data_set["thresholds"] = [thresholds.get(model, []) for model in comparison.entries]
        data_sets.append(data_set)
        if chart:
            coverage_charts[index] = chart

    names = {"noLabel": NO_LABEL, "escapedColumn": ESCAPED_COLUMN}
    return {"dataSets": data_sets, "turns": turns.turns, "images": turns.images, "names": names}, coverage_charts


def _coverage(classified: dict[str, Classified]) -> tuple[charts.Chart | None, dict[str, list[dict[str, float]]]]:
    """Return the chart of accuracy against coverage, and each model's thresholds with their places in that chart."""
    curves = {}
    for model, labels in classified.items():
        if labels.thresholds:
            row_count = labels.thresholds[0].labelled
            curves[model] = [(one.labelled / row_count, one.right / one.labelled) for one in labels.thresholds]
    if not curves:
        return None, {}

    chart = charts.coverage_chart(curves)
    thresholds = {}
    for series in chart.series:
        points = zip(classified[series.name].thresholds, series.positions, strict=True)
        thresholds[series.name] = [threshold._asdict() | {"x": x, "y": y} for threshold, (x, y) in points]
    return chart, thresholds


def _main_tables(contents: Contents) -> list[metric_tables.MetricTable]:
    of_sweeps = [metric_tables.sweep_table(sweep) for sweep in contents.sweeps if sweep.trials]
    of_comparisons = [metric_tables.main_table(comparison) for comparison in contents.comparisons]
    return [*of_sweeps, *filter(None, of_comparisons)]


def _notes(contents: Contents) -> list[str]:
    """Return what a reader must know to interpret the metrics."""
    notes = metric_tables.meanings(contents.comparisons)
    notes += [caution for sweep in contents.sweeps for caution in sweep.cautions]
    for comparison in contents.comparisons:
        notes += metric_tables.trivial_scores(comparison) + metric_tables.caveats(comparison)
        if not comparison.results:
            notes.append(f"The file with the rows of {comparison.name} has been removed, so they are not shown.")
    return notes + contents.notes


def _line_classes(contents: Contents) -> dict[str, str]:
    """Return the CSS classes that give each run and model the same colour throughout the page."""
    models = [model for comparison in contents.comparisons for model in comparison.entries]
    names = dict.fromkeys([*models, *(run.name for run in contents.runs)])
    classes = {}
    for index, name in enumerate(names):
        classes[name] = f"colour-{index % _COLOURS} dashes-{index // _COLOURS % _DASH_PATTERNS}"
    return classes


def _describe_run(run: StoredRun) -> dict[str, str]:
    """Return a run's cells in the table of runs, by their columns' titles."""
    return {
        "Run": run.name,
        "State": run.progress,
        "Started": run.started,
        "Recipe": run.settings.get("recipe", ""),
        "Base model": public_name(run.base),
        "Train data": public_name(run.data),
        "Eval score": listing.describe_score(run),
        "Test score": listing.describe_test_score(run),
    }


def _settings_that_differ(runs: list[StoredRun]) -> dict[str, list[str]]:
    """Return each run's value as text, for each setting in which the runs differ. It is "" if a run lacks it."""
    differences = differing_settings(runs)
    names = sorted({name for settings in differences for name in settings})
    return {
        name: [setting_as_text(public_setting(name, one[name])) if name in one else "" for one in differences]
        for name in names
    }
