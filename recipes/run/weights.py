"""Whether a folder holds a model's weights, and holds them whole."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open


def trained_size(model: torch.nn.Module) -> int:
    """The number of values that are trained. Under ZeRO-3 a parameter is empty, and keeps its size aside."""
    trained = [p for name, p in model.named_parameters() if p.requires_grad and "ref" not in name.split(".")]
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in trained)


def weights_problem(folder: Path, at_least: int = 1) -> str | None:
    size = 0
    for path in folder.glob("*model*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                size += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except SafetensorError:
            return f"{path.name} is cut short"
    if not size:
        return "the weights are missing"
    return None if size >= at_least else f"only {size:,} of {at_least:,} trained values were saved"
