"""Give tokens that are added to a model's vocabulary a usable start.

Many models have more embedding rows than tokens. Pythia has 50,304 rows for 50,277 tokens, so a chat template's markers
get rows that exist already, and nothing is resized. But pretraining has only ever pushed those rows away: their logits
lie 830 below those of real tokens, and each marker adds that much to the loss.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from peft import PeftModel
from transformers import PreTrainedModel


def reset_spare_rows(model: PreTrainedModel | PeftModel, known_tokens: int, all_tokens: int) -> None:
    """Set the rows of the added tokens to the mean of the known ones, as transformers does for rows that it adds.

    A head's bias stays as it is, because an adapter stores the rows of its new tokens and not their bias.
    """
    if known_tokens >= all_tokens:
        return
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for matrix in _vocabulary_matrices(layer):
            with torch.no_grad(), _gathered(matrix):
                matrix[known_tokens:all_tokens] = matrix[:known_tokens].mean(0, dtype=torch.float32)


def _vocabulary_matrices(layer: torch.nn.Module | None) -> list[torch.Tensor]:
    """Return the layer's matrix, and any copy of it that an adapter trains in full."""
    if layer is None:
        return []
    return [
        module.weight
        for name, module in layer.named_modules()
        if isinstance(module, torch.nn.Embedding | torch.nn.Linear)
        and "lora_" not in name
        and module.weight.is_floating_point()
    ]


def _gathered(matrix: torch.Tensor) -> AbstractContextManager:
    """Return a block in which the matrix is whole, although DeepSpeed ZeRO-3 may have sharded it while loading."""
    if not hasattr(matrix, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(matrix, modifier_rank=0)
