"""Show the exact tokens that the trainer gets: as marked text in a dry run, or as JSON lines for --dump_tokens."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from recipes.data.formats.base import IGNORED, Format, TokenSequence
from recipes.data.types import Record
from trainers.models.image_files import ImageFile
from trainers.models.images import Processor
from trainers.runtime.console import printable

LEGEND = "The tokens that are trained on are shown between [[ and ]]."
_MAX_SEGMENT_CHARACTERS = 600
_GREEN = "\x1b[32m"
_RESET_COLOUR = "\x1b[0m"
# A record's column is omitted from the dump if it has this value, which means that the row has no such thing.
_UNSET_COLUMNS = (("margin", 0), ("image_files", None))


def record_as_marked_text(record: Record, format: Format) -> str:
    """Return a record's tokens as text for the console, with the trained tokens between [[ and ]].

    If the record has named answers, as a preference pair does, their prompt is shown once above them:

        prompt: What is 2 + 3?
        chosen: [[5]]
        rejected: [[6]]
    """
    lines: list[str] = []
    for sequence in format.sequences(record):
        segments = _marked_segments(sequence, record, format)
        if not sequence.name:
            lines.append("".join(segments))
            continue
        *prompt_segments, answer = segments
        if not lines:
            lines.append("prompt: " + "".join(prompt_segments))
        lines.append(f"{sequence.name}: {answer}")
    return "\n".join(lines) + printable(format.describe_sampled_answers(record))


def records_as_json_lines(records: Iterable[Record]) -> Iterator[str]:
    """Yield each record as a line of JSON for --dump_tokens, without a margin or images that it doesn't have."""
    for record in records:
        columns = {name: value for name, value in record.items() if (name, value) not in _UNSET_COLUMNS}
        yield json.dumps(columns) + "\n"


def _marked_segments(sequence: TokenSequence, record: Record, format: Format) -> list[str]:
    """Split a sequence wherever it changes between trained and untrained tokens, and return each part's text."""
    texts = []
    are_trained = []
    ids_and_labels = zip(sequence.ids, sequence.labels, strict=True)
    for is_trained, segment in groupby(ids_and_labels, key=_is_trained_token):
        texts.append(format.tokenizer.decode([token_id for token_id, _ in segment]))
        are_trained.append(is_trained)

    if format.processor:
        _abbreviate_images(texts, record.get("image_files") or [], format.processor)
    return [_mark_segment(text, is_trained) for text, is_trained in zip(texts, are_trained, strict=True)]


def _is_trained_token(id_and_label: tuple[int, int]) -> bool:
    _, label = id_and_label
    return label != IGNORED


def _abbreviate_images(texts: list[str], files: list[ImageFile], processor: Processor) -> None:
    """Replace each image's many tokens in `texts`, in place, with a label such as "<image cat.png: 64 tokens>"."""
    for file in files:
        image_text = processor.expansion(file)
        label = f"<image {Path(file['path']).name}: {processor.count_tokens(image_text):,} tokens>"
        for index, text in enumerate(texts):
            if image_text in text:
                texts[index] = text.replace(image_text, label, 1)
                break


def _mark_segment(text: str, is_trained: bool) -> str:
    """Return text with control characters escaped and a long middle omitted. Trained text is put in [[ and ]]."""
    text = printable(text)
    if len(text) > _MAX_SEGMENT_CHARACTERS:
        kept_at_each_end = _MAX_SEGMENT_CHARACTERS // 2
        omitted = len(text) - 2 * kept_at_each_end
        text = f"{text[:kept_at_each_end]} ... ({omitted:,} more characters) ... {text[-kept_at_each_end:]}"
    if not is_trained:
        return text

    uses_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if uses_colour:
        return f"{_GREEN}[[{text}]]{_RESET_COLOUR}"
    return f"[[{text}]]"
