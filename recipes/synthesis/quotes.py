r"""Tell whether a text stands in another, apart from whitespace, Markdown's emphasis and typography.

stands_in("call 582", "If in doubt,\ncall **582**.")    True
stands_in("call 58", "If in doubt, call 582.")          False, since that is only a part of the number
"""

import re
import unicodedata

# These marks count as emphasis only at the edge of a word, so 2*3 and snake_case keep theirs.
_EMPHASIS = re.compile(r"(?<![\w*`])[*_`]+(?=[^\s*_`])|(?<=[^\s*_`])[*_`]+(?![\w*`])")
_PLAIN_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u00ad\u200b", "")  # a soft hyphen and a space without width
    | {"\u2026": "...", "\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl", "\ufb03": "ffi", "\ufb04": "ffl"}
)
# These don't use \w, because a language such as Chinese has no spaces between its words.
_STARTS_WORD = r"(?:(?<![A-Za-z0-9])(?<![0-9][.,](?=[0-9]))|(?![A-Za-z0-9]))"
_ENDS_WORD = r"(?:(?![A-Za-z0-9])(?!(?<=[0-9])[.,][0-9])|(?<![A-Za-z0-9]))"


def stands_in(part: str, text: str) -> bool:
    """Return whether `part` is in `text`, without starting or ending in the middle of a word or a number."""
    part = plain(part)
    return bool(part) and bool(re.search(_STARTS_WORD + re.escape(part) + _ENDS_WORD, plain(text)))


def plain(text: str) -> str:
    """Return a text without emphasis, with ASCII's quotation marks and dashes, and with single spaces."""
    text = unicodedata.normalize("NFC", text).translate(_PLAIN_CHARACTERS)
    return " ".join(_EMPHASIS.sub("", text).split())
