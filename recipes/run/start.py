"""Look at the output folder and at the hub, to find where a run starts and whether it has something to push."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recipes.core.job import Job
from recipes.core.recipe import Recipe
from recipes.core.resolve import resolve_settings
from recipes.run.folder import RunFolder
from recipes.run.hub import Publisher, hub_state_for_any_repository, pending_upload_message
from recipes.run.plan import plan_job
from recipes.run.public_logs import refuse_public_logs
from recipes.run.push_size import expected_model_files
from recipes.run.resume import ResumePoint, find_resume_point, find_saved_run, resume_from_hub
from recipes.task.held_out_rows import store_split
from trainers.runtime.errors import RunFailure
from trainers.runtime.processes import on_main_process


def find_start(
    recipe: Recipe, values: Mapping[str, Any], job: Job, folder: RunFolder
) -> tuple[Job, ResumePoint, Publisher | None]:
    """Return the job to run, the point that it starts from, and a publisher if anything is still to be pushed.

    The job is `job` itself, unless the checkpoint that it resumes from overrides some of its settings.
    """
    start, publisher = on_main_process(lambda: _inspect(job, folder))
    if start.needs_new_plan:
        # A checkpoint was downloaded whose run an earlier release started. That run's defaults now apply.
        job = plan_job(recipe, resolve_settings(recipe, values, find_saved_run), job.callbacks)
        start, publisher = on_main_process(lambda: _inspect(job, folder))
    if start.checkpoint_learning_rate:
        job = replace(job, settings=job.settings.with_chosen(learning_rate=start.checkpoint_learning_rate))
    return job, start, publisher


def _inspect(job: Job, folder: RunFolder) -> tuple[ResumePoint, Publisher | None]:
    """Return where the run starts, and its publisher if it has to push. Also update an older release's folder."""
    args = job.settings.training
    start = find_resume_point(folder, job)
    folder.upgrade()
    if start.state.finished:
        store_split(folder.path, job.data.prompt_split)  # An unfinished run stores it when training begins.
    else:
        refuse_public_logs(args)

    if not args.push_to_hub:
        return start, None
    hub_state = hub_state_for_any_repository(start.state.hub)
    if job.task().system_prompt_is_private:  # An earlier stage may have withheld the same text. No file says so yet.
        hub_state["system_prompt"] = False
    publisher = Publisher(args, job.settings.run, folder, hub_state)
    if _is_pushed_already(start, publisher):
        return start, None
    return _connect_to_hub(start, publisher, job, folder), publisher


def _is_pushed_already(start: ResumePoint, publisher: Publisher) -> bool:
    """Return whether the run's result has been pushed to the publisher's repository and branch."""
    if not start.state.pushed_to:
        return False
    repo_id, revision = start.state.pushed_to
    name_without_owner = repo_id.partition("/")[2]
    return publisher.repo_id in (repo_id, name_without_owner) and publisher.revision == revision


def _connect_to_hub(start: ResumePoint, publisher: Publisher, job: Job, folder: RunFolder) -> ResumePoint:
    """Check that the repository can be pushed to. If the folder has no checkpoint, resume from the repository's."""
    is_finished = start.state.finished
    try:
        publisher.check_can_push(start.state.results if is_finished else expected_model_files(job))
    except RunFailure as error:
        if is_finished:
            raise RunFailure(pending_upload_message(error, folder)) from None
        raise

    start = replace(start, state=replace(start.state, hub=publisher.hub_state))
    if is_finished:
        folder.write_state(start.state)
        return start
    pushes_checkpoints = job.settings.training.hub_strategy in ("checkpoint", "all_checkpoints")
    if pushes_checkpoints and not start.checkpoint and not start.overwrites_folder:
        return resume_from_hub(start, publisher, folder, job)
    return start
