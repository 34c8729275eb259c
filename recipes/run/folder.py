"""The run folder: who holds it, what a run wrote there, and how far that run got."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recipes.files import FORMAT_VERSION, read_versioned, remove, sync_tree, write_json, writing_to
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import on_main_process

STATE_FILE = "run_state.json"
_SIDE_OUTPUTS = ("run.yaml", "data_report.json", "samples.jsonl", "reference_log_probs")
_WOULD_BE_REPLACED = ("config.json", "adapter_config.json", "tokenizer_config.json", "README.md", "*.safetensors")


@dataclass(frozen=True)
class RunState:
    identity: dict[str, Any]  # see identity.py
    steps: int
    finished: bool = False
    resumed_from: str | None = None
    results: list[str] = field(default_factory=list)  # the files of the final save
    hub: dict[str, Any] = field(default_factory=dict)  # where the result is to go
    pushed_to: list[Any] | None = None
    format_version: int = FORMAT_VERSION


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.staging = self.path / ".staging"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder's lock, which the system lets go of however the process ends."""
        lock = FileLock(self.path / ".lock", thread_local=False)
        is_new = not self.path.exists()

        def claim() -> None:
            with writing_to(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    lock.acquire(timeout=0)
                except Timeout:
                    message = f"Another job is using {self.path}. Wait for it, or choose another --output_dir."
                    raise Refusal(message) from None

        on_main_process(claim)
        try:
            yield
        finally:
            if lock.is_locked and is_new and os.listdir(self.path) == [".lock"]:
                shutil.rmtree(self.path, ignore_errors=True)  # refused before anything was written
            lock.release()

    def state(self) -> RunState | None:
        path = self.path / STATE_FILE
        try:
            return RunState(**read_versioned(path)) if path.is_file() else None
        except (json.JSONDecodeError, TypeError) as error:
            raise Refusal(f"{path} is damaged. Remove it, and the run resumes from its checkpoints.") from error

    def write_state(self, state: RunState) -> None:
        write_json(self.path / STATE_FILE, asdict(state))

    def update_state(self, **changes: Any) -> None:
        if state := self.state():
            self.write_state(replace(state, **changes))

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=checkpoint_step)

    def foreign_files(self) -> list[Path]:
        """The files that a run would replace, in a folder that no run wrote."""
        return [path for pattern in _WOULD_BE_REPLACED for path in self.path.glob(pattern)]

    def clear(self) -> None:
        """Remove what a run wrote, and nothing else."""
        self.update_state(finished=False)
        state = self.state()
        names = [*state.results, *_SIDE_OUTPUTS] if state else []
        events = list(self.path.glob("runs/*/events.out.tfevents.*")) if state else []
        for path in [*self.checkpoints(), *(self.path / name for name in names), *events, self.staging]:
            remove(path)
        for folder in {path.parent for path in events}:
            with suppress(OSError):
                folder.rmdir()

    def adopt_staged(self, state: RunState) -> None:
        """Move a whole result into place. The run counts as finished only once all of it is there."""
        staged = sorted(os.listdir(self.staging))
        sync_tree(self.staging)
        stale = set(state.results) - set(staged)
        self.update_state(finished=False, pushed_to=None, results=[*staged, *stale])
        for name in stale:
            remove(self.path / name)
        for name in staged:
            if (self.path / name).is_dir():
                remove(self.path / name)
            os.replace(self.staging / name, self.path / name)
        self.staging.rmdir()
        self.update_state(finished=True, results=staged)

    def write_failure(self, what: str, error: BaseException) -> RunFailure:
        free = shutil.disk_usage(self.path).free / 1e6
        return RunFailure(
            f"Can't write {what} in {self.path} ({str(error).splitlines()[0]}); the disk has {free:,.0f} MB free. "
            "What was saved before is kept. Make room, then run the same command again."
        )


def checkpoint_step(path: Path) -> int:
    return int(path.name.rpartition("-")[2])
