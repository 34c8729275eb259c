"""Find the user's modules that a function's file imports, so that a resumed run notices a change to them.

The standard library's `modulefinder` would do this, but it fails on folders without an __init__.py.
"""

import ast
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

_OWN_PACKAGES = ("recipes", "trainers", "callbacks")


def imported_files(file: Path) -> list[Path]:
    """Return the files that `file` imports, directly or through others, also inside functions.

    Installed libraries are left out, so that upgrading one doesn't stop a run from resuming.
    """
    if _is_installed(file):
        return []
    search_path = [Path(entry).resolve() for entry in sys.path]
    search_path = [folder for folder in search_path if not _is_installed(folder)]

    found = [file]
    for path in found:  # The list grows during the loop, until no file imports a new one.
        for imported in _directly_imported_files(path, search_path):
            if imported not in found:
                found.append(imported)
    return found[1:]


def _is_installed(path: Path) -> bool:
    """Return whether a path belongs to an installed library or to the standard library."""
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    return path.is_relative_to(sysconfig.get_path("stdlib"))


def _directly_imported_files(path: Path, search_path: Sequence[Path]) -> Iterator[Path]:
    """Yield the files of the modules that the Python file at `path` imports, without running it."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Importing the file will report the error.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            dots = 0
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            dots = node.level
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        else:
            continue

        for name in names:
            parts = name.split(".")
            if dots:  # A relative import starts in the file's folder, and goes one folder up for each further dot.
                yield from _files_of_module(parts, path.parents[dots - 1 : dots])
            elif parts[0] not in _OWN_PACKAGES:
                yield from _files_of_module(parts, search_path)


def _files_of_module(parts: list[str], search_path: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that importing a.b.c runs: the first that is found for a, then for a.b, then for a.b.c."""
    for length in range(1, len(parts) + 1):
        locations = [folder.joinpath(*parts[:length]) for folder in search_path]
        candidates = [file for location in locations for file in (location / "__init__.py", Path(f"{location}.py"))]
        for file in candidates:
            if file.is_file():
                yield file
                break
