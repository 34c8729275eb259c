"""Load a model's weights, with quantization and a saved adapter."""

import copy
import re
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
from trainers.models.source import ModelSource
from trainers.models.tokenizer import count_saved_tokens
from trainers.models.towers import tower_names
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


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
    **init_kwargs: Any,
) -> PreTrainedModel | PeftModel:
    """An adapter comes back trainable on its base under `options.use_peft`, and merged into it otherwise."""
    init_kwargs |= {"dtype": options.dtype, "trust_remote_code": source.trust_remote_code}
    if options.attn_implementation:
        init_kwargs["attn_implementation"] = options.attn_implementation
    if fresh_weights:
        model = source.auto_class(head).from_config(copy.deepcopy(source.config), **init_kwargs)
    else:
        model = _load_pretrained(source, options, head, device, needs_head, init_kwargs)
    known_tokens = len(tokenizer) if fresh_weights else count_saved_tokens(source) or len(tokenizer)
    tokens_with_rows = min(len(tokenizer), model.config.get_text_config().vocab_size)  # resizing starts the others
    reset_spare_rows(model, known_tokens, tokens_with_rows)
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    output = model.get_output_embeddings()
    if unties_head and output is not None and output.weight is model.get_input_embeddings().weight:
        output.weight = torch.nn.Parameter(output.weight.detach().clone())
        mark_untied(model)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if head is LM_HEAD:
        if source.adapter is not None:  # PEFT would keep the base's
            model.generation_config = read_generation_config(source)
        model.generation_config.eos_token_id = all_end_token_ids(model.generation_config, tokenizer)
        model.generation_config.pad_token_id = tokenizer.pad_token_id
        _make_savable(model.generation_config)
    if source.adapter is not None:
        try:
            adapted = with_saved_adapter(model, source, head, grown_adapter)
        except SafetensorError as error:
            raise Refusal(f"The weights of {source.name} are damaged ({error}). Use one of its checkpoints.") from error
        reset_spare_rows(adapted, known_tokens, tokens_with_rows)  # The adapter may bring whole matrices of its own.
        if options.use_peft:
            return adapted
        model = merge_adapter(adapted).requires_grad_(True)
    if source.has_towers and getattr(options, "freeze_vision_tower", True):
        for name in tower_names(model):
            model.get_submodule(name).requires_grad_(False)
    return model


def _make_savable(config: GenerationConfig) -> None:
    """transformers loads settings that contradict each other, ignores them, and then refuses to save them."""
    try:
        config.validate(strict=True)
    except ValueError as error:
        names = re.findall(r"^- `(\w+)`", str(error), re.MULTILINE)
        notice(f"{', '.join(names)}: no effect in the model's generation_config.json, and left out of the saved one")
        for name in names:
            setattr(config, name, None)


def expose_head_bias(model: PreTrainedModel | PeftModel) -> None:
    """TRL's fused head reads the bias, and PEFT's wrapper for new tokens passes on only the weight."""
    head = model.get_output_embeddings()
    if head is not None and not hasattr(head, "bias"):
        vars(head)["bias"] = head.original_module.bias


def _load_pretrained(
    source: ModelSource,
    options: ModelConfig,
    head: Head,
    device: torch.device | None,
    needs_head: bool,
    kwargs: dict[str, Any],
) -> PreTrainedModel:
    quantization = get_quantization_config(options)
    if quantization is not None:
        kwargs |= {"quantization_config": quantization, "device_map": device and {"": device}}
    kwargs["cache_dir"] = source.cache_dir
    # On a GPU transformers would fetch kernels from the hub at the first step, and fail on a node without internet.
    kwargs.setdefault("use_kernels", False)
    gives_score = head is SCORE_HEAD
    if gives_score:
        kwargs["num_labels"] = 1
    # A classifier's head for several labels is replaced. Any other mismatch is refused below.
    kwargs |= {"revision": source.base_revision, "output_loading_info": True, "ignore_mismatched_sizes": gives_score}
    try:
        model, info = source.auto_class(head).from_pretrained(source.base, **kwargs)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = str(error).splitlines()[0]
        if isinstance(error, OSError) and is_offline_mode() and not Path(source.base).is_dir():
            revision = f" --revision {source.base_revision}" if source.base_revision else ""
            reason = (
                f"its weights are not in the cache. Where the hub can be reached: hf download {source.base}{revision}"
            )
        raise Refusal(f"Can't load {source.base}: {reason}") from error
    missing = [*info["missing_keys"], *(key[0] for key in info["mismatched_keys"])]
    if gives_score and needs_head and missing and source.adapter is None:
        raise Refusal(
            f"{source.name} has no weights for {min(missing)}, so its scores are random. Train it: `recipes reward`."
        )
    if gives_score:  # whose head may be new
        missing = [key for key in missing if key.startswith(model.base_model_prefix + ".")]
    if missing:
        raise Refusal(f"{source.base} has no weights for {min(missing)}. Start from a model that has them all.")
    for module in model.modules():
        # In eval mode bitsandbytes repacks 4-bit weights for a kernel with no backward, and training stops for good.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model
