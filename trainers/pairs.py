"""What the trainers on preference pairs share: equal weight for every pair, and an exact accuracy."""

from typing import Any

import torch
from trl import RewardTrainer

from trainers.base import Batch, RecipeTrainer, recording
from trainers.runtime.processes import real_rows, summed


class PairTrainer(RecipeTrainer):
    accuracy_metric: str
    margin_metric: str
    _eval_margins: list[torch.Tensor] | None = None

    def row_scores(self, output: Any) -> torch.Tensor:
        """The model output that the loss is computed from: chosen rows, then rejected rows."""
        raise NotImplementedError

    def margins(self, scores: torch.Tensor, inputs: Batch) -> torch.Tensor:
        """By how much each pair's chosen side is preferred."""
        raise NotImplementedError

    def count_rows(self, batch: Batch, at_most: int) -> int:
        return min(len(batch["input_ids"]) // 2, at_most)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        forward, outputs = recording(model)
        result = super().compute_loss(forward, inputs, return_outputs, num_items_in_batch)
        scores, pairs = self.row_scores(outputs[0]), len(inputs["input_ids"]) // 2
        if self._eval_margins is not None:
            real = real_rows(self.args.per_device_eval_batch_size)
            self._eval_margins.append(self.margins(scores.detach(), inputs)[:real].float().cpu())
        if not self.model.training or not self.step_rows:
            return result
        real = self.step_rows[0]
        if real < pairs:
            is_real = (torch.arange(2 * pairs, device=scores.device) % pairs < real)[:, None]
            scores.register_hook(lambda grad: grad * is_real)
        # Trainer averages the micro-batches' means, which overweighs the pairs of a small one.
        share = self.current_gradient_accumulation_steps * self.args.world_size / self.step_total_rows
        return result * (pairs * share) - result.detach() * ((pairs - real) * share)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._eval_margins = []
        try:
            output = super().evaluation_loop(*args, **kwargs)
            margins = torch.cat(self._eval_margins)
        finally:
            self._eval_margins = None
        wins, total, pairs = summed(torch.tensor([(margins > 0).sum(), margins.sum(), len(margins)])).tolist()
        # TRL logs the mean of these private lists, which hold one mean per batch however full it was.
        self._metrics["eval"][self.accuracy_metric] = [wins / pairs]
        self._metrics["eval"][self.margin_metric] = [total / pairs]
        return output


class RewardRecipeTrainer(PairTrainer, RewardTrainer):
    accuracy_metric, margin_metric = "accuracy", "margin"

    def _finish_setup(self) -> None:
        self.args.remove_unused_columns = False  # the rows' prompts are joined to their answers as they are read

    def row_scores(self, output: Any) -> torch.Tensor:
        return output.logits

    def margins(self, scores: torch.Tensor, inputs: Batch) -> torch.Tensor:
        chosen, rejected = scores[:, 0].chunk(2)
        return chosen - rejected
