"""Migrate a run.yaml of format version 1 or 2, as it is read. The file itself stays as it is."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.storage.files import STATE_FILE
from trainers.runtime.files import read_versioned

UNNUMBERED_RELEASE = "0.1.0"  # what the three releases before 0.2.0 all called themselves
# Format version 1 didn't store its defaults, and these have changed since.
VERSION_1_DEFAULTS = {"sample_rows": "first", "cut_long_rows": True}
VERSION_1_DISTILL_DEFAULTS = {"beta": 1.0}


def current_run_yaml(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the file's content in today's form. A config that the user wrote has no version, and is left alone."""
    version = stored.get("format_version")
    if version not in (1, 2):
        return stored
    values = dict(stored)
    if version == 1:
        values["defaults"] = VERSION_1_DEFAULTS
        if values.get("recipe") == "distill":
            values = VERSION_1_DISTILL_DEFAULTS | {"chat_template": "auto"} | values

    size = values.get("eval_fraction")
    if isinstance(size, int | float) and size >= 1:
        values["eval_rows"] = values.pop("eval_fraction")
    for name in ("system_prompt", "judge_rubric"):  # each took a text or a file
        if isinstance(values.get(name), str) and os.path.isfile(os.path.expanduser(values[name])):
            values[f"{name}_file"] = values.pop(name)

    with suppress(OSError, ValueError, KeyError):  # it may have been copied out of its run's folder
        identity = read_versioned(path.expanduser().with_name(STATE_FILE))["identity"]
        roles = [name for name in identity if name == "model" or name.endswith(" model")]
        values["expected_weights"] = {role: identity[role] for role in roles if identity[role]}
        mixture = values.get("dataset_mixture") or {}
        if size or mixture.get("test_split_size"):
            values["hold_out_like"] = str(path.parent)  # today's rule would hold out other rows
    return values


def changes_on_resuming(release: str, settings: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each correction since `release` that can change the further steps of this run."""
    if release == UNNUMBERED_RELEASE and settings.get("reward_funcs"):
        return [
            f"release {release} gave reward functions other `completions` than TRL does. They now get TRL's, so their "
            "rewards may differ from here on"
        ]
    return []
