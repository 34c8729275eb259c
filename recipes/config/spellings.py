"""The names that other tools have for settings: transformers 4, early TRL, alignment-handbook, open-r1 and AutoTrain.

With this table, their command lines and config files work here too. `translation.py` applies it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from recipes.config.conversion import coerce
from trainers.runtime.errors import Refusal


class Spelling(NamedTuple):
    """What another tool's setting means here."""

    today: str  # the flag to use instead, for a notice and for the docs. Without `convert`, why it has no effect.
    convert: Callable[[Any], dict[str, Any]] | None = None  # returns the settings that a value of it stands for


def _another_name_for(name: str) -> Spelling:
    """Return a spelling that passes its value on unchanged to the setting `name`."""
    return Spelling(f"--{name}", lambda value: {name: value})


def _is_on(value: object) -> bool:
    """Read a switch's value, such as "true" or "no", as a boolean."""
    return coerce("this switch", value, bool)


def _switch_for(name: str, value: str) -> Spelling:
    """Return the spelling of a boolean flag that, when it is true, sets the setting `name` to `value`."""
    return Spelling(f"--{name} {value}", lambda on: {name: value} if _is_on(on) else {})


def _one_of(today: str, choices: dict[str, dict[str, Any]]) -> Spelling:
    """Return the spelling of a flag that takes one of several words. `choices` has the settings that each means."""

    def convert(value: object) -> dict[str, Any]:
        word = "none" if value is False else str(value).lower()  # YAML reads `no` as False.
        if word not in choices:
            raise Refusal(f"it takes one of {', '.join(choices)}, not {value!r}.")
        return choices[word]

    return Spelling(today, convert)


def _column_for(field: str) -> Spelling:
    """Return the spelling of a flag that names the column in which the rows have this field."""
    return Spelling(f"--columns {field}=NAME", lambda value: {"columns": {field: str(value)}})


def _convert_warmup_ratio(value: object) -> dict[str, Any]:
    """Return the `warmup_steps` setting that is equivalent to a --warmup_ratio, or no setting for 0."""
    ratio = coerce("warmup_ratio", value, float)
    if not 0 <= ratio <= 1:
        raise Refusal("it must be between 0 and 1.")
    if ratio == 0:
        return {}
    return {"warmup_steps": min(ratio, 1 - 1e-9)}  # Trainer reads a value below 1 as a ratio, and 1 as one step.


def _convert_dataset_mixer(value: object) -> dict[str, Any]:
    """Convert a mapping from data sets to their weights into the form of `dataset_mixture`."""
    weights = coerce("dataset_mixer", value, dict)
    datasets = [{"id": name, "weight": coerce(name, weight, float)} for name, weight in weights.items()]
    return {"dataset_mixture": {"datasets": datasets}}


def _convert_dataset_splits(value: object) -> dict[str, Any]:
    """Train on the listed splits that have "train" in their names, and evaluate on the others."""
    names = coerce("dataset_splits", value, list[str])
    train_splits = [name for name in names if "train" in name]
    eval_splits = [name for name in names if "train" not in name]
    settings = {}
    if train_splits:
        settings["dataset_train_split"] = "+".join(train_splits)
    if eval_splits:
        settings["dataset_eval_split"] = "+".join(eval_splits)
    return settings


def held_out_setting(test_split_size: object) -> dict[str, Any]:
    """Return the setting for alignment-handbook's `test_split_size`, which is a fraction or a number of rows."""
    size = coerce("test_split_size", test_split_size, float)
    if size < 1:
        return {"eval_fraction": size}
    return {"eval_rows": coerce("test_split_size", size, int)}


# Each setting, and the other names that it has.
_RENAMED = {
    "model_name_or_path": ("model", "model_path"),
    "dataset_name": ("data_path", "dataset_path", "Dataset_path", "train_file"),
    "eval_dataset_name": ("validation_file",),
    "dataset_config": ("dataset_config_name",),
    "dataset_train_split": ("train_split",),
    "dataset_eval_split": ("valid_split", "dataset_test_split"),
    "dataset_num_proc": ("preprocessing_num_workers",),
    "streaming": ("dataset_streaming",),
    "output_dir": ("project_name",),
    "dtype": ("torch_dtype",),
    "max_length": ("max_seq_length", "block_size"),
    "eval_strategy": ("evaluation_strategy",),
    "activation_checkpointing": ("gradient_checkpointing",),
    "activation_checkpointing_kwargs": ("gradient_checkpointing_kwargs",),
    "use_cpu": ("no_cuda",),
    "use_peft": ("peft", "is_lora"),
    "lora_r": ("lora_rank",),
    "lora_target_modules": ("target_modules",),
    "learning_rate": ("lr",),
    "num_train_epochs": ("epochs",),
    "per_device_train_batch_size": ("batch_size",),
    "gradient_accumulation_steps": ("gradient_accumulation",),
    "optim": ("optimizer",),
    "lr_scheduler_type": ("scheduler",),
    "hub_revision": ("hub_model_revision",),
}
# Settings whose values must be converted, or that have no effect.
_CONVERTED = {
    "warmup_ratio": Spelling("--warmup_steps with a value below 1", _convert_warmup_ratio),
    "group_by_length": _switch_for("train_sampling_strategy", "group_by_length"),
    "shuffle": Spelling(
        "the default. --train_sampling_strategy sequential turns it off",
        lambda on: {} if _is_on(on) else {"train_sampling_strategy": "sequential"},
    ),
    "use_flash_attention_2": _switch_for("attn_implementation", "flash_attention_2"),
    "disable_gradient_checkpointing": Spelling(
        "--activation_checkpointing, with the opposite value", lambda off: {"activation_checkpointing": not _is_on(off)}
    ),
    "gradient_checkpointing_use_reentrant": Spelling(
        "--activation_checkpointing_kwargs",
        lambda on: {"activation_checkpointing_kwargs": {"use_reentrant": _is_on(on)}},
    ),
    "fsdp_transformer_layer_cls_to_wrap": Spelling(
        "--fsdp_config", lambda name: {"fsdp_config": {"transformer_layer_cls_to_wrap": str(name).split(",")}}
    ),
    "quantization": _one_of(
        "--load_in_4bit or --load_in_8bit",
        {
            "int4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
            "int8": {"load_in_8bit": True},
            "none": {"load_in_4bit": False, "load_in_8bit": False},
        },
    ),
    "mixed_precision": _one_of(
        "--bf16 or --fp16",
        {
            "bf16": {"bf16": True},
            "fp16": {"fp16": True},
            "no": {"bf16": False, "fp16": False},
            "none": {"bf16": False, "fp16": False},
        },
    ),
    "peft_mode": _one_of("--use_peft, which is always LoRA", {"lora": {}}),
    "config_name": Spelling(
        "--model_name_or_path with --from_scratch", lambda name: {"model_name_or_path": name, "from_scratch": True}
    ),
    "test_split_size": Spelling("--eval_fraction, or --eval_rows for a number of rows", held_out_setting),
    "validation_split_percentage": Spelling(
        "--eval_fraction", lambda share: {"eval_fraction": coerce("validation_split_percentage", share, float) / 100}
    ),
    "text_column": _column_for("text"),
    "rejected_text_column": _column_for("rejected"),
    "prompt_text_column": _column_for("prompt"),
    "dataset_prompt_column": _column_for("question"),
    "reward_model_name_or_path": Spelling("--reward_funcs", lambda name: {"reward_funcs": [name]}),
    "no_push_system_prompt": Spelling("--push_system_prompt false", lambda on: {"push_system_prompt": not _is_on(on)}),
    "dataset_mixer": Spelling("dataset_mixture", _convert_dataset_mixer),
    "dataset_splits": Spelling("--dataset_train_split and --dataset_eval_split", _convert_dataset_splits),
    "max_target_length": Spelling("it applied only to encoder-decoder models"),
    "logging_dir": Spelling("TensorBoard logs go to runs/ in the output folder"),
    "save_safetensors": Spelling("weights are always saved as safetensors"),
    "dataset_kwargs": Spelling("the recipe tokenises the rows itself, with one BOS and one end token"),
    "overwrite_cache": Spelling("the cache notices changed data by itself"),
}
SPELLINGS = {old: _another_name_for(new) for new, old_names in _RENAMED.items() for old in old_names} | _CONVERTED


def names_for(setting: str) -> tuple[str, ...]:
    """Return a setting's own name, followed by the names that other tools have for it."""
    if setting == "dataset_mixture":
        return setting, "dataset_mixer"
    return setting, *_RENAMED.get(setting, ())


def is_older_spelling(name: str, types: Mapping[str, Any]) -> bool:
    """Return whether `name` must be translated, in a command whose settings have these `types`."""
    if name not in SPELLINGS:
        return False
    # A trainer's config may still have an outdated field, such as `gradient_checkpointing`. In a command that doesn't
    # train, a field with such a name is that command's own.
    has_trainer_config = "learning_rate" in types
    return name not in types or has_trainer_config
