"""Decide where a run starts: anew, from a checkpoint, or not at all."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from recipes.config.arguments import DataArguments, RunArguments
from recipes.run.checkpoints import MANIFEST, damage, manifest
from recipes.run.folder import RunFolder, RunState
from recipes.run.job import Job
from trainers.console import notice
from trainers.errors import Refusal

# Settings that don't change the weights. The data's own are here too, since the tokens are compared instead.
_FREE_PREFIXES = ("log", "eval_", "save_", "hub_", "ddp_", "dataloader_", "trackio_", "include_", "do_", "min_")
_FREE = {
    *(field.name for cls in (DataArguments, RunArguments) for field in fields(cls)),
    "model_name_or_path", "model_revision", "ref_model_name_or_path", "tokenizer_name", "trust_remote_code",
    "output_dir", "resume_from_checkpoint", "max_steps", "num_train_epochs", "push_to_hub", "report_to", "run_name",
    "project", "disable_tqdm", "per_device_eval_batch_size", "prediction_loss_only", "bf16_full_eval", "fp16_full_eval",
    "generate_during_eval", "max_new_tokens", "metrics", "dataset_num_proc", "dataset_text_field", "local_rank",
    "activation_checkpointing", "activation_checkpointing_kwargs", "activation_offloading", "torch_empty_cache_steps",
    "skip_memory_metrics", "ignore_bias_buffers", "precompute_ref_log_probs", "use_cpu", "remove_unused_columns",
    "debug",
}  # fmt: skip
_BOUND = ("dataloader_drop_last", "shuffle_buffer_size", "compact")
_ROUNDING_ONLY = ("compact", "attn_implementation", "device")


@dataclass
class Start:
    state: RunState
    checkpoint: Path | None = None
    details: dict[str, Any] = field(default_factory=dict)  # the checkpoint's manifest
    damaged: list[Path] = field(default_factory=list)
    clears: bool = False


def identity(job: Job) -> dict[str, Any]:
    """All that decides the weights, but for the run's length."""
    settings = job.settings
    bound = list(_BOUND)
    if settings.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy"):
        bound += ["eval_strategy", "eval_steps", "eval_delay"]
    assert job.data.train is not None
    return {
        "recipe": settings.recipe.name,
        "model": job.origin.identity(),
        "reference model": job.reference and job.reference.identity(),
        "train data": job.data.train.digest,
        "processes": settings.training.world_size,
        "device": settings.training.device.type,
    } | {
        f"--{name}": value
        for name, value in settings.everything().items()
        if name in bound or not (name in _FREE or name.startswith(_FREE_PREFIXES))
    }


def find_start(folder: RunFolder, job: Job) -> Start:
    """Reads the folder and changes nothing in it."""
    settings, current = job.settings, identity(job)
    chosen = settings.get("resume_from_checkpoint")
    chosen = None if str(chosen).lower() in ("none", "true", "false") else str(Path(chosen).expanduser().resolve())
    root = folder.path.resolve()
    names = [name for origin in (job.origin, job.reference) if origin for name in (origin.name, origin.base)]
    for source in map(Path, [*names, *([chosen] if chosen and settings.run.overwrite_output_dir else [])]):
        is_written_by_runs = source.name == "merged" or source.name.startswith("checkpoint-")
        if source == root or (source.parent == root and is_written_by_runs):
            raise Refusal(f"This run starts from {source}, which it would replace. Choose another --output_dir.")
    start = Start(RunState(current, job.steps, resumed_from=chosen))
    if settings.run.overwrite_output_dir:
        start.clears, earlier = True, None
    elif (earlier := folder.state()) is None and not chosen:
        _refuse_foreign(folder)
    if earlier:
        start.state.results = earlier.results
        start.state.resumed_from = chosen or earlier.resumed_from
        if earlier.finished and start.state.resumed_from == earlier.resumed_from:
            _compare(earlier.identity, earlier.steps, current, job.steps, folder.path)
            if earlier.steps == job.steps:
                weights = [name for name in earlier.results if name.endswith(".safetensors")]
                if missing := [name for name in weights if not (folder.path / name).exists()]:
                    notice(f"{missing[0]} is missing from the finished run, so its result is saved again")
                else:
                    return Start(earlier)
    if not start.clears and (not chosen or (earlier and chosen == earlier.resumed_from)):
        for checkpoint in reversed(folder.checkpoints()):
            may_be_stock = earlier is None or str(checkpoint.resolve()) == earlier.resumed_from
            if (problem := damage(checkpoint, may_be_stock)) is None:
                return from_checkpoint(start, checkpoint, job)
            notice(f"passing over {checkpoint}: {problem}")
            # Another trainer's is not ours to remove.
            if (checkpoint / MANIFEST).exists() or (earlier and damage(checkpoint, may_be_stock=True)):
                start.damaged.append(checkpoint)
    if chosen:
        if problem := damage(Path(chosen), may_be_stock=True) if Path(chosen).is_dir() else "there is no such folder":
            raise Refusal(f"Can't resume from {chosen}: {problem}. Choose a whole checkpoint.")
        if earlier and (earlier.finished or folder.checkpoints()):
            _compare(earlier.identity, 0, current, job.steps, folder.path)
        return from_checkpoint(start, Path(chosen), job)
    if start.damaged:
        notice("no checkpoint is whole, so training starts from the beginning")
    elif earlier and earlier.finished and earlier.steps != job.steps:
        raise Refusal(
            f"The run in {folder.path} kept no checkpoint to go on from. Start anew with --overwrite_output_dir."
        )
    return start


def _refuse_foreign(folder: RunFolder) -> None:
    """A folder that no run of ours wrote may be continued only if all it holds is an interrupted Trainer's work."""
    checkpoints = folder.checkpoints()
    if any(map(manifest, checkpoints)):
        return
    whole = [checkpoint for checkpoint in checkpoints if not damage(checkpoint, may_be_stock=True)]
    # TRL writes a README.md at each checkpoint.
    files = [file for file in folder.foreign_files() if not (whole and file.name == "README.md")]
    if files := files or ([] if whole else checkpoints):
        resuming = f", or go on from it with --resume_from_checkpoint {whole[-1]}" if whole else ""
        raise Refusal(
            f"{files[0]} would be replaced. Choose another --output_dir, or pass --overwrite_output_dir{resuming}."
        )


def from_checkpoint(start: Start, checkpoint: Path, job: Job) -> Start:
    start.checkpoint, start.details = checkpoint, manifest(checkpoint) or {}
    if start.details:
        _compare(start.details["identity"], start.details["steps"], start.state.identity, job.steps, checkpoint)
        if job.steps > start.details["steps"]:
            notice(f"lengthening the run to {job.steps} steps; the learning rate's schedule stretches from here")
    else:
        _check_stock(checkpoint, job)
        start.state.resumed_from = start.state.resumed_from or str(checkpoint.resolve())
    get, args = job.settings.get, job.settings.training
    inexact = {
        "--sync_ref_model restarts from the first reference": get("sync_ref_model"),
        "--save_only_model kept no optimizer state": not any(checkpoint.glob("rng_state*")),
        "--ignore_data_skip reads the epoch from its start": args.ignore_data_skip,
        "--auto_find_batch_size may settle on another size": args.auto_find_batch_size,
        "grouping by length draws another order": args.train_sampling_strategy == "group_by_length",
        "GPU kernels may add in another order": args.device.type != "cpu" and not args.full_determinism,
    }
    if reasons := [reason for reason, applies in inexact.items() if applies]:
        notice(f"the result won't be bit for bit that of an uninterrupted run: {'; '.join(reasons)}")
    return start


def _check_stock(checkpoint: Path, job: Job) -> None:
    if (checkpoint / "adapter_config.json").is_file() != job.settings.model.use_peft:
        remedy = "Leave --use_peft out" if job.settings.model.use_peft else "Add --use_peft and its LoRA settings"
        raise Refusal(f"{checkpoint} and this run differ in training an adapter or the whole model. {remedy}.")
    if (step := json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]) > job.steps:
        raise Refusal(f"{checkpoint} is at step {step}, and this run has only {job.steps}. Make the run longer.")
    notice(f"{checkpoint} was written by a stock Trainer, so its data and settings can't be compared with these")
    if (checkpoint / "scheduler.pt").is_file():
        rates = torch.load(checkpoint / "scheduler.pt", weights_only=True).get("base_lrs") or []
        if rates and rates[0] != job.settings.training.learning_rate:
            notice(f"its learning rate of {rates[0]:g} stays in force")
            job.settings.pick(learning_rate=rates[0])


def _compare(earlier: dict[str, Any], earlier_steps: int, current: dict[str, Any], steps: int, where: Path) -> None:
    # A setting that only one side knows came with another release, and is not a difference.
    changed = [name for name in current if name in earlier and earlier[name] != current[name]]
    rounding = [name for name in changed if name.removeprefix("--") in _ROUNDING_ONLY]
    differences = [
        "  train data: its tokens differ"
        if name == "train data"
        else f"  {name}: was {earlier[name]}, is now {current[name]}"
        for name in changed
        if name not in rounding
    ]
    if steps < earlier_steps:
        differences.append(f"  steps: was {earlier_steps}, is now {steps} (a run can only be lengthened)")
    if differences:
        raise Refusal(
            "\n".join([f"{where} belongs to a different run:", *differences])
            + "\nTo resume it, restore these (its run.yaml works as --config). To keep it and start another, choose a "
            "new --output_dir. To replace it, pass --overwrite_output_dir."
        )
    if rounding:
        notice(f"{', '.join(rounding)} changed, so results will round differently from here on")
