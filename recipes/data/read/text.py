"""Open a file that may be compressed or remote, and read it as lines of text."""

import codecs
import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import chardet
import fsspec
import pyarrow as pa

from trainers.runtime.errors import Refusal

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters. Split it into several rows"
_UNDECODED = "\udcff"  # stands for bytes that don't decode, until their line's number is known
codecs.register_error("recipes.mark", lambda error: (_UNDECODED, error.end))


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


def is_too_large(line: str) -> bool:
    return len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n")


@dataclass
class TextFile:
    path: str
    name: str  # for messages
    notes: set[str]  # for the report
    encoding: str | None = None

    def lines(self, whole: bool = False) -> Iterator[str]:
        """Each line, ending in "\\n". Of one that is too large only the start, unless `whole`."""
        encoding, ascii_lines = self.encoding, 0
        if encoding is None:
            with open_bytes(self.path) as file:  # chardet misses UTF-16 that has emoji and no BOM
                encoding = json.detect_encoding(file.read(4))
        if self.encoding is None and encoding == "utf-8":
            # ASCII says nothing about the encoding, and a stream mustn't be read ahead to find something else.
            for line in self._decoded("latin-1", whole):
                if not line.isascii():
                    break
                ascii_lines += 1
                yield line
            else:
                return
            # Only the first other characters: with a damaged byte further on, UTF-8 would pass for Windows-1252.
            sample = re.findall(rb"[\x80-\xff]+", line.encode("latin-1"))[0] + b" "
            found = chardet.detect(sample, max_bytes=len(sample), include_encodings=("utf-8", "cp1252"))
            encoding = found["encoding"] or encoding
        if not (name := codecs.lookup(encoding).name).startswith("utf-8"):
            shown = "Windows-1252" if name == "cp1252" else name.upper()
            self.notes.add(f"{self.name} was read as {shown}; --encoding names another")
        for number, line in islice(enumerate(self._decoded(encoding, whole), 1), ascii_lines, None):
            if _UNDECODED in line:
                raise Refusal(
                    f"{self.name}, line {number}: a byte is not valid {name}. Name the file's encoding with "
                    "--encoding, or correct the line and save the file as UTF-8."
                )
            if name == "cp1252" and not self.encoding and not line.encode(name).decode(errors="ignore").isascii():
                raise Refusal(
                    f"{self.name}, line {number}: this is UTF-8, and a byte on line {ascii_lines + 1} is not. Correct "
                    "that line and save the file as UTF-8, or name its encoding with --encoding."
                )
            yield line.removeprefix("\ufeff")  # files joined with `cat` keep their BOMs

    def _decoded(self, encoding: str, whole: bool) -> Iterator[str]:
        with open_bytes(self.path) as file:
            stream: Any = file
            text = io.TextIOWrapper(stream, encoding, "recipes.mark")
            while line := text.readline(-1 if whole else MAX_ROW_CHARACTERS + 1):
                yield line
                while not line.endswith("\n") and (line := text.readline(MAX_ROW_CHARACTERS)):
                    pass
