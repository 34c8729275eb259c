"""The one path from examples to their tokens: a chunk at a time, counting what becomes of each."""

from __future__ import annotations

import json
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import xxhash

from recipes.data.formats.base import Format
from recipes.data.render.images import expanded, images_shown
from recipes.data.render.pieces import NEVER_SERVED
from recipes.data.render.template import TYPED_MARKERS
from recipes.data.render.tokenise import Text, Tokeniser, Tokens
from recipes.data.report import TOO_LONG_WITH_IMAGES, RowCounts
from recipes.data.types import BadRow, Dropped, Example, without_traceback

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from trainers.models.images import Processor

CHUNK_ROWS = 1000
_CHUNK_CHARACTERS = 4_000_000
Encoded = tuple[list[Example], set[str]]  # each with its records or its problem, and notes for the report
_worker_format: list[Format] = []


def kept_examples(
    examples: Iterable[Example], format: Format, counts: RowCounts, skip_bad_rows: bool, workers: int | None = None
) -> Iterator[Example]:
    """Those that give records, with them."""
    for chunk, notes in _encoded_chunks(format, chunks(examples), workers):
        counts.notes |= notes
        for example in chunk:
            counts.add(example, format, skip_bad_rows)
            if not example.problem:
                yield example


def chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """A chunk ends early where its rows are long, so that books take no more memory than chats."""
    chunk: list[Example] = []
    size = 0
    for example in examples:
        chunk.append(example)
        for part in () if example.problem else (example.prompt, *example.answers):
            size += sum(len(message["content"]) for message in part) if example.is_chat else len(part)
        if len(chunk) == CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encode_chunk(format: Format, chunk: list[Example]) -> Encoded:
    """With a single call of the tokenizer."""
    notes: set[str] = set()
    plans = [_planned(format, example, notes) for example in chunk]
    tokeniser = Tokeniser(format.tokenizer, [text for _, texts in plans for text in texts])
    start_ids = _start_ids(format.tokenizer)
    encoded, first = [], 0
    for example, (fitted, texts) in zip(chunk, plans, strict=True):
        indices = range(first, first + len(texts))
        first += len(texts)
        try:
            has_markers = TYPED_MARKERS in fitted.adapted
            tokens = [one for index in indices for one in tokeniser.tokens(index, has_markers, format.may_split_chats)]
            if not example.is_chat:  # a template writes its own BOS, and plain text gets one unless it has one
                tokens = [
                    Tokens(ids if ids[: len(start_ids)] == start_ids else start_ids + ids, []) for ids, _ in tokens
                ]
            if not fitted.problem:
                fitted.records = format.records(fitted, tokens)
                if format.processor and not format.why_no_images:
                    _add_images(fitted, format, format.processor)
        except (BadRow, Dropped) as problem:
            if example.images and str(problem) == "too long":
                fitted.problem = Dropped(TOO_LONG_WITH_IMAGES)
            else:
                fitted.problem = without_traceback(problem)
        encoded.append(replace(fitted, row=example.row))
    return encoded, notes


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _planned(format: Format, example: Example, notes: set[str]) -> tuple[Example, list[Text]]:
    """A copy as the template takes it, and its texts."""
    example = replace(example, left_out=set(example.left_out), adapted=set(example.adapted))
    if example.problem:
        return example, []
    try:
        if example.is_tokenised:
            _check_ids(example, format.vocab_size)
            return example, []
        example = format.renderer.fitted(example, notes)
        texts = format.texts(example)
        if format.processor and example.images:
            texts, example.image_tokens = expanded(texts, example.images, format.processor)
        lost = sorted(piece for piece in example.left_out if not piece.startswith(NEVER_SERVED))
        if lost:
            raise Dropped(f"that would lose {lost[0]}")
        return example, texts
    except (BadRow, Dropped) as error:
        return replace(example, problem=without_traceback(error)), []


def _add_images(example: Example, format: Format, processor: Processor) -> None:
    if example.images and example.cut:  # no image is ever cut
        raise Dropped(TOO_LONG_WITH_IMAGES)
    for record in example.records:
        count = images_shown([one.ids for one in format.sequences(record)], example.image_tokens, processor)
        if count:
            record["image_files"] = example.images[:count]
    if example.images and example.records[-1].get("image_files") != example.images:
        raise BadRow("an image is left out of the chat's text. Move it before the answer, or change --chat_template")


def _check_ids(example: Example, vocab_size: int) -> None:
    labels = [label for label in example.row.get("labels", ()) if label != -100]
    for ids in (example.prompt, *example.answers, labels):
        if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise BadRow(f"the id {wrong} is outside the model's {vocab_size:,} tokens. Tokenise it for this model")


def _start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before plain text: its BOS, or nothing."""
    wrapped, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return wrapped[: wrapped.index(bare[0])] if bare else []


def _start_worker(format: Format) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()  # a killed one can't end its workers
    _worker_format.append(format)


def _encode_in_worker(chunk: list[Example]) -> Encoded:
    return encode_chunk(_worker_format[0], chunk)


def _encoded_chunks(format: Format, pieces: Iterator[list[Example]], workers: int | None) -> Iterator[Encoded]:
    if not workers or workers < 2:
        yield from (encode_chunk(format, chunk) for chunk in pieces)
        return
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else None  # spares each worker the imports
    with ProcessPoolExecutor(workers, multiprocessing.get_context(method), _start_worker, (format,)) as pool:
        waiting: deque = deque()  # `pool.map` would read the whole file ahead
        for chunk in pieces:
            waiting.append(pool.submit(_encode_in_worker, chunk))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
