"""Reward modelling."""

from typing import Any

import torch
from trl import RewardTrainer

from trainers.mixins import Batch
from trainers.preference import PreferenceMixin


class RewardRecipeTrainer(PreferenceMixin, RewardTrainer):
    rows_per_example = 2

    def row_scores(self, outputs: list[Any]) -> torch.Tensor:
        return outputs[0].logits

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        chosen, rejected = scores[:, 0].chunk(2)
        return {"accuracy": chosen > rejected, "margin": chosen - rejected}
