"""Judge whether a run of release 0.1.0 is given the same data files as when it started.

That release stored no digest of the files, so this goes by their modification times, the number of rows, and the
fingerprints of the prompts that the run trained on.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.compat.prompts import legacy_fingerprints
from recipes.data.load import Data
from recipes.data.splits.cached import CachedSplit
from recipes.storage.files import read_record, read_run_fingerprints
from recipes.storage.written import settings_file

# A reader that has been corrected since finds a few more or fewer rows, for example where a table repeats its header.
_ROW_COUNT_TOLERANCE = 0.05
_TIMESTAMP_FORMAT = "%Y%m%d-%H%M%S"
_TIMESTAMP_LENGTH = len("20250131-142501")


def data_files_look_unchanged(stored: dict[str, Any], run: Path, data: Data, other_files: list[Path]) -> bool:
    """Return whether the data seems to be the same that the run in the folder `run` started with.

    All files must be older than the run, have about as many rows as it read, and have a prompt that it trained on.
    `stored` is the content of its run_state.json or of a checkpoint.json. `other_files` are the files beside the data
    that affect the tokens, such as a chat template.
    """
    data_files = [Path(name) for name in (*data.files, *data.main.linked_files())]
    files = data_files + other_files
    start_time = _start_time(stored, run)
    are_older_than_run = all(file.is_file() and file.stat().st_mtime <= start_time for file in files)
    return are_older_than_run and _has_similar_row_count(run, data) and _has_any_trained_prompt(run, data)


def _start_time(stored: dict[str, Any], run: Path) -> float:
    """Return when the run started, as a Unix time: from its id in the trackers, or else from its run.yaml's time."""
    settings_time = settings_file(run).stat().st_mtime
    # The id begins with the start time. Unlike a file's time, that doesn't change when the folder is copied.
    with suppress(KeyError, ValueError):
        timestamp = stored["trackers"]["name"][:_TIMESTAMP_LENGTH]
        return time.mktime(time.strptime(timestamp, _TIMESTAMP_FORMAT)) + 1  # It was rounded down to the second.
    return settings_time


def _has_similar_row_count(run: Path, data: Data) -> bool:
    """Return whether the data has about as many rows as the run's data report says, or the counts aren't comparable.

    Returns False if the run has no report of its train data.
    """
    old_report = read_record(run / "data_report.json")
    new_report = data.report()
    if "train" not in old_report:
        return False
    if old_report["train"].get("partial"):  # A stream's count says nothing about the size of its files.
        return True
    # The source differs where the run read a whole folder, and this release asks which of its files are train data.
    if old_report["train"]["source"] != new_report["train"]["source"]:
        return True

    # The earlier release counted all dropped rows as train rows. If rows are held out, only the sum of both splits is
    # therefore sure to be the same, and a sample of the rows hides that sum.
    splits = ["train"]
    if data.prompt_split:
        if _is_sampled(data):
            return True
        if "eval" in old_report and "eval" in new_report:
            splits.append("eval")

    old_count = sum(old_report[split]["rows_read"] for split in splits)
    new_count = sum(new_report[split]["rows_read"] for split in splits)
    return abs(new_count - old_count) <= _ROW_COUNT_TOLERANCE * old_count


def _is_sampled(data: Data) -> bool:
    """Return whether --max_train_samples or --max_eval_samples limits a split that isn't streamed."""
    return any(isinstance(split, CachedSplit) and split.selection.limit for split in (data.train, data.eval))


def _has_any_trained_prompt(run: Path, data: Data) -> bool:
    """Return whether the train data has at least one prompt that the run trained on, or True if that can't be known."""
    trained_fingerprints = set(read_run_fingerprints(run).tolist())
    if not trained_fingerprints or not isinstance(data.main, CachedSplit):
        return True

    for example in data.main.selection.examples(set()):
        if example.problem:
            continue
        fingerprints = legacy_fingerprints(example, [example.prompt_identity.system, ""])
        if not trained_fingerprints.isdisjoint(fingerprints):
            return True
    return False
