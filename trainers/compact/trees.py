r"""Run trees of tokens that continue some prompts, a few tokens at a time. Each token attends to its own ancestors.

    shared prefix      prompts       trees
    a b c              d e           card - _fee
                                          \ _lost
                       x             top - _up

The tokens of a pass form one flat row, whichever prompt or branch they belong to. Their keys and values are kept, so a
later pass can continue any branch. No token is run twice, and no padding is run.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface, PreTrainedModel

from trainers.compact.attention import AttentionLayer, check_attention_is_supported
from trainers.compact.cpu_linear import faster_linear_layers
from trainers.compact.path import unwrap_peft_model
from trainers.compact.prefixes import Prefix, replaced_attention
from trainers.compact.shared_keys import KeysAndValues

_TREE_ATTENTION = "recipes_tree"
# Attention is computed for tiles of this many tokens of one prompt. Each tile reads only the keys that it can see.
_TILE_TOKENS = 16
# A pass is limited so that neither its attention scores nor its logits have more values than this.
_MAX_VALUES = 1 << 26
_MAX_TOKENS_ON_CPU = 1024
_MAX_TOKENS_ON_GPU = 8192
_LOGIT_ROWS_ON_CPU = 16  # The softmax of so few rows stays in the cache, which makes it four times as fast.
# This is the score of a key that can't be seen. It is finite, so that a query which sees no key doesn't give NaN.
_HIDDEN_SCORE = -1e30


class _Token(NamedTuple):
    """A token that has been added. Its index among all added tokens is its *slot*."""

    id: int
    row: int  # the index of the prompt that it is part of, or continues
    position: int
    # The slots of the tree's tokens from the prompt's end down to this one. This is empty for a prompt's own token.
    path: tuple[int, ...]


class _Pass(NamedTuple):
    """What the attention layers of one forward pass need."""

    prefix: dict[int, KeysAndValues]  # by layer. It is empty if the prompts share no prefix.
    earlier: dict[int, KeysAndValues]  # of all slots before this pass, by layer. The layers add this pass's to it.
    positions: torch.Tensor  # (tokens of this pass,)
    tile_queries: torch.Tensor  # (tiles, queries): the index in this pass of each of a tile's tokens
    tile_keys: torch.Tensor  # (tiles, keys): the slots that any of a tile's tokens can see
    key_positions: torch.Tensor  # (tiles, keys)
    is_ancestor: torch.Tensor  # (tiles, queries, keys)
    place_in_tiles: torch.Tensor  # (tokens of this pass,): each token's index in the flattened `tile_queries`


class TokenTrees:
    """Some prompts, and a growing tree of tokens after each. Call `add_token` to grow one, and `run` to compute."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], prefix: Prefix | None) -> None:
        """Add the prompts' tokens, without running them yet. If there is a `prefix`, every prompt starts with it."""
        self._model = model
        self._prefix = prefix
        self._prefix_length = len(prefix.ids) if prefix else 0
        self._tokens: list[_Token] = []
        self._tokens_run = 0
        self._states_by_layer: dict[int, KeysAndValues] = {}

        self.prompt_slots: list[range] = []
        for row, prompt in enumerate(prompts):
            first_slot = len(self._tokens)
            for position in range(self._prefix_length, len(prompt)):
                self._tokens.append(_Token(prompt[position], row, position, path=()))
            self.prompt_slots.append(range(first_slot, len(self._tokens)))

    def add_token(self, token_id: int, parent_slot: int) -> int:
        """Add a token after a prompt's last token, or after a token of its tree, and return the new token's slot."""
        parent = self._tokens[parent_slot]
        slot = len(self._tokens)
        self._tokens.append(_Token(token_id, parent.row, parent.position + 1, (*parent.path, slot)))
        return slot

    def run(self, next_ids_by_slot: dict[int, list[int]]) -> dict[int, list[float]]:
        """Run all tokens that have not run yet, and return the log-probabilities of some tokens that may follow them.

        `next_ids_by_slot` names those tokens for some of the new slots. The result has the same shape.
        """
        log_probs: dict[int, list[float]] = {}
        while self._tokens_run < len(self._tokens):
            slots = self._next_slots(next_ids_by_slot)
            wanted = {slot: next_ids_by_slot[slot] for slot in slots if slot in next_ids_by_slot}
            logits = self._forward(slots, list(wanted))
            log_probs |= zip(wanted, select_log_probs(logits, list(wanted.values())), strict=True)
            self._tokens_run = slots.stop
        return log_probs

    def _next_slots(self, slots_with_logits: dict[int, list[int]]) -> range:
        """Return the slots of the next pass: as many of those that haven't run as one pass may have."""
        config = self._model.config.get_text_config()
        most_keys = self._prefix_length + max(len(slots) for slots in self.prompt_slots) + _TILE_TOKENS
        device_limit = _MAX_TOKENS_ON_CPU if self._model.device.type == "cpu" else _MAX_TOKENS_ON_GPU
        attention_limit = _MAX_VALUES // (config.num_attention_heads * most_keys)
        max_tokens = max(min(device_limit, attention_limit), _TILE_TOKENS)

        slots = range(self._tokens_run, min(self._tokens_run + max_tokens, len(self._tokens)))
        with_logits = [slot for slot in slots if slot in slots_with_logits]
        max_logits = max(_MAX_VALUES // config.vocab_size, 1)
        if len(with_logits) > max_logits:
            return range(slots.start, with_logits[max_logits])
        return slots

    def _forward(self, slots: range, slots_with_logits: list[int]) -> torch.Tensor:
        """Run the model on the tokens in `slots`, and return the logits that follow `slots_with_logits`."""
        device = self._model.device
        inputs = self._plan_pass(slots)
        input_ids = torch.tensor([[self._tokens[slot].id for slot in slots]], device=device)
        # A pass in the middle of a long prompt needs no logits, but an LM head may not accept an empty input.
        kept = torch.tensor([slot - slots.start for slot in slots_with_logits] or [0], device=device)

        backbone = unwrap_peft_model(self._model).base_model
        with (
            replaced_attention(backbone, _TREE_ATTENTION, lambda *_: {"tree_pass": inputs}),
            faster_linear_layers(self._model),
        ):
            output = self._model(
                input_ids=input_ids, position_ids=inputs.positions[None], use_cache=False, logits_to_keep=kept
            )
        return output.logits[0, : len(slots_with_logits)]

    def _plan_pass(self, slots: range) -> _Pass:
        """Split a pass's tokens into tiles, and find which keys each token can see."""
        tiles: list[list[int]] = []
        for _, slots_of_row in groupby(slots, key=lambda slot: self._tokens[slot].row):
            row_slots = list(slots_of_row)
            tiles += [row_slots[start : start + _TILE_TOKENS] for start in range(0, len(row_slots), _TILE_TOKENS)]
        keys_and_masks = [self._visible_keys(tile) for tile in tiles]

        num_queries = max(len(tile) for tile in tiles)
        num_keys = max(len(keys) for keys, _, _ in keys_and_masks)
        tile_queries = np.zeros((len(tiles), num_queries), np.int64)
        tile_keys = np.zeros((len(tiles), num_keys), np.int64)
        key_positions = np.zeros((len(tiles), num_keys), np.int64)
        is_ancestor = np.zeros((len(tiles), num_queries, num_keys), bool)
        place_in_tiles: list[int] = []
        for index, (tile, (keys, positions, mask)) in enumerate(zip(tiles, keys_and_masks, strict=True)):
            tile_queries[index, : len(tile)] = np.array(tile) - slots.start
            tile_keys[index, : len(keys)] = keys
            key_positions[index, : len(keys)] = positions
            is_ancestor[index, : len(tile), : len(keys)] = mask
            place_in_tiles += range(index * num_queries, index * num_queries + len(tile))

        def on_device(values: np.ndarray | list[int]) -> torch.Tensor:
            return torch.as_tensor(values).to(self._model.device)

        return _Pass(
            prefix=self._prefix.states_by_layer if self._prefix else {},
            earlier=self._states_by_layer,
            positions=on_device([self._tokens[slot].position for slot in slots]),
            tile_queries=on_device(tile_queries),
            tile_keys=on_device(tile_keys),
            key_positions=on_device(key_positions),
            is_ancestor=on_device(is_ancestor),
            place_in_tiles=on_device(place_in_tiles),
        )

    def _visible_keys(self, tile: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the slots that a tile's tokens can see, their positions, and a (tokens, slots) mask of who sees which.

        A token sees its prompt's tokens up to itself, and the tokens on its own path through the tree.
        """
        tokens = [self._tokens[slot] for slot in tile]
        prompt = self.prompt_slots[tokens[0].row]
        prompt_slots = np.arange(prompt.start, min(prompt.stop, tile[-1] + 1))
        prompt_positions = self._prefix_length + np.arange(len(prompt_slots))
        sees_prompt = prompt_slots[None] <= np.array(tile)[:, None]

        tree_slots = sorted({slot for token in tokens for slot in token.path})
        tree_positions = [self._tokens[slot].position for slot in tree_slots]
        sees_tree = np.array([[slot in token.path for slot in tree_slots] for token in tokens], bool)

        slots = np.concatenate([prompt_slots, np.array(tree_slots, np.int64)])
        positions = np.concatenate([prompt_positions, np.array(tree_positions, np.int64)])
        return slots, positions, np.concatenate([sees_prompt, sees_tree], 1)


def select_log_probs(logits: torch.Tensor, ids_by_row: Sequence[Sequence[int]]) -> list[list[float]]:
    """Return, for each row of `logits`, the log-probabilities of that row's ids."""
    rows_at_a_time = _LOGIT_ROWS_ON_CPU if logits.device.type == "cpu" else max(len(ids_by_row), 1)
    selected: list[float] = []
    for start in range(0, len(ids_by_row), rows_at_a_time):
        some_ids = ids_by_row[start : start + rows_at_a_time]
        rows = [row for row, ids in enumerate(some_ids) for _ in ids]
        columns = [token_id for ids in some_ids for token_id in ids]
        log_probs = logits[start : start + rows_at_a_time].log_softmax(-1, dtype=torch.float32)
        selected += log_probs[rows, columns].tolist()

    values = iter(selected)
    return [[next(values) for _ in ids] for ids in ids_by_row]


class _Attended(NamedTuple):
    """The result of attention over only some of the keys."""

    output: torch.Tensor
    log_weight: torch.Tensor  # the logarithm of the softmax's denominator, by which partial results are combined


def _tree_attention(
    module: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    tree_pass: _Pass,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Compute a layer's attention for one pass, and add the pass's keys and values to those that are kept.

    The inputs are (1, heads, tokens, head_dim), and the output is (1, tokens, heads, head_dim).
    """
    check_attention_is_supported(module, kwargs)
    window = kwargs.get("sliding_window")
    _, num_heads, num_tokens, head_dim = query.shape

    states = KeysAndValues(key[0], value[0])
    earlier = tree_pass.earlier.get(module.layer_idx)
    if earlier:
        states = KeysAndValues(torch.cat([earlier.keys, key[0]], 1), torch.cat([earlier.values, value[0]], 1))
    tree_pass.earlier[module.layer_idx] = states

    with torch.autocast(query.device.type, enabled=False):
        # This is (key heads, tokens, the query heads of a key head, head_dim).
        grouped = query[0].float().unflatten(0, (key.shape[1], -1)).transpose(1, 2) * (scaling or head_dim**-0.5)
        own = _attend_in_tiles(grouped, states, tree_pass, window)
        output = own.output
        if tree_pass.prefix:
            shared = _attend_to_prefix(grouped, tree_pass.prefix[module.layer_idx], tree_pass.positions, window)
            share_of_prefix = (shared.log_weight - own.log_weight).sigmoid()
            output = own.output.lerp(shared.output, share_of_prefix)
    return output.transpose(0, 1).reshape(1, num_tokens, num_heads, -1).to(query.dtype), None


AttentionInterface.register(_TREE_ATTENTION, _tree_attention)


def _attend_in_tiles(query: torch.Tensor, states: KeysAndValues, tree_pass: _Pass, window: int | None) -> _Attended:
    """Attend to each token's own prompt and ancestors. `query` is (key heads, tokens, group, head_dim)."""
    is_visible = tree_pass.is_ancestor
    if window:
        distance = tree_pass.positions[tree_pass.tile_queries][:, :, None] - tree_pass.key_positions[:, None]
        is_visible = is_visible & (distance < window)

    def in_tiles(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return tensor.index_select(1, indices.flatten()).unflatten(1, indices.shape)

    tiled = _attend(
        in_tiles(query, tree_pass.tile_queries),
        in_tiles(states.keys, tree_pass.tile_keys),
        in_tiles(states.values, tree_pass.tile_keys),
        is_visible,
    )
    return _Attended(*(part.flatten(1, 2).index_select(1, tree_pass.place_in_tiles) for part in tiled))


def _attend_to_prefix(
    query: torch.Tensor, prefix: KeysAndValues, positions: torch.Tensor, window: int | None
) -> _Attended:
    """Attend to the one copy of the prefix's keys. `query` is (key heads, tokens, group, head_dim)."""
    if query.device.type == "cpu" and not window and prefix.keys.shape == prefix.values.shape:
        return _attend_with_fused_cpu_kernel(query, prefix)

    is_visible = None
    if window:
        prefix_positions = torch.arange(prefix.keys.shape[1], device=positions.device)
        is_visible = positions[:, None] - prefix_positions < window
    return _attend(query, prefix.keys, prefix.values, is_visible)


def _attend_with_fused_cpu_kernel(query: torch.Tensor, states: KeysAndValues) -> _Attended:
    """Attend to all of the keys with the kernel behind SDPA, which also returns the `log_weight` that SDPA drops."""
    output, log_weight = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query.flatten(1, 2)[None], states.keys.float()[None], states.values.float()[None], scale=1.0
    )
    tokens_and_group = query.shape[1:3]
    return _Attended(output[0].unflatten(1, tokens_and_group), log_weight[0].unflatten(1, tokens_and_group)[..., None])


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, is_visible: torch.Tensor | None) -> _Attended:
    """Compute attention in float32.

    `query` is (..., queries, group, head_dim) and already scaled, `key` and `value` are (..., keys, head_dim), and
    `is_visible` is (..., queries, keys).
    """
    queries_and_group = query.shape[-3:-1]
    scores = (query.flatten(-3, -2) @ key.float().mT).unflatten(-2, queries_and_group)
    if is_visible is not None:
        scores.masked_fill_(~is_visible.unsqueeze(-2), _HIDDEN_SCORE)

    weights = scores.softmax(-1)
    # The largest weight is exp(largest score) divided by the denominator. That saves computing exp a second time.
    log_weight = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    output = (weights.flatten(-3, -2) @ value.float()).unflatten(-2, queries_and_group)
    return _Attended(output, log_weight)
