"""What makes two runs the same run."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from recipes.config.arguments import DataArguments, RunArguments
from recipes.config.settings import Settings
from recipes.config.values import fields_of, with_rule
from recipes.core.job import Job
from recipes.run.folder import RunFolder
from recipes.run.public import hidden, without_folders
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.sharding import checkpoint_kind

# The libraries' settings that leave the weights alone. Any other, and any that a release adds, binds a run.
MAY_CHANGE = (
    "model_name_or_path", "model_revision", "trust_remote_code", "output_dir", "resume_from_checkpoint", "max_steps",
    "num_train_epochs", "do_eval", "do_predict", "do_train", "eval_accumulation_steps", "eval_delay",
    "eval_do_concat_batches", "eval_on_start", "eval_packing", "eval_steps", "eval_strategy", "eval_use_gather_object",
    "per_device_eval_batch_size", "prediction_loss_only", "bf16_full_eval", "fp16_full_eval", "include_for_metrics",
    "include_num_input_tokens_seen", "skip_memory_metrics", "debug", "disable_tqdm", "log_level", "log_level_replica",
    "log_on_each_node", "logging_first_step", "logging_nan_inf_filter", "logging_steps", "logging_strategy",
    "report_to", "run_name", "project", "trackio_bucket_id", "trackio_space_id", "trackio_static_space_id",
    "save_on_each_node", "save_only_model", "save_steps", "save_strategy", "save_total_limit", "push_to_hub",
    "hub_always_push", "hub_model_id", "hub_private_repo", "hub_revision", "hub_strategy", "hub_token",
    "dataloader_in_order", "dataloader_multiprocessing_context", "dataloader_num_workers",
    "dataloader_persistent_workers", "dataloader_pin_memory", "dataloader_prefetch_factor", "dataset_num_proc",
    "dataset_text_field", "remove_unused_columns", "ddp_backend", "ddp_broadcast_buffers", "ddp_bucket_cap_mb",
    "ddp_find_unused_parameters", "ddp_static_graph", "ddp_timeout", "local_rank", "use_cpu",
    "activation_checkpointing", "activation_checkpointing_kwargs", "activation_offloading", "torch_empty_cache_steps",
    "precompute_ref_log_probs",
)  # fmt: skip
RATE_IN_FORCE = "learning rate in force"  # where a stock checkpoint's scheduler overrules the setting
_FIXED_OF_OURS = {"shuffle_buffer_size", "compact", "template_date", "early_stopping_patience", "processor_kwargs"}
_ROUNDING_ONLY = ("compact", "attn_implementation", "device")


def identity(job: Job) -> dict[str, Any]:
    """Return all that decides the weights, but for the run's length."""
    settings, args = job.settings, job.settings.training
    # The data's settings may change too, since its tokens are compared instead.
    free = _free_settings(settings) | (fields_of([DataArguments]).keys() - _FIXED_OF_OURS)
    return {
        "recipe": settings.recipe,
        "model": job.models.source.identity(),
        **{f"{role} model": source and source.identity() for role, source, _ in job.frozen_models.values()},
        **{name: value for hooks in job.hooks for name, value in hooks.identity(job).items()},
        "train data": job.data.main.digest,
        "processes": args.world_size,
        "device": args.device.type,
        "sharding": checkpoint_kind(args),
        **{f"--{name}": value for name, value in settings.all_values().items() if name not in free},
    }


def origin(job: Job) -> dict[str, Any]:
    """Return the fields of the run's `Origin`, with what this job has chosen where the run hadn't yet."""
    settings = job.settings
    free = _free_settings(settings)
    defaults = {name: value for name, value in settings.defaults().items() if name not in free}
    complete = replace(
        settings.origin,
        defaults=defaults | settings.origin.defaults,
        trained_tokens=job.models.new_token_ids,
        has_towers=job.models.source.has_towers,
    )
    return asdict(complete)


def starting_weights(run_identity: dict[str, Any]) -> dict[str, str]:
    """Return the entries of an identity that stand for the weights of the model, and of a reference or a teacher."""
    return {role: weights for role, weights in run_identity.items() if weights and role.split()[-1] == "model"}


def _free_settings(settings: Settings) -> set[str]:
    """Return the settings that leave the weights alone."""
    free = {*MAY_CHANGE, *fields_of([RunArguments])} - _FIXED_OF_OURS
    free.update(with_rule(settings.classes, "may_change"))
    if settings.training.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):  # they follow the evaluations
        free -= {"eval_strategy", "eval_steps", "eval_delay"}
    return free


def refuse_if_different(
    earlier: dict[str, Any], reached: int, current: dict[str, Any], steps: int, where: Path
) -> None:
    """`where` is a run folder or a checkpoint, and `reached` its step."""
    # A setting that only one side knows came with another release, and is not a difference.
    as_pushed = {name: (value, without_folders(value), hidden(value)) for name, value in current.items()}
    changed = [name for name in current if name in earlier and earlier[name] not in as_pushed[name]]
    if earlier.get(RATE_IN_FORCE) == current["--learning_rate"]:
        changed = [name for name in changed if name != "--learning_rate"]
    rounding = [name for name in changed if name.removeprefix("--") in _ROUNDING_ONLY]
    differences = [
        f"  {name}: "
        + ("its tokens differ" if name == "train data" else f"was {earlier[name]}, is now {current[name]}")
        for name in changed
        if name not in rounding
    ]
    if steps < reached:
        differences.append(f"  steps: it has reached step {reached}, and would now end at {steps}")
    if differences:
        settings = RunFolder(where.parent if where.name.startswith("checkpoint-") else where).settings_file()
        how = f" ({settings} works as --config)" if settings.is_file() else ""
        if "train data" in changed and len(differences) == 1:
            how += ", or to continue with the tokens as they are now, pass --resume_with_changed_data"
        raise Refusal(
            "\n".join([f"{where} belongs to a different run:", *differences])
            + f"\nTo resume it, restore these{how}. To keep it and start another, choose a "
            "new --output_dir. To replace it, pass --overwrite_output_dir."
        )
    if rounding:
        notice(f"{', '.join(rounding)} changed, so results will round differently from here on")
