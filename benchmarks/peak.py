"""Compare a training step on a CPU with the time that its matrix products alone would take at that CPU's best rate."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from trl.trainer.utils import pad

from trainers.compact.cpu_linear import linear
from trainers.compact.inputs import IGNORED_LABEL
from trainers.compact.layout import find_layout
from trainers.compact.support import head_sizes

MATRIX_SIZE = 2048
TIMED_PRODUCTS = 20


def peak_operations_per_second(dtype: torch.dtype) -> float:
    """Return the median rate of a product of two large square matrices, with the kernel that the fast path uses."""
    left = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=dtype)
    right = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=dtype)
    seconds = []
    for _ in range(TIMED_PRODUCTS):
        start = time.perf_counter()
        linear(left, right)
        seconds.append(time.perf_counter() - start)
    return 2 * MATRIX_SIZE**3 / statistics.median(seconds)


def operations_in_step(model: PreTrainedModel, records: Sequence[dict[str, Any]]) -> int:
    """Return the multiplications and additions that a step of sft or clm needs for these records.

    Padding, repeated prefixes, masked attention scores and anything that is computed twice don't count.
    """
    input_ids = pad([torch.tensor(record["input_ids"]) for record in records], padding_value=-1)
    positions = find_layout(input_ids, input_ids >= 0).position_ids
    labels = sum(label != IGNORED_LABEL for record in records for label in record["labels"][1:])

    head = model.get_output_embeddings()
    operations = labels * _operations_per_token(head.weight)
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and weight is not head.weight and "embed" not in name:
            operations += positions.numel() * _operations_per_token(weight)

    # Attention has two products in the forward pass and four in the backward pass, for each key that a query sees.
    config = model.config.get_text_config()
    head_size, _ = head_sizes(config)
    visible_keys = int((positions + 1).sum())
    return operations + 6 * 2 * visible_keys * head_size * config.num_attention_heads * config.num_hidden_layers


def _operations_per_token(weight: torch.Tensor) -> int:
    """A matrix is used once forward, once for its input's gradient, and if it is trained once for its own gradient."""
    products = 3 if weight.requires_grad else 2
    return products * 2 * weight.numel()
