"""Rows tokenised once into an Arrow file in the cache.

`Dataset.from_generator` could write that file, but it keeps no counts beside it, and hides the cause of an error.
"""

import gc
import inspect
import json
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import xxhash

import recipes
from recipes.config.arguments import DataArguments
from recipes.config.values import instantiate
from recipes.data.encode import digest, kept_examples
from recipes.data.formats.base import IMAGE_FILES, Format
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question, asked_record, prompt_question, question_of
from recipes.data.read.hub import cache_folder
from recipes.data.report import RowCounts
from recipes.data.rows.calls import earlier_turns
from recipes.data.selection import Selection
from recipes.data.splits.base import Split, packed, token_identity
from recipes.data.splits.cache import CacheEntry
from recipes.data.types import Example, Record
from trainers.runtime.console import progress
from trainers.runtime.files import digest_files

_SAMPLE_SIZE = 1000
_PACKED_TOGETHER = 1000  # as in TRL
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # more than a chunk of chats has


class CachedSplit(Split):
    def __init__(self, rows: Selection, format: Format, args: DataArguments, seed: int, workers: int | None) -> None:
        self.selection, self.format, self.source, self._skip_bad_rows = rows, format, rows.label, args.skip_bad_rows
        images = rows.images()
        self._images = digest([images, format.processor.settings]) if images and format.processor else None
        cache = cache_folder(args.cache_dir)
        data_key = self._data_key()
        code_key = _code_key(type(format))
        self._entry = CacheEntry(cache, data_key, code_key, lambda folder: self._write(folder, workers))
        folder = self._entry.folder
        stored = json.loads((folder / "counts.json").read_text())
        self.counts, self.digest = RowCounts.from_json(stored["counts"]), stored["digest"]
        self.counts.check(format, args.max_dropped_fraction)
        self.examples = datasets.Dataset.from_file(str(folder / "tokens.arrow"))
        self._seed = seed
        self.record_batch_keys = np.load(folder / "batch_keys.npy", mmap_mode="r")
        self._record_prompt_ids = np.load(folder / "prompt_ids.npy", mmap_mode="r")
        self.fingerprints = np.load(folder / "fingerprints.npy", mmap_mode="r")
        self.prompt_ids = self.fingerprints if format.is_train else self._record_prompt_ids
        self.dataset = format.arrange(self.examples, seed)
        if format.packing_options:
            packed_key = digest([data_key, format.packing_options, format.shuffle_dataset, format.is_train, seed])
            self._packed_entry = CacheEntry(cache, packed_key, code_key, self._write_packed)
            self.dataset = datasets.Dataset.from_file(str(self._packed_entry.folder / "packed.arrow"))
        self.size = len(self.dataset)

    def records(self) -> Iterator[Record]:
        return iter(self.examples)

    def records_at(self, indices: list[int]) -> list[Record]:
        return [self.examples[index] for index in indices]

    def batch_keys(self) -> np.ndarray | None:
        return None if self.format.model_writes_answers else self._in_trainers_order(self.record_batch_keys)

    def row_prompt_ids(self) -> np.ndarray | None:
        return self._in_trainers_order(self._record_prompt_ids)

    def content_digest(self) -> str:
        return digest([self.selection.file_digests(), [file["digest"] for file in self.selection.images()]])

    def linked_files(self) -> list[str]:
        return [file["path"] for file in self.selection.images()]

    def _in_trainers_order(self, record_values: np.ndarray) -> np.ndarray | None:
        """Return one value for each of the trainer's rows, or None where a row is made of several records."""
        if self.format.packing_options or not self.format.has_prompts:
            return None
        column = datasets.Dataset(pa.table({"value": np.asarray(record_values)}), fingerprint="values")
        return self.format.arrange(column, self._seed).with_format("arrow")["value"][:].to_numpy()

    def sample(self) -> list[Record]:
        if self.format.packing_options:
            return []
        count = len(self.examples)
        return list(self.examples.select(range(0, count, count // _SAMPLE_SIZE + 1)))

    @cached_property
    def questions(self) -> list[Question]:
        return [question for _, question in self._asked()]

    @cached_property
    def earlier_questions(self) -> list[Question]:
        turns = (turn for example, question in self._asked() for turn in earlier_turns(example, question.prompt))
        return list(
            map(prompt_question, kept_examples(turns, instantiate(Prompts, vars(self.format)), RowCounts(), True))
        )

    def _asked(self) -> Iterator[tuple[Example, Question]]:
        for example in kept_examples(self.selection.examples(set()), self.format, RowCounts(), skip_bad_rows=True):
            record = asked_record(example, self.format)
            if record:
                yield example, question_of(example, record, self.format)

    def _data_key(self) -> str:
        kind = type(self.format)
        labels = [source.labels() for source in self.selection.sources]  # the report names them
        how = [token_identity(self.format), kind.__qualname__, self._skip_bad_rows]
        how += [
            self.format.template_date,
            self.format.text_field_is_given,
            self.selection.split and self.selection.split.cache_key(),
            getattr(self.format, "is_retokenised_by_trl", False),
            [source.options for source in self.selection.sources],
        ]
        return digest([self.selection.identity(), labels, how, self._images, bool(self.format.processor)])

    def _write_packed(self, folder: Path) -> None:
        """`Dataset.map` would keep a cache of its own, which has no checksum."""
        rows = self.dataset.with_format("arrow").iter(_PACKED_TOGETHER)
        how = self.format.packing_options or ()
        tables = (packed(datasets.Dataset(group, fingerprint="group"), *how).data.table for group in rows)
        first = next(tables)
        with pa.ipc.new_stream(str(folder / "packed.arrow"), first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)

    def _write(self, folder: Path, workers: int | None) -> None:
        counts, token_digest, schema = RowCounts(), xxhash.xxh3_128(), self.format.schema
        batch_keys = array("Q")
        prompt_ids = array("Q")
        fingerprints = array("Q")
        if self._images:
            schema = schema.append(IMAGE_FILES)

        def records() -> Iterator[Record]:
            examples = progress(self.selection.examples(counts.notes), "tokenising")
            for example in kept_examples(examples, self.format, counts, self._skip_bad_rows, workers):
                batch_keys.extend([example.batch_key()] * len(example.records))
                prompt_ids.extend([example.prompt_identity.id] * len(example.records))
                fingerprints.extend(example.prompt_identity.fingerprints())
                yield from example.records

        with _rare_garbage_collection(), pa.ipc.new_stream(str(folder / "tokens.arrow"), schema) as writer:
            assembled = iter(self.format.assemble(records()))
            while group := list(islice(assembled, 256)):  # checkpoints hold the digest, which depends on this size
                batch = pa.RecordBatch.from_pylist(group, schema)
                writer.write_batch(batch)
                counts.examples += len(group)
                for name in self.format.schema.names:
                    if name != "location":  # a file may move
                        token_digest.update(_column_bytes(batch[name]))
                for file in (file for record in group for file in record.get("image_files", ())):
                    token_digest.update(file["digest"].encode())
        np.save(folder / "batch_keys.npy", np.array(batch_keys, np.uint64))
        np.save(folder / "prompt_ids.npy", np.array(prompt_ids, np.uint64))
        np.save(folder / "fingerprints.npy", np.array(fingerprints, np.uint64))
        summary = {"counts": counts.to_json(), "digest": token_digest.hexdigest()}
        (folder / "counts.json").write_text(json.dumps(summary))


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Let a chunk of rows be freed before Python's garbage collector looks at it.

    Objects that outlive a few collections set off a search through all objects, those of torch and transformers too.
    That took an eighth of the time to tokenise chats.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _code_key(kind: type[Format]) -> str:
    """Return a digest of all code that may decide a row's tokens: ours, the kind of row's own, and the libraries'."""
    own_package = Path(recipes.__file__).parent
    packages = [own_package, own_package.with_name("trainers")]
    sources = sorted(path for package in packages for path in package.rglob("*.py"))
    libraries = [version(name) for name in ("transformers", "tokenizers", "trl", "openpyxl", "chardet")]
    return digest([digest_files([*sources, Path(inspect.getfile(kind))]), libraries])[:12]


def _column_bytes(column: pa.Array) -> bytes:
    if pa.types.is_string(column.type):
        return json.dumps(column.to_pylist()).encode()
    parts = (column.offsets, column.values) if pa.types.is_list(column.type) else (column,)
    return b"".join(part.to_numpy(zero_copy_only=False).tobytes() for part in parts)
