"""Decide whether a run may resume although its data no longer gives the tokens that it had.

Other train tokens are accepted in three cases:

- The user passes --resume_with_changed_data.
- The files are the same, and a later release reads them differently, as when it corrects a misread row.
- The data is streamed, and has changed only beyond the examples that the run has trained on.

Other eval data changes no training step, but the earlier scores can't be compared with the later ones.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

from recipes import __version__
from recipes.compat.data_files import data_files_look_unchanged
from recipes.compat.folders import eval_size
from recipes.config.arguments import DataArguments
from recipes.config.given import given_settings
from recipes.config.values import defaults_of
from recipes.core.job import Job
from recipes.data.encode import json_digest
from recipes.data.read.sources import find_collection
from recipes.run.identity import MAP_SOURCE
from recipes.storage.written import settings_file
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.files import digest_files

# These data settings may differ while the train data still counts as the same. Either they don't select the train
# rows, or a later release may demand them for files that an earlier release read without them.
_DATA_SETTINGS_THAT_MAY_DIFFER = (
    "cache_dir", "template_date", "dataset_eval_split", "eval_dataset_name", "eval_dataset_config", "max_eval_samples",
    "skip_bad_rows", "max_dropped_fraction", "encoding", "table_quotes", "image_dir",
)  # fmt: skip
# A later release may likewise demand that --columns says which column holds one of these fields.
_FIELDS_THAT_MAY_NEED_A_COLUMN = ("label", "text", "images", "choices", "clips", "verbatim", "unused", "completion")


class AcceptedIdentity(NamedTuple):
    """A run's saved identity, ready to be compared with the command's."""

    identity: dict[str, Any]  # If other train tokens were accepted, it has their digest.
    explanation: str | None  # the notice for the user if other train tokens were accepted, and otherwise None


def data_digest(job: Job) -> str:
    """Return a digest of all files that the train rows are made from."""
    return json_digest([job.data.main.content_digest(), digest_files(_template_and_tool_files(job))])


def accept_changed_tokens(stored: dict[str, Any], run_folder: Path, job: Job) -> AcceptedIdentity:
    """Return a run's saved identity, updated to the job's train tokens if the run may resume with those.

    `stored` is the content of run_state.json or of a checkpoint.json, and `run_folder` holds the run's run.yaml.
    """
    identity = stored["identity"]
    release = stored["release"]
    current_digest = job.data.main.digest
    if job.settings.run.resume_with_changed_data:
        identity = {name: value for name, value in identity.items() if name != MAP_SOURCE}
    if identity["train data"] == current_digest:
        return AcceptedIdentity(identity, explanation=None)

    if job.settings.run.resume_with_changed_data:
        explanation = (
            "The train tokens differ from those that the run was trained on. Any further steps use the new tokens."
        )
    elif release != __version__ and _has_same_train_data(stored, run_folder, job):
        explanation = (
            f"This run was trained by release {release}, and release {__version__} makes different tokens from the "
            "same data. Any further steps use the new tokens."
        )
    else:
        return AcceptedIdentity(identity, explanation=None)
    return AcceptedIdentity(identity | {"train data": current_digest}, explanation)


def with_current_stream(stored: dict[str, Any], job: Job) -> dict[str, Any]:
    """Return a checkpoint's manifest, updated to the job's stream if that changed only after the checkpoint's step.

    The manifest, `stored`, is returned unchanged if the data is the same, isn't streamed, or differs in examples that
    the run has trained on.
    """
    split = job.data.main
    if stored["identity"]["train data"] == split.digest:
        return stored
    stream_position = split.state_if_unchanged(stored, job.examples_consumed(stored["step"]))
    if stream_position is None:
        return stored
    identity = stored["identity"] | {"train data": split.digest}
    return stored | stream_position | {"identity": identity}


def has_other_eval_data(stored: dict[str, Any], checkpoint: Path, job: Job) -> bool:
    """Return whether the evaluations up to a checkpoint, whose manifest is `stored`, had other eval data than the job.

    A run that keeps its best model would then lose its best so far, so it is refused unless the user accepts that.
    """
    if not job.data.eval:
        return False
    accepts_changes = job.settings.run.resume_with_changed_data
    if "eval_digest" in stored:
        has_changed = stored["eval_digest"] not in (None, job.data.eval.digest)
    else:  # An older release stored no digest, and the user may know of a change that leaves no other trace.
        has_changed = accepts_changes or _shows_other_eval_data(stored, job)
    if not has_changed:
        return False

    if job.settings.training.load_best_model_at_end and not accepts_changes:
        raise Refusal(
            f"{checkpoint} was evaluated on other eval data, so the run's best model so far can't be compared with "
            "later ones. Restore the eval data and its settings. Or, to choose the best model from the remaining steps "
            "only, pass --resume_with_changed_data."
        )
    notice(
        "The eval data has changed, so the earlier evaluations are left out of the results, and don't count when the "
        "best model is chosen. Resuming with the new eval data."
    )
    return True


def stored_settings(run_folder: Path, job: Job) -> dict[str, Any] | None:
    """Return the settings in a run's run.yaml, which are those of its last attempt, or None if the file is gone."""
    path = settings_file(run_folder)
    if not path.is_file():
        return None
    return given_settings(job.settings.classes, {"config": path}, job.settings.recipe)


def _shows_other_eval_data(stored: dict[str, Any], job: Job) -> bool:
    """Return whether a checkpoint's manifest, which has no digest of the eval data, shows that the data has changed.

    It does if the eval data had another size, or if it is held out of train data whose tokens have changed.
    """
    train_tokens_have_changed = stored["identity"]["train data"] != job.data.main.digest
    if job.data.prompt_split and train_tokens_have_changed:
        return True
    return stored.get("eval_size") not in (None, eval_size(job.data.report()))


def _has_same_train_data(stored: dict[str, Any], run_folder: Path, job: Job) -> bool:
    """Return whether the job reads the same files, with the same settings, as the run that `stored` describes."""
    if not _has_same_data_settings(run_folder, job):
        return False
    if stored.get("data_digest"):
        return stored["data_digest"] == data_digest(job)
    # An older release stored no digest of the files.
    return data_files_look_unchanged(stored, run_folder, job.data, _template_and_tool_files(job))


def _has_same_data_settings(run_folder: Path, job: Job) -> bool:
    """Return whether the job's settings select the same train rows as those in the folder's run.yaml."""
    stored = stored_settings(run_folder, job)
    if stored is None:
        return False
    defaults = defaults_of([DataArguments])
    # When a run resumes, `default_overrides` holds the defaults that the run started with.
    before = defaults | dict(job.settings.default_overrides) | stored
    now = defaults | dict(job.settings.given_or_chosen)

    for name in defaults.keys() - _DATA_SETTINGS_THAT_MAY_DIFFER:
        if before[name] == now[name]:
            continue
        if name == "columns" and _only_names_ambiguous_columns(before[name], now[name]):
            continue
        if name == "dataset_name" and _only_selects_files_of_refused_folder(before[name], job):
            continue
        return False
    return True


def _only_names_ambiguous_columns(before: dict[str, str] | None, now: dict[str, str] | None) -> bool:
    """Return whether --columns has changed only in those fields that a later release may ask the user to name."""
    clarifications = {field: column for field, column in (now or {}).items() if field in _FIELDS_THAT_MAY_NEED_A_COLUMN}
    return (before or {}) | clarifications == now


def _only_selects_files_of_refused_folder(earlier_dataset_name: str | None, job: Job) -> bool:
    """Return whether the job's data files all lie in the run's earlier data folder, which this release refuses.

    The user then had to change --dataset_name, to say which of the folder's files to read.
    """
    if not earlier_dataset_name:
        return False
    folder = Path(earlier_dataset_name).expanduser().resolve()
    if not folder.is_dir():
        return False
    if not all(Path(file).resolve().is_relative_to(folder) for file in job.data.files):
        return False
    try:
        find_collection(earlier_dataset_name)
    except Refusal:
        return True
    return False


def _template_and_tool_files(job: Job) -> list[Path]:
    """Return the files of --chat_template, --system_prompt_file and --tools, which also decide a row's tokens."""
    data = job.settings.data
    tool_files = [tool.partition(":")[0] for tool in data.tools or ()]  # A tool may be given as FILE:FUNCTION.
    names = [data.chat_template, data.system_prompt_file, *tool_files]
    return [Path(name).expanduser() for name in names if name and os.path.isfile(os.path.expanduser(name))]
