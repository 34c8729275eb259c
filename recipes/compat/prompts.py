"""Find which rows a run of release 0.1.0 held out and trained on.

Only this module has that release's rules for when two rows have "the same prompt". Its runs stored hashes or nothing,
and never the rows. Each step here therefore needs the data, and happens when the user next gives it.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from recipes.compat.folders import stored_data_report
from recipes.compat.settings import UNNUMBERED_RELEASE
from recipes.data.holding_out import HeldOutShare
from recipes.data.rows.values import as_truth
from recipes.data.selection import PromptSplit, Selection
from recipes.data.types import Example, normalised_column_name, text_with_image_digests
from trainers.runtime.errors import Refusal

_LABELLED_BAD = "labelled bad"  # The reason under which a data report counts rows that are dropped for their label.
# A row's position in the seeded order is a 64-bit hash, so all positions lie strictly between these two.
_BEFORE_ALL_POSITIONS = -1
_POSITION_COUNT = 2**64
_FIRST_VERSION_WITH_CURRENT_PROMPT_IDS = 3  # This is a `format_version` of the files of --dump_evaluations.


class _PositionRange(NamedTuple):
    after: int  # This position is not in the range.
    last: int  # This position is.


def splits_by_first_turn(release: str | None) -> bool:
    """Return whether a run that `release` started holds out rows by the old rule, `FirstTurnSplit`.

    `release` is None for the earliest runs, which didn't store it.
    """
    return release in (None, UNNUMBERED_RELEASE)


class FirstTurnSplit(PromptSplit):
    """The rule by which release 0.1.0 held out rows for evaluation.

    The rule sorts the usable rows by a seeded hash of their prompts, which is called a row's position, and holds out
    one contiguous range of positions.
    """

    def __init__(self, rows: Selection, share: HeldOutShare, run: Path | None, settings: Mapping[str, Any]) -> None:
        """Work out from the data report in the folder `run` which rows the old run could use.

        Release 0.1.0 guessed whether a `label` column marks rows as bad, and only its report shows what it decided.
        `rows` must be read with the run's own data settings, which are in `settings`.
        """
        super().__init__(rows, share)
        report = stored_data_report(run) if run else {}

        self._reported_held_out_count = None
        report_counts_all_held_out_rows = not (settings.get("max_eval_samples") or rows.streaming)
        if report_counts_all_held_out_rows:
            self._reported_held_out_count = report.get("eval", {}).get("rows_read")

        train_report = report.get("train", {})
        run_dropped_bad_rows = _LABELLED_BAD in train_report.get("dropped", ())
        # Did the run drop rows for their label, while `--columns label=` ignores that column in this reading?
        self._run_dropped_rows_that_are_usable = run_dropped_bad_rows and rows.recogniser.named.given.get("label") == ""
        # Or did the run keep rows that are labelled bad? A report on a sample can't tell, as it may have had none.
        report_covers_all_rows = bool(train_report) and not settings.get("max_train_samples")
        self._run_kept_rows_labelled_bad = report_covers_all_rows and not run_dropped_bad_rows

    def is_held_out(self, example: Example) -> bool:
        """Return whether the row's place in the seeded order is in the held-out range."""
        held_out = self._held_out_range
        return held_out.after < self._position(example) <= held_out.last

    def identity(self) -> list[str]:
        """Return no name for this rule, so that a stream's identity matches the checkpoints of release 0.1.0."""
        return []

    def differs_from_reported_count(self) -> bool:
        """Return whether this rule holds out another number of rows than the run's data report says that it did.

        That happens when the same files give other rows than they did then, for example because a reader was corrected.
        """
        if self._reported_held_out_count is None:
            return False
        held_out_count = sum(self.is_held_out(example) for example in self._examples_usable_in_run())
        return held_out_count != self._reported_held_out_count

    def _position(self, example: Example) -> int:
        """Return the row's place in the seeded order, as a 64-bit number. Rows with the same prompt share a place."""
        return self.share.position(example.batch_key())

    def _examples_usable_in_run(self) -> Iterator[Example]:
        """Return the rows that the old run could use, leaving out those that it dropped."""
        return (example for example in self.rows.all_examples(set()) if self._was_usable_in_run(example))

    def _was_usable_in_run(self, example: Example) -> bool:
        """Return whether the old run could use this row, given how that run treated the `label` column."""
        if example.problem:
            return self._run_kept_rows_labelled_bad and str(example.problem) == _LABELLED_BAD
        if not self._run_dropped_rows_that_are_usable:
            return True
        labels = (value for column, value in example.columns.items() if normalised_column_name(column) == "label")
        is_labelled_bad = any(as_truth(str(label), "label") is False for label in labels)
        return not is_labelled_bad

    @cached_property
    def _held_out_range(self) -> _PositionRange:
        """The positions of the rows that are held out. With cross-validation, each fold takes the next range."""
        fold = self.share.fold or 1
        start_share = self.share.size * (fold - 1)
        stop_share = self.share.size * fold
        if self.rows.streaming:
            return _range_of_possible_positions(start_share, stop_share)
        return self._range_of_actual_positions(start_share, stop_share)

    def _range_of_actual_positions(self, start_share: float, stop_share: float) -> _PositionRange:
        """Read all usable rows, and return the positions of those from `start_share` to `stop_share` of their order.

        The two are fractions of the rows with --eval_fraction, and numbers of rows with --eval_rows.
        """
        unsorted_positions = (self._position(example) for example in self._examples_usable_in_run())
        positions = np.sort(np.fromiter(unsorted_positions, np.uint64))
        if not len(positions):
            return _PositionRange(_BEFORE_ALL_POSITIONS, _BEFORE_ALL_POSITIONS)

        is_number_of_rows = self.share.size >= 1
        scale = 1 if is_number_of_rows else len(positions)
        # Rounding comes first, so that a floating-point error doesn't add a row.
        start_row = math.ceil(round(start_share * scale, 6))
        stop_row = math.ceil(round(stop_share * scale, 6))

        has_only_one_prompt = positions[0] == positions[-1]
        if has_only_one_prompt or stop_row - start_row >= len(positions):
            raise Refusal(
                f"{self.share.flag} would hold out every row of this data, so it can't be the data that the earlier "
                "run was trained on. Use that run's original data."
            )

        after = _last_position_of_first_rows(positions, start_row) if start_row else _BEFORE_ALL_POSITIONS
        return _PositionRange(after, _last_position_of_first_rows(positions, stop_row))


def _range_of_possible_positions(start_share: float, stop_share: float) -> _PositionRange:
    """Return the range between two fractions of all 64-bit positions. It is for a stream, which can't be counted."""
    after = int(start_share * _POSITION_COUNT)
    if after == 0:  # The first range includes position 0 itself.
        after = _BEFORE_ALL_POSITIONS
    return _PositionRange(after, int(stop_share * _POSITION_COUNT))


def _last_position_of_first_rows(sorted_positions: np.ndarray, row_count: int) -> int:
    """Return the position at which a range ends that covers the first `row_count` rows.

    Unless all rows are asked for, the range stops short of the last prompt, so that this one is left for training.
    """
    if row_count >= len(sorted_positions):
        return _POSITION_COUNT
    before_last_prompt = int(sorted_positions[-1]) - 1
    return min(int(sorted_positions[row_count - 1]), before_last_prompt)


def legacy_fingerprints(example: Example, system_prompts: list[str]) -> list[int]:
    """Return the hashes by which release 0.1.0 recorded this row as trained on, one for each of `system_prompts`.

    A row whose hash didn't include a system prompt has just one. That release's hashes omit a chat's earlier answers
    and its tools, so they can't be converted to current ones. They stay in train_rows.fingerprints beside the hashes of
    later training stages, and never equal a current hash.
    """
    user_texts = _fingerprinted_user_texts(example)
    if not user_texts:
        return [example.batch_key()]

    choices = sorted(choice.strip() for choice in example.choices)
    fingerprints = []
    for system_prompt in system_prompts:
        text = "\n".join(part for part in (system_prompt, *choices, *user_texts) if part)
        fingerprints.append(xxhash.xxh3_64_intdigest(text.encode()))
    return fingerprints


def _fingerprinted_user_texts(example: Example) -> list[str]:
    """Return the user's texts that release 0.1.0 hashed for this row, or [] if it used the row's `batch_key`."""
    if example.is_chat:
        first_answer = example.answers[0] if example.answers else ()
        turns = [*example.prompt, *first_answer]
        return [text_with_image_digests(turn).strip() for turn in turns if turn["role"] == "user"]
    if example.system or example.choices:
        return [example.prompt.removeprefix(example.system).strip()]
    return []


def align_evaluations(first: dict[str, Any], second: dict[str, Any]) -> None:
    """Make two files of --dump_evaluations comparable, if only one is from release 0.1.0. Its dict is changed in place.

    That release gave prompts other ids. Where both files have the same count for each row of a metric, they are taken
    to have the same rows, and the older file gets the newer file's prompt ids.
    """
    older, newer = sorted((first, second), key=lambda dump: dump["format_version"])
    only_older_has_old_ids = older["format_version"] < _FIRST_VERSION_WITH_CURRENT_PROMPT_IDS <= newer["format_version"]
    if not only_older_has_old_ids:
        return

    for name in older["metrics"].keys() & newer["metrics"].keys():
        older_metric = older["metrics"][name]
        newer_metric = newer["metrics"][name]
        if older_metric["counts"] == newer_metric["counts"]:
            older_metric["prompts"] = newer_metric["prompts"]
