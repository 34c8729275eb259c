"""Cache the image features of a frozen vision tower, so that each image is encoded once.

Without the cache, the same image is encoded for both sides of a preference pair, for each sampled answer, and again for
the reference pass.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import xxhash
from peft import PeftModel
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from trainers.compact.path import unwrap_peft_model
from trainers.models.towers import tower_names

_MAX_CACHE_BYTES = 128 << 20
_MAX_CACHE_ENTRIES = 2048  # For small features, an entry takes far more memory than its tensors do.
_UNUSED_OUTPUTS = {"last_hidden_state", "hidden_states"}  # The language model doesn't read these outputs of a tower.

_ImageInputs = dict[str, torch.Tensor]  # `pixel_values`, and any other tensors that describe the same images.
_Features: TypeAlias = torch.Tensor | Sequence["_Features"]  # Some models return a tensor for each image.


def encode_images_once(model: PreTrainedModel | PeftModel) -> None:
    """Patch `get_image_features` of a model whose vision tower is frozen to cache the features of recent images.

    Each image is encoded by itself, so that its features are the same whether or not they come from the cache.
    """
    model = unwrap_peft_model(model)
    backbone = model.base_model
    towers = [model.get_submodule(name) for name in tower_names(model)]
    original = getattr(backbone, "get_image_features", None)
    if original is None:
        return
    parameter_names = list(inspect.signature(original).parameters)
    cache = _FeatureCache(original, towers, model.config.get_text_config().hidden_size)

    @functools.wraps(original)  # `generate` reads the signature.
    def get_image_features(*args: Any, **kwargs: Any) -> ModelOutput:
        arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
        output = cache.features_of_batch(arguments)
        return original(*args, **kwargs) if output is None else output

    backbone.get_image_features = get_image_features


class _CacheEntry(NamedTuple):
    output: ModelOutput
    num_bytes: int


class _FeatureCache:
    """Encodes images one at a time with a model's original `get_image_features`, and keeps the most recently used."""

    def __init__(self, encode: Callable[..., ModelOutput], towers: list[torch.nn.Module], hidden_size: int) -> None:
        self.encode = encode
        self.towers = towers
        self.hidden_size = hidden_size
        self.entries: dict[bytes, _CacheEntry] = {}  # The most recently used entry comes last.
        self.is_supported = True  # This turns False for good once the model returns features of an unknown form.

    def features_of_batch(self, arguments: Mapping[str, object]) -> ModelOutput | None:
        """Return what `get_image_features(**arguments)` would, or None if the batch can't be encoded image by image."""
        if not self.is_supported:
            return None
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        options = {name: value for name, value in arguments.items() if name not in tensors}

        outputs = [self._features_of_image(image, options) for image in _split_by_image(tensors)]
        if any(output is None for output in outputs):
            self.is_supported = False
        if not outputs or not self.is_supported:
            return None
        self._evict_least_recently_used()
        return _concatenate_outputs(outputs)

    def _features_of_image(self, image: _ImageInputs, options: Mapping[str, object]) -> ModelOutput | None:
        """Return one image's features, from the cache if possible, or None if the model's output is of unknown form."""
        key = _cache_key(image)
        entry = self.entries.pop(key, None)  # Inserting the entry again marks it as the most recently used.
        if entry is None:
            output = self._encode_in_eval_mode(image, options)
            if not _can_concatenate(output, self.hidden_size):
                return None
            used_output = type(output)(**{name: output[name] for name in output.keys() - _UNUSED_OUTPUTS})
            num_bytes = sum(tensor.nbytes for tensor in _all_tensors(used_output.to_tuple()))
            entry = _CacheEntry(used_output, num_bytes)
        self.entries[key] = entry
        return entry.output

    def _encode_in_eval_mode(self, image: _ImageInputs, options: Mapping[str, object]) -> ModelOutput:
        """Encode an image without gradients, with the vision towers in eval mode meanwhile."""
        were_training = [tower.training for tower in self.towers]
        with torch.no_grad():
            for tower in self.towers:
                tower.eval()
            output = self.encode(**image, **options)
        for tower, was_training in zip(self.towers, were_training, strict=True):
            tower.train(was_training)
        return output

    def _evict_least_recently_used(self) -> None:
        """Remove the oldest entries until the cache is within its size limit."""
        total_bytes = sum(entry.num_bytes for entry in self.entries.values())
        while total_bytes > _MAX_CACHE_BYTES or len(self.entries) > _MAX_CACHE_ENTRIES:
            oldest_key = next(iter(self.entries))
            total_bytes -= self.entries.pop(oldest_key).num_bytes


def _split_by_image(inputs: _ImageInputs) -> list[_ImageInputs]:
    """Split a batch's image tensors into the inputs of each image. Return [] if their layout is unknown or padded.

    Most processors give each image one row of `pixel_values`. Some concatenate the patches of all images there, and
    give each image's grid of patches in `image_grid_thw`.
    """
    pixel_values = inputs["pixel_values"]
    grids = inputs.get("image_grid_thw")
    num_images = len(pixel_values if grids is None else grids)

    pieces_by_name: dict[str, Sequence[torch.Tensor]] = {}
    for name, value in inputs.items():
        if name != "pixel_values":
            pieces_by_name[name] = value.split(1) if value.dim() else ()
    rows_per_image = 1 if grids is None else grids.prod(-1).tolist()
    pieces_by_name["pixel_values"] = pixel_values.split(rows_per_image)

    # A row that has only text may be padded with an image of zeros.
    has_padding_image = not all(pixels.any() for pixels in pieces_by_name["pixel_values"])
    if has_padding_image or any(len(pieces) != num_images for pieces in pieces_by_name.values()):
        return []
    return [{name: pieces[index] for name, pieces in pieces_by_name.items()} for index in range(num_images)]


def _cache_key(image: _ImageInputs) -> bytes:
    """Return a hash of one image's tensors, and of whether autocast is on, since that changes the features too."""
    is_autocast_enabled = torch.is_autocast_enabled(image["pixel_values"].device.type)
    digest = xxhash.xxh3_128(repr(is_autocast_enabled).encode())
    for tensor in image.values():
        digest.update(repr(tensor.shape).encode())
        digest.update(tensor.contiguous().cpu().view(torch.uint8).numpy().data)
    return digest.digest()


def _can_concatenate(output: object, hidden_size: int) -> bool:
    """Return whether an output of `get_image_features` has only known fields, and the language model's hidden size."""
    if not isinstance(output, Mapping):
        return False
    other_fields = output.keys() - _UNUSED_OUTPUTS - {"deepstack_features"}
    if other_fields != {"pooler_output"}:
        return False
    return all(tensor.shape[-1] == hidden_size for tensor in _all_tensors(output["pooler_output"]))


def _concatenate_outputs(outputs: list[ModelOutput]) -> ModelOutput:
    """Combine the outputs of `get_image_features` for single images into the output for their batch."""
    fields = {"pooler_output": _concatenate_features([output.pooler_output for output in outputs])}
    if "deepstack_features" in outputs[0]:  # These are further features, one for each of the first decoder layers.
        features_by_layer = zip(*(output.deepstack_features for output in outputs), strict=True)
        fields["deepstack_features"] = [_concatenate_features(list(features)) for features in features_by_layer]
    return type(outputs[0])(**fields)


def _concatenate_features(features_by_image: list[_Features]) -> _Features:
    """Concatenate several images' features: tensors into one tensor, and sequences of tensors into one list."""
    if torch.is_tensor(features_by_image[0]):
        return torch.cat(cast(list[torch.Tensor], features_by_image))
    return [item for features in features_by_image for item in features]


def _all_tensors(features: _Features) -> list[torch.Tensor]:
    """Return all the tensors in a tensor or in nested sequences of tensors, as a flat list."""
    if isinstance(features, torch.Tensor):
        return [features]
    return [tensor for item in features for tensor in _all_tensors(item)]
