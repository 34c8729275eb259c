"""REINFORCE leave-one-out (RLOO): sample several answers to each prompt, and reinforce those that beat the others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.core.recipe import Recipe
from recipes.data.formats.rollouts import Rollouts
from recipes.features.metrics import ScoreAnswers
from recipes.features.on_policy import OnPolicySampling
from recipes.features.reference import KLReferenceModel, load_reference
from recipes.features.rewards import (
    REWARD_DEPENDENTS,
    REWARD_HELP,
    REWARD_METRICS,
    RewardArguments,
    Rewards,
    load_reward_functions,
)
from recipes.features.samples import ShowSamples
from recipes.run.lifecycle import entry_points, run_function

if TYPE_CHECKING:
    from trl import RLOOTrainer

    from recipes.core.job import Job


def make_trainer(job: Job) -> RLOOTrainer:
    """Load the reward functions and the models, and return the RLOO trainer."""
    # TRL is imported here, and not at the top of the file, so that --help doesn't wait for it.
    from trainers.rloo import RLOORecipeTrainer

    reward_funcs = load_reward_functions(job)
    ref_model = load_reference(job)
    model = job.load_model()
    return RLOORecipeTrainer(
        model=model,
        ref_model=ref_model,
        reward_funcs=reward_funcs,
        args=job.trainer_config(),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        peft_config=job.peft_config(model),
    )


RECIPE = Recipe(
    name="rloo",
    summary=__doc__,
    config="trl:RLOOConfig",
    arguments=RewardArguments,
    format=Rollouts,
    make_trainer=make_trainer,
    hooks=(OnPolicySampling(), KLReferenceModel(), Rewards(), ShowSamples(), ScoreAnswers()),
    learning_rates=(1e-6, 1e-4),
    defaults={"num_generations_eval": 1},
    metrics=REWARD_METRICS,
    compared_by="reward",
    defining=("reward_funcs", "reward_weights"),
    dependents=REWARD_DEPENDENTS,
    in_short_help={
        **REWARD_HELP,
        "num_generations": "The number of answers sampled for each prompt (default: 2). The batch size counts "
        "answers, not prompts.",
        "beta": "How strongly the model is kept close to the reference model (default: 0.05). With 0, none is used.",
    },
    example_flags="--reward_funcs exact_match",
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
