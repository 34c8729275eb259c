"""TRL's `DistillationTrainer`, with an eval metric that doesn't depend on the batches.

TRL's eval loss is a mean of the batches' means. `eval_divergence` is the same loss, averaged over all answer tokens.
"""

from typing import Any, NamedTuple

import torch
from transformers.trainer_utils import EvalLoopOutput
from trl import DistillationTrainer

from trainers.on_policy import OnPolicyMixin
from trainers.runtime.processes import count_unrepeated_rows, sum_across_processes
from trainers.runtime.wrapping import Batch

_LOSS_INPUTS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")


class _EvalAnswer(NamedTuple):
    divergence: float  # summed over its tokens
    tokens: int
    is_truncated: bool


class DistillRecipeTrainer(OnPolicyMixin, DistillationTrainer):
    def prediction_step(
        self, model: torch.nn.Module, inputs: list[dict[str, Any]], *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, None, None]:
        """Sample answers to a batch of eval prompts, record each one's divergence, and return their mean loss."""
        with torch.no_grad():
            batch = self._prepare_inputs(inputs)
            # accelerate fills the last batch with repeated rows, which must not count.
            batch["completion_mask"][count_unrepeated_rows(self.args.per_device_eval_batch_size) :] = 0
            losses = self._loss_of_each_answer(model, batch)

        lengths = batch["completion_mask"].sum(dim=1)
        for loss, length, ids in zip(losses.tolist(), lengths.tolist(), batch["completion_ids"].tolist(), strict=True):
            if length > 0:
                is_truncated = ids[length - 1] not in self.eos_token_ids
                self._eval_answers.append(_EvalAnswer(loss * length, length, is_truncated))
        mean_loss = (losses * lengths).sum() / lengths.sum().clamp(min=1)
        return mean_loss, None, None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Evaluate, and report the divergence per token and the share of truncated answers over all processes."""
        self._eval_answers: list[_EvalAnswer] = []
        output = super().evaluation_loop(*args, **kwargs)

        answers = torch.tensor(self._eval_answers, dtype=torch.float64).view(-1, len(_EvalAnswer._fields))
        self.example_values = {"divergence": answers[:, :2]}  # each answer's sum and count, for --dump_evaluations
        divergence, tokens, truncated = sum_across_processes(answers.sum(dim=0)).tolist()
        answer_count = sum_across_processes(torch.tensor(len(answers))).item()
        # TRL logs the mean of each of these private lists.
        self._metrics["eval"]["completions/clipped_ratio"] = [truncated / answer_count]
        self._metrics["eval"]["divergence"] = [divergence / tokens]
        return output

    def _loss_of_each_answer(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Return one loss for each answer in the batch, by running the model on one row at a time."""
        losses = []
        for row in range(len(batch["prompt_ids"])):
            single_answer = {name: batch[name][row : row + 1] for name in _LOSS_INPUTS}
            losses.append(self.compute_loss(model, single_answer))
        return torch.stack(losses)
