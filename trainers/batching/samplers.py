"""Samplers, which decide the order of the rows.

The fast path runs a prompt only once for all examples of a batch that share it. So `PromptGroupSampler` puts the
examples of a prompt into the same batch:

    the examples' prompts     a a a a a b b b c d d
    batches of 4              a a a a | b b b c | a d d

`prompt_keys` always means an array with a hash of each example's prompt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Sampler
from transformers import TrainingArguments
from trl.trainer.utils import RepeatSampler


def data_seed(args: TrainingArguments) -> int:
    """Return the seed that decides the order of the rows: --data_seed, or else --seed."""
    return args.seed if args.data_seed is None else args.data_seed


def order_grouped_by_prompt(prompt_keys: np.ndarray) -> list[int]:
    """Return the examples' indices in an order that puts all examples of a prompt directly after its first one.

    For the prompts `a b a c b` that is [0, 2, 1, 4, 3]. Examples that are grouped already keep their order.
    """
    _, first_index_of_prompt, prompt_of_example = np.unique(prompt_keys, return_index=True, return_inverse=True)
    return np.argsort(first_index_of_prompt[prompt_of_example], kind="stable").tolist()


def has_repeated_prompts(prompt_keys: np.ndarray | None) -> bool:
    """Return whether any two examples have the same prompt. If the prompts aren't known, return False."""
    return prompt_keys is not None and len(np.unique(prompt_keys)) < len(prompt_keys)


class PromptGroupSampler(Sampler[int]):
    """Yields each example once per epoch, so that examples with the same prompt share a batch where possible.

    The order depends only on the seed and the epoch, so a resumed run sees the same order.
    """

    def __init__(self, prompt_keys: np.ndarray, batch_size: int, seed: int) -> None:
        """Group the examples by `prompt_keys`, which has equal values for examples with the same prompt."""
        self.prompt_keys = prompt_keys
        self.batch_size = batch_size
        self.seed = seed
        self.epoch = 0
        self.max_examples_per_prompt = (
            batch_size  # A prompt's examples are put into batches in parts of at most this many.
        )
        self.reshuffles_each_epoch = True  # If False, every epoch has the same batches.

        sorted_by_prompt = np.argsort(prompt_keys, kind="stable")
        group_starts = np.flatnonzero(np.diff(prompt_keys[sorted_by_prompt])) + 1
        self.groups = np.split(sorted_by_prompt, group_starts)  # for each prompt, the indices of its examples

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch whose order is sampled next, unless all epochs have the same order."""
        self.epoch = epoch if self.reshuffles_each_epoch else 0

    def __len__(self) -> int:
        return len(self.prompt_keys)

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self.batches() for index in batch)

    def batches(self) -> list[list[int]]:
        """Return the example indices of each batch of this epoch.

        All batches but the last are full, so that every process gets the same number of examples.
        """
        rng = np.random.default_rng([self.seed, self.epoch])
        parts = [
            group[start : start + self.max_examples_per_prompt].tolist()
            for group in self.groups
            for start in range(0, len(group), self.max_examples_per_prompt)
        ]
        packer = _BatchPacker(self.prompt_keys, self.batch_size)
        for index in rng.permutation(len(parts)):
            packer.add(parts[index])

        full_batches, left_over = packer.finish()
        batches = [full_batches[index] for index in rng.permutation(len(full_batches))]
        if left_over:
            batches.append(left_over)
        return batches


class _BatchPacker:
    """Packs parts, which are lists of examples that have the same prompt, into batches by best-fit bin packing."""

    def __init__(self, prompt_keys: np.ndarray, batch_size: int) -> None:
        self.prompt_keys = prompt_keys
        self.batch_size = batch_size
        # A batch's room is the number of examples that it can still take.
        self.batches_by_room: dict[int, list[list[int]]] = defaultdict(list)
        # For each room, how many of its batches have each prompt. This avoids searching where all have the prompt.
        self.prompt_counts_by_room: dict[int, Counter] = defaultdict(Counter)

    def add(self, part: list[int]) -> None:
        """Put a part into the fullest batch that can take it, or into a new batch."""
        batch = self._pop_best_fit(part) + part
        room = self.batch_size - len(batch)
        self.batches_by_room[room].append(batch)
        self.prompt_counts_by_room[room].update(set(self.prompt_keys[batch]))

    def _pop_best_fit(self, part: list[int]) -> list[int]:
        """Remove and return the fullest batch that has room for the part and lacks its prompt, or [] if none does."""
        prompt = self.prompt_keys[part[0]]
        for room in range(len(part), self.batch_size):
            batches = self.batches_by_room[room]
            prompt_counts = self.prompt_counts_by_room[room]
            all_have_prompt = prompt_counts[prompt] >= len(batches)
            if all_have_prompt:
                continue
            for position in reversed(range(len(batches))):
                prompts_in_batch = self.prompt_keys[batches[position]]
                if prompt not in prompts_in_batch:
                    prompt_counts.subtract(set(prompts_in_batch))
                    return batches.pop(position)
        return []

    def finish(self) -> tuple[list[list[int]], list[int]]:
        """Return the full batches, and the examples that are left over.

        The batches that still have room are joined end to end, and divided into further full batches.
        """
        size = self.batch_size
        remaining = [index for room in range(1, size) for batch in self.batches_by_room[room] for index in batch]
        end_of_full_batches = len(remaining) // size * size
        further_batches = [remaining[start : start + size] for start in range(0, end_of_full_batches, size)]
        return self.batches_by_room[0] + further_batches, remaining[end_of_full_batches:]


class GenerationBatchSize(NamedTuple):
    prompts: int  # the prompts that all processes together answer at once
    micro_batches: int  # the micro-batches in which each process trains on those answers, over all iterations


def generation_batch(args: TrainingArguments) -> GenerationBatchSize:
    """Return the size of a generation batch, for a trainer that samples answers as it trains."""
    # The config of distillation lacks these three settings. It samples one answer per prompt, once per optimizer step.
    steps_per_generation = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    answers_per_prompt = getattr(args, "num_generations", 1)
    iterations = getattr(args, "num_iterations", 1)

    answers = args.per_device_train_batch_size * args.world_size * steps_per_generation
    return GenerationBatchSize(prompts=answers // answers_per_prompt, micro_batches=steps_per_generation * iterations)


class EpochSampler(RepeatSampler):
    """TRL's `RepeatSampler`, but it shuffles each epoch with the seed plus the epoch's number.

    TRL's sampler also resumes exactly, but in another order. A saved run must resume in the order that it began with,
    or it would see some prompts of an epoch twice and others never.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        """Return the indices in an order that depends only on the seed and the epoch."""
        if self.shuffle:
            self.generator.manual_seed(self.seed + self.epoch)
        return super().__iter__()
