"""The usual batching: each example is one row of a batch, once in each epoch."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from datasets import Dataset
from transformers import Trainer, TrainingArguments

from trainers.batching.samplers import PromptGroupSampler, data_seed, has_repeated_prompts, order_grouped_by_prompt
from trainers.runtime.errors import Refusal
from trainers.runtime.wrapping import wrap_method


class Batching:
    def __init__(self, groups_by_prompt: bool = False) -> None:
        """With `groups_by_prompt`, train examples that have the same prompt share a batch."""
        self.groups_by_prompt = groups_by_prompt

    def count_steps(self, args: TrainingArguments, examples: int) -> int:
        """Return the number of optimizer steps in a whole run on this many train examples."""
        batches = examples / (args.per_device_train_batch_size * args.world_size)
        batches = math.floor(batches) if args.dataloader_drop_last else math.ceil(batches)
        if batches == 0:
            raise Refusal(
                f"The {examples} train examples don't fill one batch, so --dataloader_drop_last would drop them all. "
                "Remove that flag."
            )
        if args.max_steps > 0:
            return args.max_steps
        steps_per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
        return math.ceil(args.num_train_epochs * steps_per_epoch)

    def count_examples(self, args: TrainingArguments, steps: int) -> int:
        """Return how many train examples a run has finished with after this many optimizer steps."""
        return steps * args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size

    def set_samplers(self, trainer: Trainer, train_prompts: np.ndarray | None, eval_prompts: np.ndarray | None) -> None:
        """Patch the order in which a trainer reads its rows, so that the fast path can run a shared prompt once.

        The arrays have a hash of each row's prompt. They are None where rows can't be reordered, as in a stream.
        """
        args = trainer.args
        trainer.train_prompts = train_prompts  # `ReferenceTableMixin` groups the rows that it scores by these.

        if self.groups_by_prompt and train_prompts is not None:

            @wrap_method(trainer)
            def _get_train_sampler(original: Callable, *_: object) -> PromptGroupSampler:
                return self._group_sampler(train_prompts, args.per_device_train_batch_size, data_seed(args))

        @wrap_method(trainer)
        def _get_eval_sampler(original: Callable, rows: Dataset) -> Iterable[int]:
            # `trainer.evaluate` may be called with other rows, whose prompts aren't known.
            if eval_prompts is not None and has_repeated_prompts(eval_prompts) and len(rows) == len(eval_prompts):
                return self._eval_order(eval_prompts, args.per_device_eval_batch_size)
            return original(rows)

    def _group_sampler(self, prompts: np.ndarray, batch_size: int, seed: int) -> PromptGroupSampler:
        """Return the sampler that batches examples with the same prompt together. `prompts` has each one's key."""
        return PromptGroupSampler(prompts, batch_size, seed)

    def _eval_order(self, prompts: np.ndarray, batch_size: int) -> list[int]:
        """Return the eval examples' indices, ordered so that examples with the same prompt are neighbours."""
        return order_grouped_by_prompt(prompts)
