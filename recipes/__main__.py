"""`recipes COMMAND ...`, the same as `python -m recipes.COMMAND ...`."""

import difflib
import importlib
import sys

COMMANDS = {
    "sft": "train on answers (supervised fine-tuning)",
    "dpo": "train on preference pairs (direct preference optimization)",
    "reward": "train a reward model on preference pairs",
    "clm": "train on documents (continued pretraining)",
    "evaluate": "compare models on a data set",
    "generate": "answer prompts, or score answers",
    "merge": "turn an adapter into a standalone model",
    "push": "upload a finished run to the hub",
    "launch": "list and copy launcher configs and example settings",
    "demo": "fine-tune a small model on the bundled sample",
}


def main(argv: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        lines = [f"  {name:10}{summary}" for name, summary in COMMANDS.items()]
        print("usage: recipes COMMAND [--help] ...", "", *lines, sep="\n")
    elif command in COMMANDS:
        importlib.import_module(f"recipes.{command}").main(rest)
    else:
        nearest = difflib.get_close_matches(command, COMMANDS, 1, 0)[0]
        print(f"error: unknown command {command!r}. Did you mean {nearest}? See `recipes --help`.", file=sys.stderr)
        raise SystemExit(2)


if __name__ == "__main__":
    main()
