"""The one rule for writing: remove or replace only a file that we wrote, and only while it is unchanged.

Any other file that is in the way moves to a new folder `kept-N`, with a notice. An input never moves.

.recipes/written.json        {"files": {"README.md": [[size, checksum, mtime], ...], ...}}
.recipes/written/NAME.json   the same for the subfolder NAME, so that a checkpoint costs no more after a thousand others
"""

import glob
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from trainers.runtime.console import notice
from trainers.runtime.files import FORMAT_VERSION, checksum, read_versioned, sync, write_json

PRIVATE = ".recipes"  # all in this folder is ours
_TRUSTS_MTIME_FROM = 1 << 24  # bytes: a file this large isn't read again while its size and time stand


class Fingerprint(NamedTuple):
    size: int
    checksum: str
    mtime: int | None = None

    @classmethod
    def of(cls, path: Path) -> "Fingerprint":
        return cls(path.stat().st_size, checksum(path), path.stat().st_mtime_ns)

    def fits(self, path: Path) -> bool:
        status = path.stat()
        if status.st_size != self.size:
            return False
        is_untouched = self.size >= _TRUSTS_MTIME_FROM and status.st_mtime_ns == self.mtime
        return is_untouched or self.checksum == checksum(path)


class WrittenFiles:
    """Names are relative to `folder`. That of a subfolder stands for all the files in it."""

    def __init__(self, folder: Path, inputs: Iterable[str | Path] = ()) -> None:
        self.folder, self.private = folder, folder / PRIVATE
        self.inputs = {Path(path).expanduser().resolve() for path in inputs}
        self._kept: Path | None = None

    def names(self, under: str = "") -> list[str]:
        """Those in the record, changed or not."""
        record = self._read([under] if under else self.subfolders())
        return [name for name in record["files"] if _is_under(name, under)]

    def subfolders(self) -> set[str]:
        """Those that have files in the record."""
        own_files = {name.removesuffix(".json") for name in glob.glob("*.json", root_dir=self.private / "written")}
        return own_files | {name.partition("/")[0] for name in self._read([])["files"] if "/" in name}

    def is_own(self, name: str) -> bool:
        return self._is_own(name, self._read([name]))

    def is_input(self, name: str) -> bool:
        return (self.folder / name).resolve() in self.inputs

    def present(self, under: str) -> list[str]:
        path = self.folder / under
        paths = sorted(path.rglob("*")) if path.is_dir() and not path.is_symlink() else [path]
        return [path.relative_to(self.folder).as_posix() for path in paths if path.is_symlink() or path.is_file()]

    # Writing.

    def write(self, name: str, text: str) -> None:
        with self.writing(name) as path:
            path.write_text(text, encoding="utf-8")

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2) + "\n")

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A temporary path, which takes the name once it is whole."""
        self.private.mkdir(parents=True, exist_ok=True)
        partial = self.private / f"{Path(name).name}.partial"
        try:
            yield partial
            self.move_in({name: partial})
        finally:
            partial.unlink(missing_ok=True)

    def move_in(self, sources: Mapping[str, Path]) -> None:
        """Each file is recorded before it gets its name, so that no kill leaves one that looks like the user's."""
        moves = {}
        with self._changing(sources) as record:
            in_the_way = []
            for name, source in sources.items():
                sync(source)
                new, target = Fingerprint.of(source), self.folder / name
                is_protected = self.is_input(name) or not self._is_own(name, record)
                if is_protected and target.is_file() and new._replace(mtime=None).fits(target):
                    continue
                if self.is_input(name):
                    name = beside_input(name)
                    notice(f"{target} is an input and stays as it is; this command's own is {name}")
                if self._is_own(name, record):
                    record["files"][name] = [*record["files"].get(name, [])[-1:], new]
                else:
                    record["files"][name] = [new]
                    in_the_way += [name, *(str(up) for up in Path(name).parents if (self.folder / up).is_file())]
                moves[name] = source
            self.set_aside(in_the_way)
        for name, source in moves.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, self.folder / name)

    # For files that a library writes in place.

    def announce(self, name: str, patterns: Iterable[str]) -> None:
        """Empty a subfolder. Until it is recorded, the files in it that match count as ours."""
        self.make_room(name)
        with self._changing([]) as record:
            record["unfinished"][name] = list(patterns)

    def record(self, *names: str) -> dict[str, Fingerprint]:
        """Take the files as they are now for ours."""
        found = {file: Fingerprint.of(self.folder / file) for name in names for file in self.present(name)}
        with self._changing(found) as record:
            record["files"] |= {name: [fingerprint] for name, fingerprint in found.items()}
            record["unfinished"] = {name: value for name, value in record["unfinished"].items() if name not in names}
        return found

    def recall(self, known: Mapping[str, Fingerprint | None]) -> None:
        """Add files that we wrote without recording them. One without a fingerprint counts as changed."""
        with self._changing(known) as record:
            for name, fingerprint in known.items():
                record["files"].setdefault(name, [fingerprint] if fingerprint else [])

    # Removing.

    def discard(self, *names: str) -> None:
        """Remove what we wrote, or set it aside if it has changed. Files that we never wrote stay where they are."""
        with self._changing(names) as record:
            changed = []
            for file in (file for name in names for file in self.present(name) if not self.is_input(file)):
                if self._is_own(file, record):
                    (self.folder / file).unlink()
                elif file in record["files"] and self._is_inside(file):
                    changed.append(file)
            self.set_aside(changed)
            for name in names:
                for folder, *_ in os.walk(self.folder / name, topdown=False):
                    with suppress(OSError):  # it holds something else
                        os.rmdir(folder)
            # Last, so that what a kill leaves is still on record.
            for part in ("files", "unfinished"):
                for file in [file for file in record[part] if any(_is_under(file, name) for name in names)]:
                    del record[part][file]

    def discard_unfinished(self) -> None:
        """Remove the files that a killed command left half-written, those of the record itself too."""
        with self._changing([]):  # Under the lock, no other command is writing the record.
            for partial in (self.private / "written").glob(".*.partial"):
                partial.unlink()
        self.discard(*self._read([])["unfinished"])

    def make_room(self, *names: str) -> None:
        self.discard(*names)
        self.set_aside(names)

    def set_aside(self, names: Iterable[str], why: str = "changed or not on record as ours") -> None:
        names = [name for name in dict.fromkeys(names) if os.path.lexists(self.folder / name)]
        names = [name for name in names if not any(map(self.is_input, self.present(name)))]
        if not names:
            return
        if self._kept is None or any(os.path.lexists(self._kept / name) for name in names):
            candidates = (self.folder / f"kept-{number}" for number in itertools.count(1))
            self._kept = next(path for path in candidates if not os.path.lexists(path))
        for name in names:
            (self._kept / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.folder / name, self._kept / name)
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        notice(f"moved to {self._kept}, as {why}: {listed}")

    def _is_inside(self, name: str) -> bool:
        """Not reached through a link, which may lead to a backup."""
        root, parent = self.folder.resolve(), (self.folder / name).parent.resolve()
        return parent == (root / name).parent and parent.is_relative_to(root)

    def _is_own(self, name: str, record: dict[str, Any]) -> bool:
        path = self.folder / name
        if path.is_symlink() or not path.is_file() or not self._is_inside(name):
            return False
        for folder, patterns in record["unfinished"].items():
            if _is_under(name, folder) and any(fnmatch(path.name, pattern) for pattern in patterns):
                return True
        return any(Fingerprint(*stored).fits(path) for stored in reversed(record["files"].get(name, [])))

    def _read(self, names: Iterable[str]) -> dict[str, Any]:
        """As much of the record as those names need."""
        record = _stored(self.private / "written.json")
        for top in {name.partition("/")[0] for name in names}:
            record["files"] |= _stored(self.private / "written" / f"{top}.json")["files"]
        return record

    @contextmanager
    def _changing(self, names: Iterable[str]) -> Iterator[dict[str, Any]]:
        self.private.mkdir(parents=True, exist_ok=True)
        with FileLock(self.private / "lock"):  # a run may be evaluated into its folder while it trains
            names = [*names, *(name for name in self._read([])["files"] if "/" in name)]
            record = self._read(names)
            yield record
            for top in {name.partition("/")[0] for name in names}:
                inside = {name: value for name, value in record["files"].items() if name.startswith(f"{top}/")}
                _store(self.private / "written" / f"{top}.json", {"files": inside})
            record["files"] = {name: value for name, value in record["files"].items() if "/" not in name}
            _store(self.private / "written.json", record)


def _stored(path: Path) -> dict[str, Any]:
    empty: dict[str, Any] = {"files": {}, "unfinished": {}}
    try:
        stored = empty | read_versioned(path)
    except (OSError, UnicodeError, json.JSONDecodeError):  # without a record nothing is ours, and nothing is lost
        return empty
    return {part: stored[part] for part in empty}


def _store(path: Path, record: dict[str, Any]) -> None:
    if not any(record.values()):
        path.unlink(missing_ok=True)
    elif {"unfinished": {}} | record != _stored(path):
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION} | record)


def settings_file(run_folder: Path) -> Path:
    """Return the file in which a run stores its settings. It has another name where run.yaml is the user's own."""
    used = run_folder / beside_input("run.yaml")
    return used if used.exists() else run_folder / "run.yaml"


def beside_input(name: str) -> str:
    """Where a file goes whose own name an input has: run.yaml becomes run.used.yaml."""
    return Path(name).with_suffix(f".used{Path(name).suffix}").as_posix()


def _is_under(name: str, folder: str) -> bool:
    return not folder or name == folder or name.startswith(f"{folder}/")
