"""Settings that take either a text or a file that contains it, such as --system_prompt and --system_prompt_file."""

import json
import os
import re
from pathlib import Path

from trainers.runtime.errors import Refusal

_TEXT_FILE_EXTENSIONS = (".txt", ".md", ".yaml", ".yml", ".json", ".jinja")
_ONE_WORD_WITH_AN_EXTENSION = re.compile(r"\S+\.[a-z][a-z0-9]*")  # such as prompts/system.prompt


def text_or_file(text: str | None, file: str | None, flag: str) -> str | None:
    """Return the text that `flag` gives, or the content of the file that `flag`_file names, or None for neither."""
    if text is not None and file is not None:
        raise Refusal(f"{flag} and {flag}_file are both given. Give only one of them.")
    if file is not None:
        return _read_text(file, f"{flag}_file")
    if text and _looks_like_a_file_name(text):
        raise Refusal(
            f"{flag} takes the text itself, but {text!r} looks like a file name. Name a file with {flag}_file. If you "
            "do mean that name as the text, write the name into a file."
        )
    return text


def _looks_like_a_file_name(text: str) -> bool:
    line = text.strip()
    if "\n" not in line and line.lower().endswith(_TEXT_FILE_EXTENSIONS):
        return True
    return bool(_ONE_WORD_WITH_AN_EXTENSION.fullmatch(line)) or os.path.isfile(os.path.expanduser(text))


def _read_text(file: str, flag: str) -> str:
    """Return a file's text, without surrounding whitespace. It may be in UTF-8, UTF-16 or UTF-32."""
    path = os.path.expanduser(file)
    if not os.path.isfile(path):  # A pipe is refused too, since a command reads its settings more than once.
        raise Refusal(f"{flag}: there is no file {file}.")
    try:
        content = Path(path).read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise Refusal(f"{flag}: can't read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise Refusal(f"{flag}: {file} is not valid UTF-8. Save it with that encoding.") from None
    return text.replace("\r\n", "\n").strip()
