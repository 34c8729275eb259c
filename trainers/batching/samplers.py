"""The order of the rows. The examples of a prompt share a batch, where the compact path runs that prompt once.

prompts     a a a a a b b b c d d        batches of 4     a a a a | b b b c | a d d
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler
from transformers import TrainingArguments
from trl.trainer.utils import RepeatSampler


def data_seed(args: TrainingArguments) -> int:
    """Return the seed that decides the order of the rows: --data_seed, or else --seed."""
    return args.seed if args.data_seed is None else args.data_seed


def side_by_side(prompt_keys: np.ndarray) -> list[int]:
    """The order in which each prompt's examples follow its first one. Where they do already, nothing moves."""
    _, first, prompt = np.unique(prompt_keys, return_index=True, return_inverse=True)
    return np.argsort(first[prompt], kind="stable").tolist()


def has_repeats(prompt_keys: np.ndarray | None) -> bool:
    return prompt_keys is not None and len(np.unique(prompt_keys)) < len(prompt_keys)


class PromptGroupSampler(Sampler[int]):
    """Each example once an epoch, in an order that follows from the seed and the epoch alone."""

    def __init__(self, prompt_keys: np.ndarray, batch_size: int, seed: int) -> None:
        order = np.argsort(prompt_keys, kind="stable")
        self.groups = np.split(order, np.flatnonzero(np.diff(prompt_keys[order])) + 1)
        self.prompt_keys, self.batch_size, self.seed, self.epoch = prompt_keys, batch_size, seed, 0
        self.largest_part = batch_size  # of one prompt's examples in a batch
        self.follows_epoch = True

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch if self.follows_epoch else 0

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self.batches() for index in batch)

    def batches(self) -> list[list[int]]:
        """All are full but the last, so that every process gets as many examples."""
        draw, size, step = np.random.default_rng([self.seed, self.epoch]), self.batch_size, self.largest_part
        parts = [group[start : start + step].tolist() for group in self.groups for start in range(0, len(group), step)]
        by_room: dict[int, list[list[int]]] = defaultdict(list)
        holding: dict[int, Counter] = defaultdict(Counter)  # by room, the number of batches that have each prompt
        for index in draw.permutation(len(parts)):
            part = parts[index]
            prompt = self.prompt_keys[part[0]]
            # The tightest fit, in a batch that has no other part of this prompt.
            fitting = (
                (room, place)
                for room in range(len(part), size)
                if holding[room][prompt] < len(by_room[room])
                for place in reversed(range(len(by_room[room])))
                if prompt not in self.prompt_keys[by_room[room][place]]
            )
            room, place = next(fitting, (0, 0))
            batch = by_room[room].pop(place) if room else []
            holding[room].subtract(set(self.prompt_keys[batch]))
            batch = batch + part
            holding[size - len(batch)].update(set(self.prompt_keys[batch]))
            by_room[size - len(batch)].append(batch)
        rest = [index for room in range(1, size) for batch in by_room[room] for index in batch]
        whole = len(rest) // size * size
        full = by_room[0] + [rest[start : start + size] for start in range(0, whole, size)]
        return [full[index] for index in draw.permutation(len(full))] + ([rest[whole:]] if rest[whole:] else [])


def generation_batch(args: TrainingArguments) -> tuple[int, int]:
    """Where a trainer samples: the prompts that all processes answer at once, and the micro-batches that these give."""
    micro_batches = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    answers = args.per_device_train_batch_size * args.world_size * micro_batches
    return answers // getattr(args, "num_generations", 1), micro_batches * getattr(args, "num_iterations", 1)


class EpochSampler(RepeatSampler):
    """Shuffle each epoch with the seed plus the epoch's number.

    TRL's sampler also resumes exactly, but in another order. A stored run must go on in the order that it began with,
    or it would see some prompts of an epoch twice and others never.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(self.seed + self.epoch)
        return super().__iter__()
