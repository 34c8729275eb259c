"""Keep the weights of an adapter in float32."""

from collections.abc import Mapping

import torch
from peft import PeftModel
from transformers import Trainer


def keep_adapter_in_float32(trainer: Trainer, loaded_values: Mapping[torch.nn.Parameter, torch.Tensor]) -> None:
    """Convert an adapter's trainable parameters to float32, in a run with mixed precision.

    TRL casts QLoRA's adapters to half precision, and PEFT leaves a trained head in it. `loaded_values` has the values
    that a saved adapter had before that, and they replace the rounded ones.
    """
    is_mixed_precision = trainer.args.bf16 or trainer.args.fp16
    if not (isinstance(trainer.model, PeftModel) and is_mixed_precision):
        return
    if trainer.is_deepspeed_enabled:  # It keeps float32 copies itself.
        return
    for parameter in trainer.model.parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            value = loaded_values.get(parameter, parameter.data)
            parameter.data = value.to(parameter.device, torch.float32)
