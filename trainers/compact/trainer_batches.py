"""Look at some batches of a trainer that is already built, to estimate what the fast path would save on them."""

import random
from typing import Any

import torch
from transformers import Trainer

from trainers.compact import positions
from trainers.compact.positions import Positions
from trainers.runtime.processes import preserve_random_state

_SAMPLING_SEED = 0


def sample_trainer_positions(trainer: Trainer) -> list[Positions]:
    """Return the positions of a seeded sample of the trainer's batches, without changing what it will train on.

    The list is empty for a stream, since reading its rows might use them up, and where a batch is not just tokens.
    """
    dataset = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
    if isinstance(dataset, torch.utils.data.IterableDataset | dict) or not hasattr(dataset, "__len__"):
        return []
    samples_answers = hasattr(trainer, "_tokenize_prompts")
    if samples_answers:
        rows_at_a_time = positions.count_prompts_sampled_together(trainer.args)
    else:
        rows_at_a_time = trainer.args.per_device_train_batch_size

    generator = random.Random(_SAMPLING_SEED)
    batches = []
    with preserve_random_state():  # A data set or a collator may draw random numbers.
        for _ in range(positions.SAMPLED_BATCHES):
            indices = generator.sample(range(len(dataset)), min(rows_at_a_time, len(dataset)))
            rows = [dataset[index] for index in indices]
            batch = _count_with_answers(trainer, rows) if samples_answers else _count_collated(trainer, rows)
            if batch is None:
                return []
            batches.append(batch)
    return batches


def _count_collated(trainer: Trainer, rows: list[Any]) -> Positions | None:
    """Return the positions of the batch that the trainer's collator makes of `rows`, or None if it isn't just text."""
    collator = trainer._get_collator_with_removed_columns(trainer.data_collator)
    batch = collator(rows)
    if "input_ids" not in batch or "pixel_values" in batch:
        return None
    return positions.count_in_collated_batch(batch, trainer.args.device)


def _count_with_answers(trainer: Trainer, rows: list[dict[str, Any]]) -> Positions | None:
    """Return the positions of a micro-batch of answers to the rows' prompts, or None if those can't be known yet."""
    has_environments = getattr(trainer, "environment_factories", None) is not None  # They add to the prompts.
    has_images = "image" in rows[0] or "images" in rows[0]
    if has_environments or has_images or not trainer.args.max_completion_length:
        return None
    prompts, *_ = trainer._tokenize_prompts([row["prompt"] for row in rows])
    multiple = trainer.pad_to_multiple_of or 1
    return positions.count_in_sampled_answers(prompts, trainer.args, trainer.args.device, multiple)
