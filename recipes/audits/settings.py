"""The settings of an audit. Without a model they are only about the data, and reading them imports no PyTorch."""

import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from recipes import sft
from recipes.toolkit import RECIPES, DataArguments, Recipe, given_settings, parse_flags
from trainers import Refusal


@dataclass
class AuditArguments:
    model_name_or_path: str | None = None
    folds: int | None = None
    output_dir: str | None = None
    write_clean: str | None = None
    # These are settings of the trainer's config that also affect how rows are read.
    seed: int = 42
    data_seed: int | None = None
    dataset_text_field: str = "text"


class AuditSettings(NamedTuple):
    values: dict[str, Any]  # the settings for reading the rows, and with folds for training on them
    folds: int | None
    folder: Path
    clean_file: str | None  # where to write a copy of the data without duplicates, leaks and unusable rows
    label_is_verdict: bool  # A `label` of 1 or 0 means a good or a bad answer, because the config is one of kto.


_CLASSES_WITHOUT_TRAINING = (AuditArguments, DataArguments)
_READING_SETTINGS = {field.name for field in fields(DataArguments)} | {"seed", "data_seed", "dataset_text_field"}
_UNSUPPORTED = ("push_to_hub", "dry_run", "streaming", "eval_fold", "resume_from_checkpoint", "merge_adapter")


def parse_audit_flags(argv: Sequence[str], help_text: str) -> dict[str, Any]:
    """Return the settings in `argv`. TRL is imported only if they include one that isn't about the data."""
    if "--help-all" not in argv:
        try:
            return parse_flags(_CLASSES_WITHOUT_TRAINING, argv, help_text)
        except Refusal:
            pass  # It may be one of sft's flags. If not, the error is raised again below.
    return parse_flags(_classes_with_training(), argv, help_text)


def resolve_audit_settings(flags: dict[str, Any]) -> AuditSettings:
    """Return the checked settings of an audit, merged over the data settings of any config file."""
    flags = dict(flags)
    config_file = flags.pop("config", None)
    values = _convert_flags(flags)
    folds = values.pop("folds", None)
    folder = Path(values.pop("output_dir", "outputs/audit")).expanduser()
    clean_file = values.pop("write_clean", None)
    _check(values, folds)
    if not config_file:
        return AuditSettings(values, folds, folder, clean_file, label_is_verdict=False)

    recipe, data_settings = _read_data_settings(config_file, flags)
    return AuditSettings(data_settings | values, folds, folder, clean_file, recipe.format.label_is_verdict)


def _classes_with_training() -> tuple[type, ...]:
    """Return the settings dataclasses of an audit that trains models, as it does with --folds."""
    return (AuditArguments, *sft.RECIPE.dataclasses)


def _convert_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the given flags as typed settings. sft's training flags are tried only if they are needed."""
    if not flags.get("folds"):
        try:
            return given_settings(_CLASSES_WITHOUT_TRAINING, flags, "sft")
        except Refusal:
            pass  # For one of sft's flags, `_check` has a better message.
    return given_settings(_classes_with_training(), flags, "sft")


def _check(values: dict[str, Any], folds: int | None) -> None:
    """Raise `Refusal` for settings that an audit doesn't support, or that need both a model and --folds."""
    model = values.get("model_name_or_path")
    if model and Path(model).is_file():
        raise Refusal(f"The first argument must be a model, but {model} is a file. Name the data with --dataset_name.")
    if folds is not None and (folds < 2 or not model):
        raise Refusal("--folds must be at least 2, and needs a model to train as the first argument.")
    if model and not folds:
        raise Refusal("A model is used only for cross-validation. Add --folds 3, or remove the model.")

    for name in _UNSUPPORTED:
        if values.get(name):
            raise Refusal(f"An audit doesn't support --{name}. Remove it.")
    training_settings = sorted(values.keys() - _READING_SETTINGS)
    if training_settings and not folds:
        raise Refusal(
            f"--{training_settings[0]} has no effect without a model and --folds. Add a model and --folds, or remove "
            f"--{training_settings[0]}."
        )


def _read_data_settings(config_file: str | os.PathLike, flags: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """Return the first recipe that accepts a config file, and the file's settings about the data."""
    data_flags = {name: value for name, value in flags.items() if name in _READING_SETTINGS}
    errors = []
    for recipe_name in RECIPES:
        recipe = importlib.import_module(f"recipes.{recipe_name}").RECIPE
        try:
            given = given_settings(recipe.dataclasses, data_flags | {"config": config_file}, recipe_name)
        except Refusal as error:
            errors.append(error)
            continue
        usable = _READING_SETTINGS - set(_UNSUPPORTED)
        return recipe, {name: value for name, value in given.items() if name in usable}
    raise errors[0]
