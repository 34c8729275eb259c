"""TRL's `RewardTrainer`, with eval metrics that don't depend on the batches."""

from typing import Any

import torch
from datasets import Dataset
from torch.nn.functional import softplus
from trl import RewardTrainer

from trainers.exact import ExactMeansMixin
from trainers.metric_names import PREFERENCE_LOSS
from trainers.runtime.wrapping import Batch


class RewardRecipeTrainer(ExactMeansMixin, RewardTrainer):
    rows_per_example = 2  # A batch has all chosen answers, followed by all rejected ones.

    def example_metrics(self, scores: torch.Tensor, inputs: Batch) -> dict[str, torch.Tensor]:
        """Return each pair's metrics, given the model's score of each of its two answers."""
        chosen, rejected = scores[:, 0].chunk(2)
        return {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            PREFERENCE_LOSS: softplus(rejected - chosen),
        }

    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        """Leave tokenised rows as they are. TRL would read them all to drop long ones, which are gone already."""
        if "prompt_ids" in (dataset.column_names or ()):
            return dataset
        return super()._prepare_dataset(dataset, *args)
