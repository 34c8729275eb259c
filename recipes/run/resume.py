"""Decide where a run starts: from the beginning, from a checkpoint, or not at all because it has finished.

Unless --overwrite_output_dir is given, the first of these that applies is taken:

1. the checkpoint that --resume_from_checkpoint names, the first time that the command names it;
2. the finished run in the output folder, which needs no more training;
3. the newest valid checkpoint in the output folder;
4. the checkpoint that an earlier call named with --resume_from_checkpoint;
5. the newest checkpoint in the hub repository, if the run pushes its checkpoints;
6. the beginning.

A folder or checkpoint of another run is refused. identity.py defines what counts as the same run.
"""

import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from recipes.config.origin import Origin, SavedRun
from recipes.config.yaml_files import read_yaml
from recipes.core.job import Job
from recipes.run.changed_tokens import accept_changed_tokens, data_digest, has_other_eval_data, with_current_stream
from recipes.run.checkpoints import checkpoint_problem, read_run_manifest
from recipes.run.folder import RunFolder, RunState
from recipes.run.hub import Publisher
from recipes.run.identity import MAP_SOURCE, RATE_IN_FORCE, identity_of, origin_of, refuse_if_different
from recipes.run.outputs import refuse_replacing_inputs
from recipes.run.resume_finished import needs_no_more_training
from recipes.run.resume_notices import notice_if_inexact, notice_new_length, notice_release_changes
from recipes.storage.files import scratch
from recipes.task.held_out_rows import split_key
from recipes.task.run_map import map_remedy
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

# Slurm and torchrun count in these variables how often they have restarted a job.
_RESTART_COUNTERS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


@dataclass(frozen=True)
class ResumePoint:
    """Where an attempt starts, and what it must do to the output folder first."""

    state: RunState  # what the attempt writes to run_state.json
    checkpoint: Path | None = None  # None if training starts from the beginning, or has finished
    # The content of the checkpoint's checkpoint.json. It is {} without a checkpoint, or for another program's.
    checkpoint_manifest: dict[str, Any] = field(default_factory=dict)
    damaged_checkpoints: list[Path] = field(
        default_factory=list
    )  # the folder's newer checkpoints, which can't be resumed from
    overwrites_folder: bool = False  # The folder's earlier run is to be removed, as --overwrite_output_dir asks.
    # The rate in the scheduler of another program's checkpoint, if that overrides --learning_rate.
    checkpoint_learning_rate: float | None = None
    has_other_eval_data: bool = False  # The evaluations before the checkpoint used other eval data.
    # The checkpoint came from the hub, and another release started its run. The job must be planned again, with the
    # defaults of that run.
    needs_new_plan: bool = False


def find_saved_run(given: Mapping[str, Any]) -> SavedRun | None:
    """Return the fixed settings and origin of the run that the given settings resume, or None for a new run."""
    stored = _stored_description(given)
    if not stored:
        return None
    if MAP_SOURCE in stored["identity"] and given.get("map") is None:
        _refuse_missing_map(RunFolder(given.get("output_dir") or ""))
    fixed_settings = {name.removeprefix("--"): value for name, value in stored["identity"].items()}
    return SavedRun(fixed_settings, Origin(**stored["origin"]))


def find_resume_point(folder: RunFolder, job: Job) -> ResumePoint:
    """Return where the job starts, or refuse it if it would destroy other work. The folder is only read."""
    named_checkpoint = _named_checkpoint(job.settings.training.resume_from_checkpoint)
    overwrites = _should_overwrite(job.settings.given, folder)
    refuse_replacing_inputs(folder, job, named_checkpoint if overwrites else None)

    saved_state = None if overwrites else folder.state()
    state = _state_for_attempt(job, folder, saved_state, named_checkpoint)
    if not (saved_state or named_checkpoint or overwrites):
        _refuse_replacing_other_work(folder)
    start = ResumePoint(state, overwrites_folder=overwrites)

    # A named checkpoint is used only once. When the same command is repeated, the folder holds the later progress.
    was_used_before = saved_state is not None and named_checkpoint == saved_state.resumed_from
    names_new_checkpoint = named_checkpoint is not None and not was_used_before
    if not (overwrites or names_new_checkpoint):
        if saved_state and needs_no_more_training(saved_state, state, folder, job):
            return ResumePoint(saved_state)
        newest_valid, newer_damaged = _newest_valid_checkpoint(folder, saved_state)
        start = replace(start, damaged_checkpoints=newer_damaged)
        if newest_valid:
            return _from_checkpoint(start, newest_valid, job)

    # This is the checkpoint that this call names, or else one that an earlier call named, which run.yaml leaves out.
    if state.resumed_from:
        _check_named_checkpoint(Path(state.resumed_from), saved_state, state, folder)
        return _from_checkpoint(start, Path(state.resumed_from), job)
    return _from_beginning(start, saved_state, folder)


def resume_from_hub(start: ResumePoint, publisher: Publisher, folder: RunFolder, job: Job) -> ResumePoint:
    """Download the hub repository's newest checkpoint into the run's folder, and return a start from there.

    `start` is returned unchanged if the repository has no valid checkpoint.
    """
    with scratch(folder.staging):
        downloaded = publisher.fetch_checkpoint(folder.staging)
        if downloaded is None:
            return start
        problem = checkpoint_problem(downloaded, may_lack_manifest=False)
        if problem is None and not read_run_manifest(downloaded):  # Any Trainer can use `VerifiedCheckpoints`.
            problem = "it was saved by another program"
        if problem:
            notice(
                f"This run is skipping the unusable checkpoint in {publisher.repo_id}: {problem}. Training starts from "
                "the beginning instead."
            )
            return start

        stored = read_run_manifest(downloaded)
        is_from_other_release = stored["origin"]["release"] != start.state.origin["release"]
        if is_from_other_release:  # The checkpoint is compared with the job once that is planned again.
            start = replace(start, needs_new_plan=True)
        else:
            start = _from_downloaded_checkpoint(start, downloaded, publisher.repo_id, job)

        checkpoint = folder.path / f"checkpoint-{stored['step']}"
        folder.files.make_room(checkpoint.name)
        downloaded.rename(checkpoint)
        folder.files.record(checkpoint.name)
        return replace(
            start,
            state=replace(start.state, trackers=stored.get("trackers", {})),
            checkpoint=checkpoint,
            damaged_checkpoints=[path for path in start.damaged_checkpoints if path != checkpoint],
        )


# What the command asks for.


def _should_overwrite(given: Mapping[str, Any], folder: RunFolder) -> bool:
    """Return whether --overwrite_output_dir is given and applies to the run that is in the folder.

    A job that Slurm or torchrun restarts has the same flags as before, and must not remove its own work.
    """
    if not given.get("overwrite_output_dir"):
        return False
    is_restarted = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTERS)
    if not is_restarted:
        return True
    state = folder.state()
    if state is None:
        return True
    was_written_by_other_job = state.slurm_job not in (None, os.environ.get("SLURM_JOB_ID"))
    return was_written_by_other_job


def _named_checkpoint(resume_from_checkpoint: str | bool | None) -> str | None:
    """Return the absolute path in --resume_from_checkpoint, or None if the flag is unset or only true or false."""
    value = str(resume_from_checkpoint)
    if value.lower() in ("none", "true", "false"):
        return None
    return str(Path(value).expanduser().resolve())


# What the output folder holds.


def _stored_description(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run_state.json or checkpoint.json of the run that the given settings resume, or {} if it has none.

    The result is also {} for the checkpoint of another program, which writes neither file.
    """
    folder = RunFolder(given.get("output_dir") or "")
    state = None
    checkpoints: list[Path] = []
    if given.get("output_dir") and not _should_overwrite(given, folder):
        state = folder.state()
        checkpoints = folder.checkpoints()
    named_checkpoint = _named_checkpoint(given.get("resume_from_checkpoint"))

    if state and (state.finished or checkpoints):
        return asdict(state)
    if named_checkpoint:
        return read_run_manifest(Path(named_checkpoint))
    if checkpoints:
        return read_run_manifest(checkpoints[-1])
    return {}


def _refuse_missing_map(folder: RunFolder) -> NoReturn:
    """Refuse to resume a run that has a --map function without that flag, and name it if the folder's run.yaml does."""
    run_yaml = folder.settings_file()
    stored_settings = read_yaml(run_yaml) if run_yaml.is_file() else None
    name = (stored_settings or {}).get("map")
    raise Refusal(
        f"The run to resume was trained on rows that a function had converted. "
        f"{map_remedy(name or 'FILE.py:FUNCTION')} To start another run, choose a new --output_dir."
    )


def _state_for_attempt(
    job: Job, folder: RunFolder, saved_state: RunState | None, named_checkpoint: str | None
) -> RunState:
    """Return the job's run_state.json, with the entries that carry over from the folder's earlier attempts."""
    split = job.data.prompt_split
    state = RunState(
        identity=identity_of(job),
        steps=job.steps,
        origin=origin_of(job),
        resumed_from=named_checkpoint,
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        data_digest=data_digest(job),
        split_key=split_key(split.rows, split.share) if split else None,
    )
    if saved_state is None:
        return state

    state = replace(
        state,
        results=saved_state.results,
        resumed_from=named_checkpoint or saved_state.resumed_from,
        hub=saved_state.hub,
    )
    # Other settings may replace a run that never saved a checkpoint. The trackers then get a new run too.
    continues_saved_run = saved_state.identity == state.identity or folder.checkpoints()
    if continues_saved_run:
        state = replace(state, trackers=saved_state.trackers)
    return state


def _refuse_replacing_other_work(folder: RunFolder) -> None:
    """Refuse a folder without a run_state.json if it holds another program's model, README or unusable checkpoints.

    A folder that holds only the checkpoints of an interrupted Trainer is accepted, and the run resumes from them.
    """
    checkpoints = folder.checkpoints()
    is_from_this_package = any(read_run_manifest(checkpoint) for checkpoint in checkpoints)
    if is_from_this_package:
        return

    valid_checkpoints = [path for path in checkpoints if not checkpoint_problem(path, may_lack_manifest=True)]
    in_the_way = folder.files_a_run_would_replace()
    if valid_checkpoints:  # TRL writes a README.md whenever it saves a checkpoint, so that is no sign of a result.
        in_the_way = [file for file in in_the_way if file.name != "README.md"]
    else:
        in_the_way = [*in_the_way, *checkpoints]
    if not in_the_way:
        return

    message = (
        f"{in_the_way[0]} would be replaced by this run. Choose another --output_dir, or pass --overwrite_output_dir."
    )
    if valid_checkpoints:
        message += f" To resume the training in that folder, pass --resume_from_checkpoint {valid_checkpoints[-1]}."
    raise Refusal(message)


def _newest_valid_checkpoint(folder: RunFolder, saved_state: RunState | None) -> tuple[Path | None, list[Path]]:
    """Return the folder's newest valid checkpoint, or None, and any newer ones that are damaged."""
    newer_damaged: list[Path] = []
    for checkpoint in reversed(folder.checkpoints()):
        # In a run's folder, a checkpoint without a manifest is unfinished, unless the run began from it.
        may_lack_manifest = saved_state is None or str(checkpoint.resolve()) == saved_state.resumed_from
        problem = checkpoint_problem(checkpoint, may_lack_manifest)
        if problem is None:
            return checkpoint, newer_damaged
        notice(
            f"This run is skipping the unusable checkpoint {checkpoint}: {problem}. Looking for an earlier checkpoint "
            "instead."
        )
        newer_damaged.append(checkpoint)
    return None, newer_damaged


def _check_named_checkpoint(checkpoint: Path, saved_state: RunState | None, state: RunState, folder: RunFolder) -> None:
    """Refuse the checkpoint of --resume_from_checkpoint if it is damaged, or if the folder holds another run's work."""
    if saved_state and (saved_state.finished or folder.checkpoints()):
        # The checkpoint may be from any step, so it doesn't matter how far the folder's run got.
        refuse_if_different(saved_state.identity, state.identity, folder.path, reached_step=0, total_steps=state.steps)
    problem = checkpoint_problem(checkpoint, may_lack_manifest=True)
    if problem:
        raise Refusal(
            f"Can't resume from {checkpoint}: {problem}. Name a complete checkpoint with --resume_from_checkpoint."
        )


# The places to start from.


def _from_beginning(start: ResumePoint, saved_state: RunState | None, folder: RunFolder) -> ResumePoint:
    """Return `start`, which has no checkpoint. Refuse to train a finished run again only to change its length."""
    if start.damaged_checkpoints:
        notice("None of the run's checkpoints is valid, so training starts from the beginning.")
    elif saved_state and saved_state.finished and saved_state.steps != start.state.steps:
        raise Refusal(
            f"The finished run in {folder.path} has no checkpoint to resume from, so its number of steps can't change. "
            "To train it again from the beginning, pass --overwrite_output_dir."
        )
    return start


def _from_downloaded_checkpoint(start: ResumePoint, downloaded: Path, repo_id: str, job: Job) -> ResumePoint:
    """Return a start from a checkpoint of the hub. A refusal names the repository, and not the temporary folder."""
    try:
        return _from_checkpoint(start, downloaded, job)
    except Refusal as error:
        message = str(error).replace(str(downloaded), f"The checkpoint in {repo_id}")
        raise Refusal(message.replace("--output_dir", "--hub_model_id")) from None


def _from_checkpoint(start: ResumePoint, checkpoint: Path, job: Job) -> ResumePoint:
    """Return a start from a valid checkpoint, or refuse the checkpoint if it doesn't fit the job."""
    stored = read_run_manifest(checkpoint)
    if stored:
        start = _from_own_checkpoint(start, checkpoint, stored, job)
    else:
        start = _from_unmodified_trainer(start, checkpoint, job)
    notice_if_inexact(checkpoint, start.checkpoint_manifest.get("step", 0), job)
    return start


def _from_own_checkpoint(start: ResumePoint, checkpoint: Path, stored: dict[str, Any], job: Job) -> ResumePoint:
    """Return a start from a checkpoint that this package wrote, or refuse it if it belongs to another run.

    `stored` is the content of the checkpoint's checkpoint.json.
    """
    scheduler_rate = _read_scheduler_rate(checkpoint)
    stored = with_current_stream(stored, job)
    accepted = accept_changed_tokens(stored, checkpoint.parent, job)

    # Only a run that began from someone else's checkpoint can have another rate than its --learning_rate.
    rate_in_force = accepted.identity.get(RATE_IN_FORCE)
    if not rate_in_force:
        rate_in_force = scheduler_rate if start.state.resumed_from else None

    saved_identity = accepted.identity | {RATE_IN_FORCE: rate_in_force}
    refuse_if_different(
        saved_identity, start.state.identity, checkpoint, reached_step=stored["step"], total_steps=job.steps
    )
    eval_data_has_changed = has_other_eval_data(stored, checkpoint, job)

    if accepted.explanation:
        notice(accepted.explanation)
    notice_release_changes(stored["release"], job)
    notice_new_length(stored["steps"], job.steps)

    start = replace(start, checkpoint=checkpoint, checkpoint_manifest=stored, has_other_eval_data=eval_data_has_changed)
    return _with_rate_in_force(start, rate_in_force, stored["identity"]["--learning_rate"], job)


def _from_unmodified_trainer(start: ResumePoint, checkpoint: Path, job: Job) -> ResumePoint:
    """Return a start from a checkpoint that another program's Trainer wrote, which doesn't describe its run."""
    scheduler_rate = _read_scheduler_rate(checkpoint)
    _refuse_other_kind_of_weights(checkpoint, job)
    step = json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
    if step > job.steps:
        raise Refusal(
            f"{checkpoint} is at step {step}, but this run has only {job.steps} steps. Make the run longer, with "
            "--max_steps or --num_train_epochs."
        )
    notice(
        f"{checkpoint} was saved by a Trainer outside finetune-recipes, so this run can't check "
        "that it was trained with the same data and settings. Resuming anyway."
    )

    state = replace(start.state, resumed_from=start.state.resumed_from or str(checkpoint.resolve()))
    start = replace(start, state=state, checkpoint=checkpoint)
    return _with_rate_in_force(start, scheduler_rate, state.identity["--learning_rate"], job)


def _refuse_other_kind_of_weights(checkpoint: Path, job: Job) -> None:
    """Refuse an adapter's checkpoint for a run that trains all weights, and the other way round."""
    holds_adapter = (checkpoint / "adapter_config.json").is_file()
    trains_adapter = job.settings.model.use_peft
    if trains_adapter and not holds_adapter:
        raise Refusal(f"{checkpoint} holds a full model, but this run trains an adapter. Remove --use_peft.")
    if holds_adapter and not trains_adapter:
        raise Refusal(
            f"{checkpoint} holds an adapter, but this run trains all weights. Add --use_peft and the adapter's LoRA "
            "settings."
        )


def _with_rate_in_force(start: ResumePoint, rate_in_force: float | None, first_setting: float, job: Job) -> ResumePoint:
    """Return `start` with the checkpoint's learning rate, if that is not the rate that the run was set to use.

    Trainer restores the scheduler from the checkpoint, so the checkpoint's rate applies whatever the flag says.
    `first_setting` is the --learning_rate that the run began with. The run's identity keeps both values, so that a
    later call may give either one.
    """
    if not rate_in_force or rate_in_force == first_setting:
        return start
    if rate_in_force != job.settings.training.learning_rate:
        notice(f"The checkpoint's learning rate of {rate_in_force:g} stays in force, and overrides --learning_rate.")
    identity = start.state.identity | {"--learning_rate": first_setting, RATE_IN_FORCE: rate_in_force}
    return replace(start, state=replace(start.state, identity=identity), checkpoint_learning_rate=rate_in_force)


def _read_scheduler_rate(checkpoint: Path) -> float | None:
    """Return the base learning rate in a checkpoint's scheduler.pt, or None if that can't be read."""
    try:
        return torch.load(checkpoint / "scheduler.pt", weights_only=True)["base_lrs"][0]
    except (OSError, KeyError, pickle.UnpicklingError):  # Not every scheduler has a base rate, or saves it there.
        return None
