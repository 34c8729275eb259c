"""TRL's `DPOTrainer`, with a reference that is scored only once and eval metrics that don't depend on the batches."""

from typing import Any

import torch
from torch.nn.functional import softplus
from trl import DPOTrainer

from trainers.exact import ExactMeansMixin
from trainers.metric_names import PREFERENCE_LOSS
from trainers.reference import ReferenceTableMixin, row_bytes
from trainers.runtime.wrapping import Batch


class DPORecipeTrainer(ReferenceTableMixin, ExactMeansMixin, DPOTrainer):
    rows_per_example = 2  # A batch has all chosen answers, followed by all rejected ones.
    reference_columns = ("ref_chosen_logps", "ref_rejected_logps")

    def __init__(self, *, ignore_bias_buffers: bool = False, **kwargs: Any) -> None:
        """Build the trainer. With `ignore_bias_buffers`, DDP doesn't synchronise the model's boolean buffers."""
        super().__init__(**kwargs)
        if ignore_bias_buffers:
            # DDP can't broadcast boolean buffers, and this private attribute is the only way to exclude them.
            names = [name for name, buffer in self.model.named_buffers() if buffer.dtype == torch.bool]
            self.model._ddp_params_and_buffers_to_ignore = names

    def reference_setting(self) -> float | None:
        """Return `ld_alpha`, the one DPO setting that changes the reference's log-probabilities."""
        return self.ld_alpha

    def reference_rows(self, batch: Batch) -> list[list[bytes]]:
        """Return the bytes that identify the batch's chosen rows, and those that identify its rejected rows."""
        rows = row_bytes(batch)
        pair_count = len(rows) // 2
        return [rows[:pair_count], rows[pair_count:]]

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        """Return each pair's metrics, given the log-probability of every token of its two answers."""
        if self.ld_alpha is not None:
            scores = self._with_length_discount(scores, inputs["completion_mask"][:, 1:])
        chosen, rejected = scores.sum(dim=1).chunk(2)
        chosen_log_ratio = chosen - inputs["ref_chosen_logps"]
        rejected_log_ratio = rejected - inputs["ref_rejected_logps"]
        margins = self.beta * (chosen_log_ratio - rejected_log_ratio)
        return {
            "rewards/accuracies": margins > 0,
            "rewards/margins": margins,
            PREFERENCE_LOSS: softplus(-margins),
        }

    def _with_length_discount(self, log_probs: torch.Tensor, answer_mask: torch.Tensor) -> torch.Tensor:
        """Multiply the tokens beyond the length of a pair's shorter answer by `ld_alpha`, as LD-DPO does."""
        chosen_lengths, rejected_lengths = answer_mask.sum(dim=1).chunk(2)
        shorter_lengths = torch.minimum(chosen_lengths, rejected_lengths).repeat(2)
        is_beyond_shorter = answer_mask.cumsum(dim=1) > shorter_lengths[:, None]
        return torch.where(is_beyond_shorter, self.ld_alpha * log_probs, log_probs)
