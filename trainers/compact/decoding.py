"""Less work for answers to one prompt, and for rows that have ended: hooks for the time of a call of `generate`.

rows        prefill      then, at each new token
a b c       a b c        each row attends to its prompt's one copy of "a b c", and to its own new tokens
a b c
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from trainers.compact import lora
from trainers.compact.path import cache_in
from trainers.compact.support import logits_agree, stateful_layers
from trainers.models.generation_config import only_generation_fields

_IMPLEMENTATION = "recipes_shared_prompt"
_FEW_ROWS = 16


@contextmanager
def shared_prompts(model: PreTrainedModel, shares_keys: bool = False) -> Iterator[None]:
    """Neighbouring rows with one prompt run it once. With `shares_keys` they don't even copy its keys and values."""
    hooks, backbone = _Hooks(model, shares_keys), model.base_model
    with ExitStack() as stack:
        if not stateful_layers(model):
            stack.enter_context(backbone.register_forward_pre_hook(hooks.before, with_kwargs=True))
            stack.enter_context(backbone.register_forward_hook(hooks.after, always_call=True))
        for layer in model.modules() if shares_keys else ():
            forward = _lighter_forward(layer)
            if forward:
                vars(layer)["forward"] = forward
                stack.callback(delattr, layer, "forward")
        yield


@contextmanager
def ended_rows_dropped(model: PreTrainedModel, ends: list[int]) -> Iterator[None]:
    """`generate` goes on feeding such a row until the last has ended. It gets zeros for logits, which it ignores."""
    going: torch.Tensor | None = None
    rows = 0

    def before(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        nonlocal going, rows
        ids, cache = kwargs.get("input_ids"), cache_in(kwargs)
        tensors = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        if ids is None or cache is None or type(cache) is not DynamicCache or not cache.get_seq_length():
            return None
        if any(value.dim() != 2 or len(value) != len(ids) for value in tensors.values()):
            return None
        if going is None:
            rows, going = len(ids), torch.arange(len(ids), device=ids.device)
        kept = torch.isin(ids[going, -1], ids.new_tensor(ends), invert=True).nonzero()[:, 0]
        if 0 < len(kept) < len(going):
            cache.batch_select_indices(kept)
            going = going[kept]
        return args, kwargs | {name: value[going] for name, value in tensors.items()}

    def after(_: Any, args: tuple, output: Any) -> None:
        if going is not None and len(going) < rows:
            logits = output.logits
            output.logits = logits.new_zeros(rows, *logits.shape[1:]).index_copy_(0, going, logits)

    with ExitStack() as stack:
        if not stateful_layers(model):
            stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(model.register_forward_hook(after))
        yield


def can_share_keys(model: PreTrainedModel) -> bool:
    """By trying it, for a model that the compact path is exact for. A GPU's own kernels are left to do the work."""
    if model.device.type != "cpu":
        return False
    ids = torch.arange(3, 15).view(2, 6).repeat_interleave(2, 0)
    mask = (torch.arange(6) >= torch.tensor([[0], [0], [2], [2]])).long()
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "output_logits": True}

    def logits(shares_keys: bool) -> torch.Tensor:
        with only_generation_fields(model), shared_prompts(model, shares_keys):
            return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options).logits[1].float()

    was_training = model.training
    try:
        model.eval()
        stock, ours = logits(False), logits(True)
    except (RuntimeError, ValueError, LookupError, AttributeError):  # it caches something else than what it attends to
        return False
    finally:
        model.train(was_training)
    return logits_agree(model, ours, stock)


class _Hooks:
    def __init__(self, model: PreTrainedModel, shares_keys: bool) -> None:
        self.shares_keys, self.config = shares_keys, model.base_model.config.get_text_config()
        self.stock_attention = self.config._attn_implementation
        self.prefilling: tuple[DynamicCache, torch.Tensor, torch.Tensor] | None = None
        self.cache: DynamicCache | None = None  # the one whose prompts are held here
        self.prompts: list[tuple[torch.Tensor, ...]] = []  # by layer: keys, values, and where they are padding

    def before(self, _: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        cache = cache_in(kwargs)
        ids, mask = args[0] if args else kwargs.get("input_ids"), kwargs.get("attention_mask")
        if cache is not None and cache is self.cache:
            self.config._attn_implementation = _IMPLEMENTATION
            return args, kwargs | {"shared_prompts": self.prompts}
        if cache is None or type(cache) is not DynamicCache or cache.get_seq_length() or ids is None or len(args) > 1:
            return None
        tensors = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        if any(value.shape != ids.shape for value in tensors.values()):
            return None
        marked = ids if mask is None else ids.where(mask.bool(), -1)
        distinct, counts = marked.unique_consecutive(dim=0, return_counts=True)
        rows = counts.cumsum(0) - 1
        self.prefilling = cache, counts, distinct < 0
        return tuple(value[rows] for value in args), kwargs | {name: value[rows] for name, value in tensors.items()}

    def after(self, _: Any, args: tuple, output: Any) -> None:
        self.config._attn_implementation = self.stock_attention
        if self.prefilling is None or output is None:
            return
        (cache, counts, is_padding), self.prefilling = self.prefilling, None
        if self.shares_keys and len(counts.unique()) == 1 and all(type(one) is DynamicLayer for one in cache.layers):
            self.cache, self.prompts = cache, []
            for layer in cache.layers:  # it keeps the last token, as an empty one would count as new
                keys, values = (states[:, :, :-1].float() for states in (layer.keys, layer.values))
                self.prompts.append((keys, values, is_padding[:, :-1]))
                layer.keys, layer.values = layer.keys[:, :, -1:], layer.values[:, :, -1:]
        copies = torch.repeat_interleave(counts)
        cache.batch_select_indices(copies)
        output.last_hidden_state = output.last_hidden_state[copies]


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    shared_prompts: list[tuple[torch.Tensor, ...]],
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """For one new token a row. The letters are prompts, their rows, key heads, their query heads, tokens and width."""
    prompt_keys, prompt_values, is_padding = shared_prompts[module.layer_idx]
    # In fp32, as a CPU's bf16 product would first make a transposed copy of the keys.
    key, value = (states.float().unflatten(0, (len(prompt_keys), -1)) for states in (key, value))
    grouped = query.float().reshape(*key.shape[:3], -1, query.shape[-1]) * (scaling or query.shape[-1] ** -0.5)
    shared = torch.einsum("prhgd,phtd->prhgt", grouped, prompt_keys)
    scores = torch.cat([shared.masked_fill_(is_padding[:, None, None, None], -torch.inf), grouped @ key.mT], -1)
    weights = F.dropout(scores.softmax(-1), dropout)
    on_prompt, on_own = weights.split([shared.shape[-1], key.shape[-2]], -1)
    output = torch.einsum("prhgt,phtd->prhgd", on_prompt, prompt_values) + on_own @ value
    return output.reshape(len(query), 1, query.shape[1], -1).to(query.dtype), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def _lighter_forward(layer: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if "forward" in vars(layer):  # another library has wrapped it
        return None
    if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32:
        return partial(_linear_for_few_rows, layer)
    return lora.for_decoding(layer)


def _linear_for_few_rows(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """For a few rows, the CPU's matrix library is faster with the weight as the left factor."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > _FEW_ROWS:
        return F.linear(inputs, layer.weight, layer.bias)
    output = (layer.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return output if layer.bias is None else output + layer.bias
