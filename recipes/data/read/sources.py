"""Turn a data set's name and split into the files that hold it."""

import glob
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import ReadInstruction

from recipes.config.data_files import FORMATS, refuse_missing_data
from recipes.config.values import FROM_PYTHON, PythonValue
from recipes.data.read import hub
from recipes.data.read.folders import Unused, files_by_split, is_run_folder, refuse_doubtful_names
from recipes.data.read.objects import digest_objects, objects_by_split, read_objects
from recipes.data.read.options import TOO_LARGE, ReadOptions
from recipes.data.read.readers import read_file
from recipes.data.read.tables import IsKnown
from recipes.data.types import Row
from trainers.runtime.errors import Refusal
from trainers.runtime.files import digest_files

_HASH_WHOLE_BELOW = 1 << 30
_QUICK_TO_READ = 100_000_000  # bytes


@dataclass
class Collection:
    """A data set's files by split."""

    name: str
    splits: dict[str, list[str]]
    unused: Unused = field(default_factory=dict)  # why each file that was found would not be read


class _Slice:
    """What follows a split's name, such as `[:10%]`, or nothing. Raises `ValueError` for any other text."""

    def __init__(self, spec: str) -> None:
        self._instruction = ReadInstruction.from_spec("rows" + spec)  # `datasets` takes no name with a hyphen
        start, _, stop = spec.strip("[]").partition(":")
        self.bounds = (start or None, stop or None)
        self.needs_total = "%" in spec or "-" in spec
        # In [10:50%], `datasets` would take both for percentages.
        if "(" in spec or ("%" in spec and not all(bound in ("", "0") or "%" in bound for bound in (start, stop))):
            raise ValueError(spec)

    def of(self, rows: Iterator[Row], total: int) -> Iterator[Row]:
        [absolute] = self._instruction.to_absolute({"rows": total})
        return islice(rows, absolute.from_, absolute.to)


@dataclass
class Source:
    """One split of a data set, or a slice or a sum of splits such as `train[:10%]+test`."""

    collection: Collection
    split: str
    download: bool = True
    cache_dir: str | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    keep_columns: list[str] | None = None
    weight: float | None = None  # the share of its own rows that is used
    fraction: float | None = None  # its share of the mixture

    def __post_init__(self) -> None:
        self._parts: list[tuple[list[str], _Slice]] = []
        splits = self.collection.splits
        for part in self.split.replace(" ", "").split("+"):
            name = part.partition("[")[0]
            if name not in splits:
                raise Refusal(
                    f"{self.collection.name} has no split {name!r}, only {', '.join(splits)}. Choose one with "
                    "--dataset_train_split or --dataset_eval_split, or hold rows out with --eval_fraction."
                )
            try:
                self._parts.append((splits[name], _Slice(part.removeprefix(name))))
            except ValueError:
                raise Refusal(
                    f"Can't read the split {self.split!r}. Write it as train, train[:500] or train[10%:50%]."
                ) from None

    @property
    def label(self) -> str:
        is_only_split = self.split == "train" and len(self.collection.splits) == 1
        return self.collection.name if is_only_split else f"{self.collection.name} ({self.split})"

    @property
    def is_at_hand(self) -> bool:
        """Whether all of it may be read to choose among its rows. For a stream, that has to be quick."""
        files = [file for files, _ in self._parts for file in files if not isinstance(file, PythonValue)]
        return self.download or (all(map(os.path.isfile, files)) and sum(map(os.path.getsize, files)) < _QUICK_TO_READ)

    def rows(self, notes: set[str], is_known: IsKnown) -> Iterator[Row]:
        for files, wanted in self._parts:
            total = sum(1 for _ in self._read(files, notes, is_known)) if wanted.needs_total else sys.maxsize
            for row in wanted.of(self._read(files, notes, is_known), total):
                if not isinstance(row.fields, dict) and str(row.fields) == TOO_LARGE and not self.options.skip_bad_rows:
                    raise Refusal(f"{row.location}: {TOO_LARGE}.")  # at once: the rows after it may be as large
                if self.keep_columns and isinstance(row.fields, dict):
                    row = row._replace(fields={key: row.fields[key] for key in self.keep_columns if key in row.fields})
                yield row

    def identity(self) -> list[Any]:
        """Changes with the content, and not with where the files lie."""
        parts = [([self._file_identity(file) for file in files], *wanted.bounds) for files, wanted in self._parts]
        return [parts, self.keep_columns, self.weight, self.fraction, *self.options.identity()]

    def file_digests(self) -> list[str]:
        return [self._file_identity(file) for files, _ in self._parts for file in files]

    def labels(self) -> list[str]:
        return [hub.label(file) for files, _ in self._parts for file in files]

    def _read(self, files: list[str], notes: set[str], is_known: IsKnown) -> Iterator[Row]:
        for file in files:
            if isinstance(file, PythonValue):
                yield from read_objects(file)
            else:
                path = hub.readable(file, self.download, self.cache_dir)
                folder = None if "://" in file else os.path.dirname(file)
                rows = read_file(path, hub.label(file), notes, is_known, self.options)
                yield from (Row(row.location, row.fields, folder) for row in rows)

    def _file_identity(self, file: str) -> str:
        if isinstance(file, PythonValue):
            return digest_objects(file)
        if "://" in file:
            return file  # a hub address holds the commit
        path = Path(file)
        try:
            if self.download or path.stat().st_size < _HASH_WHOLE_BELOW:
                return digest_files([path])
            return digest_files([path], samples=256)  # reading all of a streamed corpus first would defeat streaming
        except OSError as error:
            raise Refusal(f"Can't read {file}: {error.strerror}.") from error


def unused_files(sources: list[Source]) -> dict[str, list[str]]:
    """By reason: what lies in the sources' folders and is read by none of them."""
    used = {Path(file).resolve() for source in sources if source.collection.unused for file in source.labels()}
    reasons = {file: reason for source in sources for file, reason in source.collection.unused.items()}
    by_reason: dict[str, list[str]] = {}
    for file, reason in reasons.items():
        if Path(file).resolve() not in used:
            by_reason.setdefault(reason, []).append(file)
    return by_reason


def find_collection(
    name: str,
    config: str | None = None,
    cache_dir: str | None = None,
    data_dir: str | None = None,
    data_files: hub.DataFiles = None,
) -> Collection:
    if isinstance(name, PythonValue):
        return Collection(name, objects_by_split(name))
    if name == FROM_PYTHON:
        raise Refusal("This run's rows came from Python. Give them again, or name a file of them with --dataset_name.")
    path = Path(name).expanduser()
    if data_files is not None and f".{name}" in FORMATS:  # TRL's `path: json` with `data_files`
        by_split = data_files if isinstance(data_files, dict) else {"train": data_files}
        listed = {split: [files] if isinstance(files, str) else files for split, files in by_split.items()}
        found = {s: [f for p in patterns for f in find_collection(p).splits["train"]] for s, patterns in listed.items()}
        return Collection(name, found)
    if path.is_file():
        if config:
            raise Refusal(f"--dataset_config has no effect on the file {name}. Leave it out.")
        return Collection(name, {"train": [str(path)]})
    if path.is_dir() and not (config or data_files):
        return _folder(name, path / (data_dir or ""))
    if not path.is_dir() and glob.has_magic(name):
        files = sorted(file for file in glob.glob(str(path), recursive=True) if Path(file).is_file())
        if not files:
            raise Refusal(f"No file matches {name}.")
        root = Path(os.path.commonpath([Path(file).parent for file in files]))
        in_runs = [f for f in files if any(is_run_folder(root / up) for up in Path(f).relative_to(root).parents[:-1])]
        unused = dict.fromkeys(in_runs, "written by a run")
        return Collection(name, {"train": [file for file in files if file not in unused]}, unused)
    refuse_missing_data(name)
    return Collection(name, hub.files_by_split(name, config, data_dir, data_files, cache_dir))


def _folder(name: str, folder: Path) -> Collection:
    if (folder / "dataset_dict.json").is_file():
        splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
        return Collection(name, {split: _saved_files(folder / split) for split in splits})
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return Collection(name, {"train": _saved_files(folder)})
    try:
        splits, unused = files_by_split(folder)
    except OSError as error:
        raise Refusal(f"Can't read {error.filename}: {error.strerror}.") from error
    if not splits:
        raise Refusal(f"The folder {name} holds no data files ({', '.join(FORMATS)}).")
    refuse_doubtful_names(folder, splits)
    return Collection(name, splits, unused)


def _saved_files(folder: Path) -> list[str]:
    """The files of a `save_to_disk` folder."""
    return [str(folder / file["filename"]) for file in json.loads((folder / "state.json").read_text())["_data_files"]]
