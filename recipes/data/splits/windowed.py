"""`WindowedSplit`: a corpus that is tokenised already, of which each epoch uses one random window per document.

corpus/
  Train.csv    lists the train documents, one a line: "0.npy" or just "0"
  Eval.csv     lists the eval documents
  0.npy        the token ids of one document
  1.npy
"""

import csv
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recipes.config.arguments import DataArguments
from recipes.data.encode import json_digest
from recipes.data.formats.base import IGNORED, Format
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

_DOCUMENTS_IN_REPORT = 1000


def find_corpus_listings(args: DataArguments, format: Format) -> dict[str, Path]:
    """If --dataset_name is a tokenised corpus, return the paths of its Train.csv and Eval.csv as "train" and "eval".

    Return {} for any other data. Raise `Refusal` if the recipe or a setting doesn't work with such a corpus.
    """
    if not args.dataset_name:
        return {}
    folder = Path(args.dataset_name).expanduser()
    listings = {}
    for split_name in ("train", "eval"):
        for path in (folder / f"{split_name.title()}.csv", folder / f"{split_name}.csv"):
            if path.is_file():
                listings[split_name] = path

    is_corpus = listings and any(folder.rglob("*.npy"))
    if not is_corpus:
        return {}
    _check_corpus_settings(args, format)
    return listings


def _check_corpus_settings(args: DataArguments, format: Format) -> None:
    """Raise `Refusal` if the recipe can't train on a tokenised corpus, or if a setting would have no effect on one."""
    if not isinstance(format, Documents):
        raise Refusal(
            f"{args.dataset_name} is a tokenised corpus (.npy files of token ids), and only the clm recipe can train "
            "on one."
        )
    unsupported_settings = {
        "streaming": args.streaming,
        "eval_fraction": args.eval_fraction,
        "eval_rows": args.eval_rows,
        "eval_dataset_name": args.eval_dataset_name,
        "columns": args.columns,
        "min_train_seq_length": format.min_train_seq_length,
        "min_eval_seq_length": format.min_eval_seq_length,
    }
    for name, value in unsupported_settings.items():
        if value:
            raise Refusal(
                f"--{name} has no effect on a tokenised corpus, whose documents are listed in Train.csv and Eval.csv. "
                "Remove it."
            )


class WindowedSplit(Split, torch.utils.data.Dataset):
    """A split with one example for each document of a tokenised corpus: a random window of `max_length` tokens.

    The window depends only on the seed, the epoch and the document's index, so resuming needs no state. The windows
    stay the same until `start_epoch` is called.
    """

    def __init__(self, listing: Path, format: Format, args: DataArguments, seed: int) -> None:
        """Open the documents that the CSV file `listing` names. Raise `Refusal` if too many of them are empty."""
        self.listing = listing
        self.format = format
        self.seed = seed
        self.file_names = self._choose_documents(args)
        self.source = str(listing)
        self.dataset = self
        self.size = len(self.file_names)

        # These two numbers are in shared memory, since the data loader's worker processes use them too.
        shared_numbers = torch.zeros(2, dtype=torch.long).share_memory_()
        self._epoch = shared_numbers[0]
        self._removed_id_count = shared_numbers[1]

        self.counts, window_digests = self._inspect_first_documents()
        self.digest = self._corpus_digest(window_digests)
        self.counts.check(format, args.max_dropped_fraction)

    def __len__(self) -> int:
        return len(self.file_names)

    def __getitem__(self, index: int) -> Record:
        """Return this epoch's window of a document. A document that is short enough is returned whole."""
        document = self._load_document(index)
        # Ids beyond the vocabulary mark spans such as authors and bibliographies. They aren't tokens.
        ids = document[(document >= 0) & (document < self.format.vocab_size)]
        self._removed_id_count += len(document) - len(ids)

        window_length = self.format.token_limit
        last_start = max(len(ids) - window_length, 0)
        rng = np.random.default_rng([self.seed, int(self._epoch), index])
        start = rng.integers(last_start + 1)
        window = ids[start : start + window_length].tolist()
        if not window:  # An example can't be empty, so it gets one token that isn't trained on.
            return {"input_ids": [0], "labels": [IGNORED]}
        return {"input_ids": window, "labels": window}

    def start_epoch(self, epoch: int) -> None:
        """Switch to the windows of this epoch."""
        # This isn't called `set_epoch`, since accelerate's loaders would call that, and on the eval split too.
        self._epoch.fill_(epoch)

    def records(self) -> Iterator[Record]:
        """Return the record of each window of tokens, in order."""
        return (self[index] for index in range(len(self)))

    def content_digest(self) -> str:
        """Return a digest of the corpus's files."""
        return self.digest  # The files hold tokens, so a digest of the tokens is also a digest of the files.

    def linked_files(self) -> list[str]:
        """Return the paths of the documents' .npy files."""
        return [str(self.listing.parent / name) for name in self.file_names]

    def summary(self) -> dict[str, Any]:
        """Return the split's entry in data_report.json. Its counts cover only the first documents of a large corpus."""
        return super().summary() | {
            "partial": self.counts.read < len(self),
            "ids_left_out_since_start": int(self._removed_id_count),
        }

    def _choose_documents(self, args: DataArguments) -> list[str]:
        """Return the listed documents' file names, reduced to --max_train_samples or --max_eval_samples of them."""
        names = _read_listing(self.listing, args.encoding)
        limit = args.max_train_samples if self.format.is_train else args.max_eval_samples
        takes_random_sample = args.sample_rows == "random"
        if limit and limit < len(names) and takes_random_sample:
            sample_seed = self.seed if self.format.is_train else EVAL_SAMPLE_SEED
            indices = random.Random(sample_seed).sample(range(len(names)), limit)
            return [names[index] for index in sorted(indices)]
        return names[:limit]

    def _inspect_first_documents(self) -> tuple[RowCounts, list[str]]:
        """Read the first documents. Return their counts for the data report, and a digest of each one's window."""
        counts = RowCounts()
        window_digests = []
        for index, name in enumerate(self.file_names[:_DOCUMENTS_IN_REPORT]):
            document_length = len(self._load_document(index))
            record = self[index]
            window_digests.append(json_digest([document_length, record["input_ids"]]))

            example = Example(name, shape="token arrays", records=[record], length=document_length)
            if len(record["input_ids"]) < 2:  # The first token is never predicted.
                example.problem = Dropped("nothing to train on")
            counts.add(example, self.format)

        counts.examples = len(self)
        counts.notes.add(
            f"{int(self._removed_id_count):,} ids beyond the vocabulary of the model were removed from the "
            f"{counts.read:,} documents that were read"
        )
        self._removed_id_count.zero_()  # From here on, it counts what is removed during the run.
        return counts, window_digests

    def _corpus_digest(self, window_digests: list[str]) -> str:
        """Return a digest of the file names and the first documents' windows, and for train data of all files too."""
        contents = list(window_digests)
        if self.format.is_train:
            paths = progress([Path(file) for file in self.linked_files()], "checking the corpus")
            contents.append(on_main_process(lambda: digest_files(paths)))
        return json_digest([self.file_names, contents])

    def _load_document(self, index: int) -> np.ndarray:
        """Return a document's ids as a flat, memory-mapped array. Raise `Refusal` if its file holds anything else."""
        path = self.listing.parent / self.file_names[index]
        try:
            document = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            first_sentence, _, _ = str(error).partition(".")
            raise Refusal(
                f"{path} is not a plain array that NumPy can load ({first_sentence}). Save the document's token ids "
                "with numpy.save."
            ) from error

        is_integer_array = isinstance(document, np.ndarray) and document.dtype.kind in "iu"
        if not is_integer_array or document.squeeze().ndim > 1:
            raise Refusal(
                f"{path} is not a one-dimensional array of integers. Save each document's token ids as such an array."
            )
        return document.reshape(-1)


def _read_listing(listing: Path, encoding: str | None) -> list[str]:
    """Return the names of the .npy files that a corpus's Train.csv or Eval.csv lists. Refuse if one doesn't exist.

    The CSV file may have a header and an index column, and may leave out the ending ".npy".
    """
    folder = listing.parent
    files_in_folder = set(os.listdir(folder))
    lines = TextFile(str(listing), str(listing), set(), ReadOptions(encoding)).lines()

    names = []
    is_first_row = True
    for line_number, cells in enumerate(csv.reader(lines), 1):
        filled_cells = [cell.strip() for cell in cells if cell.strip()]
        if not filled_cells:
            continue
        last_cell = filled_cells[-1]
        has_ending = last_cell.endswith(".npy")
        name = last_cell if has_ending else f"{last_cell}.npy"

        may_be_header = is_first_row and not has_ending
        if name in files_in_folder or (folder / name).is_file():
            names.append(name)
        elif not may_be_header:
            raise Refusal(
                f"{listing}, line {line_number}: the listed file {name} doesn't exist. Add the file, or remove the "
                "line."
            )
        is_first_row = False
    return names
