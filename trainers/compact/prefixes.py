"""The start that many prompts share, such as a system prompt, runs once. `generate` is then given only their ends.

prompts          prefix        rows for generate
a b c d e        a b c         d e        Each attends to the one copy of "a b c", and to its own tokens.
a b c x                        . x
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import groupby
from os.path import commonprefix
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, PreTrainedModel

from trainers.compact.attention import Unsupported, refuse_unsupported
from trainers.compact.path import cache_in, language_model
from trainers.compact.support import logits_agree, unsupported_reason
from trainers.models.generation_config import only_generation_fields

Ids = Sequence[int]
_IMPLEMENTATION, _RECORDING = "recipes_prefix", "recipes_prefix_recording"
_STEP = 32  # prompts that go on alike for this many tokens may become a group of their own
_LEAST_SAVING = 512  # tokens


def prefix_lengths(prompts: Sequence[Ids], decoding_cost: int) -> list[int]:
    """For each prompt, how much of it is run once for its group. A further batch costs that many tokens to decode."""
    lengths = [0] * len(prompts)
    groups = [(list(range(len(prompts))), 0, _LEAST_SAVING)] if prompts else []
    while groups:
        members, known, least = groups.pop()
        shared = len(commonprefix([list(prompts[index][:-1]) for index in members]))  # a row keeps its last token
        if (shared - known) * (len(members) - 1) >= least:
            known = shared
            for index in members:
                lengths[index] = shared

        def following(index: int, start: int = shared) -> tuple[int, ...]:
            return tuple(prompts[index][:-1][start : start + _STEP])

        for tokens, alike in groupby(sorted(members, key=following), following):
            part = list(alike)
            if len(tokens) == _STEP and len(part) > 1:  # it would run the known start again, and have its own batches
                groups.append((part, known, _LEAST_SAVING + known + decoding_cost))
    return lengths


class Prefix:
    """The keys and values of some tokens, for rows that go on from them."""

    def __init__(self, model: PreTrainedModel, ids: Ids) -> None:
        self.ids, self.backbone = list(ids), language_model(model).base_model
        # By layer, as attention gets them. A cache may hold only some, or hold them compressed.
        self.states: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        tokens = torch.tensor([self.ids], device=model.device)
        with only_generation_fields(model), self._attending(_RECORDING, lambda *_: {"prefix": self.states}):
            model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=1)

    def before_each_row(self) -> AbstractContextManager:
        return self._attending(_IMPLEMENTATION, self._row_inputs)

    def _row_inputs(self, ids: torch.Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
        length, mask, cache = len(self.ids), kwargs.get("attention_mask"), cache_in(kwargs)
        if mask is None:
            mask = ids.new_ones(len(ids), (0 if cache is None else cache.get_seq_length()) + ids.shape[1])
        # Padding has the position -1, which nothing attends to.
        own = (length + mask.cumsum(1) - 1).where(mask.bool(), -1)
        positions = torch.cat([torch.arange(length, device=own.device).expand(len(own), -1), own], 1)
        queries = own[:, -ids.shape[1] :].clamp(min=length)
        return {"position_ids": queries, "prefix": (self.states, positions.int(), queries.int(), {})}

    @contextmanager
    def _attending(self, implementation: str, inputs: Callable[..., dict[str, Any]]) -> Iterator[None]:
        config = self.backbone.config.get_text_config()
        stock_attention = config._attn_implementation

        def before(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            config._attn_implementation = implementation
            return args, kwargs | inputs(args[0] if args else kwargs["input_ids"], kwargs)

        def after(*_: Any) -> None:
            config._attn_implementation = stock_attention

        backbone = self.backbone
        with (
            backbone.register_forward_pre_hook(before, with_kwargs=True),
            backbone.register_forward_hook(after, always_call=True),
        ):
            yield


def can_share_prefix(model: PreTrainedModel) -> bool:
    """By trying it against plain generation."""
    config = model.generation_config
    # These are matched against the prompt's end too, of which `generate` might then see too little.
    reads_prompt = config.stop_strings or config.bad_words_ids
    if reads_prompt or unsupported_reason(model):
        return False
    ids = torch.tensor([[3, 4, 5, 6, 7, 8, 9], [3, 3, 4, 5, 6, 7, 10]], device=model.device)
    mask = torch.ones_like(ids)
    mask[1, 0] = 0
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "output_logits": True}

    def logits(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        with only_generation_fields(model):
            output = model.generate(
                input_ids=ids, attention_mask=mask, return_dict_in_generate=True, use_cache=True, **options
            )
        return torch.stack(output.logits).float()

    try:
        stock = logits(ids, mask)
        with Prefix(model, [3, 4, 5, 6]).before_each_row():
            ours = logits(ids[:, 4:], mask[:, :3])
    except (Unsupported, RuntimeError, ValueError, LookupError, AttributeError, TypeError):  # it caches in its own way
        return False
    return logits_agree(model, ours, stock)


def _recording_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    prefix: dict,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    prefix[module.layer_idx] = key[0].contiguous(), value[0].contiguous()
    length, window, visible = key.shape[2], kwargs.get("sliding_window"), None
    if window and length > window:
        visible = key.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    key, value = (
        states.repeat_interleave(query.shape[1] // key.shape[1], 1).to(query.dtype) for states in (key, value)
    )
    output = F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    prefix: tuple,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    refuse_unsupported(module, kwargs)
    states, positions, queries, masks = prefix
    (keys, values), window = states[module.layer_idx], kwargs.get("sliding_window")
    rows, heads, count, width = query.shape
    length, scale = keys.shape[1], scaling or width**-0.5
    if (window, key.shape[2]) not in masks:  # a sliding layer's cache has dropped the earliest of the rows' own
        seen = torch.cat([positions[:, :length], positions[:, -key.shape[2] :]], 1)[:, None]
        behind = queries[..., None] - seen
        masks[window, key.shape[2]] = ((seen >= 0) & (behind >= 0) & (behind < (window or 1 << 30)))[:, None]
    visible = masks[window, key.shape[2]]
    if count > 1:  # for one layer at a time, each row gets a copy
        key = torch.cat([keys.expand(rows, -1, -1, -1), key], 2).to(query.dtype)
        value = torch.cat([values.expand(rows, -1, -1, -1), value], 2).to(query.dtype)
        if query.device.type != "cpu":  # a GPU's fused kernels take a mask or grouped heads, and not both
            key, value = (states.repeat_interleave(heads // len(keys), 1) for states in (key, value))
        output = F.scaled_dot_product_attention(
            query, key, value, visible, scale=scale, enable_gqa=key.shape[1] < heads
        )
        return output.transpose(1, 2).contiguous(), None
    # The letters are rows, key heads, their query heads, tokens and width.
    grouped = query.float().reshape(rows, len(keys), -1, width) * scale
    scores = torch.cat([torch.einsum("rhgd,htd->rhgt", grouped, keys.float()), grouped @ key.float().mT], -1)
    on_prefix, on_own = scores.masked_fill_(~visible, -torch.inf).softmax(-1).split([length, key.shape[2]], -1)
    output = torch.einsum("rhgt,htd->rhgd", on_prefix, values.float()) + on_own @ value.float()
    return output.reshape(rows, 1, heads, -1).to(query.dtype), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionInterface.register(_RECORDING, _recording_attention)
