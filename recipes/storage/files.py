"""The names of a run's own files, and helpers that read them, lock an output and explain failed writes."""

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

RECORD_FILE = "recipe.json"  # It describes what a saved model was trained to do.
STATE_FILE = "run_state.json"
SWEEP_FILE = "sweep.json"  # It has the ranking of a sweep's trials.
LOCK_FILE = ".lock"
FINGERPRINTS_FILE = "train_rows.fingerprints"  # It holds an eight-byte hash of each prompt that was trained on.
RECORD_FILES = (RECORD_FILE, FINGERPRINTS_FILE)

_FINGERPRINT_DTYPE = "<u8"
# Libraries report a full disk with different exception types, so it is recognised by these words in the message.
_SIGNS_OF_FULL_DISK = ("no space left", "file too large", "quota", "write failed", "unexpected pos", "iostream error")


def read_record(path: str | Path | None) -> dict[str, Any]:
    """Return the content of a model's recipe.json at `path`, or {} if there is no such file."""
    try:
        if not path or not Path(path).is_file():
            return {}
        return read_versioned(Path(path))
    except (json.JSONDecodeError, UnicodeError) as error:
        raise Refusal(
            f"{path} is damaged ({error}). Repair it, or replace it with the copy in one of the run's checkpoints."
        ) from None


def run_folder_of(model_folder: Path) -> Path | None:
    """Return the run's folder for that folder itself, one of its checkpoints or its merged model. Otherwise None."""
    if not model_folder.is_dir():
        return None
    model_folder = model_folder.resolve()
    for folder in (model_folder, model_folder.parent):
        if (folder / STATE_FILE).is_file():
            return folder
    return None


def read_fingerprints(folder: Path) -> np.ndarray:
    """Return the hashes of the prompts that the model in `folder` was trained on, or an empty array if it has none."""
    path = folder / FINGERPRINTS_FILE
    if not path.is_file():
        return np.array([], _FINGERPRINT_DTYPE)
    return np.fromfile(path, _FINGERPRINT_DTYPE)


def read_run_fingerprints(run: Path) -> np.ndarray:
    """Return the hashes of the prompts that a run has trained on, possibly with duplicates.

    The checkpoints are read too, because an unfinished run has the hashes only there.
    """
    folders = [run, *run.glob("checkpoint-*")]
    return np.concatenate([read_fingerprints(folder) for folder in folders])


def find_file_damage(file: Path) -> str | None:
    """Try to open a checkpoint's file, and return what is wrong with it, or None if nothing is found.

    This is for checkpoints that have no checksums. Files of an unknown type are not checked.
    """
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix in (".pt", ".pth", ".bin"):
            with zipfile.ZipFile(file) as archive:  # PyTorch's files are zip archives, which have their own checksums.
                if archive.testzip():
                    return f"{file.name} is damaged"
        elif file.suffix == ".json":
            content = json.loads(file.read_bytes())
            if file.name.endswith(".index.json"):
                return _index_problem(file, content.get("weight_map"))
    except (SafetensorError, zipfile.BadZipFile, ValueError):
        return f"{file.name} is truncated"
    return None


def _index_problem(index_file: Path, weight_map: dict[str, str] | None) -> str | None:
    """Return why an index of weights files can't be loaded, or None if each file that it lists is next to it."""
    if not weight_map:
        return f"{index_file.name} lists no weights"
    for shard in weight_map.values():
        if not index_file.with_name(shard).is_file():
            return f"{shard} is missing"
    return None


@contextmanager
def locked(lock_file: Path, output: Path) -> Iterator[None]:
    """Hold `lock_file` for the block, so that only one job writes `output`. Refuse at once if another job holds it.

    The operating system releases the lock however the process ends, so a killed job never leaves it held.
    """
    lock = FileLock(lock_file, thread_local=False)
    try:
        with refusing_if_unwritable(output):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            with suppress(
                Timeout
            ):  # It is an `OSError`, which `refusing_if_unwritable` would report as an unwritable folder.
                lock.acquire(timeout=0)
        if not lock.is_locked:
            raise Refusal(f"Another job is using {output}. Wait for it to finish, or choose another output location.")
        yield
    finally:
        lock.release()


def is_locked(lock_file: Path) -> bool:
    """Return whether a job holds `lock_file`. If this user may not open that file, the answer is False."""
    if not lock_file.is_file():
        return False
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Create `folder` as an empty temporary folder, and remove it after the block, with its parent if that is new.

    The folder has a fixed name and not a random one, so that the next run removes whatever a killed run left in it.
    """
    shutil.rmtree(folder, ignore_errors=True)
    parent_existed = folder.parent.exists()
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if not parent_existed:
            with suppress(OSError):  # The parent stays if something else has been put into it.
                folder.parent.rmdir()


@contextmanager
def refusing_if_unwritable(output_dir: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `Refusal` that names the output.

    Use it around a command's first write, so that an unusable location is refused before any work is done.
    """
    try:
        yield
    except OSError as error:
        raise Refusal(f"Can't write to {output_dir}: {error.strerror}. Choose another output location.") from error


@contextmanager
def full_disk_explained(what: str, folder: Path) -> Iterator[None]:
    """Turn an error from a full disk into a `RunFailure` that says what to do. Let all other errors through.

    `what` names the thing that is being written in `folder`, such as "the merged model".
    """
    try:
        yield
    except RunFailure:  # It already has a message for the user.
        raise
    except (OSError, RuntimeError, SafetensorError) as error:
        message = str(error)
        if not any(sign in message.lower() for sign in _SIGNS_OF_FULL_DISK):
            raise
        first_line = message.splitlines()[0]
        free_megabytes = shutil.disk_usage(folder).free / 1e6
        raise RunFailure(
            f"Can't write {what} in {folder} ({first_line}). The disk has {free_megabytes:,.0f} MB free. Everything "
            "that was saved earlier is kept. Make room on the disk, then run the same command again."
        ) from error
