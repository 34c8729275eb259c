"""`Settings`: all of a run's settings dataclasses, and where each value came from."""

from __future__ import annotations

import copy
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import yaml

from recipes import __version__
from recipes.config.arguments import DataArguments, LoadingOptions, RunArguments
from recipes.config.origin import Origin
from recipes.config.values import defaults_of, instantiate
from trainers.runtime.files import FORMAT_VERSION

if TYPE_CHECKING:
    from transformers import TrainingArguments

    from recipes.config.model_arguments import ModelArguments

T = TypeVar("T")
# These are about one call of the command and not about the run, so run.yaml and the model card leave them out.
NOT_STORED = (
    "hub_token", "overwrite_output_dir", "resume_from_checkpoint", "dry_run", "dump_tokens", "dump_evaluations",
    "local_rank", "resume_with_changed_data", "expected_weights",
)  # fmt: skip
# run.yaml lists these even at their defaults, since readers look for them.
_ALWAYS_LISTED = (
    "seed", "per_device_train_batch_size", "gradient_accumulation_steps", "lr_scheduler_type", "max_length", "loss_type"
)  # fmt: skip
# Keys that may hold credentials inside a dict such as --model_init_kwargs.
_SECRET_KEYS = (
    "token", "use_auth_token", "hf_token", "access_token", "api_key", "authorization", "headers", "proxies",
    "storage_options",
)  # fmt: skip
_DATACLASS_FIELDS = ("model", "data", "run", "own", "training")


@dataclass(frozen=True)
class Settings:
    recipe: str  # its name

    model: ModelArguments
    data: DataArguments
    run: RunArguments
    own: Any  # an instance of the recipe's own settings dataclass, `Recipe.arguments`
    training: TrainingArguments  # the trainer's config, such as a `DPOConfig`

    given: Mapping[str, Any]  # the values that the user gave
    default_overrides: Mapping[str, Any]  # this package's defaults, where they replace those of the dataclasses
    given_or_chosen: Mapping[str, Any]  # both of those, and the values chosen for this machine, model and data
    saved_settings: Mapping[str, Any]  # the fixed settings of the run being resumed, or {} for a new run
    origin: Origin  # the release and the day on which the run started
    config_file: str | None = None

    @property
    def classes(self) -> tuple[type, ...]:
        """Return the dataclass of each group of settings."""
        return tuple(type(getattr(self, name)) for name in _DATACLASS_FIELDS)

    @property
    def loading(self) -> LoadingOptions:
        """Return the settings that say how to load the model and the data, gathered from all groups."""
        return self.fill_dataclass(LoadingOptions)

    @property
    def streams_train_data(self) -> bool:
        """Whether train rows are read as training needs them.

        With --streaming and only --max_train_samples, the first rows are read once and then cached like any others.
        """
        return self.data.streaming and self.training.max_steps > 0

    @property
    def evaluates(self) -> bool | None:
        """Whether the run evaluates, or None if it does so only when there is eval data."""
        if "do_eval" in self.given_or_chosen:
            return self.training.do_eval
        return None

    @property
    def finds_eval_split(self) -> bool:
        """Whether a data set's validation or test split is used for evaluation without being named."""
        if self.evaluates is None:
            return self.given.get("eval_strategy") != "no"
        return self.evaluates

    def fill_dataclass(self, cls: type[T], **other_fields: Any) -> T:
        """Return a `cls` in which each field has the value of the setting with the same name, if that is set."""
        all_settings = vars(self.training) | vars(self.data) | vars(self.own)
        values = {name: value for name, value in all_settings.items() if value is not None}
        return instantiate(cls, values | other_fields)

    def with_chosen(self, **chosen: Any) -> Settings:
        """Return a copy with values that could only be chosen once the model or the data was known."""
        copies = {name: copy.copy(getattr(self, name)) for name in _DATACLASS_FIELDS}
        for name, value in chosen.items():
            owners = [instance for instance in copies.values() if hasattr(instance, name)]
            setattr(owners[0] if owners else copies["training"], name, value)
        return dataclasses.replace(self, **copies, given_or_chosen={**self.given_or_chosen, **chosen})

    def all_values(self) -> dict[str, Any]:
        """Return the value of every setting as JSON data, without any credentials."""
        return as_storable({**defaults_of(self.classes), **self.given_or_chosen, "hub_token": None})

    def defaults(self) -> dict[str, Any]:
        """Return the default of each setting that wasn't given, before the model or the data have changed any."""
        values = as_storable({**defaults_of(self.classes), **self.default_overrides})
        return {name: value for name, value in values.items() if name not in (*self.given, *NOT_STORED)}

    def main_values(self) -> dict[str, Any]:
        """Return the settings that run.yaml and the model card list: those given or chosen, and the usual few."""
        names = [*self.given_or_chosen, *_ALWAYS_LISTED]
        if self.training.max_steps < 0:
            names.append("num_train_epochs")
        if self.model.use_peft:
            names += ["lora_r", "lora_alpha", "lora_dropout"]
        if self.training.do_train and self.evaluates is None:
            names.remove("do_train")  # Read back from run.yaml, an explicit do_train could turn evaluation off.
        values = self.all_values()
        return {name: values[name] for name in names if name in values and name not in NOT_STORED}

    def to_yaml(self, weights: Mapping[str, str]) -> str:
        """Return the text of run.yaml. `weights` has the identity of each model that the run began from."""
        listed = self.main_values()
        defaults = {name: value for name, value in self.all_values().items() if name not in (*listed, *NOT_STORED)}
        content = {
            "format_version": FORMAT_VERSION,
            "release": __version__,
            "recipe": self.recipe,
            **listed,
            "expected_weights": dict(weights),
            "defaults": defaults,
        }
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def as_storable(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` as plain JSON data, with credentials removed at every level of nesting."""

    def to_json(value: object) -> object:
        if dataclasses.is_dataclass(value):  # a nested config, such as accelerate's ParallelismConfig
            return {name: field for name, field in vars(value).items() if isinstance(field, int | str)}
        return str(value)

    def without_secrets(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in entries.items() if name.lower() not in _SECRET_KEYS}

    return json.loads(json.dumps(values, default=to_json), object_hook=without_secrets)
