"""TRL's `KTOTrainer`, with a reference that is scored only once and eval metrics that don't depend on the batches."""

from typing import Any

import torch
from torch.nn.functional import softplus
from transformers.utils import ModelOutput
from trl import KTOTrainer
from trl.trainer.utils import add_fused_lm_head

from trainers.compact.path import unwrap_peft_model
from trainers.exact import ExactMeansMixin
from trainers.images import image_inputs
from trainers.metric_names import PREFERENCE_LOSS
from trainers.reference import ReferenceTableMixin, row_bytes
from trainers.runtime.wrapping import Batch


class KTORecipeTrainer(ReferenceTableMixin, ExactMeansMixin, KTOTrainer):
    def __init__(self, **kwargs: Any) -> None:
        """Build the trainer, and give the model a fused LM head that computes what KTO's loss and metrics need."""
        super().__init__(**kwargs)
        self.reference_columns = ("ref_logps", "ref_KL_logps") if self.calculate_KL else ("ref_logps",)
        # With `is_top1` among the outputs, the token accuracy needs no forward pass of its own.
        add_fused_lm_head(unwrap_peft_model(self.model), outputs=("log_probs", "entropy", "mean_logits", "is_top1"))

    def compute_ref_log_probs(self, model: torch.nn.Module, inputs: Batch) -> tuple[torch.Tensor, ...]:
        """Score a batch with the reference model, including its images. TRL would pass only the tokens."""

        def forward_with_images(input_ids: torch.Tensor, **kwargs: Any) -> ModelOutput:
            prefix = "KL_" if input_ids is inputs.get("KL_input_ids") else ""
            return model(input_ids=input_ids, **kwargs, **image_inputs(inputs, prefix))

        return super().compute_ref_log_probs(forward_with_images, inputs)

    def reference_setting(self) -> bool:
        """Return whether the loss has a KL term, for which the reference scores a second set of rows."""
        return self.calculate_KL

    def reference_rows(self, batch: Batch) -> list[list[bytes]]:
        """Return the bytes that identify the batch's rows and, if the loss has a KL term, those of its KL rows."""
        if self.calculate_KL:
            return [row_bytes(batch), row_bytes(batch, "KL_")]
        return [row_bytes(batch)]

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        """Return each row's metrics, given the log-probability of every token of its answer."""
        rewards = self.beta * (scores.sum(dim=1) - inputs["ref_logps"])
        is_desirable = inputs["label"]
        return {
            "rewards/chosen": torch.where(is_desirable, rewards, torch.nan),
            "rewards/rejected": torch.where(is_desirable, torch.nan, rewards),
            PREFERENCE_LOSS: softplus(torch.where(is_desirable, -rewards, rewards)),
        }

    def eval_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Add the margin between the mean rewards of good and of bad answers, if the eval data has both."""
        if "rewards/chosen" in means and "rewards/rejected" in means:
            return means | {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}
        return means
