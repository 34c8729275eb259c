"""A model's folder names the --map function of its training, but never makes it run. Only the user's flag does that.

So a command whose rows need the function refuses them, and prints the flag to pass.
"""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from recipes.config.values import PythonValue
from recipes.data.rows.columns import has_column
from recipes.task.record import Task
from trainers.runtime.errors import Refusal


def stored_map_name(name: str | None) -> str | None:
    """Return a value of --map as a model stores it, with an absolute path, so that it is valid in any folder."""
    if not name:
        return None
    file, _, function = name.rpartition(":")
    if isinstance(name, PythonValue) or not file.endswith(".py"):
        return str(name)
    return f"{os.path.abspath(os.path.expanduser(file))}:{function}"


def needs_map(task: Task, row: Mapping[str, Any] | None) -> bool:
    """Return whether a row looks like the model's train rows before --map converted them, by sharing any column."""
    return bool(task.map and row) and any(has_column(row or {}, column) for column in task.map_columns)


def refuse_rows_that_need_map(task: Task, model_name: str, row: Mapping[str, Any] | None) -> None:
    """Raise `Refusal` if the row is of the kind that went through --map in training. Call this if none is given."""
    if needs_map(task, row):
        raise Refusal(
            f"{model_name} was trained on rows that a function had converted, and these rows have columns like the "
            f'ones that it was given. {map_remedy(str(task.map))} To use the rows as they are, pass --map "".'
        )


def with_map_flag(words: str, name: str | None) -> str:
    """Return a command's words followed by a run's --map, if it has one that can be typed."""
    if not name or isinstance(name, PythonValue):
        return words
    return f"{words} --map {shlex.quote(name)}"


def map_remedy(name: str) -> str:
    """Return the sentences that tell the user to pass a run's --map, and why that isn't done for them."""
    if ":" not in name:
        return f"Its function {name} was passed from Python. Pass it again as map=, or as --map FILE.py:FUNCTION."
    return f"Code that a model's folder names is never run unasked. If you trust it, pass --map {shlex.quote(name)}."
