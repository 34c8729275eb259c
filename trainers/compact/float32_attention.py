"""Keep attention's memory linear in the prompt's length, for a model that computes in float32 on a GPU.

transformers passes grouped query heads to PyTorch's attention as they are. On CUDA only the flash kernel takes those,
and it has no float32, so PyTorch would build the whole matrix of scores. With a key for each query head, it uses its
memory-efficient kernel instead.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

REPEATED_KEYS_ATTENTION = "recipes_sdpa_repeated_keys"


def avoid_quadratic_attention(model: PreTrainedModel) -> None:
    """Switch the model to attention with repeated keys, if it uses SDPA in float32 on a CUDA device."""
    config = model.config.get_text_config()
    is_affected = model.device.type == "cuda" and model.dtype == torch.float32
    if is_affected and config._attn_implementation == "sdpa" and model.is_backend_compatible():
        config._attn_implementation = REPEATED_KEYS_ATTENTION


class _WithoutGroups:
    """Stands in for an attention layer, and tells transformers that each query head has a key head of its own."""

    num_key_value_groups = 1

    def __init__(self, layer: torch.nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)


def _attention_with_repeated_keys(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    group_size = query.shape[1] // key.shape[1]
    key = repeat_kv(key, group_size)
    value = repeat_kv(value, group_size)
    return sdpa_attention_forward(_WithoutGroups(module), query, key, value, *args, **kwargs)


AttentionInterface.register(REPEATED_KEYS_ATTENTION, _attention_with_repeated_keys)
AttentionMaskInterface.register(REPEATED_KEYS_ATTENTION, sdpa_mask)
