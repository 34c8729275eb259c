"""Migrate what release 0.1.0 knew of a run's prompts. This module alone has that release's rules for "the same prompt".

Those runs stored hashes or nothing, and no rows. So each step here needs the data, and happens when it is next given.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from recipes.compat.folders import stored_data_report
from recipes.compat.settings import UNNUMBERED_RELEASE
from recipes.data.holding_out import HeldOutShare
from recipes.data.rows.messages import as_truth
from recipes.data.selection import PromptSplit, Selection
from recipes.data.types import Example, normalised, text_with_image_digests
from trainers.runtime.errors import Refusal

_LABELLED_BAD = "labelled bad"  # the reason under which a data report counts such rows


def splits_by_first_turn(release: str | None) -> bool:
    """Whether a run that this release started holds out other rows than a new one. The first releases stored none."""
    return release in (None, UNNUMBERED_RELEASE)


class FirstTurnSplit(PromptSplit):
    """The rule by which release 0.1.0 held out rows. It needs `rows` to be read as the run reads them.

    The rule puts the rows that the run could use in a seeded order, and holds out one stretch of them. That release
    guessed whether a `label` made a row unusable, so the run's data report, in the folder `run`, says what it did.
    """

    def __init__(self, rows: Selection, share: HeldOutShare, run: Path | None, settings: Mapping[str, Any]) -> None:
        super().__init__(rows, share)
        report = stored_data_report(run) if run else {}
        is_counted = not (settings.get("max_eval_samples") or rows.streaming)
        self._rows_held_out_then = report.get("eval", {}).get("rows_read") if is_counted else None
        train_report = report.get("train", {})
        dropped_labelled_rows = _LABELLED_BAD in train_report.get("dropped", ())
        # A sample of the rows may just not have had such a row.
        is_report_complete = bool(train_report) and not settings.get("max_train_samples")
        self._dropped_rows_used_today = dropped_labelled_rows and rows.recogniser.given_columns.get("label") == ""
        self._used_rows_dropped_today = is_report_complete and not dropped_labelled_rows

    def is_held_out(self, example: Example) -> bool:
        before, last = self._range
        return before < self._position(example) <= last

    def identity(self) -> list[str]:
        return []  # as in the checkpoints of that release

    def has_moved(self) -> bool:
        """Return whether the rule gives another number of rows than the run had, as when a reader was corrected."""
        if self._rows_held_out_then is None:
            return False
        usable = filter(self._was_usable, self.rows.all_examples(set()))
        return sum(map(self.is_held_out, usable)) != self._rows_held_out_then

    def _position(self, example: Example) -> int:
        return self.share.position(example.batch_key())

    def _was_usable(self, example: Example) -> bool:
        if example.problem:
            return self._used_rows_dropped_today and str(example.problem) == _LABELLED_BAD
        if not self._dropped_rows_used_today:
            return True
        labels = (value for column, value in example.columns.items() if normalised(column) == "label")
        return not any(as_truth(str(label), "label") is False for label in labels)

    @cached_property
    def _range(self) -> tuple[int, int]:
        """The positions that are held out: a share of all possible ones in a stream, and otherwise of the rows' own."""
        fold = self.share.fold or 1
        start_share = self.share.size * (fold - 1)
        stop_share = self.share.size * fold
        if self.rows.streaming:
            return int(start_share * 2**64) or -1, int(stop_share * 2**64)
        usable = filter(self._was_usable, self.rows.all_examples(set()))
        positions = np.sort(np.fromiter(map(self._position, usable), np.uint64))
        if not len(positions):
            return -1, -1
        scale = 1 if self.share.size >= 1 else len(positions)
        start = math.ceil(round(start_share * scale, 6))
        stop = math.ceil(round(stop_share * scale, 6))
        if positions[0] == positions[-1] or stop - start >= len(positions):
            raise Refusal(f"{self.share.flag} would hold out every row, so this is not the data that the run had.")

        def highest(row_count: int) -> int:
            if row_count >= len(positions):
                return 2**64
            return min(int(positions[row_count - 1]), int(positions[-1]) - 1)  # the last prompt stays for training

        return highest(start) if start else -1, highest(stop)


def earlier_fingerprints(example: Example, system_prompts: list[str]) -> list[int]:
    """Return the hashes by which release 0.1.0 recorded this row as trained on, one for each of `system_prompts`.

    Its hashes leave out a chat's earlier answers and tools, and can't be turned into today's. They stay in
    train_rows.fingerprints beside those of later stages, and never equal one of today's.
    """
    if example.is_chat:
        turns = [*example.prompt, *(example.answers[0] if example.answers else ())]
        asked = [text_with_image_digests(turn).strip() for turn in turns if turn["role"] == "user"]
    elif example.system or example.choices:
        asked = [example.prompt.removeprefix(example.system).strip()]
    else:
        asked = []
    if not asked:
        return [example.batch_key()]
    choices = sorted(choice.strip() for choice in example.choices)
    texts = ("\n".join(filter(None, [system, *choices, *asked])) for system in system_prompts)
    return [xxhash.xxh3_64_intdigest(text.encode()) for text in texts]


def align_evaluations(first: dict[str, Any], second: dict[str, Any]) -> None:
    """Where release 0.1.0 dumped one of two evaluations of the same rows, give it the other's prompt ids."""
    earlier, later = sorted((first, second), key=lambda dump: dump["format_version"])
    if not earlier["format_version"] < 3 <= later["format_version"]:
        return
    for metric in earlier["metrics"].keys() & later["metrics"].keys():
        if earlier["metrics"][metric]["counts"] == later["metrics"][metric]["counts"]:
            earlier["metrics"][metric]["prompts"] = later["metrics"][metric]["prompts"]
