"""TRL's `RLOOTrainer`, with any reference model, exact eval rewards, and an exact resume at any step."""

from trl import RLOOTrainer

from trainers.on_policy import RewardsMixin


class RLOORecipeTrainer(RewardsMixin, RLOOTrainer):
    pass
