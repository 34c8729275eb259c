"""Decide what happens when a command is repeated on a run that has finished."""

from dataclasses import asdict

from recipes.core.job import Job
from recipes.run.changed_tokens import accept_changed_tokens, stored_settings, with_current_stream
from recipes.run.checkpoints import read_run_manifest
from recipes.run.folder import RunFolder, RunState
from recipes.run.identity import refuse_if_different
from recipes.run.weights import weights_problem
from trainers.runtime.console import notice


def needs_no_more_training(saved: RunState, current: RunState, folder: RunFolder, job: Job) -> bool:
    """Return whether the folder's run has finished, has the job's number of steps, and still has its weights.

    `saved` describes the folder's run, and `current` the job. A finished run that is not the job's run is refused.
    """
    if not saved.finished:
        return False

    accepted = accept_changed_tokens(asdict(saved), folder.path, job)
    saved_identity = accepted.identity
    wanted_steps = current.steps
    has_accepted_other_tokens = saved_identity != saved.identity
    if has_accepted_other_tokens:
        # With other rows an epoch has another number of steps, but that is not a request to change the run's length.
        if _has_same_length_settings(folder, job):
            wanted_steps = saved.steps
    elif _stream_changed_only_after_last_step(saved, folder, job):
        saved_identity = saved_identity | {"train data": job.data.main.digest}

    refuse_if_different(
        saved_identity, current.identity, folder.path, reached_step=saved.steps, total_steps=wanted_steps
    )
    if wanted_steps != saved.steps:
        return False

    problem = _result_problem(saved, folder)
    if problem:
        notice(f"The finished run's model is incomplete ({problem}), so it is saved again.")
        return False
    if accepted.explanation:  # A run that resumes prints this when it reads its checkpoint.
        notice(accepted.explanation)
    return True


def _has_same_length_settings(folder: RunFolder, job: Job) -> bool:
    """Return whether the folder's run.yaml sets --max_steps or --num_train_epochs, and the job has the same values."""
    stored = stored_settings(folder.path, job) or {}
    names = [name for name in ("max_steps", "num_train_epochs") if name in stored]
    if not names:
        return False
    return all(getattr(job.settings.training, name) == stored[name] for name in names)


def _stream_changed_only_after_last_step(saved: RunState, folder: RunFolder, job: Job) -> bool:
    """Return whether the run's streamed data has changed, but only beyond the examples that it was trained on."""
    last_manifest = read_run_manifest(folder.path / f"checkpoint-{saved.steps}")
    if not last_manifest:
        return False
    return with_current_stream(last_manifest, job) != last_manifest


def _result_problem(saved: RunState, folder: RunFolder) -> str | None:
    """Return what is wrong with the weights that a finished run saved, or None if they are complete."""
    for name in saved.results:
        if name.endswith(".safetensors") and not (folder.path / name).exists():
            return f"{name} is missing"
    return weights_problem(folder.path)
