"""Make a trainer take the same steps, whether or not the run is evaluated, stopped or resumed on the way."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer

from trainers.runtime.processes import mask_repeated_labels, preserve_random_state
from trainers.runtime.wrapping import Batch, wrap_method

# What `Trainer.get_batch_samples` returns: the micro-batches of one optimizer step, and their number of labels.
StepBatches = tuple[list[Batch], torch.Tensor | None]


def mask_repeated_rows(trainer: Trainer) -> None:
    """Remove the labels of the rows that accelerate repeats to give every process a full last batch."""

    def mask(batch: Batch) -> Batch:
        if "labels" in batch:
            batch_size = trainer.args.per_device_train_batch_size
            batch["labels"] = mask_repeated_labels(batch["labels"], batch.get("position_ids"), batch_size)
        return batch

    @wrap_method(trainer)
    def get_batch_samples(original: Callable, batches: Iterator[Batch], *args: Any) -> StepBatches:
        return original(map(mask, batches), *args)


def take_no_step_after_the_last(trainer: Trainer) -> None:
    """Stop at once when resuming from the checkpoint of the last step. Trainer would take one more."""

    @wrap_method(trainer)
    def get_batch_samples(original: Callable, *args: Any) -> StepBatches:
        if trainer.state.global_step >= trainer.state.max_steps or trainer.control.should_training_stop:
            trainer.control.should_training_stop = True
            return [], None
        return original(*args)


def keep_random_state_in_evaluation(trainer: Trainer) -> None:
    """Restore the random state after each evaluation, whose DataLoader draws a seed from it."""

    @wrap_method(trainer)
    def evaluate(original: Callable, *args: Any, **kwargs: Any) -> dict[str, float]:
        with preserve_random_state():
            return original(*args, **kwargs)


def resume_data_at_right_row(trainer: Trainer) -> None:
    """Make a resumed run continue with the row that an uninterrupted one would have read next."""

    @wrap_method(trainer)
    def get_resumed_dataloader(original: Callable, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if getattr(trainer.train_dataset, "resumes_itself", False):  # A stream is at the right row already.
            return dataloader
        # Trainer sets the epoch only after skipping batches. On several processes, that no longer reaches the sampler.
        if hasattr(dataloader, "set_epoch"):
            dataloader.set_epoch(int(trainer.state.epoch or 0))
        return original(dataloader, num_batches)


def run_model_once_before_first_step(trainer: Trainer) -> None:
    """Make the model's first forward pass one on dummy tokens, before any training or evaluation step.

    FSDP records which weights are trainable during the first pass, so that must not be a reference pass, in which the
    adapter is disabled.
    """
    has_run = False

    def run_once(model: torch.nn.Module) -> None:
        nonlocal has_run
        if has_run:
            return
        has_run = True
        with torch.no_grad(), preserve_random_state():
            model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=trainer.args.device))

    @wrap_method(trainer)
    def training_step(original: Callable, model: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        run_once(model)
        return original(model, *args, **kwargs)

    @wrap_method(trainer)
    def prediction_step(original: Callable, model: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple:
        run_once(model)
        return original(model, *args, **kwargs)
