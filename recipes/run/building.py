"""Build a job's trainer: call the recipe's factory, then patch its result and add the run's callbacks."""

import torch
from transformers import Trainer, TrainerCallback, get_scheduler

from callbacks.perplexity import PerplexityCallback
from recipes.core.job import Job
from recipes.core.recipe import Recipe
from recipes.data.splits.windowed import WindowedSplit
from recipes.run.best import SaveBestAndStopEarly
from recipes.run.evaluations import EvaluationDump
from recipes.run.patches import create_trainer, patch_trainer
from trainers.batching.epochs import AnnounceEpoch
from trainers.models.heads import LM_HEAD
from trainers.runtime.errors import Refusal


def load_trainer(recipe: Recipe, job: Job) -> Trainer:
    """Load the weights, and return the trainer, ready to train. Nothing is written to the output folder."""
    # The recipe's callbacks come first, so that a scorer that can't be loaded fails before the weights are loaded.
    recipe_callbacks = [callback for hooks in job.hooks for callback in hooks.callbacks(job)]
    try:
        trainer = create_trainer(recipe, job)
        _try_optimizer_settings(trainer, max(job.steps, 1))
    except (ValueError, NotImplementedError, ImportError) as error:  # how the libraries reject settings
        raise Refusal(str(error)) from error

    callbacks = [*_token_metrics(job), *recipe_callbacks, *_callbacks_for_settings(trainer, job), *job.callbacks]
    patch_trainer(trainer, job, callbacks)
    return trainer


def _token_metrics(job: Job) -> list[TrainerCallback]:
    """Return the callback for perplexity and token accuracy, if the eval rows have answers whose tokens are scored."""
    if job.models.head is LM_HEAD and not job.data.main.format.model_writes_answers:
        return [PerplexityCallback(sets_direction=False)]  # `plan_job` has set --greater_is_better already.
    return []


def _callbacks_for_settings(trainer: Trainer, job: Job) -> list[TrainerCallback]:
    """Return the callbacks for keeping the best model, a corpus's windows and --dump_evaluations, where needed."""
    settings = job.settings
    callbacks: list[TrainerCallback] = []
    if settings.training.load_best_model_at_end:
        callbacks.append(SaveBestAndStopEarly(settings.run.early_stopping_patience, job.metrics))
    if isinstance(job.data.train, WindowedSplit):  # It draws other windows of its documents in each epoch.
        callbacks.append(AnnounceEpoch(job.data.train.start_epoch))
    if settings.run.dump_evaluations and job.data.eval:
        callbacks.append(EvaluationDump(trainer, settings.run.dump_evaluations, job.data.eval.row_prompt_hashes()))
    return callbacks


def _try_optimizer_settings(trainer: Trainer, steps: int) -> None:
    """Check the optimizer's and the scheduler's settings. Trainer would do so only after the folder has changed."""
    args = trainer.args
    trainer.get_optimizer_cls_and_kwargs(args, trainer.model)
    try:
        dummy_optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
        warmup_steps = args.get_warmup_steps(steps)
        get_scheduler(args.lr_scheduler_type, dummy_optimizer, warmup_steps, steps, args.lr_scheduler_kwargs)
    except (ValueError, TypeError) as error:
        raise Refusal(f"--lr_scheduler_kwargs are not valid for this --lr_scheduler_type: {error}") from error
