"""Show the very tokens that the trainer gets: marked on the console, or whole in a file."""

import json
import os
import sys
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from recipes.data.formats.base import Format
from recipes.data.rows import Record
from recipes.files import refuse_unless_replaceable
from trainers.runtime.console import printable
from trainers.runtime.errors import Refusal

LEGEND = "Trained tokens stand between [[ and ]]."
_LONGEST_RUN = 600  # characters


def show_record(record: Record, format: Format) -> str:
    lines: list[str] = []
    for sequence in format.sequences(record):
        pairs = zip(sequence.ids, sequence.labels, strict=True)
        runs = [(trained, [token for token, _ in run]) for trained, run in groupby(pairs, lambda pair: pair[1] != -100)]
        shown = [_run(ids, trained, format.tokenizer) for trained, ids in runs]
        if sequence.name:  # one of a prompt's answers: the prompt is shown once, above them
            lines = lines or ["prompt: " + "".join(shown[:-1])]
            lines.append(f"{sequence.name}: {shown[-1]}")
        else:
            lines.append("".join(shown))
    return "\n".join(lines)


def dump_tokens(records: Iterable[Record], path: str) -> None:
    refuse_unless_replaceable("--dump_tokens", path, ("input_ids", "prompt_ids"))
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            for record in records:  # a margin of zero is no margin
                file.write(json.dumps({k: v for k, v in record.items() if (k, v) != ("margin", 0)}) + "\n")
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
