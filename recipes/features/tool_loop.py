"""Tools that run during training: the model calls one, gets its result, and goes on with its answer.

They are the functions of `--tools`, or the methods of an `--environment` class. TRL's `GRPOTrainer` runs the loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from recipes.config.code import described
from recipes.config.settings import Settings
from recipes.config.values import PythonValue, setting
from recipes.core.hooks import Hooks, RecipeArguments
from recipes.core.metrics import Metric
from recipes.data.formats.rollouts import trl_rows
from recipes.data.render.tools import tokenizer_for_tool_loop
from recipes.data.tools import load_environment, load_tools, wrap_tool_function
from trainers.runtime.console import gist, notice
from trainers.runtime.errors import Refusal, RunFailure

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    from recipes.core.job import Job
    from recipes.data.load import Data

_TOOL_METRICS = (
    Metric("tools/call_frequency", "log", is_evaluated=False),
    Metric("tools/failure_frequency", "log", higher_is_better=False, is_evaluated=False),
)


@dataclass
class ToolLoopArguments(RecipeArguments):
    # The name may change when a run resumes, because `ToolLoop.identity` compares the class's code instead.
    environment: str | None = setting(
        None,
        "A class, as FILE.py:CLASS, whose methods the model may call as tools. Its get_reward method is a reward.",
        "may_change",
    )

    positive: ClassVar[tuple[str, ...]] = ("max_tool_calling_iterations",)


class ToolLoop(Hooks):
    settings_group = ToolLoopArguments

    def check(self, settings: Settings) -> None:
        """Refuse --environment together with --tools that are only schemas, and so can't be run."""
        tools = settings.data.tools
        if settings.own.environment and tools and not load_tools(tools).functions:
            raise Refusal(
                "With --environment, every tool must be runnable, but --tools names only schemas. Give --tools Python "
                "functions, or remove that flag."
            )

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        """Add the tool metrics to `own` if tools are run. Also try out the --environment, and refuse --metrics."""
        if not runs_tools(settings):
            return own
        if settings.own.environment:
            _try_environment(settings, data)
        if settings.own.metrics:
            raise Refusal(
                "--metrics can't be used when tools are run, because it would score answers without running their "
                "tools. List those scorers in --reward_funcs instead. With a weight of 0 in --reward_weights, a scorer "
                "is only reported."
            )
        return (*own, *_TOOL_METRICS)

    def identity(self, job: Job) -> dict[str, Any]:
        """Return what identifies the code of the tools and the environment, which must be unchanged to resume."""
        from recipes.scoring.functions import Function

        settings = job.settings
        tools: list[Callable] = list(load_tools(settings.data.tools).functions)
        environment = environment_class(settings)
        if environment:
            tools += environment.__bases__  # `load_environment` returns a subclass of the user's class.

        names = [*(settings.data.tools or []), settings.own.environment]
        is_from_python = any(isinstance(name, PythonValue) for name in names)
        functions = [Function(tool, None, is_from_python) for tool in tools]
        return {"tools": ", ".join(f"{function.identity()} {function.imports()}" for function in functions)}


def runs_tools(settings: Settings) -> bool:
    """Return whether the trainer runs the model's tool calls, rather than only showing tools in the prompt."""
    if not isinstance(settings.own, ToolLoopArguments):
        return False
    return bool(settings.own.environment or load_tools(settings.data.tools).functions)


def environment_class(settings: Settings) -> type | None:
    """Return the class that --environment names, or None if there is none."""
    if isinstance(settings.own, ToolLoopArguments) and settings.own.environment:
        return load_environment(settings.own.environment)
    return None


def environment_reward_names(settings: Settings) -> list[str]:
    """Return the name under which TRL logs the environment's reward, in a list that is empty if it gives none."""
    environment = environment_class(settings)
    if environment and hasattr(environment, "get_reward"):
        return [environment.__name__]
    return []


def tool_functions(settings: Settings) -> list[Callable] | None:
    """Return TRL's `tools` argument."""
    if not runs_tools(settings):
        return None
    return [wrap_tool_function(function) for function in load_tools(settings.data.tools).functions]


def tool_processing_class(job: Job) -> PreTrainedTokenizerBase | ProcessorMixin:
    """Return TRL's `processing_class`. If tools are run, that is a tokenizer that can parse the model's calls."""
    if runs_tools(job.settings):
        return tokenizer_for_tool_loop(job.models.tokenizer)
    return job.processing_class


def _try_environment(settings: Settings, data: Data) -> None:
    """Create the environment and reset it for the first row, so that it fails before the weights are loaded."""
    record = next(data.main.records())
    try:
        environment = load_environment(settings.own.environment)()
        added_text = environment.reset(**trl_rows([record])[0])
    except RunFailure as error:
        raise Refusal(str(error)) from error
    except Exception as error:
        raise Refusal(
            f"The --environment class must work without constructor arguments, but it raised {described(error)}."
        ) from error
    if not added_text:
        return

    format = data.main.format
    prompt_length = len(record["prompt_ids"]) + len(format.tokenizer.encode(added_text, add_special_tokens=False))
    room = format.token_limit - settings.training.max_completion_length
    if settings.own.max_prompt_length:
        room = min(room, settings.own.max_prompt_length)
    if prompt_length > room:
        raise Refusal(
            f"With the text that the environment's reset method returns, the prompt of {record['location']} has "
            f"{prompt_length:,} tokens. That exceeds --max_prompt_length, or leaves no room for an answer within "
            "--max_length. Make reset return less text."
        )
    notice(f"The environment adds text to each prompt. For {record['location']} it adds: {gist(added_text)!r}")
