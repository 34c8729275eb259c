"""Batching for trainers that sample answers as they train: GRPO, RLOO and distillation.

Such a trainer takes a *generation batch* of prompts, samples `num_generations` answers to each, and then trains on
those answers in several micro-batches. TRL expects its loader to repeat the generation batch once for each of them.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from datasets import Dataset
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from trainers.batching.base import Batching
from trainers.batching.samplers import EpochSampler, data_seed, generation_batch
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.wrapping import wrap_method

Row = dict[str, Any]
RowConverter = Callable[[list[Row]], list[Row]]


class GenerationBatching(Batching):
    def __init__(self, num_generations: int, to_trainer_rows: RowConverter) -> None:
        """`to_trainer_rows` turns a generation batch of a stream's records into the rows that TRL takes."""
        super().__init__()
        self.num_generations = num_generations
        self.to_trainer_rows = to_trainer_rows

    def count_steps(self, args: TrainingArguments, examples: int) -> int:
        """Return the number of optimizer steps in a run on this many prompts, and warn if some fill no batch."""
        prompts_per_batch, micro_batches = generation_batch(args)
        if examples < prompts_per_batch:
            raise Refusal(
                f"Answers are sampled for {prompts_per_batch} prompts at a time, but the train data has only "
                f"{examples}. Add rows, or lower --per_device_train_batch_size or --gradient_accumulation_steps."
            )
        generation_batches, left_over = divmod(examples, prompts_per_batch)
        if left_over:
            which = (
                "Different prompts are skipped each time."
                if args.shuffle_dataset
                else "The last prompts in the data are skipped."
            )
            notice(
                f"Each epoch skips {left_over} prompts, because they don't fill a batch of {prompts_per_batch}. {which}"
            )
        if args.max_steps > 0:
            return args.max_steps
        steps_per_epoch = math.ceil(generation_batches * micro_batches / args.gradient_accumulation_steps)
        return math.ceil(args.num_train_epochs * steps_per_epoch)

    def count_examples(self, args: TrainingArguments, steps: int) -> int:
        """Return the number of prompts in the generation batches that are fully trained after this many steps."""
        prompts_per_batch, micro_batches = generation_batch(args)
        finished_generation_batches = steps * args.gradient_accumulation_steps // micro_batches
        return finished_generation_batches * prompts_per_batch

    def set_samplers(self, trainer: Trainer, train_prompts: np.ndarray | None, eval_prompts: np.ndarray | None) -> None:
        """Patch a trainer to repeat its prompts in an order that follows from the seed and the epoch alone."""
        args = trainer.args
        if isinstance(trainer.train_dataset, IterableDataset):
            trainer.train_dataset = _RepeatedStream(trainer.train_dataset, trainer, self)

        @wrap_method(trainer)
        def _get_train_sampler(original: Callable, rows: Dataset) -> EpochSampler:
            prompts_per_batch, micro_batches = generation_batch(args)
            return EpochSampler(
                rows,
                mini_repeat_count=self.num_generations,
                batch_size=prompts_per_batch,
                repeat_count=micro_batches,
                shuffle=args.shuffle_dataset,
                seed=data_seed(args),
            )


class _RepeatedStream(IterableDataset):
    """Repeats a stream's prompts as `EpochSampler` repeats a data set's, since a stream has no sampler."""

    def __init__(self, stream: IterableDataset, trainer: Trainer, batching: GenerationBatching) -> None:
        self.stream = stream
        self.trainer = trainer
        self.batching = batching

    @property
    def resumes_itself(self) -> bool:
        """Whether the wrapped stream restores its own position when a run resumes."""
        return getattr(self.stream, "resumes_itself", False)

    def __iter__(self) -> Iterator[Row]:
        """Yield each generation batch once per micro-batch, with each prompt repeated once per sampled answer."""
        args = self.trainer.args
        prompts_per_batch, micro_batches = generation_batch(args)

        # A resumed stream starts with the generation batch that the checkpoint was in, part of which is trained.
        micro_batches_done = 0
        if self.resumes_itself:
            micro_batches_done = self.trainer.state.global_step * args.gradient_accumulation_steps % micro_batches

        records = iter(self.stream)
        while batch := list(islice(records, prompts_per_batch)):
            rows = self.batching.to_trainer_rows(batch)
            repeated_rows = [row for row in rows for _ in range(self.batching.num_generations)]
            for _ in range(micro_batches - micro_batches_done):
                yield from repeated_rows
            micro_batches_done = 0
