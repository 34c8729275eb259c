"""Choose the prompts to hold out for evaluation, so that their rows make up the share that was asked for.

Rows that open with the same turn would give each other away, so they stay together as one group, whatever their system
prompts. That keeps together a prompt's several answers, and a log that saves a chat after each turn or edit.

An opening that much of the data shares, such as a greeting, is passed over, and the next turn decides:

    Hi | Where is my card?            group 1
    Hi | Where is my card? | Thanks   group 1
    Hi | Close my account.            group 2
    Hi                                in no group. The other chats train on this prompt, so it is never held out

The groups are taken in a seeded order, and one that is too large for the room that is left is passed over.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from recipes.data.prompt_identity import PromptIdentity
from trainers.runtime.errors import Refusal

_NO_GROUP = 0
_LARGE_SHARE = 0.1  # no opening with fewer of the rows is passed over, since that puts it on both sides
_MOST_BRANCHES = 2  # two chats with one opening may be the same chat, before and after an edit
_MANY_CHATS = 10  # with more, it is a greeting or a fixed question, and would be most of the eval data
_LARGEST_MISS = 0.1  # how far the share that is held out may be from the share that was asked for


@dataclass(frozen=True)
class HeldOutShare:
    size: float  # a share below 1, or a number of rows
    fold: int | None  # for cross-validation: which such share, counted from 1
    seed: int

    @property
    def flag(self) -> str:
        return f"--eval_fraction {self.size:g}" if self.size < 1 else f"--eval_rows {self.size:.0f}"

    def rows_up_to(self, fold: int, total_rows: int) -> int:
        """Return how many rows this fold and the folds before it should hold out together."""
        rows = self.size * fold * total_rows if self.size < 1 else self.size
        return math.ceil(round(rows, 6))

    def is_met_by(self, held_rows: int, total_rows: int) -> bool:
        """Whether that many rows are within half of those asked for, and within a tenth of all rows."""
        wanted_rows = self.rows_up_to(1, total_rows)
        tolerance = max(2, min(wanted_rows / 2, _LARGEST_MISS * total_rows))
        return 0 < held_rows < total_rows and abs(held_rows - wanted_rows) <= tolerance

    def position(self, key: int) -> int:
        """Return a group's place in the seeded order, as a 64-bit number."""
        return xxhash.xxh3_64_intdigest(key.to_bytes(8), self.seed)


class _Openings:
    """The ids that all rows have at each of the user's turns, in two flat arrays, as there may be millions."""

    def __init__(self) -> None:
        self._ids = array("Q")
        self._rows = array("q")

    def add(self, row: int, ids_by_turn: list[int]) -> None:
        self._ids.extend(ids_by_turn)
        self._rows.extend([row] * len(ids_by_turn))

    def shared_by_more_than(self, row_count: float, chat_count: int, chat_ids: np.ndarray) -> set[int]:
        """Return the openings that more rows, and more different chats, have than these counts.

        `chat_ids` has each row's id, or 0 if a longer chat continues the row.
        """
        ids = np.asarray(self._ids)
        rows = np.asarray(self._rows)
        openings, counts = np.unique(ids, return_counts=True)
        return {
            int(opening)
            for opening in openings[counts > row_count]
            if np.count_nonzero(np.unique(chat_ids[rows[ids == opening]])) > chat_count
        }

    def first_of_each_row(self, passed_over: set[int], row_count: int) -> list[int]:
        """Return each row's first id that isn't among `passed_over`, or `_NO_GROUP`."""
        ids = np.asarray(self._ids)
        is_left = ~np.isin(ids, np.fromiter(passed_over, np.uint64))
        rows, first_places = np.unique(np.asarray(self._rows)[is_left], return_index=True)
        firsts = np.full(row_count, _NO_GROUP, np.uint64)
        firsts[rows] = ids[is_left][first_places]
        return firsts.tolist()


class PromptGroups:
    """The groups of a set of rows. `prompts` has one for each row, in any order."""

    def __init__(self, prompts: Iterable[PromptIdentity], share: HeldOutShare) -> None:
        self._share = share
        self._prompt_ids = array("Q")
        self._with_context = _Openings()  # with each row's system prompt, tools and choices
        self._turns_alone = _Openings()
        earlier_ids = array("Q")
        for row, prompt in enumerate(prompts):
            self._prompt_ids.append(prompt.id)
            earlier_ids.extend(prompt.earlier_ids)
            self._with_context.add(row, prompt.ids_by_turn)
            self._turns_alone.add(row, prompt.without_context().ids_by_turn)
        self._total_rows = len(self._prompt_ids)
        self._most_rows = max(share.rows_up_to(1, self._total_rows), int(_LARGE_SHARE * self._total_rows))
        prompt_ids = np.asarray(self._prompt_ids)
        chat_ids = np.where(np.isin(prompt_ids, earlier_ids), np.uint64(0), prompt_ids)
        self._common: set[int] = set()
        for openings in (self._with_context, self._turns_alone):
            self._common |= openings.shared_by_more_than(self._most_rows, _MOST_BRANCHES, chat_ids)
            self._common |= openings.shared_by_more_than(_LARGE_SHARE * self._total_rows, _MANY_CHATS, chat_ids)

    def held_out_prompt_ids(self) -> set[int]:
        if not self._total_rows:
            return set()
        row_groups = self._row_groups()
        sizes = Counter(row_groups)
        del sizes[_NO_GROUP]
        in_seeded_order = {group: sizes[group] for group in sorted(sizes, key=self._share.position)}
        chosen = self._fold(in_seeded_order) if self._share.fold else self._one_share(in_seeded_order)
        return {prompt_id for prompt_id, group in zip(self._prompt_ids, row_groups, strict=True) if group in chosen}

    def holds_out_alone(self, prompt: PromptIdentity) -> bool:
        """Return whether to hold out a row of a stream that is too large to be counted, by its group's hash alone.

        This object was then built from the stream's first rows, which only tell it which openings are common.
        """
        if prompt.id in self._common:
            return False
        openings = [*prompt.without_context().ids_by_turn, *prompt.ids_by_turn]
        group = next(opening for opening in openings if opening not in self._common)
        fold = self._share.fold or 1
        return self._share.size * (fold - 1) <= self._share.position(group) / 2**64 < self._share.size * fold

    def _row_groups(self) -> list[int]:
        """Return each row's group. Groups that differ only in their context are joined, unless that gets too large."""
        own_groups = self._with_context.first_of_each_row(self._common, self._total_rows)
        first_turns = self._turns_alone.first_of_each_row(self._common, self._total_rows)
        joined_to: dict[int, int] = {}

        def root(group: int) -> int:
            while group in joined_to:
                parent = joined_to[group]
                joined_to[group] = joined_to.get(parent, parent)  # so that the next search takes fewer steps
                group = parent
            return group

        for own_group, first_turn in zip(own_groups, first_turns, strict=True):
            if _NO_GROUP not in (own_group, first_turn) and root(own_group) != root(first_turn):
                # The smaller id names the joined group, so the order of the rows changes nothing.
                smaller, larger = sorted([root(own_group), root(first_turn)])
                joined_to[larger] = smaller
        joined_groups = list(map(root, own_groups))
        sizes = Counter(joined_groups)
        return [
            joined if sizes[joined] <= self._most_rows else own
            for joined, own in zip(joined_groups, own_groups, strict=True)
        ]

    def _one_share(self, groups: dict[int, int]) -> dict[int, int]:
        chosen = _fill(groups, self._share.rows_up_to(1, self._total_rows))
        held_rows = sum(chosen.values())
        if self._share.is_met_by(held_rows, self._total_rows):
            return chosen
        outcome = "every row"
        remedy = "Lower it, add"
        if held_rows < self._total_rows:
            outcome = f"{held_rows:,} of {self._total_rows:,} rows"
            remedy = f"Pass --eval_rows {held_rows}, add" if self._can_hold_out(groups, held_rows) else "Add"
        raise Refusal(
            f"{self._share.flag} would hold out {outcome}: rows that open alike stay together, and the number of such "
            f"groups is {len(groups):,}. {remedy} rows with other prompts, or name eval rows with --eval_dataset_name."
        )

    def _can_hold_out(self, groups: dict[int, int], rows: int) -> bool:
        held_rows = sum(_fill(groups, rows).values())
        return rows > 0 and replace(self._share, size=rows).is_met_by(held_rows, self._total_rows)

    def _fold(self, groups: dict[int, int]) -> dict[int, int]:
        """Fill all folds, so that the first one already refuses if there aren't enough groups for the last."""
        fold_count = int(1 / self._share.size + 1e-6)
        even_fold_rows = self._share.rows_up_to(1, sum(groups.values()))
        # A group that is larger than a fold becomes a fold by itself. The other folds divide the other groups.
        oversized = [group for group, size in groups.items() if size > even_fold_rows][: fold_count - 1]
        free_groups = {group: size for group, size in groups.items() if group not in oversized}
        folds_to_fill = fold_count - len(oversized)
        share_in_folds = self._share.size * fold_count  # three folds of 0.3 leave a tenth out
        rows_to_divide = share_in_folds * sum(free_groups.values())
        folds: list[dict[int, int]] = []
        rows_in_folds = 0
        for fold in range(1, folds_to_fill + 1):
            rows_up_to_fold = math.ceil(round(rows_to_divide * fold / folds_to_fill, 6))
            chosen = _fill(free_groups, rows_up_to_fold - rows_in_folds)
            folds.append(chosen)
            free_groups = {group: size for group, size in free_groups.items() if group not in chosen}
            rows_in_folds += sum(chosen.values())
        folds += [{group: groups[group]} for group in oversized]
        if not all(folds):
            raise Refusal(
                f"The rows can't be split into {fold_count} folds: rows that open alike stay together, and the number "
                f"of such groups is {len(groups):,}. Ask for fewer folds, or add rows with other prompts."
            )
        return folds[(self._share.fold or 1) - 1]


def _fill(groups: dict[int, int], wanted_rows: int) -> dict[int, int]:
    """Take each group that brings the number of rows nearer to `wanted_rows`, and at least one group."""
    chosen = {}
    room = wanted_rows
    for group, size in groups.items():
        if room <= 0:
            break
        if size < 2 * room:
            chosen[group] = size
            room -= size
    if groups and not chosen:
        smallest = min(groups, key=groups.__getitem__)
        chosen[smallest] = groups[smallest]
    return chosen
