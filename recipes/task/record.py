"""Write and read recipe.json, which tells later commands and training stages how a model was trained.

The file is saved beside the weights, so it stays with a model that is copied or pushed to the hub:

    {"format_version": ..., "recipe": "sft", "prompt_format": "chat", "max_length": 1024, "system_prompt": "Be brief."}
"""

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

# The settings that say how a base model is quantized.
QUANTIZATION_SETTINGS = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
_LITTLE_ENDIAN_UINT64 = "<u8"


@dataclass(frozen=True)
class TrainingRecord:
    """The content of a model's recipe.json. For a model that this package didn't train, all fields are the defaults."""

    release: str | None = None  # the release of this package that started the run
    recipe: str | None = None  # such as "sft"
    prompt_format: str | None = None  # "chat", "question" or "plain"
    max_length: int | None = None  # None if only the model's context length limited the rows.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # as the user gave them
    # The chat template arguments that were chosen automatically for most train rows, by whether those had reasoning.
    thinking_kwargs: dict[str, Any] = field(default_factory=dict)
    template_date: str | None = None  # the date that the chat template was given as today's
    system_prompt: str | None = None
    held_out_seed: int | None = None  # the seed that chose the held-out rows, unless it was the default seed
    prompt_template: str | None = None
    answer_columns: list[str] | None = None
    labels: list[str] | None = None  # the distinct train answers, if they look like class labels
    uses_tools: bool = False
    uses_images: bool = False
    base: dict[str, Any] = field(default_factory=dict)  # the dtype and quantization of an adapter's base model
    base_weights: str | None = None  # a digest of that base model's weights
    # The name, hub commit and weights' digest of the reference model, as in DPO or KTO.
    reference: str | None = None
    reference_revision: str | None = None
    reference_weights: str | None = None

    @classmethod
    def read(cls, source: ModelSource) -> "TrainingRecord":
        """Read a model's recipe.json. Return an empty record if the model has none."""
        return instantiate(cls, read_record(source.file(RECORD_FILE)))

    def base_options(self, dtype: str | None) -> dict[str, Any]:
        """Return the settings with which the adapter's base model was loaded. `dtype`, if given, overrides its own."""
        trained_dtype = self.base.get("dtype", "float32")
        return self.base | {"dtype": dtype or trained_dtype}


def base_model_arguments(source: ModelSource, dtype: str | None = None) -> ModelArguments:
    """Return arguments that load an adapter's base model with the dtype and quantization that it had in training.

    Raise `Refusal` if the base model's weights have changed since then.
    """
    record = TrainingRecord.read(source) if source.adapter else TrainingRecord()
    if record.base_weights and record.base_weights != source.base_digest:
        raise Refusal(
            f"The weights in {source.base} have changed since the adapter {source.name} was trained on them. Restore "
            "them, or set base_model_name_or_path in the adapter's adapter_config.json to a copy of the original."
        )
    return ModelArguments(**record.base_options(dtype), use_peft=True)


def remembered_system_prompt(settings: Settings, split: Split) -> str | None:
    """Return the system prompt to save with the model: the one that all rows share, or else --system_prompt's."""
    return split.counts.shared_system_prompt or settings.data.system_text or None


def uses_tools(source: ModelSource, split: Split) -> bool:
    """Return whether the model is trained with tools, on this split or in an earlier stage that produced `source`."""
    return bool(split.counts.with_tools) or TrainingRecord.read(source).uses_tools


def write_record(
    folder: Path, settings: Settings, source: ModelSource, split: Split, frozen: dict[str, tuple[ModelSource, str]]
) -> None:
    """Write recipe.json, and the hashes of the trained prompts, into a trained model's folder.

    `source` is the model that training started from. `frozen` has the run's other models by their role, such as
    "reference", each with a digest of its weights.
    """
    max_length = split.format.max_length
    is_only_limited_by_model = max_length == source.positions and "max_length" not in settings.given
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "release": settings.origin.release,
        "recipe": settings.recipe,
        "prompt_format": split.counts.prompt_format,
        "max_length": None if is_only_limited_by_model else max_length,
    }
    record |= _prompting_entries(settings, source, split)

    seed = data_seed(settings.training)
    default_seed = type(settings.training).seed
    if size_to_hold_out(vars(settings.data)) and seed != default_seed:
        record["held_out_seed"] = seed
    if settings.model.use_peft:
        record["base"] = {name: getattr(settings.model, name) for name in ("dtype", *QUANTIZATION_SETTINGS)}
        record["base_weights"] = source.base_digest
    for role, (model, weights_digest) in frozen.items():
        record[role] = model.name
        record[f"{role}_revision"] = model.commit()
        record[f"{role}_weights"] = weights_digest

    write_json(folder / RECORD_FILE, record)
    _write_fingerprints(folder, source, split)


def _prompting_entries(settings: Settings, source: ModelSource, split: Split) -> dict[str, Any]:
    """Return the entries of recipe.json that say how the model was prompted. Empty and false entries are omitted."""
    system_prompt = remembered_system_prompt(settings, split)
    entries = {
        "chat_template_kwargs": split.format.chat_template_kwargs,
        "template_date": split.format.template_date,
        "thinking_kwargs": split.counts.thinking_kwargs,
        "system_prompt": system_prompt,
        "prompt_template": settings.data.prompt_template,
        "answer_columns": settings.data.answer_columns,
        "labels": split.counts.answer_labels,
        "uses_tools": uses_tools(source, split),
        "uses_images": bool(split.counts.with_images) or TrainingRecord.read(source).uses_images,
        # These two record that the user has forbidden pushing such text to the hub.
        "system_prompt_is_private": bool(system_prompt) and settings.run.push_system_prompt is False,
        "text_is_private": settings.run.push_private_text is False,
    }
    return {name: value for name, value in entries.items() if value}


def _write_fingerprints(folder: Path, source: ModelSource, split: Split) -> None:
    """Save the hashes of the split's prompts, together with those that earlier stages saved with the `source` model."""
    if len(split.fingerprints) == 0:
        return
    of_this_stage = np.asarray(split.fingerprints, _LITTLE_ENDIAN_UINT64)
    of_earlier_stages = read_fingerprints(Path(source.name))
    np.unique(np.concatenate([of_this_stage, of_earlier_stages])).tofile(folder / FINGERPRINTS_FILE)
