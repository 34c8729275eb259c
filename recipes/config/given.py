"""Collect the settings that the user gave: those in a YAML config file, overridden by flags or Python values."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from recipes.compat.settings import current_run_yaml
from recipes.config.conversion import coerce
from recipes.config.spellings import SPELLINGS, held_out_setting
from recipes.config.translation import translate
from recipes.config.values import field_types, with_python_values
from recipes.config.yaml_files import read_yaml
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.files import check_version

# The three ways to name the train data. A run uses one of them.
DATA_SOURCES = ("dataset_name", "datasets", "dataset_mixture")
_PARTS_OF_A_DATA_SOURCE = ("dataset_config", "dataset_train_split", "dataset_eval_split")
_HELD_OUT_SIZES = ("eval_fraction", "eval_rows")
# Each pair is two ways to give one thing. A flag for either one replaces whichever of the two the config file has.
_ALTERNATIVES = (
    _HELD_OUT_SIZES,
    ("system_prompt", "system_prompt_file"),
    ("judge_rubric", "judge_rubric_file"),
    ("answer_columns", "label_column"),
)


def given_settings(classes: tuple[type, ...], values: Mapping[str, Any], command: str) -> dict[str, Any]:
    """Return `values` merged over the YAML file that `values["config"]` names, if there is one.

    Other tools' names for settings are translated, and each value is converted to the type of its field in `classes`.
    An unknown setting is refused, and so is a config file that was written for another recipe than `command`.
    """
    types = field_types(classes)
    overrides = with_python_values(values)
    config_file = overrides.pop("config", None)

    config: dict[str, Any] = {}
    if config_file:
        config = _translate_known(_read_config(Path(config_file), command), types, config_file)
        config = _merge({}, config)
    return _merge(config, _translate_known(overrides, types))


def config_defaults(path: str | os.PathLike) -> dict[str, Any]:
    """Return the `defaults` of a run.yaml: the values that its run used for all settings that it doesn't list."""
    return coerce("defaults", _load_config_file(Path(path)).get("defaults", {}), dict)


def unknown_setting(name: str, known: Iterable[str], is_flag: bool = False, config_file: str | None = None) -> Refusal:
    """Return the error for a misspelt setting, with a suggestion if a known name is close to it."""
    dashes = "--" if is_flag else ""
    if is_flag:
        message = f"Unknown flag --{name}."
    elif config_file:
        message = f"Unknown setting in {config_file}: {name}."
    else:
        message = f"Unknown setting {name}."

    suggestions = difflib.get_close_matches(name, [*set(known) - SPELLINGS.keys(), "config"], n=1)
    if suggestions:
        message += f" Did you mean {dashes}{suggestions[0]}?"
    return Refusal(f"{message} --help-all lists all settings.")


def _translate_known(values: dict[str, Any], types: dict[str, Any], config_file: str | None = None) -> dict[str, Any]:
    """Return `values` under the settings' current names. Refuse a name that is neither current nor an older one."""
    unknown = [name for name in values if name not in types and name not in SPELLINGS]
    if unknown:
        raise unknown_setting(str(unknown[0]), types, config_file=config_file)
    return translate(values, types)


def _merge(config: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Return the config file's settings overridden by the flags, without those that the flags make obsolete."""
    for alternatives in _ALTERNATIVES:
        if any(flags.get(name) is not None for name in alternatives):
            config = _without(config, alternatives)
    config = _without_replaced_data(config, flags)
    if config.get("expected_weights"):
        config = config | {"expected_weights": _weights_still_expected(config["expected_weights"], flags)}

    # Other tools' configs name a repository in case they are asked to push. That alone is not a request to push.
    only_names_repository = config.get("hub_model_id") and "push_to_hub" not in config
    has_hub_flags = any(name.startswith("hub_") for name in flags)
    if only_names_repository and not has_hub_flags:
        config = config | {"push_to_hub": False}
    return config | flags


def _without_replaced_data(config: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Drop the config's train data and its split names, if the flags name train data in one of the other two ways."""
    replaced = [name for name in DATA_SOURCES if config.get(name) and name not in flags]
    flags_name_data = any(flags.get(name) for name in DATA_SOURCES)
    if not (replaced and flags_name_data):
        return config

    held_out_size = (config.get("dataset_mixture") or {}).get("test_split_size")
    config = _without(config, (*DATA_SOURCES, *_PARTS_OF_A_DATA_SOURCE))
    message = f"The data on the command line replaces the config file's {replaced[0]} and its split names."

    # The size was chosen for the other data, so it is kept only if the run would otherwise have nothing to evaluate on.
    merged = config | flags
    asks_to_evaluate = merged.get("do_eval") or merged.get("eval_steps") or merged.get("eval_strategy", "no") != "no"
    flags_name_eval_data = flags.keys() & {"eval_dataset_name", "dataset_eval_split", *_HELD_OUT_SIZES}
    if held_out_size and asks_to_evaluate and not flags_name_eval_data:
        [(name, size)] = held_out_setting(held_out_size).items()
        config[name] = size
        message += f" The run is to be evaluated, so the mixture's test_split_size still applies, as --{name} {size}."
    notice(message)
    return config


def _weights_still_expected(expected: dict[str, str], changed_settings: Iterable[str]) -> dict[str, str]:
    """Return `expected_weights` without the models that a flag names, since the user wants those as they are now."""
    model_settings = {name for name in changed_settings if name.endswith(("model_name_or_path", "model_revision"))}
    if model_settings & {"model_name_or_path", "model_revision"}:
        return {}  # The other models, such as the reference, default to this one.
    if model_settings:
        return {role: weights for role, weights in expected.items() if role == "model"}
    return expected


def _without(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _load_config_file(path: Path) -> dict[str, Any]:
    """Return the settings in a YAML file, updated if it is the run.yaml of an earlier release."""
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise Refusal(f"{path} is not a config file. It must have one `name: value` line for each setting.")
    return current_run_yaml(content, path)


def _read_config(path: Path, command: str) -> dict[str, Any]:
    """Return the settings in a config file, after handling the entries that are not settings."""
    values = _load_config_file(path)
    values.pop("defaults", None)  # `config_defaults` reads them.
    values.pop("release", None)

    format_version = coerce("format_version", values.pop("format_version", 0), int)
    check_version({"format_version": format_version}, path)

    recipe = values.pop("recipe", command)
    if recipe != command:
        raise Refusal(f"{path} has the settings of the {recipe} recipe. Run `recipes {recipe} --config {path}`.")

    environment = coerce("env", values.pop("env", {}), dict)  # TRL's config files can set environment variables.
    if environment:
        os.environ.update({str(name): str(value) for name, value in environment.items()})
        notice(
            f"The environment variables {', '.join(environment)} are now set from the config file. A variable that a "
            "library reads when it is imported must be set in the shell instead."
        )
    return values
