"""Answers as they arrive, one a line, so that a command that stops needn't get them again."""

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
    """Without a file it keeps nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.is_needed_again = False  # The work has ended, but the same command would ask for missing answers.
        self.entries: dict[str, Any] = {}
        if path and path.is_file():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # a kill cut it short
                    self.entries |= json.loads(line)

    def found(self, keys: list[str]) -> dict[str, Any]:
        found = {key: self.entries[key] for key in keys if key in self.entries}
        if found:
            notice(f"{len(found):,} answers are taken from the attempt that stopped")
        return found

    def add(self, entries: Mapping[str, Any]) -> None:
        if self.path:
            with full_disk_explained("the answers", self.path.parent), self.path.open("a") as file:
                file.write("\n" + json.dumps(entries))
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def journal_of(path: Path, output: Path) -> Iterator[Journal]:
    """For the one job that writes `output`. It goes once the work is done, as a server may later hold another model."""
    with locked(path.with_suffix(".lock"), output):
        journal = Journal(path)
        try:
            yield journal
        except RunFailure as error:
            if not path.exists():
                raise
            raise RunFailure(f"{error} The answers so far are kept for the same command.") from error
        if not journal.is_needed_again:
            path.unlink(missing_ok=True)
