"""Read flags, YAML and Python values into one dict of the settings that the user gave."""

import argparse
import difflib
import os
import sys
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from transformers import HfArgumentParser

from recipes.compat.settings import current_run_yaml
from recipes.config.spellings import SPELLINGS, held_out_setting, is_older_spelling, translate
from recipes.config.values import coerce, field_types, with_python_values
from recipes.config.yaml_files import read_yaml
from trainers.runtime.console import has_undecoded_bytes, notice
from trainers.runtime.errors import Refusal
from trainers.runtime.files import check_version

DATA_SOURCES = ("dataset_name", "datasets", "dataset_mixture")
_OF_SOURCES = ("dataset_config", "dataset_train_split", "dataset_eval_split")
_HELD_OUT_SIZES = ("eval_fraction", "eval_rows")
# Two ways to give one thing. A flag for either replaces whichever the config has.
_ALTERNATIVES = (_HELD_OUT_SIZES, ("system_prompt", "system_prompt_file"), ("judge_rubric", "judge_rubric_file"))


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See --help.")


def parse_flags(
    classes: tuple[type, ...], argv: Sequence[str], short_help: str, positional: Sequence[str] = ("model_name_or_path",)
) -> dict[str, Any]:
    """The flags in `argv`, as text. Defaults are left out, so that what was given can be told from what wasn't."""
    if {"-h", "--help"} & set(argv):
        print(short_help)
        raise SystemExit(0)
    for word in argv:
        if has_undecoded_bytes(word) and not os.path.exists(word):
            raise Refusal(
                f"The argument {word[:60]!r} has a byte that is not UTF-8. Set the terminal or script to that."
            )
    # A setting of ours may be a field of the trainer's config too. Both then get its value.
    parser = _Parser(classes, allow_abbrev=False, add_help=False, usage=argparse.SUPPRESS, conflict_handler="resolve")
    types = field_types(classes)
    for action in parser._actions:  # argparse has no public list of them
        if is_older_spelling(action.dest, types):
            action.help = argparse.SUPPRESS
        action.help = action.help and action.help.replace("%%", "%").replace("%", "%%")
        action.default, action.required = argparse.SUPPRESS, False
        if action.nargs != 0:
            options = [types[action.dest], *typing.get_args(types[action.dest])]
            action.type = action.choices = None  # `coerce` does this, for YAML too
            if bool in options or action.dest == "fsdp":
                action.nargs, action.const = "?", True
            elif any(typing.get_origin(option) is list for option in options):
                action.nargs = "+"
    parser.add_argument("--config", default=argparse.SUPPRESS, help="A YAML file of settings. Flags win over it.")
    for old in SPELLINGS.keys() - types.keys():
        names = {f"--{old}", f"--{old.replace('_', '-')}"}
        parser.add_argument(*names, dest=old, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    if "--help-all" in argv:
        print(parser.format_help())
        raise SystemExit(0)
    if argv and argv[0].endswith((".yaml", ".yml")) and "model_name_or_path" in positional:
        argv = ["--config", *argv]
    namespace, words = parser.parse_known_args(argv)
    flags, words = vars(namespace), [word for word in words if word != "--"]
    for word in words:
        if word.startswith("--"):
            raise _unknown(word.partition("=")[0][2:].replace("-", "_"), types, "flag --")
    for name in positional:
        if words and name not in flags:
            takes_many = typing.get_origin(next(iter(typing.get_args(types[name])), None)) is list
            flags[name], words = (words, []) if takes_many else (words[0], words[1:])
    if words:
        raise Refusal(f"{words[0]!r} belongs to no flag. Write each setting as --name value.")
    for old in flags.keys() & SPELLINGS.keys() - types.keys():
        flags[old] = flags[old] if len(flags[old]) > 1 else next(iter(flags[old]), True)
    for secret in filter(None, map(flags.get, ("hub_token", "model_init_kwargs"))):  # trackers record the command line
        sys.argv[1:] = [word.replace(secret, "***") for word in sys.argv[1:]]
    return flags


def given_settings(classes: tuple[type, ...], values: Mapping[str, Any], command: str) -> dict[str, Any]:
    """`values` laid over their `config` file, under today's names and in their fields' types."""
    types, values = field_types(classes), with_python_values(values)
    path = values.pop("config", None)
    layers = [(f"setting in {path}: ", _read_config(Path(path), command))] if path else []
    given: dict[str, Any] = {}
    for label, layer in [*layers, ("setting ", values)]:
        for name in layer.keys() - types.keys() - SPELLINGS.keys():
            raise _unknown(str(name), types, label)
        given = _laid_over(given, translate(layer, types))
    return given


def _laid_over(config: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Data that is named by a flag replaces the file's, with all that the file says of that data's parts."""
    for alternatives in _ALTERNATIVES:
        if any(flags.get(name) is not None for name in alternatives):
            config = {name: value for name, value in config.items() if name not in alternatives}
    replaced = [name for name in DATA_SOURCES if config.get(name) and name not in flags]
    if replaced and any(map(flags.get, DATA_SOURCES)):
        notice(f"the data that is given replaces the config's {replaced[0]}, with its splits")
        held_out = (config.get("dataset_mixture") or {}).get("test_split_size")
        config = {name: value for name, value in config.items() if name not in (*DATA_SOURCES, *_OF_SOURCES)}
        if held_out and not flags.keys() & {"eval_dataset_name", "dataset_eval_split", *_HELD_OUT_SIZES}:
            config |= held_out_setting(held_out)
    if config.get("expected_weights"):
        config = config | {"expected_weights": _weights_still_expected(config["expected_weights"], flags)}
    names_repository = config.get("hub_model_id") and "push_to_hub" not in config
    if names_repository and not any(name.startswith("hub_") for name in flags):
        config = config | {"push_to_hub": False}  # configs name a repository in case they are asked to push
    return config | flags


def _weights_still_expected(expected: dict[str, str], changed_settings: Iterable[str]) -> dict[str, str]:
    """Return `expected_weights` without the models that a flag names anew, as the user means those as they are now."""
    naming_a_model = [name for name in changed_settings if name.endswith(("model_name_or_path", "model_revision"))]
    if {"model_name_or_path", "model_revision"} & set(naming_a_model):
        return {}  # the other models default to this one
    if naming_a_model:
        return {role: weights for role, weights in expected.items() if role == "model"}
    return expected


def config_defaults(path: str | os.PathLike) -> dict[str, Any]:
    """Return the `defaults` of a run.yaml: the values that its run used for all settings that it doesn't list."""
    return coerce("defaults", _config_content(Path(path)).get("defaults", {}), dict)


def _config_content(path: Path) -> dict[str, Any]:
    values = read_yaml(path) or {}
    if not isinstance(values, dict):
        raise Refusal(f"{path} must hold one `name: value` line for each setting.")
    return current_run_yaml(values, path)


def _read_config(path: Path, command: str) -> dict[str, Any]:
    values = _config_content(path)
    values.pop("defaults", None)  # see `config_defaults`
    values.pop("release", None)
    check_version({"format_version": coerce("format_version", values.pop("format_version", 0), int)}, path)
    recipe = values.pop("recipe", command)
    if recipe != command:
        raise Refusal(f"{path} holds settings of the {recipe} recipe. Run `recipes {recipe} --config {path}`.")
    environment = coerce("env", values.pop("env", {}), dict)  # as in TRL
    if environment:
        os.environ.update({str(name): str(value) for name, value in environment.items()})
        notice(f"set {', '.join(environment)}; a variable that the libraries read on import must be set in the shell")
    return values


def _unknown(name: str, known: Iterable[str], label: str) -> Refusal:
    nearest = difflib.get_close_matches(name, [*set(known) - SPELLINGS.keys(), "config"], 1)
    dashes = "--" if label.endswith("--") else ""
    guess = f" Did you mean {dashes}{nearest[0]}?" if nearest else ""
    return Refusal(f"Unknown {label}{name}.{guess} --help-all lists all.")
