"""Decide which start of each prompt is run only once, and keep those prefixes' keys and values for later calls.

    prefixes = PrefixCache(model)
    prefixes.expect(system_prompt_ids)            # It is shared even if prompts arrive one at a time.
    ids = prefixes.plan(prompts, batch_cost)[0]   # the prefix of the first prompt
    prefixes.get(ids)                             # its keys and values, which are computed at the first call

The keys and values belong to the model's present weights. Make a new cache after those have changed.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from transformers import PreTrainedModel

from trainers.choosing.runners import can_share_tokens
from trainers.compact.prefix_groups import TokenIds, prefix_lengths
from trainers.compact.prefixes import Prefix, can_share_prefix
from trainers.runtime.memory import available_bytes, cache_bytes_per_token

_UNLIMITED_POSITIONS = 1 << 30
_MAX_PREFIXES = 8
_MEMORY_FOR_PREFIXES = 0.25  # of the memory that is free when the cache is made
_SHORTEST_EXPECTED_PREFIX = 16  # Sharing fewer tokens than this gains nothing.


class PrefixCache:
    """The prefixes that one model has run most recently."""

    def __init__(self, model: PreTrainedModel, max_prefixes: int = _MAX_PREFIXES) -> None:
        self._model = model
        self._max_prefixes = max_prefixes
        self._max_tokens = available_bytes(model.device) * _MEMORY_FOR_PREFIXES / cache_bytes_per_token(model)
        self._prefixes: dict[tuple[int, ...], Prefix] = {}  # The most recently used comes last.
        self._expected: list[tuple[int, ...]] = []

    @cached_property
    def can_share_prefix(self) -> bool:
        """Whether the model generates the same answers from a shared prefix. That is tried at first use."""
        return can_share_prefix(self._model)

    @cached_property
    def can_share_trees(self) -> bool:
        """Whether the model scores choices in the same way if they share tokens. That is tried at first use."""
        return can_share_tokens(self._model)

    def expect(self, openings: Sequence[TokenIds]) -> None:
        """Name the tokens, such as a system prompt's, that the next prompts and many later ones will start with."""
        self._expected = [tuple(ids) for ids in openings if len(ids) >= _SHORTEST_EXPECTED_PREFIX]
        self._expected.sort(key=len, reverse=True)

    def plan(self, prompts: Sequence[TokenIds], batch_cost: int) -> list[tuple[int, ...]]:
        """Return the prefix to share for each prompt, which is empty if sharing isn't worth it.

        `batch_cost` is the cost of one more batch, as a number of prompt tokens, since each prefix needs its own.
        """
        distinct_prompts_by_opening = defaultdict(list)
        for prompt in dict.fromkeys(map(tuple, prompts)):
            distinct_prompts_by_opening[self._expected_opening(prompt)].append(prompt)

        prefix_by_prompt = {}
        prefixes: dict[tuple[int, ...], tuple[int, ...]] = {}  # Equal prefixes are one tuple, to save memory.
        for opening, group in distinct_prompts_by_opening.items():
            for prompt, length in zip(group, prefix_lengths(group, batch_cost, len(opening)), strict=True):
                prefix_by_prompt[prompt] = prefixes.setdefault(prompt[:length], prompt[:length])
        return [prefix_by_prompt[tuple(prompt)] for prompt in prompts]

    def get(self, ids: tuple[int, ...]) -> Prefix | None:
        """Return the keys and values of a prefix, after running it unless they are cached. None for an empty one."""
        if not ids:
            return None
        prefix = self._prefixes.pop(ids, None)
        if prefix is None:
            self._make_room(len(ids))
            prefix = Prefix(self._model, ids)
        self._prefixes[ids] = prefix
        return prefix

    def _expected_opening(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """Return the longest expected opening that the prompt starts with, and that leaves it a token of its own."""
        for opening in self._expected:
            if len(prompt) > len(opening) and prompt[: len(opening)] == opening:
                return opening
        return ()

    def _make_room(self, new_tokens: int) -> None:
        """Forget the least recently used prefixes until a new one fits."""
        while self._prefixes:
            tokens = new_tokens + sum(len(ids) for ids in self._prefixes)
            if len(self._prefixes) < self._max_prefixes and tokens <= self._max_tokens:
                return
            del self._prefixes[next(iter(self._prefixes))]


def max_positions(model: PreTrainedModel) -> int:
    """Return the model's context length, or a huge number if its config gives none."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_POSITIONS


def max_length_in_shared_batch(model: PreTrainedModel, answer_tokens: int) -> int:
    """Return the most tokens that a prompt may have and still share a batch with other prompts.

    A longer prompt is answered alone. It would make the batch reach the model's position limit, which truncates the
    other answers, or switch RoPE to its long-context scaling for all rows.
    """
    limit = max_positions(model)
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    unscaled_limit = rope.get("original_max_position_embeddings")
    if unscaled_limit and rope.get("rope_type") != "llama3":  # Llama 3's scaling is the same at every length.
        limit = min(limit, unscaled_limit)
    return limit - answer_tokens
