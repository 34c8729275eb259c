"""Read any supported file as rows, without changing its text."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator

import pyarrow as pa

from recipes.config.data_files import ARROW, CSV, FORMATS, JSON, MARKDOWN, PLAIN_TEXT, file_format
from recipes.data.read.arrow_files import read_arrow, read_parquet
from recipes.data.read.json_files import read_json
from recipes.data.read.options import MAX_ROW_CHARACTERS, TOO_LARGE, ReadOptions
from recipes.data.read.tables import IsKnown, read_csv
from recipes.data.read.text import TextFile, is_too_large
from recipes.data.read.workbooks import read_xlsx
from recipes.data.types import BadRow, Row
from trainers.runtime.errors import Refusal

_READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def read_file(
    path: str, name: str, notes: set[str], is_known: IsKnown, options: ReadOptions | None = None
) -> Iterator[Row]:
    """The rows of the file at `path`, which messages call `name`. Remarks for the report go into `notes`."""
    text = TextFile(path, name, notes, options or ReadOptions())
    kind = file_format(path)
    try:
        if kind in JSON:
            yield from read_json(text)
        elif kind in CSV:
            yield from read_csv(text, is_known)
        elif kind == ".xlsx":
            yield from read_xlsx(text, is_known)
        elif kind == ".parquet":
            yield from read_parquet(path, name)
        elif kind in ARROW:
            yield from read_arrow(path, name)
        elif kind in MARKDOWN or (kind in PLAIN_TEXT and text.options.txt_rows == "files"):
            yield _whole(text)
        elif kind in PLAIN_TEXT:
            for number, line in enumerate(text.lines(), 1):
                if is_too_large(line):
                    yield Row(f"{name}, line {number}", BadRow(TOO_LARGE))
                elif line.strip():
                    yield Row(f"{name}, line {number}", {"text": line.removesuffix("\n")})
        else:
            raise Refusal(f"{name}: unknown kind of file. Save it as one of {', '.join(FORMATS)}.")
    except MemoryError as error:
        raise Refusal(f"Can't read {name}: a part of it doesn't fit in memory. Split its long rows.") from error
    except _READ_ERRORS as error:
        raise Refusal(f"Can't read {name}: {error}. Is the file whole, and of the kind that its name says?") from error


def _whole(file: TextFile) -> Row:
    pieces, size = [], 0
    for piece in file.pieces():
        pieces.append(piece)
        size += len(piece)
        if size > MAX_ROW_CHARACTERS + 1:
            return Row(file.name, BadRow(TOO_LARGE))
    return Row(file.name, {"text": "".join(pieces).rstrip()})
