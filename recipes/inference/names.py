"""Tell what kind of thing a model's name stands for, without opening it."""

import os
from pathlib import Path

from recipes.storage.files import SWEEP_FILE
from trainers.runtime.errors import Refusal

_BEST_RUN_LINK = "best"


def best_run_if_sweep(name: str) -> str:
    """Return the path of a sweep's best run if `name` is the sweep's folder, and otherwise `name` itself."""
    folder = os.path.expanduser(name)
    if not os.path.isfile(os.path.join(folder, SWEEP_FILE)):
        return name
    if not os.path.isdir(os.path.join(folder, _BEST_RUN_LINK)):
        raise Refusal(f"The sweep in {name} has no best run yet. Finish it, or name the folder of one of its runs.")
    return os.path.join(name, _BEST_RUN_LINK)


def is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def has_model_config(name: str) -> bool:
    """Return whether a folder has a model for transformers. The folder of an export has only the model's task."""
    return any(Path(best_run_if_sweep(name)).expanduser().glob("*config.json"))


def short_name(name: str) -> str:
    """Return the name under which `recipes serve` lists a model: a folder's last part, or else the whole name."""
    if not is_folder(name):
        return name
    return os.path.basename(os.path.abspath(os.path.expanduser(name)))
