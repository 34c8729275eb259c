"""Refuse combinations of training settings that can't work in any recipe."""

from recipes.config.given import DATA_SOURCES
from recipes.config.settings import Settings
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

# Settings of `TrainingArguments` that a run has no use for, each with the reason.
NEVER_USED = {
    "do_predict": "To write a model's answers to a file, use `recipes generate` after training.",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint, at the end of the current step.",
    "save_on_each_node": "The output folder must be on a file system that all nodes share.",
    "hub_always_push": "A push is never skipped anyway.",
    "batch_eval_metrics": "Eval metrics are always summed batch by batch.",
}


def check_together(settings: Settings) -> None:
    """Raise `Refusal` for the first problem among the settings that all recipes share."""
    for name, reason in NEVER_USED.items():
        if settings.given.get(name):
            raise Refusal(f"--{name} has no effect in finetune-recipes, so remove it. {reason}")
    _check_required_settings(settings)
    _check_training_and_evaluation(settings)
    _check_streaming(settings)


def _check_required_settings(settings: Settings) -> None:
    """Refuse a run that lacks a model, data or an output folder. A dry run needs no folder."""
    if not settings.model.model_name_or_path:
        raise Refusal("No model was given. Name one with --model_name_or_path.")
    if not any(settings.given.get(name) for name in (*DATA_SOURCES, "eval_dataset_name")):
        raise Refusal("No data was given. Name it with --dataset_name.")
    if not settings.given.get("output_dir") and not settings.run.dry_run:
        raise Refusal("No output folder was given. Name one with --output_dir.")


def _check_training_and_evaluation(settings: Settings) -> None:
    """Refuse training, evaluation and publishing flags that conflict. Warn if --num_train_epochs is ignored."""
    args = settings.training
    if args.learning_rate < 0 or args.max_steps == 0:
        raise Refusal("--learning_rate and --max_steps must be above 0.")
    if "num_train_epochs" in settings.given and args.max_steps > 0:
        notice(
            "--num_train_epochs has no effect, because --max_steps is set. Training runs for --max_steps steps. To "
            "count epochs instead, pass --max_steps -1."
        )
    if settings.run.dump_evaluations and args.world_size > 1:
        raise Refusal(
            "--dump_evaluations works only with one process. Remove it, or run without a launcher such as accelerate "
            "or torchrun."
        )
    if settings.run.early_stopping_patience and not args.load_best_model_at_end:
        raise Refusal("--early_stopping_patience always keeps the best model. Remove --load_best_model_at_end false.")
    if args.trackio_static_space_id and args.hub_private_repo is not False:
        raise Refusal(
            "--trackio_static_space_id would make your logs public, as a static Space can't be private. To allow "
            "that, pass --hub_private_repo false. Otherwise remove the flag."
        )
    if not args.do_train and (args.push_to_hub or settings.run.merge_adapter):
        raise Refusal(
            "This run doesn't train, so it has no model to push or merge. For an existing run, use `recipes push` or "
            "`recipes merge`."
        )


def _check_streaming(settings: Settings) -> None:
    """Refuse settings that don't work with --streaming."""
    args = settings.training
    if not settings.data.streaming:
        return
    if not settings.streams_train_data:
        if args.do_train and not settings.data.max_train_samples:
            raise Refusal("--streaming needs --max_steps or --max_train_samples, since a stream's length is unknown.")
        return

    if args.dataloader_num_workers:
        raise Refusal(
            "--dataloader_num_workers can't be used with --streaming, because a stream must be read in the main "
            "process to resume exactly. Remove it."
        )
    if "epoch" in (args.save_strategy, args.eval_strategy, args.logging_strategy):
        raise Refusal(
            "A stream has no epochs. With --streaming, use steps for --save_strategy, --eval_strategy and "
            "--logging_strategy."
        )
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise Refusal("A stream's rows can't be grouped. Remove either --train_sampling_strategy or --streaming.")
