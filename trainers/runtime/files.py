"""Checksums, and writing a file so that an interruption leaves no half of it."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from trainers.runtime.errors import Refusal

FORMAT_VERSION = 3  # of every file that is ours
_PART, _BLOCK = 1 << 26, 1 << 20  # bytes; stored checksums depend on the first


def check_version(stored: dict[str, Any], path: Path) -> None:
    if stored.get("format_version", 0) > FORMAT_VERSION:
        raise Refusal(f"{path} was written by a newer release of finetune-recipes. Upgrade to read it.")


def read_versioned(path: Path) -> dict[str, Any]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version", 0), int):
        raise json.JSONDecodeError("not one of our objects", "", 0)
    check_version(stored, path)
    return stored


def write_whole(path: Path, content: bytes) -> None:
    """For a name that can only be ours."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def sync(path: Path) -> None:
    """A file, or all in a folder."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())


def checksum(path: Path) -> str:
    """Of the digests of a file's parts, so that a large one is read on several cores."""

    def part(start: int) -> bytes:
        digest = xxhash.xxh3_128()
        with path.open("rb") as file:
            file.seek(start)
            while file.tell() < start + _PART and (block := file.read(_BLOCK)):
                digest.update(block)
        return digest.digest()

    starts = range(0, path.stat().st_size, _PART)
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(part, starts) if len(starts) > 1 else map(part, starts)
        return xxhash.xxh3_128_hexdigest(b"".join(parts))


def damage(folder: Path, checksums: dict[str, str]) -> str | None:
    """What is wrong with the files of a sealed folder, given their checksums by name."""
    for name, expected in checksums.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if checksum(folder / name) != expected:
            return f"{name} is damaged or changed"
    return None


def digest_files(paths: Iterable[Path], samples: int | None = None) -> str:
    """A digest of the files' bytes, or of their sizes and that many evenly spaced blocks of each."""
    digest = xxhash.xxh3_128()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
                file.seek(size // samples if samples else 0, 1)
    return digest.hexdigest()
