"""`StoredRun`: what a run's folder says about the run, whichever release wrote it. Nothing in the folder is changed."""

import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from recipes.compat.headlines import current_headline
from recipes.compat.settings import current_run_yaml
from recipes.evaluation.metrics import finite_or_none
from recipes.storage.evaluations import EvaluationRecord, Score, read_evaluation_record
from recipes.storage.files import LOCK_FILE, STATE_FILE, is_locked
from recipes.storage.written import settings_file
from trainers.runtime.errors import Refusal
from trainers.runtime.files import read_versioned, read_versioned_or_empty

# The loader in C is ten times as fast, but PyYAML may have been built without it.
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NOT_SETTINGS = ("format_version", "release", "defaults", "expected_weights")  # the other entries of run.yaml
# A folder with one of these files is a Python or conda environment, whose thousands of subfolders hold no run.
_SIGNS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


@dataclass
class StoredRun:
    folder: Path
    name: str  # as it is shown
    state: str  # "finished", "running", "stopped", "diverged", "failed" or "unreadable"
    started: str = ""  # the date
    planned_steps: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # all that the run used, with its `recipe`
    headline: dict[str, Any] = field(default_factory=dict)  # see recipes/run/headline.py
    results: dict[str, Any] = field(default_factory=dict)  # all_results.json, if the run has finished
    data: str = ""  # the name of its train data
    data_digest: str | None = None
    record: EvaluationRecord = field(default_factory=EvaluationRecord)
    problem: str = ""  # why it is unreadable

    @classmethod
    def read(cls, folder: Path, name: str) -> "StoredRun":
        """Read a run's folder. A damaged one gives an "unreadable" run, so that it doesn't hide the other runs."""
        try:
            state = read_versioned(folder / STATE_FILE)
            settings = _read_settings(folder, state)
            results = read_versioned_or_empty(folder / "all_results.json") if state["finished"] else {}
            train_report = read_versioned_or_empty(folder / "data_report.json").get("train", {})
            return cls(
                folder=folder,
                name=name,
                state="finished" if state["finished"] else _state_of_unfinished_run(folder),
                started=state.get("origin", {}).get("start_date") or _date_of(settings_file(folder)),
                planned_steps=state["steps"],
                settings=settings,
                headline=current_headline(state, settings, results),
                results=results,
                data=train_report.get("source") or settings.get("dataset_name") or "",
                data_digest=state.get("data_digest"),
                record=read_evaluation_record(folder),
            )
        except Refusal as refusal:  # It is from a newer release.
            return cls(folder, name, "unreadable", problem=str(refusal))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
            problem = f"Its {STATE_FILE} or its run.yaml is missing or damaged."
            return cls(folder, name, "unreadable", problem=problem)

    @property
    def base(self) -> str:
        """The model that the run started from."""
        return self.settings.get("model_name_or_path") or ""

    @property
    def score(self) -> float | None:
        """The saved model's main metric on the run's own eval rows, or None if that is unknown."""
        return finite_or_none(self.results.get(f"eval_{self.headline.get('metric')}"))

    @property
    def train_loss(self) -> float | None:
        return finite_or_none(self.results.get("train_loss"))

    @property
    def test_score(self) -> Score | None:
        """The score from the newest `recipes evaluate`, other than on a regression set.

        An older one is preferred if it is a better test: with the model's own prompt, on other rows than training's
        eval rows, and on all of them.
        """
        scores = [score for score in reversed(self.record.newest_scores()) if not score.is_regression_set]
        return min(scores, key=attrgetter("has_other_prompt", "is_eval_rows_of_run", "is_sample"), default=None)

    @property
    def regression_scores(self) -> list[Score]:
        return [score for score in self.record.newest_scores() if score.is_regression_set]

    @property
    def step(self) -> int:
        """The last step that is saved."""
        return self._trainer_state.get("global_step", 0)

    @property
    def progress(self) -> str:
        """The state in words, such as "stopped, 30 of 100 steps saved"."""
        if self.state in ("running", "stopped"):
            return f"{self.state}, {self.step:,} of {self.planned_steps:,} steps saved"
        return self.state

    def curve(self, name: str) -> dict[int, float]:
        """Return the finite values that training has logged under a name, by step."""
        history = self._trainer_state.get("log_history", ())
        return {entry["step"]: entry[name] for entry in history if finite_or_none(entry.get(name)) is not None}

    @cached_property
    def _trainer_state(self) -> dict[str, Any]:
        """The trainer_state.json of the run's result, or else that of its newest checkpoint."""
        if self.state == "finished":
            return read_versioned_or_empty(self.folder / "trainer_state.json")
        # A checkpoint's manifest is written last. While a run is extended, its result is older than its checkpoints.
        checkpoints = [manifest.parent for manifest in self.folder.glob("checkpoint-*/checkpoint.json")]
        newest = max(checkpoints, key=lambda path: (len(path.name), path.name), default=None)
        return read_versioned_or_empty(newest / "trainer_state.json") if newest else {}


def find_runs(folder_name: str) -> list[StoredRun]:
    """Return the runs in a folder and in all its subfolders, oldest first. Each is named by its path."""
    root = Path(folder_name).expanduser()
    if not root.is_dir():
        raise Refusal(f"There is no folder {folder_name}.")
    runs = [StoredRun.read(folder, str(folder)) for folder in _run_folders(root)]
    return sorted(runs, key=lambda run: (run.started, run.name))


def _run_folders(root: Path) -> list[Path]:
    """Search for folders with a run_state.json. Links are followed last, so that a run gets its own folder's name."""
    found = []
    visited = set()
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        real_path = os.path.realpath(folder)
        if real_path in visited:
            continue
        visited.add(real_path)

        entries = []
        with suppress(OSError):  # Another user's folder may be closed to us.
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        if STATE_FILE in names:
            found.append(folder)
        if names & _SIGNS_OF_AN_ENVIRONMENT:
            continue

        for entry in entries:
            if entry.name.startswith((".", "checkpoint-")) or not _is_folder(entry):
                continue
            if entry.is_symlink():
                waiting.append(folder / entry.name)
            else:
                waiting.appendleft(folder / entry.name)
    return found


def _is_folder(entry: os.DirEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # It is a link that leads to itself.
        return False


def _read_settings(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Return the value of each setting that the run used, and its number of processes."""
    path = settings_file(folder)
    stored = current_run_yaml(yaml.load(path.read_bytes(), _YAML_LOADER), path)
    # The oldest run.yaml files list no defaults, but a run's identity has all that decide its weights.
    identity = state["identity"]
    from_identity = {name.removeprefix("--"): value for name, value in identity.items() if name.startswith("--")}
    listed = {name: value for name, value in stored.items() if name not in _NOT_SETTINGS}
    return from_identity | stored.get("defaults", {}) | listed | {"processes": identity.get("processes", 1)}


def _state_of_unfinished_run(folder: Path) -> str:
    if is_locked(folder / LOCK_FILE):
        return "running"
    status_in_sweep = read_versioned_or_empty(folder / "trial.json").get("status")
    return status_in_sweep if status_in_sweep in ("diverged", "failed") else "stopped"


def _date_of(path: Path) -> str:
    return date.fromtimestamp(path.stat().st_mtime).isoformat()
