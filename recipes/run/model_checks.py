"""Fit a job to its model as that was published, before any weights load."""

import copy
import difflib
import inspect
from collections.abc import Iterable
from dataclasses import replace

import torch
from peft import PeftConfig, get_peft_model
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from recipes.config.settings import Settings
from recipes.core.models import FrozenModel, Models
from recipes.data.formats.base import Format
from recipes.data.load import Data
from trainers.compact.support import stateful_layers
from trainers.models.adapters import lora_config
from trainers.models.generation_config import read_generation_config
from trainers.models.heads import LM_HEAD
from trainers.models.untrained import untrained_markers
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.sharding import is_sharded, sharding_of, zero3_init_disabled


def refuse_unpackable(settings: Settings, format: Format, skeleton: PreTrainedModel) -> None:
    if not format.uses_packing:
        return
    kind = skeleton.config.model_type
    if "position_ids" not in inspect.signature(skeleton.forward).parameters or getattr(skeleton.config, "alibi", False):
        raise Refusal(f"A {kind} model can't keep packed examples apart. Leave packing out.")
    layers = stateful_layers(skeleton)
    if layers and settings.training.device.type != "cuda":
        raise Refusal(
            f"A {kind} model's {', '.join(layers)} layers keep packed examples apart only with their CUDA kernels. "
            "Leave --packing, --eval_packing and --padding_free out."
        )


def refuse_unfit_for_images(settings: Settings, models: Models, data: Data) -> None:
    if not data.has_images:
        if settings.data.processor_kwargs or not settings.model.freeze_vision_tower:
            flag = "--processor_kwargs" if settings.data.processor_kwargs else "--freeze_vision_tower false"
            raise Refusal(f"{flag} has no effect: no row has an image. Leave it out.")
        return
    if settings.run.compact == "on":
        raise Refusal("--compact on can't be exact for rows with images. Use --compact auto.")
    if is_sharded(settings.training):
        raise Refusal("Rows with images can't be trained under FSDP or DeepSpeed. Launch with DDP, and --use_peft.")
    adapter = models.source.file("adapter_model.safetensors") if settings.model.use_peft else None
    layers = safe_open(adapter, "pt").keys() if adapter else ()
    if any(f".{tower}." in layer for tower in models.towers for layer in layers):
        raise Refusal(
            f"The adapter {models.source.name} has layers in the vision tower. To train those too, pass "
            "--freeze_vision_tower false. To keep them as they are, merge it first: `recipes merge`."
        )
    processor, is_flash = data.main.format.processor, "flash" in (settings.model.attn_implementation or "")
    if processor and is_flash and "token_type_ids" in processor.stock.model_input_names:
        raise Refusal("Flash attention doesn't let this model's image tokens see each other. Use sdpa.")


def refuse_unexpected_weights(settings: Settings, models: Models, frozen: Iterable[FrozenModel]) -> None:
    """Refuse a run.yaml whose model names now lead to other weights, as when a link or a hub model has changed."""
    expected = settings.run.expected_weights
    if not expected or settings.saved_settings:  # resuming compares the whole identity
        return
    sources = {"model": models.source} | {f"{model.role} model": model.source for model in frozen}
    for role, source in sources.items():
        if source is None or role not in expected or source.identity() == expected[role]:
            continue
        _, is_on_hub, commit = expected[role].rpartition(" + ")[2].partition("@")
        remedy = "Name a folder that has those weights"
        if is_on_hub and role == "model":
            remedy = f"To start from those, pass --model_revision {commit}"
        raise Refusal(
            f"The {role}, {source.name}, doesn't have the weights that the config's run began from. {remedy}. To use "
            "the model as it is now, name it again on the command line, or remove expected_weights from the config."
        )


def try_generation_config(models: Models) -> None:
    """Most contradictions in it are only left out. For the others, transformers refuses the whole model."""
    if models.head is LM_HEAD:
        read_generation_config(models.source)


def try_new_adapter(config: PeftConfig, skeleton: PreTrainedModel) -> None:
    """PEFT would find fault only once the weights have loaded, and passes over a misspelt layer beside right ones."""
    layers = [f".{name}" for name, _ in skeleton.named_modules()]
    for target in config.target_modules if isinstance(config.target_modules, set | list) else ():
        if not any(layer.endswith(f".{target}") for layer in layers) and not _names_experts(target, skeleton):
            nearest = difflib.get_close_matches(target, {layer.rpartition(".")[2] for layer in layers}, 1, 0)[0]
            raise Refusal(f"--lora_target_modules: the model has no layer {target}. Did you mean {nearest}?")
    try:
        with torch.device("meta"), zero3_init_disabled():
            get_peft_model(copy.deepcopy(skeleton), replace(copy.deepcopy(config), trainable_token_indices=None))
    except ValueError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        remedy = "Leave --lora_dropout out" if "dropout" in reason else "Change the LoRA settings"
        raise Refusal(f"PEFT can't adapt this {skeleton.config.model_type} model: {reason}. {remedy}.") from error


def _names_experts(target: str, skeleton: PreTrainedModel) -> bool:
    """PEFT also takes the names that experts' layers have in the checkpoint, where each is a layer of its own."""
    conversions = get_checkpoint_conversion_mapping(skeleton.config.get_text_config().model_type) or ()
    return any(f".{target}." in name for conversion in conversions for name in conversion.source_patterns)


def with_untrained_markers(settings: Settings, models: Models, skeleton: PreTrainedModel) -> Models:
    """For a new adapter that is trained on chats."""
    options, source = settings.model, models.source
    if not options.use_peft or source.adapter or models.head is not LM_HEAD:
        return models
    if settings.origin.trained_tokens is not None:  # a resumed adapter has the tokens that it began with
        is_same = set(settings.origin.trained_tokens) <= set(models.new_token_ids)
        return models if is_same else replace(models, new_token_ids=settings.origin.trained_tokens)
    head = next(name for name, module in skeleton.named_modules() if module is skeleton.get_output_embeddings())
    may_download = not settings.run.dry_run
    markers = untrained_markers(source, models.tokenizer, may_download, head.rpartition(".")[2])
    if not set(markers) - set(models.new_token_ids):
        return models
    ids = sorted({*models.new_token_ids, *markers})
    try:
        is_needed = bool(getattr(lora_config(options, skeleton, ids, models.towers), "trainable_token_indices", None))
    except Refusal:  # LoRA is on the embeddings
        is_needed = False
    problem = f"{source.name} was never trained on {' '.join(models.tokenizer.convert_ids_to_tokens(markers))}"
    if is_needed and sharding_of(settings.training).stage == 3:
        raise Refusal(f"{problem}, and wouldn't learn to stop. Add --lora_modules_to_save embed_tokens lm_head.")
    if is_needed:
        notice(f"{problem}, so those tokens are trained beside the adapter")
        return replace(models, new_token_ids=ids)
    return models
