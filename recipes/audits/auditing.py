"""Run an audit's checks, write their findings to audit.csv with the most serious first, and print a summary."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.audits.cleaning import write_clean_copy
from recipes.audits.contradictions import contradicting_answers, contradicting_pairs
from recipes.audits.length_bias import length_bias
from recipes.audits.own_columns import names_beside, without_file_content
from recipes.audits.repeats import repeated_rows
from recipes.audits.rows import MOST_SERIOUS_FIRST, UNUSABLE, Finding, Row, answers_are_labels
from recipes.audits.settings import AuditSettings
from recipes.audits.typos import label_typos
from recipes.toolkit import DataCopy, ListedRow, WrittenFiles, csv_lines, gist, printable, read_rows, say, table
from trainers import Refusal

COLUMNS = ("file", "line", "item", "problem", "detail", "other_row", "prompt", "answer", "rejected", "suggestion")
_FILE = "audit.csv"
_FINDINGS_PRINTED = 5
_LONGEST_CELL = 1000  # characters
_LOCATION = re.compile(r"(?P<file>.*?), (?:line|row) (?P<line>\d+)(?:,? \(?(?P<item>.*?)\)?)?")


def audit(settings: AuditSettings) -> dict[str, Any]:
    """Do all that `recipes audit` does, and return what `recipes.audit.run` returns."""
    reading_settings = settings.values | {"label_is_verdict": settings.label_is_verdict}
    copy = None if settings.clean_file is None else _open_copy(settings.clean_file, reading_settings, settings.folder)
    input_files, listed_rows = read_rows(**reading_settings)
    all_rows = _distinct_rows(listed_rows)
    if not all_rows:
        raise Refusal("The data has no rows. Check the file and the name of the split.")
    files = WrittenFiles(settings.folder, input_files)
    if files.is_input(_FILE):
        raise Refusal(f"The findings would overwrite the data in {settings.folder / _FILE}. Use another --output_dir.")
    rows = [row for row in all_rows if not row.listed.problem]
    if not rows:
        raise Refusal(f"No row can be used. {all_rows[0].listed.location}: {all_rows[0].listed.problem}.")

    findings, remarks = check_without_model(rows)
    findings += [Finding(row, UNUSABLE, row.listed.problem) for row in all_rows if row.listed.problem]
    findings.sort(key=_most_serious_first)
    # No model has a say in what is removed, so the copy doesn't wait for the folds.
    removed, copy_summary = write_clean_copy(copy, all_rows, findings, settings.values) if copy else ({}, "")

    losses: dict[str, float] = {}
    if settings.folds:
        from recipes.audits.folds import cross_validate  # It imports PyTorch.

        if not rows[0].answers:
            raise Refusal("--folds scores answers, but the rows have none. Name their column with --answer_columns.")
        unlikely, losses = cross_validate(rows, settings.values, settings.folds, settings.folder)
        findings = sorted(findings + unlikely, key=_most_serious_first)
        remarks.append(f"{len(losses):,} rows were scored by a model that never saw them. That model can be wrong too.")

    own_names = names_beside(COLUMNS, (name for finding in findings for name in finding.row.listed.source_columns))
    lines = [_csv_line(finding) | _own_cells(finding.row, own_names) for finding in findings]
    _write_csv(files, lines, settings.folder)
    counts = dict(Counter(finding.problem for finding in findings))
    _print_summary(all_rows, findings, counts, remarks)
    say(f"Saved to {settings.folder / _FILE}")
    if copy:
        say(copy_summary)
    return {"findings": lines, "counts": counts, "remarks": remarks, "losses": losses, "removed": removed}


def check_without_model(rows: list[Row]) -> tuple[list[Finding], list[str]]:
    """Return the findings about single rows, and remarks on the data set. Train rows must come before eval rows."""
    findings = [*repeated_rows(rows), *label_typos(rows)]

    rows_by_prompt = defaultdict(list)
    for row in rows:
        rows_by_prompt[row.listed.prompt_id].append(row)
    groups = [group for group in rows_by_prompt.values() if len(group) > 1 and group[0].prompt]

    if rows[0].is_pair:
        findings += [finding for group in groups for finding in contradicting_pairs(group)]
        length_findings, remarks = length_bias(rows)
        return findings + length_findings, remarks

    contradictions = [found for group in groups if (found := contradicting_answers(group))]
    # Some data sets have several good answers to each prompt on purpose.
    several_answers_are_usual = len(contradictions) >= max(10, len(rows_by_prompt) / 2)
    if several_answers_are_usual and rows[0].label is None and not answers_are_labels(rows):
        remark = f"{len(contradictions):,} prompts have several answers. That is usual in this data, so none is listed."
        return findings, [remark]
    return findings + [finding for found in contradictions for finding in found], []


def _open_copy(name: str, settings: dict[str, Any], folder: Path) -> DataCopy:
    """Return the file that --write_clean names, or raise `Refusal`. It may be in the audit's `folder`."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    if path == (folder / _FILE).resolve():
        raise Refusal(f"--write_clean names {name}, which is where the findings go. Choose another file name.")
    if path.parent == folder.resolve():
        with suppress(OSError):  # `DataCopy` reports a folder that is missing.
            folder.mkdir(parents=True, exist_ok=True)
    return DataCopy("--write_clean", name, settings)


def _most_serious_first(finding: Finding) -> tuple[int, float]:
    return MOST_SERIOUS_FIRST.index(finding.problem), -finding.weight


def _distinct_rows(listed_rows: Iterable[ListedRow]) -> list[Row]:
    """Return each row once, although a mixture may draw it several times. A row in both splits stays in both."""
    rows = {(listed.split, listed.location): Row.from_listed(listed) for listed in listed_rows}
    return list(rows.values())


def _csv_line(finding: Finding) -> dict[str, Any]:
    """Return a finding as a line of audit.csv, by column."""
    row = finding.row
    place = _LOCATION.fullmatch(row.listed.location)
    return {
        "file": place["file"] if place else row.listed.location,
        "line": int(place["line"]) if place else None,
        "item": (place["item"] or "") if place else "",
        "problem": finding.problem,
        "detail": finding.detail,
        "other_row": finding.other.listed.location if finding.other else "",
        "prompt": row.prompt,
        "answer": row.answers[0] if row.answers else "",
        "rejected": row.answers[1] if row.is_pair else "",
        "suggestion": finding.suggestion,
    }


def _own_cells(row: Row, names: dict[str, str]) -> dict[str, Any]:
    """Return the row's own columns, under the `names` that they have in audit.csv."""
    return {names[column]: without_file_content(value) for column, value in row.listed.source_columns.items()}


def _write_csv(files: WrittenFiles, lines: list[dict[str, Any]], folder: Path) -> None:
    """Write audit.csv, with each text shortened to one printable line."""

    def as_cell(value: object) -> object:
        value = getattr(value, "spelling", value)  # A JSON file's number 1.10 may be a version or an id.
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return printable(gist(value, _LONGEST_CELL)) if isinstance(value, str) else value

    shortened = [{column: as_cell(value) for column, value in line.items()} for line in lines]
    try:
        files.write(_FILE, "".join(csv_lines(shortened, COLUMNS)))
    except OSError as error:
        raise Refusal(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error


def _print_summary(rows: list[Row], findings: list[Finding], counts: dict[str, int], remarks: list[str]) -> None:
    """Print how many rows have each problem (`counts`), then the first findings, then the closing `remarks`."""
    rows_by_split = Counter(row.listed.split for row in rows)
    row_counts = " and ".join(f"{count:,} {split}" for split, count in rows_by_split.items())
    flagged_rows = {(finding.row.listed.split, finding.row.listed.location) for finding in findings}
    if flagged_rows:
        say(f"\nOf {row_counts} rows, {len(flagged_rows):,} need a look.")
        say(table([[problem, f"{count:,}"] for problem, count in counts.items()]))
    else:
        say(f"\nNothing was found in {row_counts} rows.")

    for finding in findings[:_FINDINGS_PRINTED]:
        other_row = f" ({finding.other.listed.location})" if finding.other else ""
        say(f"{finding.row.listed.location}: {finding.problem}: {gist(finding.detail, 160)}{other_row}")
    for remark in remarks:
        say(remark)
