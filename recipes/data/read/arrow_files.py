"""Read Parquet, Arrow and Feather files. The size of a row is checked before it is converted to Python objects."""

import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Audio, Dataset, Features, Image, Video

from recipes.data.read.class_labels import columns_with_classes, with_class_numbers
from recipes.data.read.options import MAX_ROW_CHARACTERS, TOO_LARGE, fields_or_bad_row, without_null_keys
from recipes.data.read.text import open_bytes
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

_MAX_ROW_BYTES = 8 * MAX_ROW_CHARACTERS  # A character or a number takes at most 8 bytes.
_MEDIA = (Image, Audio, Video)
_FEATHER_SIGNATURE = b"ARROW1"

# Parquet stores a value only once if many rows repeat it, so the file doesn't show how large a batch will be in memory.
# It is therefore read a few rows at a time, and these small batches are joined into tables up to the two limits below.
_PARQUET_BATCH_ROWS = 16
_TABLE_ROWS = 1000
_TABLE_BYTES = 1 << 22

# No real text compresses as well as one repeated character does. A row group that exceeds both limits is refused.
_LARGE_ROW_GROUP_BYTES = 1 << 28
_MAX_COMPRESSION_RATIO = 200


def read_parquet(path: str, name: str) -> Iterator[Row]:
    """Yield the rows of the Parquet file at `path`, which messages call `name`."""
    with open_bytes(path) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        file_size = file.seek(0, os.SEEK_END)
        yield from _numbered_rows(_parquet_tables(parquet, file_size, name), name)


def read_arrow(path: str, name: str) -> Iterator[Row]:
    """Yield the rows of the Arrow stream or Feather file at `path`, which messages call `name`."""
    # A single batch may be the entire table, so the file is memory-mapped where that is possible.
    is_local_and_uncompressed = path.lower().endswith((".arrow", ".feather")) and "://" not in path
    open_file = pa.memory_map if is_local_and_uncompressed else open_bytes
    with open_file(path) as file:
        tables = (pa.Table.from_batches([batch]) for batch in batches_of(file, is_feather(path)))
        yield from _numbered_rows(tables, name)


def without_media_decoding(dataset: Dataset) -> Dataset:
    """Return the data set with columns of images, audio and video that give each file's bytes and path, undecoded.

    Decoding would also open any path or URL that a row names. The given data set is not changed.
    """
    if not any(f"{kind.__name__}(" in repr(dataset.features) for kind in _MEDIA):
        return dataset
    dataset = dataset.with_format(None)  # This makes a copy.
    _disable_decoding(dataset.info.features)
    # `Features` works out which columns need decoding when it is created.
    dataset.info.features = Features(dataset.info.features)
    return dataset


def _disable_decoding(feature: object) -> None:
    """Set `decode = False` on a `datasets` feature for images, audio or video, or on every such one nested in it."""
    if isinstance(feature, _MEDIA):
        feature.decode = False
    elif isinstance(feature, dict):
        for nested_feature in feature.values():
            _disable_decoding(nested_feature)
    elif hasattr(feature, "feature"):  # It is one of the list types.
        _disable_decoding(feature.feature)


def is_feather(path: str) -> bool:
    """Return whether an Arrow file is in the Feather format, and not an Arrow stream. Its extension doesn't tell."""
    with open_bytes(path) as file:
        return file.read(len(_FEATHER_SIGNATURE)) == _FEATHER_SIGNATURE


def batches_of(file: IO[bytes], is_in_feather_format: bool) -> pa.RecordBatchReader:
    """Return a reader that yields the record batches of a Feather file or an Arrow stream, lazily."""
    if not is_in_feather_format:
        return pa.ipc.open_stream(file)
    feather = pa.ipc.open_file(file)
    batches = map(feather.get_batch, range(feather.num_record_batches))
    return pa.RecordBatchReader.from_batches(feather.schema, batches)


def _parquet_tables(parquet: pq.ParquetFile, file_size: int, name: str) -> Iterator[pa.Table]:
    """Yield the file's rows in small tables. Raise `Refusal` at a row group that is too large to decompress safely."""
    first_row = 1
    for group_index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(group_index)
        if _is_too_large_to_decompress(group, file_size):
            raise Refusal(
                f"{name}, from row {first_row}: {group.num_rows:,} rows take {group.total_byte_size / 1e6:,.0f} MB "
                f"when decompressed, but a row may have at most {MAX_ROW_CHARACTERS:,} characters. Split the long rows."
            )
        first_row += group.num_rows
        yield from _row_group_tables(parquet, group_index)


def _is_too_large_to_decompress(group: pq.RowGroupMetaData, file_size: int) -> bool:
    """Return whether a row group's uncompressed size suggests that it has a row over the size limit.

    This must be known in advance, because Parquet decompresses a page all at once. The sizes of the single columns
    would say more, but asking a damaged file for them aborts the process.
    """
    size = group.total_byte_size
    has_oversized_row = size > _MAX_ROW_BYTES * max(group.num_rows, 1)
    compresses_too_well = size > max(_LARGE_ROW_GROUP_BYTES, _MAX_COMPRESSION_RATIO * file_size)
    return has_oversized_row or compresses_too_well


def _row_group_tables(parquet: pq.ParquetFile, group_index: int) -> Iterator[pa.Table]:
    """Yield one row group as tables, each ending as soon as it reaches `_TABLE_ROWS` or `_TABLE_BYTES`."""
    batches = []
    size = 0
    for batch in parquet.iter_batches(_PARQUET_BATCH_ROWS, [group_index], use_threads=False):
        batches.append(batch)
        size += batch.get_total_buffer_size()
        if size > _TABLE_BYTES or len(batches) * _PARQUET_BATCH_ROWS >= _TABLE_ROWS:
            yield pa.Table.from_batches(batches)
            batches = []
            size = 0
    if batches:
        yield pa.Table.from_batches(batches)


def _numbered_rows(tables: Iterable[pa.Table], file_name: str) -> Iterator[Row]:
    """Return the rows of all tables, lazily, with locations such as "train.parquet, row 3"."""
    all_fields = (fields for table in tables for fields in _table_as_dicts(table))
    return (Row(f"{file_name}, row {number}", fields) for number, fields in enumerate(all_fields, 1))


def _table_as_dicts(table: pa.Table) -> Iterator[dict[str, Any] | BadRow]:
    """Yield each row of the table as a dict, or as a `BadRow` if it is too large or nested too deeply.

    A large table is halved until its parts are small, so that an oversized row is found without converting it.
    """
    row_count = len(table)
    if row_count > _TABLE_ROWS or (row_count > 1 and table.nbytes > 2 * _TABLE_BYTES):
        middle = row_count // 2
        yield from _table_as_dicts(table.slice(0, middle))
        yield from _table_as_dicts(table.slice(middle))
        return
    if table.nbytes > _MAX_ROW_BYTES:  # Only a table of a single row can still be this large.
        yield BadRow(TOO_LARGE)
        return

    table.validate(full=True)  # Otherwise the wrong offsets in a damaged file would be followed blindly.
    # The conversion goes through `datasets`, because only that library can decode its own column types.
    dataset = without_media_decoding(Dataset(table, fingerprint="batch"))
    columns = dataset[:]
    for name, feature in columns_with_classes(dataset.features).items():
        columns[name] = [with_class_numbers(value, feature) for value in columns[name]]
    for values in zip(*columns.values(), strict=True):
        fields = dict(zip(columns, map(without_null_keys, values), strict=True))
        yield fields_or_bad_row(fields)
