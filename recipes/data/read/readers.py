"""Read any supported file as rows, without changing its text."""

import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from recipes.data.read.json_files import read_json
from recipes.data.read.tables import IsKnown, read_csv, read_xlsx
from recipes.data.read.text import COMPRESSIONS, TOO_LARGE, TextFile, is_too_large, open_bytes
from recipes.data.rows import BadRow, Row
from trainers.runtime.errors import Refusal

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".txt", ".text")
_READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def file_format(path: str) -> str:
    name = PurePosixPath(path.lower())
    return PurePosixPath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def read_file(path: str, name: str, notes: set[str], is_known: IsKnown, encoding: str | None = None) -> Iterator[Row]:
    """The rows of the file at `path`, which messages call `name`. Remarks for the report go into `notes`."""
    text = TextFile(path, name, notes, encoding)
    try:
        match file_format(path):
            case ".jsonl" | ".ndjson" | ".json":
                yield from read_json(text)
            case ".csv" | ".tsv":
                yield from read_csv(text, is_known)
            case ".xlsx":
                yield from read_xlsx(path, name, is_known)
            case ".parquet":
                with open_bytes(path) as file:
                    yield from _read_batches(pq.ParquetFile(file).iter_batches(1000), name)
            case ".arrow":
                with open_bytes(path) as file:
                    yield from _read_batches(pa.ipc.open_stream(file), name)
            case ".txt" | ".text":
                for number, line in enumerate(text.lines(), 1):
                    if line.strip():
                        fields = BadRow(TOO_LARGE) if is_too_large(line) else {"text": line.removesuffix("\n")}
                        yield Row(f"{name}, line {number}", fields)
            case _:
                raise Refusal(f"{name}: unknown kind of file. Save it as one of {', '.join(FORMATS)}.")
    except _READ_ERRORS as error:
        raise Refusal(f"Can't read {name}: {error}. Is the file whole, and of the kind that its name says?") from error


def _read_batches(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        # Through `datasets`, which decodes its own column types.
        columns = Dataset(pa.Table.from_batches([batch]), fingerprint="batch")[:]
        for values in zip(*columns.values(), strict=True):
            number += 1
            yield Row(f"{name}, row {number}", dict(zip(columns, map(without_filler, values), strict=True)))


def without_filler(value: Any) -> Any:
    """Arrow gives each nested object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_filler(item) for item in value]
    return value
