"""Tell whether a part of a model is still the library's unmodified code, so that the fast path may replace it.

For example, a fused LM head computes `hidden @ head.weight.T` and never calls `head`. That is right for a plain linear
layer, and wrong for a layer with an adapter, a hook or a custom forward. A trial batch can't show the difference, since
a new adapter changes no output yet, and a custom loss can have the usual value but a different gradient.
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

# Each of these PEFT wrappers exposes, as its `weight`, the matrix that its forward really multiplies with.
_TRANSPARENT_WRAPPERS = (ModulesToSaveWrapper, TrainableTokensWrapper, TrainableTokensLayer)


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """Return whether calling `layer` does nothing but apply its `weight` and `bias`."""
    if has_hooks(layer) or not _runs_forward_of_its_class(layer):
        return False
    if isinstance(layer, _TRANSPARENT_WRAPPERS):
        submodules = [module for module in layer.modules() if module is not layer]
        wrapped_layers = [module for module in submodules if isinstance(module, torch.nn.Linear | BaseTunerLayer)]
        return bool(wrapped_layers) and all(is_plain_linear(wrapped) for wrapped in wrapped_layers)
    return type(layer).forward is torch.nn.Linear.forward


def has_plain_head(model: PreTrainedModel | PeftModel) -> bool:
    """Return whether the model has an LM head, and calling it does nothing but apply its `weight` and `bias`."""
    head = model.get_output_embeddings()
    return head is not None and is_plain_linear(head)


def has_transformers_forward(model: PreTrainedModel) -> bool:
    """Return whether the model runs transformers' own forward, and not remote code, an override or a patch."""
    return _is_from_transformers(type(model).forward) and _runs_forward_of_its_class(model)


def has_transformers_loss(model: PreTrainedModel) -> bool:
    """Return whether the model's loss function is one from transformers, and not a custom one."""
    return _is_from_transformers(model.loss_function)


def has_transformers_attention(model: PreTrainedModel | PeftModel) -> bool:
    """Return whether the model's attention function is one of transformers' or of the fast path, and not a user's."""
    implementation = model.config.get_text_config()._attn_implementation
    if implementation not in ALL_ATTENTION_FUNCTIONS:  # "eager" isn't registered, as it is part of the model's code.
        return True
    function = ALL_ATTENTION_FUNCTIONS[implementation]
    # During a step on the fast path, the config names the fast path's own function.
    is_from_fast_path = getattr(function, "__module__", "").startswith("trainers.compact.")
    return is_from_fast_path or _is_from_transformers(function)


def _is_from_transformers(function: Callable) -> bool:
    """Return whether `function` is defined in the transformers package."""
    # A partial counts as custom code, since its arguments may change what the function does.
    if isinstance(function, partial):
        return False
    return getattr(function, "__module__", "").startswith("transformers.")


def _runs_forward_of_its_class(module: torch.nn.Module) -> bool:
    """Return whether the module's forward is its class's method, and wasn't replaced on the instance."""
    # accelerate wraps a forward for mixed precision or to move its inputs, and keeps the original under these names.
    forward = vars(module).get("_old_forward") or vars(module).get("_original_forward") or module.forward
    return getattr(forward, "__func__", None) is type(module).forward


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether the module has any forward or backward hook."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return any(hooks)
