"""Copy Parquet, Arrow and Feather files without some rows. The schema and its metadata stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from recipes.config.data_files import file_format
from recipes.data.copies.originals import CannotCopy, Original
from recipes.data.read.arrow_files import batches_of, is_feather
from recipes.data.read.text import open_bytes

_FEATURES_KEY = b"huggingface"  # Under this key of the metadata, `datasets` stores the names of class labels.
_PARQUET_BATCH_ROWS = 1000


def copy_arrow_files(originals: list[Original], removed: set[str], copy: Path) -> None:
    """Write the files' rows to `copy` a batch at a time, without those whose locations are in `removed`."""
    first = originals[0].file
    with _open_batches(first.path) as first_batches:
        schema = first_batches.schema

    with _new_writer(first.path, copy, schema) as writer:
        for original in originals:
            is_kept = (location not in removed for location in original.places)
            with _open_batches(original.file.path) as batches:
                if not batches.schema.equals(schema) or _features(batches.schema) != _features(schema):
                    raise CannotCopy(
                        f"{original.file.name} and {first.name} have different columns. Audit each file on its own."
                    )
                for batch in batches:
                    mask = pa.array(list(islice(is_kept, len(batch))), pa.bool_())
                    writer.write_batch(batch.filter(mask))


def _features(schema: pa.Schema) -> bytes | None:
    return (schema.metadata or {}).get(_FEATURES_KEY)


@contextmanager
def _open_batches(path: str) -> Iterator[pa.RecordBatchReader]:
    """Open a Parquet file, a Feather file or an Arrow stream, and yield a reader of its record batches."""
    with open_bytes(path) as file:
        if file_format(path) == ".parquet":
            parquet = pq.ParquetFile(file, pre_buffer=False)
            yield pa.RecordBatchReader.from_batches(parquet.schema_arrow, parquet.iter_batches(_PARQUET_BATCH_ROWS))
        else:
            yield batches_of(file, is_feather(path))


def _new_writer(original_path: str, copy: Path, schema: pa.Schema) -> pq.ParquetWriter | pa.RecordBatchFileWriter:
    """Return a writer for a file of the same kind as the original."""
    if file_format(original_path) == ".parquet":
        return pq.ParquetWriter(copy, schema)
    if is_feather(original_path):
        return pa.ipc.new_file(str(copy), schema)
    return pa.ipc.new_stream(str(copy), schema)
