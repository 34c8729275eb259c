"""A run's identity: everything that decides its weights, apart from its number of steps.

    {"recipe": "dpo", "model": DIGEST, "reference model": None, "train data": DIGEST, "processes": 1, "device": "cpu",
     "sharding": ..., "--learning_rate": 1e-06, "--beta": 0.1, ...}

It is stored in run_state.json and in each checkpoint. A command resumes a run only if their identities agree.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from recipes.config.arguments import DataArguments, RunArguments
from recipes.config.settings import Settings
from recipes.config.values import fields_of, with_rule
from recipes.core.job import Job
from recipes.run.folder import RunFolder
from recipes.run.public import hashed_if_text, with_paths_shortened
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.sharding import checkpoint_kind

# The settings of transformers and TRL that may change when a run resumes. Any other setting of theirs is fixed for the
# run, and that includes those that their later releases add.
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
# An identity has this key if the scheduler in another program's checkpoint overrides --learning_rate.
RATE_IN_FORCE = "learning rate in force"
MAP_SOURCE = "map function"  # the key of the hash of its source code, if the run has --map
# This package's run and data settings may change when a run resumes, except for these.
_OWN_FIXED_SETTINGS = {"shuffle_buffer_size", "compact", "template_date", "early_stopping_patience", "processor_kwargs"}
# A change in these entries of an identity affects only rounding, so the run resumes with a notice.
_ROUNDING_ONLY = ("compact", "attn_implementation", "device")
_SCHEDULERS_THAT_FOLLOW_EVALUATIONS = ("reduce_lr_on_plateau", "greedy")


def identity_of(job: Job) -> dict[str, Any]:
    """Return everything that decides the weights that the job trains, apart from its number of steps."""
    settings = job.settings
    args = settings.training

    identity: dict[str, Any] = {"recipe": settings.recipe, "model": job.models.source.identity()}
    for frozen in job.frozen_models.values():
        identity[f"{frozen.role} model"] = frozen.source.identity() if frozen.source else None
    for hooks in job.hooks:
        identity.update(hooks.identity(job))
    identity["train data"] = job.data.main.digest
    if job.data.train_rows and job.data.train_rows.sources[0].row_map:
        identity[MAP_SOURCE] = job.data.train_rows.sources[0].row_map.source_hash
    identity["processes"] = args.world_size
    identity["device"] = args.device.type
    identity["sharding"] = checkpoint_kind(args)

    # The data settings may change too, since the tokens that they lead to are compared instead.
    data_settings = fields_of([DataArguments]).keys() - _OWN_FIXED_SETTINGS
    changeable = _changeable_settings(settings) | data_settings
    for name, value in settings.all_values().items():
        if name not in changeable:
            identity[f"--{name}"] = value
    return identity


def origin_of(job: Job) -> dict[str, Any]:
    """Return the fields of the run's `Origin`, completed with the defaults and choices that it hasn't stored yet."""
    settings = job.settings
    changeable = _changeable_settings(settings)
    current_defaults = {name: value for name, value in settings.defaults().items() if name not in changeable}
    completed = replace(
        settings.origin,
        defaults=current_defaults | settings.origin.defaults,
        trained_tokens=job.models.new_token_ids,
        has_towers=job.models.source.has_towers,
    )
    return asdict(completed)


def starting_weights(run_identity: dict[str, Any]) -> dict[str, str]:
    """Return the entries of a run's identity that identify weights, such as "model" and "teacher model"."""
    return {name: value for name, value in run_identity.items() if value and name.split()[-1] == "model"}


def refuse_if_different(
    saved: dict[str, Any], current: dict[str, Any], location: Path, *, reached_step: int, total_steps: int
) -> None:
    """Refuse to resume a run if its identity has changed, or if it is already beyond the step where it would now end.

    `saved` is the identity stored in `location`, which is a run folder or a checkpoint at `reached_step`. `current`
    and `total_steps` are those of the command.
    """
    changed = _changed_entries(saved, current)
    rounding_only = [name for name in changed if name.removeprefix("--") in _ROUNDING_ONLY]

    differences = []
    for name in changed:
        if name == "train data":  # Its digests would mean nothing to the user.
            differences.append("train data: its tokens differ")
        elif name == MAP_SOURCE:
            differences.append("--map: the source code of its function differs")
        elif name not in rounding_only:
            differences.append(f"{name}: was {saved[name]}, is now {current[name]}")
    if total_steps < reached_step:
        differences.append(f"steps: it has reached step {reached_step}, and would now end at step {total_steps}")

    if differences:
        only_data_differs = len(differences) == len({"train data", MAP_SOURCE}.intersection(changed))
        raise Refusal(_different_run_message(location, differences, only_data_differs))
    if rounding_only:
        notice(
            f"The following changed since the run was saved: {', '.join(rounding_only)}. Continuing anyway. The run is "
            "still the same, but its results will round differently from here on."
        )


def _changeable_settings(settings: Settings) -> set[str]:
    """Return the names of the settings that may change when the run resumes, other than the data settings."""
    changeable = {*MAY_CHANGE, *fields_of([RunArguments])} - _OWN_FIXED_SETTINGS
    changeable.update(with_rule(settings.classes, "may_change"))
    if settings.training.lr_scheduler_type in _SCHEDULERS_THAT_FOLLOW_EVALUATIONS:
        changeable -= {"eval_strategy", "eval_steps", "eval_delay"}
    return changeable


def _changed_entries(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the names of the entries in which the command's identity differs from a run's saved identity."""
    changed = []
    for name, value in current.items():
        # A setting that only one identity has was added or removed by another release, and is not a difference.
        if name not in saved:
            continue
        # A checkpoint that was pushed to the hub has its paths shortened, and its private texts hashed.
        equivalent_values = (value, with_paths_shortened(value), hashed_if_text(value))
        if saved[name] not in equivalent_values:
            changed.append(name)

    asks_for_rate_in_force = saved.get(RATE_IN_FORCE) == current["--learning_rate"]
    if asks_for_rate_in_force and "--learning_rate" in changed:
        changed.remove("--learning_rate")
    return changed


def _different_run_message(location: Path, differences: list[str], only_data_differs: bool) -> str:
    """Return the error for a run folder or checkpoint that the command can't resume, with what the user can do."""
    run_folder = location.parent if location.name.startswith("checkpoint-") else location
    settings_file = RunFolder(run_folder).settings_file()

    remedies = ["To resume that run, undo these changes."]
    if settings_file.is_file():
        remedies.append(f"You can pass its stored settings with --config {settings_file}.")
    if only_data_differs:
        remedies.append("To resume it with the train data as it is now, pass --resume_with_changed_data.")
    remedies.append("To keep that run and start another, choose a new --output_dir.")
    remedies.append("To replace it, pass --overwrite_output_dir.")

    listed_differences = "\n".join(f"  {difference}" for difference in differences)
    return f"{location} belongs to a different run:\n{listed_differences}\n{' '.join(remedies)}"
