"""TRL's `SFTTrainer`, with one more loss for --normalize_constant.

That loss sums the token losses of each example, divides the sum by the constant, and averages over the examples.
"""

from typing import Any

import torch
from trl import SFTTrainer

from trainers.exact import ItemCount, LossResult, StepRowsMixin, record_outputs
from trainers.runtime.wrapping import Batch
from trainers.tokens import normalized_loss


class SFTRecipeTrainer(StepRowsMixin, SFTTrainer):
    def __init__(self, *, normalize_constant: float | None = None, **kwargs: Any) -> None:
        self.normalize_constant = normalize_constant
        super().__init__(**kwargs)

    def count_examples(self, batch: Batch) -> int:
        """Return the number of examples in a batch, also where several are packed into one row."""
        is_packed = "attention_mask" not in batch
        if not is_packed:
            return super().count_examples(batch)
        # Each packed example starts at position 0. Padding may do so too, but it has no labels.
        example_of_token = (batch["position_ids"] == 0).flatten().cumsum(0)
        has_label = batch["labels"].flatten() != -100
        return len(example_of_token[has_label].unique())

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: ItemCount = None
    ) -> LossResult:
        """Return TRL's loss, or when training with `normalize_constant`, the mean of each example's sum over that."""
        if self.normalize_constant is None or not self.model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        # TRL's own loss is discarded. This call runs the model, and logs the entropy and the token accuracy.
        forward, outputs = record_outputs(model)
        super().compute_loss(forward, inputs, False, num_items_in_batch)
        output = outputs[0]

        examples_per_process = self.examples_in_step / self.args.world_size  # DDP averages over the processes.
        loss = normalized_loss(output.log_probs, output.label_mask, self.normalize_constant, examples_per_process)
        if num_items_in_batch is None:  # Without a token count, Trainer divides the loss by the accumulation steps.
            return loss * self.current_gradient_accumulation_steps
        return loss
