"""Batching for the KTO loss, which estimates a KL term by pairing each prompt with another row's answer.

The estimate is only right if the two rows have different prompts, so a batch must never be all about one prompt.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from transformers import Trainer
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

from trainers.batching.base import Batching
from trainers.batching.samplers import PromptGroupSampler, has_repeated_prompts
from trainers.runtime.wrapping import Batch, wrap_method


class KTOBatching(Batching):
    def set_samplers(self, trainer: Trainer, train_prompts: np.ndarray | None, eval_prompts: np.ndarray | None) -> None:
        """Also give the trainer a collator that adds the mismatched answers, unless it has one of the user's own."""
        super().set_samplers(trainer, train_prompts, eval_prompts)
        if type(trainer.data_collator) is not DataCollatorForUnpairedPreference:
            return
        # The mismatched pairs depend on the batch, so the reference must score the very batches of training.
        trainer.train_prompts = None

        train_collator = _KLCollator(**vars(trainer.data_collator))
        train_collator.neighbours_share_prompts = self.groups_by_prompt
        trainer.data_collator = train_collator

        @wrap_method(trainer)
        def get_eval_dataloader(original: Callable, *args: Any, **kwargs: Any) -> DataLoader:
            eval_collator = copy.copy(train_collator)
            eval_collator.neighbours_share_prompts = has_repeated_prompts(eval_prompts)
            trainer.data_collator = eval_collator
            try:
                return original(*args, **kwargs)
            finally:
                trainer.data_collator = train_collator

    def _group_sampler(self, prompts: np.ndarray, batch_size: int, seed: int) -> PromptGroupSampler:
        """Return a sampler whose batches mix prompts, and are the same in every epoch."""
        sampler = super()._group_sampler(prompts, batch_size, seed)
        sampler.max_examples_per_prompt = max(batch_size // 2, 1)  # One prompt fills at most half of a batch.
        sampler.reshuffles_each_epoch = False  # Every epoch has the batches that the reference has scored.
        return sampler

    def _eval_order(self, prompts: np.ndarray, batch_size: int) -> list[int]:
        """Return the eval examples' indices, batched by prompt in the same way as the train examples."""
        return list(self._group_sampler(prompts, batch_size, seed=0))


class _KLCollator(DataCollatorForUnpairedPreference):
    """Adds another row's answer to each row, as `KL_completion_ids`.

    TRL does that while it tokenises the data, a step that is skipped for rows that have their tokens already.
    """

    neighbours_share_prompts = False  # The other row is then half a batch away, instead of the previous one.

    def torch_call(self, examples: list[dict[str, Any]]) -> Batch:
        """Collate the examples, after giving each one another example's answer for KTO's KL estimate."""
        distance = len(examples) // 2 if self.neighbours_share_prompts else 1
        rows = []
        for index, example in enumerate(examples):
            other_answer = examples[index - distance]["completion_ids"]
            rows.append(example | {"KL_completion_ids": other_answer})
        return super().torch_call(rows)
