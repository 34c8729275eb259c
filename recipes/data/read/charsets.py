"""Detect a text file's encoding with chardet.

UTF-8, UTF-16, UTF-32 and Windows-1252 are read without a flag. A file in any other encoding is refused, with a message
that suggests the value for --encoding.
"""

import codecs

import chardet

from trainers.runtime.errors import Refusal

WINDOWS_1252 = "cp1252"
# These are the encodings of the web, and those of Excel's "CSV (Macintosh)" and "CSV (MS-DOS)". An encoding that is
# missing here could be mistaken for Windows-1252, but each one that is added gets more Windows-1252 files refused.
_CANDIDATES = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le",
    "cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258",
    "koi8-r", "koi8-u", "big5hkscs", "gb18030", "cp932", "euc_jis_2004", "iso2022_jp_2", "cp949", "mac-roman", "cp850",
    "iso8859-15",
)  # fmt: skip
_ISO_2022_ESCAPE = b"\x1b$"  # This starts Japanese or Korean text that is written with ASCII bytes only.
_SAMPLE_BYTES = 1 << 14
_EXCERPT_CHARACTERS = 200  # The user needs a long excerpt to tell related encodings apart, as few letters differ.
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# In other encodings, only a few byte sequences happen to be valid UTF-8.
_VALID_CHARACTERS_PER_INVALID_SEQUENCE = 20
_CELL_SEPARATORS_TO_NEWLINES = bytes.maketrans(b'",;\t', b"\n\n\n\n")


class EncodingDetector:
    """Detects the encoding of one file, from the blocks that have been passed to `detect` so far."""

    def __init__(self, file_name: str) -> None:
        self.file_name = file_name
        self._sample = b""

    def detect(self, block: bytes, first_line: int) -> str:
        """Return the file's encoding if it is a UTF or Windows-1252, and otherwise raise `Refusal`.

        `first_line` is the number of the line in which `block` starts.
        """
        if block.startswith(codecs.BOM_UTF8):
            return "utf-8"
        if _starts_like_utf16_or_utf32(block):
            self._sample = block
        elif b"\0" in block:
            # The file is damaged, or UTF-16 was appended to it. Reading it as UTF-8 reports the line.
            return "utf-8"
        else:
            self._sample = (_non_ascii_cells(block) + self._sample)[:_SAMPLE_BYTES]
            # chardet would take UTF-8 with a single damaged byte for another encoding, so UTF-8 is checked here.
            is_iso_2022 = self._sample.isascii() and _ISO_2022_ESCAPE in self._sample
            if not is_iso_2022 and _is_mostly_utf8(self._sample):
                return "utf-8"

        encoding = _guess_with_chardet(self._sample)
        if encoding.startswith("utf"):
            return encoding
        text = self._sample.decode(encoding, "replace")
        # A word such as "café" has the same bytes in several encodings, and then it doesn't matter which was guessed.
        if text == self._sample.decode(WINDOWS_1252, "replace"):
            return WINDOWS_1252

        excerpt = " ".join(text.split())[:_EXCERPT_CHARACTERS]
        line_number = first_line + _count_leading_utf8_lines(block)
        raise Refusal(
            f"{self.file_name}, line {line_number}: this line is not UTF-8. Read as {encoding}, the file contains the "
            f"text {excerpt!r}. If all of that text is correct, pass --encoding {encoding}. Otherwise pass the file's "
            "real encoding, which is --encoding cp1252 for English or Western European text from Windows. Or correct "
            "the file and save it as UTF-8."
        )


def is_plain_ascii(block: bytes) -> bool:
    """Return whether the bytes are ASCII, with no sign of UTF-16 or ISO-2022, which can consist of ASCII bytes too."""
    return block.isascii() and b"\0" not in block and _ISO_2022_ESCAPE not in block


def obvious_utf_encoding(block: bytes) -> str | None:
    """Return the UTF encoding that the bytes are obviously in, or None.

    It is obvious if they start with a byte-order mark, or if nearly all their non-ASCII characters are valid UTF-8.
    """
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if block.startswith(mark):
            return encoding
    invalid_sequences = _count_invalid_utf8(block, may_be_truncated=True)
    if count_utf8_characters(block) > _VALID_CHARACTERS_PER_INVALID_SEQUENCE * invalid_sequences:
        return "utf-8"
    return None


def count_utf8_characters(content: bytes) -> int:
    """Return the number of non-ASCII characters that are valid UTF-8."""
    return len(content.decode("utf-8", "ignore")) - len(content.decode("ascii", "ignore"))


def _non_ascii_cells(block: bytes) -> bytes:
    """Return only those table cells and lines of the block that aren't plain ASCII, one per line.

    If chardet were given all the text, it would overlook one Russian cell among many English ones.
    """
    # In ISO-2022, the bytes of commas and quotes also occur inside characters, so its lines are not split into cells.
    if _ISO_2022_ESCAPE not in block:
        block = block.translate(_CELL_SEPARATORS_TO_NEWLINES)
    return b"".join(cell for cell in block.splitlines(keepends=True) if not is_plain_ascii(cell))


def _guess_with_chardet(sample: bytes) -> str:
    """Return the encoding that chardet finds most likely, or UTF-8 if its answer is of no use."""
    result = chardet.detect(sample, include_encodings=_CANDIDATES, prefer_superset=True, compat_names=False)
    encoding = result["encoding"]
    if not encoding:
        return "utf-8"  # The sample is not text at all. Reading it as UTF-8 then fails with a line number.
    if sample.isascii() and not encoding.startswith(("iso2022", "utf")):
        return "utf-8"  # What looked like the start of ISO-2022 was an escape code for a terminal.
    return encoding


def _count_invalid_utf8(content: bytes, may_be_truncated: bool) -> int:
    """Return the number of byte sequences that aren't valid UTF-8.

    With `may_be_truncated`, an incomplete character at the very end is not counted.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with_replacements = decoder.decode(content, final=not may_be_truncated)
    return len(with_replacements) - len(content.decode("utf-8", "ignore"))


def _count_leading_utf8_lines(block: bytes) -> int:
    """Return the number of lines before the first line that is not UTF-8, or 0 if there is no such line."""
    for index, line in enumerate(block.splitlines()):
        if _ISO_2022_ESCAPE in line or _count_invalid_utf8(line, may_be_truncated=False):
            return index
    return 0


def _is_mostly_utf8(content: bytes) -> bool:
    """Return whether the bytes have at least as many valid non-ASCII UTF-8 characters as invalid sequences."""
    return count_utf8_characters(content) >= _count_invalid_utf8(content, may_be_truncated=False)


def _starts_like_utf16_or_utf32(block: bytes) -> bool:
    """Return whether the block starts with a UTF-16 byte-order mark, or has a zero byte in its first line."""
    if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    first_line, _, rest = block.partition(b"\n")
    # In little-endian encodings, the newline's own zero byte comes after it.
    return b"\0" in first_line + rest[:1]
