"""Refuse what FSDP or DeepSpeed can't do, and name the nearest thing that it can."""

from peft import PeftConfig

from recipes.config.settings import Settings
from recipes.core.models import Models
from trainers.models.heads import LM_HEAD
from trainers.models.source import ModelSource
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.memory import has_shardable_storage
from trainers.runtime.sharding import sharding_of


def refuse_unshardable(
    settings: Settings, models: Models, adapter: PeftConfig | None, frozen: list[ModelSource]
) -> None:
    """`adapter` is the one that the run trains."""
    sharding, options = sharding_of(settings.training), settings.model
    name = sharding.name
    if sharding.backend and sharding.stage < 3 and not settings.training.do_train:
        raise Refusal(f"{name} shards only what training needs, and can't just evaluate. Use ddp.yaml or zero3.yaml.")
    if sharding.stage < 3:
        return
    if options.load_in_8bit or (options.load_in_4bit and sharding.backend == "DeepSpeed"):
        raise Refusal(
            f"{name} can't shard {8 if options.load_in_8bit else 4}-bit weights. Use fsdp2_qlora.yaml with "
            "--load_in_4bit --bnb_4bit_quant_storage bfloat16, or leave them whole with zero2.yaml or ddp.yaml."
        )
    if options.load_in_4bit and not has_shardable_storage(options):
        notice("every process holds all 4-bit weights; --bnb_4bit_quant_storage bfloat16 lets FSDP shard them")
    # PEFT writes such tokens into a copy of the whole embedding matrix at each use, which no process has here.
    for source in filter(None, [models.source if adapter else None, *frozen]):
        if getattr(source.adapter, "trainable_token_indices", None):
            raise Refusal(
                f"{name} can't shard the adapter {source.name}, which has a template's new tokens. Merge it first "
                "with `recipes merge`, or use zero2.yaml or ddp.yaml."
            )
    layers = [layer.rpartition(".")[2] for layer in getattr(adapter, "trainable_token_indices", None) or ()]
    if layers:
        if models.head is LM_HEAD and len(layers) == 1:  # a tied head
            layers.append("lm_head")
        raise Refusal(
            f"{name} can't train only a template's new tokens beside LoRA. Train those layers whole with "
            f"--lora_modules_to_save {' '.join(layers)}, or use zero2.yaml or ddp.yaml."
        )
