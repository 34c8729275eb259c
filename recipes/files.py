"""Read our own files, and write files so that an interruption or a mistyped name loses nothing."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainers.runtime.errors import Refusal

FORMAT_VERSION = 1  # of the JSON files that a run is resumed or opened from
RECORD_FILE = "recipe.json"


def read_versioned(path: Path) -> dict[str, Any]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    if stored.get("format_version", 0) > FORMAT_VERSION:
        raise Refusal(f"{path} was written by a newer release of finetune-recipes. Upgrade to read it.")
    return stored


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_tree(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            _sync(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing_to(output_dir: Path) -> Iterator[None]:
    """Around a command's first write, so that an unusable folder is refused before any work."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"Can't write to {output_dir}: {error.strerror}. Choose another --output_dir.") from error


def refuse_unless_replaceable(flag: str, path: str, first_keys: tuple[str, ...]) -> None:
    """An output file may replace an earlier output of its kind, known by its first key, and nothing else."""
    if Path(path).is_dir():
        raise Refusal(f"{flag} {path} is a folder. Name a file.")
    if Path(path).is_file():
        with open(path, "rb") as file:
            start = file.read(64)
        if start and not start.startswith(tuple(f'{{"{key}": '.encode() for key in first_keys)):
            raise Refusal(f"{flag} would replace {path}, which holds something else. Name another file.")


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
