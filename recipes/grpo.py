"""Group relative policy optimization (GRPO): sample several answers to each prompt, and reinforce the better ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.config.dependents import Dependents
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
from recipes.features.tool_loop import (
    ToolLoop,
    ToolLoopArguments,
    environment_class,
    tool_functions,
    tool_processing_class,
)
from recipes.run.lifecycle import entry_points, run_function

if TYPE_CHECKING:
    from trl import GRPOTrainer

    from recipes.core.job import Job

_ADAPTIVE_ENTROPY_SETTINGS = ("entropy_coef_min", "entropy_coef_max", "entropy_coef_delta", "entropy_target")
_IMPORTANCE_SAMPLING_SETTINGS = (
    "vllm_importance_sampling_correction",
    "vllm_importance_sampling_mode",
    "vllm_importance_sampling_clip_max",
    "vllm_importance_sampling_clip_min",
    "vllm_importance_sampling_cap",
)


@dataclass
class GRPOArguments(ToolLoopArguments, RewardArguments):
    may_change = ("log_completions_hub_repo",)


def make_trainer(job: Job) -> GRPOTrainer:
    """Load the reward functions, the models and the tools, and return the GRPO trainer."""
    # TRL is imported here, and not at the top of the file, so that --help doesn't wait for it.
    from trainers.grpo import GRPORecipeTrainer

    reward_funcs = load_reward_functions(job)
    ref_model = load_reference(job)
    model = job.load_model()
    return GRPORecipeTrainer(
        model=model,
        ref_model=ref_model,
        reward_funcs=reward_funcs,
        args=job.trainer_config(),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=tool_processing_class(job),
        peft_config=job.peft_config(model),
        tools=tool_functions(job.settings),
        environment_factory=environment_class(job.settings),
    )


RECIPE = Recipe(
    name="grpo",
    summary=__doc__,
    config="trl:GRPOConfig",
    arguments=GRPOArguments,
    format=Rollouts,
    make_trainer=make_trainer,
    hooks=(OnPolicySampling(), ToolLoop(), KLReferenceModel(), Rewards(), ShowSamples(), ScoreAnswers()),
    learning_rates=(1e-6, 1e-4),
    defaults={"num_generations_eval": 1},
    metrics=REWARD_METRICS,
    compared_by="reward",
    defining=("reward_funcs", "reward_weights"),
    losses=("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    dependents=(
        *REWARD_DEPENDENTS,
        Dependents("loss_type", ("sapo_temperature_neg", "sapo_temperature_pos"), on=("sapo",)),
        Dependents("loss_type", ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"), on=("vespo",)),
        Dependents("use_adaptive_entropy", _ADAPTIVE_ENTROPY_SETTINGS),
        Dependents("use_vllm", _IMPORTANCE_SAMPLING_SETTINGS),
    ),
    in_short_help={
        **REWARD_HELP,
        "num_generations": "The number of answers sampled for each prompt (default: 8). The batch size counts "
        "answers, not prompts.",
        "beta": "How strongly the model is kept close to the reference model (default: 0, which uses no reference).",
        "tools": "Python functions that the model may call while it answers, as FILE.py or FILE.py:NAME.",
        "environment": None,
    },
    example_flags="--reward_funcs exact_match",
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
