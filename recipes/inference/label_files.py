"""Read the labels that --choices names: the labels themselves, a file of them, or the folders of runs."""

import json
from collections.abc import Sequence
from pathlib import Path

from recipes.config.data_files import FORMATS
from recipes.data.read.options import ReadOptions
from recipes.data.read.text import TextFile
from recipes.inference.names import best_run_if_sweep
from recipes.storage.files import RECORD_FILE
from recipes.task.record import Task
from trainers.runtime.errors import Refusal

_HOW_TO_LIST_LABELS = "Write one label on each line of a .txt file, or a list of strings in a .json file."


def read_labels(given: Sequence[str], encoding: str | None) -> tuple[str, ...]:
    """Return the distinct labels that the values of --choices stand for. `encoding` is that of a file of labels."""
    runs = [name for name in given if _is_trained_model(name)]
    if runs and len(runs) == len(given):
        labels = [label for run in runs for label in _labels_of_run(run)]
    elif len(given) == 1:
        labels = _labels_in_file(given[0], encoding)
    else:
        _refuse_paths_among_labels(given, runs)
        labels = list(given)

    distinct = tuple(dict.fromkeys(label.strip() for label in labels if label.strip()))
    if len(distinct) < 2:
        raise Refusal(f"--choices {' '.join(given)} gives fewer than two labels. {_HOW_TO_LIST_LABELS}")
    return distinct


def _task_file(name: str) -> Path:
    return Path(best_run_if_sweep(name)).expanduser() / RECORD_FILE


def _is_trained_model(name: str) -> bool:
    try:
        return _task_file(name).is_file()
    except OSError:  # A label may be too long for a path.
        return False


def _labels_of_run(name: str) -> list[str]:
    labels = Task.from_file(_task_file(name)).labels
    if not labels:
        raise Refusal(
            f"--choices names the run {name}, which has no labels. Train it with --label_column, or name a file of "
            "labels."
        )
    return labels


def _refuse_paths_among_labels(given: Sequence[str], runs: list[str]) -> None:
    """Refuse several values of which some are runs or data files, since their names would become labels."""
    files = [name for name in given if Path(name).suffix.lower() in FORMATS and Path(name).expanduser().is_file()]
    if runs or files:
        raise Refusal(
            f"--choices has {[*runs, *files][0]} beside other values. Give only labels, only folders of runs, or a "
            "single file."
        )


def _labels_in_file(name: str, encoding: str | None) -> list[str]:
    """Return the lines of a text file, or the strings in a JSON file. Refuse any other kind of data file."""
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if suffix in FORMATS and suffix not in (".txt", ".json") and path.is_file():
        # The first row of a table could be a header or a label, and any of its columns could hold the labels.
        raise Refusal(f"--choices can't tell which cells of {name} are labels. {_HOW_TO_LIST_LABELS}")
    try:
        lines = list(TextFile(str(path), name, set(), ReadOptions(encoding)).lines())
    except OSError as error:
        raise Refusal(f"--choices can't read {name}: {error.strerror}. {_HOW_TO_LIST_LABELS}") from error
    if suffix != ".json":
        return lines

    try:
        labels = json.loads("".join(lines))
    except ValueError:
        labels = None
    if not (isinstance(labels, list) and all(isinstance(label, str) for label in labels)):
        raise Refusal(f"--choices names {name}, which is not a JSON list of strings. {_HOW_TO_LIST_LABELS}")
    return labels
