"""What follows a run's final save: merging the adapter, and pushing the result. All processes call these together."""

import json
from typing import Any

from recipes.core.job import Job
from recipes.run.card import title_and_folder_name
from recipes.run.card_merged import write_merged_card
from recipes.run.folder import MERGED_FOLDER, RunFolder, RunState
from recipes.run.hub import Publisher, push_result
from recipes.run.weights import weights_problem
from recipes.storage.files import RECORD_FILES, full_disk_explained, scratch
from trainers.models.merging import write_merged
from trainers.runtime.console import say
from trainers.runtime.processes import on_main_process
from trainers.runtime.sharding import zero3_init_disabled


def merge_if_asked(job: Job, folder: RunFolder) -> None:
    """With --merge_adapter, write the merged model to merged/, unless a complete one is there already."""
    if job.settings.run.merge_adapter:
        on_main_process(lambda: _merge(job, folder))


def push_if_asked(publisher: Publisher | None, folder: RunFolder) -> None:
    """Push the finished run to the hub. `publisher` is None if no push is needed."""
    if publisher:
        on_main_process(lambda: push_result(publisher, folder, _finished_state(folder)))


def read_metrics(folder: RunFolder) -> dict[str, Any]:
    """Return the content of all_results.json, or {} if the user has removed or damaged it."""

    def read() -> dict[str, Any]:
        try:
            return json.loads((folder.path / "all_results.json").read_bytes())
        except (OSError, ValueError):
            return {}

    return on_main_process(read)


def _merge(job: Job, folder: RunFolder) -> None:
    """Save the model with its adapter merged in to merged/, unless a complete one is there already."""
    state = _finished_state(folder)
    merged_folder = folder.path / MERGED_FOLDER
    if MERGED_FOLDER in state.results and not weights_problem(merged_folder):
        return
    adapter = job.models.find(str(folder.path))
    with full_disk_explained("the merged model", folder.path), scratch(folder.staging), zero3_init_disabled():
        comparison = write_merged(adapter, folder.staging, job.settings.model, RECORD_FILES)
        title, folder_name = title_and_folder_name(job)
        write_merged_card(folder.staging, adapter, title, f"{folder_name}/{MERGED_FOLDER}")
        folder.move_model_into_place(MERGED_FOLDER)
    folder.update_state(results=sorted({*state.results, MERGED_FOLDER}))
    say(f"Merged into {merged_folder}. {comparison}")


def _finished_state(folder: RunFolder) -> RunState:
    state = folder.state()
    assert state is not None, "a run writes its state before it trains"
    return state
