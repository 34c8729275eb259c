"""Kahneman-Tversky optimization."""

import copy
from typing import Any

import torch
from trl import KTOTrainer
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference
from trl.trainer.utils import add_fused_lm_head

from trainers.mixins import Batch
from trainers.preference import PreferenceMixin
from trainers.reference import ReferenceMixin, row_bytes
from trainers.sampling import PromptGroupSampler, has_repeats


class KLCollator(DataCollatorForUnpairedPreference):
    """Each prompt also gets its neighbour's completion, for the KL estimate. TRL does that while it tokenises."""

    reaches_across = False  # to the batch's other half, where neighbours share their prompt

    def torch_call(self, examples: list[dict[str, Any]]) -> Batch:
        back = len(examples) // 2 if self.reaches_across else 1
        rows = [
            row | {"KL_completion_ids": examples[index - back]["completion_ids"]} for index, row in enumerate(examples)
        ]
        return super().torch_call(rows)


class KTORecipeTrainer(ReferenceMixin, PreferenceMixin, KTOTrainer):
    head_statistics = ("entropy", "mean_logits", "is_top1")
    reference_columns: tuple[str, ...] = ("ref_logps",)

    def finish_setup(self) -> None:
        super().finish_setup()
        add_fused_lm_head(self.language_model, outputs=("log_probs", *self.head_statistics))
        if self.calculate_KL:
            self.data_collator: Any = KLCollator(**vars(self.data_collator))
            self.reference_columns += ("ref_KL_logps",)
            self.rows_stand_alone = False

    def group_by_prompt(self, prompt_keys: Any) -> None:
        """The KL term needs another prompt's answer in the batch, and the reference table the same one each epoch."""
        super().group_by_prompt(prompt_keys)
        if self.calculate_KL:
            self.prompt_sampler.largest_part = self.args.per_device_train_batch_size // 2
            self.prompt_sampler.follows_epoch, self.data_collator.reaches_across = False, True

    def grouped_eval_order(self) -> list[int]:
        if not self.calculate_KL:
            return super().grouped_eval_order()
        sampler = PromptGroupSampler(self.eval_prompts, self.args.per_device_eval_batch_size, seed=0)
        sampler.largest_part = max(sampler.batch_size // 2, 1)
        return list(sampler)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        collator = self.data_collator
        if self.calculate_KL:
            self.data_collator = copy.copy(collator)
            self.data_collator.reaches_across = has_repeats(self.eval_prompts)
        try:
            return super().get_eval_dataloader(*args, **kwargs)
        finally:
            self.data_collator = collator

    def reference_setting(self) -> Any:
        return self.calculate_KL

    def reference_rows(self, batch: Batch) -> list[list[bytes]]:
        return [row_bytes(batch), row_bytes(batch, "KL_")] if self.calculate_KL else [row_bytes(batch)]

    def row_scores(self, outputs: list[Any]) -> torch.Tensor:
        return outputs[1 if self.calculate_KL else 0].log_probs  # the KL pass comes first

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        rewards, is_desirable = self.beta * (scores.sum(1) - inputs["ref_logps"]), inputs["label"]
        return {
            "rewards/chosen": rewards.where(is_desirable, torch.nan),
            "rewards/rejected": rewards.where(~is_desirable, torch.nan),
        }

    def eval_metrics(self, means: dict[str, float]) -> dict[str, float]:
        if len(means) < 2:  # the eval data has one label only
            return means
        return means | {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}
