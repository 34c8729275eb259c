"""Direct preference optimization."""

from typing import Any

import torch
from trl import DPOTrainer

from trainers.mixins import Batch
from trainers.preference import PreferenceMixin
from trainers.reference import ReferenceMixin, row_bytes


class DPORecipeTrainer(ReferenceMixin, PreferenceMixin, DPOTrainer):
    rows_per_example = 2
    head_statistics: tuple[str, ...] = ("entropy", "mean_logits", "is_top1")
    reference_columns = ("ref_chosen_logps", "ref_rejected_logps")

    def __init__(self, *, ignore_bias_buffers: bool = False, **kwargs: Any) -> None:
        if kwargs["args"].use_weighting:
            self.head_statistics += ("log_sum_sq_probs",)
        super().__init__(**kwargs)
        if ignore_bias_buffers:
            # DDP can't broadcast boolean buffers, and this private attribute is its only way to leave them out.
            names = [name for name, buffer in self.model.named_buffers() if buffer.dtype == torch.bool]
            self.model._ddp_params_and_buffers_to_ignore = names

    def reference_setting(self) -> Any:
        return self.ld_alpha

    def reference_rows(self, batch: Batch) -> list[list[bytes]]:
        rows = row_bytes(batch)
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]

    def row_scores(self, outputs: list[Any]) -> torch.Tensor:
        return outputs[0].log_probs

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        if self.ld_alpha is not None:  # tokens beyond the shorter answer's length count less
            mask = inputs["completion_mask"][:, 1:]
            shorter = torch.minimum(*mask.sum(1).chunk(2)).repeat(2)
            scores = torch.where(mask.cumsum(1) > shorter[:, None], self.ld_alpha * scores, scores)
        chosen, rejected = scores.sum(1).chunk(2)
        margins = self.beta * ((chosen - inputs["ref_chosen_logps"]) - (rejected - inputs["ref_rejected_logps"]))
        return {"rewards/accuracies": margins > 0, "rewards/margins": margins}
