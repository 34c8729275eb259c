"""Use torch.compile on the fast path: compile each decoder layer by itself, for flat rows of any length."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

T = TypeVar("T")

# A layer needs a graph for each combination of: gradients on or off, the adapter on or off, tokens shared or not, and
# the layer's type.
_MIN_RECOMPILE_LIMIT = 64


def compile_decoder_layers(backbone: PreTrainedModel, **compile_options: Any) -> None:
    """Replace each decoder layer's forward with one that runs compiled on a flat row, and as before on other inputs."""
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MIN_RECOMPILE_LIMIT)
    for layer in decoder_layers(backbone):
        compiled = torch.compile(layer.forward, **compile_options)
        layer.forward = partial(_layer_forward, layer.forward, compiled)


def decoder_layers(backbone: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the model's decoder layers, which in transformers all have one base class."""
    return [layer for layer in backbone.modules() if isinstance(layer, GradientCheckpointingLayer)]


def _layer_forward(original: Callable[..., T], compiled: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Run a decoder layer's compiled forward if its input is a flat row, and otherwise its original forward."""
    layout = kwargs.get("compact_layout")
    if layout is None:
        return original(*args, **kwargs)

    # The compiler is told which sizes vary between batches. Finding that out itself would cost a compilation for each.
    position_embeddings = kwargs.get("position_embeddings") or ()
    for value in (*args, kwargs.get("position_ids"), *position_embeddings):
        if torch.is_tensor(value) and value.shape[:2] == layout.input_ids.shape:
            torch._dynamo.maybe_mark_dynamic(value, 1)
    for indices in (layout.key_indices, layout.query_offsets, layout.key_offsets):
        torch._dynamo.maybe_mark_dynamic(indices, 0)
    return compiled(*args, **kwargs)
