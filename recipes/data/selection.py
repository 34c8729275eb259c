"""Decide which rows make up the train and the eval split.

A `Selection` reads rows in three steps. It mixes its sources by their weights, keeps either the held-out rows or all
the others, and then limits their number. `select` builds the two selections from the data settings:

    train_rows, eval_rows = select(args, recogniser, seed=42, finds_eval_split=True)
    for example in train_rows.examples(notes=set()):
        ...
"""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, islice, repeat, zip_longest

from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.config.values import PythonValue
from recipes.data.holding_out import HeldOutShare, PromptGroups
from recipes.data.read.sources import Source
from recipes.data.rows.recogniser import Recogniser
from recipes.data.source_settings import find_eval_sources, find_train_sources
from recipes.data.types import Example, Row
from trainers.models.image_files import ImageFile

# Eval rows are sampled with a fixed seed, so that `evaluate` and runs with other seeds all score the same rows.
EVAL_SAMPLE_SEED = 0
_STREAMED_EVAL_ROWS = 1000  # the default of --max_eval_samples with --streaming
# A stream can't be searched to its end, so only this many of its first rows are.
_ROWS_TO_FIND_IMAGES = 1000
_ROWS_TO_FIND_GREETINGS = 10_000


@dataclass
class Selection:
    """Describes the rows of one split. Each call of `examples` reads them from their files again."""

    sources: list[Source]
    recogniser: Recogniser
    seed: int  # for drawing the rows of a mixture
    streaming: bool
    limit: int | None = None  # the largest number of rows to use
    split: "PromptSplit | None" = None  # decides which of the sources' rows are held out, if any are
    takes_held_out: bool = False  # True selects the held-out rows, and False all the others.
    sample_seed: int | None = None  # With a seed, `limit` takes a random sample. Without one, it takes the first rows.

    @cached_property
    def can_read_in_advance(self) -> bool:
        """Whether all rows can be read in advance, to count or sample them. A large or remote stream's rows can't."""
        return all(source.can_read_in_advance for source in self.sources)

    @property
    def samples_whole_dataset(self) -> bool:
        """Whether rows are drawn at random from all of the data, and not just taken from its start."""
        return self.sample_seed is not None and self.can_read_in_advance

    @property
    def label(self) -> str:
        """The name of these rows in the data report, such as "a.jsonl + b.jsonl"."""
        label = " + ".join(source.label for source in self.sources)
        return f"{label}, held out by prompt" if self.takes_held_out else label

    @property
    def is_from_python(self) -> bool:
        """Whether any of the rows were passed as objects, and so can't be read again by another command."""
        return any(isinstance(source.collection.name, PythonValue) for source in self.sources)

    @cached_property
    def source_sizes(self) -> list[int]:
        """The number of rows in each source, which is found by reading them all."""
        return [sum(1 for _ in source.rows(set(), self.recogniser.is_known)) for source in self.sources]

    def files(self) -> list[str]:
        """Return the names of all sources' files, as messages show them."""
        return [file for source in self.sources for file in source.labels()]

    def file_digests(self) -> list[str]:
        """Return a digest of each file's content. It doesn't depend on the file's path, or on how the file is read."""
        return [file_digest for source in self.sources for file_digest in source.file_digests()]

    def images(self) -> list[ImageFile]:
        """Read all rows and return their images. Those are data too, but the digests of the row files omit them."""
        if self.recogniser.format.why_no_images:
            return []
        return [file for example in self.examples(set()) if not example.problem for file in example.images]

    def identity(self) -> list[object]:
        """Return JSON values that change whenever the selected rows may: with the files, or with the settings.

        A stream's checkpoints store a hash of the result. So a setting is included only where it has an effect, or
        else runs of earlier releases couldn't resume.
        """
        sources = [source.identity() for source in self.sources]
        return [sources, self._how_rows_are_read(), self._which_rows_are_chosen()]

    def _how_rows_are_read(self) -> list[object]:
        """Return the part of `identity` that has the settings for recognising a row's columns."""
        settings = [*self.recogniser.identity(), self.streaming]
        if self.recogniser.renames_winner_columns:
            settings.append(self.recogniser.named.winner_fields)
        row_map = self.sources[0].row_map
        if row_map:
            settings.append({"map": row_map.source_hash})
        return settings

    def _which_rows_are_chosen(self) -> list[object]:
        """Return the part of `identity` that has the settings for mixing, holding out and sampling rows."""
        held_out_size = self.split.share.size if self.split else None
        has_weights = any(source.weight not in (None, 1) for source in self.sources)
        seed = self.seed if self.split or has_weights else None
        settings: list[object] = [self.limit, held_out_size, self.takes_held_out, seed]

        if self.sample_seed is not None:
            if self.limit or self.streaming:
                settings.append(self.sample_seed)
            is_mixed_by_fractions = self.sources[0].fraction is not None
            if is_mixed_by_fractions:
                settings.append(self.seed)
        if self.split:
            fold = self.split.share.fold or 1
            if fold > 1:
                settings.append({"fold": fold})
            settings += self.split.identity()
        return settings

    # Reading the rows.

    def examples(self, notes: set[str], row_mask: Iterable[bool] | None = None) -> Iterator[Example]:
        """Return the selected rows in file order, and add any remarks for the data report to `notes`.

        `row_mask` has a value for each row of the mixed sources. Rows for which it is False are skipped.
        """
        examples = self._examples_without_limit(notes, row_mask)
        if self.limit and self.samples_whole_dataset:
            return (example for index, example in enumerate(examples) if index in self._sampled_indices)

        cannot_sample = self.limit and self.sample_seed is not None
        if cannot_sample:
            notes.add(
                f"the data is streamed, so only its start is read, up to {self.limit:,} rows. Remove --streaming to "
                "sample from all rows"
            )
        return islice(examples, self.limit)

    def all_examples(self, notes: set[str], row_mask: Iterable[bool] | None = None) -> Iterator[Example]:
        """Return the rows of the mixed sources, before any are held out and before `limit` is applied.

        Remarks for the data report are added to `notes`.
        """
        rows_by_source = [self._rows_of_source(index, notes) for index in range(len(self.sources))]
        if self.streaming or self.limit:
            # Only the start may ever be read, so the sources take turns to make sure that each is part of it.
            rows_and_gaps = chain.from_iterable(zip_longest(*rows_by_source))
        else:
            rows_and_gaps = chain.from_iterable(rows_by_source)

        rows: Iterable[Row] = (row for row in rows_and_gaps if row is not None)
        if row_mask is not None:
            rows = compress(rows, row_mask)
        return self.recogniser.examples(rows, notes)

    def _examples_without_limit(self, notes: set[str], row_mask: Iterable[bool] | None = None) -> Iterator[Example]:
        """Return the held-out rows if `takes_held_out` is set, and otherwise all rows that aren't held out.

        Remarks for the data report are added to `notes`.
        """
        examples = self.all_examples(notes, row_mask)
        if self.split is None:
            return examples
        return (example for example in examples if self._is_held_out(example) == self.takes_held_out)

    def _is_held_out(self, example: Example) -> bool:
        """Return whether the example is among the rows that are held out for evaluation."""
        if example.problem:  # A row that can't be used stays with the train rows, whose report counts it.
            return False
        return self.split is not None and self.split.is_held_out(example)

    @cached_property
    def _sampled_indices(self) -> set[int]:
        """The indices of `limit` rows, drawn at random from all rows of this split."""
        total_rows = sum(1 for _ in self._examples_without_limit(set()))
        sample_size = min(total_rows, self.limit or total_rows)
        return set(random.Random(self.sample_seed).sample(range(total_rows), sample_size))

    def _rows_of_source(self, index: int, notes: set[str]) -> Iterable[Row | None]:
        """Return the rows that one source adds to the mixture, by its weight or fraction. None marks a skipped row.

        Remarks for the data report are added to `notes`.
        """
        source = self.sources[index]
        # A limit or a share is of the rows that --map returns. Without either, those that it leaves out are counted.
        uses_all_rows = not self.limit and source.fraction is None and source.weight in (None, 1)
        rows = source.rows(notes, self.recogniser.is_known, lists_left_out=uses_all_rows)

        if source.fraction is None:
            weight = source.weight
        elif self.streaming:  # The sizes are unknown, so the source with the largest fraction gives all of its rows.
            weight = source.fraction / max(other.fraction or 0 for other in self.sources)
        else:
            wanted_rows = round(source.fraction * self._largest_mixture_size())
            if self.sample_seed is None:
                return islice(rows, wanted_rows)
            weight = wanted_rows / max(self.source_sizes[index], 1)

        if weight is None or weight == 1:
            return rows
        row_count = None if self.streaming else self.source_sizes[index]
        return _weighted_rows(rows, weight, row_count, random.Random(f"{self.seed} {index}"))

    def _largest_mixture_size(self) -> float:
        """Return the size of the largest mixture that has the sources' fractions and repeats no row, as in TRL."""
        sources_and_sizes = zip(self.sources, self.source_sizes, strict=True)
        return min(size / source.fraction for source, size in sources_and_sizes if source.fraction)


def _weighted_rows(
    rows: Iterator[Row], weight: float, row_count: int | None, rng: random.Random
) -> Iterator[Row | None]:
    """Yield each row `weight` times on average. For 2.3, that is every row twice, and a random 30% once more.

    If `row_count` is known, exactly that share is drawn. None is yielded in place of a row that is skipped, which keeps
    sources in step when they are read in turns.
    """
    whole_part, extra_share = divmod(weight, 1)
    copies_of_every_row = int(whole_part)
    # The margin keeps floating-point error from rounding a whole number down.
    rows_left_to_draw = int(row_count * extra_share + 1e-9) if row_count else 0

    for rows_seen, row in enumerate(rows):
        probability = rows_left_to_draw / (row_count - rows_seen) if row_count else extra_share
        copies = copies_of_every_row
        if rng.random() < probability:
            copies += 1
            rows_left_to_draw -= 1

        if copies:
            yield from repeat(row, copies)
        else:
            yield None


class PromptSplit:
    """Splits rows into train and eval data, keeping rows with the same prompt together. It reads them on first use."""

    def __init__(self, rows: Selection, share: HeldOutShare) -> None:
        self.rows = rows
        self.share = share

    def is_held_out(self, example: Example) -> bool:
        """Return whether the row belongs to the eval data."""
        if self.rows.can_read_in_advance:
            return example.prompt_identity.id in self._held_out_prompt_ids
        return self._groups.is_held_out_by_hash(example.prompt_identity)

    def held_out_examples(self) -> Iterator[Example]:
        """Return the usable rows that are held out, in file order."""
        examples = self.rows.all_examples(set())
        return (example for example in examples if not example.problem and self.is_held_out(example))

    def identity(self) -> list[str]:
        """Return the values by which a stream's checkpoints tell this rule for holding out rows from other rules."""
        return ["by prompt identity"]

    def cache_key(self) -> str:
        """Return the text by which the token cache tells this split from other splits of the same data."""
        return f"{type(self).__name__} {self.share}"

    @cached_property
    def _groups(self) -> PromptGroups:
        """The groups of rows that must stay together. Of a stream that can't be counted, only the start is grouped."""
        row_limit = None if self.rows.can_read_in_advance else _ROWS_TO_FIND_GREETINGS
        examples = islice(self.rows.all_examples(set()), row_limit)
        # Rows that this recipe drops count too. Another recipe may keep them, and must get the same split.
        prompts = (example.prompt_identity for example in examples if example.prompt_identity.turns)
        return PromptGroups(prompts, self.share)

    @cached_property
    def _held_out_prompt_ids(self) -> set[int]:
        """The hashes of the held-out prompts. Computing them frees `_groups`."""
        prompt_ids = self._groups.held_out_prompt_ids()
        del self._groups  # This frees the cached groups, which hold a hash for every user turn in the data.
        return prompt_ids


# A function that decides which rows are held out. `PromptSplit` itself is the default.
SplitRule = Callable[[Selection, HeldOutShare], PromptSplit]


def select_train_and_eval_rows(
    args: DataArguments,
    recogniser: Recogniser,
    seed: int,
    finds_eval_split: bool,
    split_rule: SplitRule = PromptSplit,
) -> tuple[Selection | None, Selection | None]:
    """Return the train rows and the eval rows that the data settings name. Either is None if there are no such rows.

    If the settings ask to hold rows out of the train data, `split_rule` chooses them. If they name no eval data at all,
    `finds_eval_split` says whether to use the data set's own validation or test split.
    """
    held_out_size = size_to_hold_out(vars(args))
    seed = (args.dataset_mixture or {}).get("seed", seed)
    samples_at_random = args.sample_rows == "random"

    train_sources = find_train_sources(args)
    train_sample_seed = seed if samples_at_random else None
    train_rows = Selection(
        train_sources, recogniser, seed, args.streaming, limit=args.max_train_samples, sample_seed=train_sample_seed
    )
    _use_chats_if_rows_have_images(train_rows)

    eval_sample_seed = EVAL_SAMPLE_SEED if samples_at_random else None
    default_eval_limit = _STREAMED_EVAL_ROWS if args.streaming else None
    eval_limit = args.max_eval_samples or default_eval_limit
    if held_out_size:
        train_rows.split = split_rule(train_rows, HeldOutShare(float(held_out_size), args.eval_fold, seed))
        held_out_rows = replace(train_rows, limit=eval_limit, takes_held_out=True, sample_seed=eval_sample_seed)
        return train_rows, held_out_rows

    eval_sources = find_eval_sources(args, train_sources, finds_eval_split)
    eval_rows = Selection(eval_sources, recogniser, seed, args.streaming, eval_limit, sample_seed=eval_sample_seed)
    return (train_rows if train_sources else None), (eval_rows if eval_sources else None)


def _use_chats_if_rows_have_images(rows: Selection) -> None:
    """If any of these rows has an image, make their recogniser turn every prompt into a chat.

    Only a chat can show an image, and a model should be prompted in the same way for all rows.
    """
    recogniser = rows.recogniser
    may_leave_prompts_plain = recogniser.prompting.templating == "questions"
    if not (recogniser.format.processor and may_leave_prompts_plain):
        return
    row_limit = _ROWS_TO_FIND_IMAGES if rows.streaming else None
    examples = islice(rows.all_examples(set()), row_limit)
    if any(example.images for example in examples if not example.problem):
        recogniser.prompting.templating = "always"
