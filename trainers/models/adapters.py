"""LoRA adapters: a new one, a saved one put back on its base, and merging."""

import copy
import dataclasses
import math
import re
from collections.abc import Sequence

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from transformers import PreTrainedModel
from trl import ModelConfig, get_peft_config

from trainers.models.heads import Head
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal

SCORE_HEADS = {"score", "classifier", "pre_classifier"}
_HEADS = SCORE_HEADS | {"lm_head"}


def lora_config(
    options: ModelConfig, model: PreTrainedModel, new_token_ids: Sequence[int], towers: Sequence[str]
) -> PeftConfig | None:
    """The adapter that the trainer is to add: none for full training, or where `model` has one already."""
    if not options.use_peft or isinstance(model, PeftModel):
        return None
    targets = options.lora_target_modules or "all-linear"
    try:
        config = get_peft_config(dataclasses.replace(options, lora_target_modules=targets))
    except ValueError as error:
        raise Refusal(str(error)) from error
    if towers:
        config.exclude_modules = rf"({'|'.join(map(re.escape, towers))})\..*"
    config.revision = options.model_revision
    train_tokens(config, model, new_token_ids)
    return config


def train_tokens(config: LoraConfig, model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    """Have `config` train these tokens' embeddings too, after any that it trains already."""
    if not token_ids:
        return
    names = {module: name for name, module in model.named_modules()}
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is None or layers[1].weight is layers[0].weight:
        layers.pop()  # PEFT keeps a tied head in step with the embeddings
    earlier = config.trainable_token_indices or {}
    earlier = earlier if isinstance(earlier, dict) else {names[layers[0]]: earlier}
    indices = {}
    for name in (names[layer] for layer in layers if not names[layer].endswith(tuple(config.modules_to_save or ()))):
        if check_target_module_exists(config, name):
            layer = name.rpartition(".")[2]
            raise Refusal(
                f"LoRA on {layer} can't be combined with a template's new tokens. Take {layer} out of "
                "--lora_target_modules: those tokens are trained anyway."
            )
        known: list[int] = next((ids for ending, ids in earlier.items() if name.endswith(ending)), [])
        indices[name] = list(dict.fromkeys([*known, *token_ids]))
    config.trainable_token_indices = indices or None


def refuse_half_of_tied_pair(config: LoraConfig, model: PreTrainedModel) -> None:
    """Refuse an adapter for new tokens that trains only one of two tied layers in full.

    PEFT then either leaves the head frozen, so that the model never learns to write those tokens, or fails.
    """
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is not embeddings.weight:
        return
    names = [name for name, module in model.named_modules() if module is embeddings or module is head]
    saved = [name for name in names if name.endswith(tuple(config.modules_to_save or ()))]
    if len(saved) == 1:
        both = " ".join(name.rpartition(".")[2] for name in names)
        raise Refusal(
            "This model's embeddings and LM head share their weights, and both must learn the chat template's tokens. "
            f"Name both, as in --lora_modules_to_save {both}, or neither: those tokens are trained anyway."
        )


def with_saved_adapter(model: PreTrainedModel, source: ModelSource, head: Head, grown: PeftConfig | None) -> PeftModel:
    """`source`'s adapter on `model`, trainable. `grown` is a config with more rank, layers or tokens to put it in."""
    config: PeftConfig = copy.deepcopy(grown or source.adapter)
    is_resized = isinstance(config, LoraConfig) and model.config.get_text_config().vocab_size != source.vocab_size
    has_other_head = head is not source.head
    if not (grown or is_resized or has_other_head):
        return PeftModel.from_pretrained(
            model,
            source.name,
            config=config,
            revision=source.revision,
            cache_dir=source.cache_dir,
            is_trainable=not config.is_prompt_learning,
        )
    saved = load_peft_weights(source.name, device="cpu", revision=source.revision, cache_dir=source.cache_dir)
    if has_other_head:  # all but the head carries over
        config.task_type = head.task_type
        config.modules_to_save = [name for name in config.modules_to_save or () if name not in _HEADS] or None
        indices = getattr(config, "trainable_token_indices", None)
        if isinstance(indices, dict):
            train_tokens(config, model, [token for tokens in indices.values() for token in tokens])
        saved = {key: value for key, value in saved.items() if not _HEADS & set(key.split("."))}
    factor = _scale(source.adapter) / _scale(grown) if grown else 1
    for key in saved:
        if factor != 1 and ("lora_B" in key or "embedding_B" in key):
            saved[key] = saved[key].float() * factor  # which makes up for the new scale
    config.inference_mode = False
    adapted = get_peft_model(model, config)
    _lay_over(adapted, saved, source.name)
    return adapted


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    # PEFT keeps trained tokens in step in both layers, so they alone need no copy.
    tuned = [layer for layer in layers if isinstance(layer, BaseTunerLayer)]
    if any(not isinstance(layer, TrainableTokensLayer) for layer in tuned) and layers[1] is not None:
        # Merged into a matrix that both share, one layer's adapter would change the other too.
        base = layers[1].get_base_layer() if isinstance(layers[1], BaseTunerLayer) else layers[1]
        if type(base) is torch.nn.Linear:
            base.weight = torch.nn.Parameter(base.weight.detach().clone())
    merged = model.merge_and_unload(safe_merge=True)
    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    if head is not None and not torch.equal(head.weight, embeddings.weight):
        mark_untied(merged)  # or loading would overwrite a trained head
    elif getattr(merged.config.get_text_config(), "tie_word_embeddings", False):
        merged.tie_weights()
    return merged


def mark_untied(model: PreTrainedModel) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _scale(config: LoraConfig) -> float:
    return config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)


def _lay_over(model: PeftModel, saved: dict[str, torch.Tensor], name: str) -> None:
    """Each saved tensor fills the start of its fresh one. The rest of a fresh adapter adds nothing to the output."""

    def unwrapped(key: str) -> str:
        return key.replace(".token_adapter.base_layer", "")

    waiting = {unwrapped(key): value for key, value in saved.items()}
    weights = get_peft_model_state_dict(model, save_embedding_layers=True)
    for key, fresh in weights.items():
        value = waiting.pop(unwrapped(key), None)
        if value is not None:
            shared = tuple(slice(min(sizes)) for sizes in zip(fresh.shape, value.shape, strict=True))
            fresh[shared] = value[shared].to(fresh)
    if waiting:
        raise Refusal(f"The weight {min(waiting)} of the adapter {name} has no place in this model. Merge it first.")
    set_peft_model_state_dict(model, weights)
