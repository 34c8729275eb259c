"""Migrate run_state.json and checkpoint.json to format version 3. All other files of a run are read as they are.

| version | where it records how the run began                          | what checkpoint.json has for each file  |
| ------- | ----------------------------------------------------------- | --------------------------------------- |
| 1       | `model rules` in its identity, or nowhere                   | a size, and in later runs a checksum    |
| 2       | `rules` in its identity: the release that started it        | a size and a checksum                   |
| 3       | `origin`, with the release's number and the run's defaults  | a size and a checksum                   |

A run's identity is the dict of settings and digests that must stay the same when it is resumed.
"""

import json
import os
from contextlib import nullcontext, suppress
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from callbacks.checkpoints import MANIFEST, checkpoints_in, read_manifest
from recipes.compat.settings import (
    UNNUMBERED_RELEASE,
    VERSION_1_DEFAULTS,
    VERSION_1_DISTILL_DEFAULTS,
    VERSION_2_DEFAULTS,
)
from recipes.storage.files import LOCK_FILE, STATE_FILE, find_file_damage, locked
from recipes.storage.written import WrittenFiles, settings_file
from trainers.runtime.files import FORMAT_VERSION, checksum, read_versioned, read_versioned_or_empty, write_json

# Three releases all had the number 0.1.0. These are the names that format version 2 gives them, in `rules`.
_FIRST_RELEASE = "first release"
_SECOND_RELEASE = "second release"
_THIRD_RELEASE = "current"
_OBSOLETE_IDENTITY_KEYS = ("rules", "model rules", "tokenisation", "started at", "rows read")


def upgrade(folder: str | Path, holds_lock: bool = False) -> None:
    """Rewrite a run's run_state.json and each checkpoint.json in the current format, if they are in an older one.

    Each file is replaced atomically, so if this is interrupted, just call it again. The folder is locked meanwhile.
    Pass `holds_lock=True` if the caller has locked it already.
    """
    folder = Path(folder).expanduser()
    outdated_checkpoints = [
        checkpoint
        for checkpoint in checkpoints_in(folder)
        if _is_outdated(read_manifest(checkpoint)) and not checkpoint.is_symlink()
    ]
    if not (outdated_checkpoints or _has_outdated_state(folder)):
        return

    with nullcontext() if holds_lock else locked(folder / LOCK_FILE, folder):
        written_files = WrittenFiles(folder)
        for checkpoint in outdated_checkpoints:
            _upgrade_manifest(checkpoint, written_files)
        # This file comes last, because the day on which the run started is read from its modification time.
        if _has_outdated_state(folder):
            write_json(folder / STATE_FILE, current_state(folder))


def current_state(folder: Path) -> dict[str, Any]:
    """Return the content of a run's run_state.json in the current format, without changing the file."""
    state = read_versioned(folder / STATE_FILE)
    if not _is_outdated(state):
        return state

    state.pop("replaceable", None)  # This listed files on the hub that were to be deleted for good.
    if not state.get("trackers"):
        state["trackers"] = _tracker_ids_from_tensorboard_logs(folder)
    model_folders = [folder, *reversed(checkpoints_in(folder))]
    return state | _version_3_entries(state["identity"], folder, model_folders)


def current_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's checkpoint.json in the current format, or {} if it can't be read. No file is changed."""
    manifest = read_manifest(checkpoint)
    if not _is_outdated(manifest):
        return manifest

    if "checksums" not in manifest:
        sizes = manifest["files"]
        manifest["checksums"] = {name: _checksum_if_intact(checkpoint / name, size) for name, size in sizes.items()}

    is_in_run_folder = (checkpoint.parent / STATE_FILE).is_file()
    run = checkpoint.parent if is_in_run_folder else checkpoint
    manifest["eval_size"] = eval_size(stored_data_report(run))
    return manifest | _version_3_entries(manifest["identity"], run, [checkpoint])


def stored_data_report(run: Path) -> dict[str, Any]:
    """Return the run's data_report.json, or {} if it is missing or damaged, since a run can resume without it."""
    return read_versioned_or_empty(run / "data_report.json")


def eval_size(data_report: dict[str, Any]) -> list[int] | None:
    """Return [rows, tokens] of the eval data in a data report, or None if there is no eval data.

    Older checkpoints have no digest of the eval data, so a change in it is detected by these two numbers.
    """
    if "eval" not in data_report:
        return None
    eval_report = data_report["eval"]
    return [eval_report["rows_kept"], eval_report["tokens"]]


def _is_outdated(stored: dict[str, Any]) -> bool:
    """Return whether this content of a run_state.json or checkpoint.json is a recipe's, in format version 1 or 2."""
    return "identity" in stored and stored.get("format_version") in (1, 2)


def _has_outdated_state(folder: Path) -> bool:
    """Return whether run_state.json needs migrating. A damaged file doesn't: the run itself reports that."""
    return _is_outdated(read_versioned_or_empty(folder / STATE_FILE))


def _upgrade_manifest(checkpoint: Path, written_files: WrittenFiles) -> None:
    """Rewrite a checkpoint's checkpoint.json in the current format. `written_files` records what the run wrote."""
    manifest = current_manifest(checkpoint)
    name_in_run = f"{checkpoint.name}/{MANIFEST}"
    if written_files.is_own(name_in_run):
        written_files.write_json(name_in_run, manifest)
        return

    # Without a record, only the manifest's time shows which files beside it were edited later. So that time is kept.
    path = checkpoint / MANIFEST
    original_time = path.stat().st_mtime_ns
    write_json(path, manifest)
    os.utime(path, ns=(original_time, original_time))


def _tracker_ids_from_tensorboard_logs(run: Path) -> dict[str, str]:
    """Return the `trackers` entry for a run that stored none: the name of its newest TensorBoard folder, if any."""
    # The earliest runs named that folder by the time and the host, such as Dec26_10-16-09_host.
    log_folders = sorted(run.glob("runs/???[0-9][0-9]_*"), key=lambda path: path.stat().st_mtime)
    if not log_folders:
        return {}
    return {"name": log_folders[-1].name}


def _checksum_if_intact(path: Path, expected_size: int) -> str:
    """Return the file's checksum. If it is missing or visibly damaged, return a text that matches no checksum."""
    is_intact = path.is_file() and path.stat().st_size == expected_size and not find_file_damage(path)
    return checksum(path) if is_intact else "damaged"


def _version_3_entries(identity: dict[str, Any], run: Path, model_folders: list[Path]) -> dict[str, Any]:
    """Return the entries that bring an older run_state.json or checkpoint.json to format version 3.

    `identity` is the one in that older file. `model_folders` are the places to look for the run's adapter, in order.
    """
    started_by = _starting_release(identity)
    is_first_release = started_by == _FIRST_RELEASE
    origin = {
        "release": UNNUMBERED_RELEASE,
        "start_date": _start_date(identity, run),
        "defaults": _defaults_used(identity, started_by, run),
        "takes_recipes_template": started_by == _THIRD_RELEASE,
        "trained_tokens": [] if is_first_release else _trained_token_ids(model_folders),
        "has_towers": False if is_first_release else None,
    }
    return {
        "format_version": FORMAT_VERSION,
        "release": UNNUMBERED_RELEASE,
        "identity": {name: value for name, value in identity.items() if name not in _OBSOLETE_IDENTITY_KEYS},
        "origin": origin,
    }


def _starting_release(identity: dict[str, Any]) -> str:
    """Return which of the three releases with the number 0.1.0 started the run that has this stored identity."""
    if identity.get("rules"):
        return identity["rules"]
    if identity.get("model rules", 1) == 1:
        return _FIRST_RELEASE
    return _SECOND_RELEASE


def _start_date(identity: dict[str, Any], run: Path) -> str:
    """Return the ISO date on which the run started: from its identity if stored there, or else from its oldest file."""
    early_files = [*run.glob("runs/*"), *run.glob("run*.*")] or [run]
    oldest_file_time = min(path.stat().st_mtime for path in early_files)
    start_time = identity.get("started at", oldest_file_time)
    return date.fromtimestamp(start_time).isoformat()


def _defaults_used(identity: dict[str, Any], started_by: str, run: Path) -> dict[str, Any]:
    """Return the values that an older run used for the settings that the user didn't give it, by name."""
    used = {name.removeprefix("--"): value for name, value in identity.items() if name.startswith("--")}

    defaults = {}
    with suppress(OSError, yaml.YAMLError, TypeError):  # run.yaml may be missing, damaged or empty.
        given = yaml.safe_load(settings_file(run).read_bytes())
        defaults = {name: value for name, value in used.items() if name not in given}

    # run.yaml lists these two whether they were given or not.
    for name in ("learning_rate", "max_length"):
        if name in used:
            defaults[name] = used[name]

    defaults |= VERSION_2_DEFAULTS
    if started_by != _THIRD_RELEASE:
        defaults |= VERSION_1_DEFAULTS
        if identity.get("recipe") == "distill":
            defaults |= VERSION_1_DISTILL_DEFAULTS
    return defaults


def _trained_token_ids(model_folders: list[Path]) -> list[int] | None:
    """Return the ids of the tokens whose embeddings an adapter trains, or None if no folder has an adapter's config.

    The first of `model_folders` that has a readable adapter_config.json is used.
    """
    for folder in model_folders:
        with suppress(OSError, ValueError, AttributeError):
            adapter_config = json.loads((folder / "adapter_config.json").read_bytes())
            # PEFT stores either one list of ids, or a dict with a list for each layer.
            indices = adapter_config.get("trainable_token_indices") or []
            id_lists = indices.values() if isinstance(indices, dict) else [indices]
            return sorted(set().union(*id_lists))
    return None
