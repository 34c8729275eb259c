"""What makes two runs the same run."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from recipes.config.arguments import DataArguments, RunArguments
from recipes.run.job import Job
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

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


def refuse_if_different(
    earlier: dict[str, Any], earlier_steps: int, current: dict[str, Any], steps: int, where: Path
) -> None:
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
