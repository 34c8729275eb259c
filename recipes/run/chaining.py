"""Start a stage from an earlier stage's adapter. That adapter is trained further, so the result loads on its base."""

import copy
import shlex
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel

from recipes.config.settings import Settings
from recipes.run.about import as_trained
from trainers.adapters import train_tokens
from trainers.console import notice
from trainers.errors import Refusal
from trainers.origin import Origin

# Each setting, and PEFT's name for it.
_MAY_GROW = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "use_rslora": "use_rslora",
    "lora_target_modules": "target_modules",
}
_FIXED = {
    "use_dora": "use_dora",
    "lora_modules_to_save": "modules_to_save",
    "lora_target_parameters": "target_parameters",
}


def continue_adapter(
    settings: Settings, origin: Origin, skeleton: PreTrainedModel, new_token_ids: list[int]
) -> LoraConfig | None:
    """Take over the adapter's settings that the user left open. Returns a config if they ask for a larger one."""
    trained_with = as_trained(origin)
    for name in ("load_in_4bit", "load_in_8bit"):
        if getattr(trained_with, name) and name not in settings.given:
            notice(f"{origin.name} was trained with --{name}; to start from exactly that model, give it too or merge")
    if not settings.model.use_peft:
        return None
    saved: Any = origin.adapter
    saved.lora_dropout = settings.given.get("lora_dropout", getattr(saved, "lora_dropout", 0.0))
    grown = copy.deepcopy(saved)
    for name, field in (_MAY_GROW | _FIXED).items():
        has, wants = getattr(saved, field, None), getattr(settings.model, name)
        if settings.given.get(name) is None:
            if isinstance(has, int | float):
                settings.pick(**{name: has})
        elif _as_set(wants) != _as_set(has):
            if name in _FIXED or not _can_grow(saved) or _would_shrink(name, has, wants, skeleton):
                shown = [", ".join(sorted(map(str, _as_set(value)))) for value in (wants, has)]
                raise _merge_first(origin, f"has --{name} {shown[1]}, and can't change to {shown[0]}. Leave that out")
            setattr(grown, field, set(wants) if isinstance(wants, list) else wants)
    settings.pick(lora_dropout=saved.lora_dropout)
    if new_token_ids and not _can_grow(saved):
        raise _merge_first(origin, "can't take a template's new tokens. Keep its template")
    train_tokens(grown, skeleton, new_token_ids)
    return None if grown == saved else grown


def _can_grow(config: Any) -> bool:
    """Other kinds of adapter differ from layer to layer, or change their base when they are made."""
    is_plain = isinstance(config, LoraConfig) and config.init_lora_weights in (True, "gaussian")
    return is_plain and not (config.rank_pattern or config.alpha_pattern or config.target_parameters)


def _would_shrink(name: str, has: Any, wants: Any, skeleton: PreTrainedModel) -> bool:
    def layers(targets: Any) -> set[str]:
        with torch.device("meta"):
            config = LoraConfig(target_modules=targets, task_type=task)
            return set(get_peft_model(copy.deepcopy(skeleton), config).targeted_module_names)

    task = "CAUSAL_LM" if skeleton.can_generate() else "SEQ_CLS"
    if name == "lora_target_modules":
        try:
            return not layers(has) <= layers(wants)
        except ValueError as error:
            raise Refusal(f"--lora_target_modules: {error}") from error
    return name == "lora_r" and wants < has


def _as_set(value: Any) -> set[Any]:
    return set(value) if isinstance(value, list | set) else {value}


def _merge_first(origin: Origin, problem: str) -> Refusal:
    command = f"recipes merge {shlex.quote(origin.name)} --output_dir DIR"
    return Refusal(f"The adapter {origin.name} {problem}, or merge it first: {command}")
