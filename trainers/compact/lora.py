"""PEFT's sum in fewer calls, for where those cost more than their products: on a GPU, and for one token a row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora

from trainers.compact.unmodified import is_plain_linear


def for_decoding(layer: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    name = _plain_adapter(layer)
    if name is None:
        return None
    down, up = layer.lora_A[name].weight.T, layer.lora_B[name].weight.T
    return partial(_decoding_forward, layer.base_layer, down, up, layer.scaling[name])


def for_training(layer: Any) -> Callable[..., torch.Tensor] | None:
    """Under autocast, which gives all the factors one type."""
    name = _plain_adapter(layer)
    return partial(_training_forward, layer, name, layer.lora_A[name], layer.lora_B[name]) if name else None


def _plain_adapter(layer: Any) -> str | None:
    """The name of the one that is in use, if it is nothing but two matrices."""
    if type(layer) is not lora.Linear or "forward" in vars(layer):  # another library has wrapped it
        return None
    if layer.lora_variant or layer.merged or layer.disable_adapters:
        return None
    name, *others = layer.active_adapters
    if others or name not in layer.lora_A:
        return None
    if layer.lora_bias[name] or type(layer.lora_dropout[name]) is not torch.nn.Identity:
        return None
    if not (is_plain_linear(layer.lora_A[name]) and is_plain_linear(layer.lora_B[name])):
        return None
    return name


def _decoding_forward(
    base: torch.nn.Module, down: torch.Tensor, up: torch.Tensor, scaling: float, inputs: torch.Tensor
) -> torch.Tensor:
    """The adapter isn't merged: rounding to half precision would lose most of a young one."""
    output = base(inputs)
    low_rank = inputs.flatten(0, -2).to(down.dtype) @ down
    total = torch.addmm(output.flatten(0, -2).to(up.dtype), low_rank, up, alpha=scaling)
    return total.to(output.dtype).view_as(output)


def _training_forward(
    layer: lora.Linear, name: str, down: torch.nn.Linear, up: torch.nn.Linear, inputs: torch.Tensor, **kwargs: Any
) -> torch.Tensor:
    if kwargs or layer.disable_adapters or layer.merged or layer.active_adapters != [name]:  # as for a reference
        return lora.Linear.forward(layer, inputs, **kwargs)
    return layer.base_layer(inputs).add(F.linear(F.linear(inputs, down.weight), up.weight), alpha=layer.scaling[name])
