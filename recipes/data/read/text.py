"""Open a file that may be compressed or remote, and read it as lines of text."""

import codecs
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import fsspec
import pyarrow as pa

from recipes.data.read.charsets import (
    WINDOWS_1252,
    EncodingDetector,
    count_utf8_characters,
    evident_utf,
    is_plain_ascii,
)
from recipes.data.read.options import MAX_ROW_CHARACTERS, ReadOptions
from trainers.runtime.errors import Refusal

_BLOCK = 1 << 16  # bytes
_UNDECODED = "\udcff"  # stands for bytes that don't decode, until their line's number is known
_REMEDY = "Name the file's encoding with --encoding, or correct it and save it as UTF-8."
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
    options: ReadOptions

    def lines(self) -> Iterator[str]:
        """Each line, ending in "\\n". Of one that is too large only the start, before the rest is read."""
        line = ""
        pieces = self.pieces()
        for piece in pieces:
            line += piece
            if len(line) > MAX_ROW_CHARACTERS + line.endswith("\n"):
                yield line[: MAX_ROW_CHARACTERS + 1]
                line = ""
                while piece and not piece.endswith("\n"):
                    piece = next(pieces, "")
            elif line.endswith("\n"):
                yield line
                line = ""
        if line:
            yield line

    def pieces(self) -> Iterator[str]:
        """Yield the text in lines, and a long line in several pieces."""
        number = 1
        starts_line = True
        for text, encoding in self._blocks():
            for piece in io.StringIO(text):
                problem = self._problem(piece, encoding)
                if problem:
                    raise Refusal(f"{self.name}, line {number}: {problem}")
                if starts_line:
                    piece = piece.removeprefix("\ufeff")  # files joined with `cat` keep their BOMs
                if piece:
                    yield piece
                starts_line = piece.endswith("\n")
                number += starts_line

    def _problem(self, piece: str, encoding: str) -> str | None:
        """Return why this text can't be what the file's author wrote, with the remedy, or None."""
        is_detected = not self.options.encoding
        if is_detected and "\0" in piece:
            return (
                "there is a zero byte. If the file is UTF-16, pass --encoding utf-16-le. If only a part of it is, save "
                "all of it as UTF-8. To keep zero bytes as text, pass --encoding utf-8."
            )
        if _UNDECODED in piece:
            return f"a byte is not valid {encoding}. {_REMEDY}"
        if is_detected and encoding == WINDOWS_1252 and count_utf8_characters(piece.encode(encoding)):
            return f"this line looks like UTF-8, and other bytes of the file are not. {_REMEDY}"
        return None

    def _blocks(self) -> Iterator[tuple[str, str]]:
        """Yield each block's text, with "\\n" for every kind of line end, and the encoding that it was read in."""
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        line_number = 1  # of the line in which the next block starts
        detector = EncodingDetector(self.name)
        with open_bytes(self.path) as file:
            block = file.read(_BLOCK)
            named = codecs.lookup(self.options.encoding or "utf-8").name
            # Text in UTF-16 or UTF-32 has zero bytes, so plain ASCII is never that.
            first_encoding = "utf-8" if named.startswith(("utf-16", "utf-32")) else named
            decoder = codecs.getincrementaldecoder(first_encoding)("recipes.mark")
            # ASCII says nothing about the encoding, and a stream mustn't be read ahead to find something else.
            while block and is_plain_ascii(block):
                text = line_ends.decode(decoder.decode(block))
                line_number += text.count("\n")
                yield text, first_encoding
                block = file.read(_BLOCK)
            block += file.read(_BLOCK)  # the first other character may be cut in two
            if self.options.encoding:
                encoding = self._named_or_own_encoding(named, block) if block else first_encoding
            else:
                encoding = detector.detect(block, line_number)
                self._report(encoding)
            if encoding != first_encoding:
                decoder = codecs.getincrementaldecoder(encoding)("recipes.mark")
            while block:
                text = line_ends.decode(decoder.decode(block))
                line_number += text.count("\n")
                yield text, encoding
                block = file.read(_BLOCK)
                # Any bytes decode as Windows-1252, so no error would show that another script begins here.
                if encoding == WINDOWS_1252 and not self.options.encoding and not block.isascii():
                    detector.detect(block, line_number)
            yield line_ends.decode(decoder.decode(b"", final=True), final=True), encoding

    def _named_or_own_encoding(self, named: str, block: bytes) -> str:
        """Return the encoding that --encoding names, unless this file is evidently in a UTF, and note the choice.

        The flag holds for all of a command's files, and would garble those that are UTF-8 or UTF-16.
        """
        own = evident_utf(block)
        if own is None or named.startswith(own):
            self._report(named)
            return named
        self._note(f"{self.name} is {own.upper()}, so --encoding was not applied to it")
        return own

    def _report(self, encoding: str) -> None:
        if not encoding.startswith("utf-8"):
            shown = "Windows-1252" if encoding == WINDOWS_1252 else encoding.upper()
            self._note(f"{self.name} was read as {shown}; --encoding names another")

    def _note(self, sentence: str) -> None:
        if len(self.notes) < 20:
            self.notes.add(sentence)
