"""The work of `recipes push`: upload a run's folder or a merged model's folder to the Hugging Face Hub."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from callbacks.checkpoints import MANIFEST
from recipes.run.folder import MERGED_FOLDER, RunFolder, RunState
from recipes.run.hub import Publisher, hub_state_for_any_repository, push_result
from recipes.storage.files import RECORD_FILE, STATE_FILE, refusing_if_unwritable
from recipes.task.privacy import record_withheld_text, withheld_text
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.push import PushArguments


def push(options: PushArguments) -> None:
    """Upload the folder that `options` names, which holds either a merged model or a finished run."""
    folder = RunFolder(options.model_name_or_path)
    file_names = sorted(os.listdir(folder.path)) if folder.path.is_dir() else []
    if _is_merged_model(file_names):
        _push_merged_model(options, folder, file_names)
    else:
        _push_run(options, folder)


def _is_merged_model(file_names: list[str]) -> bool:
    """Return whether a folder with these files holds a full model of this package, and is not a run or a checkpoint."""
    has_model = "config.json" in file_names and RECORD_FILE in file_names
    is_run_or_checkpoint = STATE_FILE in file_names or MANIFEST in file_names
    return has_model and not is_run_or_checkpoint


def _push_run(options: PushArguments, folder: RunFolder) -> None:
    """Upload a finished run's result. Settings that the flags leave open are taken from the run's own hub settings."""
    with folder.claimed():
        state = folder.state()
        if state is None or not state.finished:
            raise Refusal(
                f"There is no finished run in {folder.path}. If its training was interrupted, run the training command "
                "again to finish it."
            )

        saved_hub_settings = state.hub
        is_other_repository = options.hub_model_id not in (None, state.hub.get("repo_id"))
        if is_other_repository:
            # The saved branch and visibility don't apply to it, but text that the run kept off the hub stays off.
            saved_hub_settings = hub_state_for_any_repository(state.hub)
        publisher = Publisher(options, options, folder, saved_hub_settings)
        publisher.check_can_push(state.results)

        folder.upgrade()
        folder.update_state(hub=publisher.hub_state)  # If this upload fails, a retry goes to the same repository.
        push_result(publisher, folder, state)


def _push_merged_model(options: PushArguments, folder: RunFolder, file_names: list[str]) -> None:
    """Upload a merged model, from a folder of its own or from a run's merged/ subfolder.

    A run and its merged/ subfolder share one record of the files that they have pushed. That lets either of them
    replace the other in a repository.
    """
    path = folder.path.resolve()
    parent_run = RunFolder(path.parent)
    run_state = parent_run.state() if path.name == MERGED_FOLDER else None
    pushed_files = run_state.hub.get("pushed_files", {}) if run_state else {}
    publisher = Publisher(options, options, folder, {"pushed_files": pushed_files})
    # This is stored before the upload, so that a retry without the flags withholds the same text.
    withheld = withheld_text(publisher.hub_state)
    if run_state is None:
        with refusing_if_unwritable(folder.path):
            record_withheld_text(folder.path, withheld)
        _upload_merged_files(publisher, folder, file_names)
        return

    with parent_run.claimed():
        run_hub_state = run_state.hub | withheld
        parent_run.update_state(hub=run_hub_state)
        _upload_merged_files(publisher, folder, file_names)
        parent_run.update_state(hub=run_hub_state | {"pushed_files": publisher.hub_state["pushed_files"]})


def _upload_merged_files(publisher: Publisher, folder: RunFolder, file_names: list[str]) -> None:
    """Check access to the repository, and push a merged model's files as if they were a finished run's results."""
    publisher.check_can_push(file_names)
    stand_in_state = RunState(identity={}, steps=0, finished=True, results=file_names)
    push_result(publisher, folder, stand_in_state, "Add the merged model")
