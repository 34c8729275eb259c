"""The data layer's one entrance: from settings to the trainer's data sets and their report."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl import pack_dataset

from recipes.config.settings import Settings
from recipes.data.corpus import WindowDataset, corpus_lists
from recipes.data.encoders import DocumentEncoder, Encoder, ScoredPairEncoder, reference_answer
from recipes.data.prepare import all_kept_rows, digest, encoder_identity, prepare
from recipes.data.report import FORMAT_VERSION, RowCounts
from recipes.data.rows import Record
from recipes.data.selection import select
from recipes.data.shapes import Recogniser
from recipes.data.stream import RowStream
from trainers.runtime.errors import Refusal


@dataclass
class Split:
    source: str
    rows: Any  # in file order, before any shuffling or packing
    tally: RowCounts
    digest: str
    for_trainer: Any = None
    prompt_keys: np.ndarray = field(default_factory=lambda: np.array([], np.uint64))

    @property
    def counts(self) -> RowCounts:
        """A stream's grow as it is read."""
        return self.rows.latest.tally if isinstance(self.rows, RowStream) else self.tally

    def records(self, at_most: int | None = None) -> Iterator[Record]:
        if isinstance(self.rows, RowStream):
            return islice(self.rows.in_file_order(), at_most)
        indices = range(len(self.rows))
        return islice(self.rows if isinstance(self.rows, Dataset) else map(self.rows.__getitem__, indices), at_most)


@dataclass
class Data:
    train: Split | None
    eval: Split | None
    files: list[str] = field(default_factory=list)
    references: list[str] = field(default_factory=list)  # each eval row's whole answer, where exact match wants them

    @property
    def stream(self) -> RowStream | None:
        return self.train.rows if self.train and isinstance(self.train.rows, RowStream) else None

    @property
    def prompt_format(self) -> str:
        split = self.train or self.eval
        assert split is not None
        return split.counts.prompt_format

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name, split in (("train", self.train), ("eval", self.eval)):
            if split is None:
                continue
            tally = split.counts
            extras: dict[str, Any] = {}
            if isinstance(split.rows, RowStream):
                extras = {"partial": split.rows.latest.pass_number == 0}
            elif isinstance(split.rows, WindowDataset):
                extras = {
                    "partial": tally.read < len(split.rows),
                    "ids_left_out_since_start": int(split.rows.ids_left_out),
                }
            report[name] = {"source": split.source, **tally.summary(), **extras}
        if self.train and self.eval:
            shared = (
                self.stream.latest.shared_keys
                if self.stream
                else np.intersect1d(self.train.prompt_keys, self.eval.prompt_keys)
            )
            report["shared_prompts"] = len(shared)
        return report


def make_encoder(
    kind: type[Encoder], settings: Settings, tokenizer: PreTrainedTokenizerBase, vocab_size: int
) -> Encoder:
    options = {f.name: value for f in fields(kind)[2:] if (value := settings.get(f.name)) is not None}
    if settings.get("packing") and settings.get("packing_strategy") == "bfd_split":
        del options["max_length"]  # the packer splits long rows, so they stay whole
    return kind(tokenizer, max(vocab_size, len(tokenizer)), **options)


def make_recogniser(settings: Settings, tokenizer: PreTrainedTokenizerBase, pairs: bool) -> Recogniser:
    columns = dict(settings.data.columns or {})
    if (text_column := settings.get("dataset_text_field") or "text") != "text":
        columns["text"] = text_column
    return Recogniser(columns, pairs, settings.data.chat_template, bool(tokenizer.chat_template))


def load_data(settings: Settings, encoder: Encoder) -> Data:
    args, training = settings.data, settings.training
    seed = training.seed if training.data_seed is None else training.data_seed
    if lists := corpus_lists(args.dataset_name):
        return _load_corpus(settings, encoder, lists, seed)
    recogniser = make_recogniser(settings, encoder.tokenizer, encoder.takes_pairs)
    train_rows, eval_rows = select(args, recogniser, seed, args.cache_dir, settings.finds_eval_split)

    def prepared(name: str, selection: Any, encoder: Encoder) -> Split:
        result = prepare(selection, encoder, args.skip_bad_rows, args.cache_dir, settings.get("dataset_num_proc"))
        result.tally.check(name, args.max_dropped_fraction)
        arranged = _arranged(result.dataset, settings, encoder, name == "train", seed)
        return Split(selection.label, result.dataset, result.tally, result.digest, arranged, result.prompt_keys)

    train = held = None
    references: list[str] = []
    if eval_rows and settings.evaluates is not False:
        eval_encoder = _for_split(replace(encoder, max_length=training.max_length), settings, "eval")
        held = prepared("eval", eval_rows, eval_encoder)
        if settings.get("metrics"):
            kept = all_kept_rows(eval_rows, eval_encoder, RowCounts(), args.skip_bad_rows)
            references = [reference_answer(example, record, encoder.tokenizer) for _, example, record in kept]
    encoder = _for_split(encoder, settings, "train")
    if train_rows and settings.trains and args.streaming and training.max_steps > 0:
        stream = RowStream(
            train_rows,
            encoder,
            args.shuffle_buffer_size,
            args.skip_bad_rows,
            args.max_dropped_fraction,
            set(held.prompt_keys.tolist()) if held else set(),
            lambda records: _arranged(records, settings, encoder, True, None),
        )
        next(stream.in_file_order(), None)  # the first chunk, so that its faults show before the model loads
        stream.latest.tally.check("train", args.max_dropped_fraction)
        identity = digest([train_rows.identity(), encoder_identity(encoder)])
        train = Split(f"{train_rows.label}, streamed", stream, RowCounts(), identity, stream)
    elif train_rows and settings.trains:
        train = prepared("train", train_rows, encoder)
    sources = [source for rows in (train_rows, eval_rows) if rows for source in rows.sources]
    return Data(train, held, [file for source in sources for file in source.labels()], references)


def _for_split(encoder: Encoder, settings: Settings, split: str) -> Encoder:
    if isinstance(encoder, DocumentEncoder):
        return replace(encoder, min_length=settings.get(f"min_{split}_seq_length") or 0)
    return encoder


def _arranged(rows: Any, settings: Settings, encoder: Encoder, is_train: bool, seed: int | None) -> Iterable[Record]:
    """From the examples that `--dump_tokens` shows to the rows that the stock collator takes."""
    packs = settings.get("packing" if is_train else "eval_packing")
    if not packs and not isinstance(encoder, ScoredPairEncoder) and not isinstance(rows, Dataset):
        return rows
    dataset = rows if isinstance(rows, Dataset) else Dataset.from_list(rows)
    if is_train and seed is not None and settings.get("shuffle_dataset"):
        dataset = dataset.shuffle(seed=seed, keep_in_memory=True)
    if packs:
        # In memory for several processes, which would race to write the same cache file.
        options = {"keep_in_memory": settings.training.world_size > 1}
        return pack_dataset(dataset, settings.training.max_length, settings.training.packing_strategy, options)
    return dataset.with_transform(_whole_sides) if isinstance(encoder, ScoredPairEncoder) else dataset


def _whole_sides(batch: dict[str, list]) -> dict[str, list]:
    sides = {
        name: [prompt + answer for prompt, answer in zip(batch["prompt_ids"], batch[name], strict=True)]
        for name in ("chosen_ids", "rejected_ids")
    }
    return sides | {"margin": batch["margin"]}


def _load_corpus(settings: Settings, encoder: Encoder, lists: dict, seed: int) -> Data:
    args = settings.data
    if not isinstance(encoder, DocumentEncoder):
        raise Refusal(f"{args.dataset_name} is a tokenised corpus, which only the clm recipe trains on.")
    others = (
        "streaming",
        "eval_fraction",
        "eval_dataset_name",
        "columns",
        "min_train_seq_length",
        "min_eval_seq_length",
    )
    if name := next((name for name in others if settings.get(name)), None):
        raise Refusal(f"--{name} has no effect on a tokenised corpus, whose rows are those of Train.csv and Eval.csv.")
    splits = {}
    for name, is_wanted in (("train", settings.trains), ("eval", settings.finds_eval_split)):
        if is_wanted and name in lists:
            windows = WindowDataset(
                lists[name], encoder.limit, encoder.vocab_size, seed, settings.get(f"max_{name}_samples")
            )
            tally, identity = windows.survey()
            tally.check(name, args.max_dropped_fraction)
            splits[name] = Split(str(lists[name]), windows, tally, identity, windows)
    return Data(splits.get("train"), splits.get("eval"))
