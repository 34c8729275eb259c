"""Run a prompt once in a call of `generate`, however many answers are sampled from it.

    rows for generate      the prompt's pass (prefill)
    a b c                  a b c
    a b c

Afterwards each row gets a copy of its prompt's keys and values. With `shares_keys` even that copy is saved: at each new
token, a row attends to the one copy of "a b c", and to its own new tokens.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.utils import ModelOutput

from trainers.compact import lora
from trainers.compact.attention import AttentionLayer
from trainers.compact.cpu_linear import faster_linear_layers
from trainers.compact.inputs import find_cache
from trainers.compact.shared_keys import KeysAndValues, attend_with_shared_keys
from trainers.compact.support import stateful_layer_types
from trainers.compact.trial import logits_agree
from trainers.models.generation_config import only_generation_fields
from trainers.runtime.eval_mode import eval_mode

_SHARED_PROMPT_ATTENTION = "recipes_shared_prompt"
_PADDING = -1  # This stands for padding when prompts are compared, since no token has a negative id.


@contextmanager
def shared_prompts(model: PreTrainedModel, shares_keys: bool = False) -> Iterator[None]:
    """Have `generate` run a prompt only once for neighbouring rows that have the same prompt, inside the block.

    With `shares_keys`, such rows also share one copy of the prompt's keys and values, and linear and LoRA layers get
    faster forwards. Pass it only if `can_share_keys(model)`. Recurrent and convolutional models share no prompts.
    """
    hooks = _SharedPromptHooks(model, shares_keys)
    backbone = model.base_model
    with ExitStack() as stack:
        if not stateful_layer_types(model):
            stack.enter_context(backbone.register_forward_pre_hook(hooks.before_forward, with_kwargs=True))
            stack.enter_context(backbone.register_forward_hook(hooks.after_forward, always_call=True))
        if shares_keys:
            stack.enter_context(faster_linear_layers(model))
            for layer in model.modules():
                forward = lora.fast_decoding_forward(layer)
                if forward:
                    vars(layer)["forward"] = forward
                    stack.callback(delattr, layer, "forward")
        yield


def can_share_keys(model: PreTrainedModel) -> bool:
    """Return whether the model generates the same logits when rows share their prompt's keys, by trying both ways.

    The fast path must be exact for the model. The answer is False on a GPU, where the usual kernels do the work.
    """
    if model.device.type != "cpu":
        return False
    # There are two prompts with two rows each, and the second prompt is padded on the left.
    input_ids = torch.arange(3, 15).view(2, 6).repeat_interleave(2, 0)
    attention_mask = (torch.arange(6) >= torch.tensor([[0], [0], [2], [2]])).long()

    def second_token_logits(shares_keys: bool) -> torch.Tensor:
        with only_generation_fields(model), shared_prompts(model, shares_keys):
            output = model.generate(
                input_ids,
                attention_mask=attention_mask,
                min_new_tokens=2,
                max_new_tokens=2,
                output_logits=True,
                return_dict_in_generate=True,
            )
            return output.logits[1].float()

    try:
        with eval_mode(model):
            expected = second_token_logits(shares_keys=False)
            actual = second_token_logits(shares_keys=True)
    except (RuntimeError, ValueError, LookupError, AttributeError):
        return False  # The model's cache holds something other than the keys and values that it attends to.
    return logits_agree(model, actual, expected)


class _Prefill(NamedTuple):
    """A prompt pass in progress, whose duplicate rows were removed."""

    cache: DynamicCache
    rows_per_prompt: torch.Tensor
    is_padding: torch.Tensor  # (prompts, tokens)


class _PromptStates(NamedTuple):
    """One layer's keys and values for the distinct prompts, without each prompt's last token."""

    states: KeysAndValues  # (prompts, key heads, tokens, head_dim), in fp32
    is_padding: torch.Tensor  # (rows, tokens)


class _SharedPromptHooks:
    """The hooks around a backbone's forward that remove duplicate prompts before it and restore their rows after it."""

    def __init__(self, model: PreTrainedModel, shares_keys: bool) -> None:
        self.shares_keys = shares_keys
        self.config = model.base_model.config.get_text_config()
        self.original_attention = self.config._attn_implementation
        self.prefill: _Prefill | None = None
        # With `shares_keys`, the prompts' keys and values are moved out of this cache and into `prompts_by_layer`.
        self.cache_without_prompts: DynamicCache | None = None
        self.prompts_by_layer: list[_PromptStates] = []

    def before_forward(
        self, _backbone: torch.nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]] | None:
        """Return a prompt pass's inputs without duplicate rows, or a decoding step's with the prompts' shared keys.

        Return None, which leaves the inputs as they are, for any other pass.
        """
        cache = find_cache(kwargs)
        if cache is None:
            return None
        if cache is self.cache_without_prompts:
            self.config._attn_implementation = _SHARED_PROMPT_ATTENTION
            return args, kwargs | {"shared_prompts": self.prompts_by_layer}

        is_prompt_pass = type(cache) is DynamicCache and not cache.get_seq_length()
        if is_prompt_pass:
            return self._remove_duplicate_rows(cache, args, kwargs)
        return None

    def _remove_duplicate_rows(
        self, cache: DynamicCache, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]] | None:
        """Return the inputs with one row for each run of equal prompts, or None if they aren't all per-token inputs."""
        input_ids = args[0] if args else kwargs.get("input_ids")
        if input_ids is None or len(args) > 1:
            return None
        tensors = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        if any(value.shape != input_ids.shape for value in tensors.values()):
            return None

        attention_mask = kwargs.get("attention_mask")
        prompts = input_ids if attention_mask is None else input_ids.where(attention_mask.bool(), _PADDING)
        distinct_prompts, rows_per_prompt = prompts.unique_consecutive(dim=0, return_counts=True)
        kept_rows = rows_per_prompt.cumsum(0) - 1  # These are the last row of each run.
        self.prefill = _Prefill(cache, rows_per_prompt, is_padding=distinct_prompts < 0)

        kept_args = tuple(value[kept_rows] for value in args)
        return kept_args, kwargs | {name: value[kept_rows] for name, value in tensors.items()}

    def after_forward(self, _backbone: torch.nn.Module, _args: tuple, output: ModelOutput | None) -> None:
        """Select the original attention again. After a prompt pass, copy its results to the rows that were removed.

        `output` is None if the forward raised an exception.
        """
        self.config._attn_implementation = self.original_attention
        prefill = self.prefill
        if prefill is None or output is None:
            return
        self.prefill = None

        if self.shares_keys:
            prompts_have_equal_rows = len(prefill.rows_per_prompt.unique()) == 1
            if prompts_have_equal_rows and all(type(layer) is DynamicLayer for layer in prefill.cache.layers):
                self._move_prompts_out_of_cache(prefill)
        prompt_of_each_row = torch.repeat_interleave(prefill.rows_per_prompt)
        prefill.cache.batch_select_indices(prompt_of_each_row)
        output.last_hidden_state = output.last_hidden_state[prompt_of_each_row]

    def _move_prompts_out_of_cache(self, prefill: _Prefill) -> None:
        """Move the prompts' keys and values from the cache to `prompts_by_layer`, so they aren't copied for each row.

        The cache keeps each prompt's last token, because an empty cache would be taken for the start of a new prompt.
        """
        self.cache_without_prompts = prefill.cache
        self.prompts_by_layer = []
        is_padding = prefill.is_padding[:, :-1].repeat_interleave(prefill.rows_per_prompt, 0)
        for layer in prefill.cache.layers:
            states = KeysAndValues(layer.keys[:, :, :-1].float(), layer.values[:, :, :-1].float())
            self.prompts_by_layer.append(_PromptStates(states, is_padding))
            layer.keys = layer.keys[:, :, -1:]
            layer.values = layer.values[:, :, -1:]


def _shared_prompt_attention(
    module: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    shared_prompts: list[_PromptStates],
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Compute attention for one new token in each row, over its prompt's shared keys and the row's own cached keys."""
    prompts = shared_prompts[module.layer_idx]
    own = KeysAndValues(key, value)
    return attend_with_shared_keys(query, own, prompts.states, prompts.is_padding, scaling, dropout), None


AttentionInterface.register(_SHARED_PROMPT_ATTENTION, _shared_prompt_attention)
