"""Refuse what FSDP or DeepSpeed can't do, and name the nearest setup that works.

The messages name the accelerate configs that `recipes launch` lists, such as zero2.yaml.
"""

from peft import PeftConfig

from recipes.config.settings import Settings
from recipes.core.models import Models
from trainers.models.heads import LM_HEAD
from trainers.models.source import ModelSource
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.memory import has_shardable_storage
from trainers.runtime.sharding import Sharding, sharding_of

_STAGE_THAT_SHARDS_WEIGHTS = 3  # ZeRO's lower stages shard only the optimizer's state and the gradients.


def refuse_unshardable(
    settings: Settings, models: Models, adapter: PeftConfig | None, frozen: list[ModelSource]
) -> None:
    """Refuse a job that can't work with the launcher's sharding. `adapter` is the config of the adapter it trains."""
    sharding = sharding_of(settings.training)
    if sharding.stage < _STAGE_THAT_SHARDS_WEIGHTS:
        if sharding.backend and not settings.training.do_train:
            raise Refusal(
                f"{sharding.name} shards only what training needs, so it can't be used for a run that only evaluates. "
                "Use ddp.yaml or zero3.yaml."
            )
        return

    _check_quantization(settings, sharding)
    # To train single tokens, PEFT writes them into a copy of the whole embedding matrix in each forward pass. No
    # process has that matrix while the weights are sharded.
    saved_models = [models.source, *frozen] if adapter else frozen
    _refuse_saved_adapters_with_tokens(saved_models, sharding)
    _refuse_training_single_tokens(adapter, models, sharding)


def _check_quantization(settings: Settings, sharding: Sharding) -> None:
    """Refuse quantized weights that can't be sharded, and warn if FSDP would leave 4-bit weights unsharded."""
    options = settings.model
    if options.load_in_8bit or (options.load_in_4bit and sharding.backend == "DeepSpeed"):
        bits = 8 if options.load_in_8bit else 4
        raise Refusal(
            f"{sharding.name} can't shard {bits}-bit weights. Use fsdp2_qlora.yaml with --load_in_4bit "
            "--bnb_4bit_quant_storage bfloat16, or leave the weights unsharded with zero2.yaml or ddp.yaml."
        )
    if options.load_in_4bit and not has_shardable_storage(options):
        notice(
            "Every process holds all of the 4-bit weights. Continuing anyway. To let FSDP shard the weights, pass "
            "--bnb_4bit_quant_storage bfloat16."
        )


def _refuse_saved_adapters_with_tokens(sources: list[ModelSource], sharding: Sharding) -> None:
    """Refuse to shard any of these models that is an adapter with trained embeddings for single tokens."""
    for source in sources:
        if getattr(source.adapter, "trainable_token_indices", None):
            raise Refusal(
                f"{sharding.name} can't shard the adapter {source.name}, because it holds the embeddings of a chat "
                "template's new tokens. Merge it first with `recipes merge`, pass --use_peft false to train all "
                "weights, or use zero2.yaml or ddp.yaml."
            )


def _refuse_training_single_tokens(adapter: PeftConfig | None, models: Models, sharding: Sharding) -> None:
    """Refuse to shard a model if the adapter that the run trains includes the embeddings of single tokens."""
    token_ids_by_layer = getattr(adapter, "trainable_token_indices", None)
    if not token_ids_by_layer:
        return
    layer_names = [path.rpartition(".")[2] for path in token_ids_by_layer]
    has_tied_head = models.head is LM_HEAD and len(layer_names) == 1  # Only the embeddings are listed in that case.
    if has_tied_head:
        layer_names.append("lm_head")
    raise Refusal(
        f"{sharding.name} can't train only the embeddings of a chat template's new tokens along with LoRA. Train those "
        f"layers in full with --lora_modules_to_save {' '.join(layer_names)}, or use zero2.yaml or ddp.yaml."
    )
