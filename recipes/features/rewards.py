"""`--reward_funcs`: the scorers from whose rewards grpo and rloo learn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from recipes.config.dependents import Dependents
from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.hooks import Hooks
from recipes.core.metrics import Metric
from recipes.core.models import FrozenModel, Models
from recipes.data.formats.rollouts import stored_question
from recipes.features.metrics import load_scorers
from recipes.features.on_policy import MAX_COMPLETION_LENGTH_HELP, ON_POLICY_DEPENDENTS, OnPolicyArguments
from recipes.features.reference import SYNC_DEPENDENTS, ReferenceArguments
from recipes.features.tool_loop import environment_reward_names, runs_tools
from recipes.scoring.settings import SCORER_CHOICES
from trainers.metric_names import IDLE_GROUPS
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.core.job import Job
    from recipes.data.load import Data
    from recipes.scoring.scorers import Scoring

REWARD_DEPENDENTS = (
    *ON_POLICY_DEPENDENTS,
    SYNC_DEPENDENTS,
    Dependents("beta", ("ref_model_name_or_path", "sync_ref_model")),
)
REWARD_METRICS = (
    Metric("reward", "curve", replaces_loss=True),
    Metric(IDLE_GROUPS, "log", higher_is_better=False, is_evaluated=False),
    Metric("completions/clipped_ratio", higher_is_better=False),
    Metric("completions/mean_length"),
    Metric("kl", "log", higher_is_better=False, is_evaluated=False),
)
REWARD_HELP = {
    "reward_funcs": None,
    "reward_weights": "One weight for each of --reward_funcs (default: 1 for each).",
    "max_completion_length": MAX_COMPLETION_LENGTH_HELP,
    "temperature": "The sampling temperature (default: 1).",
}


@dataclass
class RewardArguments(OnPolicyArguments, ReferenceArguments):
    # The names may change when a run resumes, because `Rewards.identity` compares the functions' code instead.
    reward_funcs: list[str] | None = setting(
        None, f"The scorers that give each answer its reward: {SCORER_CHOICES}", "may_change"
    )

    positive: ClassVar[tuple[str, ...]] = (
        "num_generations_eval",
        "num_iterations",
        "steps_per_generation",
        "generation_batch_size",
    )
    may_change: ClassVar[tuple[str, ...]] = ("num_generations_eval", "log_multimodal")

    @property
    def scorer_names(self) -> list[str]:
        """Return the names of all scorers in use, including those of --reward_funcs."""
        return [*super().scorer_names, *(self.reward_funcs or [])]

    def check(self, settings: Settings) -> None:
        """Refuse eval batches that would split a prompt's answers, and continuous batching in mixed precision."""
        super().check(settings)
        args = settings.training
        if args.per_device_eval_batch_size * args.world_size % args.num_generations_eval:
            raise Refusal(
                "--per_device_eval_batch_size times the number of processes must be a multiple of "
                "--num_generations_eval."
            )
        if args.use_transformers_continuous_batching and (args.bf16 or args.fp16) and not args.use_vllm:
            raise Refusal(
                "Continuous batching would convert the trained weights to half precision, where small updates are "
                "lost. Remove --use_transformers_continuous_batching, or pass --dtype float32."
            )


class Rewards(Hooks):
    settings_group = RewardArguments

    def check(self, settings: Settings) -> None:
        """Refuse a run without a reward, and --reward_weights that don't match --reward_funcs in number."""
        names = settings.own.reward_funcs or []
        if not (names or environment_reward_names(settings)):
            raise Refusal(f"No reward was given. Pass --reward_funcs with one or more scorers: {SCORER_CHOICES}")
        weights = settings.training.reward_weights
        if weights is not None and len(weights) != len(names):
            raise Refusal("--reward_weights must have one number for each of --reward_funcs.")

    def frozen_models(self, settings: Settings, models: Models) -> list[FrozenModel]:
        """Return the reward models that --reward_funcs names, with the roles reward_1, reward_2 and so on."""
        from recipes.scoring.scorers import names_a_model

        reward_models = [name for name in settings.own.reward_funcs or [] if names_a_model(name)]
        return [FrozenModel(f"reward_{number}", models.find(name)) for number, name in enumerate(reward_models, 1)]

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        """Add the mean of each reward."""
        scoring = _load_reward_scorers(settings, data)
        environment_rewards = environment_reward_names(settings)
        scoring.check(environment_rewards, runs_tools(settings))

        names = [scorer.name for scorer in scoring.scorers]
        weights = dict(zip(names, settings.training.reward_weights or [1.0] * len(names), strict=True))
        weights |= dict.fromkeys(environment_rewards, 1.0)

        added = []
        for name, weight in weights.items():
            is_only_reward = len(weights) == 1  # The metric `reward` shows it already.
            is_penalty = weight < 0
            added.append(Metric(f"rewards/{name}/mean", "never" if is_only_reward else "table", not is_penalty))
        return (*own, *added)

    def identity(self, job: Job) -> dict[str, Any]:
        """Return what identifies the reward functions and their imports, which must be unchanged to resume."""
        scorers = _load_reward_scorers(job.settings, job.data).scorers
        return {
            "reward functions": ", ".join(scorer.identity() for scorer in scorers),
            "modules that they import": ", ".join(scorer.imports() for scorer in scorers),
        }


def load_reward_functions(job: Job) -> list[Callable]:
    """Return the scorers of --reward_funcs as the functions that TRL's trainers take."""
    from recipes.scoring.rewards import reward_functions
    from trainers.models.generation_config import all_end_token_ids, read_generation_config

    tokenizer = job.models.tokenizer
    end_token_ids = all_end_token_ids(read_generation_config(job.models.source), tokenizer)
    scorers = _load_reward_scorers(job.settings, job.data).scorers
    return reward_functions(scorers, tokenizer, end_token_ids)


def _load_reward_scorers(settings: Settings, data: Data) -> Scoring:
    """Load the scorers with a sample of the train prompts, on which they are tried before training starts."""
    questions = [stored_question(record) for record in data.main.sample()]
    names = settings.own.reward_funcs or []
    return load_scorers("--reward_funcs", names, questions, settings.training.max_completion_length, settings, data)
