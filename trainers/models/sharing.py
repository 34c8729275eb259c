"""Let several adapters on one base model hold a single copy of its weights.

Each adapter still gets a model object of its own, with its own config, tokens and head. Only the memory is shared.
"""

import copy
from collections.abc import Callable, Hashable

import torch
from transformers import PreTrainedModel


class SharedBases:
    """The base models that have been loaded so far. Pass one instance to `load_model` for every adapter."""

    def __init__(self) -> None:
        self._bases: dict[Hashable, PreTrainedModel] = {}
        # Each weight that `copy_of` has copied, with the base's own.
        self._copied_weights: list[tuple[torch.nn.Parameter, torch.nn.Parameter]] = []

    def copy_of(self, key: Hashable, load: Callable[[], PreTrainedModel]) -> PreTrainedModel:
        """Return a new model that uses the matrices of the base model for `key`, which `load` loads the first time.

        Loading an adapter may write into the embeddings, the head, a bias or a norm. So those are real copies, until
        `share_unchanged_weights` is called.
        """
        if key not in self._bases:
            self._bases[key] = load()
        base = self._bases[key]

        writable = _writable_weights(base)
        replacements: dict[int, torch.Tensor] = {}
        for weight in base.parameters():
            if type(weight) is not torch.nn.Parameter:  # It is quantized, and nothing writes into it.
                replacements[id(weight)] = weight
            elif id(weight) in writable:
                own_copy = torch.nn.Parameter(weight.detach().clone())
                replacements[id(weight)] = own_copy
                self._copied_weights.append((own_copy, weight))
            else:
                # This is a new object on the same memory, since some kinds of LoRA assign a layer's `weight.data`.
                replacements[id(weight)] = torch.nn.Parameter(weight.detach())
        return copy.deepcopy(base, replacements)

    def share_unchanged_weights(self) -> None:
        """Free the copies that still equal the base's weights. Call this once an adapter has been loaded."""
        for own_copy, original in self._copied_weights:
            if own_copy.dtype == original.dtype and torch.equal(own_copy, original):
                own_copy.data = original.data
        self._copied_weights = []


def _writable_weights(model: PreTrainedModel) -> set[int]:
    """Return the `id` of each weight that an adapter may overwrite: all but the matrices in the decoder's layers."""
    backbone_weights = {id(weight) for weight in model.base_model.parameters()}
    embedding_weights = {id(weight) for weight in model.get_input_embeddings().parameters()}
    return {
        id(weight)
        for weight in model.parameters()
        if weight.dim() < 2 or id(weight) in embedding_weights or id(weight) not in backbone_weights
    }
