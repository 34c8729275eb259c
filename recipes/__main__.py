"""`recipes COMMAND ...`, the same as `python -m recipes.COMMAND ...`."""

import difflib
import importlib
import sys

from recipes import __version__
from recipes.config.commands import COMMANDS


def main(argv: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        lines = [f"  {name:10}{summary}" for name, summary in COMMANDS.items()]
        print("usage: recipes COMMAND [--help] ...", "       recipes --version", "", *lines, sep="\n")
    elif command == "--version":
        print(f"finetune-recipes {__version__}")
    elif command in COMMANDS:
        importlib.import_module(f"recipes.{command}").main(rest)
    else:
        nearest = difflib.get_close_matches(command, COMMANDS, 1, 0)[0]
        print(f"error: unknown command {command!r}. Did you mean {nearest}? See `recipes --help`.", file=sys.stderr)
        raise SystemExit(2)


if __name__ == "__main__":
    main()
