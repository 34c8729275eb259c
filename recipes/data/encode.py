"""Tokenise examples, a chunk of them at a time. Every command gets its tokens through this module.

    counts = RowCounts()
    for example in tokenise_usable_examples(examples, format, counts, skip_bad_rows=False):
        print(example.records)    # [{"input_ids": [...], "labels": [...]}]

Afterwards, `counts` says how many rows were kept, truncated and dropped.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from recipes.data.formats.base import IGNORED, Format
from recipes.data.reasons import TOO_LONG, TOO_LONG_WITH_IMAGES
from recipes.data.render.images import count_images_in_record, expand_image_tokens
from recipes.data.render.pieces import HARMLESS_LOSS_PREFIXES
from recipes.data.render.template import SPECIAL_TOKEN_TEXT_REMARK
from recipes.data.render.tokenise import Text, Tokeniser, Tokens
from recipes.data.report import RowCounts
from recipes.data.types import BadRow, Dropped, Example, without_traceback

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from trainers.models.images import Processor

CHUNK_ROWS = 1000
_CHUNK_CHARACTERS = 4_000_000

# In a worker process, this holds the format. It is sent once when the worker starts, and not with every chunk.
_worker_format: list[Format] = []


class EncodedChunk(NamedTuple):
    examples: list[Example]  # Each has either its `records` or a `problem`.
    notes: set[str]  # for the data report


def tokenise_usable_examples(
    examples: Iterable[Example], format: Format, counts: RowCounts, skip_bad_rows: bool, workers: int | None = None
) -> Iterator[Example]:
    """Tokenise the examples, and yield the usable ones with their `records` filled in.

    Every example, usable or not, is added to `counts`. A bad row raises `Refusal`, unless `skip_bad_rows` is set.
    """
    for chunk, notes in _encode_chunks(format, chunks(examples), workers):
        counts.notes |= notes
        for example in chunk:
            counts.add(example, format, skip_bad_rows)
            if not example.problem:
                yield example


def chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Yield lists of `CHUNK_ROWS` examples. A list of long rows ends earlier, so that its memory stays bounded."""
    chunk: list[Example] = []
    characters = 0
    for example in examples:
        chunk.append(example)
        if not example.problem:
            characters += _count_characters(example)
        if len(chunk) == CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def encode_chunk(format: Format, chunk: list[Example]) -> EncodedChunk:
    """Return a copy of each example with its `records` or its `problem`, and any notes for the data report.

    The texts of all examples go to the tokenizer in a single call.
    """
    notes: set[str] = set()
    rendered_examples = [_render(format, example, notes) for example in chunk]
    tokeniser = Tokeniser(format.tokenizer, [text for _, texts in rendered_examples for text in texts])
    bos_ids = _bos_ids(format.tokenizer)

    encoded = []
    first_text_index = 0
    for original, (example, texts) in zip(chunk, rendered_examples, strict=True):
        text_indices = range(first_text_index, first_text_index + len(texts))
        first_text_index += len(texts)
        if not example.problem:
            try:
                tokens = _tokens_of_texts(example, format, tokeniser, text_indices)
                if not original.is_chat:  # A chat template writes its own BOS.
                    tokens = [_starting_with(bos_ids, sequence) for sequence in tokens]
                _add_records(example, format, tokens)
            except (BadRow, Dropped) as problem:
                if original.images and str(problem) == TOO_LONG:
                    example.problem = Dropped(TOO_LONG_WITH_IMAGES)
                else:
                    example.problem = without_traceback(problem)
        # Rendering adapted the row to the chat template. Callers get the row as it was before.
        encoded.append(replace(example, row=original.row))
    return EncodedChunk(encoded, notes)


def json_digest(value: object) -> str:
    """Return a 128-bit hex hash of a value's JSON. Anything that JSON can't represent is hashed as its `str`."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _count_characters(example: Example) -> int:
    """Return the total length of an example's prompt and answers. A token id counts as one character."""
    parts = (example.prompt, *example.answers)
    if example.is_chat:
        return sum(len(message["content"]) for messages in parts for message in messages)
    return sum(map(len, parts))


def _render(format: Format, example: Example, notes: set[str]) -> tuple[Example, list[Text]]:
    """Return a copy of the example that is adapted to the chat template, and the texts to tokenise for it.

    There are no texts if the row has token ids already, or if it can't be used. Then the copy has a `problem`.
    Remarks for the data report are added to `notes`.
    """
    example = replace(example, left_out=set(example.left_out), adapted=set(example.adapted))
    if example.problem:
        return example, []
    try:
        if example.is_tokenised:
            _check_ids_are_in_vocabulary(example, format.vocab_size)
            return example, []
        example = format.renderer.adapt_to_template(example, notes)
        texts = format.texts(example)
        if format.processor and example.images:
            texts, example.image_tokens = expand_image_tokens(texts, example.images, format.processor)

        # A row can do without the parts that a server wouldn't send to the model either, but not without any other.
        lost_parts = sorted(part for part in example.left_out if not part.startswith(HARMLESS_LOSS_PREFIXES))
        if lost_parts:
            raise Dropped(f"the row would lose {lost_parts[0]}")
        return example, texts
    except (BadRow, Dropped) as error:
        return replace(example, problem=without_traceback(error)), []


def _tokens_of_texts(example: Example, format: Format, tokeniser: Tokeniser, text_indices: range) -> list[Tokens]:
    """Return the token sequences of an example's texts, which are at `text_indices` among the tokeniser's texts."""
    spells_special_tokens = SPECIAL_TOKEN_TEXT_REMARK in example.adapted
    sequences: list[Tokens] = []
    for index in text_indices:
        sequences += tokeniser.tokens(index, spells_special_tokens, format.may_split_chats)
    return sequences


def _starting_with(bos_ids: list[int], tokens: Tokens) -> Tokens:
    """Return the tokens of a plain text with `bos_ids` in front, unless they start with those ids already."""
    ids = tokens.ids
    if ids[: len(bos_ids)] != bos_ids:
        ids = bos_ids + ids
    return Tokens(ids, [])


def _add_records(example: Example, format: Format, tokens: list[Tokens]) -> None:
    """Set `example.records` from the example's tokens. Raise `BadRow` or `Dropped` if the row can't be used."""
    example.records = format.records(example, tokens)
    if format.processor and not format.why_no_images:
        _attach_image_files(example, format, format.processor)


def _attach_image_files(example: Example, format: Format, processor: Processor) -> None:
    """Give each record, as `image_files`, the example's images whose tokens are in that record."""
    if example.images and example.truncation:  # Truncation could remove some of an image's tokens.
        raise Dropped(TOO_LONG_WITH_IMAGES)

    for record in example.records:
        sequences = [sequence.ids for sequence in format.sequences(record)]
        image_count = count_images_in_record(sequences, example.image_tokens, processor)
        if image_count:
            record["image_files"] = example.images[:image_count]

    last_record_lacks_an_image = example.images and example.records[-1].get("image_files") != example.images
    if last_record_lacks_an_image:
        raise BadRow(
            "an image is left out when the chat template renders this row. Move the image before the answer, or choose "
            "another --chat_template"
        )


def _check_ids_are_in_vocabulary(example: Example, vocab_size: int) -> None:
    """Raise `BadRow` if a row that came tokenised has a token id or a label that the model doesn't have."""
    labels = [label for label in example.row.get("labels", ()) if label != IGNORED]
    for ids in (example.prompt, *example.answers, labels):
        if not ids:
            continue
        lowest = min(ids)
        highest = max(ids)
        if lowest < 0 or highest >= vocab_size:
            wrong_id = lowest if lowest < 0 else highest
            raise BadRow(
                f"the token id {wrong_id} is outside the model's vocabulary of {vocab_size:,} tokens. Tokenise the "
                "data with this model's tokenizer"
            )


def _bos_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids that the tokenizer puts before plain text: its BOS token, or none."""
    with_special_tokens = tokenizer.encode("a", add_special_tokens=True)
    text_ids = tokenizer.encode("a", add_special_tokens=False)
    if not text_ids:
        return []
    text_start = with_special_tokens.index(text_ids[0])
    return with_special_tokens[:text_start]


# Tokenising in several processes.


def _encode_chunks(format: Format, all_chunks: Iterator[list[Example]], workers: int | None) -> Iterator[EncodedChunk]:
    """Yield the result of `encode_chunk` for each chunk, in order. With two or more `workers`, use a process pool."""
    if not workers or workers < 2:
        for chunk in all_chunks:
            yield encode_chunk(format, chunk)
        return

    # A forked worker doesn't have to import the libraries again.
    start_method = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
    context = multiprocessing.get_context(start_method)
    with ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(format,)) as pool:
        # Only a few chunks are submitted at a time. `pool.map` would read the whole file into memory first.
        pending: deque[Future[EncodedChunk]] = deque()
        for chunk in all_chunks:
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _start_worker(format: Format) -> None:
    """Set up a worker process: store the format, and make the worker exit when its parent process does."""
    # A parent that is killed has no chance to stop its workers.
    threading.Thread(target=_exit_when_parent_exits, daemon=True).start()
    _worker_format.append(format)


def _exit_when_parent_exits() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _encode_in_worker(chunk: list[Example]) -> EncodedChunk:
    """Tokenise a chunk in a worker process, with the format that `_start_worker` stored."""
    return encode_chunk(_worker_format[0], chunk)
