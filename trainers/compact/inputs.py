"""Inspect the keyword arguments of a model's forward, to tell what the fast path can do with them."""

from collections.abc import Mapping

import torch
from transformers import Cache

IGNORED_LABEL = -100  # transformers computes no loss for a token with this label.

# The only tensors that a batch of text may hold.
_TEXT_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "labels",
    "num_items_in_batch",
    "margin",  # `RewardTrainer` passes its margins on to the model.
    # These three mark the sequences of a packed row, which `position_ids` does too.
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "seq_idx",
)


def find_cache(inputs: Mapping[str, object]) -> Cache | None:
    """Return the key-value cache among a forward's inputs. It is found by type, as models name it differently."""
    return next((value for value in inputs.values() if isinstance(value, Cache)), None)


def is_plain_text_batch(inputs: Mapping[str, object]) -> bool:
    """Return whether a forward's inputs are a batch of text that the fast path can run.

    The original forward is needed for images and other unknown tensors, for a cache, and for the outputs of each layer.
    """
    if find_cache(inputs) is not None:
        return False
    if inputs.get("output_hidden_states") or inputs.get("output_attentions"):
        return False
    return not any(torch.is_tensor(value) for name, value in inputs.items() if name not in _TEXT_INPUTS)
