"""`CachedSplit`: rows that are tokenised once, into an Arrow file in the token cache.

A split's cache entry has these files:

    tokens.arrow       the training examples
    counts.json        the counts for the data report, and a digest of the tokens
    batch_keys.npy     `Example.batch_key` for each record
    prompt_ids.npy     the hash of each record's prompt
    fingerprints.npy   the hashes of all prompts in the rows, including the earlier prompts of chats

Packed rows go into a second entry, as packed.arrow. `Dataset.from_generator` could write the Arrow file too, but it
keeps no counts beside it, and it hides the cause of an error.
"""

import gc
import inspect
import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

import recipes
from recipes.config.arguments import DataArguments
from recipes.config.values import instantiate
from recipes.data.encode import json_digest, tokenise_usable_examples
from recipes.data.formats.base import IMAGE_FILES, Format
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question, last_target_record, question_from_prompt, question_from_record
from recipes.data.read.hub import cache_folder
from recipes.data.report import RowCounts
from recipes.data.rows.expected_calls import earlier_turns
from recipes.data.selection import Selection
from recipes.data.splits.base import Split, pack_in_memory, token_identity
from recipes.data.splits.cache import CacheEntry
from recipes.data.types import Example, Record
from trainers.runtime.console import progress
from trainers.runtime.files import digest_files

_MAX_SAMPLE_RECORDS = 1000
_ROWS_PACKED_TOGETHER = 1000  # as in TRL
# The digest of the tokens depends on this number, and checkpoints store that digest. So it must never change.
_RECORDS_PER_ARROW_BATCH = 256
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # more Python objects than a chunk of chats has
_LIBRARIES_THAT_AFFECT_TOKENS = ("transformers", "tokenizers", "trl", "openpyxl", "chardet", "markitdown")


class CachedSplit(Split):
    """A split whose tokens are memory-mapped from the token cache."""

    dataset: datasets.Dataset

    def __init__(self, rows: Selection, format: Format, args: DataArguments, seed: int, workers: int | None) -> None:
        """Open the rows' tokens in the cache, and tokenise the rows first if they aren't there yet.

        Raise `Refusal` if too many rows are dropped.
        """
        self.selection = rows
        self.format = format
        self.source = rows.label
        self._seed = seed
        self._skip_bad_rows = args.skip_bad_rows

        images = rows.images()
        self._images_digest = None
        if images and format.processor:
            self._images_digest = json_digest([images, format.processor.settings])

        # The entries are kept as attributes, since that stops other commands from removing them.
        cache = cache_folder(args.cache_dir)
        data_key = self._data_key()
        code_key = _code_key(type(format))
        self._entry = CacheEntry(cache, data_key, code_key, partial(self._write_entry, workers=workers))
        self._read_entry(self._entry.folder, args.max_dropped_fraction)

        self.dataset = format.arrange(self.examples, seed)
        if format.packing_options:
            packed_key = json_digest([data_key, format.packing_options, format.shuffle_dataset, format.is_train, seed])
            self._packed_entry = CacheEntry(cache, packed_key, code_key, self._write_packed_entry)
            self.dataset = datasets.Dataset.from_file(str(self._packed_entry.folder / "packed.arrow"))
        self.size = len(self.dataset)

    def records(self) -> Iterator[Record]:
        """Return an iterator over the cached records."""
        return iter(self.examples)

    def records_at(self, indices: list[int]) -> list[Record]:
        """Return the records at these positions in file order."""
        return [self.examples[index] for index in indices]

    def sample(self) -> list[Record]:
        """Return up to 1,000 evenly spaced records, or none if the trainer's rows are packed to the maximum length."""
        if self.format.packing_options:
            return []
        record_count = len(self.examples)
        step = record_count // _MAX_SAMPLE_RECORDS + 1
        return list(self.examples.select(range(0, record_count, step)))

    def record_lengths(self) -> np.ndarray:
        """Return the number of token ids in each record."""
        table = self.examples.data
        id_columns = [name for name in table.column_names if name.endswith("_ids")]
        return np.sum([pc.list_value_length(table[name]).to_numpy() for name in id_columns], axis=0)

    def content_digest(self) -> str:
        """Return a digest of the content of the data files, and of the images that their rows refer to."""
        file_digests = self.selection.file_digests()
        image_digests = [file["digest"] for file in self.selection.images()]
        return json_digest([file_digests, image_digests])

    def linked_files(self) -> list[str]:
        """Return the paths of the rows' images."""
        return [file["path"] for file in self.selection.images()]

    # The prompts.

    def batch_keys(self) -> np.ndarray | None:
        """Return `Example.batch_key` for each of the trainer's rows, or None if the rows can't be reordered."""
        if self.format.model_writes_answers:
            return None
        return self._in_trainer_order(self.record_batch_keys)

    def row_prompt_hashes(self) -> np.ndarray | None:
        """Return the prompt's hash for each of the trainer's rows, or None for packed rows and documents."""
        return self._in_trainer_order(self._record_prompt_hashes)

    def _in_trainer_order(self, record_values: np.ndarray) -> np.ndarray | None:
        """Reorder an array with one value for each record in the same way as the records are reordered for the trainer.

        Return None for packed rows and documents, where one of the trainer's rows is made of several records.
        """
        if self.format.packing_options or not self.format.has_prompts:
            return None
        values = datasets.Dataset(pa.table({"value": np.asarray(record_values)}), fingerprint="values")
        reordered = self.format.arrange(values, self._seed)
        return reordered.with_format("arrow")["value"][:].to_numpy()

    @cached_property
    def questions(self) -> list[Question]:
        """One question for each row that has a right answer. Its reference is the full, untruncated answer."""
        return [question for _, question in self._examples_with_questions()]

    @cached_property
    def earlier_questions(self) -> list[Question]:
        """Questions for the assistant turns before each chat's last, to score whether the model calls tools there."""
        turn_examples = (
            turn_example
            for example, question in self._examples_with_questions()
            for turn_example in earlier_turns(example, question.prompt)
        )
        prompts_format = instantiate(Prompts, vars(self.format))
        tokenised = tokenise_usable_examples(turn_examples, prompts_format, RowCounts(), skip_bad_rows=True)
        return [question_from_prompt(example) for example in tokenised]

    def _examples_with_questions(self) -> Iterator[tuple[Example, Question]]:
        """Yield each kept row that has a right answer, with the question that prompts for that answer.

        The rows are read and tokenised again, since the cache has neither their text nor their columns.
        """
        for example in tokenise_usable_examples(
            self.selection.examples(set()), self.format, RowCounts(), skip_bad_rows=True
        ):
            record = last_target_record(example, self.format)
            if record:
                yield example, question_from_record(example, record, self.format)

    # The cache entries.

    def _data_key(self) -> str:
        """Return a digest of the data and of all settings that affect the content of its cache entry."""
        selection = self.selection
        format = self.format
        file_names = [source.labels() for source in selection.sources]  # The cached counts name the files.
        settings = [
            token_identity(format),
            type(format).__qualname__,
            self._skip_bad_rows,
            format.template_date,
            format.text_field_is_given,
            selection.split.cache_key() if selection.split else None,
            getattr(format, "is_retokenised_by_trl", False),  # Only some formats have this field.
            [source.options for source in selection.sources],
            [source.mapped_rows_digest for source in selection.sources],
        ]
        return json_digest([selection.identity(), file_names, settings, self._images_digest, bool(format.processor)])

    def _read_entry(self, folder: Path, max_dropped_fraction: float) -> None:
        """Load the counts from a cache entry, refuse if too many rows were dropped, and memory-map the other files."""
        stored = json.loads((folder / "counts.json").read_text())
        self.counts = RowCounts.from_json(stored["counts"])
        self.digest = stored["digest"]
        self.counts.check(self.format, max_dropped_fraction)

        self.examples = datasets.Dataset.from_file(str(folder / "tokens.arrow"))
        self.record_batch_keys = np.load(folder / "batch_keys.npy", mmap_mode="r")
        self._record_prompt_hashes = np.load(folder / "prompt_ids.npy", mmap_mode="r")
        self.fingerprints = np.load(folder / "fingerprints.npy", mmap_mode="r")
        # A model is trained on a chat's earlier prompts too, but is evaluated on the row's own prompt.
        self.prompt_hashes = self.fingerprints if self.format.is_train else self._record_prompt_hashes

    def _write_entry(self, folder: Path, workers: int | None) -> None:
        """Tokenise all rows, and write the files of their cache entry into `folder`."""
        counts = RowCounts()
        batch_keys = array("Q")
        prompt_hashes = array("Q")
        fingerprints = array("Q")

        def tokenised_records() -> Iterator[Record]:
            """Yield the records of all kept rows, and collect the rows' counts and hashes on the way."""
            examples = progress(self.selection.examples(counts.notes), "tokenising")
            for example in tokenise_usable_examples(examples, self.format, counts, self._skip_bad_rows, workers):
                batch_keys.extend([example.batch_key()] * len(example.records))
                prompt_hashes.extend([example.prompt_identity.id] * len(example.records))
                fingerprints.extend(example.prompt_identity.fingerprints())
                yield from example.records

        with _rare_garbage_collection():
            training_examples = self.format.assemble(tokenised_records())
            counts.examples, token_digest = self._write_tokens(folder / "tokens.arrow", training_examples)
        np.save(folder / "batch_keys.npy", np.array(batch_keys, np.uint64))
        np.save(folder / "prompt_ids.npy", np.array(prompt_hashes, np.uint64))
        np.save(folder / "fingerprints.npy", np.array(fingerprints, np.uint64))
        (folder / "counts.json").write_text(json.dumps({"counts": counts.to_json(), "digest": token_digest}))

    def _write_tokens(self, path: Path, records: Iterable[Record]) -> tuple[int, str]:
        """Write records to an Arrow file. Return their number, and a digest of their tokens and images."""
        schema = self.format.schema
        # A row's location isn't hashed, so that a run can resume after its data file has moved.
        hashed_columns = [name for name in schema.names if name != "location"]
        if self._images_digest:
            schema = schema.append(IMAGE_FILES)

        record_count = 0
        token_hash = xxhash.xxh3_128()
        remaining = iter(records)
        with pa.ipc.new_stream(str(path), schema) as writer:
            while group := list(islice(remaining, _RECORDS_PER_ARROW_BATCH)):
                batch = pa.RecordBatch.from_pylist(group, schema)
                writer.write_batch(batch)
                record_count += len(group)
                for name in hashed_columns:
                    token_hash.update(_column_bytes(batch[name]))
                for record in group:
                    for file in record.get("image_files", ()):
                        token_hash.update(file["digest"].encode())
        return record_count, token_hash.hexdigest()

    def _write_packed_entry(self, folder: Path) -> None:
        """Pack the rows of `self.dataset`, a group at a time, and write them to packed.arrow in `folder`.

        Packing them all in one call would leave the result in the cache of `datasets`, which has no checksums.
        """
        assert self.format.packing_options is not None
        length, strategy = self.format.packing_options

        def pack(rows: pa.Table) -> pa.Table:
            return pack_in_memory(datasets.Dataset(rows, fingerprint="group"), length, strategy).data.table

        groups = self.dataset.with_format("arrow").iter(_ROWS_PACKED_TOGETHER)
        packed_tables = map(pack, groups)
        first_table = next(packed_tables)  # The file's schema is known only once a group is packed.
        with pa.ipc.new_stream(str(folder / "packed.arrow"), first_table.schema) as writer:
            for table in chain([first_table], packed_tables):
                writer.write_table(table)


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Run Python's garbage collector so rarely that a chunk of rows is freed before the collector looks at it.

    Objects that outlive a few collections set off a search through all objects, including those of torch and
    transformers. With the default threshold, those searches take an eighth of the time to tokenise chats.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _code_key(format_class: type[Format]) -> str:
    """Return a short digest of all code that may affect a row's tokens, so that a change to it invalidates the cache.

    That is this package's source, the file that defines the format (which may be a user's), and some libraries.
    """
    recipes_folder = Path(recipes.__file__).parent
    trainers_folder = recipes_folder.with_name("trainers")
    source_files = sorted([*recipes_folder.rglob("*.py"), *trainers_folder.rglob("*.py")])
    source_files.append(Path(inspect.getfile(format_class)))
    library_versions = [version(name) for name in _LIBRARIES_THAT_AFFECT_TOKENS if find_spec(name)]
    return json_digest([digest_files(source_files), library_versions])[:12]


def _column_bytes(column: pa.Array) -> bytes:
    """Return the content of an Arrow column as bytes to hash. For lists, that includes where each list ends."""
    if pa.types.is_string(column.type):
        return json.dumps(column.to_pylist()).encode()
    arrays = (column.offsets, column.values) if pa.types.is_list(column.type) else (column,)
    return b"".join(values.to_numpy(zero_copy_only=False).tobytes() for values in arrays)
