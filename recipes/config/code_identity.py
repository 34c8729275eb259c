"""Hash the code of a user's function, so that a resumed run notices when it has changed."""

import sys
from collections.abc import Callable
from pathlib import Path
from pickle import PicklingError

from recipes.config.imports import imported_files
from trainers.runtime.console import notice
from trainers.runtime.files import digest_files


def code_hashes(function: Callable, name: str, is_from_python: bool) -> list[str]:
    """Return a hash of the function's whole file, since it may call other functions there.

    `is_from_python` says that the caller passed the function itself. It may then be a closure or a partial, whose
    values aren't in any file, so the object is hashed too.
    """
    file = _source_file(function)
    hashes = [digest_files([file])] if file else []
    if is_from_python:
        from datasets.fingerprint import Hasher

        try:
            hashes.append(Hasher.hash(function))
        except (TypeError, PicklingError):
            notice(
                f"The function {name} refers to an object that can't be hashed. The function is used anyway, but a "
                "resumed run won't notice if that object changes."
            )
    return hashes


def imports_hash(function: Callable) -> str:
    """Return a hash of the user's modules that the function's file imports, or "" if it has no file."""
    file = _source_file(function)
    return digest_files(imported_files(file)) if file else ""


def _source_file(function: Callable) -> Path | None:
    """Return the file that defines a function, or None if changes to that file must not stop a run from resuming.

    TRL's files change with each upgrade, and the main script changes whenever a setting in it does.
    """
    unwrapped = getattr(function, "func", function)  # the function inside a `functools.partial`
    module_name = getattr(unwrapped, "__module__", None) or ""
    if module_name == "__main__" or module_name.startswith("trl."):
        return None
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None
