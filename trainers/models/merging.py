"""Merge an adapter into its base model, check that the outputs stay the same, and save the result."""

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
from trainers.runtime.permissions import follow_umask

# The outputs on this text are compared before and after merging.
_PROBE_TEXT = "A train leaves at 9 and arrives at 11. How long is the journey? It takes 11 - 9 = 2 hours."

# The largest relative difference between those outputs that rounding explains.
_TOLERANCE = 2e-3
_QUANTIZED_TOLERANCE = 0.15  # Quantized layers compute in half precision, or round their inputs too.


def write_merged(
    source: ModelSource, folder: Path, trained_with: ModelConfig, keep: Sequence[str], dtype: str = "float32"
) -> str:
    """Merge the adapter `source` into its base, and save the result in `folder` as a standalone model.

    `keep` names files of the adapter's to copy too. The return value is a sentence for the user, which says how much
    the saved model's outputs differ from the adapter's.

    An adapter learns to suit the rounded weights that it was trained on. So the base is loaded with the dtype and the
    quantization of `trained_with`. A quantized base is dequantized for the merge, and is not quantized again.
    """
    if source.adapter is None:
        raise Refusal(f"{source.name} is already a full model, so there is no adapter to merge.")
    tokenizer, _ = load_tokenizer(source)
    is_quantized = trained_with.load_in_4bit or trained_with.load_in_8bit
    options = dataclasses.replace(trained_with, use_peft=True, attn_implementation=None)
    model = load_model(source, options, tokenizer, head=source.head, device=torch.device("cpu")).eval()
    probe_ids = torch.tensor([tokenizer.encode(_PROBE_TEXT)[: source.positions]])

    with torch.no_grad():
        if is_quantized:
            expected = _logits(model, probe_ids)
            model = _dequantized_copy(model, source, options, tokenizer)
        else:
            expected = _logits(model.float(), probe_ids)
        merged = merge_adapter(model)
        tolerance = _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE
        _check_merged_outputs(_logits(merged, probe_ids), expected, tolerance, source.name)

        merged = merged.to(getattr(torch, dtype))
        largest_difference = float((_logits(merged, probe_ids) - expected).abs().max())
    save_standalone(merged, tokenizer, source, folder, keep)

    outputs = "logits" if source.head is LM_HEAD else "scores"
    largest_output = float(expected.abs().max())
    return (
        f"On a probe text, the {outputs} of the merged model and of the adapter differ by at most "
        f"{largest_difference:.2g} (the {outputs} themselves reach {largest_output:.3g})."
    )


def save_standalone(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, source: ModelSource, folder: Path, keep: Sequence[str]
) -> None:
    """Save a model with its tokenizer and any processor, and copy those files of `source` that `keep` names."""
    model.save_pretrained(folder)
    follow_umask(folder)
    tokenizer.save_pretrained(folder)
    make_portable(folder, tokenizer)
    copy_processor(source, folder)
    for filename in keep:
        path = source.file(filename)
        if path:
            shutil.copyfile(path, folder / Path(path).name)


def _logits(model: PreTrainedModel, input_ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=input_ids).logits.float()


def _dequantized_copy(
    quantized: PeftModel, source: ModelSource, options: ModelConfig, tokenizer: PreTrainedTokenizerBase
) -> PeftModel:
    """Load the adapted model again in float32, and give its layers the rounded values of the quantized weights."""
    unquantized_options = dataclasses.replace(options, load_in_4bit=False, load_in_8bit=False)
    model = load_model(source, unquantized_options, tokenizer, head=source.head).float().eval()
    for name, module in quantized.named_modules():
        # PEFT's LoRA layers for bitsandbytes have the same class names, so the class's module is checked too.
        layer_class = type(module)
        if layer_class.__name__ in ("Linear4bit", "Linear8bitLt") and "bitsandbytes" in layer_class.__module__:
            model.get_submodule(name).weight.copy_(dequantize_module_weight(module))
    return model


def _check_merged_outputs(merged: torch.Tensor, expected: torch.Tensor, tolerance: float, adapter_name: str) -> None:
    """Raise `RunFailure` if the merged model's outputs differ from the adapter's by more than a relative tolerance."""
    relative_error = float((merged - expected).norm() / expected.norm().clamp(min=1))
    is_close = relative_error <= tolerance  # This is also false for NaN.
    if not is_close:
        raise RunFailure(
            f"The merged model's outputs differ from the adapter's by {relative_error:.1%}, which is more than "
            f"rounding can explain, so the merged model was not saved. Use the adapter in {adapter_name} without "
            "merging it."
        )
