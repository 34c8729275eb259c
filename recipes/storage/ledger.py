"""The ledger: the files in which `WrittenFiles` records what this package has written in a folder.

    .recipes/written.json        {"files": {"README.md": [[size, checksum, mtime], ...], ...}, "unfinished": {...}}
    .recipes/written/NAME.json   the "files" that are in the subfolder NAME

Each subfolder has a file of its own, so that recording a checkpoint costs no more after a thousand earlier ones.
"""

import glob
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainers.runtime.files import FORMAT_VERSION, read_versioned, write_json

StoredFingerprint = Sequence[Any]  # This is [size, checksum, mtime].


@dataclass
class LedgerEntries:
    """Some or all of a ledger's content. All names are relative to the output folder."""

    # A file counts as written by this package if it matches any of its fingerprints. The newest comes last.
    files: dict[str, list[StoredFingerprint]] = field(default_factory=dict)
    # These are subfolders that a library is still writing, each with the patterns of the file names that it writes.
    unfinished: dict[str, list[str]] = field(default_factory=dict)


class Ledger:
    """Reads and edits the ledger that is stored in an output folder's `.recipes` subfolder."""

    def __init__(self, private_folder: Path) -> None:
        self._private_folder = private_folder
        self._main_file = private_folder / "written.json"
        self._folder_of_subfolder_files = private_folder / "written"

    def subfolders(self) -> set[str]:
        """Return the names of the top-level subfolders that contain a recorded file."""
        ledger_files = glob.glob("*.json", root_dir=self._folder_of_subfolder_files)
        with_own_ledger_file = {name.removesuffix(".json") for name in ledger_files}
        return with_own_ledger_file | _top_level_names(self._nested_names_in_main_file())

    def read(self, names: Iterable[str] = ()) -> LedgerEntries:
        """Return the entries for the folder's top level, and for each subfolder that one of `names` is or lies in."""
        entries = _read_entries(self._main_file)
        for subfolder in _top_level_names(names):
            entries.files |= _read_entries(self._file_for(subfolder)).files
        return entries

    @contextmanager
    def editing(self, names: Iterable[str] = ()) -> Iterator[LedgerEntries]:
        """Lock the ledger, yield the entries that `read(names)` gives, and save the changes if the block succeeds."""
        self._private_folder.mkdir(parents=True, exist_ok=True)
        # Two commands may write at once, for example if a run is evaluated into its own folder while it trains.
        with FileLock(self._private_folder / "lock"):
            # If the main file lists any files in subfolders, those entries are moved to their subfolders' files.
            names = [*names, *self._nested_names_in_main_file()]
            entries = self.read(names)
            yield entries

            for subfolder in _top_level_names(names):
                inside = {name: stored for name, stored in entries.files.items() if name.startswith(f"{subfolder}/")}
                _write_entries(self._file_for(subfolder), {"files": inside})
            top_level = {name: stored for name, stored in entries.files.items() if "/" not in name}
            _write_entries(self._main_file, {"files": top_level, "unfinished": entries.unfinished})

    def remove_partial_files(self) -> None:
        """Remove the temporary files that a killed command left while it was saving a subfolder's entries."""
        with self.editing():  # While the lock is held, no other command can be writing such a file.
            for partial_file in self._folder_of_subfolder_files.glob(".*.partial"):
                partial_file.unlink()

    def _file_for(self, subfolder: str) -> Path:
        """Return the path of the ledger file that lists what was written in this subfolder."""
        return self._folder_of_subfolder_files / f"{subfolder}.json"

    def _nested_names_in_main_file(self) -> list[str]:
        """Return the names in the main ledger file that lie in a subfolder."""
        return [name for name in _read_entries(self._main_file).files if "/" in name]


def _top_level_names(names: Iterable[str]) -> set[str]:
    """Return the first component of each relative path: "checkpoint-1/optimizer.pt" gives "checkpoint-1"."""
    return {name.partition("/")[0] for name in names}


def _read_entries(path: Path) -> LedgerEntries:
    """Read one file of the ledger. If it is missing or damaged, return no entries.

    That is safe: without entries no file counts as written by this package, so none is overwritten or removed.
    """
    try:
        stored = read_versioned(path)
    except (OSError, UnicodeError, json.JSONDecodeError):
        return LedgerEntries()
    return LedgerEntries(stored.get("files", {}), stored.get("unfinished", {}))


def _write_entries(path: Path, content: dict[str, Any]) -> None:
    """Save "files" and possibly "unfinished" as one file of the ledger, if they differ. Remove it if both are empty."""
    if not any(content.values()):
        path.unlink(missing_ok=True)
    elif LedgerEntries(**content) != _read_entries(path):
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION} | content)
