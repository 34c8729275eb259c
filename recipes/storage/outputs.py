"""A file that a flag names: written whole, or grown as the work goes and gone on with after a stop or a kill."""

import csv
import filecmp
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from recipes.storage.escaping import ESCAPED_COLUMN, escape
from recipes.storage.files import full_disk_explained, locked, writing_to
from recipes.storage.written import WrittenFiles
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION, read_versioned, sync, write_json

_OTHER_WORK = "changed, or from another model, scorer, setting or data"
_HAS_GAPS = "without the answers that the server broke off"


class OutputFile:
    """It may take the place of an earlier output of its kind, known by its first key or by our record of it."""

    def __init__(
        self, flag: str, name: str, first_keys: tuple[str, ...], inputs: Iterable[str], keeps_earlier: bool = False
    ) -> None:
        """With `keeps_earlier`, one that differs is set aside, as it may have taken hours or been paid for."""
        self.keeps_earlier = keeps_earlier
        self.flag, self.path = flag, Path(name).expanduser()
        self.is_table = self.path.suffix.lower() == ".csv"
        if os.path.isdir(self.path):
            raise Refusal(f"{flag} {name} is a folder. Name a file.")
        if not os.path.isfile(self.path):
            return
        if any(Path(file).exists() and self.path.samefile(file) for file in inputs):
            raise Refusal(f"{flag} would replace the data in {name}. Name another file.")
        with writing_to(self.path), self.path.open("rb") as file:
            start = file.read(64)
        is_of_its_kind = start.startswith(tuple(f'{{"{key}": '.encode() for key in first_keys))
        if (
            start
            and not is_of_its_kind
            and not (self.is_table and WrittenFiles(self.path.parent).is_own(self.path.name))
        ):
            raise Refusal(f"{flag} would replace {name}, which holds something else. Name another file.")

    def check_folder(self) -> None:
        """Before long work."""
        target = Path(os.path.realpath(self.path))
        if os.path.exists(self.path) and not os.path.isfile(self.path):  # a pipe, or the terminal
            return
        if not os.path.isdir(target.parent) or os.path.islink(target):
            raise Refusal(f"The folder of {target} doesn't exist. Make it first.")
        with writing_to(self.path):
            WrittenFiles(target.parent).private.mkdir(exist_ok=True)

    def write(self, lines: Iterable[str]) -> None:
        def write_to(path: Path) -> None:
            with path.open("w", encoding="utf-8", newline="") as file:
                file.writelines(lines)

        target = Path(os.path.realpath(self.path))
        files, progress = WrittenFiles(target.parent), _progress_file(target)
        try:
            if self.path.exists() and not (self.path.is_file() and self.path.stat().st_size):
                return write_to(self.path)  # a pipe, the terminal, or an empty file that was made for this
            with locked(progress.with_suffix(".lock"), self.path), files.writing(target.name) as partial:
                write_to(partial)
                if progress.exists() or (
                    self.keeps_earlier and target.exists() and not filecmp.cmp(partial, target, False)
                ):
                    files.set_aside([target.name], _OTHER_WORK)
                    progress.unlink(missing_ok=True)
        except OSError as error:
            raise Refusal(f"{self.flag}: can't write {self.path}: {error.strerror}.") from error


def _progress_file(path: Path) -> Path:
    return WrittenFiles(path.parent).private / f"{path.name}.progress.json"


def csv_lines(rows: list[dict[str, Any]], first_columns: Iterable[str] = ()) -> Iterator[str]:
    """Yield the text of a CSV file that is safe to open in a spreadsheet, and that is read back as it was given."""
    names = list(dict.fromkeys([*first_columns, *(name for row in rows for name in row)]))
    values: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    table = [[_cell(value) for value in line] for line in values]
    if table != [[_text(value) for value in line] for line in values]:
        table[0].append(ESCAPED_COLUMN)
        for line in table[1:]:
            line.append("")
    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_ALL).writerows(table)
    yield "\ufeff" + content.getvalue()  # Excel needs the byte order mark to recognise UTF-8


def _text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _cell(value: Any) -> str:
    # A score, a probability or a truth value is meant to be sorted and summed, so it doesn't become text.
    if isinstance(value, bool) or (isinstance(value, float) and math.isfinite(value)):
        return _text(value)
    return escape(_text(value))


class AppendedFile:
    """Each addition is noted before it is made, so half of one can be told from a user's edit."""

    def __init__(self, path: Path, identity: str, imports: str) -> None:
        """`imports` is a digest of the modules that the scorers import."""
        self.path, self.identity, self.imports = path.resolve(), identity, imports
        self.done, self.outcomes = 0, Counter[str]()
        self.has_gaps = False  # Rows are missing that a later try may get, so the same work starts the file anew.
        self._files = WrittenFiles(self.path.parent)
        self._note = _progress_file(self.path)
        self._size, self._digest = 0, xxhash.xxh3_128()
        self._why_set_aside = _OTHER_WORK

    @contextmanager
    def opened(self) -> Iterator[None]:
        with locked(self._note.with_suffix(".lock"), self.path), full_disk_explained("rows", self.path.parent):
            with writing_to(self.path):
                if not self._go_on():
                    if self.path.is_file() and self.path.stat().st_size:  # it may hold hours of work
                        self._files.set_aside([self.path.name], self._why_set_aside)
                    self._files.make_room(self.path.name)
                    self.path.touch()
            try:
                yield
            finally:
                self._files.record(self.path.name)

    def add(self, text: str, done: int, outcomes: Counter) -> None:
        self.done, self.outcomes = done, self.outcomes + outcomes
        note = {"format_version": FORMAT_VERSION, "identity": self.identity, "done": done, "outcomes": self.outcomes}
        note |= {"imports": self.imports, "size": self._size, "digest": self._digest.hexdigest(), "added": text}
        write_json(self._note, note | {"has_gaps": self.has_gaps})
        self._append(text.encode())

    def _append(self, content: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(content)
        sync(self.path)
        self._size += len(content)
        self._digest.update(content)

    def _go_on(self) -> bool:
        """Complete the last addition, if the file is as this same work left it."""
        try:
            note, content = read_versioned(self._note), self.path.read_bytes()
            before, tail, added = content[: note["size"]], content[note["size"] :], note["added"].encode()
        except (OSError, KeyError, UnicodeError, json.JSONDecodeError):
            return False
        is_unchanged = xxhash.xxh3_128_hexdigest(before) == note["digest"] and added.startswith(tail)
        if note["identity"] != self.identity or note.get("imports", self.imports) != self.imports or not is_unchanged:
            return False
        if note.get("has_gaps"):
            self._why_set_aside = _HAS_GAPS
            return False
        self.done, self.outcomes, self._size = note["done"], Counter(note["outcomes"]), len(content)
        self._digest.update(content)
        self._append(added[len(tail) :])
        return True
