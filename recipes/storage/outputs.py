"""Write an output file that the user names with a flag, such as --output_file.

`OutputFile` writes the file all at once. `csv_lines` makes the content of a CSV file.
"""

import csv
import filecmp
import io
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recipes.storage.escaping import ESCAPED_COLUMN, escape
from recipes.storage.files import locked, refusing_if_unwritable
from recipes.storage.written import WrittenFiles
from trainers.runtime.errors import Refusal

# This completes the notice "FILE was moved to kept-1, because ...".
_FROM_OTHER_WORK = "it has other results, which may have taken hours or cost money"

_BYTES_TO_RECOGNISE_OUTPUT = 64
_BYTE_ORDER_MARK = "\ufeff"


class OutputFile:
    """A file that is written all at once. It may replace an earlier output of the same kind, but no other content."""

    def __init__(
        self, flag: str, name: str, first_keys: tuple[str, ...], inputs: Iterable[str], keeps_earlier: bool = False
    ) -> None:
        """Check that the file `name`, which was given as `flag`, may be written. Raise `Refusal` if not.

        An earlier output is recognised by its first JSON key being one of `first_keys`, or if there are none, by the
        record of what this package wrote. `inputs` are the command's data files, which are never replaced. With
        `keeps_earlier`, an earlier output with different content is moved to a `kept-N` folder and not overwritten,
        since it may have taken hours or cost money.
        """
        self.flag = flag
        self.path = Path(name).expanduser()
        self.keeps_earlier = keeps_earlier
        self.is_table = self.path.suffix.lower() == ".csv"

        if os.path.isdir(self.path):
            raise Refusal(f"{flag} must name a file, but {name} is a folder.")
        if not os.path.isfile(self.path):
            return
        if any(Path(file).exists() and self.path.samefile(file) for file in inputs):
            raise Refusal(f"{flag} would replace the input data in {name}. Choose another file name.")
        if not self._is_empty_or_earlier_output(first_keys):
            raise Refusal(
                f"{flag} would replace {name}, which holds something other than an earlier output of this command. "
                "Choose another file name."
            )

    def check_folder(self) -> None:
        """Refuse if the file's folder is missing or can't be written to. Call this before starting long work."""
        is_pipe_or_terminal = os.path.exists(self.path) and not os.path.isfile(self.path)
        if is_pipe_or_terminal:
            return

        target = Path(os.path.realpath(self.path))
        is_link_loop = os.path.islink(target)  # `realpath` resolves every other link.
        if not os.path.isdir(target.parent) or is_link_loop:
            raise Refusal(f"The folder for the output file {target} doesn't exist. Create it first.")
        with refusing_if_unwritable(self.path):
            WrittenFiles(target.parent).private.mkdir(exist_ok=True)

    def write(self, lines: Iterable[str]) -> None:
        """Write the lines, which must have their own line endings. An earlier file is replaced only once all are in."""
        try:
            has_content = self.path.is_file() and self.path.stat().st_size > 0
            if self.path.exists() and not has_content:
                # This is a pipe, the terminal, or an empty file that was created for this output. None is replaced.
                _write_lines(self.path, lines)
            else:
                with self.writing() as temporary:
                    _write_lines(temporary, lines)
        except OSError as error:
            raise Refusal(f"Can't write {self.path}, which {self.flag} names: {error.strerror}.") from error

    def _is_empty_or_earlier_output(self, first_keys: tuple[str, ...]) -> bool:
        """Return whether the existing file is empty, starts with one of these JSON keys, or is a CSV file written here.

        A CSV file, or any file if there are no keys, counts only if this package wrote it and it is unchanged.
        """
        with refusing_if_unwritable(self.path), self.path.open("rb") as file:
            start = file.read(_BYTES_TO_RECOGNISE_OUTPUT)
        expected_starts = tuple(f'{{"{key}": '.encode() for key in first_keys)
        if not start or start.startswith(expected_starts):
            return True
        has_no_known_start = self.is_table or not first_keys
        return has_no_known_start and WrittenFiles(self.path.parent).is_own(self.path.name)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary file to write, then move it into place. First set aside an output that must be kept."""
        target = Path(os.path.realpath(self.path))
        files = WrittenFiles(target.parent)
        lock_file = files.private / f"{target.name}.writing.lock"
        with locked(lock_file, self.path), files.writing(target.name) as temporary:
            yield temporary
            if target.is_file() and target.stat().st_size == 0:
                target.unlink()  # An empty file isn't worth setting aside.
            if self.keeps_earlier and _exists_with_other_content(target, temporary):
                files.set_aside([target.name], _FROM_OTHER_WORK)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(lines)


def _exists_with_other_content(path: Path, other: Path) -> bool:
    return path.exists() and not filecmp.cmp(other, path, shallow=False)


def csv_lines(rows: list[dict[str, Any]], first_columns: Iterable[str] = ()) -> Iterator[str]:
    """Yield the text of a CSV file that is safe to open in a spreadsheet, and that the data readers read back exactly.

    The columns are `first_columns`, followed by the rows' other keys in the order in which they first appear.
    """
    keys_of_rows = (name for row in rows for name in row)
    columns = list(dict.fromkeys([*first_columns, *keys_of_rows]))
    values: list[Iterable[object]] = [columns]
    values += [[row.get(name) for name in columns] for row in rows]

    table = [[_escaped_cell(value) for value in line] for line in values]
    unescaped_table = [[_cell_text(value) for value in line] for line in values]
    if table != unescaped_table:  # An extra, empty column tells the readers to undo the escaping.
        header, *body = table
        header.append(ESCAPED_COLUMN)
        for line in body:
            line.append("")

    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_ALL).writerows(table)
    yield _BYTE_ORDER_MARK + content.getvalue()  # Excel needs the mark to recognise UTF-8.


def _cell_text(value: object) -> str:
    """Return a value as the unescaped text of a CSV cell: "" for None, a string as it is, and JSON for the rest."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _escaped_cell(value: object) -> str:
    """Return a value as the text of a CSV cell, escaped so that a spreadsheet won't run or convert it."""
    # Scores, probabilities and booleans are meant to be sorted and summed, so they must not be turned into text.
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    if is_finite_float or isinstance(value, bool):
        return _cell_text(value)
    return escape(_cell_text(value))
