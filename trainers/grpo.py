"""TRL's `GRPOTrainer`, with any reference model, exact eval rewards, and an exact resume at any step."""

from trl import GRPOTrainer

from trainers.on_policy import RewardsMixin


class GRPORecipeTrainer(RewardsMixin, GRPOTrainer):
    pass
