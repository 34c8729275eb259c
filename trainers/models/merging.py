"""Fold an adapter into its base, and measure what that changed."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import PeftModel
from peft.utils.integrations import dequantize_module_weight
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import ModelConfig

from trainers.models.adapters import merge_adapter
from trainers.models.heads import LM_HEAD
from trainers.models.loading import load_model
from trainers.models.portable import make_portable
from trainers.models.source import ModelSource
from trainers.models.tokenizer import load_tokenizer
from trainers.models.towers import copy_processor
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.modes import follow_umask

_ROUNDING, _QUANTIZED_ROUNDING = 2e-3, 0.15  # quantized layers compute in half precision, or round their inputs too
_PROBE = "A train leaves at 9 and arrives at 11. How long is the journey? It takes 11 - 9 = 2 hours."


def write_merged(
    source: ModelSource, folder: Path, trained_with: ModelConfig, keep: Sequence[str], dtype: str = "float32"
) -> str:
    """Save a standalone model, with the adapter's files `keep`. Returns how far its outputs are from the adapter's.

    An adapter learns to suit the rounded weights that it was trained on. So the base is loaded as it was then, and a
    quantized one is expanded and not quantized again.
    """
    if source.adapter is None:
        raise Refusal(f"{source.name} is a whole model already: there is no adapter to merge.")
    tokenizer, _ = load_tokenizer(source)
    is_quantized = trained_with.load_in_4bit or trained_with.load_in_8bit
    options = dataclasses.replace(trained_with, use_peft=True, attn_implementation=None)
    model = load_model(source, options, tokenizer, head=source.head, device=torch.device("cpu")).eval()
    ids = torch.tensor([tokenizer.encode(_PROBE)[: source.positions]])
    with torch.no_grad():
        expected = _outputs(model if is_quantized else model.float(), ids)
        if is_quantized:
            full = dataclasses.replace(options, load_in_4bit=False, load_in_8bit=False)
            quantized, model = model, load_model(source, full, tokenizer, head=source.head).float().eval()
            _copy_expanded(quantized, model)
        merged = merge_adapter(model)
        error = float((_outputs(merged, ids) - expected).norm() / expected.norm().clamp(min=1))
        if not error <= (_QUANTIZED_ROUNDING if is_quantized else _ROUNDING):
            raise RunFailure(
                f"Merged, the model's outputs differ from the adapter's by {error:.1%}, which is more than rounding, "
                f"so nothing was written. Use the adapter in {source.name} as it is."
            )
        merged = merged.to(getattr(torch, dtype))
        difference = float((_outputs(merged, ids) - expected).abs().max())
    save_standalone(merged, tokenizer, source, folder, keep)
    outputs = "logits" if source.head is LM_HEAD else "score"
    return (
        f"On a probe text its {outputs} and the adapter's differ by at most "
        f"{difference:.2g} (the largest is {float(expected.abs().max()):.3g})."
    )


def save_standalone(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, source: ModelSource, folder: Path, keep: Sequence[str]
) -> None:
    model.save_pretrained(folder)
    follow_umask(folder)
    tokenizer.save_pretrained(folder)
    make_portable(folder, tokenizer)
    copy_processor(source, folder)
    for kept in filter(None, map(source.file, keep)):
        shutil.copyfile(kept, folder / Path(kept).name)


def _outputs(model: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids).logits.float()


def _copy_expanded(quantized: PeftModel, full: PeftModel) -> None:
    for name, module in quantized.named_modules():
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt") and "bitsandbytes" in type(module).__module__:
            full.get_submodule(name).weight.copy_(dequantize_module_weight(module))
