"""From a job to its trainer. Whatever the recipe's factory returns gets the run's rows, speed and callbacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import ProcessorMixin, Trainer, TrainerCallback, get_scheduler

from callbacks.metric import MetricCallback
from recipes.core.hooks import hooks_of
from recipes.core.job import Job
from recipes.core.recipe import Recipe
from recipes.data.render.tools import with_tool_place
from recipes.inference.record import uses_tools, write_record
from recipes.run.best import KeepBest
from recipes.run.evaluations import EvaluationDump
from recipes.run.vllm import loading_into_vllm
from trainers.image_features import encode_images_once
from trainers.images import collate_images
from trainers.models.towers import copy_processor
from trainers.repairs import repair_loop, repair_model, repair_saving
from trainers.runtime.errors import Refusal
from trainers.runtime.wrapping import around
from trainers.speed import Compaction


def make_trainer(recipe: Recipe, job: Job) -> Trainer:
    settings, data = job.settings, job.data
    callbacks = hooks_of(settings).callbacks(job)
    try:
        with loading_into_vllm(job):
            trainer = recipe.make_trainer(job)
        _try_optimizer_settings(trainer, max(job.steps, 1))
    except (ValueError, NotImplementedError, ImportError) as error:  # how the libraries refuse settings
        raise Refusal(str(error)) from error
    repair_model(trainer, job.loaded_adapter)
    job.loaded_adapter.clear()
    if data.main.size is None:  # it was built with a placeholder for the stream
        trainer.train_dataset = data.main.dataset
    data.main.format.feed(trainer, *(split.batch_keys() if split else None for split in (data.train, data.eval)))
    _feed_images(trainer, job)
    trainer.compact = getattr(trainer, "compact", None)
    if not job.stock_reason and not trainer.compact:
        Compaction(trainer, is_required=settings.run.compact == "on", corrects_positions=True).start()
    repair_loop(trainer)
    _record_with_each_save(trainer, job)
    if settings.training.load_best_model_at_end:
        callbacks.append(KeepBest(settings.run.early_stopping_patience))
    if isinstance(data.train, TrainerCallback):  # a split that follows the epoch
        callbacks.append(data.train)
    if settings.run.dump_evaluations and data.eval:
        callbacks.append(EvaluationDump(trainer, settings.run.dump_evaluations, data.eval.row_prompt_ids()))
    for callback in (*callbacks, *job.callbacks):
        if isinstance(callback, MetricCallback):
            callback.attach(trainer)
        else:
            trainer.add_callback(callback)
    return trainer


def _feed_images(trainer: Trainer, job: Job) -> None:
    format, is_stream = job.data.main.format, job.data.main.size is None
    if format.processor is None or format.image_refusal or not (job.data.has_images or is_stream):
        return
    wrapped = (model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None)
    models = list(map(trainer.accelerator.unwrap_model, wrapped))
    if format.answers_per_row:
        collate_images(trainer, format.processor)
    if isinstance(trainer.processing_class, ProcessorMixin):
        trainer.callback_handler.processing_class = job.models.tokenizer
    if job.data.has_images and job.settings.model.freeze_vision_tower:
        for model in models:
            encode_images_once(model)


def _record_with_each_save(trainer: Trainer, job: Job) -> None:
    """So that the commands can use whatever the trainer saves."""
    frozen = {
        role: (source, source.identity()) for role, source in job.frozen_sources.items() if trainer.args.should_save
    }

    def write(folder: Path) -> None:
        write_record(folder, job.settings, job.models.source, job.data.main, frozen)
        copy_processor(job.models.source, folder)
        if job.data.main.format.processor:
            job.data.main.format.processor.save_settings(folder)

    repair_saving(trainer, after_saving=write)

    @around(trainer)
    def _save(stock: Callable, *args: Any, **kwargs: Any) -> None:
        """With the template that the rows were written in. A stream may show only now that it has tools."""
        own, tokenizer = trainer.processing_class, job.models.tokenizer
        if tokenizer.chat_template and uses_tools(job.models.source, job.data.main):
            trainer.processing_class = with_tool_place(tokenizer)
        elif isinstance(own, ProcessorMixin):  # whose files are copied, with those of its video processor
            trainer.processing_class = tokenizer
        try:
            stock(*args, **kwargs)
        finally:
            trainer.processing_class = own


def _try_optimizer_settings(trainer: Trainer, steps: int) -> None:
    """Trainer would find fault with these only once training starts, and the run folder has changed."""
    args = trainer.args
    trainer.get_optimizer_cls_and_kwargs(args, trainer.model)
    try:
        optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
        get_scheduler(args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs)
    except (ValueError, TypeError) as error:
        raise Refusal(f"--lr_scheduler_type and --lr_scheduler_kwargs don't fit: {error}") from error
