"""Refuse training settings that contradict each other in any recipe."""

from recipes.config.given import DATA_SOURCES
from recipes.config.settings import Settings
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

NEVER_USED = {
    "do_predict": "Use `recipes generate` after training",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint, at the end of the step",
    "save_on_each_node": "The output folder must be one that all nodes share",
    "hub_always_push": "Pushes are never skipped",
    "batch_eval_metrics": "Metrics are always summed batch by batch",
}


def check_together(settings: Settings) -> None:
    args, given = settings.training, settings.given
    for name, reason in NEVER_USED.items():
        if given.get(name):
            raise Refusal(f"--{name} has no effect here. {reason}; leave the setting out.")
    if not settings.model.model_name_or_path:
        raise Refusal("Name the model with --model_name_or_path.")
    if not any(given.get(name) for name in (*DATA_SOURCES, "eval_dataset_name")):
        raise Refusal("Name the data with --dataset_name.")
    if not given.get("output_dir") and not settings.run.dry_run:
        raise Refusal("Name the run's folder with --output_dir.")
    if args.learning_rate < 0 or args.max_steps == 0:
        raise Refusal("--learning_rate and --max_steps must be above 0.")
    if "num_train_epochs" in given and args.max_steps > 0:
        notice("num_train_epochs: no effect, as max_steps is given; --max_steps -1 goes by epochs")
    if settings.run.dump_evaluations and args.world_size > 1:
        raise Refusal("--dump_evaluations takes one process. Leave it out, or the launcher.")
    if settings.run.early_stopping_patience and not args.load_best_model_at_end:
        raise Refusal("--early_stopping_patience keeps the best model. Leave --load_best_model_at_end false out.")
    if args.trackio_static_space_id and args.hub_private_repo is not False:
        raise Refusal("A static Space is public. Add --hub_private_repo false, or leave --trackio_static_space_id out.")
    if not args.do_train and (args.push_to_hub or settings.run.merge_adapter):
        raise Refusal("Without training there is nothing to push or merge. Use `recipes push` or `recipes merge`.")
    if (
        settings.data.streaming
        and args.do_train
        and not (settings.streams_train_data or settings.data.max_train_samples)
    ):
        raise Refusal("A stream's length is unknown. With --streaming give --max_steps or --max_train_samples.")
    if not settings.streams_train_data:
        return
    if args.dataloader_num_workers:
        raise Refusal("A stream is read in the main thread, to resume exactly. Leave --dataloader_num_workers out.")
    if "epoch" in (args.save_strategy, args.eval_strategy, args.logging_strategy):
        raise Refusal("A stream has no epochs. Save, evaluate and log by steps.")
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise Refusal("A stream's rows can't be grouped. Leave --train_sampling_strategy out, or --streaming.")
