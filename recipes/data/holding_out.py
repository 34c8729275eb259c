"""Choose the prompts to hold out for evaluation, so that their rows make up the share that the user asked for.

Rows that start with the same user turn would give each other away. So they form a *group*, whatever their system
prompts, and a group is either held out or trained on as a whole. That keeps together the several answers to one prompt,
and the rows of a log that saves a chat after each turn or edit.

An *opening* is a chat up to one of its user turns. An opening that much of the data shares, such as a greeting, is
*common*. It forms no group, and the next turn decides instead:

    Hi | Where is my card?            group 1
    Hi | Where is my card? | Thanks   group 1
    Hi | Close my account.            group 2
    Hi                                in no group. The other chats train on this prompt, so it is never held out.

Groups are held out in a seeded order. A group is skipped if it has too many rows for the room that is left.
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

GroupSizes = dict[int, int]  # the number of rows in each group, by the hash of the opening that names the group
_NO_GROUP = 0

# A common opening ends up in both the train and the eval data. So it must be in more than this share of the rows.
_COMMON_SHARE = 0.1
# This many chats with one opening may be the same chat, before and after an edit. That opening is never common.
_MAX_BRANCHES_OF_ONE_CHAT = 2
# An opening of more chats than this is a greeting or a fixed question. As a group, it would be most of the eval data.
_MANY_CHATS = 10

# The number of held-out rows may miss its target by this share of all rows at most, and always by this many rows.
_MAX_MISS_SHARE = 0.1
_ALWAYS_ALLOWED_MISS = 2


@dataclass(frozen=True)
class HeldOutShare:
    """How much of the data to hold out, and the seed that decides which rows."""

    size: float  # Below 1 this is a share of the rows, and from 1 up it is a number of rows.
    fold: int | None  # For cross-validation, the data is divided into folds of that size. They are numbered from 1.
    seed: int

    @property
    def flag(self) -> str:
        """The flag and value that ask for this size, for use in messages."""
        if self.size < 1:
            return f"--eval_fraction {self.size:g}"
        return f"--eval_rows {self.size:.0f}"

    def wanted_rows(self, total_rows: int) -> int:
        """Return how many of `total_rows` rows should be held out."""
        rows = self.size * total_rows if self.size < 1 else self.size
        return _round_up(rows)

    def is_met_by(self, held_rows: int, total_rows: int) -> bool:
        """Return whether holding out `held_rows` rows is near enough to this size, and leaves rows on both sides.

        The number may be off by half of the wanted rows or by a tenth of all rows, whichever is less, and always by 2.
        """
        wanted_rows = self.wanted_rows(total_rows)
        tolerance = max(_ALWAYS_ALLOWED_MISS, min(wanted_rows / 2, _MAX_MISS_SHARE * total_rows))
        return 0 < held_rows < total_rows and abs(held_rows - wanted_rows) <= tolerance

    def position(self, key: int) -> int:
        """Return a seeded 64-bit hash of a group's key. Groups are held out in the order of these hashes."""
        return xxhash.xxh3_64_intdigest(key.to_bytes(8), self.seed)


class _Openings:
    """The hashes of all rows' openings, one for each user turn. They are in flat arrays, as there may be millions."""

    def __init__(self) -> None:
        self._hashes = array("Q")
        self._row_indices = array("q")  # the row that each hash belongs to

    def add(self, row_index: int, hashes: list[int]) -> None:
        """Add the hashes of one row's openings, in the order of its turns."""
        self._hashes.extend(hashes)
        self._row_indices.extend([row_index] * len(hashes))

    def shared_by_more_than(self, row_count: float, chat_count: int, chat_ids: np.ndarray) -> set[int]:
        """Return the openings that are in more than `row_count` rows and in more than `chat_count` different chats.

        `chat_ids` has each row's prompt hash, or 0 if the row is only the start of a longer chat in another row.
        """
        hashes = np.asarray(self._hashes)
        row_indices = np.asarray(self._row_indices)
        openings, rows_per_opening = np.unique(hashes, return_counts=True)

        shared = set()
        for opening in openings[rows_per_opening > row_count]:
            rows_with_opening = row_indices[hashes == opening]
            different_chats = np.count_nonzero(np.unique(chat_ids[rows_with_opening]))
            if different_chats > chat_count:
                shared.add(int(opening))
        return shared

    def first_uncommon_of_each_row(self, common: set[int], row_count: int) -> list[int]:
        """Return each row's shortest opening that isn't in `common`, or `_NO_GROUP` if all of its openings are."""
        hashes = np.asarray(self._hashes)
        is_uncommon = ~np.isin(hashes, np.fromiter(common, np.uint64))
        rows, first_index_of_row = np.unique(np.asarray(self._row_indices)[is_uncommon], return_index=True)

        first_openings = np.full(row_count, _NO_GROUP, np.uint64)
        first_openings[rows] = hashes[is_uncommon][first_index_of_row]
        return first_openings.tolist()


class _JoinedGroups:
    """Keeps track of which groups have been joined into one (a union-find structure)."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def join(self, group: int, other_group: int) -> None:
        """Make the two groups one. The smaller hash names the result, so the order of the rows makes no difference."""
        root = self.root(group)
        other_root = self.root(other_group)
        if root != other_root:
            self._parents[max(root, other_root)] = min(root, other_root)

    def root(self, group: int) -> int:
        """Return the hash that names the joined group which `group` is a part of."""
        parents = self._parents
        while group in parents:
            parent = parents[group]
            parents[group] = parents.get(parent, parent)  # Point to the grandparent, to shorten the next search.
            group = parent
        return group


class PromptGroups:
    """Divides rows into groups by their openings, and chooses the groups to hold out.

    `prompts` has one entry for each row. Their order makes no difference.
    """

    def __init__(self, prompts: Iterable[PromptIdentity], share: HeldOutShare) -> None:
        """Hash the openings of all rows' prompts, and find those that are too common to group rows by."""
        self._share = share
        self._prompt_ids = array("Q")
        # Each opening is hashed twice: with the row's context (its system prompt, tools and choices), and without.
        self._with_context = _Openings()
        self._without_context = _Openings()
        earlier_prompt_ids = array("Q")
        for row_index, prompt in enumerate(prompts):
            self._prompt_ids.append(prompt.id)
            earlier_prompt_ids.extend(prompt.earlier_ids)
            self._with_context.add(row_index, prompt.ids_by_turn)
            self._without_context.add(row_index, prompt.without_context().ids_by_turn)

        self._total_rows = len(self._prompt_ids)
        self._max_group_rows = max(share.wanted_rows(self._total_rows), int(_COMMON_SHARE * self._total_rows))
        self._common_openings = self._find_common_openings(earlier_prompt_ids)

    def held_out_prompt_ids(self) -> set[int]:
        """Return the `PromptIdentity.id` of all rows to hold out. Raise `Refusal` if the groups don't fit the share."""
        if not self._total_rows:
            return set()
        group_of_row = self._group_of_each_row()
        sizes = Counter(group_of_row)
        del sizes[_NO_GROUP]
        groups = {group: sizes[group] for group in sorted(sizes, key=self._share.position)}

        held_out = self._choose_fold(groups) if self._share.fold else self._choose_share(groups)
        return {prompt_id for prompt_id, group in zip(self._prompt_ids, group_of_row, strict=True) if group in held_out}

    def is_held_out_by_hash(self, prompt: PromptIdentity) -> bool:
        """Return whether to hold out a row of a stream that is too large to count. Its group's hash alone decides.

        For such a stream, this object is built from the first rows, which serve only to find the common openings.
        """
        if prompt.id in self._common_openings:
            return False
        openings = [*prompt.without_context().ids_by_turn, *prompt.ids_by_turn]
        group = next(opening for opening in openings if opening not in self._common_openings)

        position = self._share.position(group) / 2**64  # evenly spread between 0 and 1
        fold = self._share.fold or 1
        return self._share.size * (fold - 1) <= position < self._share.size * fold

    def _find_common_openings(self, earlier_prompt_ids: "array[int]") -> set[int]:
        """Return the openings that so many rows and chats share that they must not form a group.

        `earlier_prompt_ids` has the hashes of all rows' openings but each row's last.
        """
        prompt_ids = np.asarray(self._prompt_ids)
        is_continued_in_other_row = np.isin(prompt_ids, earlier_prompt_ids)
        chat_ids = np.where(is_continued_in_other_row, np.uint64(0), prompt_ids)

        common: set[int] = set()
        for openings in (self._with_context, self._without_context):
            too_large = openings.shared_by_more_than(self._max_group_rows, _MAX_BRANCHES_OF_ONE_CHAT, chat_ids)
            greetings = openings.shared_by_more_than(_COMMON_SHARE * self._total_rows, _MANY_CHATS, chat_ids)
            common |= too_large | greetings
        return common

    def _group_of_each_row(self) -> list[int]:
        """Return each row's group, which is named by the row's first opening that isn't common.

        Groups that differ only in their system prompt, tools or choices are joined, unless the result is too large.
        """
        common = self._common_openings
        groups_with_context = self._with_context.first_uncommon_of_each_row(common, self._total_rows)
        groups_without_context = self._without_context.first_uncommon_of_each_row(common, self._total_rows)

        joined = _JoinedGroups()
        for with_context, without_context in zip(groups_with_context, groups_without_context, strict=True):
            if _NO_GROUP not in (with_context, without_context):
                joined.join(with_context, without_context)

        joined_groups = [joined.root(group) for group in groups_with_context]
        joined_sizes = Counter(joined_groups)
        return [
            joined_group if joined_sizes[joined_group] <= self._max_group_rows else own_group
            for joined_group, own_group in zip(joined_groups, groups_with_context, strict=True)
        ]

    def _choose_share(self, groups: GroupSizes) -> GroupSizes:
        """Return the groups to hold out, or raise `Refusal` if their rows are too far from the wanted number."""
        held_out = _take_groups(groups, self._share.wanted_rows(self._total_rows))
        held_rows = sum(held_out.values())
        if self._share.is_met_by(held_rows, self._total_rows):
            return held_out

        if held_rows >= self._total_rows:
            outcome = "every row"
            remedy = "Hold out fewer rows, add"
        else:
            outcome = f"{held_rows:,} of {self._total_rows:,} rows"
            remedy = f"Pass --eval_rows {held_rows}, add" if self._can_hold_out(groups, held_rows) else "Add"
        raise Refusal(
            f"{self._share.flag} would hold out {outcome}, because rows that start with the same prompt are held out "
            f"together, and the number of such groups is only {len(groups):,}. {remedy} rows with other prompts, or "
            "name separate eval data with --eval_dataset_name."
        )

    def _can_hold_out(self, groups: GroupSizes, row_count: int) -> bool:
        """Return whether `--eval_rows row_count` would be accepted, so that an error message can recommend it."""
        held_rows = sum(_take_groups(groups, row_count).values())
        return row_count > 0 and replace(self._share, size=row_count).is_met_by(held_rows, self._total_rows)

    def _choose_fold(self, groups: GroupSizes) -> GroupSizes:
        """Return the groups of the cross-validation fold to hold out, or raise `Refusal` if any fold would be empty.

        All folds are checked, so that the run for the first fold fails already if the last can't be filled.
        """
        fold_count = int(1 / self._share.size + 1e-6)  # The margin makes up for rounding in a size such as 1/3.
        folds = self._divide_into_folds(groups, fold_count)
        if not all(folds):
            raise Refusal(
                f"The rows can't be split into {fold_count} folds, because rows that start with the same prompt stay "
                f"in one fold, and the number of such groups is only {len(groups):,}. Use fewer folds, or add rows "
                "with other prompts."
            )
        fold_number = self._share.fold or 1
        return folds[fold_number - 1]

    def _divide_into_folds(self, groups: GroupSizes, fold_count: int) -> list[GroupSizes]:
        """Return the groups of each fold. A group that is larger than a fold becomes one of the last folds by itself.

        The other folds share the remaining groups as evenly as they can.
        """
        even_fold_rows = self._share.wanted_rows(sum(groups.values()))
        oversized = [group for group, size in groups.items() if size > even_fold_rows][: fold_count - 1]
        free_groups = {group: size for group, size in groups.items() if group not in oversized}
        folds_to_fill = fold_count - len(oversized)
        share_in_folds = self._share.size * fold_count  # Three folds of 0.3 leave a tenth of the rows in no fold.
        rows_to_divide = share_in_folds * sum(free_groups.values())

        folds = []
        rows_in_folds = 0
        for fold_number in range(1, folds_to_fill + 1):
            # The target is cumulative, so each fold makes up for what the folds before it missed.
            rows_up_to_this_fold = _round_up(rows_to_divide * fold_number / folds_to_fill)
            fold = _take_groups(free_groups, rows_up_to_this_fold - rows_in_folds)
            folds.append(fold)
            free_groups = {group: size for group, size in free_groups.items() if group not in fold}
            rows_in_folds += sum(fold.values())
        return folds + [{group: groups[group]} for group in oversized]


def _take_groups(groups: GroupSizes, wanted_rows: int) -> GroupSizes:
    """Go through the groups in order, and take each one that brings the number of taken rows nearer to `wanted_rows`.

    If no group does, the smallest is taken, so that the result is empty only if `groups` is.
    """
    taken = {}
    missing_rows = wanted_rows
    for group, size in groups.items():
        if missing_rows <= 0:
            break
        comes_nearer = size < 2 * missing_rows
        if comes_nearer:
            taken[group] = size
            missing_rows -= size

    if groups and not taken:
        smallest = min(groups, key=lambda group: groups[group])
        taken[smallest] = groups[smallest]
    return taken


def _round_up(rows: float) -> int:
    """Round a number of rows up, but ignore floating-point error: 7.000000000000001 becomes 7, and not 8."""
    return math.ceil(round(rows, 6))
