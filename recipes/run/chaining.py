"""Start a run from the result of an earlier stage, as when dpo follows sft.

If that result is an adapter, the same adapter is trained further, so that the new result loads on the same base model.
The adapter may grow, by a higher rank, more layers or new tokens, but it can't lose what it has learnt.
"""

import copy
import shlex
from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from transformers import PreTrainedModel

from recipes.config.settings import Settings
from recipes.task.record import QUANTIZATION_SETTINGS, Task, base_model_arguments
from trainers.models.adapters import SCORE_HEADS, add_trainable_tokens
from trainers.models.heads import LM_HEAD
from trainers.models.source import ModelSource
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

# Each LoRA setting, with its name in PEFT's config.
_PEFT_NAMES = {
    "lora_dropout": "lora_dropout",
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "use_rslora": "use_rslora",
    "lora_target_modules": "target_modules",
    "use_dora": "use_dora",
    "lora_modules_to_save": "modules_to_save",
    "lora_target_parameters": "target_parameters",
}
_FIXED_FOR_AN_ADAPTER = ("use_dora", "lora_modules_to_save", "lora_target_parameters")


def continue_adapter(
    settings: Settings, source: ModelSource, skeleton: PreTrainedModel, new_token_ids: list[int]
) -> tuple[Settings, LoraConfig | None]:
    """Plan to train the saved adapter `source` further, and refuse any change that the adapter can't make.

    Returns the settings, which take the adapter's own values where the user gave none, and the adapter's new config.
    That config is None if the adapter stays as it is, or if the run trains all weights.
    """
    _notice_other_quantization(settings, source)
    if not settings.model.use_peft:
        return settings, None

    saved_config: PeftConfig = source.adapter
    new_config = copy.deepcopy(saved_config)
    for name, peft_name in _PEFT_NAMES.items():
        saved_value = getattr(saved_config, peft_name, None)  # An adapter that isn't LoRA lacks most of these.
        wanted_value = getattr(settings.model, name)
        if settings.given.get(name) is None:
            if isinstance(saved_value, int | float):  # This includes the switches, but not the lists of layers.
                settings = settings.with_chosen(**{name: saved_value})
        elif _as_set(wanted_value) != _as_set(saved_value):
            _refuse_impossible_change(source, name, saved_value, wanted_value, skeleton)
            setattr(new_config, peft_name, set(wanted_value) if isinstance(wanted_value, list) else wanted_value)

    if new_token_ids and not _is_plain_lora(saved_config):
        raise Refusal(
            f"The adapter {source.name} is not plain LoRA, so it can't be trained on the new tokens of another chat "
            f"template. Keep its own template, or merge it first: {_merge_command(source)}"
        )
    add_trainable_tokens(new_config, skeleton, new_token_ids)
    if new_config == saved_config:
        return settings, None
    return settings, new_config


def notice_other_system_prompts(task: Task, frozen: Iterable[ModelSource | None]) -> None:
    """Warn of each frozen language model, such as a teacher, that was trained with another system prompt.

    A frozen model gets this run's prompts as they are, without the system prompt that it was trained with.
    """
    for source in frozen:
        if source is None or source.head is not LM_HEAD:
            continue
        its_system_prompt = Task.read(source).system_prompt
        if its_system_prompt and its_system_prompt != task.system_prompt:
            notice(
                f"{source.name} was trained with a system prompt that this run's rows don't have. Continuing anyway. "
                "To add that system prompt to the rows, pass its text with --system_prompt."
            )


def notice_other_task(settings: Settings, source: ModelSource, task: Task) -> None:
    """Warn of what the model's earlier stage was trained with, and this run's `task` doesn't keep."""
    earlier = Task.read(source)
    if earlier.prompt_template and not task.prompt_template and settings.data.prompt_template is None:
        notice(
            f"{source.name} was trained with --prompt_template {shlex.quote(earlier.prompt_template)}, but this run's "
            "rows have neither those columns nor that form. Continuing anyway. The new model won't have the template."
        )
    if earlier.is_classifier and not task.is_classifier and settings.data.label_column is None:
        notice(
            f"{source.name} is a classifier, but this run has no label column {earlier.label_column}. Continuing "
            "anyway. To keep the new model a classifier, name its labels' column with --label_column."
        )
    if settings.data.chat_template != "auto":  # The user has chosen the form.
        return

    uses_chat_template = task.prompt_format == "chat"
    if earlier.prompt_format == "chat" and not uses_chat_template:
        notice(
            f"{source.name} was trained on chats, but this run's rows stay raw text. Continuing anyway. To format the "
            "rows as chats, pass --chat_template tokenizer."
        )
    elif earlier.prompt_format == "question" and uses_chat_template:
        notice(
            f"{source.name} was trained without a chat template, but this run's rows are formatted with one. "
            "Continuing anyway. To train without the template, pass --chat_template none."
        )


def _notice_other_quantization(settings: Settings, source: ModelSource) -> None:
    """Warn if the adapter was trained on a quantized base model, and this run loads that base differently."""
    trained_with = base_model_arguments(source)
    flags = []
    for name in QUANTIZATION_SETTINGS:
        earlier_value = getattr(trained_with, name)
        if earlier_value != getattr(settings.model, name):
            flags.append(f"--{name} {_as_flag_value(earlier_value)}")
    if trained_with.is_quantized and flags:
        notice(
            f"The adapter {source.name} was trained with {' '.join(flags)}. This run continues with its own, different "
            "quantization settings. To start from exactly that model, give this run the same quantization, or merge "
            "the adapter first."
        )


def _refuse_impossible_change(
    source: ModelSource, name: str, saved_value: Any, wanted_value: Any, skeleton: PreTrainedModel
) -> None:
    """Refuse a new value for the LoRA setting `name` if the saved adapter can't take it and keep its behaviour."""
    if name == "lora_dropout":  # It has no effect on the saved weights.
        return
    remedy = f"Remove that flag, or merge it first: {_merge_command(source)}"
    if not _is_plain_lora(source.adapter):
        raise Refusal(f"The adapter {source.name} is not plain LoRA, so its --{name} can't change. {remedy}")

    if name == "lora_target_modules":
        loses_weights = not _adapted_layers(skeleton, saved_value) <= _adapted_layers(skeleton, wanted_value)
    elif name == "lora_r":
        loses_weights = wanted_value < saved_value
    else:
        loses_weights = name in _FIXED_FOR_AN_ADAPTER
    if loses_weights:
        raise Refusal(
            f"The adapter {source.name} has --{name} {_as_flag_value(saved_value)}, and can't change to "
            f"{_as_flag_value(wanted_value)} without losing what it has learnt. {remedy}"
        )


def _is_plain_lora(config: PeftConfig) -> bool:
    """Return whether the adapter is an ordinary LoRA adapter, the only kind that can grow.

    Other kinds have settings that differ from layer to layer, or they change the base model when they are initialised.
    """
    if not isinstance(config, LoraConfig):
        return False
    leaves_base_unchanged = config.init_lora_weights in (True, "gaussian")
    differs_by_layer = config.rank_pattern or config.alpha_pattern or config.target_parameters
    return leaves_base_unchanged and not differs_by_layer


def _adapted_layers(skeleton: PreTrainedModel, target_modules: str | Iterable[str]) -> set[str]:
    """Return the full names of the layers to which PEFT would add LoRA for these --lora_target_modules."""
    task_type = "CAUSAL_LM" if skeleton.can_generate() else "SEQ_CLS"
    config = LoraConfig(target_modules=target_modules, task_type=task_type)
    try:
        with torch.device("meta"):
            return set(get_peft_model(copy.deepcopy(skeleton), config).targeted_module_names)
    except ValueError as error:
        raise Refusal(f"PEFT can't apply --lora_target_modules to this model: {error}") from error


def _as_set(value: object) -> set[object]:
    """Return a LoRA setting's value or values as a set, so that settings can be compared whatever their order.

    Score heads are left out, because PEFT adds them to a reward model's `modules_to_save` by itself.
    """
    values = set(value) if isinstance(value, list | set) else {value}
    return values - SCORE_HEADS - {None}


def _as_flag_value(value: object) -> str:
    """Return a setting's value as it is typed on the command line, or "unset" if it has none."""
    words = [str(item).lower() if isinstance(item, bool) else str(item) for item in _as_set(value)]
    return " ".join(sorted(words)) or "unset"


def _merge_command(source: ModelSource) -> str:
    return f"recipes merge {shlex.quote(source.name)} --output_dir DIR"
