"""Remember which job wrote a best-of-n output file, so that running it again doesn't pay for the answers twice."""

import json
from collections.abc import Mapping
from pathlib import Path

from recipes.storage.written import WrittenFiles
from trainers.runtime.files import checksum, read_versioned, write_json


def record_finished_job(output: Path, job: str, outcomes: Mapping[str, int]) -> None:
    """Note that the job with this digest has written all of `output`, and what became of its prompts."""
    write_json(_record_file(output), {"job": job, "checksum": checksum(output), "outcomes": outcomes})


def outcomes_of_finished_job(output: Path, job: str) -> dict[str, int] | None:
    """Return the recorded outcomes if this job wrote `output`, and the file is unchanged. Otherwise return None."""
    try:
        record = read_versioned(_record_file(output))
        is_finished = record["job"] == job and record["checksum"] == checksum(output)
        return record["outcomes"] if is_finished else None
    except (OSError, KeyError, UnicodeError, json.JSONDecodeError):
        return None


def _record_file(output: Path) -> Path:
    path = output.resolve()
    return WrittenFiles(path.parent).private / f"{path.name}.finished.json"
