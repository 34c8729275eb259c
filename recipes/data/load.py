"""Load a run's train and eval data from its data settings. This is the entry point of `recipes.data`.

data = load_data(settings.data, format, seed=42)
data.train.dataset    # what the trainer gets
data.report()         # the content of data_report.json
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from recipes.config.arguments import DataArguments
from recipes.data.formats.base import Format
from recipes.data.read.sources import Source, unused_files
from recipes.data.rows.recogniser import Recogniser
from recipes.data.selection import PromptSplit, Selection, SplitRule, select_train_and_eval_rows
from recipes.data.splits.base import Split
from recipes.data.splits.cached import CachedSplit
from recipes.data.splits.streamed import StreamedSplit
from recipes.data.splits.windowed import WindowedSplit, find_corpus_listings
from trainers.runtime.files import FORMAT_VERSION


@dataclass(frozen=True)
class Data:
    """A run's train and eval splits, and the files that they come from."""

    train: Split | None
    eval: Split | None
    files: list[str] = field(default_factory=list)
    # Files that were found in the data's folders but not read, grouped by the reason.
    unused_files: dict[str, list[str]] = field(default_factory=dict)
    # The rule that holds the eval rows out of the train data. None if no rows are held out.
    prompt_split: PromptSplit | None = None
    # Where the rows are read from. The eval rows are known even in a run that holds them out and doesn't evaluate.
    train_rows: Selection | None = None
    eval_rows: Selection | None = None

    @cached_property
    def first_prompt(self) -> str | None:
        """The text of the first usable train row's prompt, or of its first user turn. None if there is no such text."""
        examples = self.train_rows.all_examples(set()) if self.train_rows else ()
        example = next((example for example in examples if not example.problem), None)
        if example is None or example.is_tokenised or not example.prompt:
            return None
        if example.is_chat:
            return next((turn["content"] for turn in example.prompt if turn["role"] == "user"), None)
        return example.prompt.removeprefix(example.system)

    @property
    def main(self) -> Split:
        """The train split, or in a run that only evaluates, the eval split."""
        split = self.train or self.eval
        assert split is not None
        return split

    @property
    def has_images(self) -> bool:
        """Whether any row has an image. Of a stream, only the rows that have been read so far are known."""
        return any(split.counts.with_images for split in (self.train, self.eval) if split)

    def report(self) -> dict[str, Any]:
        """Return the content of data_report.json."""
        report: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if self.train:
            report["train"] = self.train.summary()
        if self.eval:
            report["eval"] = self.eval.summary()
        if self.train and self.eval:
            train_prompts = np.fromiter(self.train.prompt_hashes, np.uint64)
            eval_prompts = np.fromiter(self.eval.prompt_hashes, np.uint64)
            report["shared_prompts"] = len(np.intersect1d(train_prompts, eval_prompts))
        if self.unused_files:
            report["unused_files"] = self.unused_files
        return report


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
    """Read and tokenise the data that `args` name, as the kind of row that `format` describes.

    Args:
        trains: Whether to load the train split.
        evaluates: Whether to load the eval split. Held-out rows are kept out of the train split either way.
        finds_eval_split: Whether to use the data set's own validation or test split if the settings name no eval data.
        streams: Whether to tokenise the train rows during training, instead of caching them all first.
        workers: The number of processes that tokenise.
        split_rule: Chooses the held-out rows, if the settings ask for any.
    """
    train_format = replace(format, is_train=True)
    eval_format = replace(format, is_train=False)
    train_split: Split | None = None
    eval_split: Split | None = None

    corpus_listings = find_corpus_listings(args, format)
    if corpus_listings:
        if trains and "train" in corpus_listings:
            train_split = WindowedSplit(corpus_listings["train"], train_format, args, seed)
        if finds_eval_split and "eval" in corpus_listings:
            eval_split = WindowedSplit(corpus_listings["eval"], eval_format, args, seed)
        return Data(train_split, eval_split, files=[str(path) for path in corpus_listings.values()])

    train_rows, eval_rows = select_train_and_eval_rows(
        args, Recogniser(format, args), seed, finds_eval_split, split_rule
    )

    # Rows that can't be used are never held out. If all are such, only the train split's error says what is wrong.
    if train_rows and trains and train_rows.split and not streams:
        train_split = CachedSplit(train_rows, train_format, args, seed, workers)
    # Otherwise the eval split is loaded first, so that a train stream can look out for the eval prompts as it is read.
    if eval_rows and evaluates:
        eval_split = CachedSplit(eval_rows, eval_format, args, seed, workers)
    if train_rows and trains and train_split is None:
        if streams:
            eval_prompts = set(map(int, eval_split.prompt_hashes)) if eval_split else set()
            train_split = StreamedSplit(train_rows, train_format, args, eval_prompts)
        else:
            train_split = CachedSplit(train_rows, train_format, args, seed, workers)

    files: list[str] = []
    loaded_sources: list[Source] = []
    for rows, is_loaded in ((train_rows, trains), (eval_rows, evaluates)):
        if rows:
            files += rows.files()
        if rows and is_loaded:
            loaded_sources += rows.sources
    prompt_split = train_rows.split if train_rows else None
    return Data(train_split, eval_split, files, unused_files(loaded_sources), prompt_split, train_rows, eval_rows)
