"""Configure a new LoRA adapter, load a saved adapter onto its base model, and merge an adapter into its base."""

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

# The names that transformers' models have for their output layers.
SCORE_HEADS = {"score", "classifier", "pre_classifier"}
_ALL_HEADS = SCORE_HEADS | {"lm_head"}

StateDict = dict[str, torch.Tensor]


# A new adapter.


def lora_config(
    options: ModelConfig, model: PreTrainedModel, new_token_ids: Sequence[int], towers: Sequence[str]
) -> PeftConfig | None:
    """Return the config of the adapter that the trainer adds, or None for full training or a model that has one.

    The adapter also trains the embeddings of `new_token_ids`. It leaves out the modules that `towers` names, such as a
    frozen vision encoder.
    """
    if not options.use_peft or isinstance(model, PeftModel):
        return None
    targets = options.lora_target_modules or "all-linear"
    try:
        config = get_peft_config(dataclasses.replace(options, lora_target_modules=targets))
    except ValueError as error:
        raise Refusal(str(error)) from error
    if towers:
        any_tower = "|".join(re.escape(name) for name in towers)
        config.exclude_modules = rf"({any_tower})\..*"
    config.revision = options.model_revision
    add_trainable_tokens(config, model, new_token_ids)
    return config


def add_trainable_tokens(config: LoraConfig, model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    """Change a LoRA config so that it also trains these tokens' rows of the embeddings and of the LM head.

    Tokens that the config trains already stay first, so that a saved adapter's rows keep their places.
    """
    if not token_ids:
        return
    layer_names = _vocabulary_layer_names(model)
    already_trained = config.trainable_token_indices or {}
    if not isinstance(already_trained, dict):  # PEFT takes a plain list to mean the input embeddings.
        already_trained = {layer_names[0]: already_trained}

    tokens_by_layer = {}
    for name in layer_names:
        if _is_trained_in_full(config, name):
            continue
        if check_target_module_exists(config, name):
            short_name = name.rpartition(".")[2]
            raise Refusal(
                f"The chat template adds new tokens, which can't be combined with LoRA on {short_name}. Remove "
                f"{short_name} from --lora_target_modules. The new tokens are trained without it."
            )
        earlier_ids: list[int] = next((ids for suffix, ids in already_trained.items() if name.endswith(suffix)), [])
        tokens_by_layer[name] = list(dict.fromkeys([*earlier_ids, *token_ids]))
    config.trainable_token_indices = tokens_by_layer or None


def refuse_half_of_tied_pair(config: LoraConfig, model: PreTrainedModel) -> None:
    """Refuse a LoRA config that trains either the embeddings or the LM head in full, if the two share their weights.

    Call this for an adapter that must learn new tokens. With such a config, PEFT either fails or leaves the head
    frozen, so that the model never learns to write those tokens.
    """
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None or head.weight is not embeddings.weight:
        return
    tied_names = [name for name, module in model.named_modules() if module is embeddings or module is head]
    trained_in_full = [name for name in tied_names if _is_trained_in_full(config, name)]
    if len(trained_in_full) == 1:
        both = " ".join(name.rpartition(".")[2] for name in tied_names)
        raise Refusal(
            "This model's embeddings and LM head share their weights, and both must learn the chat template's new "
            f"tokens, but only one of them is set to be trained in full. Pass --lora_modules_to_save {both}, or name "
            "neither layer, since the new tokens are trained anyway."
        )


def _vocabulary_layer_names(model: PreTrainedModel) -> list[str]:
    """Return the module name of the input embeddings, and then that of the LM head if it has weights of its own."""
    names = {module: name for name, module in model.named_modules()}
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None or head.weight is embeddings.weight:  # PEFT applies the trained tokens to a tied head by itself.
        return [names[embeddings]]
    return [names[embeddings], names[head]]


def _is_trained_in_full(config: LoraConfig, module_name: str) -> bool:
    """Return whether the LoRA config trains all of this module's weights, by naming it in `modules_to_save`."""
    return module_name.endswith(tuple(config.modules_to_save or ()))


# A saved adapter.


def with_saved_adapter(model: PreTrainedModel, source: ModelSource, head: Head, grown: PeftConfig | None) -> PeftModel:
    """Load the adapter that `source` names onto its base `model`, ready to be trained further.

    `grown` is an optional config with a higher rank, more layers or more tokens. The saved weights are then copied into
    an adapter of that shape, which starts with the same outputs. If `head` isn't the kind of head that the adapter was
    trained with, all of its weights but the head's are loaded.
    """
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
    if has_other_head:
        _configure_for_other_head(config, model, head)
        saved = {key: weight for key, weight in saved.items() if _ALL_HEADS.isdisjoint(key.split("."))}
    if grown:
        # A new rank or alpha changes the scale of LoRA's output. Scaling the saved weights makes up for that.
        _multiply_lora_b(saved, _lora_scale(source.adapter) / _lora_scale(grown))
    config.inference_mode = False
    adapted = get_peft_model(model, config)
    _copy_into_new_adapter(adapted, saved, source.name)
    return adapted


def _configure_for_other_head(config: PeftConfig, model: PreTrainedModel, head: Head) -> None:
    """Change a saved adapter's config to fit a model that has a score head instead of an LM head, or the reverse."""
    config.task_type = head.task_type
    config.modules_to_save = [name for name in config.modules_to_save or () if name not in _ALL_HEADS] or None
    tokens_by_layer = getattr(config, "trainable_token_indices", None)  # Not every kind of adapter has this field.
    if isinstance(tokens_by_layer, dict):  # The layers that it names may be those of the other head.
        add_trainable_tokens(config, model, [token for tokens in tokens_by_layer.values() for token in tokens])


def _lora_scale(config: LoraConfig) -> float:
    """Return the factor by which PEFT multiplies the output of each LoRA layer."""
    return config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)


def _multiply_lora_b(weights: StateDict, factor: float) -> None:
    """Multiply the output of each LoRA layer by `factor`, by replacing its B matrix in `weights`."""
    if factor == 1:
        return
    for key in weights:
        if "lora_B" in key or "embedding_B" in key:
            weights[key] = weights[key].float() * factor


def _copy_into_new_adapter(model: PeftModel, saved: StateDict, adapter_name: str) -> None:
    """Copy saved weights into the model's newly initialised adapter, whose tensors may be larger.

    Each saved tensor fills the first rows and columns of the new tensor of the same name. The rest keeps its initial
    values, which add nothing to the model's output.
    """

    def without_token_wrapper(key: str) -> str:
        return key.replace(".token_adapter.base_layer", "")  # PEFT wraps a layer that has trainable tokens.

    not_yet_copied = {without_token_wrapper(key): weight for key, weight in saved.items()}
    new_weights = get_peft_model_state_dict(model, save_embedding_layers=True)
    for key, new_weight in new_weights.items():
        saved_weight = not_yet_copied.pop(without_token_wrapper(key), None)
        if saved_weight is not None:
            overlap = tuple(slice(min(sizes)) for sizes in zip(new_weight.shape, saved_weight.shape, strict=True))
            new_weight[overlap] = saved_weight[overlap].to(new_weight)
    if not_yet_copied:
        raise Refusal(
            f"The adapter {adapter_name} has the weight {min(not_yet_copied)}, but this run's model has no matching "
            "weight to load it into. Merge the adapter into its base with `recipes merge`, and use the merged model."
        )
    set_peft_model_state_dict(model, new_weights)


# Merging.


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Merge the adapter into the base model's weights, in place, and return the base model.

    If the embeddings and the LM head were tied, they stay tied only if they are still equal afterwards.
    """
    _copy_head_weight_if_adapted(model)
    merged = model.merge_and_unload(safe_merge=True)

    head = merged.get_output_embeddings()
    embeddings = merged.get_input_embeddings()
    if head is not None and not torch.equal(head.weight, embeddings.weight):
        mark_untied(merged)  # Otherwise loading the model would overwrite the trained head with the embeddings.
    elif getattr(merged.config.get_text_config(), "tie_word_embeddings", False):
        merged.tie_weights()
    return merged


def _copy_head_weight_if_adapted(model: PeftModel) -> None:
    """Give the LM head its own copy of its weight if the head or the embeddings have an adapter layer.

    The two may share one matrix, and merging the adapter of either into that matrix would change the other too.
    """
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    # Trainable tokens alone need no copy, because PEFT keeps them equal in both layers.
    is_either_adapted = any(
        isinstance(layer, BaseTunerLayer) and not isinstance(layer, TrainableTokensLayer)
        for layer in (embeddings, head)
    )
    if head is None or not is_either_adapted:
        return
    linear = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
    if type(linear) is torch.nn.Linear:
        linear.weight = torch.nn.Parameter(linear.weight.detach().clone())


def mark_untied(model: PreTrainedModel) -> None:
    """Record that the LM head has weights of its own, so that transformers doesn't tie it to the embeddings again."""
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}
