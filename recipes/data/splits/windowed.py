"""A tokenised corpus: one .npy array of ids a document, listed in Train.csv and Eval.csv."""

import csv
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recipes.config.arguments import DataArguments
from recipes.data.encode import digest
from recipes.data.formats.base import Format
from recipes.data.formats.documents import Documents
from recipes.data.read.options import ReadOptions
from recipes.data.read.text import TextFile
from recipes.data.report import RowCounts
from recipes.data.selection import EVAL_SAMPLE_SEED
from recipes.data.splits.base import Split
from recipes.data.types import Dropped, Example, Record
from trainers.runtime.console import progress
from trainers.runtime.errors import Refusal
from trainers.runtime.files import digest_files
from trainers.runtime.processes import on_main_process

_SURVEYED = 1000  # documents that the report describes


def corpus_lists(args: DataArguments, format: Format) -> dict[str, Path]:
    """The lists of a corpus by split, or nothing if the data set is something else."""
    folder = Path(args.dataset_name or "").expanduser()
    candidates = {split: [folder / f"{stem}.csv" for stem in (split.title(), split)] for split in ("train", "eval")}
    lists = {split: path for split, paths in candidates.items() for path in paths if path.is_file()}
    if not (args.dataset_name and lists and next(folder.rglob("*.npy"), None)):
        return {}
    if not isinstance(format, Documents):
        raise Refusal(f"{args.dataset_name} is a tokenised corpus, which only the clm recipe trains on.")
    values = vars(args) | vars(format)
    lengths = ("min_train_seq_length", "min_eval_seq_length")
    for name in ("streaming", "eval_fraction", "eval_rows", "eval_dataset_name", "columns", *lengths):
        if values[name]:
            raise Refusal(f"--{name} has no effect on a tokenised corpus, whose rows are in Train.csv and Eval.csv.")
    return lists


class WindowedSplit(Split, torch.utils.data.Dataset):
    """One window a document, drawn from the seed, the epoch and the document's number, so resuming needs no state.

    The windows stay the same until `start_epoch` is called.
    """

    def __init__(self, listing: Path, format: Format, args: DataArguments, seed: int) -> None:
        self.listing, self.format, self.seed = listing, format, seed
        limit = args.max_train_samples if format.is_train else args.max_eval_samples
        self.names = _listed(listing, args.encoding)
        if limit and limit < len(self.names) and args.sample_rows == "random":
            sample = random.Random(seed if format.is_train else EVAL_SAMPLE_SEED).sample(range(len(self.names)), limit)
            self.names = [self.names[index] for index in sorted(sample)]
        self.names = self.names[:limit]
        self.source, self.dataset, self.size = str(listing), self, len(self.names)
        # Shared with the loader's worker processes.
        self._epoch, self.ids_left_out = torch.zeros(2, dtype=torch.long).share_memory_()
        self.counts, self.digest = self._survey()
        self.counts.check(format, args.max_dropped_fraction)

    def records(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))

    def content_digest(self) -> str:
        return self.digest  # a corpus is stored as its tokens

    def linked_files(self) -> list[str]:
        return [str(self.listing.parent / name) for name in self.names]

    def summary(self) -> dict[str, Any]:
        extras = {"partial": self.counts.read < len(self), "ids_left_out_since_start": int(self.ids_left_out)}
        return super().summary() | extras

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Record:
        document, length = self._document(index), self.format.token_limit
        # Ids beyond the vocabulary mark spans such as authors and bibliographies.
        ids = document[(document >= 0) & (document < self.format.vocab_size)]
        self.ids_left_out += len(document) - len(ids)
        start = np.random.default_rng([self.seed, int(self._epoch), index]).integers(max(len(ids) - length, 0) + 1)
        window = ids[start : start + length].tolist()
        return {"input_ids": window or [0], "labels": window or [-100]}

    def start_epoch(self, epoch: int) -> None:
        # It is not called `set_epoch`, since accelerate's loaders would call that, for the eval split too.
        self._epoch.fill_(epoch)

    def _survey(self) -> tuple[RowCounts, str]:
        """Counts over the first documents, and a digest of all."""
        counts, contents = RowCounts(), []
        for index in range(min(len(self), _SURVEYED)):
            document, record = self._document(index), self[index]
            contents.append(digest([len(document), record["input_ids"]]))
            problem = Dropped("nothing to train on") if len(record["input_ids"]) < 2 else None
            name = self.names[index]
            example = Example(name, problem=problem, shape="token arrays", records=[record], length=len(document))
            counts.add(example, self.format)
        counts.examples = len(self)
        counts.notes.add(
            f"{int(self.ids_left_out):,} ids beyond the vocabulary were left out of these {counts.read:,} documents"
        )
        self.ids_left_out.zero_()
        if self.format.is_train:
            files = progress(list(map(Path, self.linked_files())), "checking the corpus")
            contents.append(on_main_process(lambda: digest_files(files)))
        return counts, digest([self.names, contents])

    def _document(self, index: int) -> np.ndarray:
        path = self.listing.parent / self.names[index]
        try:
            document = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise Refusal(
                f"{path} is not a plain array ({str(error).partition('.')[0]}). Save the ids with numpy.save."
            ) from error
        if not isinstance(document, np.ndarray) or document.dtype.kind not in "iu" or document.squeeze().ndim > 1:
            raise Refusal(f"{path} is not one row of whole numbers. Save each document's token ids as such a row.")
        return document.reshape(-1)


def _listed(listing: Path, encoding: str | None) -> list[str]:
    present = set(os.listdir(listing.parent))
    names = []
    is_first = True
    lines = TextFile(str(listing), str(listing), set(), ReadOptions(encoding)).lines()
    for number, cells in enumerate(csv.reader(lines), 1):
        cells = [cell.strip() for cell in cells if cell.strip()]
        if not cells:
            continue
        name = cells[-1] if cells[-1].endswith(".npy") else cells[-1] + ".npy"  # the last cell, past any index column
        if name in present or (listing.parent / name).is_file():
            names.append(name)
        elif not is_first or cells[-1].endswith(".npy"):  # otherwise it is the header
            raise Refusal(f"{listing}, line {number}: there is no file {name}. Add it, or remove the line.")
        is_first = False
    return names
