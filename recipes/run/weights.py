"""Check that a folder holds all of a saved model's weights."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open


def count_trained_values(model: torch.nn.Module) -> int:
    """Return the number of values in the model's trained parameters."""
    count = 0
    for name, parameter in model.named_parameters():
        is_in_reference_adapter = "ref" in name.split(".")  # TRL keeps the starting adapter under that name.
        if parameter.requires_grad and not is_in_reference_adapter:
            # Under ZeRO-3 a parameter is empty, and `ds_numel` holds its full size.
            count += getattr(parameter, "ds_numel", parameter.numel())
    return count


def weights_problem(folder: Path, at_least: int = 1) -> str | None:
    """Return what is wrong with the folder's weight files, or None if they open and hold `at_least` values in all."""
    saved_values = 0
    for path in folder.glob("*model*.safetensors"):
        try:
            saved_values += _count_values(path)
        except SafetensorError:
            return f"{path.name} is truncated"
    if not saved_values:
        return "the weights are missing"
    if saved_values < at_least:
        return f"only {saved_values:,} of {at_least:,} trained values were saved"
    return None


def _count_values(path: Path) -> int:
    """Return the number of values in all tensors of a safetensors file. Only its header is read."""
    with safe_open(path, "pt") as file:
        tensor_names = file.keys()
        return sum(math.prod(file.get_slice(name).get_shape()) for name in tensor_names)
