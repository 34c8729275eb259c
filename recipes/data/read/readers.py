"""Read a file of any supported format as rows, without changing its text."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator

import pyarrow as pa

from recipes.config.data_files import (
    ARROW,
    CONVERTED_DOCUMENTS,
    CSV,
    FORMATS,
    JSON,
    MARKDOWN,
    PLAIN_TEXT,
    TABLES,
    file_format,
)
from recipes.data.read.csv_files import read_csv
from recipes.data.read.json_files import read_json
from recipes.data.read.options import MAX_ROW_CHARACTERS, TOO_LARGE, ReadOptions
from recipes.data.read.tables import IsKnownColumn
from recipes.data.read.text import TextFile, is_line_too_long
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

_READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def read_file(
    path: str, name: str, notes: set[str], is_known_column: IsKnownColumn, options: ReadOptions | None = None
) -> Iterator[Row]:
    """Yield the rows of the file at `path`, and raise `Refusal` if the file can't be read.

    `name` is what messages call the file. Remarks for the data report are added to `notes`. `is_known_column` is used
    to find the header of a CSV file or workbook.
    """
    file = TextFile(path, name, notes, options or ReadOptions())
    try:
        yield from _read_by_extension(file, is_known_column)
    except MemoryError as error:
        raise Refusal(
            f"Can't read {name}: a part of the file doesn't fit in memory. Split its long rows into shorter ones."
        ) from error
    except _READ_ERRORS as error:
        raise Refusal(
            f"Can't read {name}: {error}. Check that the file is complete, and that its extension matches its format."
        ) from error


def _read_by_extension(file: TextFile, is_known_column: IsKnownColumn) -> Iterator[Row]:
    """Return the file's rows from the reader for its format. Readers that need a slow import are imported here."""
    extension = file_format(file.path)
    if file.options.column_names and extension not in TABLES:
        raise Refusal(f"--column_names is for CSV and Excel files, and {file.name} is neither. Remove that flag.")
    if extension in JSON:
        return read_json(file)
    if extension in CSV:
        return read_csv(file, is_known_column)
    if extension in MARKDOWN or (extension in PLAIN_TEXT and file.options.txt_rows == "files"):
        return iter([_read_as_one_row(file)])
    if extension in PLAIN_TEXT:
        return _read_one_row_per_line(file)
    if extension in CONVERTED_DOCUMENTS:
        from recipes.data.read.documents import read_document

        return iter([read_document(file)])
    if extension == ".xlsx":
        from recipes.data.read.workbooks import read_xlsx

        return read_xlsx(file, is_known_column)
    if extension == ".parquet":
        from recipes.data.read.arrow_files import read_parquet

        return read_parquet(file.path, file.name)
    if extension in ARROW:
        from recipes.data.read.arrow_files import read_arrow

        return read_arrow(file.path, file.name)
    raise Refusal(f"{file.name} has an unknown file extension. Save it in one of these formats: {', '.join(FORMATS)}.")


def _read_one_row_per_line(file: TextFile) -> Iterator[Row]:
    """Yield each line that isn't blank as a row with the field `text`."""
    for line_number, line in enumerate(file.lines(), 1):
        if is_line_too_long(line):
            yield Row(f"{file.name}, line {line_number}", BadRow(TOO_LARGE))
        elif line.strip():
            yield Row(f"{file.name}, line {line_number}", {"text": line.removesuffix("\n")})


def _read_as_one_row(file: TextFile) -> Row:
    """Return the entire file as one row with the field `text`, or as a bad row if the file is too large."""
    pieces = []
    size = 0
    for piece in file.line_pieces():
        pieces.append(piece)
        size += len(piece)
        if size > MAX_ROW_CHARACTERS + 1:  # The final newline doesn't count.
            return Row(file.name, BadRow(TOO_LARGE))
    return Row(file.name, {"text": "".join(pieces).rstrip()})
