"""Load a model's weights, with quantization and LoRA."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import ModelConfig, get_peft_config, get_quantization_config

from trainers.errors import Refusal
from trainers.origin import Origin, auto_class
from trainers.tokenizer import end_token_ids


def load_model(
    origin: Origin,
    options: ModelConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    scores: bool = False,
    device: torch.device | None = None,
    fresh_weights: bool = False,
    **init_kwargs: Any,
) -> PreTrainedModel | PeftModel:
    """A causal language model, or with `scores` a reward model.

    An adapter comes back trainable on its base under `options.use_peft`, and merged into it otherwise.
    """
    init_kwargs |= {"dtype": options.dtype, "trust_remote_code": origin.trust_remote_code}
    if options.attn_implementation:
        init_kwargs["attn_implementation"] = options.attn_implementation
    if fresh_weights:
        model = auto_class(scores).from_config(copy.deepcopy(origin.config), **init_kwargs)
    else:
        model = _load_pretrained(origin, options, scores, device, init_kwargs)
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if not scores:
        known = model.generation_config.eos_token_id
        known = [known] if isinstance(known, int) else known or []
        model.generation_config.eos_token_id = list(dict.fromkeys([*end_token_ids(tokenizer), *known]))
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    if origin.adapter is None:
        return model
    adapted = _with_adapter(model, origin, scores)
    if options.use_peft:
        return adapted
    return merge_adapter(adapted).requires_grad_(True)


def lora_config(options: ModelConfig, model: PreTrainedModel, new_token_ids: Sequence[int]) -> PeftConfig | None:
    """The adapter that the trainer is to add: none for full training, or where `model` has one already."""
    if not options.use_peft or isinstance(model, PeftModel):
        return None
    config = get_peft_config(
        dataclasses.replace(options, lora_target_modules=options.lora_target_modules or "all-linear")
    )
    config.revision = options.model_revision
    names = {module: name for name, module in model.named_modules()}
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is None or layers[1].weight is layers[0].weight:
        layers.pop()  # PEFT keeps a tied head in step with the embeddings
    saved_whole = tuple(config.modules_to_save or ())
    layer_names = [names[layer] for layer in layers if not names[layer].endswith(saved_whole)]
    if new_token_ids and layer_names:
        config.trainable_token_indices = {name: list(new_token_ids) for name in layer_names}
    return config


def expose_head_bias(model: PreTrainedModel | PeftModel) -> None:
    """TRL's fused head reads the bias, and PEFT's wrapper for new tokens passes on only the weight."""
    head = model.get_output_embeddings()
    if head is not None and not hasattr(head, "bias"):
        vars(head)["bias"] = head.original_module.bias


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    merged = model.merge_and_unload(safe_merge=True)
    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    if head is not None and not torch.equal(head.weight, embeddings.weight):
        merged.config.get_text_config().tie_word_embeddings = False  # or loading would overwrite a trained head
    return merged


def _load_pretrained(
    origin: Origin, options: ModelConfig, scores: bool, device: torch.device | None, kwargs: dict[str, Any]
) -> PreTrainedModel:
    if (quantization := get_quantization_config(options)) is not None:
        kwargs |= {"quantization_config": quantization, "device_map": device and {"": device}}
    kwargs["cache_dir"] = origin.cache_dir
    if scores:
        kwargs["num_labels"] = 1
    # A classifier's head for several labels is replaced. Any other mismatch is refused below.
    kwargs |= {"revision": origin.base_revision, "output_loading_info": True, "ignore_mismatched_sizes": scores}
    try:
        model, info = auto_class(scores).from_pretrained(origin.base, **kwargs)
    except (OSError, ValueError, ImportError) as error:
        raise Refusal(f"Can't load {origin.base}: {str(error).splitlines()[0]}") from error
    missing = [*info["missing_keys"], *(key[0] for key in info["mismatched_keys"])]
    if missing := [key for key in missing if not scores or key.startswith(model.base_model_prefix + ".")]:
        raise Refusal(f"{origin.base} has no weights for {min(missing)}. Start from a model that has them all.")
    for module in model.modules():
        # In eval mode bitsandbytes repacks 4-bit weights for a kernel with no backward, and training stops for good.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def _with_adapter(model: PreTrainedModel, origin: Origin, scores: bool) -> PeftModel:
    config: PeftConfig = copy.deepcopy(origin.adapter)
    if scores == origin.is_reward_model:
        return PeftModel.from_pretrained(
            model,
            origin.name,
            config=config,
            revision=origin.revision,
            cache_dir=origin.cache_dir,
            is_trainable=not config.is_prompt_learning,
        )
    # An adapter made for the other kind of head: all but that head carries over.
    config.task_type, config.inference_mode = "SEQ_CLS" if scores else "CAUSAL_LM", False
    heads = {"score", "classifier", "lm_head"}
    config.modules_to_save = [name for name in config.modules_to_save or () if name not in heads] or None
    if isinstance(config.trainable_token_indices, dict):
        config.trainable_token_indices.pop("lm_head", None)
    adapted = get_peft_model(model, config)
    weights = load_peft_weights(origin.name, device="cpu", revision=origin.revision, cache_dir=origin.cache_dir)
    weights = {key: value for key, value in weights.items() if not heads & set(key.split("."))}
    # PEFT expects a value for each module that it saves whole, so the new head is given its own.
    own = {key.replace("modules_to_save.default.", ""): value for key, value in adapted.state_dict().items()}
    set_peft_model_state_dict(adapted, {k: v for k, v in own.items() if "score" in k.split(".")} | weights)
    return adapted
