"""Start from an earlier stage. Its adapter is trained further, so that the result loads on the same base."""

import copy
import json
import shlex
from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from transformers import PreTrainedModel

from recipes.config.settings import Settings
from recipes.data.splits.base import Split
from recipes.task.record import QUANTIZATION, TrainingRecord, as_trained, remembered_system_prompt
from trainers.models.adapters import SCORE_HEADS, train_tokens
from trainers.models.heads import LM_HEAD
from trainers.models.source import ModelSource
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

_MAY_CHANGE = ("lora_dropout", "lora_r", "lora_alpha", "use_rslora", "lora_target_modules")
_FIXED = ("use_dora", "lora_modules_to_save", "lora_target_parameters")


def continue_adapter(
    settings: Settings, source: ModelSource, skeleton: PreTrainedModel, new_token_ids: list[int]
) -> tuple[Settings, LoraConfig | None]:
    """The settings with the adapter's own where the user left them open, and its config if they ask for a change."""
    trained_with = as_trained(source)
    other = [name for name in QUANTIZATION if getattr(trained_with, name) != getattr(settings.model, name)]
    if trained_with.is_quantized and other:
        flags = " ".join(f"--{name} {_shown(getattr(trained_with, name))}" for name in other)
        notice(f"{source.name} was trained with {flags}; to start from exactly that model, give that too or merge it")
    if not settings.model.use_peft:
        return settings, None
    saved: PeftConfig = source.adapter
    grown = copy.deepcopy(saved)
    for name in (*_MAY_CHANGE, *_FIXED):
        field = name if name in ("lora_dropout", "lora_alpha") else name.removeprefix("lora_")  # PEFT's name for it
        has, wants = getattr(saved, field, None), getattr(settings.model, name)
        if settings.given.get(name) is None:
            if isinstance(has, int | float):
                settings = settings.with_chosen(**{name: has})
        elif _as_set(wants) != _as_set(has):
            if name != "lora_dropout" and not _can_grow(saved):
                raise _merge_first(source, f"is not plain LoRA, so its --{name} can't change. Leave that out")
            if name in _FIXED or _would_shrink(name, has, wants, skeleton):
                change = f"has --{name} {_shown(has)}, and can't change to {_shown(wants)}"
                raise _merge_first(source, f"{change} and keep what it learnt. Leave that out")
            setattr(grown, field, set(wants) if isinstance(wants, list) else wants)
    if new_token_ids and not _can_grow(saved):
        raise _merge_first(source, "is not plain LoRA, so it can't take a template's new tokens. Keep its template")
    train_tokens(grown, skeleton, new_token_ids)
    return settings, None if grown == saved else grown


def notice_other_system_prompts(settings: Settings, frozen: Iterable[ModelSource | None], split: Split) -> None:
    """A frozen language model gets this run's prompts, and not those that it was trained on."""
    for source in filter(None, frozen):
        own = TrainingRecord.read(source).system_prompt if source.head is LM_HEAD else None
        if own and own != remembered_system_prompt(settings, split):
            notice(f"{source.name} remembers a system prompt that these rows lack; --system_prompt gives it to them")


def notice_other_format(settings: Settings, source: ModelSource, split: Split) -> None:
    record = TrainingRecord.read(source)
    if record.chat_template_kwargs and settings.data.chat_template_kwargs is None:
        kwargs = shlex.quote(json.dumps(record.chat_template_kwargs))
        notice(f"{source.name} was trained with --chat_template_kwargs {kwargs}; give it again")
    if record.system_prompt and split.format.has_prompts and not remembered_system_prompt(settings, split):
        notice(f"{source.name} remembers a system prompt, and this run won't; --system_prompt gives it to these rows")
    if settings.data.chat_template != "auto" or not split.format.has_prompts:
        return
    earlier, now, name = record.prompt_format, split.counts.prompt_format, source.name
    if earlier == "chat" and now != "chat":
        notice(f"{name} was trained on chats, and these rows stay raw; --chat_template tokenizer makes them chats")
    elif earlier == "question" and now == "chat":
        notice(f"{name} was trained without a template, and these rows get one; --chat_template none keeps it off")


def _can_grow(config: PeftConfig) -> bool:
    """Other kinds of adapter differ from layer to layer, or change their base when they are made."""
    is_plain = isinstance(config, LoraConfig) and config.init_lora_weights in (True, "gaussian")
    return is_plain and not (config.rank_pattern or config.alpha_pattern or config.target_parameters)


def _would_shrink(name: str, has: Any, wants: Any, skeleton: PreTrainedModel) -> bool:
    if name == "lora_target_modules":
        return not _adapted_layers(skeleton, has) <= _adapted_layers(skeleton, wants)
    return name == "lora_r" and wants < has


def _adapted_layers(skeleton: PreTrainedModel, targets: str | Iterable[str]) -> set[str]:
    config = LoraConfig(target_modules=targets, task_type="CAUSAL_LM" if skeleton.can_generate() else "SEQ_CLS")
    try:
        with torch.device("meta"):
            return set(get_peft_model(copy.deepcopy(skeleton), config).targeted_module_names)
    except ValueError as error:
        raise Refusal(f"--lora_target_modules: {error}") from error


def _as_set(value: object) -> set[object]:
    """Less the score heads, which PEFT adds to a reward model's modules by itself."""
    return (set(value) if isinstance(value, list | set) else {value}) - SCORE_HEADS - {None}


def _shown(value: object) -> str:
    words = (str(item).lower() if isinstance(item, bool) else str(item) for item in _as_set(value))
    return " ".join(sorted(words)) or "unset"


def _merge_first(source: ModelSource, problem: str) -> Refusal:
    command = f"recipes merge {shlex.quote(source.name)} --output_dir DIR"
    return Refusal(f"The adapter {source.name} {problem}, or merge it first: {command}")
