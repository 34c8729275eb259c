"""Compute float32 matrix products with oneDNN, on a CPU that has AVX-512.

PyTorch uses MKL for those by default, which is half as fast on an AMD EPYC. Only the rounding differs. In half
precision, PyTorch uses oneDNN by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch.autograd.function import FunctionCtx, once_differentiable

from trainers.compact.unmodified import is_plain_linear

_HAS_KERNELS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# For smaller products than these, the call takes longer than it saves.
_FEWEST_WEIGHTS = 1 << 16
_FEWEST_MULTIPLICATIONS = 1 << 21


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `F.linear(inputs, weight, bias)`, which oneDNN computes, with its gradients, where that is faster."""
    if not (_suits_onednn(weight) and _suits_onednn(inputs) and weight.numel() >= _FEWEST_WEIGHTS):
        return F.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        return _product(inputs, weight, bias)
    return _OneDnnLinear.apply(inputs, weight, bias)


def bmm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `torch.bmm(left, right)` without gradients, which oneDNN computes where that is faster."""
    multiplications = left.shape[1] * left.shape[2] * right.shape[2]
    if not _suits_onednn(left) or multiplications < _FEWEST_MULTIPLICATIONS:
        return torch.bmm(left, right)
    return torch.stack([_product(one_left, one_right.T) for one_left, one_right in zip(left, right, strict=True)])


def faster_forwards(model: torch.nn.Module) -> dict[torch.nn.Module, Callable[..., torch.Tensor]]:
    """Return a forward that uses oneDNN for each of the model's linear layers that is unmodified and gains from it."""
    forwards: dict[torch.nn.Module, Callable[..., torch.Tensor]] = {}
    for layer in model.modules():
        if type(layer) is not torch.nn.Linear or "forward" in vars(layer):
            continue
        if _suits_onednn(layer.weight) and layer.weight.numel() >= _FEWEST_WEIGHTS and is_plain_linear(layer):
            forwards[layer] = partial(_layer_forward, layer)
    return forwards


@contextmanager
def faster_linear_layers(model: torch.nn.Module) -> Iterator[None]:
    """Give the model's linear layers their `faster_forwards` inside the block."""
    forwards = faster_forwards(model) if _suits_onednn(next(model.parameters())) else {}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)


def _suits_onednn(tensor: torch.Tensor) -> bool:
    is_plain_tensor = type(tensor) in (torch.Tensor, torch.nn.Parameter)  # It is not sharded or quantized.
    is_float32_on_cpu = tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _HAS_KERNELS and is_plain_tensor and is_float32_on_cpu and tensor.numel() > 0


def _layer_forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `inputs @ weight.T + bias`, from the oneDNN operator that torch.compile uses for linear layers."""
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()  # With gaps, oneDNN would use a very slow kernel.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight if is_dense else weight.contiguous(), bias, "none", [], "")


class _AutogradContext(FunctionCtx):
    """Declares, for type checkers, what `_OneDnnLinear` reads from its context."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[torch.Tensor, ...]


class _OneDnnLinear(torch.autograd.Function):
    """Adds a backward pass to oneDNN's operator, which has none."""

    @staticmethod
    def forward(
        ctx: _AutogradContext, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if weight.requires_grad:
            ctx.save_for_backward(weight, inputs)
        else:
            ctx.save_for_backward(weight)
        return _product(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: _AutogradContext, output_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, *saved_inputs = ctx.saved_tensors
        needs_inputs_grad, trains_weight, trains_bias = ctx.needs_input_grad
        grad_by_token = output_grad.reshape(-1, weight.shape[0])

        inputs_grad = _product(output_grad, weight.T) if needs_inputs_grad else None
        weight_grad = None
        if trains_weight:
            inputs_by_token = saved_inputs[0].reshape(-1, weight.shape[1])
            weight_grad = _product(grad_by_token.T, inputs_by_token.T)
        bias_grad = grad_by_token.sum(0) if trains_bias else None
        return inputs_grad, weight_grad, bias_grad
