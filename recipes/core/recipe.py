"""What a recipe says about itself. All else is shared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import Trainer, TrainingArguments

from recipes import __version__
from recipes.config.arguments import DataArguments, ModelArguments, RunArguments
from recipes.config.checks import check_together
from recipes.config.dependents import Dependents, effective
from recipes.config.flags import config_defaults, given_settings
from recipes.config.help import TRAINING_FLAGS, Descriptions, short_help
from recipes.config.origin import SavedRun
from recipes.config.settings import Settings, changed_defaults, make_settings, shared_defaults
from recipes.config.values import fields_of
from recipes.core.hooks import RecipeArguments, hooks_of
from recipes.core.job import Job, Metric, objective_of
from recipes.data.formats.base import Format
from trainers.models.source import LM_HEAD, Head
from trainers.runtime.errors import Refusal


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str  # for --help
    config: type[TrainingArguments]  # the trainer's; each of its fields becomes a flag
    arguments: type  # a dataclass of the recipe's own settings, which may have the hooks of `RecipeArguments`
    format: type[Format]  # its kind of row
    make_trainer: Callable[[Job], Trainer]
    learning_rates: tuple[float, float]  # for full training, and for LoRA
    metrics: tuple[Metric, ...]
    head: Head = LM_HEAD
    compared_by: str = "loss"  # the metric by which a sweep ranks its runs, unless they have scorers
    defining: tuple[str, ...] = ()  # the settings that change what that metric means
    losses: tuple[str, ...] = ()  # the choices for --loss_type
    defaults: dict[str, Any] = field(default_factory=dict)  # they are recorded in run.yaml
    dependents: tuple[Dependents, ...] = ()
    in_short_help: Descriptions = field(default_factory=dict)
    example_flags: str = ""  # what the example in --help needs beyond those of all recipes

    @property
    def dataclasses(self) -> tuple[type, ...]:
        return ModelArguments, DataArguments, RunArguments, self.arguments, self.config

    @property
    def all_defaults(self) -> dict[str, Any]:
        """Its own, over those of its kind of row."""
        return self.format.defaults | self.defaults

    def resolve(
        self, values: Mapping[str, Any], find_saved_run: Callable[[Mapping], SavedRun | None] = lambda _: None
    ) -> Settings:
        """Turn flags, YAML or Python values into settings that are checked as far as they can be alone.

        `find_saved_run` gets the given settings, and returns the run that they resume.
        """
        given = given_settings(self.dataclasses, values, self.name)
        given = effective(self.dataclasses, given, self._implied(given), self.dependents)
        if given.get("cut_long_rows") and "cut_long_rows" not in fields_of([self.format]):
            raise Refusal("--cut_long_rows has no effect: this recipe never cuts a row. Leave it out.")
        losses = given.get("loss_type") or []
        for loss in [losses] if isinstance(losses, str) else losses:
            if self.losses and loss not in self.losses:
                raise Refusal(f"Unknown --loss_type {loss}. Choose from {', '.join(self.losses)}.")
        saved = find_saved_run(given)
        implied = self._implied(given) | self._kept_defaults(given, saved, values.get("config"))
        settings = make_settings(self.name, self.dataclasses, given, implied, saved)
        if settings.model.use_peft and settings.model.lora_task_type != self.head.task_type:
            raise Refusal(f"This recipe's --lora_task_type is {self.head.task_type}. Leave the setting out.")
        check_together(settings)
        hooks_of(settings).check(settings)
        return replace(settings, config_file=values.get("config"))

    def short_help(self) -> str:
        example = (
            f"{self.name} --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\\n"
            f"    --dataset_name data.jsonl --eval_fraction 0.05 --use_peft --output_dir outputs/{self.name}"
        )
        if self.example_flags:
            example += f" \\\n    {self.example_flags}"
        usage = f"{self.name} [MODEL] [--config FILE.yaml] [--name value ...]"
        own = self.in_short_help or dict.fromkeys(fields_of([self.arguments]))
        groups = TRAINING_FLAGS | ({f"Only in {self.name}": own} if own else {})
        rest = f"Every field of {self.config.__name__} and of TRL's ModelConfig is a setting too: see --help-all."
        return short_help(usage, self.summary, example, self.dataclasses, groups, rest)

    def _kept_defaults(self, given: Mapping[str, Any], saved: SavedRun | None, config: str | None) -> dict[str, Any]:
        """Return the defaults that have changed since the run started, or since its run.yaml was written."""
        kept: dict[str, Any] = {}
        if config:
            kept |= changed_defaults(config_defaults(config), self.all_defaults, self.dataclasses)
        if saved and saved.origin.release != __version__:
            kept |= changed_defaults(saved.origin.defaults, self._implied(given), self.dataclasses)
        if "cut_long_rows" not in fields_of([self.format]):
            kept.pop("cut_long_rows", None)
        return kept

    def _implied(self, given: Mapping[str, Any]) -> dict[str, Any]:
        full_rate, lora_rate = self.learning_rates
        implied = self.all_defaults | {"learning_rate": full_rate} | shared_defaults(given)
        if self.format.has_prompts and not (given.get("packing") or given.get("eval_packing")):
            implied.setdefault("max_length", None)  # all that the model has room for
        if given.get("use_peft"):
            implied |= {"learning_rate": lora_rate, "lora_task_type": self.head.task_type}
        objective = objective_of(self.metrics)
        if objective.replaces_loss and (implied | dict(given)).get("load_best_model_at_end"):
            implied["metric_for_best_model"] = objective.name
        return self.arguments.implied(given, implied) if issubclass(self.arguments, RecipeArguments) else implied
