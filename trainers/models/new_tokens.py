"""Initialise the embeddings of tokens that are added to a model's vocabulary.

Many models have more embedding rows than tokens. Pythia has 50,304 rows for 50,277 tokens, so a chat template's markers
get rows that exist already, and nothing is resized. But pretraining has only ever pushed those rows away: their logits
lie 830 below those of real tokens, and each marker adds that much to the loss.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from peft import PeftModel
from transformers import PreTrainedModel


def reset_spare_rows(model: PreTrainedModel | PeftModel, known_tokens: int, all_tokens: int) -> None:
    """Set rows `known_tokens` up to `all_tokens` of the embeddings and the LM head to the mean of the rows before them.

    These are existing, unused rows that new tokens take. transformers does the same for the rows that it adds itself.
    A head's bias stays as it is, because an adapter stores the rows of its new tokens and not their bias.
    """
    if known_tokens >= all_tokens:
        return
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for matrix in _vocabulary_matrices(layer):
            with torch.no_grad(), _gathered(matrix):
                matrix[known_tokens:all_tokens] = matrix[:known_tokens].mean(0, dtype=torch.float32)


def _vocabulary_matrices(layer: torch.nn.Module | None) -> list[torch.Tensor]:
    """Return the weight of an embedding layer or LM head, and any copy of it that an adapter trains in full.

    LoRA's own matrices and quantized weights are not included.
    """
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
    """Return a context in which all of the matrix can be read and changed, even if DeepSpeed ZeRO-3 has sharded it."""
    is_sharded = hasattr(matrix, "ds_id")
    if not is_sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(matrix, modifier_rank=0)
