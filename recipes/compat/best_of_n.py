"""Find the finished part of a best-of-n output file that release 0.1.0 left half written.

That release appended each batch of prompts to the file, after recording the batch in .recipes/NAME.progress.json.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import xxhash

from recipes.storage.written import WrittenFiles
from trainers.runtime.files import read_versioned


class FinishedPart(NamedTuple):
    prompts: int = 0  # This many prompts, from the first on, are done.
    rows: Sequence[dict[str, Any]] = ()  # what was written for them
    outcomes: Mapping[str, int] = MappingProxyType({})  # their number by what became of them


def finished_part(output: Path, identity: tuple[str, str]) -> FinishedPart:
    """Return what an earlier release has finished of this job. That is nothing if its file has been edited since.

    `identity` has the digests of the job and of its scorers' imports.
    """
    try:
        progress = read_versioned(_progress_file(output))
        content = output.read_bytes()
        earlier_batches = content[: progress["size"]]
        written_part_of_last_batch = content[progress["size"] :]
        last_batch = progress["added"].encode()
    except (OSError, KeyError, UnicodeError, json.JSONDecodeError):
        return FinishedPart()

    has_same_earlier_batches = xxhash.xxh3_128_hexdigest(earlier_batches) == progress["digest"]
    is_unedited = has_same_earlier_batches and last_batch.startswith(written_part_of_last_batch)
    job_digest, imports_digest = identity
    is_same_job = progress["identity"] == job_digest and progress.get("imports", imports_digest) == imports_digest
    if not (is_unedited and is_same_job) or progress.get("has_gaps"):
        return FinishedPart()

    rows = [json.loads(line) for line in (earlier_batches + last_batch).splitlines()]
    return FinishedPart(progress["done"], rows, progress["outcomes"])


def forget_progress(output: Path) -> None:
    """Remove the earlier release's record of its progress, once the output file has been written in full."""
    progress_file = _progress_file(output)
    if progress_file.is_file():
        progress_file.unlink()


def _progress_file(output: Path) -> Path:
    path = output.resolve()
    return WrittenFiles(path.parent).private / f"{path.name}.progress.json"
