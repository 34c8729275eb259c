"""The data layer's one entrance: from the data settings to the splits and their report."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recipes.config.arguments import DataArguments
from recipes.data.formats.base import Format
from recipes.data.read.sources import unused_files
from recipes.data.rows.shapes import Recogniser
from recipes.data.selection import PromptSplit, SplitRule, select
from recipes.data.splits.base import Split
from recipes.data.splits.cached import CachedSplit
from recipes.data.splits.streamed import StreamedSplit
from recipes.data.splits.windowed import WindowedSplit, corpus_lists
from trainers.runtime.files import FORMAT_VERSION


@dataclass(frozen=True)
class Data:
    train: Split | None
    eval: Split | None
    files: list[str] = field(default_factory=list)
    unused_files: dict[str, list[str]] = field(default_factory=dict)  # by reason
    prompt_split: PromptSplit | None = None  # where the eval rows are held out from the train data

    @property
    def main(self) -> Split:
        """The train split, or in a run that only evaluates, the eval split."""
        split = self.train or self.eval
        assert split is not None
        return split

    @property
    def has_images(self) -> bool:
        """For a stream, among its first rows."""
        return any(split.counts.with_images for split in (self.train, self.eval) if split)

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"format_version": FORMAT_VERSION}
        report |= {name: split.summary() for name, split in (("train", self.train), ("eval", self.eval)) if split}
        if self.train and self.eval:
            train_ids = np.fromiter(self.train.prompt_ids, np.uint64)
            eval_ids = np.fromiter(self.eval.prompt_ids, np.uint64)
            report["shared_prompts"] = len(np.intersect1d(train_ids, eval_ids))
        return report | ({"unused_files": self.unused_files} if self.unused_files else {})


def load_data(
    args: DataArguments,
    format: Format,
    seed: int,
    *,
    trains: bool = True,
    evaluates: bool = True,
    finds_eval_split: bool = True,
    streams: bool = False,
    workers: int | None = None,
    split_rule: SplitRule = PromptSplit,
) -> Data:
    train_format, eval_format = replace(format, is_train=True), replace(format, is_train=False)
    train: Split | None = None
    held: Split | None = None
    lists = corpus_lists(args, format)
    if lists:
        if trains and "train" in lists:
            train = WindowedSplit(lists["train"], train_format, args, seed)
        if finds_eval_split and "eval" in lists:
            held = WindowedSplit(lists["eval"], eval_format, args, seed)
        return Data(train, held, [str(path) for path in lists.values()])
    recogniser = Recogniser(format, args)
    train_rows, eval_rows = select(args, recogniser, seed, finds_eval_split, split_rule)
    if eval_rows and evaluates:
        held = CachedSplit(eval_rows, eval_format, args, seed, workers)
    if train_rows and trains and streams:
        train = StreamedSplit(train_rows, train_format, args, set(map(int, held.prompt_ids if held else ())))
    elif train_rows and trains:
        train = CachedSplit(train_rows, train_format, args, seed, workers)
    selections = [rows for rows in (train_rows, eval_rows) if rows]
    used = [rows for rows in selections if (trains if rows is train_rows else evaluates)]
    files = [file for rows in selections for file in rows.files()]
    unused = unused_files([source for rows in used for source in rows.sources])
    return Data(train, held, files, unused, train_rows.split if train_rows else None)
