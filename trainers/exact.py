"""Mixins that make a loss, and the eval metrics, exact means over the examples.

TRL averages the means of micro-batches. The examples of a small micro-batch then weigh more than the others, and so do
the examples that accelerate repeats to fill an epoch's last batch.

    micro-batches      TRL's loss                          the exact loss
    [a, b, c], [d]     ((a + b + c) / 3 + d / 1) / 2       (a + b + c + d) / 4
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput

from trainers.runtime.processes import count_unrepeated_rows, sum_across_processes
from trainers.runtime.wrapping import Batch

# The types of `Trainer.compute_loss`: its `num_items_in_batch`, and its result without and with `return_outputs`.
ItemCount: TypeAlias = torch.Tensor | int | None
LossResult: TypeAlias = torch.Tensor | tuple[torch.Tensor, ModelOutput]


class StepRowsMixin(Trainer):
    """Counts the examples in each optimizer step, leaving out those that accelerate repeats to fill a batch."""

    rows_per_example = 1  # A preference pair has two: a batch holds all chosen rows, and then all rejected rows.
    # The number of examples in each of this step's micro-batches that isn't finished, starting with the current one.
    examples_per_micro_batch: tuple[int, ...] = ()
    examples_in_step = 0  # in all micro-batches of all processes

    def count_examples(self, batch: Batch) -> int:
        """Return the number of examples in the batch that has just been loaded, not counting repeats."""
        examples = len(batch["input_ids"]) // self.rows_per_example
        return min(examples, count_unrepeated_rows(self.args.per_device_train_batch_size))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], ItemCount]:
        """Load the micro-batches of the next optimizer step as Trainer does, and count their examples."""

        def counted_batches() -> Iterator[Batch]:
            # Each batch is counted as it is loaded, because accelerate only tells whether the latest one has repeats.
            for batch in epoch_iterator:
                self.examples_per_micro_batch += (self.count_examples(batch),)
                yield batch

        self.examples_per_micro_batch = ()
        batches_and_item_count = super().get_batch_samples(counted_batches(), num_batches, device)
        self.examples_in_step = int(sum_across_processes(torch.tensor(sum(self.examples_per_micro_batch))))
        return batches_and_item_count

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Train on one micro-batch, and then remove its count, so that the next micro-batch's count comes first."""
        loss = super().training_step(*args, **kwargs)
        self.examples_per_micro_batch = self.examples_per_micro_batch[1:]
        return loss


class ExactMeansMixin(StepRowsMixin):
    """Gives each example of a step the same weight, and makes eval metrics independent of the batch size.

    It is for a TRL trainer whose loss is a mean over examples. A subclass implements `example_metrics`.
    """

    # During an evaluation, each metric's values for the examples of each batch so far. At other times, None.
    _eval_metric_batches: dict[str, list[torch.Tensor]] | None = None

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        """Return each example's value of every metric that is to be exact, with NaN where a metric doesn't apply.

        `scores` has the log-probabilities of each row's tokens, or for a reward model, each row's score.
        """
        raise NotImplementedError(f"{type(self).__name__} uses ExactMeansMixin, so it must implement example_metrics.")

    def eval_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the metrics to log, given the means of `example_metrics` over the eval set. Override it to add any."""
        return means

    def compute_loss(
        self, model: torch.nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: ItemCount = None
    ) -> LossResult:
        """Return TRL's loss, reweighted in training. During an evaluation, also record each example's metrics."""
        forward, outputs = record_outputs(model)
        loss = super().compute_loss(forward, inputs, return_outputs, num_items_in_batch)
        output = outputs[-1]
        scores = output.log_probs if "log_probs" in output else output.logits

        if self._eval_metric_batches is not None:
            real_examples = count_unrepeated_rows(self.args.per_device_eval_batch_size)
            for name, values in self.example_metrics(scores.detach(), inputs).items():
                self._eval_metric_batches.setdefault(name, []).append(values[:real_examples].float().cpu())

        is_training_step = self.model.training and self.examples_per_micro_batch
        if not is_training_step:
            return loss
        return self._weigh_examples_equally(loss, scores)

    def _weigh_examples_equally(self, mean_loss: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Scale a micro-batch's mean loss so that each example of the step has the same weight, and repeats have none.

        `scores` is the model's output from which the loss was computed, with one row for each row of the batch.
        """
        examples = len(scores) // self.rows_per_example
        real_examples = self.examples_per_micro_batch[0]
        repeats = examples - real_examples
        if repeats > 0:
            is_real_row = torch.arange(len(scores), device=scores.device) % examples < real_examples
            scores.register_hook(lambda gradient: gradient * is_real_row[:, None])

        # The numerator cancels Trainer's division by the accumulation steps, and the average over the processes.
        example_weight = self.current_gradient_accumulation_steps * self.args.world_size / self.examples_in_step
        # The first term gives each example that weight in the gradient, where the hook has zeroed the repeats. They
        # are still in its value. The detached term takes them out of the logged loss, and changes no gradient.
        return mean_loss * (examples * example_weight) - mean_loss.detach() * (repeats * example_weight)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Evaluate as TRL does, and then replace its means of batch means with means over all examples."""
        self._eval_metric_batches = {}
        try:
            output = super().evaluation_loop(*args, **kwargs)
            example_values = {name: torch.cat(batches) for name, batches in self._eval_metric_batches.items()}
        finally:
            self._eval_metric_batches = None
        self.example_values = example_values  # for --dump_evaluations

        # TRL logs the mean of each of these private lists, which have one mean per batch, however full that batch was.
        for name, value in self.eval_metrics(_means_over_processes(example_values)).items():
            self._metrics["eval"][name] = [value]
        return output


def _means_over_processes(values_by_name: dict[str, torch.Tensor]) -> dict[str, float]:
    """Return each metric's mean over the values of all processes, ignoring NaN. Omit a metric that has only NaN."""
    means = {}
    for name, values in values_by_name.items():
        own_total_and_count = torch.tensor([values.nansum(), (~values.isnan()).sum()])
        total, count = sum_across_processes(own_total_and_count).tolist()
        if count:
            means[name] = total / count
    return means


def record_outputs(model: torch.nn.Module) -> tuple[Callable[..., ModelOutput], list[ModelOutput]]:
    """Return a function that calls the model, and a list to which that function appends each of the model's outputs.

    Passing the function to TRL's `compute_loss` in place of the model gives access to the outputs behind the loss.
    """
    outputs: list[ModelOutput] = []

    def forward(**kwargs: Any) -> ModelOutput:
        output = model(**kwargs)
        outputs.append(output)
        return output

    return forward, outputs
