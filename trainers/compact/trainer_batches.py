"""Look at some batches of a trainer that is already built, to estimate what the fast path would save on them."""

import copy
import random
from collections.abc import Sized
from itertools import islice

import torch
from datasets import Dataset
from transformers import Trainer

from trainers.compact import positions
from trainers.compact.positions import Positions
from trainers.runtime.processes import preserve_random_state

_SAMPLING_SEED = 0


def sample_trainer_positions(trainer: Trainer) -> list[Positions]:
    """Return the positions of a sample of the trainer's batches, or an empty list if they can't be known in advance.

    That is so for a stream, whose rows might be used up by reading them, and where a batch is not just tokens.
    """
    dataset = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
    is_indexable = isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset | dict)
    if not is_indexable or has_own_dataloader(trainer):
        return []
    try:
        with preserve_random_state():  # A sampler, a data set or a collator may draw random numbers.
            if hasattr(trainer, "_tokenize_prompts"):
                return _count_with_answers(trainer, dataset)
            return _count_collated(trainer, dataset)
    except Exception:  # A user's data set or collator may work only inside a DataLoader, which must not stop training.
        return []


def has_own_dataloader(trainer: Trainer) -> bool:
    """Return whether the user's own code makes the train batches, in a subclass or in a patch."""
    module = getattr(trainer.get_train_dataloader, "__module__", "")
    return not module.startswith(("transformers.", "trl."))


def _count_collated(trainer: Trainer, dataset: torch.utils.data.Dataset) -> list[Positions]:
    """Return the positions of some batches, as the trainer's own sampler and collator make them."""
    order = list(islice(trainer._get_train_sampler(dataset), positions.MAX_ORDERED_ROWS))
    collator = copy.deepcopy(trainer.data_collator)  # It may have a random generator of its own.
    collator = trainer._get_collator_with_removed_columns(collator)

    counts = []
    for indices in positions.evenly_spaced_batches(order, trainer.args.per_device_train_batch_size):
        batch = collator([dataset[index] for index in indices])
        if "input_ids" not in batch or "pixel_values" in batch:
            return []
        counts.append(positions.count_in_collated_batch(batch, trainer.args.device))
    return counts


def _count_with_answers(trainer: Trainer, dataset: Dataset) -> list[Positions]:
    """Return the positions of some micro-batches of answers to the data set's prompts."""
    args = trainer.args
    has_environments = getattr(trainer, "environment_factories", None) is not None  # They add to the prompts.
    has_images = "image" in dataset[0] or "images" in dataset[0]
    if has_environments or has_images or not args.max_completion_length:
        return []

    generator = random.Random(_SAMPLING_SEED)
    prompt_count = min(positions.count_prompts_sampled_together(args), len(dataset))
    counts = []
    for _ in range(positions.SAMPLED_BATCHES):
        indices = generator.sample(range(len(dataset)), prompt_count)
        prompts, *_ = trainer._tokenize_prompts([dataset[index]["prompt"] for index in indices])
        counts.append(positions.count_in_sampled_answers(prompts, args, args.device, trainer.pad_to_multiple_of or 1))
    return counts
