"""Write files atomically, check their format version, and compute their checksums."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from trainers.runtime.errors import Refusal

FORMAT_VERSION = 3  # The files that this package writes store this number as "format_version".

# Stored checksums depend on the size of a part, and stored digests of sampled files on the size of a block.
_PART_BYTES = 1 << 26
_BLOCK_BYTES = 1 << 20
_CHECKSUM_THREADS = 8


def check_version(stored: dict[str, Any], path: Path) -> None:
    """Refuse the content of a file if its format is newer than this release can read."""
    if stored.get("format_version", 0) > FORMAT_VERSION:
        raise Refusal(f"{path} was written by a newer release of finetune-recipes. Upgrade the package to read it.")


def read_versioned(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file that this package wrote, and refuse a file from a newer release.

    Valid JSON of another shape raises `JSONDecodeError` too, so that callers treat it like any other damaged file.
    """
    stored = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version", 0), int):
        raise json.JSONDecodeError("expected a JSON object with an integer format_version", "", 0)
    check_version(stored, path)
    return stored


def read_versioned_or_empty(path: Path) -> dict[str, Any]:
    """Return what `read_versioned` does, or {} if the file is missing or damaged."""
    try:
        return read_versioned(path)
    except (OSError, UnicodeError, json.JSONDecodeError):
        return {}


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file atomically, so that an interruption leaves either the old content or the new.

    An existing file is replaced without any check, so don't use this for a path that may hold a file of the user's.
    """
    temporary = path.with_name(f".{path.name}.partial")
    try:
        temporary.write_bytes(content)
        flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write a value atomically as indented JSON, replacing any file at that path."""
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def flush_to_disk(path: Path) -> None:
    """Flush a file, or every file below a folder, to the disk."""
    for entry in [path, *path.rglob("*")]:
        if entry.is_file():
            with entry.open("rb+") as file:
                os.fsync(file.fileno())


def checksum(path: Path) -> str:
    """Return a file's checksum. It is a hash of the hashes of the file's parts, so that threads can share the work."""

    def hash_part(start: int) -> bytes:
        digest = xxhash.xxh3_128()
        with path.open("rb") as file:
            file.seek(start)
            while file.tell() < start + _PART_BYTES:
                block = file.read(_BLOCK_BYTES)
                if not block:
                    break
                digest.update(block)
        return digest.digest()

    starts = range(0, path.stat().st_size, _PART_BYTES)
    if len(starts) > 1:
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
            part_hashes = list(pool.map(hash_part, starts))
    else:
        part_hashes = [hash_part(start) for start in starts]
    return xxhash.xxh3_128_hexdigest(b"".join(part_hashes))


def find_damaged_file(folder: Path, checksums: dict[str, str]) -> str | None:
    """Compare a folder's files with their checksums, given by file name. Describe the first problem, or return None."""
    for name, expected in checksums.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if checksum(folder / name) != expected:
            return f"{name} is damaged or was changed"
    return None


def digest_files(paths: Iterable[Path], samples: int | None = None) -> str:
    """Return one hash of the sizes and contents of the files. Their names don't count.

    With `samples`, at most about that many evenly spaced blocks of each file are read, which is quick for huge files.
    """
    digest = xxhash.xxh3_128()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        bytes_to_skip = size // samples if samples else 0
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                file.seek(bytes_to_skip, os.SEEK_CUR)
    return digest.hexdigest()
