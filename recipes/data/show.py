"""Show the very tokens that the trainer gets: marked on the console, or whole in a file."""

import json
import os
import sys
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from recipes.data.rows import Record
from recipes.files import refuse_unless_replaceable
from trainers.runtime.console import printable
from trainers.runtime.errors import Refusal

LEGEND = "Trained tokens stand between [[ and ]]."
_LONGEST_RUN = 600  # characters


def show_record(record: Record, tokenizer: PreTrainedTokenizerBase) -> str:
    if "labels" in record:
        pairs = zip(record["input_ids"], record["labels"], strict=True)
        runs = groupby(pairs, key=lambda pair: pair[1] != -100)
        return "".join(_run([token for token, _ in run], trained, tokenizer) for trained, run in runs)
    names = ("prompt", "chosen", "rejected")
    return "\n".join(f"{name}: {_run(record[f'{name}_ids'], name != 'prompt', tokenizer)}" for name in names)


def dump_tokens(records: Iterable[Record], path: str) -> None:
    refuse_unless_replaceable("--dump_tokens", path, ("input_ids", "prompt_ids"))
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            for record in records:
                file.write(
                    json.dumps({name: value for name, value in record.items() if name != "margin" or value}) + "\n"
                )
    except OSError as error:
        raise Refusal(f"--dump_tokens: can't write {path}: {error.strerror}.") from error


def _run(ids: list[int], trained: bool, tokenizer: PreTrainedTokenizerBase) -> str:
    text = printable(tokenizer.decode(ids))
    if len(text) > _LONGEST_RUN:
        half = _LONGEST_RUN // 2
        text = f"{text[:half]} ... ({len(text) - 2 * half:,} more characters) ... {text[-half:]}"
    if not trained:
        return text
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[32m[[{text}]]\x1b[0m" if has_colour else f"[[{text}]]"
