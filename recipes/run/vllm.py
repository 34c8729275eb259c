"""Prepare for --use_vllm: check that vLLM can take the model, point it to the right files, and plan its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import TrainingArguments

from recipes.config.settings import Settings
from recipes.core.job import Job
from recipes.core.models import Models
from recipes.data.load import Data
from trainers.runtime.errors import Refusal
from trainers.runtime.memory import available_bytes


def refuse_unfit_for_vllm(settings: Settings, models: Models) -> None:
    """Refuse a model whose trained weights can't be copied into vLLM.

    vLLM loads the base model itself, and then accepts only weights that have the base model's names and shapes.
    """
    if not _uses_vllm(settings.training):
        return
    source = models.source
    has_larger_vocabulary = len(models.tokenizer) > source.vocab_size
    has_trained_tokens = models.new_token_ids or getattr(source.adapter, "trainable_token_indices", None)
    if has_larger_vocabulary or (settings.model.use_peft and has_trained_tokens):
        if source.adapter:
            remedy = f"Merge the adapter first, with `recipes merge {source.name}`, and train the merged model."
        else:
            remedy = "Train those tokens first, with `recipes sft --merge_adapter`, and then use the merged model."
        raise Refusal(
            f"vLLM can't load the tokens that are added to {source.name}, or that are trained along with an adapter. "
            f"{remedy}"
        )
    if settings.model.load_in_8bit and _is_colocated(settings.training):
        raise Refusal("vLLM can't use a model that is loaded in 8 bits. Use --load_in_4bit, or remove --use_vllm.")


def with_vllm_length(settings: Settings, data: Data) -> Settings:
    """Return the settings with --vllm_max_model_length set to the longest sequence of the run, unless it is given.

    By default, vLLM needs room for the model's whole context length, which may take more memory than the GPU has.
    """
    args = settings.training
    if not _is_colocated(args) or "vllm_max_model_length" in settings.given:
        return settings

    format = data.main.format
    is_streamed = data.main.size is None
    has_environment = getattr(settings.own, "environment", None)
    if is_streamed or has_environment:  # The prompts are not all known in advance.
        length = format.max_length
    else:
        longest_prompt = max(max(split.counts.lengths) for split in (data.train, data.eval) if split)
        length = longest_prompt + args.max_completion_length + 1
    return settings.with_chosen(vllm_max_model_length=min(length, format.token_limit) if length else None)


def vllm_reserved_bytes(args: TrainingArguments) -> float:
    """Return the memory that vLLM takes on the training device, which is a fixed share of the device's total."""
    if not _is_colocated(args):
        return 0
    if args.device.type == "cuda":
        _, total_bytes = torch.cuda.mem_get_info(args.device)
        return args.vllm_gpu_memory_utilization * total_bytes
    return args.vllm_gpu_memory_utilization * available_bytes(args.device)


@contextmanager
def loading_into_vllm(job: Job) -> Iterator[None]:
    """Within this block, make TRL start vLLM from the folder that holds the job's base model.

    TRL passes only the model's name, so vLLM would ignore --model_revision and --cache_dir.
    """
    if not _is_colocated(job.settings.training):
        yield
        return
    from trl.generation import vllm_generation

    source = job.models.source
    original_llm = vllm_generation.LLM
    original_auto_config = vllm_generation.AutoConfig

    def llm_from_folder(**arguments: Any) -> object:
        model_folder = Path(str(source.base_file("config.json"))).parent
        return original_llm(**arguments | {"model": str(model_folder)})

    vllm_generation.LLM = llm_from_folder
    # TRL also looks up the config by the model's name, to see whether the weights are quantized.
    vllm_generation.AutoConfig = SimpleNamespace(from_pretrained=lambda *_, **__: source.config)
    try:
        yield
    finally:
        vllm_generation.LLM = original_llm
        vllm_generation.AutoConfig = original_auto_config


def _uses_vllm(args: TrainingArguments) -> bool:
    return getattr(args, "use_vllm", False)  # Only the configs of trainers that sample answers have this setting.


def _is_colocated(args: TrainingArguments) -> bool:
    """Return whether vLLM runs inside the training processes, and not as a separate server."""
    return _uses_vllm(args) and args.vllm_mode == "colocate"
