"""Plan a job: read the models' configs and the data, refuse what can't work, and choose what the user left open.

No weights are loaded here, so a mistake shows within seconds, and before the output folder has changed.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel, TrainerCallback

from recipes.config.command import set_library_log_level
from recipes.config.settings import Settings
from recipes.config.values import with_rule
from recipes.core.hooks import Hooks
from recipes.core.job import Job
from recipes.core.metrics import Metric, objective_of
from recipes.core.models import Models
from recipes.core.recipe import Recipe
from recipes.data.formats.base import Format
from recipes.data.load import Data, load_data
from recipes.data.splits.base import Split
from recipes.run.best import with_greater_is_better
from recipes.run.capacity import plan_memory, positions_in_largest_batch, why_run_has_no_fast_path
from recipes.run.chaining import notice_other_system_prompts, notice_other_task
from recipes.run.model_checks import (
    refuse_unexpected_weights,
    refuse_unfit_for_images,
    refuse_unpackable,
    refuse_unusable_generation_config,
    with_untrained_chat_tokens,
)
from recipes.run.plan_models import find_frozen_models, find_trained_model, plan_adapter, with_template_date
from recipes.run.split import split_of_run, without_needless_hold_out_like
from recipes.run.unshardable import refuse_unshardable
from recipes.run.vllm import refuse_unfit_for_vllm, with_vllm_length
from recipes.task.record import Task
from recipes.task.writing import task_of_run
from trainers.batching.samplers import data_seed
from trainers.models.images import Processor
from trainers.models.towers import tower_names
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import start_heartbeat, wait_for_all

# The libraries' settings that need eval data. This package's own have the rule "needs_eval_data".
_NEED_EVAL_DATA = ("load_best_model_at_end", "metric_for_best_model", "eval_on_start", "eval_steps", "do_eval")
_AUTOMATIC_MAX_LENGTH = 1024  # the most that --max_length -1 chooses, as in transformers' run_clm.py


def plan_job(recipe: Recipe, settings: Settings, callbacks: Sequence[TrainerCallback] = ()) -> Job:
    """Return the job for these settings. `callbacks` are the user's own, for the trainer."""
    set_library_log_level(settings.training.get_process_log_level())
    start_heartbeat()
    hooks = recipe.hooks_for(settings.own)

    # The models: their configs and the tokenizer.
    settings, models = find_trained_model(settings, recipe.head, hooks)
    frozen = find_frozen_models(settings, models, hooks)
    refuse_unexpected_weights(settings, models, frozen)
    frozen_sources = [model.source for model in frozen if model.source]
    settings = with_template_date(settings, models)
    skeleton = models.source.skeleton(recipe.head)  # the model's layers, without their weights
    if models.source.has_towers and settings.model.freeze_vision_tower:
        models = replace(models, towers=tower_names(skeleton))

    # How rows become tokens.
    format = _make_format(recipe, settings, models)
    refuse_unpackable(settings, format, skeleton)
    refuse_unusable_generation_config(models)
    max_length = _choose_max_length(settings, format, models.source.positions)
    if max_length != format.max_length:
        settings = settings.with_chosen(max_length=max_length)
        format = replace(format, max_length=max_length)

    # The adapter.
    settings, models, adapter = plan_adapter(settings, models, skeleton)
    refuse_unshardable(settings, models, adapter, frozen_sources)

    # The data, and the metrics that it allows.
    data = _load_data(settings, format)
    _check_that_data_is_complete(settings, data)
    for hook in hooks:
        settings = settings.with_chosen(**hook.choose_settings(settings, models, data))
    metrics = _list_metrics(recipe, settings, data, hooks)
    settings = without_needless_hold_out_like(settings, data.prompt_split)
    settings = with_greater_is_better(settings, metrics)

    # Whether the data and the models suit each other.
    refuse_unfit_for_images(settings, models, data)
    if format.has_prompts:
        task = task_of_run(settings, models.source, data)
        _refuse_classifier_with_one_label(task)
        notice_other_task(settings, models.source, task)
        notice_other_system_prompts(task, frozen_sources)
    if data.main.counts.prompt_format == "chat":
        with_new_tokens = with_untrained_chat_tokens(settings, models, skeleton)
        if with_new_tokens is not models:
            # An adapter that trains new tokens can't be disabled to give the reference, so that is decided again.
            models = with_new_tokens
            frozen = find_frozen_models(settings, models, hooks)
    refuse_unfit_for_vllm(settings, models)
    settings = with_vllm_length(settings, data)
    wait_for_all()  # One node may have had to tokenise the data, while another had it cached.

    job = Job(
        settings=settings,
        hooks=hooks,
        models=models,
        frozen_models={model.role: model for model in frozen},
        data=data,
        metrics=metrics,
        why_no_fast_path=_why_no_fast_path(settings, skeleton, data),
        defining=recipe.defining,
        callbacks=callbacks,
    )
    if data.train:
        job = _with_schedule(job, data.train)
        job = _with_memory_plan(job, data.train, skeleton)
    return job


def _make_format(recipe: Recipe, settings: Settings, models: Models) -> Format:
    """Return the recipe's row format for this model and these settings. Refuse settings that it rejects."""
    format = settings.fill_dataclass(
        recipe.format,
        tokenizer=models.tokenizer,
        vocab_size=max(models.source.vocab_size, len(models.tokenizer)),
        text_field_is_given="dataset_text_field" in settings.given,
        processor=Processor.for_model(models.source, models.tokenizer, settings.data.processor_kwargs),
    )
    format.check()
    return format


def _choose_max_length(settings: Settings, format: Format, context_length: int | None) -> int | None:
    """Return --max_length limited to the model's context length. None means that there is no limit."""
    max_length = format.max_length
    if max_length == -1:
        return min(_AUTOMATIC_MAX_LENGTH, format.tokenizer.model_max_length, context_length or _AUTOMATIC_MAX_LENGTH)
    if max_length is not None and max_length < 2:
        raise Refusal("--max_length must be at least 2, or -1 to choose it automatically.")
    if not context_length:
        return max_length
    if max_length is None:
        return context_length
    if max_length > context_length and "max_length" in settings.given:
        raise Refusal(
            f"--max_length {max_length} exceeds the model's context length of {context_length} tokens. Lower it."
        )
    return min(max_length, context_length)


def _load_data(settings: Settings, format: Format) -> Data:
    return load_data(
        settings.data,
        format,
        data_seed(settings.training),
        trains=settings.training.do_train,
        evaluates=settings.evaluates is not False,
        finds_eval_split=settings.finds_eval_split,
        streams=settings.streams_train_data,
        workers=settings.loading.dataset_num_proc,
        split_rule=partial(split_of_run, settings),
    )


def _check_that_data_is_complete(settings: Settings, data: Data) -> None:
    """Refuse settings that need data which the run doesn't have, and mention data settings that have no effect."""
    args = settings.training
    if args.do_train and not data.train:
        raise Refusal("There is no train data. Name it with --dataset_name.")
    if not data.eval:
        _refuse_settings_that_need_eval_data(settings)
    if args.train_sampling_strategy == "group_by_prompt" and data.train and data.train.batch_keys() is None:
        raise Refusal("--train_sampling_strategy group_by_prompt needs rows that have prompts and aren't packed.")

    data_args = settings.data
    holds_rows_out = data_args.held_out_size and not data_args.eval_fold
    names_eval_data = data_args.eval_dataset_name or data_args.dataset_eval_split or holds_rows_out
    if names_eval_data and settings.evaluates is False:
        notice(
            "The eval data is not used. The run continues without evaluating. Pass --do_eval to evaluate on that data."
        )
    if settings.run.hold_out_like and data.prompt_split is None:
        notice(
            "--hold_out_like has no effect without --eval_fraction or --eval_rows. Continuing without holding out rows."
        )


def _refuse_classifier_with_one_label(task: Task) -> None:
    if task.label_column and len(task.labels or ()) < 2:
        raise Refusal(
            f"A classifier needs at least two labels, but --label_column {task.label_column} has only "
            f"{', '.join(task.labels or ()) or 'empty cells'}. Check the column's name, or add rows with other labels."
        )


def _refuse_settings_that_need_eval_data(settings: Settings) -> None:
    """Refuse the settings that need eval data. This is called for a run that has none."""
    candidates = (*with_rule(settings.classes, "needs_eval_data"), *_NEED_EVAL_DATA)
    in_use = [name for name in candidates if settings.given_or_chosen.get(name)]
    if settings.training.do_train and not in_use:
        return
    # The message names a flag that the user gave, and not a default that follows from it.
    given = [name for name in (*in_use, "eval_strategy") if name in settings.given]
    flag = given[0] if given else "do_train false"
    raise Refusal(f"--{flag} needs eval data. Add --eval_dataset_name, --dataset_eval_split or --eval_fraction.")


def _list_metrics(recipe: Recipe, settings: Settings, data: Data, hooks: Sequence[Hooks]) -> tuple[Metric, ...]:
    """Return the metrics that the run reports, and refuse a --metric_for_best_model that isn't among them."""
    metrics = recipe.metrics
    for hook in hooks:
        metrics = hook.metrics_for(settings, data, metrics)

    objective = objective_of(metrics).name
    evaluated = dict.fromkeys([objective, *(metric.name for metric in metrics if metric.is_evaluated)])
    best = (settings.training.metric_for_best_model or objective).removeprefix("eval_")
    if best not in evaluated:
        raise Refusal(
            f"--metric_for_best_model {best} is not measured in this run. Choose from {', '.join(evaluated)}."
        )
    return metrics


def _why_no_fast_path(settings: Settings, skeleton: PreTrainedModel, data: Data) -> str | None:
    """Return why this run can't use the fast path (--compact), or None. `skeleton` is the model without weights."""
    if data.has_images:
        return "rows have images"
    return why_run_has_no_fast_path(settings, skeleton, data.main)


def _with_schedule(job: Job, train: Split) -> Job:
    """Return the job with its number of steps, and with intervals for saving and logging that suit that number."""
    settings = job.settings
    args = settings.training
    # A stream has no known size, so it needs --max_steps.
    steps = args.max_steps if train.size is None else job.batching.count_steps(args, train.size)

    chosen = {}
    save_interval = min(500, max(10, steps // 10))
    if args.load_best_model_at_end and args.eval_strategy == "steps":  # Saving and evaluating must then coincide.
        if "eval_strategy" in settings.given or "eval_steps" in settings.given_or_chosen:
            save_interval = args.eval_steps
        else:
            chosen["eval_steps"] = save_interval
    if args.save_strategy == "steps" and "save_steps" not in settings.given_or_chosen:
        chosen["save_steps"] = save_interval
    if args.logging_strategy == "steps" and "logging_steps" not in settings.given_or_chosen:
        chosen["logging_steps"] = min(25, max(1, steps // 20))
    return replace(job, settings=settings.with_chosen(**chosen), steps=steps)


def _with_memory_plan(job: Job, train: Split, skeleton: PreTrainedModel) -> Job:
    """Return the job with its estimated memory, and with activation checkpointing if it wouldn't fit otherwise."""
    kept_sources = [job.frozen_sources[role] for role, frozen in job.frozen_models.items() if frozen.is_kept]
    frozen_parameters = sum(source.skeleton(source.head).num_parameters() for source in kept_sources)
    model_copies = 1 + frozen_parameters / skeleton.num_parameters()

    # Both paths are planned now, since the free memory can only be measured before the weights take their part of it.
    largest_batch = positions_in_largest_batch(job.settings, skeleton, train)
    without_fast_path = plan_memory(job.settings, skeleton, largest_batch.unmodified, model_copies)
    if job.why_no_fast_path:
        return replace(job, memory=without_fast_path, memory_without_fast_path=without_fast_path)
    with_fast_path = plan_memory(job.settings, skeleton, largest_batch.fast_path, model_copies)
    return replace(job, memory=with_fast_path, memory_without_fast_path=without_fast_path)
