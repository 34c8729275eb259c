"""Run a prefix that many prompts share, such as a system prompt, once. `generate` then gets only the rest of each.

    prompts          prefix        rows for generate
    a b c d e        a b c         d e
    a b c x                        . x

Each row attends to the one copy of the keys and values of "a b c", and to its own tokens:

    with Prefix(model, prefix_ids).prepended_to_each_row():
        model.generate(input_ids=rest_of_each_prompt, attention_mask=mask)
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, PreTrainedModel

from trainers.compact.attention import AttentionLayer, UnsupportedAttention, check_attention_is_supported
from trainers.compact.inputs import find_cache
from trainers.compact.path import unwrap_peft_model
from trainers.compact.shared_keys import KeysAndValues, attend_with_shared_keys
from trainers.compact.support import unsupported_reason
from trainers.compact.trial import logits_agree
from trainers.models.generation_config import only_generation_fields

_PREFIX_ATTENTION = "recipes_prefix"
_RECORDING_ATTENTION = "recipes_prefix_recording"
_PADDING_POSITION = -1  # No query attends to a negative position.
_UNLIMITED_WINDOW = 1 << 30

# A function of a forward's input ids and keyword arguments, which returns further keyword arguments for that forward.
_ExtraInputs = Callable[[torch.Tensor, dict[str, Any]], dict[str, object]]


class _PrefixInputs(NamedTuple):
    """What the attention layers of one forward pass need, to attend to a prefix that isn't among the pass's inputs."""

    states_by_layer: dict[int, KeysAndValues]
    key_positions: torch.Tensor  # (rows, the prefix's tokens + all of the row's own tokens so far)
    query_positions: torch.Tensor  # (rows, the tokens of this pass)
    masks: dict[tuple[int | None, int], torch.Tensor]  # Layers with the same window and cache length share a mask.


class Prefix:
    """The keys and values of a prefix, for rows that continue from it. Creating this object runs the prefix."""

    def __init__(self, model: PreTrainedModel, ids: Sequence[int]) -> None:
        """Run the model on the prefix `ids` once, and record each layer's keys and values."""
        self.ids = list(ids)
        self.backbone = unwrap_peft_model(model).base_model
        # These are recorded as attention receives them, because a cache may hold only some, or hold them compressed.
        self.states_by_layer: dict[int, KeysAndValues] = {}

        input_ids = torch.tensor([self.ids], device=model.device)
        recording = replaced_attention(self.backbone, _RECORDING_ATTENTION, lambda *_: {"prefix": self.states_by_layer})
        with only_generation_fields(model), recording:
            model.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=1)

    def prepended_to_each_row(self) -> AbstractContextManager[None]:
        """Return a context in which the model treats every row of its input as the continuation of this prefix."""
        return replaced_attention(self.backbone, _PREFIX_ATTENTION, self._inputs_after_prefix)

    def _inputs_after_prefix(self, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> dict[str, object]:
        """Return the extra inputs of a pass that continues the prefix: shifted positions, and the prefix's states."""
        prefix_length = len(self.ids)
        num_rows, num_new_tokens = input_ids.shape
        attention_mask = kwargs.get("attention_mask")
        if attention_mask is None:
            cache = find_cache(kwargs)
            num_cached_tokens = 0 if cache is None else cache.get_seq_length()
            attention_mask = input_ids.new_ones(num_rows, num_cached_tokens + num_new_tokens)

        own_positions = (prefix_length + attention_mask.cumsum(1) - 1).where(attention_mask.bool(), _PADDING_POSITION)
        prefix_positions = torch.arange(prefix_length, device=own_positions.device).expand(len(own_positions), -1)
        key_positions = torch.cat([prefix_positions, own_positions], 1)
        # As a query, padding needs a valid position too. Its output is never used.
        query_positions = own_positions[:, -num_new_tokens:].clamp(min=prefix_length)

        prefix = _PrefixInputs(self.states_by_layer, key_positions.int(), query_positions.int(), masks={})
        return {"position_ids": query_positions, "prefix": prefix}


@contextmanager
def replaced_attention(backbone: PreTrainedModel, implementation: str, extra_inputs: _ExtraInputs) -> Iterator[None]:
    """Inside the block, run each forward of the backbone with this attention implementation and `extra_inputs`."""
    config = backbone.config.get_text_config()
    original_attention = config._attn_implementation

    def before_forward(_: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        config._attn_implementation = implementation
        input_ids = args[0] if args else kwargs["input_ids"]
        return args, kwargs | extra_inputs(input_ids, kwargs)

    def after_forward(*_: object) -> None:
        config._attn_implementation = original_attention

    with (
        backbone.register_forward_pre_hook(before_forward, with_kwargs=True),
        backbone.register_forward_hook(after_forward, always_call=True),
    ):
        yield


def can_share_prefix(model: PreTrainedModel) -> bool:
    """Return whether the model generates the same logits from a `Prefix` as from whole prompts, by trying both ways."""
    config = model.generation_config
    # These two are also matched against the end of the prompt, and `generate` might see too little of the prompt.
    if config.stop_strings or config.bad_words_ids:
        return False
    if unsupported_reason(model):
        return False

    # Both prompts start with 3 4 5 6. The second is shorter, so it has one token of padding on the left.
    prefix_ids = [3, 4, 5, 6]
    input_ids = torch.tensor([[3, 4, 5, 6, 7, 8, 9], [3, 3, 4, 5, 6, 7, 10]], device=model.device)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[1, 0] = 0

    try:
        expected = _logits_of_two_new_tokens(model, input_ids, attention_mask)
        with Prefix(model, prefix_ids).prepended_to_each_row():
            # The last three columns remain, and the mask's first three keep the second row's padding on the left.
            actual = _logits_of_two_new_tokens(model, input_ids[:, 4:], attention_mask[:, :3])
    except (UnsupportedAttention, RuntimeError, ValueError, LookupError, AttributeError, TypeError):
        return False  # The model attends, or caches its keys and values, in a way of its own.
    return logits_agree(model, actual, expected)


def _logits_of_two_new_tokens(
    model: PreTrainedModel, input_ids: torch.Tensor, attention_mask: torch.Tensor
) -> torch.Tensor:
    """Generate two tokens greedily and return their logits, which test both the prompt's pass and a decoding step."""
    with only_generation_fields(model):
        output = model.generate(
            input_ids=input_ids,
            attention_mask=attention_mask,
            min_new_tokens=2,
            max_new_tokens=2,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return torch.stack(output.logits).float()


def _recording_attention(
    module: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    prefix: dict[int, KeysAndValues],
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Compute ordinary causal attention over one unpadded row, and store the layer's keys and values in `prefix`."""
    prefix[module.layer_idx] = KeysAndValues(key[0].contiguous(), value[0].contiguous())

    length = key.shape[2]
    window = kwargs.get("sliding_window")
    mask = None
    if window and length > window:
        mask = key.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)

    query_heads_per_key_head = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(query_heads_per_key_head, 1).to(query.dtype)
    value = value.repeat_interleave(query_heads_per_key_head, 1).to(query.dtype)
    output = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


def _prefix_attention(
    module: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    prefix: _PrefixInputs,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Compute attention over the recorded keys of a shared prefix, followed by each row's own `key` and `value`.

    The inputs are (rows, heads, tokens, head_dim), and the output is (rows, tokens, heads, head_dim).
    """
    check_attention_is_supported(module, kwargs)
    states = prefix.states_by_layer[module.layer_idx]
    _, _, num_queries, head_dim = query.shape
    scale = scaling or head_dim**-0.5

    window = kwargs.get("sliding_window")
    num_own_keys = key.shape[2]
    if (window, num_own_keys) not in prefix.masks:
        prefix.masks[window, num_own_keys] = _visible_keys(prefix, states.keys.shape[1], num_own_keys, window)
    mask = prefix.masks[window, num_own_keys]

    if num_queries > 1:
        return _attend_with_copies_of_prefix(query, key, value, states, mask, scale), None
    shared = KeysAndValues(states.keys[None], states.values[None])
    return attend_with_shared_keys(query, KeysAndValues(key, value), shared, ~mask[:, 0, 0], scale), None


AttentionInterface.register(_PREFIX_ATTENTION, _prefix_attention)
AttentionInterface.register(_RECORDING_ATTENTION, _recording_attention)


def _visible_keys(prefix: _PrefixInputs, prefix_length: int, num_own_keys: int, window: int | None) -> torch.Tensor:
    """Return which of the prefix's and the row's keys each query may attend to, as (rows, 1, queries, keys)."""
    # A sliding-window layer's cache has dropped the row's earliest tokens, so only the last positions have keys.
    positions = prefix.key_positions
    key_positions = torch.cat([positions[:, :prefix_length], positions[:, -num_own_keys:]], 1)[:, None]
    distance = prefix.query_positions[..., None] - key_positions

    is_real = key_positions >= 0
    is_visible = is_real & (distance >= 0) & (distance < (window or _UNLIMITED_WINDOW))
    return is_visible[:, None]


def _attend_with_copies_of_prefix(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    prefix: KeysAndValues,
    mask: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Return the attention output of a pass over several tokens a row, from SDPA on the prefix's and the row's keys.

    Each row gets a copy of the prefix's keys and values, but only one layer's copies exist at a time.
    """
    num_rows, num_heads, _, _ = query.shape
    key = torch.cat([prefix.keys.expand(num_rows, -1, -1, -1), key], 2).to(query.dtype)
    value = torch.cat([prefix.values.expand(num_rows, -1, -1, -1), value], 2).to(query.dtype)
    if query.device.type != "cpu":  # A GPU's fused kernels take a mask or grouped query heads, but not both.
        query_heads_per_key_head = num_heads // len(prefix.keys)
        key = key.repeat_interleave(query_heads_per_key_head, 1)
        value = value.repeat_interleave(query_heads_per_key_head, 1)
    output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=key.shape[1] < num_heads)
    return output.transpose(1, 2).contiguous()
