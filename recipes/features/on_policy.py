"""The settings of a recipe whose model samples answers to the prompts as it trains: grpo, rloo and distill."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

from recipes.config.dependents import Dependents
from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.hooks import Hooks
from recipes.data.tools import load_tools
from recipes.features.metrics import MetricsArguments
from recipes.features.tool_loop import runs_tools
from trainers.runtime.errors import Refusal

_VLLM_SERVER_SETTINGS = (
    "vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port"
)  # fmt: skip
_VLLM_COLOCATE_SETTINGS = (
    "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size",
    "vllm_max_model_length",
)  # fmt: skip
_VLLM_SETTINGS = ("vllm_mode", *_VLLM_SERVER_SETTINGS, *_VLLM_COLOCATE_SETTINGS)
_LOGGING_SETTINGS = ("num_completions_to_print", "log_unique_prompts")

ON_POLICY_DEPENDENTS = (
    Dependents("use_vllm", (*_VLLM_SETTINGS, "vllm_structured_outputs_regex")),
    Dependents("vllm_mode", _VLLM_SERVER_SETTINGS, on=("server",)),
    Dependents("vllm_mode", _VLLM_COLOCATE_SETTINGS, on=("colocate",)),
    Dependents("log_completions", _LOGGING_SETTINGS),
)
MAX_COMPLETION_LENGTH_HELP = "The maximum number of tokens in a sampled answer (default: 512)."


@dataclass
class OnPolicyArguments(MetricsArguments):
    max_length: int | None = setting(
        None, "Drop a prompt if it would exceed this many tokens together with the longest possible answer."
    )
    max_prompt_length: int | None = setting(None, "Drop prompts that have more tokens than this.", "positive")

    positive: ClassVar[tuple[str, ...]] = ("max_completion_length", "temperature")
    may_change: ClassVar[tuple[str, ...]] = ("log_completions", *_LOGGING_SETTINGS, *_VLLM_SETTINGS)

    @classmethod
    def implied(cls, given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        """Return the `shared` defaults, plus those that follow from naming a vLLM server or an unshuffled stream."""
        defaults = dict(shared)
        if any(name in given for name in _VLLM_SERVER_SETTINGS):
            defaults["vllm_mode"] = "server"
        if given.get("streaming") and given.get("shuffle_dataset") is False:
            defaults["shuffle_buffer_size"] = 1
        return defaults

    def check(self, settings: Settings) -> None:
        """Refuse generation settings that TRL doesn't support, and --use_vllm without vLLM or a GPU."""
        super().check(settings)
        args = settings.training
        if args.max_completion_length is None:
            raise Refusal("--max_completion_length must be a number.")
        if "stop_strings" in (args.generation_kwargs or {}) and not args.use_vllm:
            raise Refusal(
                "TRL can't sample with stop_strings. Remove them from --generation_kwargs. An answer ends at the "
                "model's end token, or after --max_completion_length tokens."
            )
        if args.use_vllm and not settings.run.dry_run:
            if not find_spec("vllm"):
                raise Refusal("--use_vllm needs the `vllm` extra. Run `pip install -e '.[vllm]'`, or remove the flag.")
            if args.device.type == "cpu":
                raise Refusal("vLLM needs a GPU, and this run is on the CPU. Remove --use_vllm.")


class OnPolicySampling(Hooks):
    settings_group = OnPolicyArguments

    def check(self, settings: Settings) -> None:
        """Refuse Python tools, and a limit on tool calls, in a run that doesn't run tools."""
        if runs_tools(settings):
            return
        if load_tools(settings.data.tools).functions:
            raise Refusal(
                "--tools names Python functions, but this recipe's trainer can't run tools. Use grpo to run them. To "
                "only show the tools in the prompt, give --tools a JSON file of their schemas."
            )
        if settings.given.get("max_tool_calling_iterations") is not None:
            raise Refusal("--max_tool_calling_iterations has no effect, because no tools are run. Remove it.")

    def inexact_resume(self, settings: Settings) -> str | None:
        """Return why resuming is inexact with vLLM or continuous batching, or None without them."""
        args = settings.training
        if args.use_vllm or getattr(args, "use_transformers_continuous_batching", False):  # distill has no such flag
            return "the generation engine's random state isn't saved"
        return None
