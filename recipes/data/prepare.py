"""Tokenise a split once into an Arrow file in the cache, holding only a chunk of rows at a time."""

import json
import multiprocessing
import shutil
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import transformers
import xxhash
from filelock import FileLock
from tqdm.auto import tqdm

from recipes.data.encoders import Encoder, Outcome
from recipes.data.report import RowCounts
from recipes.data.rows import BadRow, Dropped, Example, Record
from recipes.data.selection import Item, Selection
from trainers.models.source import digest_files
from trainers.runtime.console import is_main_process
from trainers.runtime.errors import RunFailure

CHUNK_ROWS = 1000
_CHUNK_CHARACTERS = 4_000_000


@dataclass
class Prepared:
    dataset: datasets.Dataset
    tally: RowCounts
    prompt_keys: np.ndarray
    digest: str  # of the tokens


def prepare(
    selection: Selection, encoder: Encoder, skip_bad_rows: bool, cache_dir: str | None, workers: int | None
) -> Prepared:
    source_code = digest_files(sorted(Path(__file__).parent.glob("*.py")))
    labels = [source.labels() for source in selection.sources]  # the report names them
    key = digest(
        [selection.identity(), encoder_identity(encoder), skip_bad_rows, labels, source_code, transformers.__version__]
    )
    folder = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser() / "finetune-recipes" / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The first process of a machine to get here does the work. If it fails, the others fail alike by themselves.
        with FileLock(folder.with_suffix(".lock")):
            try:
                return _load(folder)
            except (OSError, ValueError, EOFError):
                _write(folder, selection, encoder, skip_bad_rows, workers)
                return _load(folder)
    except OSError as error:
        raise RunFailure(
            f"Can't write tokenised data to {folder.parent}: {error}. Choose another --cache_dir."
        ) from error


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def encoder_identity(encoder: Encoder) -> list[Any]:
    tokenizer = encoder.tokenizer
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    options = {field.name: getattr(encoder, field.name) for field in fields(encoder)[1:]}
    return [
        type(encoder).__name__,
        options,
        digest([vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map]),
    ]


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    """A chunk ends early where its rows are long, so that books take no more memory than chats."""
    chunk: list[Item] = []
    size = 0
    for item in items:
        chunk.append(item)
        if isinstance(item.example, Example):
            parts = [item.example.prompt, *item.example.answers]
            size += (
                sum(len(m["content"]) for part in parts for m in part) if item.example.is_chat else sum(map(len, parts))
            )
        if len(chunk) == CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encode_chunk(encoder: Encoder, chunk: list[Item]) -> tuple[list[Outcome], set[str]]:
    notes: set[str] = set()
    encoded = iter(encoder.encode([item.example for item in chunk if isinstance(item.example, Example)], notes))
    return [next(encoded) if isinstance(item.example, Example) else item.example for item in chunk], notes


def kept_rows(
    chunk: list[Item], encoded: tuple[list[Outcome], set[str]], tally: RowCounts, skip_bad_rows: bool
) -> Iterator[tuple[str, Example, Record]]:
    """Count every outcome, and give the place, the example and the record of each row that is kept."""
    tally.notes |= encoded[1]
    for (place, example), outcome in zip(chunk, encoded[0], strict=True):
        if isinstance(outcome, BadRow):
            tally.bad(place, outcome, skip_bad_rows)
        elif isinstance(outcome, Dropped):
            tally.drop(place, outcome.reason)
        elif isinstance(example, Example):
            tally.keep(place, example.shape, outcome, example.prompt_format)
            yield place, example, outcome.record


def all_kept_rows(
    selection: Selection, encoder: Encoder, tally: RowCounts, skip_bad_rows: bool
) -> Iterator[tuple[str, Example, Record]]:
    """`kept_rows` over a whole selection, without the cache."""
    for chunk in chunks(selection.items(tally.notes)):
        yield from kept_rows(chunk, encode_chunk(encoder, chunk), tally, skip_bad_rows)


def _write(folder: Path, selection: Selection, encoder: Encoder, skip_bad_rows: bool, workers: int | None) -> None:
    tally, keys, token_digest = RowCounts(), array("Q"), xxhash.xxh3_128()

    def records() -> Iterator[Record]:
        items = tqdm(
            selection.items(tally.notes),
            "tokenising",
            unit=" rows",
            leave=False,
            delay=1,
            disable=not is_main_process(),
        )
        for chunk, encoded in _encoded_chunks(encoder, chunks(items), workers):
            for _, example, record in kept_rows(chunk, encoded, tally, skip_bad_rows):
                keys.append(example.prompt_key())
                yield record

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with pa.ipc.new_stream(str(folder / "tokens.arrow"), encoder.schema) as writer:
            examples = iter(encoder.assemble(records()))
            while group := [record for _, record in zip(range(256), examples, strict=False)]:
                batch = pa.RecordBatch.from_pylist(group, encoder.schema)
                writer.write_batch(batch)
                tally.examples += len(group)
                for column in batch.columns:
                    for part in (column.offsets, column.values) if pa.types.is_list(column.type) else (column,):
                        token_digest.update(part.to_numpy().tobytes())
        np.save(folder / "prompts.npy", np.unique(keys))
        # Written last: an entry without it is made anew.
        (folder / "tally.json").write_text(json.dumps({"tally": tally.to_json(), "digest": token_digest.hexdigest()}))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _load(folder: Path) -> Prepared:
    stored = json.loads((folder / "tally.json").read_text())
    dataset, tally = datasets.Dataset.from_file(str(folder / "tokens.arrow")), RowCounts.from_json(stored["tally"])
    if len(dataset) != tally.examples:
        raise ValueError("the cached file is cut short")
    return Prepared(dataset, tally, np.load(folder / "prompts.npy"), stored["digest"])


_worker_encoder: list[Encoder] = []


def _encode_in_worker(chunk: list[Item]) -> tuple[list[Outcome], set[str]]:
    return encode_chunk(_worker_encoder[0], chunk)


def _start_worker(encoder: Encoder) -> None:
    _worker_encoder.append(encoder)


def _encoded_chunks(
    encoder: Encoder, pieces: Iterator[list[Item]], workers: int | None
) -> Iterator[tuple[list[Item], tuple[list[Outcome], set[str]]]]:
    if not workers or workers < 2:
        yield from ((chunk, encode_chunk(encoder, chunk)) for chunk in pieces)
        return
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else None  # spares each worker the imports
    with ProcessPoolExecutor(workers, multiprocessing.get_context(method), _start_worker, (encoder,)) as pool:
        waiting: deque = deque()  # `pool.map` would read the whole file ahead
        for chunk in pieces:
            waiting.append((chunk, pool.submit(_encode_in_worker, chunk)))
            if len(waiting) > workers:
                chunk, future = waiting.popleft()
                yield chunk, future.result()
        yield from ((chunk, future.result()) for chunk, future in waiting)
