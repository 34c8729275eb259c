"""Read flags, YAML and Python values into one dict of the settings that the user gave."""

import argparse
import difflib
import os
import sys
import textwrap
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser

from recipes.config.spellings import SPELLINGS, translate
from recipes.config.values import coerce, field_types, instantiate
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

FORMAT_VERSION = 1  # of run.yaml


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See --help.")


def parse_flags(classes: tuple[type, ...], argv: Sequence[str] | None, short_help: str) -> dict[str, Any]:
    """The flags in `argv`, as text. Defaults are left out, so that what was given can be told from what wasn't."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or {"-h", "--help"} & set(argv):
        print(short_help)
        raise SystemExit(0)
    parser = _Parser(classes, allow_abbrev=False, add_help=False, usage=argparse.SUPPRESS)
    types = field_types(classes)
    for action in parser._actions:  # argparse has no public list of them
        if action.dest in SPELLINGS:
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
    if argv[0].endswith((".yaml", ".yml")):
        argv.insert(0, "--config")
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        if not unknown[0].startswith("--"):
            raise Refusal(f"{unknown[0]!r} belongs to no flag. Write each setting as --name value, a model too.")
        raise _unknown(unknown[0].partition("=")[0][2:].replace("-", "_"), types, "flag --")
    flags = vars(namespace)
    for old in flags.keys() & SPELLINGS.keys() - types.keys():
        flags[old] = flags[old] if len(flags[old]) > 1 else next(iter(flags[old]), True)
    return flags


def given_settings(
    classes: tuple[type, ...], values: Mapping[str, Any], command: str, takes_pairs: bool = False
) -> dict[str, Any]:
    """`values` laid over their `config` file, under today's names and in their fields' types."""
    types, values = field_types(classes), dict(values)
    layers = [(f"setting in {path}: ", _read_yaml(Path(path), command))] if (path := values.pop("config", None)) else []
    given: dict[str, Any] = {}
    for label, layer in [*layers, ("setting ", values)]:
        for name in layer.keys() - types.keys() - SPELLINGS.keys():
            raise _unknown(str(name), types, label)
        given |= translate(layer, types, takes_pairs)
    return given


def parse_dataclasses(
    classes: tuple[type, ...], argv: Sequence[str] | None, short_help: str, command: str
) -> list[Any]:
    """For a command that needs no defaults but its dataclasses' own."""
    given = given_settings(classes, parse_flags(classes, argv, short_help), command)
    return [instantiate(cls, given) for cls in classes]


def describe_flags(classes: tuple[type, ...], descriptions: Mapping[str, str | None]) -> str:
    """One entry a flag for a short help. None takes the first sentence of the field's own description."""
    fields = {name: field for cls in classes for name, field in cls.__dataclass_fields__.items()}  # type: ignore[attr-defined]
    entries = []
    for name, text in descriptions.items():
        text = text or fields[name].metadata["help"]
        entries.append(textwrap.fill(text, 110, initial_indent=f"  --{name}".ljust(33), subsequent_indent=" " * 33))
    return "\n".join(entries)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path, command: str) -> dict[str, Any]:
    try:
        values = yaml.load(path.expanduser().read_bytes(), _Loader) or {}
    except OSError as error:
        raise Refusal(f"--config: can't read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise Refusal(
            f"{path}{place}: not valid YAML ({getattr(error, 'problem', error)}). Correct it there."
        ) from error
    if not isinstance(values, dict):
        raise Refusal(f"{path} must hold one `name: value` line for each setting.")
    if values.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise Refusal(f"{path} was written by a newer release of finetune-recipes. Upgrade to read it.")
    if (recipe := values.pop("recipe", command)) != command:
        raise Refusal(f"{path} holds settings of the {recipe} recipe. Run `recipes {recipe} --config {path}`.")
    if environment := coerce("env", values.pop("env", {}), dict):  # as in TRL
        os.environ.update({str(name): str(value) for name, value in environment.items()})
        notice(f"set {', '.join(environment)}; a variable that the libraries read on import must be set in the shell")
    return values


def _unknown(name: str, known: Iterable[str], label: str) -> Refusal:
    nearest = difflib.get_close_matches(name, [*set(known) - SPELLINGS.keys(), "config"], 1)
    guess = f" Did you mean {'--' * label.endswith('--')}{nearest[0]}?" if nearest else ""
    return Refusal(f"Unknown {label}{name}.{guess} --help-all lists all.")
