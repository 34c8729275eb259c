"""recipe.json: what later stages and commands need to know of a model, wherever it was copied."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recipes.config.arguments import size_to_hold_out
from recipes.config.model_arguments import ModelArguments
from recipes.config.settings import Settings
from recipes.config.values import instantiate
from recipes.data.splits.base import Split
from recipes.storage.files import FINGERPRINTS_FILE, RECORD_FILE, read_fingerprints, read_record
from trainers.batching.samplers import data_seed
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION, write_json

QUANTIZATION = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")


@dataclass(frozen=True)
class TrainingRecord:
    """Empty for a model that these recipes didn't train."""

    release: str | None = None  # that started the run
    recipe: str | None = None
    prompt_format: str | None = None
    max_length: int | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # given by the user
    thinking_kwargs: dict[str, Any] = field(default_factory=dict)  # picked for most train rows, by their reasoning
    template_date: str | None = None
    system_prompt: str | None = None
    held_out_seed: int | None = None  # of --eval_fraction, unless that was the default
    prompt_template: str | None = None
    answer_columns: list[str] | None = None
    labels: list[str] | None = None  # the train answers, where they are few
    uses_tools: bool = False
    uses_images: bool = False
    base: dict[str, Any] = field(default_factory=dict)  # how an adapter's base was loaded
    base_weights: str | None = None
    reference: str | None = None
    reference_revision: str | None = None
    reference_weights: str | None = None

    def base_options(self, dtype: str | None) -> dict[str, Any]:
        return self.base | {"dtype": dtype or self.base.get("dtype", "float32")}

    @classmethod
    def read(cls, source: ModelSource) -> "TrainingRecord":
        return instantiate(cls, read_record(source.file(RECORD_FILE)))


def remembered_system_prompt(settings: Settings, split: Split) -> str | None:
    """The one that all rows share, or else the one that was given for rows without."""
    return split.counts.shared_system_prompt or settings.data.system_text or None


def uses_tools(source: ModelSource, split: Split) -> bool:
    """In this stage, or in one before."""
    return bool(split.counts.with_tools) or TrainingRecord.read(source).uses_tools


def write_record(
    folder: Path, settings: Settings, source: ModelSource, split: Split, frozen: dict[str, tuple[ModelSource, str]]
) -> None:
    """`frozen` has each further model by its role, with the identity of its weights."""
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "release": settings.origin.release}
    record["recipe"] = settings.recipe
    is_unlimited = split.format.max_length == source.positions and "max_length" not in settings.given
    record |= {
        "prompt_format": split.counts.prompt_format,
        "max_length": None if is_unlimited else split.format.max_length,
    }
    asked_with = {name: getattr(split.format, name) for name in ("chat_template_kwargs", "template_date")}
    asked_with["thinking_kwargs"] = split.counts.thinking_kwargs
    asked_with["system_prompt"] = remembered_system_prompt(settings, split)
    asked_with |= {name: getattr(settings.data, name) for name in ("prompt_template", "answer_columns")}
    asked_with["labels"] = split.counts.answer_labels
    asked_with["uses_tools"] = uses_tools(source, split)
    asked_with["uses_images"] = bool(split.counts.with_images) or TrainingRecord.read(source).uses_images
    is_kept_back = settings.run.push_system_prompt is False
    asked_with["system_prompt_is_private"] = bool(asked_with["system_prompt"]) and is_kept_back
    asked_with["text_is_private"] = settings.run.push_private_text is False
    record |= {name: value for name, value in asked_with.items() if value}
    seed = data_seed(settings.training)
    if size_to_hold_out(vars(settings.data)) and seed != type(settings.training).seed:
        record["held_out_seed"] = seed
    if settings.model.use_peft:
        record["base"] = {name: getattr(settings.model, name) for name in ("dtype", *QUANTIZATION)}
        record["base_weights"] = source.base_digest
    for role, (model, weights) in frozen.items():
        record |= {role: model.name, f"{role}_revision": model.commit(), f"{role}_weights": weights}
    write_json(folder / RECORD_FILE, record)
    if len(split.fingerprints):  # with those of the stages before
        rows = np.concatenate([np.asarray(split.fingerprints, "<u8"), read_fingerprints(Path(source.name))])
        np.unique(rows).tofile(folder / FINGERPRINTS_FILE)


def as_trained(source: ModelSource, dtype: str | None = None) -> ModelArguments:
    """Options that load an adapter's base as it was loaded for training. A base that has changed is refused."""
    record = TrainingRecord.read(source) if source.adapter else TrainingRecord()
    if record.base_weights and record.base_weights != source.base_digest:
        raise Refusal(
            f"The weights in {source.base} have changed since {source.name} was trained on them. Restore them, or "
            "write their place into its adapter_config.json."
        )
    return ModelArguments(**record.base_options(dtype), use_peft=True)
