"""Fine-tuning recipes. docs/reference/python.md lists the public names."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # On first use, so that `recipes --help` starts without the training libraries.
    if name == "encode":
        return importlib.import_module("recipes.core.encoding").encode
    if name in ("audit", "evaluate", "generate", "sweep"):
        return importlib.import_module(f"recipes.{name}")
    raise AttributeError(name)


def _claim_sibling_packages() -> None:
    """`trainers` and `callbacks` are common file names, and a user's own come first on the path."""
    for name in ("trainers", "callbacks"):
        ours = Path(__file__).resolve().parent.parent / name / "__init__.py"
        found = importlib.util.find_spec(name)
        if found is not None and found.origin is not None and Path(found.origin).resolve() == ours:
            continue
        if found is not None and found.origin is not None and Path(sys.argv[0]).stem != "recipes":
            message = (
                f"{found.origin} hides the `{name}` package of finetune-recipes. "
                "Rename it, or use the `recipes` command, which doesn't look there."
            )
            if sys.argv[0] != "-m":
                raise ImportError(message)
            print(f"error: {message}", file=sys.stderr)
            raise SystemExit(2)
        spec = importlib.util.spec_from_file_location(name, ours)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


_claim_sibling_packages()
