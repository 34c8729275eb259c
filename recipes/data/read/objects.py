"""Rows that come from Python: a list, a DataFrame, a `Dataset` or a `DatasetDict`. They read as JSON Lines do."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import xxhash
from datasets import Dataset, Image
from PIL.Image import Image as Pixels

from recipes.config.values import PythonValue
from recipes.data.read.arrow_files import undecoded
from recipes.data.read.folders import EVAL_SPLITS
from recipes.data.read.json_files import rows_of_line
from recipes.data.read.options import without_filler
from recipes.data.types import Row
from trainers.runtime.errors import Refusal


def objects_by_split(data: PythonValue) -> dict[str, list[str]]:
    splits = data.value if isinstance(data.value, Mapping) else {"train": data.value}
    if all(isinstance(items, list) for items in splits.values()) and not splits.keys() & {"train", *EVAL_SPLITS}:
        splits = {"train": pd.DataFrame(splits, dtype=object)}  # columns
    for rows in splits.values():
        if not isinstance(rows, list | tuple | pd.DataFrame | Dataset):
            raise Refusal(
                f"Data of type {type(rows).__name__} can't be read twice, as resuming needs. Give a list of rows, a "
                "DataFrame, a Dataset, or a file's name."
            )
    # Messages and results tell rows apart by these names.
    names = {split: data if split == "train" else f"{data} ({split})" for split in splits}
    return {str(split): [PythonValue(names[split], rows)] for split, rows in splits.items()}


def read_objects(data: PythonValue) -> Iterator[Row]:
    for number, line in enumerate(_lines(data.value), 1):
        yield from rows_of_line(line, f"{data}, row {number}")


def digest_objects(data: PythonValue) -> str:
    digest = xxhash.xxh3_128()
    for line in _lines(data.value):
        digest.update(line.encode())
    return digest.hexdigest()


def _lines(rows: Any) -> Iterator[str]:
    if isinstance(rows, pd.DataFrame):
        names = list(map(str, rows.columns))
        rows = (dict(zip(names, row, strict=True)) for row in rows.itertuples(index=False))
    elif isinstance(rows, Dataset):
        rows = undecoded(rows.with_format(None))
        rows = ({name: without_filler(value) for name, value in row.items()} for row in rows)
    for row in rows:
        yield json.dumps({"text": row} if isinstance(row, str) else row, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, Pixels):
        return Image().encode_example(value)
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if value is pd.NA or value is pd.NaT:
        return None
    # Python's own text for an object holds its address, which would make each run's data another.
    return str(value) if " at 0x" not in str(value) else type(value).__name__
