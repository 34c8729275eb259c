"""Translate other tools' names and values of settings into this package's, and convert each value to its type."""

import re
from collections.abc import Mapping
from typing import Any

from recipes.config.conversion import coerce
from recipes.config.spellings import SPELLINGS, is_older_spelling
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

_NAMES_WITH_COMMAS = re.compile(r"[\w., -]+")  # such as "q_proj,v_proj", and not a regular expression


def translate(values: Mapping[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under this package's names, with each value converted to its entry in `types`."""
    values = _with_implied_values(values)
    settings = {
        name: coerce(name, value, types[name]) for name, value in values.items() if not is_older_spelling(name, types)
    }

    given_as = {name: name for name in settings}  # the name by which the user gave each setting, for messages
    for old_name, value in values.items():
        if value is None or not is_older_spelling(old_name, types):
            continue
        for name, new_value in _convert_older_spelling(old_name, value, types).items():
            if name in settings:
                new_value = _combine(name, settings[name], new_value, given_as[name], old_name)
            settings[name] = new_value
            given_as.setdefault(name, old_name)

    _update_older_values(settings)
    return settings


def _with_implied_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values with what TRL's `scale_rewards` and `truncation_mode` mean here."""
    values = dict(values)
    scale_rewards = str(values.get("scale_rewards")).lower()
    if scale_rewards in ("true", "false"):  # TRL annotates the field as text, and also takes a boolean.
        values["scale_rewards"] = "group" if scale_rewards == "true" else "none"
    if values.get("truncation_mode"):  # Whoever says how to truncate wants rows truncated, and not dropped.
        values.setdefault("cut_long_rows", True)
    return values


def _convert_older_spelling(old_name: str, value: object, types: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that another tool's setting stands for, and tell the user."""
    today, convert = SPELLINGS[old_name]
    if convert is None:
        notice(f"The setting {old_name} has no effect: {today}. Continuing without that setting.")
        return {}
    try:
        converted = convert(value)
    except Refusal as error:
        raise Refusal(f"--{old_name}: {error}") from None
    if converted.keys() - types.keys():
        raise Refusal(f"--{old_name} ({today}) is not a setting of this command. Remove it.")
    notice(f"The setting {old_name} is now {today}. Continuing with the value converted to the new form.")
    return {name: coerce(name, new_value, types[name]) for name, new_value in converted.items()}


def _combine(name: str, first: Any, second: Any, first_flag: str, second_flag: str) -> Any:
    """Return the value of a setting that two flags have given, or raise `Refusal` if they contradict each other."""
    if isinstance(first, dict) and isinstance(second, dict):
        if all(first[key] == second[key] for key in first.keys() & second.keys()):
            return first | second
    elif name == "reward_funcs":
        return second + first  # TRL's script puts --reward_model_name_or_path before the functions.
    elif first == second:
        return second
    raise Refusal(f"--{second_flag} and --{first_flag} set {name} to {second!r} and {first!r}. Give only one of them.")


def _update_older_values(settings: dict[str, Any]) -> None:
    """Rewrite, in place, the values that other tools or earlier versions of the libraries write differently."""
    modules = settings.get("lora_target_modules")
    if isinstance(modules, list) and _NAMES_WITH_COMMAS.fullmatch(modules[0]):
        settings["lora_target_modules"] = [name.strip() for item in modules for name in item.split(",")]

    if settings.get("packing_strategy") == "ffd":
        notice("--packing_strategy ffd is now called bfd. Continuing with bfd.")
        settings["packing_strategy"] = "bfd"

    if settings.get("logging_steps") == -1:
        notice("--logging_steps -1 is the default here: the interval is chosen from the run's length.")
        del settings["logging_steps"]

    fsdp = settings.get("fsdp")
    if isinstance(fsdp, str) and fsdp.lower() in ("", "true", "false"):
        settings["fsdp"] = fsdp.lower() == "true"
    elif isinstance(fsdp, str):
        notice(
            f"--fsdp {fsdp!r} is now written as --fsdp, with its options in --fsdp_config. Continuing with the value "
            "as it was given."
        )
