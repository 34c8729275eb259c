"""The settings of a recipe whose model answers prompts as it trains, and of one that gets rewards for that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

from recipes.config.dependents import Dependents
from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.hooks import SYNC_DEPENDENTS, AnswerArguments, ReferenceArguments, scoring_of
from recipes.core.job import FrozenModel, Job, Metric, Models
from recipes.data.formats.rollouts import stored_question
from recipes.data.load import Data
from recipes.data.tools import load_tools
from recipes.evaluation import scorers
from recipes.evaluation.rewards import reward_functions
from trainers.models.generation_config import all_end_token_ids, read_generation_config
from trainers.on_policy import IDLE_GROUPS
from trainers.runtime.errors import Refusal

_SERVER = ("vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port")
_COLOCATED = (
    "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size",
    "vllm_max_model_length",
)  # fmt: skip
_VLLM = ("vllm_mode", *_SERVER, *_COLOCATED)
ON_POLICY_DEPENDENTS = (
    Dependents("use_vllm", (*_VLLM, "vllm_structured_outputs_regex")),
    Dependents("vllm_mode", _SERVER, on=("server",)),
    Dependents("vllm_mode", _COLOCATED, on=("colocate",)),
    Dependents("log_completions", ("num_completions_to_print", "log_unique_prompts")),
)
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
    "reward_weights": "One for each of those (1).",
    "max_completion_length": "The most tokens in an answer (512).",
    "temperature": "For sampling (1).",
}


@dataclass
class OnPolicyArguments(AnswerArguments):
    max_length: int | None = setting(None, "Leave out prompts that exceed this with the longest answer.")
    max_prompt_length: int | None = setting(None, "Leave out longer prompts.", "positive")

    positive: ClassVar[tuple[str, ...]] = ("max_completion_length", "temperature")
    may_change: ClassVar[tuple[str, ...]] = (
        "log_completions",
        "num_completions_to_print",
        "log_unique_prompts",
        *_VLLM,
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        if any(name in given for name in _SERVER):
            shared = shared | {"vllm_mode": "server"}
        in_order = given.get("streaming") and given.get("shuffle_dataset") is False
        return shared | {"shuffle_buffer_size": 1} if in_order else shared

    def runs_tools(self, settings: Settings) -> bool:
        return False

    def check(self, settings: Settings) -> None:
        super().check(settings)
        args = settings.training
        if args.max_completion_length is None:
            raise Refusal("--max_completion_length must be a number.")
        if load_tools(settings.data.tools).functions and not self.runs_tools(settings):
            raise Refusal(
                "This recipe's trainer in TRL runs no tools. Use grpo, or give --tools their schemas as JSON."
            )
        if settings.given.get("max_tool_calling_iterations") is not None and not self.runs_tools(settings):
            raise Refusal("--max_tool_calling_iterations has no effect: no tools are run. Leave it out.")
        if "stop_strings" in (args.generation_kwargs or {}) and not args.use_vllm:
            raise Refusal(
                "--generation_kwargs: TRL can't sample with stop_strings. Leave it out; answers end at the model's "
                "end token, or at --max_completion_length."
            )
        if args.use_vllm and not settings.run.dry_run and not find_spec("vllm"):
            raise Refusal("--use_vllm needs the extra vllm. Run `pip install -e '.[vllm]'`, or leave the setting out.")
        if args.use_vllm and not settings.run.dry_run and args.device.type == "cpu":
            raise Refusal("vLLM needs a GPU. Leave --use_vllm out.")

    def inexact_resume(self, settings: Settings) -> str | None:
        if settings.training.use_vllm or getattr(settings.training, "use_transformers_continuous_batching", False):
            return "the generation engine's random state isn't saved"
        return super().inexact_resume(settings)


@dataclass
class RewardArguments(OnPolicyArguments, ReferenceArguments):
    # They may change, as `identity` compares the functions themselves.
    reward_funcs: list[str] | None = setting(None, f"What scores the answers: {scorers.HELP}", "may_change")

    positive: ClassVar[tuple[str, ...]] = (
        "num_generations_eval",
        "num_iterations",
        "steps_per_generation",
        "generation_batch_size",
    )
    may_change: ClassVar[tuple[str, ...]] = ("num_generations_eval", "log_multimodal")

    def other_rewards(self) -> list[str]:
        """The names of those that the trainer gets otherwise than by `load_rewards`."""
        return []

    def check(self, settings: Settings) -> None:
        super().check(settings)
        args = settings.training
        if not (self.reward_funcs or self.other_rewards()):
            raise Refusal(f"Name what scores the answers with --reward_funcs: {scorers.HELP}")
        if args.reward_weights is not None and len(args.reward_weights) != len(self.reward_funcs or ()):
            raise Refusal("--reward_weights takes one number for each of --reward_funcs.")
        if args.per_device_eval_batch_size * args.world_size % args.num_generations_eval:
            raise Refusal(
                "--per_device_eval_batch_size, over all processes, must be a multiple of --num_generations_eval."
            )
        if args.use_transformers_continuous_batching and (args.bf16 or args.fp16) and not args.use_vllm:
            raise Refusal(
                "Continuous batching would leave the trained weights in half precision, where small updates vanish. "
                "Leave --use_transformers_continuous_batching out, or give --dtype float32."
            )

    def frozen_models(self, settings: Settings, models: Models) -> list[FrozenModel]:
        names = filter(scorers.names_a_model, self.reward_funcs or ())
        judges = [FrozenModel(f"reward_{number}", models.find(name)) for number, name in enumerate(names, 1)]
        return super().frozen_models(settings, models) + judges

    def needs_reference_at_each_step(self, settings: Settings) -> bool:
        return settings.training.beta != 0

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        scoring = self._scoring(settings, data)
        scoring.check(self.other_rewards(), self.runs_tools(settings))
        names = [f"rewards/{name}/mean" for name in (*(one.name for one in scoring.scorers), *self.other_rewards())]
        weights = settings.training.reward_weights or [1.0] * len(scoring.scorers)
        weights = [*weights, *[1.0] * len(self.other_rewards())]
        # A function with a negative weight is a penalty, which training lowers.
        each = [
            Metric(name, "table" if len(names) > 1 else "never", higher_is_better=weight >= 0)
            for name, weight in zip(names, weights, strict=True)
        ]
        return super().metrics_for(settings, data, (*own, *each))

    def identity(self, job: Job) -> dict[str, Any]:
        found = self._scoring(job.settings, job.data).scorers
        return {
            "reward functions": ", ".join(scorer.identity() for scorer in found),
            "modules that they import": ", ".join(scorer.imports() for scorer in found),
        }

    def load_rewards(self, job: Job) -> list[Callable]:
        """TRL's `reward_funcs`."""
        end_ids = all_end_token_ids(read_generation_config(job.models.source), job.models.tokenizer)
        return reward_functions(self._scoring(job.settings, job.data).scorers, job.models.tokenizer, end_ids)

    def _scoring(self, settings: Settings, data: Data) -> scorers.Scoring:
        questions = list(map(stored_question, data.main.sample()))
        return scoring_of("reward_funcs", settings, data, questions, settings.training.max_completion_length)
