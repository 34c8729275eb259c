"""Read rows that were passed from Python: a list, a dict of columns, a DataFrame, a `Dataset` or a `DatasetDict`.

Each row is converted to a line of JSON and parsed again, so that it is read exactly as it would be from a file.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
import xxhash
from datasets import Dataset, Image
from PIL.Image import Image as PILImage

from recipes.config.values import PythonValue
from recipes.data.read.arrow_files import without_media_decoding
from recipes.data.read.class_labels import columns_with_classes, with_class_numbers
from recipes.data.read.folders import EVAL_SPLITS
from recipes.data.read.json_files import parse_json_line
from recipes.data.read.options import without_null_keys
from recipes.data.types import Row
from trainers.runtime.errors import Refusal


def python_data_by_split(data: PythonValue) -> dict[str, list[str]]:
    """Return the splits of data that was passed from Python, each with one `PythonValue` in place of its file names.

    A mapping is taken to be splits, unless all its values are lists and no key is a usual split name. Then it is taken
    to be columns. Any other data is the train split.
    """
    splits = data.value if isinstance(data.value, Mapping) else {"train": data.value}
    has_only_lists = all(isinstance(value, list) for value in splits.values())
    has_split_name = bool(splits.keys() & {"train", *EVAL_SPLITS})
    if has_only_lists and not has_split_name:
        splits = {"train": pd.DataFrame(splits, dtype=object)}

    by_split: dict[str, list[str]] = {}
    for split, rows in splits.items():
        if not isinstance(rows, list | tuple | pd.DataFrame | Dataset):
            raise Refusal(
                f"Data of type {type(rows).__name__} is not supported, because resuming a run needs data that can be "
                "read twice. Pass a list of rows, a DataFrame, a Dataset or a file name."
            )
        # Messages and results identify a row by this name and its number, so each split needs a name of its own.
        name = data if split == "train" else f"{data} ({split})"
        by_split[str(split)] = [PythonValue(name, rows)]
    return by_split


def read_python_data(data: PythonValue) -> Iterator[Row]:
    """Yield the rows of one split that was passed from Python."""
    class_columns = _columns_with_classes(data)
    for number, line in enumerate(_as_json_lines(data.value), 1):
        for row in parse_json_line(line, f"{data}, row {number}"):
            yield row._replace(fields=with_class_numbers(row.fields, class_columns)) if class_columns else row


def digest_python_data(data: PythonValue) -> str:
    """Return a hash of the content of all rows of one split that was passed from Python."""
    digest = xxhash.xxh3_128()
    for line in _as_json_lines(data.value):
        digest.update(line.encode())
    for feature in _columns_with_classes(data).values():  # They have the classes' names.
        digest.update(repr(feature).encode())
    return digest.hexdigest()


def _columns_with_classes(data: PythonValue) -> dict[str, Any]:
    return columns_with_classes(data.value.features) if isinstance(data.value, Dataset) else {}


def _as_json_lines(data: list | tuple | pd.DataFrame | Dataset) -> Iterator[str]:
    """Yield each row as one line of JSON. A row that is a string becomes {"text": row}."""
    rows: Iterable[object]
    if isinstance(data, pd.DataFrame):
        column_names = [str(name) for name in data.columns]
        rows = (dict(zip(column_names, values, strict=True)) for values in data.itertuples(index=False))
    elif isinstance(data, Dataset):
        dataset = without_media_decoding(data.with_format(None))
        rows = ({name: without_null_keys(value) for name, value in row.items()} for row in dataset)
    else:
        rows = data

    for row in rows:
        fields = {"text": row} if isinstance(row, str) else row
        yield json.dumps(fields, default=to_json_value)


def to_json_value(value: object) -> Any:
    """Return a replacement for a value that `json.dumps` can't serialise."""
    if isinstance(value, PILImage):
        return Image().encode_example(value)
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "tolist"):  # It is a NumPy array or a torch tensor.
        return value.tolist()
    if value is pd.NA or value is pd.NaT:
        return None

    text = str(value)
    # Python's default text for an object contains its memory address, which would change the data's hash in every run.
    if " at 0x" in text:
        return type(value).__name__
    return text
