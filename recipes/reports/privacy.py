"""Keep the paths of the user's machine, and anything that may be a credential, off the page.

Prompts and answers are shown as they are. These functions are for what this package has stored beside them.
"""

import hashlib
import json
import re
from pathlib import PurePath
from typing import Any

from recipes.config.settings import as_storable
from recipes.storage.local_paths import shortened_data_name, with_paths_shortened

# These are passed on to a server or a library, and may hold a key under any name.
_SETTINGS_THAT_MAY_HOLD_KEYS = re.compile(r"extra_body|\w*init_kwargs|\w*(token|key|secret|password)")
_TOKENS_OF_THE_TOKENIZER = ("eos_token", "pad_token")
_URL = re.compile(r"(?P<scheme>\b[a-z][a-z0-9+]{1,15}://)(?:[^\s/]*@)?(?P<place>[^\s?#]*)(?:[?#][^\s,]*)?")
# The folders of an absolute path inside a sentence. Their names may have spaces.
_FOLDERS_IN_MESSAGE = re.compile(r"(?<![\w:/.])(?:~?/|[A-Za-z]:\\)(?:[^\s/\\][^\n/\\]{0,100}[/\\])+")
# A sweep names a trial's folder after its values, with _ for each / and with a hash: model=_home_me_base-68c3baff.
_FOLDERS_IN_NAME_OF_TRIAL = re.compile(r"=(?:_|[A-Z]__|\.\._)[^,/\s]*_(?=\S*-[0-9a-f]{8}\b)")
_HASH_LENGTH = 8


def public_name(name: str) -> str:
    """Return a model's, a file's or a row's name without absolute paths or the credentials in a URL.

    For example, "/data/a.csv, line 2" becomes "a.csv, line 2". A path inside the working directory stays as it is.
    """
    return _FOLDERS_IN_NAME_OF_TRIAL.sub("=", shortened_data_name(_without_credentials(name)))


def public_message(message: str) -> str:
    """Return a message, such as why a row got no answer, without the folders of its paths."""
    message = _FOLDERS_IN_NAME_OF_TRIAL.sub("=", _without_credentials(message))
    return _FOLDERS_IN_MESSAGE.sub("", message)


def public_setting(name: str, value: Any) -> Any:
    """Return a setting's value as the page may show it. A hash stands for one that may hold a key."""
    may_hold_key = _SETTINGS_THAT_MAY_HOLD_KEYS.fullmatch(name) and name not in _TOKENS_OF_THE_TOKENIZER
    if may_hold_key and value and isinstance(value, str | dict | list):
        digest = hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
        return f"(hidden, {digest[:_HASH_LENGTH]})"
    return _with_public_texts(as_storable({"value": value})["value"])


def distinct_public_names(names: list[str]) -> dict[str, str]:
    """Return a different public name for each name. Paths that end alike keep their last folder, or get a number."""
    short_names = {name: public_name(name) for name in names}
    all_short_names = list(short_names.values())
    distinct: dict[str, str] = {}
    for name, short_name in short_names.items():
        if short_name != name and all_short_names.count(short_name) > 1:
            short_name = f"{PurePath(name).parent.name}/{short_name}".lstrip("/")
        distinct[name] = unused_name(short_name, list(distinct.values()))
    return distinct


def unused_name(name: str, taken: list[str]) -> str:
    """Return `name`, or if that is taken, the first of "name (2)", "name (3)" and so on that isn't."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate


def _with_public_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {with_paths_shortened(key): _with_public_texts(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_public_texts(item) for item in value]
    if isinstance(value, str):
        return with_paths_shortened(_without_credentials(value))
    return value


def _without_credentials(text: str) -> str:
    """Return the text without the user name, password and query of each URL in it."""
    if "://" not in text:
        return text
    return _URL.sub(r"\g<scheme>\g<place>", text)
