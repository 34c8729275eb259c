"""Fine-tuning recipes. docs/reference/python.md lists the public names, and docs/architecture.md explains the code."""

import importlib.util
import sys
from pathlib import Path
from typing import Any, NoReturn

__version__ = "0.2.0"

_FUNCTIONS = {"encode": "recipes.toolkit.encode", "load": "recipes.inference.opening"}  # each with its module


def __getattr__(name: str) -> Any:
    """Import `load`, `encode` or a command's module when `recipes.NAME` is first used."""
    # These are imported on first use, so that `import recipes` doesn't wait for PyTorch.
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(_FUNCTIONS[name]), name)
    if name in importlib.import_module("recipes.config.commands").COMMANDS:
        return importlib.import_module(f"recipes.{name}")
    raise AttributeError(name)


def _make_sibling_importable(name: str) -> None:
    """Make sure that `import name` gives the package of that name which is installed beside this one.

    `trainers` and `callbacks` are common file names, and a user's own file comes first on Python's path.
    """
    own_file = Path(__file__).resolve().parent.parent / name / "__init__.py"
    found = importlib.util.find_spec(name)
    found_file = found.origin if found else None
    if found_file and Path(found_file).resolve() == own_file:
        return

    # Taking the name over would break a script that imports the user's file. The `recipes` command imports none.
    if found_file and not _is_recipes_command():
        _refuse_to_start(
            f"{found_file} hides the `{name}` package of finetune-recipes. "
            "Rename your file, or use the `recipes` command, which doesn't import it."
        )

    spec = importlib.util.spec_from_file_location(name, own_file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)


def _is_recipes_command() -> bool:
    return Path(sys.argv[0]).stem == "recipes"


def _refuse_to_start(message: str) -> NoReturn:
    """End a command with this message, or raise it as an `ImportError` in a program that imports the package."""
    is_run_as_module = sys.argv[0] == "-m"
    if not (is_run_as_module or _is_recipes_command()):
        raise ImportError(message)
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def _prepare_process() -> None:
    """Refuse a system that isn't supported, and do what has to come before the libraries are imported."""
    # Stopping with a checkpoint needs Unix's signals, and so does math-verify, which would mark right answers as wrong.
    if sys.platform == "win32":
        _refuse_to_start(
            "On Windows, finetune-recipes runs only inside WSL, the Windows Subsystem for Linux. Set that up with "
            "`wsl --install`, and install finetune-recipes there."
        )
    _make_sibling_importable("trainers")
    _make_sibling_importable("callbacks")

    from trainers.runtime.threads import limit_threads_to_quota  # Only now is `trainers` sure to be this package's.

    limit_threads_to_quota()


_prepare_process()
