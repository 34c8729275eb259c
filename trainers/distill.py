"""On-policy distillation."""

from collections.abc import Iterable
from typing import Any

import torch
from trl import DistillationTrainer

from trainers.compact.path import CompactPath
from trainers.rollouts import RolloutMixin
from trainers.runtime.processes import real_rows, summed


class DistillRecipeTrainer(RolloutMixin, DistillationTrainer):
    def __init__(self, *, model: Any, teacher_model: Any, **kwargs: Any) -> None:
        # Sizes of one family may pad their embeddings differently, beyond the last token.
        size = model.config.get_text_config().vocab_size
        if teacher_model.config.get_text_config().vocab_size > size:
            teacher_model.resize_token_embeddings(size)
        self._eval_sums = torch.zeros(4, dtype=torch.float64)  # the divergence, tokens, cut answers, answers
        super().__init__(model=model, teacher_model=teacher_model, **kwargs)

    def frozen_models(self) -> Iterable[torch.nn.Module]:
        return self.teacher_models.values()

    def new_path(self, model: Any, autocast: bool) -> CompactPath:
        return CompactPath(model, (), autocast, left_padded=True)

    def prediction_step(self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._decide_compact(model)
        with torch.no_grad(), self.compacted():
            batch = self._prepare_inputs(inputs)
            batch["completion_mask"][real_rows(self.args.per_device_eval_batch_size) :] = 0
            loss = self.compute_loss(model, batch)
        lengths = batch["completion_mask"].sum(1).tolist()
        last_ids = [
            ids[length - 1] for ids, length in zip(batch["completion_ids"].tolist(), lengths, strict=True) if length
        ]
        cut = sum(token not in self.eos_token_ids for token in last_ids)
        self._eval_sums += torch.tensor([float(loss) * sum(lengths), sum(lengths), cut, len(last_ids)])
        return loss, None, None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The loss is a mean of batch means. The divergence is the same over all tokens."""
        self._eval_sums.zero_()
        output = super().evaluation_loop(*args, **kwargs)
        divergence, tokens, cut, answers = summed(self._eval_sums).tolist()
        self._metrics["eval"]["completions/clipped_ratio"] = [cut / answers]
        self._metrics["eval"]["divergence"] = [divergence / tokens]
        return output
