"""Check that each setting that the user gave has an effect, and that numbers which must be positive are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from recipes.config.values import defaults_of, with_rule
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


class Dependents(NamedTuple):
    """Settings that have no effect unless another setting, the switch, is on. --lora_r depends on --use_peft."""

    switch: str
    names: tuple[str, ...]
    on: tuple[str, ...] = ()  # the switch's values that count as on. By default, any true value does.
    others: tuple[str, ...] = ()  # other switches that give these settings an effect too

    def is_on(self, values: Mapping[str, Any]) -> bool:
        """Return whether the switch is on in `values`, so that the dependent settings have an effect."""
        value = values[self.switch] or any(values.get(name) for name in self.others)
        if not self.on:
            return bool(value)
        items = value if isinstance(value, list) else [value]  # DPO's --loss_type takes several.
        return any(item in self.on for item in items)


_LORA_SETTINGS = (
    "lora_r", "lora_alpha", "lora_dropout", "lora_task_type", "use_rslora", "use_dora", "merge_adapter",
    "lora_target_modules", "lora_target_parameters", "lora_modules_to_save",
)  # fmt: skip
_HUB_SETTINGS = ("hub_model_id", "hub_token", "hub_strategy", "hub_revision", "push_each_evaluation")
SHARED_DEPENDENTS = (
    Dependents("use_peft", _LORA_SETTINGS),
    Dependents("load_in_4bit", ("bnb_4bit_quant_type", "use_bnb_nested_quant", "bnb_4bit_quant_storage")),
    Dependents("streaming", ("shuffle_buffer_size",)),
    Dependents("eval_dataset_name", ("eval_dataset_config",)),
    Dependents("dataset_name", ("dataset_config",), others=("eval_dataset_name",)),
    Dependents("use_liger_kernel", ("liger_kernel_config",)),
    Dependents("fsdp", ("fsdp_config",)),
    Dependents("eval_strategy", ("eval_steps",), on=("steps",)),
    Dependents("eval_strategy", ("eval_delay",), on=("steps", "epoch")),
    Dependents("save_strategy", ("save_steps",), on=("steps",)),
    Dependents("logging_strategy", ("logging_steps",), on=("steps",)),
    Dependents("push_to_hub", _HUB_SETTINGS),
    Dependents("push_to_hub", ("hub_private_repo",), others=("trackio_space_id", "log_completions_hub_repo")),
)
# The libraries' settings that must be above 0. This package's own have the rule "positive".
POSITIVE = (
    "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "num_train_epochs",
    "lora_r", "save_steps", "eval_steps", "logging_steps",
)  # fmt: skip


def effective_settings(
    classes: tuple[type, ...],
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
    own_dependents: tuple[Dependents, ...] = (),
) -> dict[str, Any]:
    """Return the `given` settings without those whose switch the user has turned off.

    That lets `--use_peft false` override a config file that has LoRA settings. But if the switch is off only by
    default, the user has probably forgotten it, and its dependents are refused.
    """
    values = {**defaults_of(classes), **defaults, **given}
    kept = dict(given)
    for group in (*SHARED_DEPENDENTS, *own_dependents):
        in_use = [name for name in group.names if kept.get(name) not in (None, False)]
        if not in_use or group.switch not in values or group.is_on(values):
            continue
        if group.switch not in given:
            needed_flag = f"--{group.switch} {' or '.join(group.on)}".strip()
            raise Refusal(f"--{in_use[0]} has no effect without {needed_flag}. Add that flag, or remove --{in_use[0]}.")
        notice(f"Ignoring {', '.join(in_use)}, which have no effect because {group.switch} is {given[group.switch]}.")
        for name in in_use:
            del kept[name]

    _refuse_non_positive(classes, kept)
    return kept


def _refuse_non_positive(classes: tuple[type, ...], given: Mapping[str, Any]) -> None:
    """Refuse a given value of 0 or less for any setting that must be positive."""
    for name in (*POSITIVE, *with_rule(classes, "positive")):
        if given.get(name) is not None and given[name] <= 0:
            raise Refusal(f"--{name} must be above 0, not {given[name]:g}.")
