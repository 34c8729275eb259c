"""Complete the recipe.json of a model that release 0.1.0 trained, as it is read. The file itself is not changed."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from recipes.compat.settings import UNNUMBERED_RELEASE
from recipes.storage.files import run_folder_of
from recipes.storage.written import settings_file


def current_task(stored: dict[str, Any], model_folder: Path) -> dict[str, Any]:
    """Return `stored`, the content of the recipe.json in `model_folder`, with the entries that its release lacked."""
    if stored.get("release", UNNUMBERED_RELEASE) != UNNUMBERED_RELEASE:
        return stored

    task = dict(stored)
    # That release had no --label_column. It called a model a classifier if it had stored labels for it.
    answer_columns = task.get("answer_columns") or []
    if task.get("recipe") == "sft" and task.get("labels") and len(answer_columns) == 1:
        task.setdefault("label_column", answer_columns[0])

    settings = _settings_of_run(model_folder)
    if isinstance(settings.get("columns"), dict):
        task.setdefault("columns", settings["columns"])
    return task


def _settings_of_run(model_folder: Path) -> dict[str, Any]:
    """Return the run.yaml of the run that a model, checkpoint or merged model belongs to, or {} if there is none."""
    run_folder = run_folder_of(model_folder)
    if run_folder:
        with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
            return dict(yaml.safe_load(settings_file(run_folder).read_bytes()))
    return {}
