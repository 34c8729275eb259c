"""Keep the paths of the user's machine out of what is shared with others, such as a model card or a report."""

import os
import re
from typing import Any

# These are ~/, ../, a Windows drive and a Windows network share.
_START_OF_OUTSIDE_PATH = re.compile(r"~/|\.\./|[A-Za-z]:\\|\\\\")
_TOP_FOLDER = re.compile(r"/[\w.@ -]{1,100}/")


def with_paths_shortened(value: Any) -> Any:
    """Return a copy of a JSON value in which each path outside the working directory is reduced to its last part."""
    if isinstance(value, dict):
        return {key: with_paths_shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_paths_shortened(item) for item in value]
    if isinstance(value, str) and _is_path_outside_working_directory(value):
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return value


def shortened_data_name(name: str) -> str:
    """Return the name that the data report gives some rows, such as "/data/a.csv + b.csv", with its paths shortened."""
    return " + ".join(with_paths_shortened(part) for part in name.split(" + "))


def _is_path_outside_working_directory(text: str) -> bool:
    """Return whether the text is an absolute path, or a path from the home folder or the parent folder."""
    if _START_OF_OUTSIDE_PATH.match(text):
        return True
    # Text such as "/no_think and/or ..." also starts with a slash. A folder that exists settles that it is a path. A
    # run may have been copied from another machine, so a first folder that is a single word counts too.
    top_folder = _TOP_FOLDER.match(text)
    if top_folder is None:
        return False
    return " " not in top_folder[0] or os.path.isdir(top_folder[0])
