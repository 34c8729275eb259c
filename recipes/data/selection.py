"""Which rows make up a split: a mixture's shares, the rows held out, a sample."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, islice, repeat, zip_longest
from typing import Any

from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.config.values import instantiate
from recipes.data.holding_out import HeldOutShare, PromptGroups
from recipes.data.read.folders import EVAL_SPLITS
from recipes.data.read.options import ReadOptions
from recipes.data.read.sources import Source, find_collection
from recipes.data.rows.shapes import Recogniser
from recipes.data.rows.winners import WINNER_FIELDS
from recipes.data.types import Example, Row
from trainers.models.image_files import ImageFile
from trainers.runtime.errors import Refusal

_STREAMED_EVAL_ROWS = 1000
_ROWS_TO_FIND_GREETINGS = 10_000  # at the start of a stream that can't be counted
EVAL_SAMPLE_SEED = 0  # so that runs with other seeds, and `evaluate`, score the same rows
_PART_KEYS = ("path", "id", "name", "config", "split", "data_dir", "data_files", "columns", "weight", "fraction")


@dataclass
class Selection:
    sources: list[Source]
    recogniser: Recogniser
    seed: int
    streaming: bool
    limit: int | None = None
    split: "PromptSplit | None" = None  # where some of these rows are held out
    takes_held_out: bool = False
    sample_seed: int | None = None  # without one, `limit` takes the first rows

    @cached_property
    def is_at_hand(self) -> bool:
        """Whether all rows can be read in advance, to count or sample them. A large or remote stream can't."""
        return all(source.is_at_hand for source in self.sources)

    @property
    def samples_whole_dataset(self) -> bool:
        return self.sample_seed is not None and self.is_at_hand

    @property
    def label(self) -> str:
        label = " + ".join(source.label for source in self.sources)
        return f"{label}, held out by prompt" if self.takes_held_out else label

    def files(self) -> list[str]:
        return [file for source in self.sources for file in source.labels()]

    def file_digests(self) -> list[str]:
        """Return a digest of each file's content, wherever it lies and however it is read."""
        return [file_digest for source in self.sources for file_digest in source.file_digests()]

    def identity(self) -> list[Any]:
        held_out_size = self.split.share.size if self.split else None
        is_drawn = self.split or any(source.weight not in (None, 1) for source in self.sources)
        how = [*self.recogniser.identity(), self.streaming]
        if set(self.recogniser.winner_columns.values()) != set(WINNER_FIELDS):
            how.append(self.recogniser.winner_columns)
        which: list[Any] = [self.limit, held_out_size, self.takes_held_out, self.seed if is_drawn else None]
        if self.sample_seed is not None and (self.limit or self.streaming):
            which.append(self.sample_seed)
        if self.sample_seed is not None and self.sources[0].fraction is not None:
            which.append(self.seed)
        if self.split and (self.split.share.fold or 1) > 1:
            which.append({"fold": self.split.share.fold})
        if self.split:
            which += self.split.identity()
        return [[source.identity() for source in self.sources], how, which]

    def examples(self, notes: set[str], share: Iterable[bool] | None = None) -> Iterator[Example]:
        """In file order. `share` says of each row whether it is read."""
        examples = self._own_examples(notes, share)
        if self.limit and self.samples_whole_dataset:
            return (example for index, example in enumerate(examples) if index in self._sample)
        if self.limit and self.sample_seed is not None:
            notes.add(f"only its start is read, up to {self.limit:,} rows. Without --streaming a sample stands for all")
        return islice(examples, self.limit)

    def images(self) -> list[ImageFile]:
        """They are data too, which the files of rows say nothing about."""
        if self.recogniser.format.why_no_images:
            return []
        return [file for example in self.examples(set()) if not example.problem for file in example.images]

    @cached_property
    def _sample(self) -> set[int]:
        total = sum(1 for _ in self._own_examples(set()))
        return set(random.Random(self.sample_seed).sample(range(total), min(total, self.limit or total)))

    def _own_examples(self, notes: set[str], share: Iterable[bool] | None = None) -> Iterator[Example]:
        examples = self.all_examples(notes, share)
        if self.split is None:
            return examples
        return (example for example in examples if self._is_held_out(example) == self.takes_held_out)

    def _is_held_out(self, example: Example) -> bool:
        """A row that can't be used stays with the train rows, whose report counts it."""
        return not example.problem and self.split is not None and self.split.is_held_out(example)

    def all_examples(self, notes: set[str], share: Iterable[bool] | None = None) -> Iterator[Example]:
        parts = [self._drawn(index, source, notes) for index, source in enumerate(self.sources)]
        # In turns where only the start may be read, so that every part is in it.
        rows = filter(None, chain.from_iterable(zip_longest(*parts) if self.streaming or self.limit else parts))
        return self.recogniser.examples(compress(rows, share or repeat(True)), notes)

    def _drawn(self, index: int, source: Source, notes: set[str]) -> Iterable[Row | None]:
        """The source's share of its rows. One that is passed over leaves a None, which keeps the parts in step."""
        rows = source.rows(notes, self.recogniser.is_known)
        draw = random.Random(f"{self.seed} {index}")
        weight = source.weight
        if source.fraction is not None:
            shares = [s.fraction or 0 for s in self.sources]
            if self.streaming:
                weight = source.fraction / max(shares)
            else:  # as in TRL: the largest mixture that has these shares
                total = min(size / share for size, share in zip(self.sizes, shares, strict=True) if share)
                if self.sample_seed is None:
                    return islice(rows, round(source.fraction * total))
                weight = round(source.fraction * total) / max(self.sizes[index], 1)
        if weight is None or weight == 1:
            return rows
        whole, part = divmod(weight, 1)
        return self._sampled(rows, int(whole), part, None if self.streaming else self.sizes[index], draw)

    @staticmethod
    def _sampled(
        rows: Iterator[Row], times: int, share: float, size: int | None, draw: random.Random
    ) -> Iterator[Row | None]:
        wanted = int(size * share + 1e-9) if size else 0
        for seen, row in enumerate(rows):
            # With the size known, this draws exactly `wanted` rows in one pass.
            is_drawn = draw.random() < (wanted / (size - seen) if size else share)
            wanted -= is_drawn
            yield from repeat(row, times + is_drawn) if times + is_drawn else (None,)

    @cached_property
    def sizes(self) -> list[int]:
        return [sum(1 for _ in source.rows(set(), self.recogniser.is_known)) for source in self.sources]


class PromptSplit:
    """Splits rows into train and eval data, keeping rows with the same prompt together. It reads them on first use."""

    def __init__(self, rows: Selection, share: HeldOutShare) -> None:
        self.rows = rows
        self.share = share

    def is_held_out(self, example: Example) -> bool:
        if self.rows.is_at_hand:
            return example.prompt_identity.id in self._prompt_ids
        return self._groups.holds_out_alone(example.prompt_identity)

    def held_out_examples(self) -> Iterator[Example]:
        """Yield the usable rows that are held out, in file order."""
        examples = self.rows.all_examples(set())
        return (example for example in examples if not example.problem and self.is_held_out(example))

    def identity(self) -> list[str]:
        """Return what sets this way of splitting apart in a stream's checkpoints."""
        return ["by prompt identity"]

    def cache_key(self) -> str:
        """Return what sets it apart in the token cache, beside the data."""
        return f"{type(self).__name__} {self.share}"

    @cached_property
    def _groups(self) -> PromptGroups:
        examples = islice(self.rows.all_examples(set()), None if self.rows.is_at_hand else _ROWS_TO_FIND_GREETINGS)
        # Rows that a recipe drops count too. Another recipe may keep them, and must get the same split.
        prompts = (example.prompt_identity for example in examples if example.prompt_identity.turns)
        return PromptGroups(prompts, self.share)

    @cached_property
    def _prompt_ids(self) -> set[int]:
        prompt_ids = self._groups.held_out_prompt_ids()
        del self._groups  # it is as large as the data has turns
        return prompt_ids


SplitRule = Callable[[Selection, HeldOutShare], PromptSplit]


def select(
    args: DataArguments,
    recogniser: Recogniser,
    seed: int,
    finds_eval_split: bool,
    split_rule: SplitRule = PromptSplit,
) -> tuple[Selection | None, Selection | None]:
    """The train and the eval rows that the settings name."""
    options = instantiate(ReadOptions, vars(args))
    common: dict[str, Any] = {"download": not args.streaming, "cache_dir": args.cache_dir, "options": options}
    mixture = dict(args.dataset_mixture or {})
    parts = args.datasets or mixture.pop("datasets", None)
    seed = mixture.pop("seed", seed)
    mixture.pop("test_split_size", None)
    held_out_size = size_to_hold_out(vars(args))
    if mixture or (args.dataset_mixture is not None and not parts):
        raise Refusal(
            "dataset_mixture takes a list `datasets`, and may have `seed` and `test_split_size`. Nothing else."
        )
    if parts:
        sources = [_part(part, args.dataset_train_split, common) for part in parts]
        if len({source.fraction is None for source in sources}) > 1:
            raise Refusal("Give `fraction` for every data set of the mixture, or for none.")
    elif args.dataset_name:
        collection = find_collection(args.dataset_name, args.dataset_config, args.cache_dir)
        sources = [Source(collection, args.dataset_train_split, **common)]
    else:
        sources = []
    train_seed, eval_seed = (seed, EVAL_SAMPLE_SEED) if args.sample_rows == "random" else (None, None)
    train = Selection(sources, recogniser, seed, args.streaming, args.max_train_samples, sample_seed=train_seed)
    if recogniser.format.processor and recogniser.templating == "questions":
        # Only a chat can show an image, and one model is asked in one way.
        examples = islice(train.all_examples(set()), _STREAMED_EVAL_ROWS if args.streaming else None)
        if any(example.images for example in examples if not example.problem):
            recogniser.templating = "always"
    limit = args.max_eval_samples or (_STREAMED_EVAL_ROWS if args.streaming else None)
    if held_out_size:
        train.split = split_rule(train, HeldOutShare(float(held_out_size), args.eval_fold, seed))
        return train, replace(train, limit=limit, takes_held_out=True, sample_seed=eval_seed)
    collections = [source.collection for source in sources]
    if args.eval_dataset_name:
        is_same = args.eval_dataset_name == args.dataset_name or not args.dataset_name
        config = args.eval_dataset_config or (args.dataset_config if is_same else None)
        collections = [find_collection(args.eval_dataset_name, config, args.cache_dir)]
    split = args.dataset_eval_split
    if args.eval_dataset_name and set(collections[0].splits) == {"train"} and split in EVAL_SPLITS:
        split = "train"  # a file is its own only split
    if split is None and (args.eval_dataset_name or (finds_eval_split and sources and not parts)):
        usable = [name for name in EVAL_SPLITS if args.eval_dataset_name or name not in args.dataset_train_split]
        split = next(
            (name for name in usable if name in collections[0].splits), "train" if args.eval_dataset_name else None
        )
    held = [Source(collection, split, **common) for collection in collections] if split else []
    evaluated = Selection(held, recogniser, seed, args.streaming, limit, sample_seed=eval_seed)
    return train if sources else None, evaluated if held else None


def _part(part: Any, default_split: str, common: dict[str, Any]) -> Source:
    name = (part.get("path") or part.get("id")) if isinstance(part, dict) else None
    if not isinstance(name, str):
        raise Refusal(f"Each data set of a mixture needs a `path` or an `id`, and this one is {part!r}.")
    unknown = part.keys() - set(_PART_KEYS)
    if unknown:
        raise Refusal(f"The mixture's {name} has the unknown key {min(unknown)}. The keys are {', '.join(_PART_KEYS)}.")
    shares = {key: part[key] for key in ("weight", "fraction") if part.get(key) is not None}
    if len(shares) > 1 or not all(isinstance(share, int | float) and share >= 0 for share in shares.values()):
        raise Refusal(f"The mixture's {name} takes either a `weight` or a `fraction`, as a number from 0 up.")
    config, where = part.get("name") or part.get("config"), (part.get("data_dir"), part.get("data_files"))
    collection = find_collection(name, config, common["cache_dir"], *where)
    return Source(collection, part.get("split") or default_split, keep_columns=part.get("columns"), **shares, **common)
