"""Convert the content of a run.yaml of format version 1 or 2 as it is read. The file itself is not changed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipes.storage.files import STATE_FILE
from trainers.runtime.files import read_versioned

UNNUMBERED_RELEASE = "0.1.0"  # The three releases before 0.2.0 all had this number.
# Format version 1 didn't store the defaults that a run used, and these defaults have changed since.
VERSION_1_DEFAULTS = {"sample_rows": "first", "cut_long_rows": True}
VERSION_2_DEFAULTS = {"txt_rows": "lines"}  # Nor did version 2 store all the defaults of its data settings.
VERSION_1_DISTILL_DEFAULTS = {"beta": 1.0}


def current_run_yaml(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `stored`, the content of the config file at `path`, in the current format of run.yaml.

    A config that the user wrote has no `format_version`, and is returned unchanged.
    """
    version = stored.get("format_version")
    if version not in (1, 2):
        return stored

    values = dict(stored)
    if version == 1:
        values["defaults"] = VERSION_1_DEFAULTS
        if values.get("recipe") == "distill":
            values = VERSION_1_DISTILL_DEFAULTS | {"chat_template": "auto"} | values

    values["defaults"] = VERSION_2_DEFAULTS | (values.get("defaults") or {})

    _rename_ambiguous_settings(values)
    with suppress(OSError, ValueError, KeyError):  # The file may have been copied out of its run's folder.
        values["expected_weights"] = _starting_weights(path.expanduser().with_name(STATE_FILE))
        mixture = values.get("dataset_mixture") or {}
        holds_out_rows = stored.get("eval_fraction") or mixture.get("test_split_size")
        if holds_out_rows:
            values["hold_out_like"] = str(path.parent)  # The current rule would hold out other rows than the run did.
    return values


def changes_on_resuming(release: str, settings: Mapping[str, Any]) -> list[str]:
    """Return a message for each change since `release` that can affect the remaining steps of a run it started."""
    if release == UNNUMBERED_RELEASE and settings.get("reward_funcs"):
        return [
            f"This run was started by release {release}, which passed `completions` to reward functions in another "
            "form than TRL does. This release passes them as TRL does, so the rewards may differ from here on."
        ]
    return []


def _rename_ambiguous_settings(values: dict[str, Any]) -> None:
    """Move values to their current names, in place, where an older setting had two meanings under one name."""
    # `eval_fraction` took a fraction or a number of rows.
    eval_size = values.get("eval_fraction")
    if isinstance(eval_size, int | float) and eval_size >= 1:
        values["eval_rows"] = values.pop("eval_fraction")

    # Each of these took a text or the path of a file.
    for name in ("system_prompt", "judge_rubric"):
        value = values.get(name)
        if isinstance(value, str) and os.path.isfile(os.path.expanduser(value)):
            values[f"{name}_file"] = values.pop(name)


def _starting_weights(state_file: Path) -> dict[str, str]:
    """Return what a run_state.json records about the weights that the run began with, for each model by its role."""
    identity = read_versioned(state_file)["identity"]
    roles = [name for name in identity if name == "model" or name.endswith(" model")]
    return {role: identity[role] for role in roles if identity[role]}
