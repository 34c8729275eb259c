"""`WrittenFiles`: write into an output folder without ever destroying a file of the user's.

There is one rule: a file is replaced or removed only if this package wrote it, and only while it is unchanged. Any
other file that is in the way is moved to a new subfolder `kept-N`, with a notice. A command's inputs are never moved.

    files = WrittenFiles(Path("out"))
    files.write("README.md", "first")
    files.write("README.md", "second")   # This replaces the file.
    Path("out/README.md").write_text("my own notes")
    files.write("README.md", "third")    # This first moves the user's notes to out/kept-1/README.md.

What was written is recorded in a ledger, which `ledger.py` describes.
"""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from recipes.storage.ledger import Ledger, LedgerEntries
from trainers.runtime.console import notice
from trainers.runtime.files import checksum, flush_to_disk

_Value = TypeVar("_Value")

PRIVATE_FOLDER = ".recipes"  # Everything in this subfolder belongs to this package.

# A file of at least this many bytes isn't read again as long as its size and modification time are unchanged.
_MIN_SIZE_TO_TRUST_MTIME = 1 << 24
_MAX_NAMES_IN_NOTICE = 5
_EDITED_OR_FOREIGN = "the content was edited or wasn't written by finetune-recipes"


class Fingerprint(NamedTuple):
    """What is recorded about a written file, to find out later whether it has changed."""

    size: int
    checksum: str
    mtime: int | None = None  # This is in nanoseconds. With None, the content is always compared.

    @classmethod
    def of(cls, path: Path) -> "Fingerprint":
        """Read the file, and return its current fingerprint."""
        return cls(path.stat().st_size, checksum(path), path.stat().st_mtime_ns)

    def matches(self, path: Path) -> bool:
        """Return whether the file has this content. A large file with the same size and mtime isn't read to check."""
        status = path.stat()
        if status.st_size != self.size:
            return False
        if self.size >= _MIN_SIZE_TO_TRUST_MTIME and status.st_mtime_ns == self.mtime:
            return True
        return self.checksum == checksum(path)


class WrittenFiles:
    """Writes and removes files in `folder`, and keeps any file that this package didn't write or that was edited.

    All names are relative to `folder`, and a subfolder's name stands for all the files in it. `inputs` are the files
    that the command reads. Those are never replaced, moved or removed.
    """

    def __init__(self, folder: Path, inputs: Iterable[str | Path] = (), are_data: bool = False) -> None:
        """Track the files written in `folder`. `inputs` are files that the command reads, and must never replace.

        When a folder is read as data, the files in its ledger are skipped. So files that `are_data` get another ledger.
        """
        self.folder = folder
        self.private = folder / PRIVATE_FOLDER
        self.inputs = {Path(path).expanduser().resolve() for path in inputs}
        self._ledger = Ledger(self.private / "data" if are_data else self.private)
        self._kept_folder: Path | None = None

    def names(self, under: str = "") -> list[str]:
        """Return the names of the files that are recorded as written, whether or not they have changed since.

        With `under`, return only that file, or the files in that subfolder.
        """
        entries = self._ledger.read([under] if under else self.subfolders())
        return [name for name in entries.files if _is_at_or_under(name, under)]

    def subfolders(self) -> set[str]:
        """Return the names of the top-level subfolders in which this package has written files."""
        return self._ledger.subfolders()

    def is_own(self, name: str) -> bool:
        """Return whether the file exists, was written by this package, and hasn't changed since."""
        return self._is_unchanged_own_file(name, self._ledger.read([name]))

    def is_input(self, name: str) -> bool:
        """Return whether the file is one that the current command reads, and so must not be touched."""
        return (self.folder / name).resolve() in self.inputs

    def existing_names(self, under: str) -> list[str]:
        """Return the names of the files and links that exist at `under` or inside it, whoever wrote them."""
        root = self.folder / under
        is_real_folder = root.is_dir() and not root.is_symlink()
        paths = sorted(root.rglob("*")) if is_real_folder else [root]
        return [path.relative_to(self.folder).as_posix() for path in paths if path.is_symlink() or path.is_file()]

    # Writing.

    def write(self, name: str, text: str) -> None:
        """Write a UTF-8 text file, which appears under its name only once it is complete."""
        with self.writing(name) as path:
            path.write_text(text, encoding="utf-8")

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2) + "\n")

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path to write to. If the block succeeds, that file is moved into the folder as `name`."""
        self.private.mkdir(parents=True, exist_ok=True)
        temporary = self.private / f"{Path(name).name}.partial"
        try:
            yield temporary
            self.move_in({name: temporary})
        finally:
            temporary.unlink(missing_ok=True)

    def move_in(self, sources: Mapping[str, Path]) -> None:
        """Move finished files into the folder. `sources` maps each new name to the file that gets it.

        A file of the user's that is in the way is set aside. If a name belongs to one of the command's inputs, the new
        file gets another name. Files are recorded before they are moved, so that a kill can't leave an unrecorded
        file, which would look like the user's.
        """
        moves = {}
        in_the_way = []
        with self._ledger.editing(sources) as entries:
            for wanted_name, source in sources.items():
                flush_to_disk(source)
                fingerprint = Fingerprint.of(source)
                if self._user_has_identical_file(wanted_name, fingerprint, entries):
                    continue

                name = self._name_that_spares_inputs(wanted_name)
                if self._is_unchanged_own_file(name, entries):
                    # The previous fingerprint stays too, since a kill before the move would leave the previous file.
                    previous = entries.files.get(name, [])[-1:]
                    entries.files[name] = [*previous, fingerprint]
                else:
                    entries.files[name] = [fingerprint]
                    in_the_way += [name, *self._files_in_place_of_parent_folders(name)]
                moves[name] = source
            self.set_aside(in_the_way)

        for name, source in moves.items():
            _move(source, self.folder / name)

    def _user_has_identical_file(self, name: str, fingerprint: Fingerprint, entries: LedgerEntries) -> bool:
        """Return whether `name` is an input or another file of the user's, and has exactly this content already."""
        target = self.folder / name
        belongs_to_user = self.is_input(name) or not self._is_unchanged_own_file(name, entries)
        content_only = fingerprint._replace(mtime=None)
        return belongs_to_user and target.is_file() and content_only.matches(target)

    def _name_that_spares_inputs(self, name: str) -> str:
        """Return `name`, or if that file is an input of the command, return another name and tell the user."""
        if not self.is_input(name):
            return name
        other_name = name_beside_input(name)
        notice(
            f"{self.folder / name} is an input of this command, so it is left unchanged. The command's own version is "
            f"saved as {other_name}."
        )
        return other_name

    def _files_in_place_of_parent_folders(self, name: str) -> list[str]:
        """Return the parents of `name` that exist as files, and so keep its folder from being created."""
        return [str(parent) for parent in Path(name).parents if (self.folder / parent).is_file()]

    # Recording files that a library writes directly into the folder.

    def begin_unfinished_folder(self, name: str, patterns: Iterable[str]) -> None:
        """Clear the subfolder `name`, and note that a library is about to write files into it.

        Until `record` is called for the subfolder, any file in it that matches one of the glob patterns counts as
        written by this package. So if the process is killed, `discard_unfinished` can remove those files.
        """
        self.make_room(name)
        with self._ledger.editing() as entries:
            entries.unfinished[name] = list(patterns)

    def record(self, *names: str) -> dict[str, Fingerprint]:
        """Record these files or subfolders, as they are, as written by this package. Return each file's fingerprint."""
        fingerprints = {
            file: Fingerprint.of(self.folder / file) for name in names for file in self.existing_names(name)
        }
        with self._ledger.editing(fingerprints) as entries:
            for file, fingerprint in fingerprints.items():
                entries.files[file] = [fingerprint]
            for name in names:
                entries.unfinished.pop(name, None)
        return fingerprints

    def add_missing_records(self, known: Mapping[str, Fingerprint | None]) -> None:
        """Add files to the ledger that this package wrote without recording them. Existing entries are kept.

        `known` maps each name to the fingerprint that the file was written with. With None, it counts as edited.
        """
        with self._ledger.editing(known) as entries:
            for name, fingerprint in known.items():
                entries.files.setdefault(name, [fingerprint] if fingerprint else [])

    # Removing.

    def discard(self, *names: str) -> None:
        """Remove these files or subfolders, as far as this package wrote them.

        A file that was edited since is set aside instead. Inputs, and files that it never wrote, stay where they are.
        """
        with self._ledger.editing(names) as entries:
            edited_files = []
            for name in names:
                for file in self.existing_names(name):
                    if self.is_input(file):
                        continue
                    if self._is_unchanged_own_file(file, entries):
                        (self.folder / file).unlink()
                    elif file in entries.files and self._is_inside_without_links(file):
                        edited_files.append(file)
            self.set_aside(edited_files)

            for name in names:
                _remove_empty_folders(self.folder / name)

            # The entries are removed last, so that any files which a kill leaves behind are still recorded.
            entries.files = _without_names_under(entries.files, names)
            entries.unfinished = _without_names_under(entries.unfinished, names)

    def discard_unfinished(self) -> None:
        """Remove the files that a killed command left half-written, including those of the ledger itself."""
        self._ledger.remove_partial_files()
        self.discard(*self._ledger.read().unfinished)

    def make_room(self, *names: str) -> None:
        """Free these names: remove what this package wrote there, and set aside everything else except inputs."""
        self.discard(*names)
        self.set_aside(names)

    def set_aside(self, names: Iterable[str], why: str = _EDITED_OR_FOREIGN) -> None:
        """Move these files or subfolders into a subfolder `kept-N`, and tell the user, giving `why` as the reason.

        Names that don't exist are skipped, and so are inputs and subfolders that contain an input.
        """
        to_move = []
        for name in dict.fromkeys(names):
            if os.path.lexists(self.folder / name) and not any(
                self.is_input(file) for file in self.existing_names(name)
            ):
                to_move.append(name)
        if not to_move:
            return

        kept_folder = self._kept_folder_for(to_move)
        for name in to_move:
            _move(self.folder / name, kept_folder / name)

        listed = ", ".join(to_move[:_MAX_NAMES_IN_NOTICE])
        if len(to_move) > _MAX_NAMES_IN_NOTICE:
            listed += f" and {len(to_move) - _MAX_NAMES_IN_NOTICE} more"
        verb = "was" if len(to_move) == 1 else "were"
        notice(f"{listed} {verb} moved to {kept_folder}, because {why}.")

    def _kept_folder_for(self, names: list[str]) -> Path:
        """Return the `kept-N` folder for these names: the one used last, or a new one if a name is taken there."""
        last_used = self._kept_folder
        if last_used is not None and not any(os.path.lexists(last_used / name) for name in names):
            return last_used
        candidates = (self.folder / f"kept-{number}" for number in itertools.count(1))
        self._kept_folder = next(path for path in candidates if not os.path.lexists(path))
        return self._kept_folder

    # Deciding whose a file is.

    def _is_unchanged_own_file(self, name: str, entries: LedgerEntries) -> bool:
        """Return whether, according to the ledger's entries, this package wrote the file and may replace or remove it.

        That is so if the file matches a recorded fingerprint, or is expected in a subfolder that is still unfinished.
        """
        path = self.folder / name
        if path.is_symlink() or not path.is_file() or not self._is_inside_without_links(name):
            return False
        for subfolder, patterns in entries.unfinished.items():
            if _is_at_or_under(name, subfolder) and any(fnmatch(path.name, pattern) for pattern in patterns):
                return True
        newest_first = reversed(entries.files.get(name, []))
        return any(Fingerprint(*stored).matches(path) for stored in newest_first)

    def _is_inside_without_links(self, name: str) -> bool:
        """Return whether the file is inside the folder and isn't reached through a link, which may lead to a backup."""
        root = self.folder.resolve()
        real_parent = (self.folder / name).parent.resolve()
        return real_parent == (root / name).parent and real_parent.is_relative_to(root)


def settings_file(run_folder: Path) -> Path:
    """Return the file in which a run stores its settings: run.yaml, or run.used.yaml if run.yaml is the user's own."""
    renamed = run_folder / name_beside_input("run.yaml")
    return renamed if renamed.exists() else run_folder / "run.yaml"


def name_beside_input(name: str) -> str:
    """Return the name to write a file under if an input already has its usual name: run.yaml gives run.used.yaml."""
    path = Path(name)
    return path.with_suffix(f".used{path.suffix}").as_posix()


def _is_at_or_under(name: str, folder: str) -> bool:
    """Return whether the relative path `name` is `folder` or lies inside it. Every path lies inside the folder ""."""
    return not folder or name == folder or name.startswith(f"{folder}/")


def _without_names_under(by_name: dict[str, _Value], folders: Sequence[str]) -> dict[str, _Value]:
    """Return a copy of the dict without the keys that are one of `folders`, or are paths inside one."""
    return {
        name: value for name, value in by_name.items() if not any(_is_at_or_under(name, folder) for folder in folders)
    }


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)


def _remove_empty_folders(root: Path) -> None:
    """Remove `root` and the folders inside it, except for those that still contain a file."""
    for folder, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
