"""The settings of a recipe whose trainer runs the tools that the model calls."""

from dataclasses import dataclass
from typing import Any

from recipes.config.code import described
from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.job import Job, Metric
from recipes.core.on_policy import RewardArguments
from recipes.data.formats.rollouts import trl_row
from recipes.data.load import Data
from recipes.data.render.tools import for_tool_loop
from recipes.data.tools import giving_text, load_environment, load_tools
from recipes.evaluation.scorers.functions import Function
from trainers.runtime.console import gist, notice
from trainers.runtime.errors import Refusal, RunFailure

_TOOL_METRICS = (
    Metric("tools/call_frequency", "log", is_evaluated=False),
    Metric("tools/failure_frequency", "log", higher_is_better=False, is_evaluated=False),
)


@dataclass
class ToolLoopArguments(RewardArguments):
    # It may change, as `identity` compares its code.
    environment: str | None = setting(
        None, "FILE.py:CLASS, whose methods are tools. Its get_reward is a reward.", "may_change"
    )

    positive = ("max_tool_calling_iterations",)

    def runs_tools(self, settings: Settings) -> bool:
        return bool(self.environment or load_tools(settings.data.tools).functions)

    def other_rewards(self) -> list[str]:
        kind = self._environment()
        return [kind.__name__] if hasattr(kind, "get_reward") else []

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self.environment and settings.data.tools and not load_tools(settings.data.tools).functions:
            raise Refusal("Beside --environment, all tools must run. Give --tools functions, or leave it out.")

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        if self.environment:
            self._try_environment(settings, data)
        if self.runs_tools(settings) and self.metrics:
            raise Refusal(
                "--metrics would score answers whose tools weren't run. Name those scorers in --reward_funcs, with "
                "--reward_weights 0 for any that is only to be reported."
            )
        return super().metrics_for(settings, data, (*own, *_TOOL_METRICS) if self.runs_tools(settings) else own)

    def identity(self, job: Job) -> dict[str, Any]:
        code = list(load_tools(job.settings.data.tools).functions)
        code += self._environment().__bases__ if self.environment else ()
        from_python = any(hasattr(name, "value") for name in (*(job.settings.data.tools or ()), self.environment))
        functions = [Function(one, None, from_python) for one in code]
        tools = ", ".join(f"{function.identity()} {function.imports()}" for function in functions)
        return super().identity(job) | {"tools": tools}

    def tool_arguments(self, job: Job) -> dict[str, Any]:
        """What the trainer needs for its loop, over `job.trainer_arguments()`."""
        if not self.runs_tools(job.settings):
            return {}
        return {
            "tools": list(map(giving_text, load_tools(job.settings.data.tools).functions)),
            "environment_factory": self._environment(),
            "processing_class": for_tool_loop(job.models.tokenizer),
        }

    def _environment(self) -> Any:
        return load_environment(self.environment) if self.environment else None

    def _try_environment(self, settings: Settings, data: Data) -> None:
        record, format = next(data.main.records()), data.main.format
        try:
            added = self._environment()().reset(**trl_row(record))
        except RunFailure as error:
            raise Refusal(str(error)) from error
        except Exception as error:
            raise Refusal(f"--environment can't be made without arguments: {described(error)}. Correct it.") from error
        if not added:
            return
        length = len(record["prompt_ids"]) + len(format.tokenizer.encode(added, add_special_tokens=False))
        if length > min(self.max_prompt_length or length, format.limit - settings.training.max_completion_length):
            raise Refusal(
                f"With what the environment adds, the prompt of {record['location']} has {length:,} tokens, too many "
                "for --max_prompt_length, or for --max_length with an answer. Have reset return less."
            )
        notice(f"the environment adds to each prompt, as to that of {record['location']}: {gist(added)!r}")
