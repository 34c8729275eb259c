"""The `recipes` command. `recipes dpo ...` does the same as `python -m recipes.dpo ...`."""

import difflib
import importlib
import sys

from recipes import __version__
from recipes.config.commands import COMMANDS


def main(argv: list[str] | None = None) -> None:
    """Run the command that the first argument names, or print the list of commands or the version."""
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0] in ("-h", "--help"):
        _print_help()
        return

    command, *arguments = words
    if command == "--version":
        print(f"finetune-recipes {__version__}")
    elif command in COMMANDS:
        importlib.import_module(f"recipes.{command}").main(arguments)
    else:
        [nearest] = difflib.get_close_matches(command, COMMANDS, n=1, cutoff=0)
        print(f"error: unknown command {command!r}. Did you mean {nearest}? See `recipes --help`.", file=sys.stderr)
        raise SystemExit(2)


def _print_help() -> None:
    print("usage: recipes COMMAND [--help] ...")
    print("       recipes --version")
    print()
    for name, summary in COMMANDS.items():
        print(f"  {name:10}{summary}")


if __name__ == "__main__":
    main()
