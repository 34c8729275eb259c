r"""Tell whether a text stands in another, apart from whitespace, Markdown's marks and typography.

stands_in("call 582", "If in doubt,\ncall **582**.")    True
stands_in("call 58", "If in doubt, call 582.")          False, since that is only a part of the number
"""

import re
import unicodedata
from collections.abc import Iterator

# These marks count as emphasis only at the edge of a word, so 2*3 and snake_case keep theirs.
_EMPHASIS = re.compile(r"(?<![\w*`])[*_`]+(?=[^\s*_`])|(?<=[^\s*_`])[*_`]+(?![\w*`])")
_PLAIN_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u00ad\u200b", "")  # a soft hyphen and a space without width
    | {"\u2026": "...", "\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl", "\ufb03": "ffi", "\ufb04": "ffl"}
)
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\)")
_MARKS_OF_A_BLOCKQUOTE = re.compile(r"^ *(> ?)+", re.MULTILINE)

# Thai, Lao, Japanese and Chinese have no spaces between words, and Korean has none before a word's particle.
_UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uac00-\ud7af\uff00-\uff64"
_LETTER = rf"[^\W_{_UNSPACED}]"  # or a digit
_SPACE_IN_UNSPACED_TEXT = re.compile(rf"(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])")
_HYPHEN_AT_LINE_END = re.compile(rf"(?<={_LETTER})- (?={_LETTER})")  # The line's end has become a space.
_PLACES_INSIDE_WORD_OR_NUMBER = [
    rf"(?<={_LETTER})(?={_LETTER})",
    r"(?<=\d)(?=[.,]\d)|(?<=\d[.,])(?=\d)",  # 1,500
    r"(?<=\d)(?= \d{3}\b)|(?<=\d )(?=\d{3}\b)",  # 1 500
    r"(?<=[.-])(?<!\w.)(?=\d)",  # .5 and -18
]
_INSIDE_WORD_OR_NUMBER = re.compile("|".join(_PLACES_INSIDE_WORD_OR_NUMBER))


def stands_in(part: str, text: str) -> bool:
    """Return whether `part` is in `text`, without starting or ending in the middle of a word or a number."""
    part = plain(part)
    if not part:
        return False
    return any(_stands_between_edges(part, reading) for reading in _readings(text))


def _stands_between_edges(part: str, text: str) -> bool:
    # One pattern for the part and its edges would be shorter, but compiling it takes several milliseconds each time.
    start = text.find(part)
    while start >= 0:
        if not any(_INSIDE_WORD_OR_NUMBER.match(text, edge) for edge in (start, start + len(part))):
            return True
        start = text.find(part, start + 1)
    return False


def _readings(text: str) -> Iterator[str]:
    """Yield a text as it is written, and as a reader would copy it."""
    yield plain(text)
    readable = plain(_LINK.sub(r"\1", _MARKS_OF_A_BLOCKQUOTE.sub("", text)))
    yield _HYPHEN_AT_LINE_END.sub("", readable)  # "main- tenance"
    yield _HYPHEN_AT_LINE_END.sub("-", readable)  # "well- known"


def plain(text: str) -> str:
    """Return a text without emphasis, with ASCII's quotation marks and dashes, and with single spaces."""
    text = unicodedata.normalize("NFC", text).translate(_PLAIN_CHARACTERS)
    text = " ".join(_EMPHASIS.sub("", text).split())
    return _SPACE_IN_UNSPACED_TEXT.sub("", text)
