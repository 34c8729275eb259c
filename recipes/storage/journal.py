"""Save a model's answers as they arrive, so that an interrupted command doesn't have to generate them again.

The journal is a file with one JSON object a line. Each object maps the keys of some requests to their answers.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from recipes.storage.files import full_disk_explained, locked
from trainers.runtime.console import notice
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import write_atomically


class Journal:
    """Holds the answers that earlier attempts saved, and saves new ones. Without a `path`, it saves nothing."""

    def __init__(self, path: Path | None = None, is_lasting: bool = False) -> None:
        """Load the answers that an earlier attempt saved at `path`. With no path, nothing is saved.

        A lasting journal keeps its answers after the job has finished, for later jobs that have some of the same rows.
        """
        self.path = path
        self.is_lasting = is_lasting
        # Set this to keep the file although the command ends normally, because a rerun would retry missing answers.
        self.is_needed_again = False
        self.entries: dict[str, Any] = _read_entries(path) if path and path.is_file() else {}
        self._used_keys: set[str] = set()

    def saved_answers(self, keys: list[str]) -> dict[str, Any]:
        """Return the answers that an earlier attempt saved for any of these keys, and tell the user how many."""
        saved = {key: self.entries[key] for key in keys if key in self.entries}
        self._used_keys.update(saved)
        if saved and not self.is_lasting:
            notice(
                f"{len(saved):,} answers are reused from an earlier attempt that didn't finish. Only missing answers "
                "are requested."
            )
        return saved

    def add(self, entries: Mapping[str, Any]) -> None:
        """Append answers to the file and flush them to disk, for a later attempt. `self.entries` is left unchanged."""
        if not self.path:
            return
        self._used_keys.update(entries)
        with full_disk_explained("the answers", self.path.parent), self.path.open("a") as file:
            # The newline comes first, to end any partial line that a killed process left.
            file.write("\n" + json.dumps(entries))
            file.flush()
            os.fsync(file.fileno())

    def remove_used_answers(self) -> None:
        """Remove this job's answers from the file. Those of another job, which was stopped, are kept for that job."""
        if not self.path:
            return
        of_other_jobs = {key: answer for key, answer in self.entries.items() if key not in self._used_keys}
        if of_other_jobs:
            write_atomically(self.path, json.dumps(of_other_jobs).encode())
        else:
            self.path.unlink(missing_ok=True)


def _read_entries(path: Path) -> dict[str, Any]:
    """Return all the answers in a journal file, by key. Lines that a killed process left incomplete are skipped."""
    entries: dict[str, Any] = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            entries |= json.loads(line)
    return entries


@contextmanager
def open_journal(path: Path, output: Path, is_lasting: bool = False) -> Iterator[Journal]:
    """Open the journal at `path` for the job that writes `output`, and lock other jobs out of it.

    The answers are kept if the block fails. Unless the journal is lasting, they are removed once the work is done,
    because they could go out of date: a server may later serve a different model under the same name.
    """
    with locked(path.with_suffix(".lock"), output):
        journal = Journal(path, is_lasting)
        try:
            yield journal
        except RunFailure as error:
            if not path.exists():
                raise
            raise RunFailure(
                f"{error} The answers so far are kept, and will be reused if you run the same command again."
            ) from error
        if not (is_lasting or journal.is_needed_again):
            journal.remove_used_answers()
