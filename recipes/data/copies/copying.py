"""Write a copy of the train data without some of its rows.

    copy = DataCopy("--write_clean", "clean.csv", {"dataset_name": "tickets.csv"})   # This may refuse.
    copy.write(without={"tickets.csv, line 7"})

The copy is read back before it gets its name, and is kept only if it gives exactly the rows that it should.
"""

import glob
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fsspec
import pyarrow as pa

from recipes.config.data_files import ARROW, file_format
from recipes.data.copies.arrow_files import copy_arrow_files
from recipes.data.copies.originals import CannotCopy, find_originals, only_source
from recipes.data.copies.text_files import copy_text_files
from recipes.data.listing import select_rows
from recipes.data.read.readers import read_file
from recipes.data.read.tables import knows_no_column
from recipes.data.types import BadRow, Row
from recipes.storage.outputs import OutputFile
from recipes.storage.written import WrittenFiles
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


class DataCopy:
    """A file that is to hold the train data in its own format. If rows are held out of that data, it has those too."""

    def __init__(self, flag: str, name: str, settings: Mapping[str, Any]) -> None:
        """Raise `Refusal` unless the data in `settings` can be copied to the file `name`, which was given as `flag`."""
        selections = select_rows(**settings)
        input_files = [file for selection in selections.values() for file in selection.files()]
        self._output = OutputFile(flag, name, first_keys=(), inputs=input_files, keeps_earlier=True)
        recogniser = selections["train"].recogniser
        self._is_known_column = knows_no_column if settings.get("map") else recogniser.is_known
        self.path = self._output.path

        with self._refusing():
            self._source = only_source(selections["train"].sources)
            for selection in selections.values():
                _check_outside_of_data(self.path, selection.sources[0].collection.name)
            self._originals = find_originals(self._source, self._is_known_column, self.path, recogniser.images.finder)
            self._output.check_folder()
            if len(self._originals) > 1:  # Only a trial shows whether the files fit together.
                with self._scratch_folder() as folder:
                    self._checked_copy(folder, removed=set())

    def write(self, without: set[str]) -> int:
        """Write the copy without the rows at these locations, and return the number of rows that it has."""
        row_count = sum(len(original.places.keys() - without) for original in self._originals)
        with self._refusing():
            if not row_count:
                raise CannotCopy("no row would be left. Check that the eval data is not the train data itself.")
            with self._scratch_folder() as folder:
                copy = self._checked_copy(folder, without)
                with self._output.writing() as temporary:
                    _copy_compressed(copy, temporary, self.path.name)
        for original in self._originals:
            for note in sorted(original.file.notes):
                notice(note)
        return row_count

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Turn the reason why the data can't be copied into a `Refusal` that names the flag."""
        flag = self._output.flag
        try:
            yield
        except CannotCopy as error:
            raise Refusal(f"{flag} can't copy this data: {error}") from error
        except (UnicodeError, pa.ArrowException) as error:
            raise Refusal(f"{flag} can't copy this data ({error}). Save it as one JSON Lines file in UTF-8.") from error
        except OSError as error:
            raise Refusal(f"Can't write {self.path}, which {flag} names: {error.strerror}.") from error

    @contextmanager
    def _scratch_folder(self) -> Iterator[Path]:
        """Yield a temporary folder beside the copy, since the system's own may be too small for the data."""
        with TemporaryDirectory(dir=WrittenFiles(self.path.resolve().parent).private) as folder:
            yield Path(folder)

    def _checked_copy(self, folder: Path, removed: set[str]) -> Path:
        """Write an uncompressed copy into `folder`, check it, and return its path."""
        extension = file_format(self.path.name)
        copy = folder / f"copy{extension}"
        if extension == ".xlsx":
            from recipes.data.copies.workbooks import copy_workbooks  # openpyxl is slow to import.

            copy_workbooks(self._originals, removed, copy, self._is_known_column)
        elif extension in (".parquet", *ARROW):
            copy_arrow_files(self._originals, removed, copy)
        else:
            copy_text_files(self._originals, removed, copy)
        self._check_rows(copy, removed)
        return copy

    def _check_rows(self, copy: Path, removed: set[str]) -> None:
        """Raise `CannotCopy` unless reading the copy gives exactly the rows of the data that were not removed."""
        kept_rows = (row for row in self._source.rows(set(), self._is_known_column) if row.location not in removed)
        copied_rows = read_file(str(copy), self.path.name, set(), self._is_known_column, self._source.options)
        if len(self._originals) > 1:
            remedy = "Its files may differ in their columns or encodings. Audit each file on its own."
        else:
            remedy = "Remove the rows that audit.csv lists yourself."
        try:
            for kept, copied in zip_longest(kept_rows, copied_rows):
                if _content(kept) != _content(copied):
                    raise CannotCopy(f"{(kept or copied).location} would not be read the same from the copy. {remedy}")
        except Refusal as error:
            raise CannotCopy(f"the copy could not be read. {error}") from error


def _content(row: Row | None) -> str | None:
    """Return a row's columns as text, by which a row in the written file is checked against the original row.

    The dicts themselves won't do: they are equal even if their columns are in another order, and unequal if both
    hold NaN.
    """
    if row is None:
        return None
    return "a bad row" if isinstance(row.fields, BadRow) else repr(row.fields)


def _check_outside_of_data(copy: Path, dataset_name: str) -> None:
    """Raise `CannotCopy` if the copy would become a part of the data set, which is then read twice."""
    data = os.path.realpath(os.path.expanduser(dataset_name))
    target = Path(os.path.realpath(copy))
    if os.path.isdir(data):
        is_inside = target.is_relative_to(data)
    elif "**" in data:  # `Path.match` takes ** for a single folder.
        is_inside = fnmatch(str(target), data.replace("**/", "*"))
    else:
        is_inside = glob.has_magic(data) and not os.path.isfile(data) and target.match(data)
    if is_inside:
        raise CannotCopy(
            f"{copy} would be among the files of {dataset_name}, so training could read both the rows and their "
            "copies. Put the copy elsewhere, or pass a single file as --dataset_name."
        )


def _copy_compressed(source: Path, target: Path, name: str) -> None:
    """Copy a file to `target`, compressed as the extension of `name` says, if it says so."""
    if name.lower().endswith(".zst"):
        opened = pa.CompressedOutputStream(str(target), "zstd")
    elif name.lower().endswith(".zip"):
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(source, Path(name).stem)
        return
    else:
        opened = fsspec.filesystem("file").open(str(target), "wb", compression=fsspec.utils.infer_compression(name))
    with source.open("rb") as content, opened as file:
        shutil.copyfileobj(content, file)
