"""Reward modelling: train a model to give each prompt's chosen answer a higher score than its rejected one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.core.metrics import LOSS, PREFERENCE_LOSS, Metric
from recipes.core.recipe import Recipe
from recipes.data.formats.pairs import ScoredPairs
from recipes.features.prompt_length import PromptArguments
from recipes.run.lifecycle import entry_points, run_function
from trainers.models.heads import SCORE_HEAD

if TYPE_CHECKING:
    from trl import RewardTrainer

    from recipes.core.job import Job


def make_trainer(job: Job) -> RewardTrainer:
    """Load the model with its score head, and return the reward trainer."""
    # TRL is imported here, and not at the top of the file, so that --help doesn't wait for it.
    from trainers.reward import RewardRecipeTrainer

    model = job.load_model()
    return RewardRecipeTrainer(
        model=model,
        args=job.trainer_config(),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        peft_config=job.peft_config(model),
    )


RECIPE = Recipe(
    name="reward",
    summary=__doc__,
    config="trl:RewardConfig",
    arguments=PromptArguments,
    format=ScoredPairs,
    head=SCORE_HEAD,
    make_trainer=make_trainer,
    learning_rates=(1e-5, 1e-4),
    metrics=(Metric("accuracy", "curve"), Metric("margin"), LOSS, PREFERENCE_LOSS),
    compared_by=PREFERENCE_LOSS.name,
    in_short_help={
        "max_prompt_length": None,
        "center_rewards_coefficient": "The weight of an additional loss term that keeps the scores near zero.",
    },
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
