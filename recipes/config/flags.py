"""Split a command line into a dict of settings.

    --use_peft --lora_r 8 --metrics exact_match json_valid
    {"use_peft": True, "lora_r": "8", "metrics": ["exact_match", "json_valid"]}

The flags are those that `HfArgumentParser` makes from the same dataclasses. But the values stay text, and flags that
weren't passed are left out. That way, flags and YAML files are converted to their types by the same code, in
`given.py`, and a value that the user gave can be told from a default.
"""

import argparse
import dataclasses
import os
import sys
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from recipes.config.given import unknown_setting
from recipes.config.help import exit_if_help_is_asked
from recipes.config.spellings import SPELLINGS, is_older_spelling
from recipes.config.values import description_of, field_types, fields_of
from trainers.runtime.console import has_undecoded_bytes
from trainers.runtime.errors import Refusal

_MAY_HOLD_SECRETS = ("hub_token", "model_init_kwargs")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise `Refusal` for a bad command line, where argparse would print its usage and exit."""
        raise Refusal(f"{message}. See --help.")


def parse_flags(
    classes: tuple[type, ...], argv: Sequence[str], short_help: str, positional: Sequence[str] = ("model_name_or_path",)
) -> dict[str, Any]:
    """Return the settings in `argv`, or print the help that it asks for and exit.

    Each field of the dataclasses in `classes` is a flag. Words without a flag fill the `positional` settings in order.
    """
    exit_if_help_is_asked(argv, short_help)
    _refuse_undecodable_arguments(argv)
    parser = _make_parser(classes)
    if "--help-all" in argv:
        print(parser.format_help())
        raise SystemExit(0)

    if argv and is_yaml_file(argv[0]) and "model_name_or_path" in positional:  # as in `recipes sft run.yaml`
        argv = ["--config", *argv]
    namespace, other_words = parser.parse_known_args(argv)
    flags = vars(namespace)

    types = field_types(classes)
    _add_positional_settings(flags, other_words, positional, types)
    for name in flags.keys() - types.keys() - {"config"}:
        flags[name] = _value_of_other_tools_flag(flags[name])
    _hide_secrets_in_sys_argv(flags)
    return flags


def flag_spellings(name: str) -> list[str]:
    """Return the ways to write a setting as a flag: `--lora_r` and `--lora-r`."""
    if "_" in name:
        return [f"--{name}", f"--{name.replace('_', '-')}"]
    return [f"--{name}"]


def is_yaml_file(word: str) -> bool:
    return word.endswith((".yaml", ".yml"))


def _refuse_undecodable_arguments(argv: Sequence[str]) -> None:
    for word in argv:
        if has_undecoded_bytes(word) and not os.path.exists(word):  # A file's name may be in any encoding.
            raise Refusal(
                f"The argument {word[:60]!r} contains a byte that is not valid UTF-8. Set your terminal's encoding to "
                "UTF-8, or save your script as UTF-8."
            )


def _make_parser(classes: tuple[type, ...]) -> argparse.ArgumentParser:
    """Return a parser with a flag for each field of `classes`, --config, and hidden flags for older names."""
    parser = _Parser(
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",
        usage=argparse.SUPPRESS,
    )
    types = field_types(classes)
    # If two of the dataclasses have a field of the same name, there is one flag, and both get its value.
    for name, field in fields_of(classes).items():
        _add_flag(parser, field, types[name], is_listed=not is_older_spelling(name, types))
    parser.add_argument("--config", help="A YAML file of settings. Flags override the values in it.")
    for name in SPELLINGS.keys() - types.keys():
        parser.add_argument(*flag_spellings(name), dest=name, nargs="*", help=argparse.SUPPRESS)
    return parser


def _add_flag(parser: argparse.ArgumentParser, field: dataclasses.Field, field_type: object, is_listed: bool) -> None:
    """Add the flag for one field. `is_listed` says whether --help-all shows it."""
    aliases = field.metadata.get("aliases", [])
    spellings = [*flag_spellings(field.name), *([aliases] if isinstance(aliases, str) else aliases)]
    # argparse reads % as a format character, and a user's own dataclass may not have escaped it.
    help_text = description_of(field).replace("%", "%%")
    options: dict[str, Any] = {"dest": field.name, "help": help_text if is_listed else argparse.SUPPRESS}

    accepted_types = [field_type, *typing.get_args(field_type)]
    if bool in accepted_types or field.name == "fsdp":  # `--use_peft` alone means `--use_peft true`.
        parser.add_argument(*spellings, nargs="?", const=True, **options)
    elif _accepts_list(field_type):
        parser.add_argument(*spellings, nargs="+", **options)
    else:
        parser.add_argument(*spellings, **options)

    if field.default is True and bool in accepted_types:
        if is_listed:
            options["help"] = f"The same as --{field.name} false."
        parser.add_argument(*flag_spellings(f"no_{field.name}"), action="store_false", **options)


def _accepts_list(field_type: object) -> bool:
    accepted_types = [field_type, *typing.get_args(field_type)]
    return any(typing.get_origin(accepted) is list for accepted in accepted_types)


def _add_positional_settings(
    flags: dict[str, Any], words: list[str], positional: Sequence[str], types: dict[str, Any]
) -> None:
    """Assign the `words` that no flag took to the `positional` settings, and refuse any that are left over."""
    words = [word for word in words if word != "--"]
    for word in words:
        if word.startswith("--"):
            name = word.partition("=")[0].removeprefix("--").replace("-", "_")
            raise unknown_setting(name, types, is_flag=True)

    for name in positional:
        if not words or name in flags:
            continue
        if _accepts_list(types[name]):
            flags[name] = words
            words = []
        else:
            flags[name] = words.pop(0)
    if words:
        raise Refusal(f"Unexpected argument {words[0]!r}. Write each setting as --name value.")


def _value_of_other_tools_flag(words: list[str]) -> list[str] | str | bool:
    """Return the value of a flag whose type isn't known yet: True without a word, one word as it is, or a list."""
    if not words:
        return True
    return words[0] if len(words) == 1 else words


def _hide_secrets_in_sys_argv(flags: dict[str, Any]) -> None:
    """Replace tokens in `sys.argv` with ***, because experiment trackers upload the command line."""
    for name in _MAY_HOLD_SECRETS:
        secret = flags.get(name)
        if secret:
            sys.argv[1:] = [word.replace(secret, "***") for word in sys.argv[1:]]
