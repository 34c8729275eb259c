"""Our files' names, a lock, a scratch folder, and messages for what can go wrong while writing."""

import json
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import read_versioned

RECORD_FILE, STATE_FILE, LOCK_FILE = "recipe.json", "run_state.json", ".lock"
FINGERPRINTS_FILE = "train_rows.fingerprints"  # eight bytes for each prompt
RECORD_FILES = (RECORD_FILE, FINGERPRINTS_FILE)
_WRITE_ERRORS = ("no space left", "file too large", "quota", "write failed", "unexpected pos", "iostream error")


def read_record(path: str | Path | None) -> dict[str, Any]:
    """A model's recipe.json, or nothing where it has none."""
    try:
        return read_versioned(Path(path)) if path and Path(path).is_file() else {}
    except (json.JSONDecodeError, UnicodeError) as error:
        raise Refusal(
            f"{path} is damaged ({error}). Correct it, or copy it from one of the run's checkpoints."
        ) from None


def read_fingerprints(folder: Path) -> np.ndarray:
    """Return the fingerprints of the rows that a saved model was trained on. There are none where they aren't known."""
    path = folder / FINGERPRINTS_FILE
    return np.fromfile(path, "<u8") if path.is_file() else np.array([], "<u8")


def read_run_fingerprints(run: Path) -> np.ndarray:
    """Return those of a run, which until it has finished are only in its checkpoints."""
    return np.concatenate([read_fingerprints(folder) for folder in (run, *run.glob("checkpoint-*"))])


def unreadable(file: Path) -> str | None:
    """What opening a checkpoint's file shows to be wrong with it, where there is no checksum."""
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix in (".pt", ".pth", ".bin"):
            with zipfile.ZipFile(file) as archive:  # torch's archives have checksums of their own
                if archive.testzip():
                    return f"{file.name} is damaged"
        elif file.suffix == ".json":
            content = json.loads(file.read_bytes())
            for shard in content["weight_map"].values() if file.name.endswith(".index.json") else ():
                if not file.with_name(shard).is_file():
                    return f"{shard} is missing"
    except (SafetensorError, zipfile.BadZipFile, ValueError):
        return f"{file.name} is cut short"
    return None


@contextmanager
def locked(lock_file: Path, output: Path) -> Iterator[None]:
    """One job at a time writes `output`. The system lets go of the lock however the process ends."""
    lock = FileLock(lock_file, thread_local=False)
    try:
        with writing_to(output):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire(timeout=0)
        if not lock.is_locked:
            raise Refusal(f"Another job is using {output}. Wait for it, or choose another place for the output.")
        yield
    finally:
        lock.release()


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An empty folder for this block. Its name is fixed, so the next run removes what a killed one left."""
    shutil.rmtree(folder, ignore_errors=True)
    had_parent = folder.parent.exists()
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if not had_parent:
            with suppress(OSError):
                folder.parent.rmdir()


@contextmanager
def writing_to(output_dir: Path) -> Iterator[None]:
    """Around a command's first write, so that an unusable folder is refused before any work."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"Can't write to {output_dir}: {error.strerror}. Choose another place for the output.") from error


@contextmanager
def full_disk_explained(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RunFailure) or not any(sign in str(error).lower() for sign in _WRITE_ERRORS):
            raise
        free = shutil.disk_usage(folder).free / 1e6
        raise RunFailure(
            f"Can't write {what} in {folder} ({str(error).splitlines()[0]}); the disk has {free:,.0f} MB free. "
            "What was saved before is kept. Make room, then run the same command again."
        ) from error
