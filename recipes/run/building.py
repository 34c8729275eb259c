"""From a job to its trainer, with the recipe's callbacks."""

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, get_scheduler

from callbacks.metric import MetricCallback
from recipes.hooks import hooks_of
from recipes.job import Job
from recipes.recipe import Recipe
from recipes.run.progress import BriefProgress
from trainers.compact.support import report_unsupported
from trainers.mixins import RunMixin, TokenBatchMixin, with_run_mixin
from trainers.runtime.errors import Refusal


def make_trainer(recipe: Recipe, job: Job) -> RunMixin:
    callbacks = hooks_of(job.settings).callbacks(job)
    try:
        trainer = with_run_mixin(recipe.make_trainer(job))
        _try_optimizer_settings(trainer, max(job.steps, 1))
    except (ValueError, NotImplementedError, ImportError) as error:  # how the libraries refuse settings
        raise Refusal(str(error)) from error
    if job.data.main.size is None:  # it was built with the stream's stand-in
        trainer.train_dataset = job.data.main.dataset
    if job.is_compact and not isinstance(trainer, TokenBatchMixin):
        report_unsupported(f"{type(trainer).__name__} has no TokenBatchMixin", job.settings.run.compact)
    if isinstance(job.data.train, TrainerCallback):  # a split that follows the epoch
        callbacks.append(job.data.train)
    for callback in callbacks:
        if isinstance(callback, MetricCallback):
            callback.attach(trainer)
        else:
            trainer.add_callback(callback)
    return trainer


def make_quiet_trainer(recipe: Recipe, job: Job) -> RunMixin:
    trainer = make_trainer(recipe, job)
    trainer.writes_model_card = False  # TRL would write its own over the run's at each checkpoint
    trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else ProgressCallback)
    trainer.add_callback(BriefProgress(job))
    return trainer


def _try_optimizer_settings(trainer: Trainer, steps: int) -> None:
    """Trainer would find fault with these only once training starts, and the run folder has changed."""
    args = trainer.args
    trainer.get_optimizer_cls_and_kwargs(args, trainer.model)
    try:
        stand_in = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
        get_scheduler(args.lr_scheduler_type, stand_in, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs)
    except (ValueError, TypeError) as error:
        raise Refusal(f"--lr_scheduler_type and --lr_scheduler_kwargs don't fit: {error}") from error
