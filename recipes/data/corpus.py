"""A tokenised corpus: one .npy array of ids a document, listed in Train.csv and Eval.csv."""

import csv
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.data.prepare import digest
from recipes.data.read.text import read_lines
from recipes.data.report import RowCounts
from recipes.data.rows import Encoded, Record
from trainers.runtime.errors import Refusal

_SURVEYED = 1000  # documents opened before training; the rest only when their turn comes


def corpus_lists(name: str | None) -> dict[str, Path]:
    """The lists of a corpus by split, or nothing if `name` is something else."""
    folder = Path(name or "").expanduser()
    candidates = {split: [folder / f"{stem}.csv" for stem in (split.title(), split)] for split in ("train", "eval")}
    lists = {split: path for split, paths in candidates.items() for path in paths if path.is_file()}
    return lists if name and lists and next(folder.rglob("*.npy"), None) else {}


class WindowDataset(torch.utils.data.Dataset, TrainerCallback):
    """One window a document, drawn from the seed, the epoch and the document's number, so resuming needs no state.

    As a callback it follows the trainer's epoch. Left alone, its windows stay fixed.
    """

    def __init__(self, listing: Path, length: int, vocab_size: int, seed: int, limit: int | None) -> None:
        self.listing, self.length, self.vocab_size, self.seed = listing, length, vocab_size, seed
        self.names = _listed(listing)[:limit]
        # Shared with the loader's worker processes.
        self._epoch, self.ids_left_out = torch.zeros(2, dtype=torch.long).share_memory_()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Record:
        document = self._document(index)
        # Ids beyond the vocabulary mark spans such as authors and bibliographies.
        ids = document[(document >= 0) & (document < self.vocab_size)]
        self.ids_left_out += len(document) - len(ids)
        start = np.random.default_rng([self.seed, int(self._epoch), index]).integers(max(len(ids) - self.length, 0) + 1)
        window = ids[start : start + self.length].tolist()
        return {"input_ids": window or [0], "labels": window or [-100]}

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._epoch.fill_(int(state.epoch or 0))

    def survey(self) -> tuple[RowCounts, str]:
        """Counts over the first documents, and a digest of them and of the list."""
        tally, contents = RowCounts(), []
        for index in range(min(len(self), _SURVEYED)):
            document, record = self._document(index), self[index]
            contents.append(digest([len(document), record["input_ids"]]))
            if len(record["input_ids"]) < 2:
                tally.drop(self.names[index], "nothing to train on")
            else:
                tally.keep(self.names[index], "token arrays", Encoded(record, len(document)))
        tally.examples = len(self)
        tally.notes.add(
            f"{int(self.ids_left_out):,} ids beyond the vocabulary were left out of these {tally.read:,} documents"
        )
        self.ids_left_out.zero_()
        return tally, digest([self.names, contents])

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


def _listed(listing: Path) -> list[str]:
    present = set(os.listdir(listing.parent))
    names = []
    is_first = True
    lines = (line or "" for line in read_lines(str(listing), str(listing), set()))
    for number, cells in enumerate(csv.reader(lines), 1):
        if not (cells := [cell.strip() for cell in cells if cell.strip()]):
            continue
        name = cells[-1] if cells[-1].endswith(".npy") else cells[-1] + ".npy"  # the last cell, past any index column
        if name in present or (listing.parent / name).is_file():
            names.append(name)
        elif not is_first or cells[-1].endswith(".npy"):  # otherwise it is the header
            raise Refusal(f"{listing}, line {number}: there is no file {name}. Add it, or remove the line.")
        is_first = False
    return names
