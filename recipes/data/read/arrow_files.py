"""Parquet, Arrow and Feather. A row is measured before it becomes Python's objects."""

import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features, Image

from recipes.data.read.options import MAX_ROW_CHARACTERS, TOO_LARGE, within_limits, without_filler
from recipes.data.read.text import open_bytes
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

_LARGEST_ROW_BYTES = 8 * MAX_ROW_CHARACTERS  # a character or a number takes no more
_SMALL_BATCH = 16  # rows: a value that many rows repeat is stored once, so the file doesn't show a batch's size
_BATCH_ROWS, _BATCH_BYTES = 1000, 1 << 22


def read_parquet(path: str, name: str) -> Iterator[Row]:
    with open_bytes(path) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _rows(_parquet_batches(parquet, file.seek(0, os.SEEK_END), name), name)


def read_arrow(path: str, name: str) -> Iterator[Row]:
    with open_bytes(path) as file:
        is_feather = file.read(6) == b"ARROW1"
    if path.lower().endswith((".arrow", ".feather")) and "://" not in path:
        with pa.memory_map(path) as mapped:  # a batch may be the whole table
            yield from _rows(_arrow_batches(mapped, is_feather), name)
    else:
        with open_bytes(path) as file:
            yield from _rows(_arrow_batches(file, is_feather), name)


def undecoded(rows: Dataset) -> Dataset:
    """With images as their files' bytes. Decoding would also open any path or URL that a row names."""

    def switch_off(feature: Any) -> None:
        if isinstance(feature, Image):
            feature.decode = False
        elif isinstance(feature, dict) or hasattr(feature, "feature"):
            for inner in feature.values() if isinstance(feature, dict) else [feature.feature]:
                switch_off(inner)

    if "Image(" not in repr(rows.features):
        return rows
    rows = rows.with_format(None)  # a copy
    switch_off(rows.info.features)
    rows.info.features = Features(rows.info.features)
    return rows


def _arrow_batches(file: IO[bytes], is_feather: bool) -> Iterable[pa.Table]:
    if not is_feather:
        return (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    reader = pa.ipc.open_file(file)
    return (pa.Table.from_batches([reader.get_batch(index)]) for index in range(reader.num_record_batches))


def _parquet_batches(parquet: pq.ParquetFile, file_size: int, name: str) -> Iterator[pa.Table]:
    first_row = 1
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        # A page is unpacked whole, and no real text shrinks as far as a repeated character does. The columns' own
        # sizes would say more, but asking a damaged file for them aborts the process.
        size = group.total_byte_size
        if size > _LARGEST_ROW_BYTES * max(group.num_rows, 1) or size > max(1 << 28, 200 * file_size):
            raise Refusal(
                f"{name}, from row {first_row}: {group.num_rows:,} rows unpack to {size / 1e6:,.0f} MB, and a row may "
                f"have {MAX_ROW_CHARACTERS:,} characters. Split the long ones."
            )
        first_row += group.num_rows
        batches, size = [], 0
        for batch in parquet.iter_batches(_SMALL_BATCH, [index], use_threads=False):
            batches.append(batch)
            size += batch.get_total_buffer_size()
            if size > _BATCH_BYTES or len(batches) * _SMALL_BATCH >= _BATCH_ROWS:
                yield pa.Table.from_batches(batches)
                batches, size = [], 0
        if batches:
            yield pa.Table.from_batches(batches)


def _rows(tables: Iterable[pa.Table], name: str) -> Iterator[Row]:
    fields = (row for table in tables for row in _fields(table))
    return (Row(f"{name}, row {number}", row) for number, row in enumerate(fields, 1))


def _fields(table: pa.Table) -> Iterator[dict[str, Any] | BadRow]:
    if len(table) > _BATCH_ROWS or (len(table) > 1 and table.nbytes > 2 * _BATCH_BYTES):
        yield from _fields(table.slice(0, len(table) // 2))
        yield from _fields(table.slice(len(table) // 2))
    elif table.nbytes > _LARGEST_ROW_BYTES:
        yield BadRow(TOO_LARGE)
    else:
        table.validate(full=True)  # a damaged file's offsets would be followed blindly
        columns = undecoded(Dataset(table, fingerprint="batch"))[:]  # `datasets` knows its own column types
        for values in zip(*columns.values(), strict=True):
            yield within_limits(dict(zip(columns, map(without_filler, values), strict=True)))
