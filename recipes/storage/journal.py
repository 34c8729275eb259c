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


class Journal:
    """Holds the answers that earlier attempts saved, and saves new ones. Without a `path`, it saves nothing."""

    def __init__(self, path: Path | None = None) -> None:
        """Load the answers that an earlier attempt saved at `path`. With no path, nothing is saved."""
        self.path = path
        # Set this to keep the file although the command ends normally, because a rerun would retry missing answers.
        self.is_needed_again = False
        self.entries: dict[str, Any] = _read_entries(path) if path and path.is_file() else {}

    def saved_answers(self, keys: list[str]) -> dict[str, Any]:
        """Return the answers that an earlier attempt saved for any of these keys, and tell the user how many."""
        saved = {key: self.entries[key] for key in keys if key in self.entries}
        if saved:
            notice(
                f"{len(saved):,} answers are reused from an earlier attempt that didn't finish. Only missing answers "
                "are requested."
            )
        return saved

    def add(self, entries: Mapping[str, Any]) -> None:
        """Append answers to the file and flush them to disk, for a later attempt. `self.entries` is left unchanged."""
        if not self.path:
            return
        with full_disk_explained("the answers", self.path.parent), self.path.open("a") as file:
            # The newline comes first, to end any partial line that a killed process left.
            file.write("\n" + json.dumps(entries))
            file.flush()
            os.fsync(file.fileno())


def _read_entries(path: Path) -> dict[str, Any]:
    """Return all the answers in a journal file, by key. Lines that a killed process left incomplete are skipped."""
    entries: dict[str, Any] = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            entries |= json.loads(line)
    return entries


@contextmanager
def open_journal(path: Path, output: Path) -> Iterator[Journal]:
    """Open the journal at `path` for the job that writes `output`, and lock other jobs out of it.

    The file is kept if the block fails. It is deleted once the work is done, because its answers could go out of date:
    a server may later serve a different model under the same name.
    """
    with locked(path.with_suffix(".lock"), output):
        journal = Journal(path)
        try:
            yield journal
        except RunFailure as error:
            if not path.exists():
                raise
            raise RunFailure(
                f"{error} The answers so far are kept, and will be reused if you run the same command again."
            ) from error
        if not journal.is_needed_again:
            path.unlink(missing_ok=True)
