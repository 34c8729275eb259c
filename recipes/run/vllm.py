"""What TRL's use of vLLM leaves out: which models it can take, where it finds them, and how much room it needs."""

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


def is_colocated(args: TrainingArguments) -> bool:
    return getattr(args, "use_vllm", False) and args.vllm_mode == "colocate"


def refuse_unfit_for_vllm(settings: Settings, models: Models) -> None:
    """vLLM loads the base model, and then takes the trained weights under the names and in the shapes that it has."""
    if not getattr(settings.training, "use_vllm", False):
        return
    source, options = models.source, settings.model
    trains_tokens = models.new_token_ids or getattr(source.adapter, "trainable_token_indices", None)
    if len(models.tokenizer) > source.vocab_size or (options.use_peft and trains_tokens):
        remedy = f"Merge it first, with `recipes merge {source.name}`, and train the result"
        if not source.adapter:
            remedy = "Teach it those with `recipes sft --merge_adapter` first, and train the merged model"
        raise Refusal(f"vLLM can't take the tokens that are added to {source.name} or trained beside it. {remedy}.")
    if options.load_in_8bit and is_colocated(settings.training):
        raise Refusal("vLLM can't take a model in 8 bits. Use --load_in_4bit, or leave --use_vllm out.")


def with_vllm_length(settings: Settings, data: Data) -> Settings:
    """By default it must have room for the model's whole context, which may take more than the GPU has."""
    args, format = settings.training, data.main.format
    if not is_colocated(args) or "vllm_max_model_length" in settings.given:
        return settings
    length = format.max_length
    if data.main.size is not None and not getattr(settings.own, "environment", None):  # then all prompts are known
        longest = max(max(split.counts.lengths) for split in (data.train, data.eval) if split)
        length = longest + args.max_completion_length + 1
    return settings.with_chosen(vllm_max_model_length=min(length, format.token_limit) if length else None)


def reserved_bytes(args: TrainingArguments) -> float:
    """vLLM takes a share of the whole GPU."""
    if not is_colocated(args):
        return 0
    is_gpu = args.device.type == "cuda"
    return args.vllm_gpu_memory_utilization * (
        torch.cuda.mem_get_info(args.device)[1] if is_gpu else available_bytes(args.device)
    )


@contextmanager
def loading_into_vllm(job: Job) -> Iterator[None]:
    """TRL gives it the model's name alone, without the revision and the cache. The downloaded folder stands for all."""
    if not is_colocated(job.settings.training):
        yield
        return
    from trl.generation import vllm_generation

    def engine(**arguments: Any) -> Any:
        return stock(**arguments | {"model": str(Path(str(job.models.source.base_file("config.json"))).parent)})

    stock, vllm_generation.LLM = vllm_generation.LLM, engine
    # TRL also reads the config by that name, to see whether the checkpoint is quantized.
    auto_config = vllm_generation.AutoConfig
    vllm_generation.AutoConfig = SimpleNamespace(from_pretrained=lambda *_, **__: job.models.source.config)
    try:
        yield
    finally:
        vllm_generation.LLM = stock
        vllm_generation.AutoConfig = auto_config
