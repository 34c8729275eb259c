"""Show the very tokens that the trainer gets: marked on the console, or whole in a file."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from recipes.data.formats.base import Format
from recipes.data.types import Record
from trainers.models.image_files import ImageFile
from trainers.models.images import Processor
from trainers.runtime.console import printable

LEGEND = "Trained tokens stand between [[ and ]]."
_LONGEST_RUN = 600  # characters


def show_record(record: Record, format: Format) -> str:
    lines: list[str] = []
    for sequence in format.sequences(record):
        pairs = zip(sequence.ids, sequence.labels, strict=True)
        runs = [(trained, [token for token, _ in run]) for trained, run in groupby(pairs, lambda pair: pair[1] != -100)]
        texts = [format.tokenizer.decode(ids) for _, ids in runs]
        if format.processor:
            texts = _with_placeholders(texts, record.get("image_files") or [], format.processor)
        shown = [_run(text, trained) for text, (trained, _) in zip(texts, runs, strict=True)]
        if sequence.name:  # one of a prompt's answers: the prompt is shown once, above them
            lines = lines or ["prompt: " + "".join(shown[:-1])]
            lines.append(f"{sequence.name}: {shown[-1]}")
        else:
            lines.append("".join(shown))
    return "\n".join(lines) + printable(format.describe_sampled_answers(record))


def dumped_lines(records: Iterable[Record]) -> Iterator[str]:
    absent = (("margin", 0), ("image_files", None))
    for record in records:
        yield json.dumps({name: value for name, value in record.items() if (name, value) not in absent}) + "\n"


def _with_placeholders(texts: list[str], files: list[ImageFile], processor: Processor) -> list[str]:
    for file in files:
        expansion = processor.expansion(file)
        count = processor.count_tokens(expansion)
        index = next((index for index, text in enumerate(texts) if expansion in text), 0)
        texts[index] = texts[index].replace(expansion, f"<image {Path(file['path']).name}: {count:,} tokens>", 1)
    return texts


def _run(text: str, trained: bool) -> str:
    text = printable(text)
    if len(text) > _LONGEST_RUN:
        half = _LONGEST_RUN // 2
        text = f"{text[:half]} ... ({len(text) - 2 * half:,} more characters) ... {text[-half:]}"
    if not trained:
        return text
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[32m[[{text}]]\x1b[0m" if has_colour else f"[[{text}]]"
