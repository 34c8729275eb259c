"""Forwards for a LoRA layer that compute the same sum as PEFT's, `base(x) + scaling * B(A(x))`, with less work.

In a training step on a GPU, and in decoding, which runs one token for each row, making a call costs more than its
matrix product, so these make fewer calls. In a training step on a CPU, they make fewer passes over the layer's output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from peft.tuners import lora

from trainers.compact.unmodified import has_hooks, is_plain_linear


def fast_decoding_forward(layer: lora.LoraLayer | torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Return a faster forward for `layer` during one call of `generate`, or None if it isn't a plain LoRA layer."""
    if not _is_unwrapped_lora_linear(layer):
        return None
    adapter = _plain_adapter_name(layer)
    if adapter is None:
        return None
    down = layer.lora_A[adapter].weight.T
    up = layer.lora_B[adapter].weight.T
    return partial(_decoding_forward, layer.base_layer, down, up, layer.scaling[adapter])


def use_fast_decoding_forwards(model: torch.nn.Module) -> None:
    """Give each plain LoRA layer the faster forward for good. The adapter must never be trained or switched again."""
    for layer in model.modules():
        forward = fast_decoding_forward(layer)
        if forward:
            vars(layer)["forward"] = forward


def fast_training_forward(layer: lora.LoraLayer, adds_in_place: bool = False) -> Callable[..., torch.Tensor] | None:
    """Return a faster forward for `layer` during training, or None if it isn't a plain LoRA layer.

    The inputs and the adapter's matrices must have the same dtype, as they do under autocast. With `adds_in_place`, the
    adapter's product is added to the base layer's output as it is computed, which takes more calls but less memory.
    """
    if not _is_unwrapped_lora_linear(layer):
        return None
    adapter = _plain_adapter_name(layer)
    if not adapter:
        return None
    if adds_in_place and not is_plain_linear(layer.base_layer):  # Something else might hold on to its output.
        return None
    add_adapter = _add_adapter_in_place if adds_in_place else _add_adapter
    return partial(_training_forward, add_adapter, layer, adapter, layer.lora_A[adapter], layer.lora_B[adapter])


def _is_unwrapped_lora_linear(layer: object) -> TypeGuard[lora.Linear]:
    """Return whether `layer` is exactly PEFT's LoRA `Linear`, and no other library has replaced its forward."""
    return type(layer) is lora.Linear and "forward" not in vars(layer)


def _plain_adapter_name(layer: lora.Linear) -> str | None:
    """Return the name of the layer's one active adapter if that adapter is just two matrices, and otherwise None."""
    if layer.lora_variant or layer.merged or layer.disable_adapters:  # DoRA is an example of a variant.
        return None
    adapter, *other_adapters = layer.active_adapters
    if other_adapters or adapter not in layer.lora_A:
        return None
    has_dropout = type(layer.lora_dropout[adapter]) is not torch.nn.Identity
    if layer.lora_bias[adapter] or has_dropout:
        return None
    if not (is_plain_linear(layer.lora_A[adapter]) and is_plain_linear(layer.lora_B[adapter])):
        return None
    return adapter


def _decoding_forward(
    base_layer: torch.nn.Module, down: torch.Tensor, up: torch.Tensor, scaling: float, inputs: torch.Tensor
) -> torch.Tensor:
    """Return `base_layer(inputs) + scaling * inputs @ down @ up`, with the sum taken in the adapter's precision.

    The adapter isn't merged into the base weight, because early in training its update is so small that rounding to
    half precision would lose most of it.
    """
    output = base_layer(inputs)
    low_rank = inputs.flatten(0, -2).to(down.dtype) @ down
    total = torch.addmm(output.flatten(0, -2).to(up.dtype), low_rank, up, alpha=scaling)
    return total.to(output.dtype).view_as(output)


def _training_forward(
    add_adapter: Callable[..., torch.Tensor],
    layer: lora.Linear,
    adapter: str,
    down: torch.nn.Linear,
    up: torch.nn.Linear,
    inputs: torch.Tensor,
    **kwargs: Any,
) -> torch.Tensor:
    """Return the LoRA layer's output, using the weights of `down` and `up` directly in place of calling the modules."""
    # PEFT's own forward handles all other cases, such as a reference pass, which disables or switches the adapter.
    if kwargs or layer.disable_adapters or layer.merged or layer.active_adapters != [adapter]:
        return lora.Linear.forward(layer, inputs, **kwargs)
    return add_adapter(layer.base_layer, down.weight, up.weight, layer.scaling[adapter], inputs)


def _add_adapter(
    base_layer: torch.nn.Module, down: torch.Tensor, up: torch.Tensor, scaling: float, inputs: torch.Tensor
) -> torch.Tensor:
    update = F.linear(F.linear(inputs, down), up)
    return base_layer(inputs).add(update, alpha=scaling)


def _add_adapter_in_place(
    base_layer: torch.nn.Module, down: torch.Tensor, up: torch.Tensor, scaling: float, inputs: torch.Tensor
) -> torch.Tensor:
    if has_hooks(base_layer):  # A hook that was added meanwhile must see the base layer's own output.
        return _add_adapter(base_layer, down, up, scaling, inputs)
    tokens = inputs.reshape(-1, inputs.shape[-1])  # Changing a view in place would make the backward pass copy it.
    output = base_layer(tokens)
    low_rank = F.linear(tokens, down) * scaling
    output.addmm_(low_rank, up.to(output.dtype).T)
    return output.view(*inputs.shape[:-1], -1)
