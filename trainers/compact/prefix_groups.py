"""Choose which prefixes of a list of prompts are worth running once for all the prompts that start with them.

All prompts may start with one system prompt, and some of them may continue with the same document. Those become a group
with a longer prefix only if that saves more than it costs, since each group runs its own prefix and its own batches.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

TokenIds = Sequence[int]

_SUBGROUP_TOKENS = 32  # Prompts that agree for this many further tokens may become a group of their own.
_MIN_SAVED_TOKENS = 512


class _Candidate(NamedTuple):
    """Some prompts that may get a longer shared prefix than they have so far."""

    members: list[int]  # The indices of the prompts.
    prefix_length: int  # The length of the prefix that they share through a larger group.
    min_saved_tokens: int  # What a longer prefix must save to be worth its cost.


def prefix_lengths(prompts: Sequence[TokenIds], decoding_cost: int, cached_length: int = 0) -> list[int]:
    """Return, for each prompt, the length of the prefix to run once for its whole group, or 0 if it shares none.

    `decoding_cost` is the cost of decoding one more batch, expressed as a number of prompt tokens. All prompts start
    with the same `cached_length` tokens, which cost nothing to share, whereas a longer prefix must run them again.
    """
    if not prompts:
        return []
    lengths = [cached_length] * len(prompts)
    candidates = [_Candidate(list(range(len(prompts))), cached_length, _MIN_SAVED_TOKENS + cached_length)]
    while candidates:
        members, prefix_length, min_saved_tokens = candidates.pop()
        # A prompt's last token is never shared, since `generate` needs a token to start from.
        common_length = len(commonprefix([list(prompts[index][:-1]) for index in members]))
        saved_tokens = (common_length - prefix_length) * (len(members) - 1)
        if saved_tokens >= min_saved_tokens:
            prefix_length = common_length
            for index in members:
                lengths[index] = common_length

        # A subgroup would run this group's prefix again as part of its own, and would need batches of its own.
        subgroup_cost = prefix_length + decoding_cost
        for subgroup in _subgroups(prompts, members, start=common_length):
            candidates.append(_Candidate(subgroup, prefix_length, _MIN_SAVED_TOKENS + subgroup_cost))
    return lengths


def _subgroups(prompts: Sequence[TokenIds], members: list[int], start: int) -> Iterator[list[int]]:
    """Yield each set of two or more `members` whose prompts have the same `_SUBGROUP_TOKENS` tokens from `start` on."""

    def next_tokens(index: int) -> tuple[int, ...]:
        return tuple(prompts[index][:-1][start : start + _SUBGROUP_TOKENS])

    for tokens, indices in groupby(sorted(members, key=next_tokens), key=next_tokens):
        subgroup = list(indices)
        if len(tokens) == _SUBGROUP_TOKENS and len(subgroup) > 1:
            yield subgroup
