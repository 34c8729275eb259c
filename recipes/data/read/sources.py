"""Find the files that a data set's name stands for, and read the rows of one of its splits.

collection = find_collection("data/")        # {"train": ["data/train.jsonl"], "test": ["data/test.jsonl"]}
source = Source(collection, "train[:10%]")
rows = source.rows(notes, is_known_column)
"""

import glob
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from recipes.config.data_files import FORMATS, PLAIN_TEXT, TABLES, file_format, refuse_missing_data
from recipes.config.values import FROM_PYTHON, PythonValue
from recipes.data.read import hub
from recipes.data.read.batches import with_batch_jobs_joined
from recipes.data.read.folders import (
    UnusedReasons,
    class_of_image,
    files_by_split,
    is_among_documents,
    is_image,
    is_run_folder,
    refuse_ambiguous_names,
)
from recipes.data.read.mapping import RowMap, is_left_out_by_map
from recipes.data.read.options import TOO_LARGE, ReadOptions
from recipes.data.read.readers import read_file
from recipes.data.read.tables import IsKnownColumn, knows_no_column
from recipes.data.types import BadRow, Columns, Row
from trainers.runtime.errors import Refusal
from trainers.runtime.files import digest_files

_MAX_BYTES_TO_READ_IN_ADVANCE = (
    100_000_000  # Local files with fewer bytes than this may be read in full even with --streaming.
)
# Hashing all of a large streamed file before training would defeat streaming, so only samples of it are hashed.
_MIN_BYTES_FOR_SAMPLED_DIGEST = 1 << 30
_DIGEST_SAMPLES = 256


@dataclass
class Collection:
    """The files of a data set, by split. Rows from Python have a `PythonValue` in place of a file name."""

    name: str
    splits: dict[str, list[str]]
    unused: UnusedReasons = field(default_factory=dict)  # For each file found, the reason to give if it isn't read.


class _RowSlice:
    """The slice after a split's name, such as `[:500]` or `[10%:50%]`. The empty string selects all rows."""

    def __init__(self, spec: str) -> None:
        """Parse the slice, and raise `ValueError` if it is invalid."""
        start, _, stop = spec.strip("[]").partition(":")
        self.bounds = (start or None, stop or None)
        self.needs_row_count = "%" in spec or "-" in spec

        has_rounding_mode = "(" in spec
        # In [10:50%], `datasets` would take both bounds for percentages.
        mixes_units = "%" in spec and not all(bound in ("", "0") or "%" in bound for bound in (start, stop))
        if has_rounding_mode or mixes_units:
            raise ValueError(spec)

        self._instruction = None
        if spec:
            from datasets import ReadInstruction

            # "rows" stands in for the split's real name, since `datasets` accepts no name with a hyphen.
            self._instruction = ReadInstruction.from_spec("rows" + spec)

    def apply(self, rows: Iterator[Row], row_count: int) -> Iterator[Row]:
        """Return the rows in the slice. `row_count` has to be the real count only if `needs_row_count` is set."""
        if self._instruction is None:
            return rows
        [absolute] = self._instruction.to_absolute({"rows": row_count})
        return islice(rows, absolute.from_, absolute.to)


class _SplitPart(NamedTuple):
    """One term of a sum of splits such as `train[:10%]+test`."""

    files: list[str]
    row_slice: _RowSlice


@dataclass
class Source:
    """One split of a data set, or a slice or a sum of splits such as `train[:10%]+test`."""

    collection: Collection
    split: str
    download: bool = True  # False with --streaming.
    cache_dir: str | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    row_map: RowMap | None = None  # the function of --map
    keep_columns: list[str] | None = None
    weight: float | None = None  # In a mixture, the share of this source's own rows that is used.
    fraction: float | None = None  # In a mixture, the share of all rows that comes from this source.

    def __post_init__(self) -> None:
        """Parse the split, such as "train[:500]+test", into one part for each term."""
        self._parts = [self._parse_part(term) for term in self.split.replace(" ", "").split("+")]

    @property
    def label(self) -> str:
        """The data set's name for messages, with the split in brackets unless train is its only split."""
        is_only_split = self.split == "train" and len(self.collection.splits) == 1
        return self.collection.name if is_only_split else f"{self.collection.name} ({self.split})"

    @property
    def can_read_in_advance(self) -> bool:
        """Whether all rows may be read in advance, for example to sample among them.

        That is always so without --streaming. With it, the files must be local and small.
        """
        if self.download:
            return True
        paths = [file for file in self.files() if not isinstance(file, PythonValue)]
        are_local = all(os.path.isfile(path) for path in paths)
        return are_local and sum(os.path.getsize(path) for path in paths) < _MAX_BYTES_TO_READ_IN_ADVANCE

    def rows(self, notes: set[str], is_known_column: IsKnownColumn, lists_left_out: bool = False) -> Iterator[Row]:
        """Yield the rows as --map returns them, if it is given. Remarks for the data report are added to `notes`.

        With `lists_left_out`, each row for which the function returns nothing is yielded as dropped, to be counted.
        """
        if self.row_map is None:
            yield from self._rows_of_files(notes, is_known_column)
            return
        is_table = any(file_format(file) in TABLES for file in self.files())
        for row in self.row_map.apply(self.rows_before_map(notes), is_table):
            if lists_left_out or not is_left_out_by_map(row):
                yield row
            else:
                notes.add("the rows for which --map returns nothing are left out first, and are not counted")

    def rows_before_map(self, notes: set[str]) -> Iterator[Row]:
        """Return the rows as --map gets them. Remarks for the data report are added to `notes`."""
        return self._rows_of_files(notes, knows_no_column)

    def columns_before_map(self) -> dict[str, Columns]:
        """Return the columns of each row that --map gets, by the row's location. Return {} without --map."""
        rows = self.rows_before_map(set()) if self.row_map else ()
        return {row.location: row.fields for row in rows if isinstance(row.fields, dict)}

    def first_row_before_map(self) -> Columns | None:
        """Return the columns of the first row that can be read, or None if there is none."""
        return next((row.fields for row in self.rows_before_map(set()) if isinstance(row.fields, dict)), None)

    @cached_property
    def mapped_rows_digest(self) -> str | None:
        """A digest of all rows that --map returns, or None without --map.

        Unlike a hash of the function's source, it also covers any other file that the function reads. For a stream
        that can't be read in advance, that hash is all there is.
        """
        if self.row_map is None:
            return None
        if not self.can_read_in_advance:
            return self.row_map.source_hash
        digest = xxhash.xxh3_128()
        for row in self.rows(set(), knows_no_column, lists_left_out=True):
            digest.update(ascii(row.fields).encode())
        return digest.hexdigest()

    def _rows_of_files(self, notes: set[str], is_known_column: IsKnownColumn) -> Iterator[Row]:
        """Yield the rows of the split's slices, with only `keep_columns` if that is set."""
        for files, row_slice in self._parts:
            row_count = sys.maxsize
            if row_slice.needs_row_count:
                row_count = sum(1 for _ in self._read_files(files, notes, is_known_column))

            for row in row_slice.apply(self._read_files(files, notes, is_known_column), row_count):
                if isinstance(row.fields, BadRow):
                    # Other bad rows are reported later. This can't wait, since the next rows may be just as large.
                    if str(row.fields) == TOO_LARGE and not self.options.skip_bad_rows:
                        raise Refusal(f"{row.location}: {TOO_LARGE}.")
                elif self.keep_columns and isinstance(row.fields, dict):
                    kept_fields = {name: row.fields[name] for name in self.keep_columns if name in row.fields}
                    row = row._replace(fields=kept_fields)
                yield row

    def identity(self) -> list[Any]:
        """Return a JSON value that changes with the files' content and how they are read, but not with their paths."""
        parts = []
        for files, row_slice in self._parts:
            digests = [self._file_digest(file) for file in files]
            parts.append((digests, *row_slice.bounds))
        identity = [parts, self.keep_columns, self.weight, self.fraction, *self.options.identity()]
        if self.options.txt_rows == "auto" and any(self._is_one_document(file) for file in self.files()):
            identity.append("text files among documents")
        return identity

    def file_digests(self) -> list[str]:
        """Return a digest of each file that the split is read from."""
        return [self._file_digest(file) for file in self.files()]

    def files(self) -> list[str]:
        """Return the path or the URL of each file of the split."""
        return [file for part in self._parts for file in part.files]

    def labels(self) -> list[str]:
        """Return the name of each file, as messages and the data report show it."""
        return [hub.display_name(file) for file in self.files()]

    def _parse_part(self, term: str) -> _SplitPart:
        """Return the files and the slice for one split with an optional slice, such as `train[:10%]`."""
        splits = self.collection.splits
        split_name, _, _ = term.partition("[")
        if split_name not in splits:
            raise Refusal(
                f"{self.collection.name} has no split {split_name!r}, only {', '.join(splits)}. Choose one with "
                "--dataset_train_split or --dataset_eval_split, or hold out rows for evaluation with --eval_fraction."
            )
        try:
            row_slice = _RowSlice(term.removeprefix(split_name))
        except ValueError:
            raise Refusal(
                f"The split {self.split!r} is not valid. Write it like train, train[:500] or train[10%:50%]."
            ) from None
        return _SplitPart(splits[split_name], row_slice)

    def _read_files(self, files: list[str], notes: set[str], is_known_column: IsKnownColumn) -> Iterator[Row]:
        """Return all rows of the files. Remarks for the data report are added to `notes`."""
        return with_batch_jobs_joined(row for file in files for row in self._read_file(file, notes, is_known_column))

    def _read_file(self, file: str, notes: set[str], is_known_column: IsKnownColumn) -> Iterator[Row]:
        """Yield the rows of one file, each with the folder at which its relative image paths start."""
        if isinstance(file, PythonValue):
            from recipes.data.read.objects import read_python_data

            yield from read_python_data(file)
            return
        folder = None if "://" in file else os.path.dirname(file)
        if folder is not None and is_image(file):
            yield Row(file, self._columns_of_image(Path(file)), folder)
            return

        options = self.options
        if options.txt_rows == "auto" and self._is_one_document(file):
            options = replace(options, txt_rows="files")
            notes.add("each .txt file among the documents is one row. For a row on each line, pass --txt_rows lines")
        path = hub.path_to_read(file, self.download, self.cache_dir)
        for row in read_file(path, hub.display_name(file), notes, is_known_column, options):
            yield Row(row.location, row.fields, folder)

    def _is_one_document(self, file: str) -> bool:
        """Return whether a file is a .txt that is one row by default. On the hub, each line is, as in `datasets`."""
        if file_format(file) not in PLAIN_TEXT or "://" in file:
            return False
        return any(is_among_documents(file, part.files) for part in self._parts)

    def _columns_of_image(self, image: Path) -> Columns:
        """Return the row for an image file. Its label is the name of its subfolder, as in an `imagefolder`."""
        label = class_of_image(image, Path(self.collection.name).expanduser())
        return {"image": image.name, "label": label} if label else {"image": image.name}

    def _file_digest(self, file: str) -> str:
        """Return a string that changes when the file's content changes: a hash, or the address of a hub file."""
        if isinstance(file, PythonValue):
            from recipes.data.read.objects import digest_python_data

            return digest_python_data(file)
        if "://" in file:
            return file  # A hub address includes the commit.

        path = Path(file)
        try:
            if self.download or path.stat().st_size < _MIN_BYTES_FOR_SAMPLED_DIGEST:
                return digest_files([path])
            return digest_files([path], samples=_DIGEST_SAMPLES)
        except OSError as error:
            raise Refusal(f"Can't read {file}: {error.strerror}.") from error


def unused_files(sources: list[Source]) -> dict[str, list[str]]:
    """Return the files that are in the sources' folders but that no source reads, grouped by the reason."""
    used_paths: set[Path] = set()
    reasons: UnusedReasons = {}
    for source in sources:
        if source.collection.unused:
            used_paths.update(Path(file).resolve() for file in source.labels())
            reasons |= source.collection.unused

    files_by_reason: dict[str, list[str]] = {}
    for file, reason in reasons.items():
        if Path(file).resolve() not in used_paths:
            files_by_reason.setdefault(reason, []).append(file)
    return files_by_reason


def find_collection(
    name: str,
    config: str | None = None,
    cache_dir: str | None = None,
    data_dir: str | None = None,
    data_files: hub.DataFiles = None,
) -> Collection:
    """Return the files of a data set by split. `name` is a file, a folder, a glob, a hub id, or rows from Python.

    `config`, `data_dir` and `data_files` mean what they mean in `datasets.load_dataset`.
    """
    if isinstance(name, PythonValue):
        from recipes.data.read.objects import python_data_by_split

        return Collection(name, python_data_by_split(name))
    if name == FROM_PYTHON:  # This is what a run's saved settings have in place of rows from Python.
        raise Refusal(
            "This run's rows were passed from Python, and were not saved with it. Pass them again, or give a file that "
            "contains them with --dataset_name."
        )

    path = Path(name).expanduser()
    if data_files is not None and f".{name}" in FORMATS:  # TRL's configs write `path: json` with `data_files`.
        return Collection(name, _expand_data_files(data_files))
    if path.is_file():
        if config:
            raise Refusal(f"--dataset_config has no effect on the file {name}. Remove it.")
        return Collection(name, {"train": [str(path)]})
    if path.is_dir() and not (config or data_files):
        return _folder_collection(name, path / (data_dir or ""))
    if not path.is_dir() and glob.has_magic(name):
        return _glob_collection(name, str(path))
    refuse_missing_data(name)
    return Collection(name, hub.files_by_split(name, config, data_dir, data_files, cache_dir))


def _expand_data_files(data_files: str | list[str] | dict[str, str | list[str]]) -> dict[str, list[str]]:
    """Return the files of each split in `data_files`, with globs and folders expanded. The default split is train."""
    patterns_by_split = data_files if isinstance(data_files, dict) else {"train": data_files}
    splits = {}
    for split, patterns in patterns_by_split.items():
        if isinstance(patterns, str):
            patterns = [patterns]
        splits[split] = [file for pattern in patterns for file in find_collection(pattern).splits["train"]]
    return splits


def _glob_collection(name: str, pattern: str) -> Collection:
    """Return the files that match a glob as the train split, except those inside the folder of a run."""
    files = sorted(file for file in glob.glob(pattern, recursive=True) if Path(file).is_file())
    if not files:
        raise Refusal(f"No file matches the pattern {name}.")

    # The folder that all matches share may itself be a run, since the user has then asked for files in it.
    common_folder = Path(os.path.commonpath([Path(file).parent for file in files]))
    data_files = []
    unused: UnusedReasons = {}
    for file in files:
        subfolders = Path(file).relative_to(common_folder).parents[:-1]  # The last parent is `common_folder`.
        if any(is_run_folder(common_folder / subfolder) for subfolder in subfolders):
            unused[file] = "written by a run"
        else:
            data_files.append(file)
    return Collection(name, {"train": data_files}, unused)


def _folder_collection(name: str, folder: Path) -> Collection:
    """Return the splits in a folder of data files, or in a folder written by `save_to_disk` of `datasets`."""
    dataset_dict_file = folder / "dataset_dict.json"
    if dataset_dict_file.is_file():
        split_names = json.loads(dataset_dict_file.read_text())["splits"]
        return Collection(name, {split: _saved_dataset_files(folder / split) for split in split_names})
    is_saved_dataset = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if is_saved_dataset:
        return Collection(name, {"train": _saved_dataset_files(folder)})

    try:
        splits, unused = files_by_split(folder)
    except OSError as error:
        raise Refusal(f"Can't read {error.filename}: {error.strerror}.") from error
    if not splits:
        raise Refusal(f"The folder {name} contains no data files. The supported formats are {', '.join(FORMATS)}.")
    refuse_ambiguous_names(folder, splits)
    return Collection(name, splits, unused)


def _saved_dataset_files(folder: Path) -> list[str]:
    """Return the Arrow files of a folder that `Dataset.save_to_disk` wrote."""
    state = json.loads((folder / "state.json").read_text())
    return [str(folder / entry["filename"]) for entry in state["_data_files"]]
