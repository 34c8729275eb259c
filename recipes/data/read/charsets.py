"""Name a text file's encoding with chardet. The UTFs and Windows-1252 are read, and any other needs --encoding."""

import codecs

import chardet

from trainers.runtime.errors import Refusal

WINDOWS_1252 = "cp1252"
# The web's encodings, and the two of Excel's "CSV (Macintosh)" and "CSV (MS-DOS)". Any that is left out could pass for
# Windows-1252, and each one that is added has more Windows-1252 files refused.
_CANDIDATES = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le",
    "cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258",
    "koi8-r", "koi8-u", "big5hkscs", "gb18030", "cp932", "euc_jis_2004", "iso2022_jp_2", "cp949", "mac-roman", "cp850",
    "iso8859-15",
)  # fmt: skip
_ISO_2022_ESCAPE = b"\x1b$"  # what follows it is Japanese or Korean, written in ASCII's bytes
_SAMPLE_BYTES = 1 << 14
_EXCERPT_CHARACTERS = 200  # related encodings differ in only a few letters
_BYTE_ORDER_MARKS = {  # UTF-32's come first, as one of them starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_VALID_FOR_EACH_DAMAGED = 20  # characters. In other encodings, only a few bytes form valid UTF-8 by chance
_CELL_ENDS = bytes.maketrans(b'",;\t', b"\n\n\n\n")


class EncodingDetector:
    """Judges one file, by the blocks that it has been shown so far."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._sample = b""

    def detect(self, block: bytes, first_line: int) -> str:
        """Return the file's encoding, or refuse with the --encoding to pass. The block starts in `first_line`."""
        if block.startswith(codecs.BOM_UTF8):
            return "utf-8"
        if _starts_with_wide_characters(block):
            self._sample = block
        elif b"\0" in block:  # the file is damaged, or UTF-16 was appended to it, and reading it names the line
            return "utf-8"
        else:
            # Given everything, chardet would overlook one Russian cell among many English ones.
            # ISO-2022 has commas and quotes among the bytes of its characters, so its lines stay whole.
            cell_a_line = block if _ISO_2022_ESCAPE in block else block.translate(_CELL_ENDS)
            cells = cell_a_line.splitlines(keepends=True)
            beyond_ascii = b"".join(cell for cell in cells if not is_plain_ascii(cell))
            self._sample = (beyond_ascii + self._sample)[:_SAMPLE_BYTES]
            # With one damaged byte, chardet would call UTF-8 something else.
            is_iso_2022 = self._sample.isascii() and _ISO_2022_ESCAPE in self._sample
            if not is_iso_2022 and _is_mostly_utf8(self._sample):
                return "utf-8"

        answer = chardet.detect(self._sample, include_encodings=_CANDIDATES, prefer_superset=True, compat_names=False)
        encoding = answer["encoding"] or "utf-8"  # what is no text at all then fails with its line
        if self._sample.isascii() and not encoding.startswith(("iso2022", "utf")):  # an escape code of a terminal's
            return "utf-8"
        if encoding.startswith("utf"):
            return encoding
        text = self._sample.decode(encoding, "replace")
        if text == self._sample.decode(WINDOWS_1252, "replace"):  # "café" is the same in several encodings
            return WINDOWS_1252
        excerpt = " ".join(text.split())[:_EXCERPT_CHARACTERS]
        line = first_line + _lines_before_other_encoding(block)
        raise Refusal(
            f"{self.name}, line {line}: this is not UTF-8. Read as {encoding}, the file has the text {excerpt!r}. "
            f"If all of that is right, pass --encoding {encoding}. If not, name its encoding, which for English or "
            "Western European text from Windows is --encoding cp1252. Or correct the file, and save it as UTF-8."
        )


def is_plain_ascii(block: bytes) -> bool:
    return block.isascii() and b"\0" not in block and _ISO_2022_ESCAPE not in block


def evident_utf(block: bytes) -> str | None:
    """Return the UTF encoding that these bytes are evidently in, or None.

    The evidence is a byte-order mark, or characters beyond ASCII that are nearly all valid UTF-8.
    """
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if block.startswith(mark):
            return encoding
    damaged = _count_damaged(block, may_be_cut=True)
    return "utf-8" if count_utf8_characters(block) > _VALID_FOR_EACH_DAMAGED * damaged else None


def count_utf8_characters(content: bytes) -> int:
    """Return how many characters beyond ASCII are valid UTF-8."""
    return len(content.decode("utf-8", "ignore")) - len(content.decode("ascii", "ignore"))


def _count_damaged(content: bytes, may_be_cut: bool) -> int:
    """Return how many byte sequences aren't valid UTF-8. With `may_be_cut`, an unfinished last character is not one."""
    decoder = codecs.getincrementaldecoder("utf-8")
    with_replacements = decoder("replace").decode(content, final=not may_be_cut)
    return len(with_replacements) - len(content.decode("utf-8", "ignore"))


def _lines_before_other_encoding(block: bytes) -> int:
    """Return how many of the block's lines come before the first one that is not UTF-8."""
    for count, line in enumerate(block.splitlines()):
        if _ISO_2022_ESCAPE in line or _count_damaged(line, may_be_cut=False):
            return count
    return 0


def _is_mostly_utf8(content: bytes) -> bool:
    return count_utf8_characters(content) >= _count_damaged(content, may_be_cut=False)


def _starts_with_wide_characters(block: bytes) -> bool:
    """Return whether it starts as UTF-16 and UTF-32 do: with their mark, or with a zero byte in the first line."""
    first_line, _, rest = block.partition(b"\n")
    return block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in first_line + rest[:1]
