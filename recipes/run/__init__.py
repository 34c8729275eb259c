"""The life cycle that all recipes share. `run` is its public name."""

from recipes.run.lifecycle import run

__all__ = ["run"]
