"""The cache of tokenised data, which several commands may use at the same time.

    CACHE/
      DATA-CODE/          an entry, named by a digest of its data and a digest of the code that tokenised it
        tokens.arrow
        ...
        checksums.json    is written last. An entry is used only if its other files match these checksums.
      DATA-CODE.lock      is locked while the entry is being written

An upgrade changes CODE. So writing an entry also removes the entries that other code made of the same data, and any
entries of other code that are more than 30 days old.
"""

import fcntl
import json
import re
import shutil
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from trainers.runtime.console import notice
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import checksum, find_damaged_file, write_json

_CHECKSUMS_FILE = "checksums.json"
# The entries of release 0.1.0 have no CODE in their names.
_ENTRY_NAME = re.compile(r"(?P<data>[0-9a-f]{32})(-(?P<code>[0-9a-f]+))?")
_MAX_AGE_SECONDS = 30 * 24 * 3600


class CacheEntry:
    """A valid entry of the token cache, in `folder`. No command removes the entry while this object exists."""

    def __init__(self, cache: Path, data_key: str, code_key: str, write: Callable[[Path], None]) -> None:
        """Open the entry with these keys. If it is missing or damaged, first call `write` to fill its folder.

        If the entry is valid already, the cache may be read-only.
        """
        self.folder = cache / f"{data_key}-{code_key}"
        if not _is_valid_entry(self.folder):
            self._create(write, data_key, code_key)

        # A shared lock on this file tells other commands that the entry is in use.
        checksums_file = (self.folder / _CHECKSUMS_FILE).open("rb")
        _try_to_lock(checksums_file, is_exclusive=False)
        weakref.finalize(self, checksums_file.close)

    def _create(self, write: Callable[[Path], None], data_key: str, code_key: str) -> None:
        """Remove stale entries from the cache, and write this entry unless another process does so first."""
        cache = self.folder.parent
        try:
            cache.mkdir(parents=True, exist_ok=True)
            _remove_abandoned_entries(cache)
            _remove_outdated_entries(cache, data_key, code_key)
            # The first process on a machine to get the lock does the work. If it fails, the others each try in turn,
            # and fail with the same error.
            with FileLock(self.folder.with_suffix(".lock")):
                if not _is_valid_entry(self.folder):
                    _write_entry(self.folder, write)
        except OSError as error:
            raise RunFailure(
                f"Can't write tokenised data to {cache}: {error}. Free some disk space, or choose another --cache_dir."
            ) from error


def _write_entry(folder: Path, write: Callable[[Path], None]) -> None:
    """Empty an entry's folder, fill it with `write`, and add the files' checksums. On any error, remove the folder."""
    was_complete_once = (folder / _CHECKSUMS_FILE).exists()
    if was_complete_once:
        notice(f"The cached tokens in {folder} are damaged, so the data is tokenised again.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        write(folder)
        checksums = {path.name: checksum(path) for path in folder.iterdir()}
        write_json(folder / _CHECKSUMS_FILE, checksums)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _is_valid_entry(folder: Path) -> bool:
    """Return whether the folder has a list of checksums, and every listed file matches its checksum."""
    try:
        checksums = json.loads((folder / _CHECKSUMS_FILE).read_bytes())
        return bool(checksums) and not find_damaged_file(folder, checksums)
    except (OSError, ValueError):
        return False


def _remove_abandoned_entries(cache: Path) -> None:
    """Remove the unfinished entries that killed commands left behind. An entry that is still being written stays."""
    for lock_file in cache.glob("*.lock"):
        entry = lock_file.with_suffix("")
        checksums_path = entry / _CHECKSUMS_FILE
        if not entry.is_dir() or checksums_path.exists():
            continue
        with suppress(Timeout, OSError), FileLock(lock_file, timeout=0):
            if not checksums_path.exists():  # Its writer may have finished since the check above.
                shutil.rmtree(entry)


def _remove_outdated_entries(cache: Path, data_key: str, code_key: str) -> None:
    """Remove the entries of other versions of the code that have the same data or are old, unless they are in use."""
    for checksums_path in cache.glob(f"*/{_CHECKSUMS_FILE}"):
        entry = checksums_path.parent
        keys = _ENTRY_NAME.fullmatch(entry.name)
        if keys is None or keys["code"] == code_key:
            continue
        # The entry may belong to another user, or another command may just have removed it.
        with suppress(OSError), checksums_path.open("r+b") as checksums_file:
            has_same_data = keys["data"] == data_key
            is_old = time.time() - checksums_path.stat().st_mtime > _MAX_AGE_SECONDS
            if (has_same_data or is_old) and _try_to_lock(checksums_file, is_exclusive=True):
                shutil.rmtree(entry)
                entry.with_suffix(".lock").unlink(missing_ok=True)


def _try_to_lock(file: BinaryIO, is_exclusive: bool) -> bool:
    """Try to lock an open file until it is closed, without waiting. Return whether that worked.

    Any number of processes may hold the shared lock at once, but none while another holds the exclusive lock.
    """
    lock_type = fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH
    try:
        fcntl.flock(file, lock_type | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
