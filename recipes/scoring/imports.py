"""Find the user's modules that a scorer's file imports, so that a resumed run notices a change to them."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_OURS = ("recipes", "trainers", "callbacks")


def imported_files(file: Path) -> list[Path]:
    """Also those that only a function imports. Installed libraries are left out, so that an upgrade ends no run.

    `modulefinder` fails on folders without __init__.py.
    """
    folders = [Path(entry).resolve() for entry in sys.path]
    roots = [folder for folder in folders if not _is_installed(folder)]
    found = [] if _is_installed(file) else [file]
    for path in found:  # which grows
        for module in _modules(path, roots):
            if module not in found:
                found.append(module)
    return found[1:]


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def _modules(path: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError):  # importing it will say so
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            parts = f"{package}.{alias.name}".strip(".").split(".")
            if not level and parts[0] in _OURS:
                continue
            for length in range(1, len(parts) + 1):
                places = (
                    root.joinpath(*parts[:length]) for root in (path.parents[level - 1 : level] if level else roots)
                )
                files = (file for place in places for file in (place / "__init__.py", Path(f"{place}.py")))
                yield from list(filter(Path.is_file, files))[:1]
