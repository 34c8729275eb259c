"""Migrate run_state.json and checkpoint.json to format version 3. All other files of a run are read as they are.

| version | what says how the run began                                 | checkpoint.json has             |
| ------- | ----------------------------------------------------------- | ------------------------------- |
| 1       | `model rules` in its identity, or nothing                   | sizes, and later checksums too  |
| 2       | `rules` in its identity: the release that started it        | checksums                       |
| 3       | `origin`, with the release's number and the run's defaults  | checksums                       |
"""

import json
import os
from contextlib import nullcontext, suppress
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from callbacks.checkpoints import MANIFEST, checkpoints_in, read_manifest
from recipes.compat.settings import UNNUMBERED_RELEASE, VERSION_1_DEFAULTS, VERSION_1_DISTILL_DEFAULTS
from recipes.storage.files import LOCK_FILE, STATE_FILE, locked, unreadable
from recipes.storage.written import WrittenFiles, settings_file
from trainers.runtime.files import FORMAT_VERSION, checksum, read_versioned, write_json

_FIRST, _SECOND, _THIRD = "first release", "second release", "current"  # as version 2 names them
_MOVED_OUT_OF_IDENTITY = ("rules", "model rules", "tokenisation", "started at", "rows read")


def upgrade(folder: str | Path, holds_lock: bool = False) -> None:
    """Bring a run folder to today's format. Each file is replaced whole, so after a kill just call this again."""
    folder = Path(folder).expanduser()
    outdated = [path for path in checkpoints_in(folder) if _is_outdated(read_manifest(path)) and not path.is_symlink()]
    if not (outdated or _is_outdated(_stored_state(folder))):
        return
    with nullcontext() if holds_lock else locked(folder / LOCK_FILE, folder):
        files = WrittenFiles(folder)
        for checkpoint in outdated:
            name = f"{checkpoint.name}/{MANIFEST}"
            listing = current_manifest(checkpoint)
            if files.is_own(name):
                files.write_json(name, listing)
            else:  # without a record, its time shows which files beside it were edited later
                sealed = (folder / name).stat().st_mtime_ns
                write_json(folder / name, listing)
                os.utime(folder / name, ns=(sealed, sealed))
        if _is_outdated(_stored_state(folder)):  # last, as the day on which the run started is read from its time
            write_json(folder / STATE_FILE, current_state(folder))


def current_state(folder: Path) -> dict[str, Any]:
    """Return run_state.json in today's format, without changing the file."""
    state = read_versioned(folder / STATE_FILE)
    if not _is_outdated(state):
        return state
    state.pop("replaceable", None)  # files on the hub that were to be deleted for good
    if not state.get("trackers"):
        # At first, TensorBoard's folder was named by the time, such as Dec26_10-16-09_host, and no id was stored.
        logs = sorted(folder.glob("runs/???[0-9][0-9]_*"), key=lambda path: path.stat().st_mtime)
        state["trackers"] = {"name": logs[-1].name} if logs else {}
    return state | _version_3_entries(state["identity"], folder, [folder, *reversed(checkpoints_in(folder))])


def current_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return checkpoint.json in today's format, without changing the file, or {} if there is none that can be read."""
    listing = read_manifest(checkpoint)
    if not _is_outdated(listing):
        return listing
    if "checksums" not in listing:
        listing["checksums"] = {name: _checksum(checkpoint / name, size) for name, size in listing["files"].items()}
    run = checkpoint.parent if (checkpoint.parent / STATE_FILE).is_file() else checkpoint
    listing["eval_size"] = eval_size(stored_data_report(run))
    return listing | _version_3_entries(listing["identity"], run, [checkpoint])


def stored_data_report(run: Path) -> dict[str, Any]:
    """Return the run's data_report.json, or {} if it is gone or damaged, since a run resumes without it."""
    return _read_or_empty(run / "data_report.json")


def eval_size(data_report: dict[str, Any]) -> list[int] | None:
    """Return the number of eval rows and of their tokens. Older checkpoints have no digest of the eval data."""
    if "eval" not in data_report:
        return None
    return [data_report["eval"]["rows_kept"], data_report["eval"]["tokens"]]


def _is_outdated(stored: dict[str, Any]) -> bool:
    return "identity" in stored and stored.get("format_version") in (1, 2)


def _stored_state(folder: Path) -> dict[str, Any]:
    return _read_or_empty(folder / STATE_FILE)  # the run says what is wrong with a damaged one


def _read_or_empty(path: Path) -> dict[str, Any]:
    with suppress(OSError, UnicodeError, json.JSONDecodeError):
        return read_versioned(path)
    return {}


def _checksum(path: Path, size: int) -> str:
    """Return the file's checksum, or for a file that shows damage a text that no checksum can match."""
    is_whole = path.is_file() and path.stat().st_size == size and not unreadable(path)
    return checksum(path) if is_whole else "damaged"


def _version_3_entries(identity: dict[str, Any], run: Path, model_folders: list[Path]) -> dict[str, Any]:
    """Return the entries that both files get. `model_folders` are where the run's weights may be."""
    started_by = identity.get("rules") or (_FIRST if identity.get("model rules", 1) == 1 else _SECOND)
    origin = {
        "release": UNNUMBERED_RELEASE,
        "start_date": _start_date(identity, run),
        "defaults": _defaults(identity, started_by, run),
        "takes_recipes_template": started_by == _THIRD,
        "trained_tokens": [] if started_by == _FIRST else _trained_tokens(model_folders),
        "has_towers": False if started_by == _FIRST else None,
    }
    return {
        "format_version": FORMAT_VERSION,
        "release": UNNUMBERED_RELEASE,
        "identity": {name: value for name, value in identity.items() if name not in _MOVED_OUT_OF_IDENTITY},
        "origin": origin,
    }


def _start_date(identity: dict[str, Any], run: Path) -> str:
    """No release stored it, so the day on which the run's oldest file was written is taken."""
    written = [*run.glob("runs/*"), *run.glob("run*.*")] or [run]
    started_at = identity.get("started at", min(path.stat().st_mtime for path in written))
    return date.fromtimestamp(started_at).isoformat()


def _defaults(identity: dict[str, Any], started_by: str, run: Path) -> dict[str, Any]:
    """Return the values that the run took for the settings that it wasn't given."""
    used = {name.removeprefix("--"): value for name, value in identity.items() if name.startswith("--")}
    defaults = {}
    with suppress(OSError, yaml.YAMLError, TypeError):
        listed = yaml.safe_load(settings_file(run).read_bytes())
        defaults = {name: value for name, value in used.items() if name not in listed}
    # run.yaml lists these two whether they were given or not.
    defaults |= {name: used[name] for name in ("learning_rate", "max_length") if name in used}
    if started_by != _THIRD:
        defaults |= VERSION_1_DEFAULTS
        if identity.get("recipe") == "distill":
            defaults |= VERSION_1_DISTILL_DEFAULTS
    return defaults


def _trained_tokens(model_folders: list[Path]) -> list[int] | None:
    """Return the tokens that the run's adapter trains, or None if no adapter says."""
    for folder in model_folders:
        with suppress(OSError, ValueError, AttributeError):
            tokens = json.loads((folder / "adapter_config.json").read_bytes()).get("trainable_token_indices") or []
            by_layer = tokens if isinstance(tokens, dict) else {"embeddings": tokens}
            return sorted(set().union(*by_layer.values()))
    return None
