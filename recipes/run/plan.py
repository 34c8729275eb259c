"""Plan a job: all that can be read, refused and settled before any weights load."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from recipes.config.command import set_library_log_level
from recipes.config.settings import Settings
from recipes.config.values import with_rule
from recipes.core.hooks import hooks_of
from recipes.core.job import Job, Metric, Models, objective_of
from recipes.core.recipe import Recipe
from recipes.data.formats.base import Format, data_seed
from recipes.data.load import Data, load_data
from recipes.data.render.template import unread_names, writes_date
from recipes.run.best import with_direction_of_best
from recipes.run.capacity import batch_tokens, fit_to_memory, longest_batch, stock_reason
from recipes.run.chaining import continue_adapter, notice_other_format, notice_other_system_prompts
from recipes.run.model_checks import (
    refuse_unexpected_weights,
    refuse_unfit_for_images,
    refuse_unpackable,
    try_generation_config,
    try_new_adapter,
    with_untrained_markers,
)
from recipes.run.split import split_of_run, without_needless_hold_out_like
from recipes.run.unshardable import refuse_unshardable
from recipes.run.vllm import refuse_unfit_for_vllm, with_vllm_length
from trainers.models.adapters import lora_config
from trainers.models.images import Processor
from trainers.models.source import KEPT_BASE, Head, ModelSource, find_model, quick_digest
from trainers.models.tokenizer import load_tokenizer
from trainers.models.towers import tower_names
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import start_heartbeat, wait_for_all

_NEED_EVAL_DATA = ("load_best_model_at_end", "metric_for_best_model", "eval_on_start", "eval_steps", "do_eval")


def plan_job(recipe: Recipe, settings: Settings) -> Job:
    """Read the configs and the data, refuse what can be refused, and settle what was left open."""
    set_library_log_level(settings.training.get_process_log_level())
    start_heartbeat()
    hooks = hooks_of(settings)
    models = _find_model(settings, recipe.head)
    is_template_open = "chat_template" not in settings.inputs and settings.origin.takes_recipes_template
    template = hooks.chat_template(settings, models) if is_template_open else None
    if template:
        settings = settings.with_picks(chat_template=template)
        models = _find_model(settings, recipe.head)
    frozen = hooks.frozen_models(settings, models)
    refuse_unexpected_weights(settings, models, frozen)
    others = [model.source for model in frozen if model.source]
    settings = _with_template_date(settings, models)
    source, skeleton = models.source, models.source.skeleton(recipe.head)
    if source.has_towers and settings.model.freeze_vision_tower:
        models = replace(models, towers=tower_names(skeleton))
    vocab_size = max(source.vocab_size, len(models.tokenizer))
    format = settings.fill(
        recipe.format,
        tokenizer=models.tokenizer,
        vocab_size=vocab_size,
        names_text="dataset_text_field" in settings.given,
        processor=Processor.of(source, models.tokenizer, settings.data.processor_kwargs),
    )
    format.check()
    refuse_unpackable(settings, format, skeleton)
    try_generation_config(models)
    max_length = _pick_max_length(settings, format, source)
    if max_length != format.max_length:
        settings, format = settings.with_picks(max_length=max_length), replace(format, max_length=max_length)
    if source.adapter:
        settings, grown_adapter = continue_adapter(settings, source, skeleton, models.new_token_ids)
        models = replace(models, grown_adapter=grown_adapter)
        adapter = (grown_adapter or source.adapter) if settings.model.use_peft else None
    else:
        adapter = lora_config(settings.model, skeleton, models.new_token_ids, models.towers)
        if adapter:
            try_new_adapter(adapter, skeleton)
    refuse_unshardable(settings, models, adapter, others)

    args = settings.training
    data = load_data(
        settings.data,
        format,
        data_seed(args),
        trains=args.do_train,
        evaluates=settings.evaluates is not False,
        finds_eval_split=settings.finds_eval_split,
        streams=settings.streams,
        workers=settings.loading.dataset_num_proc,
        split_rule=partial(split_of_run, settings),
    )
    metrics = hooks.metrics_for(settings, data, recipe.metrics)
    _check_against_data(settings, data, metrics)
    settings = without_needless_hold_out_like(settings, data.prompt_split)
    settings = with_direction_of_best(settings, metrics)
    refuse_unfit_for_images(settings, models, data)
    notice_other_format(settings, source, data.main)
    notice_other_system_prompts(settings, others, data.main)
    if data.main.counts.prompt_format == "chat":
        with_markers = with_untrained_markers(settings, models, skeleton)
        if with_markers is not models:  # an adapter with such tokens can't be switched off to give its own reference
            models, frozen = with_markers, hooks.frozen_models(settings, with_markers)
    refuse_unfit_for_vllm(settings, models)
    settings = with_vllm_length(settings, data)

    wait_for_all()  # one node may have had to tokenise, and another had it cached
    reason = "rows have images" if data.has_images else stock_reason(settings, skeleton, data.main, args.device)
    job = Job(settings, models, {model.role: model for model in frozen}, data, metrics, reason)
    if not data.train:
        return job
    steps = args.max_steps if data.train.size is None else format.count_steps(args, data.train.size)
    distinct, padded = batch_tokens(data.train, args)
    kept = [model.source or source for model in frozen if model.is_kept]
    copies = 1 + sum(model.skeleton(model.head).num_parameters() for model in kept) / skeleton.num_parameters()
    tokens = max(int((padded if reason else distinct).max()), longest_batch(data.train, args, is_padded=bool(reason)))
    checkpointing, peak_bytes = fit_to_memory(settings, skeleton, tokens, copies)
    settings = _with_intervals(settings, steps)
    return replace(job, settings=settings, steps=steps, activation_checkpointing=checkpointing, peak_bytes=peak_bytes)


def _find_model(settings: Settings, head: Head) -> Models:
    options, model = settings.loading, settings.model
    name, kept = model.model_name_or_path, Path(settings.training.output_dir, KEPT_BASE).expanduser()
    if settings.started_with and kept.is_dir() and _was_replaced(name, kept):
        name = str(kept)
    source = find_model(name, model.model_revision, options.trust_remote_code, settings.data.cache_dir)
    if settings.origin.has_towers is False and source.adapter is None:  # its checkpoints have no place for them
        source = replace(source, has_towers=False)
    vocabulary = replace(source, name=options.tokenizer_name, revision=None) if options.tokenizer_name else source
    tokenizer, new_ids = load_tokenizer(vocabulary, settings.data.chat_template, options.eos_token, options.pad_token)
    return Models(source, head, tokenizer, new_ids)


def _was_replaced(name: str, kept: Path) -> bool:
    """Whether `name` is the folder that the run's kept base came from, and no longer holds those weights."""
    folder = Path(name).expanduser().resolve()
    return (kept / "origin").read_text() == str(folder) and quick_digest(folder) != quick_digest(kept)


def _with_template_date(settings: Settings, models: Models) -> Settings:
    """Also refuses what the template has no use for."""
    for name in unread_names(models.tokenizer, settings.data.chat_template_kwargs):
        raise Refusal(f"--chat_template_kwargs: the chat template doesn't read {name}. Leave it out.")
    if writes_date(models.tokenizer):
        day = settings.data.template_date or settings.started_with.get("template_date") or settings.origin.start_date
        return settings.with_picks(template_date=day)
    if settings.given.get("template_date"):
        raise Refusal("--template_date has no effect: the chat template writes no date. Leave it out.")
    return settings


def _pick_max_length(settings: Settings, format: Format, source: ModelSource) -> int | None:
    length, positions = format.max_length, source.positions
    if length == -1:
        return min(1024, format.tokenizer.model_max_length, positions or 1024)
    if length is not None and length < 2:
        raise Refusal("--max_length must be at least 2, or -1 to have it picked.")
    if not positions or (length and length <= positions):
        return length
    if length and "max_length" in settings.given:
        raise Refusal(f"--max_length {length} is beyond the model's {positions} positions. Give at most that.")
    return positions


def _check_against_data(settings: Settings, data: Data, metrics: tuple[Metric, ...]) -> None:
    args, named = settings.training, settings.data
    if args.do_train and not data.train:
        raise Refusal("There is no train data. Name it with --dataset_name.")
    needing = list(filter(settings.inputs.get, (*with_rule(settings.classes, "needs_eval_data"), *_NEED_EVAL_DATA)))
    if not data.eval and (needing or not args.do_train):
        asked = next((name for name in (*needing, "eval_strategy") if name in settings.given), "do_train false")
        raise Refusal(f"--{asked} needs eval data. Add --eval_dataset_name, --dataset_eval_split or --eval_fraction.")
    if args.train_sampling_strategy == "group_by_prompt" and data.train and data.train.batch_keys() is None:
        raise Refusal("--train_sampling_strategy group_by_prompt needs rows with prompts that aren't packed.")
    is_named = named.eval_dataset_name or named.dataset_eval_split or (named.held_out_size and not named.eval_fold)
    if settings.evaluates is False and is_named:
        notice("the eval data is not used: that takes --do_eval")
    if settings.run.hold_out_like and data.prompt_split is None:
        notice("--hold_out_like has no effect without --eval_fraction or --eval_rows")
    objective = objective_of(metrics).name
    best = (args.metric_for_best_model or objective).removeprefix("eval_")
    known = dict.fromkeys([objective, *(metric.name for metric in metrics if metric.is_evaluated)])
    if best not in known:
        raise Refusal(f"--metric_for_best_model {best} is not measured in this run. Choose from {', '.join(known)}.")


def _with_intervals(settings: Settings, steps: int) -> Settings:
    args, picks = settings.training, {}
    interval = min(500, max(10, steps // 10))
    if args.load_best_model_at_end and args.eval_strategy == "steps":
        if "eval_strategy" in settings.given or "eval_steps" in settings.inputs:
            interval = args.eval_steps
        else:
            picks["eval_steps"] = interval
    if args.save_strategy == "steps" and "save_steps" not in settings.inputs:
        picks["save_steps"] = interval
    if args.logging_strategy == "steps" and "logging_steps" not in settings.inputs:
        picks["logging_steps"] = min(25, max(1, steps // 20))
    return settings.with_picks(**picks)
