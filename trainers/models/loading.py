"""Load a model's weights, with any quantization and saved adapter, and fit the model to its tokenizer.

source = find_model("outputs/sft")
tokenizer, _ = load_tokenizer(source)
model = load_model(source, ModelConfig(), tokenizer)
"""

import copy
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from trl import ModelConfig, get_quantization_config

from trainers.models.adapters import mark_untied, merge_adapter, with_saved_adapter
from trainers.models.generation_config import all_end_token_ids, read_generation_config
from trainers.models.heads import LM_HEAD, SCORE_HEAD, Head
from trainers.models.new_tokens import reset_spare_rows
from trainers.models.sharing import SharedBases
from trainers.models.source import ModelSource
from trainers.models.tokenizer import count_saved_tokens
from trainers.models.towers import tower_names
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.spinning import stop_spinning_when_busy


def load_model(
    source: ModelSource,
    options: ModelConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    head: Head = LM_HEAD,
    device: torch.device | None = None,
    fresh_weights: bool = False,
    grown_adapter: PeftConfig | None = None,
    unties_head: bool = False,
    needs_head: bool = False,
    bases: SharedBases | None = None,
    **init_kwargs: Any,
) -> PreTrainedModel | PeftModel:
    """Load the model that `source` names, with an embedding for each of the tokenizer's tokens.

    If `source` is an adapter, the result is a trainable `PeftModel` under `options.use_peft`, and otherwise the base
    model with the adapter merged into it.

    Args:
        device: Where a quantized model is loaded. Any other model is left for the caller to move.
        fresh_weights: Initialise the weights at random instead of loading them.
        grown_adapter: A config with a higher rank, more layers or more tokens, to load the saved adapter into.
        unties_head: Give an LM head that is tied to the embeddings its own copy of their weights.
        needs_head: Refuse a checkpoint that has no score head, instead of adding a random one.
        bases: Where the base model's weights are kept, to share them with other adapters that are not trained further.
        init_kwargs: Passed on to `from_pretrained`, or with `fresh_weights` to `from_config`.
    """
    stop_spinning_when_busy()  # Every command that computes with a model comes by here.
    init_kwargs |= {"dtype": options.dtype, "trust_remote_code": source.trust_remote_code}
    if options.attn_implementation:
        init_kwargs["attn_implementation"] = options.attn_implementation
    if fresh_weights:
        model = source.auto_class(head).from_config(copy.deepcopy(source.config), **init_kwargs)
        known_tokens = len(tokenizer)
    else:
        load = partial(_load_pretrained, source, options, head, device, needs_head, init_kwargs)
        key = repr((source.base, source.base_revision, source.has_towers, head, options, device))
        model = bases.copy_of(key, load) if bases else load()
        known_tokens = count_saved_tokens(source) or len(tokenizer)

    # A new token either takes a spare row of the embeddings, or gets a new row that resizing initialises.
    embedding_rows = model.config.get_text_config().vocab_size
    tokens_with_rows = min(len(tokenizer), embedding_rows)
    reset_spare_rows(model, known_tokens, tokens_with_rows)
    if len(tokenizer) > embedding_rows:
        model.resize_token_embeddings(len(tokenizer))

    if unties_head:
        _untie_head(model)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if head is LM_HEAD:
        _prepare_generation_config(model, source, tokenizer)

    if source.adapter is not None:
        adapted = _load_adapter(model, source, head, grown_adapter)
        # The adapter may bring complete embedding matrices of its own, which have the same spare rows.
        reset_spare_rows(adapted, known_tokens, tokens_with_rows)
        if options.use_peft:
            return adapted
        model = merge_adapter(adapted).requires_grad_(True)

    if source.has_towers and getattr(options, "freeze_vision_tower", True):  # TRL's own config lacks this field.
        _freeze_towers(model)
    return model


def expose_head_bias(model: PreTrainedModel | PeftModel) -> None:
    """Give the LM head a `bias` attribute if PEFT has wrapped it to train new tokens.

    That wrapper exposes only the head's `weight`, but TRL's fused head reads `bias` too.
    """
    head = model.get_output_embeddings()
    if head is not None and not hasattr(head, "bias"):
        # A normal assignment would register the bias as a second parameter.
        vars(head)["bias"] = head.original_module.bias


# Loading the weights.


def _load_pretrained(
    source: ModelSource,
    options: ModelConfig,
    head: Head,
    device: torch.device | None,
    needs_head: bool,
    init_kwargs: dict[str, Any],
) -> PreTrainedModel:
    """Load the weights of the model, or of an adapter's base model. Refuse a checkpoint that lacks any of them."""
    kwargs = init_kwargs | {"revision": source.base_revision, "cache_dir": source.cache_dir}
    quantization = get_quantization_config(options)
    if quantization is not None:
        kwargs["quantization_config"] = quantization
        kwargs["device_map"] = None if device is None else {"": device}
    # On a GPU, transformers would fetch kernels from the hub at the first step, which fails on a node without internet.
    kwargs.setdefault("use_kernels", False)
    if head is SCORE_HEAD:
        kwargs["num_labels"] = 1
    # This replaces the head of a classifier that has several labels. Any other mismatch is refused below.
    kwargs["ignore_mismatched_sizes"] = head is SCORE_HEAD
    kwargs["output_loading_info"] = True

    try:
        model, loading_info = source.auto_class(head).from_pretrained(source.base, **kwargs)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise _loading_refusal(source, error) from error

    mismatched = [name for name, *_ in loading_info["mismatched_keys"]]
    _refuse_missing_weights([*loading_info["missing_keys"], *mismatched], model, source, head, needs_head)
    disable_4bit_repacking(model)
    return model


def _loading_refusal(source: ModelSource, error: Exception) -> Refusal:
    """Turn an error of `from_pretrained` into a message for the user."""
    is_hub_model = not Path(source.base).is_dir()
    if isinstance(error, OSError) and is_offline_mode() and is_hub_model:
        revision = f" --revision {source.base_revision}" if source.base_revision else ""
        return Refusal(
            f"Can't load {source.base}: offline mode is on, and its weights are not in the cache. On a machine that "
            f"can reach the hub, run `hf download {source.base}{revision}`."
        )
    return Refusal(f"Can't load {source.base}: {str(error).splitlines()[0]}")


def _refuse_missing_weights(
    missing: list[str], model: PreTrainedModel, source: ModelSource, head: Head, needs_head: bool
) -> None:
    """Refuse a model whose checkpoint lacked the `missing` weights. Only a score head may be new, to be trained."""
    if head is SCORE_HEAD:
        if needs_head and missing and source.adapter is None:  # An adapter brings its own score head.
            raise Refusal(
                f"{source.name} has no weights for {min(missing)}, so its scores would be random. Train it as a reward "
                "model first, with `recipes reward`."
            )
        missing = [name for name in missing if name.startswith(model.base_model_prefix + ".")]
    if missing:
        raise Refusal(
            f"The checkpoint {source.base} has no weights for {min(missing)}. Use a model whose checkpoint is complete."
        )


def disable_4bit_repacking(model: PreTrainedModel) -> None:
    """Keep bitsandbytes from repacking 4-bit weights in eval mode, on a CPU that has AVX512-BF16.

    The kernel for repacked weights has no backward pass, so the model would stop learning after its first evaluation.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _load_adapter(model: PreTrainedModel, source: ModelSource, head: Head, grown: PeftConfig | None) -> PeftModel:
    """Load the saved adapter onto its base model, and refuse it if its weight file can't be read."""
    try:
        return with_saved_adapter(model, source, head, grown)
    except SafetensorError as error:
        raise Refusal(
            f"The weights of the adapter {source.name} are damaged ({error}). Use one of its run's checkpoints instead."
        ) from error


# Adjusting the loaded model.


def _untie_head(model: PreTrainedModel) -> None:
    """Give an LM head that shares the embeddings' weights its own copy of them."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        mark_untied(model)


def _prepare_generation_config(model: PreTrainedModel, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Give the model's generation_config the tokenizer's end and pad tokens, and make sure that it can be saved."""
    if source.adapter is not None:  # PEFT would keep the base model's config, even if the adapter has its own.
        model.generation_config = read_generation_config(source)
    config = model.generation_config
    config.eos_token_id = all_end_token_ids(config, tokenizer)
    config.pad_token_id = tokenizer.pad_token_id
    _remove_contradictory_settings(config)


def _remove_contradictory_settings(config: GenerationConfig) -> None:
    """Unset the settings that others make ineffective, such as a temperature without sampling.

    transformers loads such settings and ignores them, but then refuses to save them.
    """
    try:
        config.validate(strict=True)
    except ValueError as error:
        names = re.findall(r"^- `(\w+)`", str(error), re.MULTILINE)  # The error lists each setting as "- `name`: ...".
        notice(
            "These settings in the model's generation_config.json contradict its other settings and have no effect, "
            f"so they won't be saved with the model: {', '.join(names)}."
        )
        for name in names:
            setattr(config, name, None)


def _freeze_towers(model: PreTrainedModel) -> None:
    """Turn off training for the model's towers, such as its image encoder."""
    for name in tower_names(model):
        model.get_submodule(name).requires_grad_(False)
