"""Run large float32 linear layers with oneDNN, on a CPU that has AVX-512.

PyTorch uses MKL for those by default, which is half as fast on an AMD EPYC. Only the rounding differs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_FEWEST_WEIGHTS = 1 << 16  # For a smaller layer, converting the input takes longer than it saves.
# oneDNN compiles and keeps a kernel for each shape, so the number of tokens is rounded up to a multiple of this.
_TOKEN_MULTIPLE = 16


def faster_linear_layers(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a context for a forward pass without gradients. It changes nothing on other hardware or precisions."""
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_float32_on_cpu = device.type == "cpu" and dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _OneDnnLinear() if has_kernels and is_float32_on_cpu else nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.linear and not kwargs:
            return _linear(*args)
        return function(*args, **(kwargs or {}))


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `F.linear` with oneDNN, or in the usual way if the layer or the input is too small to gain from that."""
    is_plain_weight = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.dtype == torch.float32
    tokens = inputs.reshape(-1, inputs.shape[-1])
    if not is_plain_weight or weight.numel() < _FEWEST_WEIGHTS or len(tokens) < _TOKEN_MULTIPLE:
        return F.linear(inputs, weight, bias)

    padded = F.pad(tokens, (0, 0, 0, -len(tokens) % _TOKEN_MULTIPLE))
    outputs = F.linear(padded.to_mkldnn(), weight, bias).to_dense()
    return outputs[: len(tokens)].unflatten(0, inputs.shape[:-1])
