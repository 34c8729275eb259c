"""Check that a job's settings and data suit its model, before the model is loaded.

`skeleton` is the model's layers on the meta device, without their weights.
"""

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
from trainers.compact.support import stateful_layer_types
from trainers.models.adapters import lora_config
from trainers.models.generation_config import read_generation_config
from trainers.models.heads import LM_HEAD
from trainers.models.untrained import untrained_markers
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal
from trainers.runtime.sharding import is_sharded, sharding_of, zero3_init_disabled


def refuse_unpackable(settings: Settings, format: Format, skeleton: PreTrainedModel) -> None:
    """Refuse packing if the model would let the examples that share a sequence see each other."""
    if not format.uses_packing:
        return
    model_type = skeleton.config.model_type
    remedy = "Remove --packing, --eval_packing and --padding_free."

    # The position ids are what tells a model where one packed example ends and the next begins.
    takes_position_ids = "position_ids" in inspect.signature(skeleton.forward).parameters
    uses_alibi = getattr(skeleton.config, "alibi", False)
    if uses_alibi or not takes_position_ids:
        raise Refusal(f"A {model_type} model can't keep packed examples apart, so they would see each other. {remedy}")

    layer_types = stateful_layer_types(skeleton)
    if layer_types and settings.training.device.type != "cuda":
        raise Refusal(
            f"The {', '.join(layer_types)} layers of a {model_type} model keep packed examples apart only with their "
            f"CUDA kernels, and this run doesn't use CUDA. {remedy}"
        )


def refuse_unfit_for_images(settings: Settings, models: Models, data: Data) -> None:
    """Refuse settings that can't work with images if the data has some, and settings for images if it has none."""
    if not data.has_images:
        _refuse_image_settings(settings)
        return

    if settings.run.compact == "on":
        raise Refusal("--compact on can't give exact results for rows with images. Use --compact auto.")
    if is_sharded(settings.training):
        raise Refusal(
            "Rows with images can't be trained under FSDP or DeepSpeed. Launch with DDP instead, and pass --use_peft "
            "to save memory."
        )
    if settings.model.use_peft and _adapts_frozen_tower(models):
        raise Refusal(
            f"The adapter {models.source.name} has layers in the vision tower, which this run freezes. To train those "
            "too, pass --freeze_vision_tower false. To keep them as they are, merge the adapter first, with "
            "`recipes merge`."
        )

    processor = data.main.format.processor
    uses_flash_attention = "flash" in (settings.model.attn_implementation or "")
    # Such a model uses `token_type_ids` to let an image's tokens attend to each other in both directions.
    if processor and uses_flash_attention and "token_type_ids" in processor.hf_processor.model_input_names:
        raise Refusal(
            "This model's image tokens must attend to each other, which flash attention doesn't allow. Use "
            "--attn_implementation sdpa."
        )


def _refuse_image_settings(settings: Settings) -> None:
    """Refuse the settings that apply only to images, for data that has none."""
    if settings.data.processor_kwargs:
        raise Refusal("--processor_kwargs has no effect, because no row has an image. Remove it.")
    if not settings.model.freeze_vision_tower:
        raise Refusal("--freeze_vision_tower false has no effect, because no row has an image. Remove it.")


def _adapts_frozen_tower(models: Models) -> bool:
    """Return whether the model is a saved adapter with weights in an image or audio encoder that the run freezes."""
    adapter_file = models.source.file("adapter_model.safetensors")
    if not adapter_file:
        return False
    weight_names = safe_open(adapter_file, "pt").keys()
    return any(f".{tower}." in name for tower in models.towers for name in weight_names)


def refuse_unexpected_weights(settings: Settings, models: Models, frozen: Iterable[FrozenModel]) -> None:
    """Refuse a run.yaml whose model names now lead to other weights, as when a link or a hub model has changed."""
    expected_weights = settings.run.expected_weights
    is_resuming = bool(settings.saved_settings)
    if not expected_weights or is_resuming:  # A resumed run compares its whole identity, which includes the weights.
        return

    sources = {"model": models.source} | {f"{model.role} model": model.source for model in frozen}
    for role, source in sources.items():
        if source is None or role not in expected_weights:
            continue
        if source.identity() != expected_weights[role]:
            raise Refusal(
                f"The {role}, {source.name}, doesn't have the weights that the config file's run started from. "
                f"{_how_to_get_weights(role, expected_weights[role])} To use the model as it is now, name it again on "
                "the command line, or remove expected_weights from the config file."
            )


def _how_to_get_weights(role: str, weights_identity: str) -> str:
    """Return a sentence that says how to start from the weights that a run.yaml expects for the model in this role."""
    # The identity is a digest for a folder, or NAME@COMMIT for a hub model. An adapter's is "BASE + ADAPTER".
    identity_without_base = weights_identity.rpartition(" + ")[2]
    _, at_sign, commit = identity_without_base.partition("@")
    if at_sign and role == "model":
        return f"To start from those weights, pass --model_revision {commit}."
    return "Name a folder that has those weights."


def refuse_unusable_generation_config(models: Models) -> None:
    """Refuse a language model whose generation_config.json would make transformers fail to load it.

    Most contradictory settings in that file do no harm, since they are just left out.
    """
    if models.head is LM_HEAD:
        read_generation_config(models.source)


def refuse_unusable_lora_settings(config: PeftConfig, skeleton: PreTrainedModel) -> None:
    """Refuse LoRA settings that PEFT can't apply to the model. PEFT would say so only after the weights have loaded."""
    _refuse_unknown_target_modules(config, skeleton)
    config_without_tokens = replace(copy.deepcopy(config), trainable_token_indices=None)
    try:
        with torch.device("meta"), zero3_init_disabled():
            get_peft_model(copy.deepcopy(skeleton), config_without_tokens)
    except ValueError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        remedy = "Remove --lora_dropout." if "dropout" in reason else "Change the LoRA settings."
        raise Refusal(
            f"PEFT can't add an adapter to this {skeleton.config.model_type} model: {reason}. {remedy}"
        ) from error


def _refuse_unknown_target_modules(config: PeftConfig, skeleton: PreTrainedModel) -> None:
    """Refuse a misspelt name in --lora_target_modules. PEFT ignores it as long as another of the names matches."""
    if not isinstance(config.target_modules, set | list):  # It is a regular expression, or "all-linear".
        return
    layer_paths = [f".{name}" for name, _ in skeleton.named_modules()]
    for target in config.target_modules:
        is_layer = any(path.endswith(f".{target}") for path in layer_paths)
        if is_layer or _is_expert_layer(target, skeleton):
            continue
        layer_names = {path.rpartition(".")[2] for path in layer_paths}
        nearest = difflib.get_close_matches(target, layer_names, n=1, cutoff=0)[0]
        raise Refusal(f"--lora_target_modules names {target}, but the model has no such layer. Did you mean {nearest}?")


def _is_expert_layer(target: str, skeleton: PreTrainedModel) -> bool:
    """Return whether `target` names a layer that a mixture of experts has only in its saved weights.

    transformers fuses the experts' separate layers when it loads them, but PEFT still accepts their original names.
    """
    model_type = skeleton.config.get_text_config().model_type
    conversions = get_checkpoint_conversion_mapping(model_type) or ()
    return any(f".{target}." in pattern for conversion in conversions for pattern in conversion.source_patterns)


def with_untrained_chat_tokens(settings: Settings, models: Models, skeleton: PreTrainedModel) -> Models:
    """Return `models` with the chat template's untrained special tokens added to those that a new adapter trains.

    A base model may have tokens such as <|im_end|> without having been trained on them. LoRA leaves the embeddings
    frozen, so the model could never learn to end its turn. If no token is added, `models` itself is returned.
    """
    source = models.source
    trains_new_adapter = settings.model.use_peft and not source.adapter
    if not trains_new_adapter or models.head is not LM_HEAD:
        return models

    tokens_at_start = settings.origin.trained_tokens
    if tokens_at_start is not None:  # A resumed adapter keeps the tokens that it began with.
        if set(tokens_at_start) <= set(models.new_token_ids):
            return models
        return replace(models, new_token_ids=tokens_at_start)

    may_download = not settings.run.dry_run
    untrained_ids = untrained_markers(source, models.tokenizer, may_download, _output_layer_name(skeleton))
    if set(untrained_ids) <= set(models.new_token_ids):
        return models
    token_ids = sorted({*models.new_token_ids, *untrained_ids})
    if not _must_train_tokens_separately(settings, models, skeleton, token_ids):
        return models

    tokens = " ".join(models.tokenizer.convert_ids_to_tokens(untrained_ids))
    problem = f"{source.name} was never trained on {tokens}"
    if sharding_of(settings.training).stage == 3:  # Single tokens can't be trained while the weights are sharded.
        raise Refusal(
            f"{problem}, so with LoRA alone it wouldn't learn to end its answers. Add --lora_modules_to_save "
            "embed_tokens lm_head."
        )
    notice(f"{problem}, so the embeddings of those tokens are trained along with the adapter.")
    return replace(models, new_token_ids=token_ids)


def _output_layer_name(skeleton: PreTrainedModel) -> str:
    """Return the name of the model's output layer without its parents' names, such as "lm_head"."""
    output_layer = skeleton.get_output_embeddings()
    path = next(name for name, module in skeleton.named_modules() if module is output_layer)
    return path.rpartition(".")[2]


def _must_train_tokens_separately(
    settings: Settings, models: Models, skeleton: PreTrainedModel, token_ids: list[int]
) -> bool:
    """Return whether the LoRA settings leave these tokens' embeddings frozen, unless PEFT is told to train them."""
    try:
        config = lora_config(settings.model, skeleton, token_ids, models.towers)
    except Refusal:  # LoRA is applied to the embeddings themselves.
        return False
    return bool(getattr(config, "trainable_token_indices", None))
