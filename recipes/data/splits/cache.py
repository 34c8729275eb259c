"""The cache of tokenised data. An entry is a folder named DATA-CODE, by digests of its data and of our code.

An entry's last file lists the others' checksums, and nothing is used unchecked. An upgrade changes CODE, so writing an
entry removes the one that other code made of the same data, and any other code's entries that are a month old.
"""

import json
import re
import shutil
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from trainers.runtime.console import notice
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import checksum, damage, write_json

_CHECKSUMS = "checksums.json"
_ENTRY_NAME = re.compile(r"(?P<data>[0-9a-f]{32})(-(?P<code>[0-9a-f]+))?")
_KEPT_SECONDS = 30 * 24 * 3600


class CacheEntry:
    """A complete entry. No command removes it while this object lives."""

    def __init__(self, cache: Path, data_key: str, code_key: str, write: Callable[[Path], None]) -> None:
        """`write` fills the entry's folder, unless that is complete already. Then no right to write is needed."""
        self.folder = cache / f"{data_key}-{code_key}"
        if not _is_whole(self.folder):
            self._make(write, data_key, code_key)
        reader = (self.folder / _CHECKSUMS).open("rb")
        _try_to_lock(reader, is_exclusive=False)
        weakref.finalize(self, reader.close)

    def _make(self, write: Callable[[Path], None], data_key: str, code_key: str) -> None:
        cache = self.folder.parent
        try:
            cache.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(cache)
            _remove_outdated(cache, data_key, code_key)
            # The first process of a machine to get here does the work. If it fails, the others fail alike.
            with FileLock(self.folder.with_suffix(".lock")):
                if not _is_whole(self.folder):
                    _fill(self.folder, write)
        except OSError as error:
            raise RunFailure(
                f"Can't write tokenised data to {cache}: {error}. Make room, or choose another --cache_dir."
            ) from error


def _fill(folder: Path, write: Callable[[Path], None]) -> None:
    if (folder / _CHECKSUMS).exists():
        notice(f"the cached tokens in {folder} are damaged, and are made anew")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        write(folder)
        write_json(folder / _CHECKSUMS, {path.name: checksum(path) for path in folder.iterdir()})
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _is_whole(folder: Path) -> bool:
    try:
        listed = json.loads((folder / _CHECKSUMS).read_bytes())
        return bool(listed) and not damage(folder, listed)
    except (OSError, ValueError):
        return False


def _remove_abandoned(cache: Path) -> None:
    """The entries that a killed command was writing."""
    for lock in cache.glob("*.lock"):
        entry = lock.with_suffix("")
        if entry.is_dir() and not (entry / _CHECKSUMS).exists():
            with suppress(Timeout, OSError), FileLock(lock, timeout=0):
                if not (entry / _CHECKSUMS).exists():
                    shutil.rmtree(entry)


def _remove_outdated(cache: Path, data_key: str, code_key: str) -> None:
    for checksums in cache.glob(f"*/{_CHECKSUMS}"):
        entry = checksums.parent
        name = _ENTRY_NAME.fullmatch(entry.name)
        if name is None or name["code"] == code_key:
            continue
        with suppress(OSError), checksums.open("r+b") as opened:  # it may be another user's, or just have gone
            is_old = time.time() - checksums.stat().st_mtime > _KEPT_SECONDS
            if (name["data"] == data_key or is_old) and _try_to_lock(opened, is_exclusive=True):
                shutil.rmtree(entry)
                entry.with_suffix(".lock").unlink(missing_ok=True)


def _try_to_lock(file: BinaryIO, is_exclusive: bool) -> bool:
    """Lock an open file until it is closed. Any number of readers may hold the lock that isn't exclusive."""
    if sys.platform == "win32":  # it refuses by itself to remove a file that is open
        return True
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
