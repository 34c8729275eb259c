"""Decide where a run starts: anew, from a checkpoint, or not at all."""

import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from recipes.compat.settings import changes_on_resuming
from recipes.config.origin import Origin, SavedRun
from recipes.core.job import Job
from recipes.run.changed_tokens import accept_changed_tokens, data_digest, has_other_eval_data, stored_settings
from recipes.run.checkpoints import checkpoint_problem, manifest
from recipes.run.folder import RunFolder, RunState
from recipes.run.hub import Publisher
from recipes.run.identity import RATE_IN_FORCE, identity, origin, refuse_if_different
from recipes.run.outputs import refuse_replacing_inputs
from recipes.run.weights import weights_problem
from recipes.storage.files import scratch
from recipes.task.held_out_rows import split_key
from trainers.batching.samplers import generation_batch
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


@dataclass(frozen=True)
class ResumePoint:
    state: RunState
    checkpoint: Path | None = None
    details: dict[str, Any] = field(default_factory=dict)  # the checkpoint's manifest
    damaged: list[Path] = field(default_factory=list)
    clears: bool = False
    learning_rate: float | None = None  # a stock checkpoint's, which its scheduler keeps in force
    has_other_eval_data: bool = False  # the evaluations before the checkpoint were of other rows
    plans_again: bool = False  # a checkpoint has come from the hub, of a run that another release started


def find_saved_run(given: Mapping[str, Any]) -> SavedRun | None:
    """Return the run that these settings resume, or None for a new run."""
    folder = RunFolder(given.get("output_dir") or "")
    goes_on = given.get("output_dir") and not _starts_anew(given, folder)
    state, checkpoints = (folder.state(), folder.checkpoints()) if goes_on else (None, [])
    chosen = _named_checkpoint(given.get("resume_from_checkpoint"))
    stored = {}
    if state and (state.finished or checkpoints):
        stored = asdict(state)
    elif chosen or checkpoints:
        stored = manifest(Path(chosen or checkpoints[-1]))  # a stock Trainer's has none
    if stored:
        fixed_settings = {name.removeprefix("--"): value for name, value in stored["identity"].items()}
        return SavedRun(fixed_settings, Origin(**stored["origin"]))
    return None


def find_resume_point(folder: RunFolder, job: Job) -> ResumePoint:
    """Reads the folder and changes nothing in it."""
    chosen = _named_checkpoint(job.settings.training.resume_from_checkpoint)
    clears = _starts_anew(job.settings.given, folder)
    refuse_replacing_inputs(folder, job, chosen if clears else None)
    earlier = None if clears else folder.state()
    state = RunState(identity(job), job.steps, origin(job), resumed_from=chosen)
    state = replace(state, slurm_job=os.environ.get("SLURM_JOB_ID"), data_digest=data_digest(job))
    split = job.data.prompt_split
    if split:
        state = replace(state, split_key=split_key(split.rows, split.share))
    if earlier:
        state = replace(state, results=earlier.results, resumed_from=chosen or earlier.resumed_from)
        state = replace(state, hub=earlier.hub)
        if earlier.identity == state.identity or folder.checkpoints():
            state = replace(state, trackers=earlier.trackers)
    elif not (chosen or clears):
        _refuse_foreign(folder)
    checkpoint: Path | None = None
    damaged: list[Path] = []
    # A chosen checkpoint counts once: when the same command comes again, the folder has got further.
    if not clears and (not chosen or (earlier and chosen == earlier.resumed_from)):
        if earlier and _is_done(earlier, state, folder, job):
            return ResumePoint(earlier)
        checkpoint, damaged = _newest_whole(folder, earlier)
        chosen = state.resumed_from  # run.yaml doesn't name it
    if chosen and not checkpoint:
        if earlier and (earlier.finished or folder.checkpoints()):
            refuse_if_different(earlier.identity, 0, state.identity, job.steps, folder.path)
        checkpoint = Path(chosen)
        problem = checkpoint_problem(checkpoint, may_be_stock=True)
        if problem:
            raise Refusal(f"Can't resume from {chosen}: {problem}. Choose a whole checkpoint.")
    start = ResumePoint(state, damaged=damaged, clears=clears)
    if checkpoint:
        return _from_checkpoint(start, checkpoint, job)
    if damaged:
        notice("no checkpoint is whole, so training starts from the beginning")
    elif earlier and earlier.finished and earlier.steps != job.steps:
        raise Refusal(f"{folder.path} has no checkpoint to go on from. Start anew with --overwrite_output_dir.")
    return start


def resume_from_hub(start: ResumePoint, publisher: Publisher, folder: RunFolder, job: Job) -> ResumePoint:
    """`start`, or else the repository's newest checkpoint, brought into the folder."""
    with scratch(folder.staging):
        fetched = publisher.fetch_checkpoint(folder.staging)
        if fetched is None:
            return start
        problem = checkpoint_problem(fetched, may_be_stock=False)
        if problem:
            notice(f"passing over the checkpoint in {publisher.repo_id}: {problem}")
            return start
        details = manifest(fetched)
        has_other_origin = details["origin"]["release"] != start.state.origin["release"]
        try:
            start = replace(start, plans_again=True) if has_other_origin else _from_checkpoint(start, fetched, job)
        except Refusal as error:
            message = str(error).replace(str(fetched), f"The checkpoint in {publisher.repo_id}")
            raise Refusal(message.replace("--output_dir", "--hub_model_id")) from None
        start = replace(start, state=replace(start.state, trackers=details.get("trackers", {})))
        checkpoint = folder.path / f"checkpoint-{details['step']}"
        folder.files.make_room(checkpoint.name)
        fetched.rename(checkpoint)
        folder.files.record(checkpoint.name)
        return replace(start, checkpoint=checkpoint, damaged=[path for path in start.damaged if path != checkpoint])


def _starts_anew(given: Mapping[str, Any], folder: RunFolder) -> bool:
    """A job that Slurm or torchrun restarts has the same flags, and must not remove its own work."""
    if not given.get("overwrite_output_dir"):
        return False
    if all(os.environ.get(name, "0") == "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")):
        return True
    state = folder.state()
    return state is None or state.slurm_job not in (None, os.environ.get("SLURM_JOB_ID"))


def _named_checkpoint(name: Any) -> str | None:
    return None if str(name).lower() in ("none", "true", "false") else str(Path(name).expanduser().resolve())


def _is_done(earlier: RunState, current: RunState, folder: RunFolder, job: Job) -> bool:
    if not earlier.finished:
        return False
    bound, explanation = accept_changed_tokens(asdict(earlier), folder.path, job)
    if bound != earlier.identity and _has_same_length_settings(folder, job):
        current = replace(current, steps=earlier.steps)  # other rows give an epoch other steps, which is no request
    last = manifest(folder.path / f"checkpoint-{earlier.steps}")
    if last and bound == earlier.identity and _with_same_rows(last, job) != last:
        bound = bound | {"train data": job.data.main.digest}
    refuse_if_different(bound, earlier.steps, current.identity, current.steps, folder.path)
    if earlier.steps != current.steps:
        return False
    weights = [name for name in earlier.results if name.endswith(".safetensors")]
    missing = [name for name in weights if not (folder.path / name).exists()]
    problem = f"{missing[0]} is missing" if missing else weights_problem(folder.path)
    if problem:
        notice(f"in the finished run {problem}, so its result is saved again")
    elif explanation:  # otherwise it comes with the checkpoint that the run resumes from
        notice(explanation)
    return not problem


def _has_same_length_settings(folder: RunFolder, job: Job) -> bool:
    stored = stored_settings(folder.path, job) or {}
    lengths = {name: stored[name] for name in ("max_steps", "num_train_epochs") if name in stored}
    return bool(lengths) and all(getattr(job.settings.training, name) == value for name, value in lengths.items())


def _newest_whole(folder: RunFolder, earlier: RunState | None) -> tuple[Path | None, list[Path]]:
    """That checkpoint, and the damaged ones after it."""
    damaged: list[Path] = []
    for checkpoint in reversed(folder.checkpoints()):
        may_be_stock = earlier is None or str(checkpoint.resolve()) == earlier.resumed_from
        problem = checkpoint_problem(checkpoint, may_be_stock)
        if problem is None:
            return checkpoint, damaged
        notice(f"passing over {checkpoint}: {problem}")
        damaged.append(checkpoint)
    return None, damaged


def _refuse_foreign(folder: RunFolder) -> None:
    """A folder that no run of ours wrote may be continued only if all it holds is an interrupted Trainer's work."""
    checkpoints = folder.checkpoints()
    if any(map(manifest, checkpoints)):
        return
    whole = [checkpoint for checkpoint in checkpoints if not checkpoint_problem(checkpoint, may_be_stock=True)]
    # TRL writes a README.md at each checkpoint.
    files = [file for file in folder.foreign_files() if not (whole and file.name == "README.md")]
    files = files or ([] if whole else checkpoints)
    if files:
        resuming = f", or go on from it with --resume_from_checkpoint {whole[-1]}" if whole else ""
        raise Refusal(
            f"{files[0]} would be replaced. Choose another --output_dir, or pass --overwrite_output_dir{resuming}."
        )


def _from_checkpoint(start: ResumePoint, checkpoint: Path, job: Job) -> ResumePoint:
    rate, bound = _scheduled_rate(checkpoint), start.state.identity
    details = manifest(checkpoint)
    if details:
        details = _with_same_rows(details, job)
        earlier, explanation = accept_changed_tokens(details, checkpoint.parent, job)
        rate = earlier.get(RATE_IN_FORCE) or (rate if start.state.resumed_from else None)
        refuse_if_different(earlier | {RATE_IN_FORCE: rate}, details["step"], bound, job.steps, checkpoint)
        start = replace(start, has_other_eval_data=has_other_eval_data(details, checkpoint, job))
        if explanation:
            notice(explanation)
        bound = bound | {"--learning_rate": details["identity"]["--learning_rate"]}
        for change in changes_on_resuming(details["release"], job.settings.given_or_chosen):
            notice(change)
        if job.steps > details["steps"]:
            notice(f"lengthening the run to {job.steps} steps; the learning rate's schedule stretches from here")
        elif job.steps < details["steps"]:
            notice(f"shortening the run to {job.steps} steps; the learning rate follows the shorter schedule from here")
        start = replace(start, checkpoint=checkpoint, details=details)
    else:
        state = replace(start.state, resumed_from=start.state.resumed_from or str(checkpoint.resolve()))
        _check_stock(checkpoint, job)
        start = replace(start, state=state, checkpoint=checkpoint)
    args = job.settings.training
    if rate and rate != bound["--learning_rate"]:
        if rate != args.learning_rate:
            notice(f"its learning rate of {rate:g} stays in force")
        start = replace(start, state=replace(start.state, identity=bound | {RATE_IN_FORCE: rate}), learning_rate=rate)
    is_inside_generation = details.get("step", 0) * args.gradient_accumulation_steps % generation_batch(args)[1] != 0
    inexact = {
        "the checkpoint lacks its sampled answers": is_inside_generation and not any(checkpoint.glob("rollouts_*")),
        "--save_only_model kept no optimizer state": not any(checkpoint.glob("rng_state*")),
        "--ignore_data_skip reads the epoch from its start": args.ignore_data_skip,
        "--auto_find_batch_size may settle on another size": args.auto_find_batch_size,
        "grouping by length draws another order": args.train_sampling_strategy == "group_by_length",
        "GPU kernels may add in another order": args.device.type != "cpu" and not args.full_determinism,
    }
    reasons = [reason for reason, applies in inexact.items() if applies]
    reasons += filter(None, (hooks.inexact_resume(job.settings) for hooks in job.hooks))
    if reasons:
        notice(f"the result won't be bit for bit that of an uninterrupted run: {'; '.join(reasons)}")
    return start


def _check_stock(checkpoint: Path, job: Job) -> None:
    if (checkpoint / "adapter_config.json").is_file() != job.settings.model.use_peft:
        remedy = "Leave --use_peft out" if job.settings.model.use_peft else "Add --use_peft and its LoRA settings"
        raise Refusal(f"{checkpoint} and this run differ in training an adapter or the whole model. {remedy}.")
    step = json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
    if step > job.steps:
        raise Refusal(f"{checkpoint} is at step {step}, and this run has only {job.steps}. Make the run longer.")
    notice(f"{checkpoint} was written by a stock Trainer, so its data and settings can't be compared with these")


def _with_same_rows(details: dict[str, Any], job: Job) -> dict[str, Any]:
    """A manifest, brought up to date if the data has changed only after the rows that it has trained on."""
    split = job.data.main
    if details["identity"]["train data"] == split.digest:
        return details
    state = split.state_if_unchanged(details, job.examples_consumed(details["step"]))
    if state is None:
        return details
    return details | state | {"identity": details["identity"] | {"train data": split.digest}}


def _scheduled_rate(checkpoint: Path) -> float | None:
    scheduler = checkpoint / "scheduler.pt"
    try:
        return torch.load(scheduler, weights_only=True)["base_lrs"][0]
    except (OSError, KeyError, pickle.UnpicklingError):  # not every scheduler has one, or saves it there
        return None
