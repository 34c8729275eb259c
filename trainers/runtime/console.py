"""Print messages for the user.

Only the main process prints, so a message appears once however many processes run. Control characters are escaped, so
that text from a data file or a model can't send commands to the terminal.
"""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

# Control characters other than tab and newline, characters that change the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ELLIPSIS = "..."


def is_main_process() -> bool:
    # The rank is read from the launcher's variable, because notices are printed before the process group exists.
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Return the text with its control characters written as escape sequences, so that a terminal only shows them."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def has_undecoded_bytes(text: str) -> bool:
    """Return whether a command-line argument or a line of input had bytes that aren't valid in its encoding.

    Python keeps each such byte in the string as a lone surrogate.
    """
    return bool(re.search("[\udc80-\udcff]", text))


def gist(value: object, width: int = 100) -> str:
    """Return a value as one line of at most `width` characters. Of a chat, only the last message is shown."""
    if isinstance(value, list) and isinstance(value[-1], dict):
        value = value[-1]["content"]
    line = " ".join(str(value).split())
    if len(line) <= width:
        return line
    return line[: width - len(_ELLIPSIS)] + _ELLIPSIS


def say(text: str = "", is_safe: bool = False) -> None:
    """Print to stdout on the main process, without breaking a progress bar.

    Control characters are escaped, unless `is_safe` says that the caller has escaped all untrusted text already.
    """
    if is_main_process():
        tqdm.write(text if is_safe else printable(text))
        sys.stdout.flush()


def notice(text: str) -> None:
    """Print a warning or a hint to stderr on the main process, with control characters escaped."""
    if is_main_process():
        tqdm.write(printable(f"note: {text}"), file=sys.stderr)


def shows_bars() -> bool:
    """Return whether this process draws progress bars. It does in a terminal or a notebook, but not in a log file."""
    return is_main_process() and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Wrap the items in a progress bar, which appears after one second and is removed at the end."""
    return tqdm(items, description, total, leave=False, delay=1, disable=not shows_bars())


def format_estimate(estimate: Mapping[str, Any] | None, sign: str = "") -> str:
    """Return a "value" with its "low" and "high" as text, such as "0.812 [0.790, 0.833]". `sign` may be "+"."""
    if not estimate:
        return "-"
    value = f"{estimate['value']:{sign}.3f}"
    if estimate["low"] is None:
        return value
    return f"{value} [{estimate['low']:{sign}.3f}, {estimate['high']:{sign}.3f}]"


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Return rows of cells as an indented table. The first `text_columns` are aligned left, and the others right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cells.append(cell.ljust(width) if index < text_columns else cell.rjust(width))
        lines.append(("  " + "   ".join(cells)).rstrip())
    return "\n".join(lines)
