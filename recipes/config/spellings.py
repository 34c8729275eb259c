"""The one table of older spellings: transformers 4, early TRL, alignment-handbook, open-r1 and AutoTrain."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from recipes.config.values import coerce
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


class Spelling(NamedTuple):
    today: str  # for the notice and the docs; where `convert` is None, why it has no effect
    convert: Callable[[Any], dict[str, Any]] | None = None


def _renamed(name: str) -> Spelling:
    return Spelling(f"--{name}", lambda value: {name: value})


def _is_on(value: Any) -> bool:
    return coerce("this switch", value, bool)


def _switch(name: str, value: str) -> Spelling:
    return Spelling(f"--{name} {value}", lambda on: {name: value} if _is_on(on) else {})


def _one_of(today: str, choices: dict[str, dict[str, Any]]) -> Spelling:
    def convert(value: Any) -> dict[str, Any]:
        key = "none" if value is False else str(value).lower()
        if key not in choices:
            raise Refusal(f"it takes one of {', '.join(choices)}, not {value!r}.")
        return choices[key]

    return Spelling(today, convert)


def _column(field: str) -> Spelling:
    return Spelling(f"--columns {field}=NAME", lambda value: {"columns": {field: str(value)}})


def _warmup(value: Any) -> dict[str, Any]:
    ratio = coerce("warmup_ratio", value, float)
    if not 0 <= ratio <= 1:
        raise Refusal("it takes a share from 0 to 1.")
    return {"warmup_steps": min(ratio, 1 - 1e-9)} if ratio else {}  # exactly 1 would mean one step


def _mixer(value: Any) -> dict[str, Any]:
    weights = coerce("dataset_mixer", value, dict).items()
    return {"dataset_mixture": {"datasets": [{"id": name, "weight": coerce(name, w, float)} for name, w in weights]}}


def _splits(value: Any) -> dict[str, Any]:
    names = coerce("dataset_splits", value, list[str])
    by_use = {
        "train": [name for name in names if "train" in name],
        "eval": [name for name in names if "train" not in name],
    }
    return {f"dataset_{use}_split": "+".join(splits) for use, splits in by_use.items() if splits}


def held_out_setting(test_split_size: Any) -> dict[str, Any]:
    """Return our setting for alignment-handbook's `test_split_size`, which is a share, or a number of rows."""
    size = coerce("test_split_size", test_split_size, float)
    if size < 1:
        return {"eval_fraction": size}
    return {"eval_rows": coerce("test_split_size", size, int)}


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
SPELLINGS = {old: _renamed(new) for new, olds in _RENAMED.items() for old in olds} | {
    "warmup_ratio": Spelling("--warmup_steps, below 1", _warmup),
    "group_by_length": _switch("train_sampling_strategy", "group_by_length"),
    "shuffle": Spelling(
        "the default, and --train_sampling_strategy sequential turns it off",
        lambda on: {} if _is_on(on) else {"train_sampling_strategy": "sequential"},
    ),
    "use_flash_attention_2": _switch("attn_implementation", "flash_attention_2"),
    "disable_gradient_checkpointing": Spelling(
        "--activation_checkpointing, reversed", lambda off: {"activation_checkpointing": not _is_on(off)}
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
    "test_split_size": Spelling("--eval_fraction, or from 1 up --eval_rows", held_out_setting),
    "validation_split_percentage": Spelling(
        "--eval_fraction", lambda share: {"eval_fraction": coerce("validation_split_percentage", share, float) / 100}
    ),
    "text_column": _column("text"),
    "rejected_text_column": _column("rejected"),
    "prompt_text_column": _column("prompt"),
    "dataset_prompt_column": _column("question"),
    "reward_model_name_or_path": Spelling("--reward_funcs", lambda name: {"reward_funcs": [name]}),
    "no_push_system_prompt": Spelling("--push_system_prompt false", lambda on: {"push_system_prompt": not _is_on(on)}),
    "dataset_mixer": Spelling("dataset_mixture", _mixer),
    "dataset_splits": Spelling("--dataset_train_split and --dataset_eval_split", _splits),
    "max_target_length": Spelling("it applied only to encoder-decoder models"),
    "logging_dir": Spelling("TensorBoard logs go to runs/ in the output folder"),
    "save_safetensors": Spelling("weights are always saved as safetensors"),
    "dataset_kwargs": Spelling("the recipe tokenises the rows itself, with one BOS and one end token"),
    "overwrite_cache": Spelling("changed data is noticed by its content"),
}


def names_for(setting: str) -> tuple[str, ...]:
    """Return a setting's own name, followed by the names that other tools have for it."""
    if setting == "dataset_mixture":
        return setting, "dataset_mixer"
    return setting, *_RENAMED.get(setting, ())


def is_older_spelling(name: str, types: Mapping[str, Any]) -> bool:
    """A trainer's config may still have the field. In a command without one, a field of that name is its own."""
    return name in SPELLINGS and (name not in types or "learning_rate" in types)


def translate(values: Mapping[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    """Today's settings, in their fields' types. Unknown names are left for the caller to refuse."""
    values = dict(values)
    if str(values.get("scale_rewards")).lower() in ("true", "false"):  # TRL's field is text, and takes these too
        values["scale_rewards"] = "group" if _is_on(values["scale_rewards"]) else "none"
    if values.get("truncation_mode"):
        values.setdefault("cut_long_rows", True)
    result = {
        name: coerce(name, value, types[name]) if name in types else value
        for name, value in values.items()
        if not is_older_spelling(name, types)
    }
    origins = {name: name for name in result}
    for old, value in values.items():
        if not is_older_spelling(old, types) or value is None:
            continue
        today, convert = SPELLINGS[old]
        if convert is None:
            notice(f"{old} has no effect any more: {today}")
            continue
        try:
            converted = convert(value)
        except Refusal as error:
            raise Refusal(f"--{old}: {error}") from None
        if converted.keys() - types.keys():
            raise Refusal(f"--{old} ({today}) is not a setting of this command. Leave it out.")
        notice(f"{old} is now {today}")
        for name, new in converted.items():
            new = coerce(name, new, types[name])
            known = result.get(name, new)
            if isinstance(known, dict) and isinstance(new, dict):
                known, new = new | known, known | new
            elif name == "reward_funcs" and name in result:  # TRL's script puts the model before the functions
                known = new = new + known
            if known != new:
                raise Refusal(f"--{old} and --{origins[name]} set {name} to {new!r} and {known!r}. Give only one.")
            result[name], origins[name] = new, origins.get(name, old)
    modules = result.get("lora_target_modules")
    if isinstance(modules, list) and re.fullmatch(r"[\w., -]+", modules[0]):
        result["lora_target_modules"] = [name.strip() for item in modules for name in item.split(",")]
    if result.get("packing_strategy") == "ffd":
        notice("packing_strategy ffd is now bfd")
        result["packing_strategy"] = "bfd"
    if result.get("logging_steps") == -1:
        notice("logging_steps -1 is now the default: the interval is chosen from the run's length")
        del result["logging_steps"]
    fsdp = result.get("fsdp")
    if isinstance(fsdp, str) and fsdp.lower() in ("", "true", "false"):
        result["fsdp"] = fsdp.lower() == "true"
    elif isinstance(fsdp, str):
        notice(f"fsdp {fsdp!r} is now --fsdp with --fsdp_config")
    return result
