"""Open a file that may be compressed or remote, and read it as lines of text in the right encoding."""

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
    is_plain_ascii,
    obvious_utf_encoding,
)
from recipes.data.read.options import MAX_ROW_CHARACTERS, ReadOptions
from trainers.runtime.errors import Refusal

_BLOCK_BYTES = 1 << 16
_MAX_NOTES = 20
_ENCODING_ADVICE = "Give the file's encoding with --encoding, or correct the file and save it as UTF-8."

# Bytes that can't be decoded are replaced by this character, so that the error can be raised later with a line number.
_INVALID_BYTES_MARK = "\udcff"
_MARK_INVALID_BYTES = "recipes.mark"  # The name of the codec error handler that does so.
codecs.register_error(_MARK_INVALID_BYTES, lambda error: (_INVALID_BYTES_MARK, error.end))


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """Open a local path or a URL for binary reading, and decompress it if its extension says that it is compressed."""
    if "://" in path:
        filesystem, path = fsspec.core.url_to_fs(path)
    else:
        filesystem = fsspec.filesystem("file")

    if path.lower().endswith(".zst"):
        with filesystem.open(path, "rb") as file:
            yield io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
    elif path.lower().endswith(".zip"):
        with filesystem.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            yield archive.open(_only_file_in(archive, path))
    else:
        with filesystem.open(path, "rb", compression="infer") as file:
            yield file


def _only_file_in(archive: zipfile.ZipFile, path: str) -> str:
    """Return the name of the single file in a zip archive, ignoring folders and the metadata that macOS adds."""
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    if len(names) != 1:
        raise Refusal(
            f"{path} contains {len(names)} files, but a zip archive can only be read if it contains exactly one. "
            "Unpack it, and pass the folder instead."
        )
    return names[0]


def is_line_too_long(line: str) -> bool:
    """Return whether `TextFile.lines` truncated this line for being longer than a row may be."""
    return len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n")


class _BlockDecoder:
    """Decodes a file block by block, turns every kind of line ending into "\\n", and counts the lines."""

    def __init__(self, encoding: str) -> None:
        self.encoding = encoding
        self.line_number = 1  # The line in which the next block starts.
        self._characters = codecs.getincrementaldecoder(encoding)(_MARK_INVALID_BYTES)
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)

    def switch_to(self, encoding: str) -> None:
        """Decode the following blocks in `encoding`."""
        if encoding != self.encoding:
            self.encoding = encoding
            self._characters = codecs.getincrementaldecoder(encoding)(_MARK_INVALID_BYTES)

    def decode(self, block: bytes, final: bool = False) -> str:
        """Return the text of the next block of bytes, with newlines normalised, and advance `line_number`."""
        text = self._characters.decode(block, final)
        text = self._newlines.decode(text, final)
        self.line_number += text.count("\n")
        return text


@dataclass
class TextFile:
    """A file to read as text. Its encoding is detected while it is read, unless `options` gives one."""

    path: str
    name: str  # What messages call the file.
    notes: set[str]  # Remarks for the data report are added here.
    options: ReadOptions

    def lines(self) -> Iterator[str]:
        """Yield each line with its newline.

        A line that is longer than a row may be is truncated, which `is_line_too_long` detects. Its start is yielded
        before its rest is skipped, so that the caller can stop without reading a line that may never end.
        """
        line = ""
        pieces = self.line_pieces()
        for piece in pieces:
            line += piece
            is_complete = line.endswith("\n")
            max_length = MAX_ROW_CHARACTERS + 1 if is_complete else MAX_ROW_CHARACTERS
            if len(line) > max_length:
                yield line[: MAX_ROW_CHARACTERS + 1]
                line = ""
                while piece and not piece.endswith("\n"):  # Skip the rest of the line.
                    piece = next(pieces, "")
            elif is_complete:
                yield line
                line = ""
        if line:
            yield line

    def line_pieces(self) -> Iterator[str]:
        """Yield the text line by line, but a line that spans several blocks in several pieces.

        Raises `Refusal`, with the line number, at text that was decoded wrongly.
        """
        line_number = 1
        is_at_line_start = True
        for text, encoding in self._decoded_blocks():
            for piece in io.StringIO(text):
                problem = self._decoding_problem(piece, encoding)
                if problem:
                    raise Refusal(f"{self.name}, line {line_number}: {problem}")
                if is_at_line_start:
                    # Files that were joined with `cat` keep their byte-order marks, so any line may start with one.
                    piece = piece.removeprefix("\ufeff")
                if piece:
                    yield piece
                is_at_line_start = piece.endswith("\n")
                if is_at_line_start:
                    line_number += 1

    def _decoding_problem(self, text: str, encoding: str) -> str | None:
        """Return a message with advice if `text` shows that `encoding` is wrong or the file is damaged, or None."""
        is_auto_detected = not self.options.encoding
        if is_auto_detected and "\0" in text:
            return (
                "this line contains a zero byte. If the file is UTF-16, pass --encoding utf-16-le. If only a part of "
                "it is UTF-16, save all of it as UTF-8. To keep zero bytes as text, pass --encoding utf-8."
            )
        if _INVALID_BYTES_MARK in text:
            return f"this line has a byte that is not valid {encoding}. {_ENCODING_ADVICE}"
        if is_auto_detected and encoding == WINDOWS_1252 and count_utf8_characters(text.encode(encoding)):
            return f"this line looks like UTF-8, but other parts of the file are not UTF-8. {_ENCODING_ADVICE}"
        return None

    def _decoded_blocks(self) -> Iterator[tuple[str, str]]:
        """Yield the text of each block of the file, and the encoding that the block was decoded with."""
        detector = EncodingDetector(self.name)
        with open_bytes(self.path) as file:
            block = file.read(_BLOCK_BYTES)
            requested = codecs.lookup(self.options.encoding or "utf-8").name
            # Text in UTF-16 or UTF-32 has zero bytes, so a block of plain ASCII can't be in either.
            decoder = _BlockDecoder("utf-8" if requested.startswith(("utf-16", "utf-32")) else requested)

            # ASCII says nothing about the encoding, and a streamed file must not be read ahead to find other bytes.
            # The encoding is therefore chosen only when the first block that isn't ASCII is reached.
            while block and is_plain_ascii(block):
                yield decoder.decode(block), decoder.encoding
                block = file.read(_BLOCK_BYTES)

            block += file.read(_BLOCK_BYTES)  # The first non-ASCII character may be split between two blocks.
            if not self.options.encoding:
                detected = detector.detect(block, decoder.line_number)
                self._note_unless_utf8(detected)
                decoder.switch_to(detected)
            elif block:
                decoder.switch_to(self._requested_or_obvious_encoding(requested, block))

            # Nearly any bytes are valid Windows-1252, so no decoding error would show that another script starts later
            # in the file. The detector has to see the later blocks too, and raises if it finds one.
            needs_checking = decoder.encoding == WINDOWS_1252 and not self.options.encoding
            while block:
                yield decoder.decode(block), decoder.encoding
                block = file.read(_BLOCK_BYTES)
                if needs_checking and not block.isascii():
                    detector.detect(block, decoder.line_number)
            yield decoder.decode(b"", final=True), decoder.encoding

    def _requested_or_obvious_encoding(self, requested: str, block: bytes) -> str:
        """Return the encoding from --encoding, unless `block` is obviously UTF-8, UTF-16 or UTF-32. Note the choice.

        The flag applies to all files of a command, and would otherwise garble those that are in a UTF encoding.
        """
        obvious = obvious_utf_encoding(block)
        if obvious is None or requested.startswith(obvious):
            self._note_unless_utf8(requested)
            return requested
        self.add_note(f"{self.name} is {obvious.upper()}, so --encoding was not applied to it")
        return obvious

    def _note_unless_utf8(self, encoding: str) -> None:
        """Say in the data report which encoding the file was read in, unless it is UTF-8."""
        if encoding.startswith("utf-8"):
            return
        display_name = "Windows-1252" if encoding == WINDOWS_1252 else encoding.upper()
        self.add_note(f"{self.name} was read as {display_name}; if that is wrong, set --encoding")

    def add_note(self, note: str) -> None:
        """Add a remark for the data report, unless there are too many already."""
        if len(self.notes) < _MAX_NOTES:
            self.notes.add(note)
