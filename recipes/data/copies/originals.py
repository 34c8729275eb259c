"""Find the files that a copy is made of, and where each of their rows is. Refuse data that has no such files."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from recipes.config.data_files import file_format
from recipes.config.values import PythonValue
from recipes.data.read import hub
from recipes.data.read.images import ImageFinder, has_image_extension
from recipes.data.read.sources import Source
from recipes.data.read.tables import IsKnownColumn
from recipes.data.read.text import TextFile
from recipes.data.types import Row
from trainers.runtime.errors import Refusal

_LOCATION = re.compile(
    r"(?P<file>.*?), (?:line|row) (?P<line>\d+)(?: \(item (?P<item>\d+)\))?(?P<inner_rows>(?:, row \d+)*)", re.DOTALL
)


class CannotCopy(Exception):
    """Raised for data that can't be copied faithfully. The message has the cause, and then the remedy."""


class Place(NamedTuple):
    """Where a row is in its file. All numbers start at 1."""

    line: int  # In a workbook or an Arrow table, this is the number of the row.
    item: int | None  # the position in a JSON array
    inner_rows: tuple[int, ...]  # the position in a JSON wrapper such as {"data": [...]}


@dataclass
class Original:
    """A file to copy."""

    file: TextFile
    places: dict[str, Place] = field(default_factory=dict)  # each row's place by its location, in the file's order

    def places_of(self, locations: set[str]) -> set[Place]:
        """Return the places of those of the `locations` that are in this file."""
        return {place for location, place in self.places.items() if location in locations}


def only_source(sources: list[Source]) -> Source:
    """Return the source of the train rows, without any --map. Raise `CannotCopy` unless it stands for whole files."""
    source = sources[0]
    takes_a_part = source.keep_columns or source.weight is not None or source.fraction is not None
    if len(sources) > 1 or takes_a_part:
        raise CannotCopy("it is a mixture. Audit each of its data sets on its own, with --dataset_name.")
    if isinstance(source.collection.name, PythonValue):
        raise CannotCopy("its rows were passed from Python. Save them in a file, and pass that as --dataset_name.")
    if "[" in source.split:
        raise CannotCopy(f"{source.split} is only a slice. Name a whole split with --dataset_train_split.")
    return replace(source, row_map=None)


def find_originals(source: Source, is_known_column: IsKnownColumn, copy: Path, images: ImageFinder) -> list[Original]:
    """Read the source, and return those of its files that have rows. `copy` is the file that will be written."""
    _check_formats(source.labels(), copy)
    originals = {}
    for file in source.files():
        path = hub.path_to_read(file, download=True, cache_dir=source.cache_dir)
        name = hub.display_name(file)
        originals[name] = Original(TextFile(path, name, set(), source.options))

    copy_folder = os.path.realpath(copy.parent)
    for row in source.rows(set(), is_known_column):
        match = _LOCATION.fullmatch(row.location)
        if not match or match["file"] not in originals:
            raise CannotCopy(
                f"{row.location} is a whole document, not a row of a file. Remove the documents that audit.csv lists "
                "yourself."
            )
        if len(originals) > 1 and _is_batch_result(row):
            raise CannotCopy(
                "each row of a Batch job is spread over a file of requests and a file of results. Remove the requests "
                "that audit.csv lists, and their results, by their custom_id."
            )
        _check_image_paths(row, copy_folder, images)
        item = int(match["item"]) if match["item"] else None
        inner_rows = tuple(map(int, re.findall(r"\d+", match["inner_rows"])))
        originals[match["file"]].places[row.location] = Place(int(match["line"]), item, inner_rows)
    return [original for original in originals.values() if original.places]


def _is_batch_result(row: Row) -> bool:
    return isinstance(row.fields, dict) and row.fields.keys() >= {"custom_id", "response", "error"}


def _check_formats(names: list[str], copy: Path) -> None:
    """Raise `CannotCopy` unless all files, and the copy, have one format. Their compression may differ."""
    formats = sorted({file_format(name) for name in names})
    if len(formats) > 1:
        raise CannotCopy(f"its files have several formats ({', '.join(formats)}). Audit each file on its own.")
    if file_format(copy.name) != formats[0]:
        raise CannotCopy(f"the copy keeps the data's format, but is named {copy.name}. End its name in {formats[0]}.")


def _check_image_paths(row: Row, copy_folder: str, images: ImageFinder) -> None:
    """Raise `CannotCopy` if the row has an image's path that would lead elsewhere from the copy's folder."""
    if row.folder is None or images.image_dir:
        return
    for name in _possible_image_paths(row.fields):
        if not images.exists(name, row.folder):
            continue
        path = os.path.expanduser(name.strip().removeprefix("file://"))
        if Path(row.folder, path).resolve() != Path(copy_folder, path).resolve():
            raise Refusal(
                f"{row.location} has the image {name}, whose path starts at the folder of the data file. A copy in "
                f"another folder would lose its images. Pass --image_dir {shlex.quote(os.path.abspath(row.folder))} "
                "here, and to each command that reads the copy."
            )


def _possible_image_paths(value: object, key: str = "") -> Iterator[str]:
    """Yield the texts, at any depth of a row, that have an image's extension or are under a key such as `images`."""
    if isinstance(value, dict):
        if value.get("bytes"):  # `datasets` has embedded this image, so its path isn't used.
            return
        for inner_key, item in value.items():
            yield from _possible_image_paths(item, inner_key)
    elif isinstance(value, list):
        for item in value:
            yield from _possible_image_paths(item, key)
    elif isinstance(value, str):
        # A table's cell holds a list of paths, or a whole chat, as text.
        texts = re.split("[\"']", value) if value.startswith(("[", "{")) else [value]
        yield from (text for text in texts if "image" in key.lower() or has_image_extension(text))
