"""Decide whether a run may resume although its tokens are not those that it had so far.

Other train tokens are taken in two cases. A later release reads the same files in another way, as when it corrects a
misread row. Or the user says so, with --resume_with_changed_data.

Other eval data changes no step, but it does change what the scores mean.
"""

import os
from pathlib import Path
from typing import Any

from recipes import __version__
from recipes.compat.data_files import look_unchanged
from recipes.compat.folders import eval_size
from recipes.config.arguments import DataArguments
from recipes.config.given import given_settings
from recipes.config.values import defaults_of
from recipes.core.job import Job
from recipes.data.encode import digest
from recipes.data.read.sources import find_collection
from recipes.storage.written import settings_file
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.files import digest_files

# They don't choose the train rows, or they answer a question that a later release asks about the same files.
_MAY_DIFFER = (
    "cache_dir", "template_date", "dataset_eval_split", "eval_dataset_name", "eval_dataset_config", "max_eval_samples",
    "skip_bad_rows", "max_dropped_fraction", "encoding", "table_quotes",
)  # fmt: skip
_COLUMNS_ASKED_ABOUT = ("label", "text", "images", "choices")


def data_digest(job: Job) -> str:
    """Return a digest of all files that the train rows are made from."""
    return digest([job.data.main.content_digest(), digest_files(_named_files(job))])


def accept_changed_tokens(stored: dict[str, Any], run: Path, job: Job) -> tuple[dict[str, Any], str | None]:
    """Decide whether a run may resume with other train tokens than it had so far.

    Returns the stored description of the run, which the caller compares with the current one, and a sentence for the
    user. If the change is accepted, that description has the current tokens' digest. Otherwise there is no sentence.

    `stored` is the content of run_state.json or of a checkpoint.json, and `run` the folder that has the run.yaml.
    """
    identity = stored["identity"]
    release = stored["release"]
    todays_digest = job.data.main.digest
    if identity["train data"] == todays_digest:
        return identity, None
    if job.settings.run.resume_with_changed_data:
        explanation = "the train tokens differ from those that the run was trained on. Further steps use the new ones"
    elif release != __version__ and _has_same_data_settings(run, job) and _has_same_files(stored, run, job):
        explanation = (
            f"release {release} made other tokens of this run's data than release {__version__} does. Any further "
            "steps use today's tokens"
        )
    else:
        return identity, None
    return identity | {"train data": todays_digest}, explanation


def has_other_eval_data(manifest: dict[str, Any], checkpoint: Path, job: Job) -> bool:
    """Return whether the evaluations before a checkpoint had other eval data than the run has now.

    A run that keeps its best model would lose its best so far, and is refused unless the user accepts that.
    """
    if not job.data.eval:
        return False
    is_accepted = job.settings.run.resume_with_changed_data
    if "eval_digest" in manifest:
        has_changed = manifest["eval_digest"] not in (None, job.data.eval.digest)
    else:  # an older checkpoint has no digest, and the user may know of a change that nothing shows
        has_changed = is_accepted or _shows_other_eval_data(manifest, job)
    if not has_changed:
        return False
    if job.settings.training.load_best_model_at_end and not is_accepted:
        raise Refusal(
            f"{checkpoint} was evaluated on other eval data, so the run's best model so far can't be compared with "
            "later ones. Restore the eval data and its settings. Or, to choose the best model among the further steps "
            "alone, pass --resume_with_changed_data."
        )
    notice("the eval data has changed, so the earlier evaluations are left out of the results and of any best model")
    return True


def _shows_other_eval_data(manifest: dict[str, Any], job: Job) -> bool:
    """Return whether the eval data has another size, or is held out of rows that are now read in another way."""
    if job.data.prompt_split and manifest["identity"]["train data"] != job.data.main.digest:
        return True
    return manifest.get("eval_size") not in (None, eval_size(job.data.report()))


def stored_settings(run: Path, job: Job) -> dict[str, Any] | None:
    """Return the settings of the run's last attempt, or None if its run.yaml is gone."""
    path = settings_file(run)
    if not path.is_file():
        return None
    return given_settings(job.settings.classes, {"config": path}, job.settings.recipe)


def _has_same_data_settings(run: Path, job: Job) -> bool:
    stored = stored_settings(run, job)
    if stored is None:
        return False
    defaults = defaults_of([DataArguments])
    before = defaults | dict(job.settings.default_overrides) | stored  # the overrides are the run's own
    now = defaults | dict(job.settings.given_or_chosen)
    for name in defaults.keys() - _MAY_DIFFER:
        if before[name] != now[name] and not _settles_a_question(name, before[name], now[name], job):
            return False
    return True


def _has_same_files(stored: dict[str, Any], run: Path, job: Job) -> bool:
    if stored.get("data_digest"):
        return stored["data_digest"] == data_digest(job)
    return look_unchanged(stored, run, job.data, _named_files(job))


def _named_files(job: Job) -> list[Path]:
    """Return the files beside the data that decide a row's tokens."""
    data = job.settings.data
    names = [data.chat_template, data.system_prompt_file, *(tool.partition(":")[0] for tool in data.tools or ())]
    return [Path(name).expanduser() for name in names if name and os.path.isfile(os.path.expanduser(name))]


def _settles_a_question(name: str, before: Any, now: Any, job: Job) -> bool:
    """Whether the change only says what a column means, or which files to take from a folder that is refused today."""
    if name == "columns":
        added = {field: column for field, column in (now or {}).items() if field in _COLUMNS_ASKED_ABOUT}
        return (before or {}) | added == now
    if name != "dataset_name" or not before:
        return False
    folder = Path(before).expanduser().resolve()
    if not (folder.is_dir() and all(Path(file).resolve().is_relative_to(folder) for file in job.data.files)):
        return False
    try:
        find_collection(before)
    except Refusal:
        return True
    return False
