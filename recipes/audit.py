"""List the rows of a data set that need a look, worst first. No data is changed."""

import importlib
import os
import re
import sys
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from recipes import sft
from recipes.audits import checks
from recipes.audits.folds import unlikely_rows
from recipes.audits.rows import Finding, Row
from recipes.toolkit import (
    RECIPES,
    DataArguments,
    WrittenFiles,
    command,
    csv_lines,
    gist,
    given_settings,
    parse_flags,
    printable,
    read_rows,
    say,
    table,
)
from trainers import Refusal

HELP = f"""usage: recipes audit [MODEL] --dataset_name DATA [--folds N] [--name value ...]

{__doc__}

Example:
  recipes audit --dataset_name data.jsonl
  recipes audit HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name data.jsonl --folds 3

Settings:
  --dataset_name        A file, folder, glob or hub id. An eval split is read too.
  --eval_dataset_name   A separate file of eval rows.
  --config              A run's settings, of which those about the data are taken.
  --folds               With a model: train it N times, and score each row with the one that never saw it.
  --output_dir          The folder for audit.csv and the folds' runs (outputs/audit).

Rows are read as in training, with --columns, --prompt_template and --answer_columns. The folds train with LoRA, and
take the settings of `recipes sft --help`, such as --learning_rate and --num_train_epochs."""

COLUMNS = ("file", "line", "item", "problem", "detail", "other_row", "prompt", "answer", "rejected", "suggestion")
_READING = {field.name for field in fields(DataArguments)} | {"seed", "data_seed", "dataset_text_field"}
_NOT_TAKEN = ("push_to_hub", "dry_run", "streaming", "eval_fold", "resume_from_checkpoint", "merge_adapter")
_SHOWN = 5


@dataclass
class AuditArguments:
    folds: int | None = None


_CLASSES = (AuditArguments, *sft.RECIPE.dataclasses)


def run(model: str | os.PathLike | None = None, **flags: Any) -> dict[str, Any]:
    """Returns the `findings` of audit.csv, their `counts` by problem, `remarks`, and with folds each row's `losses`."""
    config = flags.pop("config", None)
    settings = given_settings(_CLASSES, flags | ({"model_name_or_path": model} if model else {}), "sft")
    folds, folder = settings.pop("folds", None), Path(settings.pop("output_dir", "outputs/audit")).expanduser()
    _refuse_unfit(settings, folds)
    label_is_verdict = False
    if config:
        recipe, data_settings = _data_settings(config, flags)
        settings = data_settings | settings
        label_is_verdict = recipe.format.label_is_verdict
    inputs, listed = read_rows(**settings, label_is_verdict=label_is_verdict)
    files = WrittenFiles(folder, inputs)
    # A mixture may draw a row several times. A row that is in both splits stays in both, as that is a leak.
    every = list({(one.split, one.location): Row.of(one) for one in listed}.values())
    if not every:
        raise Refusal("The data has no rows. Check the file and the split.")
    if files.is_input("audit.csv"):
        raise Refusal(f"The list would replace the data in {folder / 'audit.csv'}. Choose another --output_dir.")
    rows = [row for row in every if not row.listed.problem]
    if not rows:
        raise Refusal(f"No row can be used. {every[0].listed.location}: {every[0].listed.problem}.")
    findings, remarks = checks.check(rows)
    findings += [Finding(row, checks.UNUSABLE, row.listed.problem) for row in every if row.listed.problem]
    losses: dict[str, float] = {}
    if folds:
        if not rows[0].answers:
            raise Refusal("--folds scores answers, and the rows have none. Name them with --answer_columns.")
        unlikely, losses = unlikely_rows(rows, settings, folds, folder)
        findings += unlikely
        remarks.append(f"{len(losses):,} rows were scored by a model that never saw them. It can be wrong too.")
    findings.sort(key=lambda finding: (checks.WORST_FIRST.index(finding.problem), -finding.weight))
    lines = list(map(_line, findings))
    try:
        files.write("audit.csv", "".join(csv_lines([_as_text(line) for line in lines], COLUMNS)))
    except OSError as error:
        raise Refusal(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    counts = dict(Counter(finding.problem for finding in findings))
    _show(every, findings, counts, remarks)
    say(f"Saved to {folder / 'audit.csv'}")
    return {"findings": lines, "counts": counts, "remarks": remarks, "losses": losses}


def main(argv: list[str] | None = None) -> None:
    with command():
        run(**parse_flags(_CLASSES, (sys.argv[1:] if argv is None else argv) or ["--help"], HELP))


def _refuse_unfit(settings: dict[str, Any], folds: int | None) -> None:
    if Path(settings.get("model_name_or_path", "")).is_file():
        raise Refusal("The first argument is a model. Name the data with --dataset_name.")
    if folds is not None and (folds < 2 or not settings.get("model_name_or_path")):
        raise Refusal("--folds takes a number from 2 up, and a model to train as the first argument.")
    if not folds and "model_name_or_path" in settings:
        raise Refusal("The model is trained on folds of the data. Add --folds 3, or leave the model out.")
    for name in filter(settings.get, _NOT_TAKEN):
        raise Refusal(f"An audit takes no --{name}. Leave it out.")
    for name in () if folds else sorted(settings.keys() - _READING):
        raise Refusal(f"--{name} has no effect without a model and --folds. Add those, or leave it out.")


def _data_settings(config: str | os.PathLike, flags: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the first recipe that takes the config, and the config's settings about the data."""
    overriding, errors = {name: value for name, value in flags.items() if name in _READING}, []
    for name in RECIPES:
        try:
            recipe = importlib.import_module(f"recipes.{name}").RECIPE
            given = given_settings(recipe.dataclasses, overriding | {"config": config}, name)
            about_data = given.keys() & _READING - set(_NOT_TAKEN)
            return recipe, {setting: given[setting] for setting in about_data}
        except Refusal as error:
            errors.append(error)
    raise errors[0]


def _line(finding: Finding) -> dict[str, Any]:
    row, location = finding.row, finding.row.listed.location
    place = re.fullmatch(r"(.*?), (?:line|row) (\d+)(?:,? \(?(.*?)\)?)?", location)
    file, line, item = (place[1], int(place[2]), place[3] or "") if place else (location, None, "")
    texts = [row.prompt, *row.answers, "", ""][:3]
    other = finding.other.listed.location if finding.other else ""
    cells = [file, line, item, finding.problem, finding.detail, other, *texts, finding.suggestion]
    return dict(zip(COLUMNS, cells, strict=True))


def _as_text(line: dict[str, Any]) -> dict[str, Any]:
    """Return the line with each text shortened to one printable line."""
    return {name: printable(gist(value, 1000)) if isinstance(value, str) else value for name, value in line.items()}


def _show(rows: list[Row], findings: list[Finding], counts: dict[str, int], remarks: list[str]) -> None:
    splits = " and ".join(f"{count:,} {split}" for split, count in Counter(row.listed.split for row in rows).items())
    listed = len({(finding.row.listed.split, finding.row.listed.location) for finding in findings})
    say(f"\nOf {splits} rows, {listed:,} need a look." if listed else f"\nNothing was found in {splits} rows.")
    if counts:
        say(table([[problem, f"{count:,}"] for problem, count in counts.items()]))
    for finding in findings[:_SHOWN]:
        other = f" ({finding.other.listed.location})" if finding.other else ""
        say(f"{finding.row.listed.location}: {finding.problem}: {gist(finding.detail, 160)}{other}")
    for remark in remarks:
        say(remark)


if __name__ == "__main__":
    main()
