"""Judge whether a run of release 0.1.0 is given the files that it had. It stored no digest of them."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.compat.prompts import earlier_fingerprints
from recipes.data.load import Data
from recipes.data.splits.cached import CachedSplit
from recipes.storage.files import read_record, read_run_fingerprints
from recipes.storage.written import settings_file

_ROW_COUNT_TOLERANCE = 0.05  # a corrected reader finds a few rows more or fewer, as where a header is repeated


def look_unchanged(stored: dict[str, Any], run: Path, data: Data, other_files: list[Path]) -> bool:
    """Whether all files are older than the run, with about as many rows as it read and prompts that it trained on."""
    files = [*map(Path, data.files), *map(Path, data.main.linked_files()), *other_files]
    started_at = _start_time(stored, run)
    if not all(file.is_file() and file.stat().st_mtime <= started_at for file in files):
        return False
    return _has_as_many_rows(run, data) and _has_trained_prompts(run, data)


def _start_time(stored: dict[str, Any], run: Path) -> float:
    """The run's name in the trackers begins with its time, to the second. Copying a folder doesn't change that."""
    written_at = settings_file(run).stat().st_mtime
    with suppress(KeyError, ValueError):
        return time.mktime(time.strptime(stored["trackers"]["name"][:15], "%Y%m%d-%H%M%S")) + 1
    return written_at


def _has_as_many_rows(run: Path, data: Data) -> bool:
    then = read_record(run / "data_report.json")
    now = data.report()
    if "train" not in then or then["train"].get("partial"):  # a stream's count says nothing of its files
        return "train" in then
    if then["train"]["source"] != now["train"]["source"]:  # today asks which files of its folder are train data
        return True
    # Rows that were dropped stayed on the train side, so with held-out rows only the sum is sure to be the same.
    if data.prompt_split and _is_sampled(data):  # and a sample hides the sum
        return True
    sides = ["train", "eval"] if data.prompt_split and "eval" in then and "eval" in now else ["train"]
    rows_then = sum(then[side]["rows_read"] for side in sides)
    rows_now = sum(now[side]["rows_read"] for side in sides)
    return abs(rows_now - rows_then) <= _ROW_COUNT_TOLERANCE * rows_then


def _is_sampled(data: Data) -> bool:
    return any(isinstance(split, CachedSplit) and split.selection.limit for split in (data.train, data.eval))


def _has_trained_prompts(run: Path, data: Data) -> bool:
    fingerprints = set(read_run_fingerprints(run).tolist())
    if not fingerprints or not isinstance(data.main, CachedSplit):
        return True  # nothing shows otherwise
    examples = (example for example in data.main.selection.examples(set()) if not example.problem)
    keys = (key for one in examples for key in earlier_fingerprints(one, [one.prompt_identity.system, ""]))
    return any(key in fingerprints for key in keys)
