"""Migrate what release 0.1.0 knew of a run's prompts. This module alone has that release's rules for "the same prompt".

Those runs stored hashes or nothing, and no rows. So each step here needs the data, and happens when it is next given.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import xxhash

from recipes.compat.folders import stored_data_report
from recipes.compat.settings import UNNUMBERED_RELEASE
from recipes.data.holding_out import HeldOutShare
from recipes.data.selection import PromptSplit, Selection
from recipes.data.types import Example, text_with_image_digests
from recipes.storage.files import read_run_fingerprints
from trainers.runtime.errors import Refusal


def splits_by_first_turn(release: str | None) -> bool:
    """Whether a run that this release started holds out other rows than a new one. The first releases stored none."""
    return release in (None, UNNUMBERED_RELEASE)


class FirstTurnSplit(PromptSplit):
    """The rule by which release 0.1.0 held out rows. It needs `rows` to be read as the run reads them.

    That rule puts the usable rows in a seeded order, and holds out one stretch of them. Where today's release can use
    other rows than that one could, as after `--columns label=`, the stretch would move. The run's folder then shows
    where it was: the rows that the run was not trained on.
    """

    def __init__(self, rows: Selection, share: HeldOutShare, run: Path | None, settings: Mapping[str, Any]) -> None:
        super().__init__(rows, share)
        self._run = run
        self._settings = settings

    def is_held_out(self, example: Example) -> bool:
        position = self._position(example)
        if self.rows.streaming:
            start_share, stop_share = self._shares
            return (int(start_share * 2**64) or -1) < position <= int(stop_share * 2**64)
        return position in self._held_out_positions

    def identity(self) -> list[str]:
        return []  # as in the checkpoints of that release

    def _position(self, example: Example) -> int:
        return self.share.position(example.batch_key())

    def _usable_examples(self) -> Iterator[Example]:
        return (example for example in self.rows.all_examples(set()) if not example.problem)

    @property
    def _shares(self) -> tuple[float, float]:
        """The shares of the seeded order at which the held-out rows start and stop."""
        fold = self.share.fold or 1
        return self.share.size * (fold - 1), self.share.size * fold

    @cached_property
    def _held_out_positions(self) -> set[int]:
        positions = sorted(map(self._position, self._usable_examples()))
        if not positions:
            return set()
        start, stop = self._stretch(positions)
        by_rule = set(positions[start:stop])
        if self._has_sizes_as_reported(stop - start):
            return by_rule
        trained = self._trained_positions()
        if not trained or by_rule <= trained:  # They show nothing, or an earlier stage was trained on all rows.
            return by_rule
        # The limit is for other data that only shares a few rows with the run's.
        most_added = stop - start
        after = takewhile(lambda position: position not in trained, positions[stop:])
        before = takewhile(lambda position: position not in trained, reversed(positions[:start]))
        return {*islice(before, most_added), *(by_rule - trained), *islice(after, most_added)}

    def _stretch(self, positions: list[int]) -> tuple[int, int]:
        """Return the indices in the sorted `positions` at which the rule starts and stops holding out rows."""
        scale = 1 if self.share.size >= 1 else len(positions)
        start, stop = (math.ceil(round(share * scale, 6)) for share in self._shares)
        if positions[0] == positions[-1] or stop - start >= len(positions):
            raise Refusal(f"{self.share.flag} would hold out every row, so this is not the data that the run had.")

        def after_whole_prompt(row_count: int) -> int:
            if row_count == 0 or row_count >= len(positions):
                return min(row_count, len(positions))
            last = min(positions[row_count - 1], positions[-1] - 1)  # the last prompt stays for training
            return bisect_right(positions, last)

        return after_whole_prompt(start), after_whole_prompt(stop)

    def _has_sizes_as_reported(self, held_out_rows: int) -> bool:
        """Return whether the run's data report has that many held-out rows, or doesn't say."""
        report = stored_data_report(self._run) if self._run else {}
        if "eval" in report and not self._settings.get("max_eval_samples"):
            return report["eval"]["rows_read"] == held_out_rows
        if "train" in report and not self._settings.get("max_train_samples"):
            all_rows = sum(1 for _ in self.rows.all_examples(set()))
            return report["train"]["rows_read"] == all_rows - held_out_rows
        return True

    def _trained_positions(self) -> set[int]:
        fingerprints = set(read_run_fingerprints(self._run).tolist()) if self._run else set()
        return {
            self._position(example)
            for example in self._usable_examples()
            if fingerprints.intersection(earlier_fingerprints(example, [example.prompt_identity.system]))
        }


def earlier_fingerprints(example: Example, system_prompts: list[str]) -> list[int]:
    """Return what release 0.1.0 would have stored for the row's prompt, with each of those system prompts.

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
