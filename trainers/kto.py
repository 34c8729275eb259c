"""Kahneman-Tversky optimization."""

from typing import Any

import torch
from trl import KTOTrainer
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference
from trl.trainer.utils import add_fused_lm_head

from trainers.mixins import Batch
from trainers.preference import PreferenceMixin
from trainers.reference import ReferenceMixin, row_bytes


class KLCollator(DataCollatorForUnpairedPreference):
    """Each prompt also gets its neighbour's completion, for the KL estimate. TRL does that while it tokenises."""

    def torch_call(self, examples: list[dict[str, Any]]) -> Batch:
        rows = [
            row | {"KL_completion_ids": examples[index - 1]["completion_ids"]} for index, row in enumerate(examples)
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
