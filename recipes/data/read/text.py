"""Open a file that may be compressed or remote, and read it as lines of text."""

import codecs
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import fsspec
import pyarrow as pa

from trainers.runtime.errors import Refusal

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters. Split it into several rows"
_UNDECODED = re.compile("[\udc80-\udcff]")
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    filesystem, path = fsspec.core.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)
    if path.lower().endswith(".zst"):
        with filesystem.open(path, "rb") as file:
            yield io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
    elif path.lower().endswith(".zip"):
        with filesystem.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
            if len(members) != 1:
                raise Refusal(f"{path} holds {len(members)} files. Unpack it, and name the folder.")
            yield archive.open(members[0])
    else:
        with filesystem.open(path, "rb", compression="infer") as file:
            yield file


@contextmanager
def open_text(path: str) -> Iterator[io.TextIOWrapper]:
    """The file with any line ending as "\\n". Bytes that aren't UTF-8 stay escaped, for `Decoder`."""
    with open_bytes(path) as file:
        head = file.read(4)
    encoding = next((name for bom, name in _BOMS.items() if head.startswith(bom)), "utf-8")
    if encoding == "utf-8" and b"\0" in head[:2]:
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    with open_bytes(path) as file:
        stream: Any = file
        yield io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")


class Decoder:
    """The first line beyond ASCII settles whether a file is UTF-8 or Windows-1252, so one pass is enough."""

    def __init__(self, name: str, notes: set[str]) -> None:
        self._name, self._notes = name, notes
        self._is_utf8: bool | None = None

    def __call__(self, line: str, number: int) -> str:
        if line.isascii():
            return line
        is_utf8 = not _UNDECODED.search(line)
        if self._is_utf8 is None:
            self._is_utf8 = is_utf8
        if is_utf8 and self._is_utf8:
            return line.removeprefix("\ufeff")  # files joined with `cat` keep their BOMs
        # Damaged UTF-8 has sound characters beside the bad bytes; Windows-1252 has none.
        if not self._is_utf8 and _UNDECODED.sub("", line).isascii():
            self._notes.add(f"{self._name} is not UTF-8, and was read as Windows-1252")
            try:
                return line.encode("utf-8", "surrogateescape").decode("cp1252")
            except UnicodeDecodeError:
                pass
        raise Refusal(
            f"{self._name}, line {number}: the file is neither UTF-8, UTF-16 nor Windows-1252 throughout. "
            "Save it again as UTF-8."
        )


def read_lines(path: str, name: str, notes: set[str]) -> Iterator[str | None]:
    """Each line with its newline, and None in place of one that is too large."""
    decode = Decoder(name, notes)
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) <= MAX_ROW_CHARACTERS or line.endswith("\n"):
                yield decode(line, number)
                continue
            yield None
            while (rest := file.readline(MAX_ROW_CHARACTERS)) and not rest.endswith("\n"):
                pass
