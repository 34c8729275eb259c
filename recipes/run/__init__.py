"""A run, from its settings to the hub. It is the same for all recipes. Start reading at `lifecycle.py`."""

from recipes.run.lifecycle import run

__all__ = ["run"]
