"""Tell whether a part of a model is the libraries' own, so that a shortcut may stand in for it.

A shortcut computes `hidden @ head.weight.T` and never calls `head`. That is right for a plain linear layer, and wrong
for one with an adapter, a hook or a forward of its own. Trying both ways can't show the difference, since a new adapter
changes no output yet, and a loss can have the usual value and another gradient.
"""

from collections.abc import Callable
from functools import partial

import torch
from peft import PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# The `weight` of each of these is the matrix that its forward multiplies with.
_TRANSPARENT_WRAPPERS = (ModulesToSaveWrapper, TrainableTokensWrapper, TrainableTokensLayer)


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """Return whether calling `layer` does nothing but apply its `weight` and `bias`."""
    if _has_hooks(layer) or not _runs_forward_of_its_class(layer):
        return False
    if isinstance(layer, _TRANSPARENT_WRAPPERS):
        inner = [module for module in layer.modules() if module is not layer]
        wrapped = [module for module in inner if isinstance(module, torch.nn.Linear | BaseTunerLayer)]
        return bool(wrapped) and all(map(is_plain_linear, wrapped))
    return type(layer).forward is torch.nn.Linear.forward


def has_plain_head(model: PreTrainedModel | PeftModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and is_plain_linear(head)


def has_transformers_forward(model: PreTrainedModel) -> bool:
    """Return whether the model's forward is neither a subclass's own, nor remote code, nor replaced on the object."""
    return _is_from_transformers(type(model).forward) and _runs_forward_of_its_class(model)


def has_transformers_loss(model: PreTrainedModel) -> bool:
    return _is_from_transformers(model.loss_function)


def has_transformers_attention(model: PreTrainedModel | PeftModel) -> bool:
    name = model.config.get_text_config()._attn_implementation
    if name not in ALL_ATTENTION_FUNCTIONS:  # "eager" is a part of the model's own code
        return True
    function = ALL_ATTENTION_FUNCTIONS[name]
    is_ours = getattr(function, "__module__", "").startswith("trainers.compact.")  # as it is during a step
    return is_ours or _is_from_transformers(function)


def _is_from_transformers(function: Callable) -> bool:
    # A partial counts as someone else's, since its arguments may change what the function does.
    if isinstance(function, partial):
        return False
    return getattr(function, "__module__", "").startswith("transformers.")


def _runs_forward_of_its_class(module: torch.nn.Module) -> bool:
    # accelerate wraps a forward for mixed precision or to move its inputs, and keeps the original under these names.
    forward = vars(module).get("_old_forward") or vars(module).get("_original_forward") or module.forward
    return getattr(forward, "__func__", None) is type(module).forward


def _has_hooks(module: torch.nn.Module) -> bool:
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return any(hooks)
