"""`Recipe`: all that one training method says about itself. Everything else about a run is the same for all recipes."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from recipes.config.arguments import DataArguments, RunArguments
from recipes.config.dependents import Dependents
from recipes.config.help import TRAINING_FLAGS, Descriptions, short_help
from recipes.core.hooks import Hooks
from recipes.core.metrics import Metric
from recipes.data.formats.base import Format
from trainers.models.heads import LM_HEAD, Head

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

    from recipes.core.job import Job


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str  # the first line of --help
    # The trainer's config class, each of whose fields becomes a flag. Given by name, as in "trl:DPOConfig", it is
    # imported on first use, so that --help doesn't wait for TRL.
    config: type[TrainingArguments] | str
    arguments: type  # a dataclass of the recipe's own settings
    format: type[Format]  # the kind of row that it trains on
    make_trainer: Callable[[Job], Trainer]  # its factory
    learning_rates: tuple[float, float]  # the defaults for full fine-tuning and for LoRA
    metrics: tuple[Metric, ...]  # what its trainer logs
    head: Head = LM_HEAD
    compared_by: str = "loss"  # the metric by which a sweep ranks its runs, unless they have --metrics
    defining: tuple[str, ...] = ()  # the settings that change the meaning of that metric
    losses: tuple[str, ...] = ()  # the valid values of --loss_type
    defaults: dict[str, Any] = field(default_factory=dict)  # where they differ from the config class's
    dependents: tuple[Dependents, ...] = ()  # settings that have no effect unless another one is on
    in_short_help: Descriptions = field(default_factory=dict)  # the flags that --help lists for this recipe alone
    example_flags: str = ""  # further flags that the example in --help needs
    hooks: tuple[Hooks, ...] = ()

    def __post_init__(self) -> None:
        """Raise `TypeError` if the recipe has a group of settings without the hooks that read them."""
        # A group of settings without its hooks would give flags that do nothing.
        groups_with_hooks = {object, *(hooks.settings_group for hooks in self.hooks)}
        for hooks_class in Hooks.__subclasses__():
            group = hooks_class.settings_group
            if issubclass(self.arguments, group) and group not in groups_with_hooks:
                raise TypeError(
                    f"The recipe {self.name} has the settings of {group.__name__}, which do nothing without their "
                    f"hooks. Add {hooks_class.__name__}() to the recipe's `hooks`."
                )

    @property
    def config_class(self) -> type[TrainingArguments]:
        """Return the trainer's config class, importing it if `config` is only its name."""
        return pkgutil.resolve_name(self.config) if isinstance(self.config, str) else self.config

    @property
    def dataclasses(self) -> tuple[type, ...]:
        """All settings dataclasses of the recipe, as `HfArgumentParser` takes them. This imports TRL."""
        from recipes.config.model_arguments import ModelArguments

        return ModelArguments, DataArguments, RunArguments, self.arguments, self.config_class

    @property
    def all_defaults(self) -> dict[str, Any]:
        """The defaults of the recipe's kind of row, overridden by the recipe's own."""
        return self.format.defaults | self.defaults

    def hooks_for(self, own_settings: object) -> tuple[Hooks, ...]:
        """Return the hooks of a run, given its instance of `arguments`. That comes last, so its own hooks win."""
        # A recipe that is derived from another with `dataclasses.replace` may lack some of that one's settings.
        hooks = tuple(hooks for hooks in self.hooks if isinstance(own_settings, hooks.settings_group))
        if isinstance(own_settings, Hooks):
            return *hooks, own_settings
        return hooks

    def short_help(self) -> str:
        """Return the text that --help prints for this recipe, without importing the trainer's config."""
        example = (
            f"{self.name} --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\\n"
            f"    --dataset_name data.jsonl --eval_fraction 0.05 --use_peft --output_dir outputs/{self.name}"
        )
        if self.example_flags:
            example += f" \\\n    {self.example_flags}"

        sections = dict(TRAINING_FLAGS)
        own_flags = self.in_short_help or dict.fromkeys(inspect.get_annotations(self.arguments))
        if own_flags:
            sections[f"Only in {self.name}"] = own_flags

        if isinstance(self.config, str):
            config_name = self.config.rpartition(":")[2]
            classes: tuple[type, ...] = (DataArguments, RunArguments, self.arguments)
        else:
            config_name = self.config.__name__
            classes = self.dataclasses
        return short_help(
            usage=f"{self.name} [MODEL] [--config FILE.yaml] [--name value ...]",
            summary=self.summary,
            example=example,
            classes=classes,
            sections=sections,
            footer=f"Every field of {config_name} and of TRL's ModelConfig is a flag too. --help-all lists them.",
        )
