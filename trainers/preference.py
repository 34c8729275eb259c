"""For trainers whose loss is a mean over examples: equal weight for each example, and exact eval metrics."""

from typing import Any

import torch

from trainers.mixins import Batch, TokenBatchMixin, recording
from trainers.runtime.processes import real_rows, summed


class PreferenceMixin(TokenBatchMixin):
    rows_per_example = 1  # a pair has two: a batch holds the chosen rows, then the rejected ones
    _eval_values: dict[str, list[torch.Tensor]] | None = None

    def row_scores(self, outputs: list[Any]) -> torch.Tensor:
        """Of the model's outputs in one call of the loss, the tensor that the gradient flows through."""
        raise NotImplementedError

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        """Each example's value of the metrics that are to be exact, and NaN where one doesn't apply to it."""
        raise NotImplementedError

    def eval_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given their means over the whole eval set."""
        return means

    def count_rows(self, batch: Batch, at_most: int) -> int:
        return min(len(batch["input_ids"]) // self.rows_per_example, at_most)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        forward, outputs = recording(model)
        loss = super().compute_loss(forward, inputs, return_outputs, num_items_in_batch)
        scores = self.row_scores(outputs)
        if self._eval_values is not None:
            real = real_rows(self.args.per_device_eval_batch_size)
            for name, values in self.example_metrics(scores.detach(), inputs).items():
                self._eval_values.setdefault(name, []).append(values[:real].float().cpu())
        if not self.model.training or not self.step_rows:
            return loss
        examples, real = len(scores) // self.rows_per_example, self.step_rows[0]
        if real < examples:  # the rest are repeats that fill an epoch's last batch
            is_real = torch.arange(len(scores), device=scores.device) % examples < real
            scores.register_hook(lambda grad: grad * is_real[:, None])
        # Trainer averages the micro-batches' means, which overweighs the examples of a small one.
        weight = self.current_gradient_accumulation_steps * self.args.world_size / self.step_total_rows
        # The first term gives each example that weight in the gradient, where the hook has zeroed the repeats. They
        # are still in its value. The detached term takes them out of the logged loss, and changes no gradient.
        return loss * (examples * weight) - loss.detach() * ((examples - real) * weight)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._eval_values = {}
        try:
            output = super().evaluation_loop(*args, **kwargs)
            collected = {name: torch.cat(values) for name, values in self._eval_values.items()}
        finally:
            self._eval_values = None
        means = {}
        for name, values in collected.items():
            total, count = summed(torch.tensor([values.nansum(), (~values.isnan()).sum()])).tolist()
            if count:
                means[name] = total / count
        # TRL logs the mean of these private lists, which hold one mean per batch however full it was.
        self._metrics["eval"].update({name: [value] for name, value in self.eval_metrics(means).items()})
        return output
