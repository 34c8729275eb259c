"""Add images to a trainer's batches, and store such batches in checkpoints. Some rows of a batch may have no images."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from accelerate.utils import send_to_device
from PIL import Image
from torch.utils.data import DataLoader
from transformers import Trainer

from trainers.models.image_files import ImageFile
from trainers.models.images import Processor
from trainers.runtime.console import notice
from trainers.runtime.wrapping import Batch, wrap_method

# A batch's column with a hash of each row's images. With it, the reference table tells apart rows of equal tokens.
IMAGE_KEYS = "image_keys"
# A column of a batch whose name starts with none of these comes from the image processor.
_OTHER_COLUMN_PREFIXES = ("input_ids", "attention_mask", "completion_mask", "label", "KL_", "ref_", IMAGE_KEYS)

AnyImage = TypeVar("AnyImage", Image.Image, torch.Tensor)


class ImageCollator:
    """Adds each row's images to the batches of a collator for tokenised text.

    TRL's own collators for images can't be used, because they tokenise each batch again.
    """

    def __init__(self, text_collator: Callable[[list], Batch], processor: Processor, adds_image_keys: bool) -> None:
        self.text_collator = text_collator
        self.processor = processor
        self.adds_image_keys = adds_image_keys

    def __call__(self, examples: list[dict[str, Any]]) -> Batch:
        """Return the text collator's batch, with the processor's outputs for the examples' `image_files`."""
        batch = self.text_collator(examples)
        # A batch of preference pairs has two rows for each example: all chosen rows, and then all rejected rows.
        rows_per_example = len(batch["input_ids"]) // len(examples)
        files_by_row = [example.get("image_files") or [] for example in examples] * rows_per_example
        pixels = self.processor.process_images(files_by_row)
        if not pixels:
            return batch

        batch |= pixels | self.processor.token_types(pixels, batch["input_ids"])
        if "KL_input_ids" in batch:  # KTO also runs each prompt with another row's answer.
            kl_token_types = self.processor.token_types(pixels, batch["KL_input_ids"])
            batch |= {f"KL_{name}": value for name, value in kl_token_types.items()}
        if self.adds_image_keys:
            settings = repr(self.processor.kwargs)
            batch[IMAGE_KEYS] = torch.tensor([_hash_images(files, settings) for files in files_by_row])
        return batch


def _hash_images(files: Sequence[ImageFile], processor_settings: str) -> int:
    """Return a hash of a row's images and of how they are processed, or 0 if it has none. It fits into an int64."""
    if not files:
        return 0
    description = "".join(file["digest"] + processor_settings for file in files)
    return xxhash.xxh3_64_intdigest(description.encode()) >> 1


def collate_images(trainer: Trainer, processor: Processor) -> None:
    """Patch a trainer so that each of its data loaders adds the images in the rows' `image_files` to the batches."""
    trainer.args.remove_unused_columns = False  # Trainer would remove `image_files`.

    @wrap_method(trainer)
    def _get_dataloader(original: Callable, *args: Any, **kwargs: Any) -> DataLoader:
        text_collator = trainer.data_collator
        has_reference_table = hasattr(trainer, "reference_rows")
        trainer.data_collator = ImageCollator(text_collator, processor, adds_image_keys=has_reference_table)
        try:
            return original(*args, **kwargs)
        finally:
            trainer.data_collator = text_collator


def image_inputs(batch: Mapping[str, torch.Tensor], prefix: str = "") -> Batch:
    """Return the image inputs that a model needs with the batch's `{prefix}input_ids`, or {} if there are no images.

    Where the batch has an input both with and without the prefix, as in `KL_token_type_ids`, the prefixed one is used.
    """
    if "pixel_values" not in batch:
        return {}
    names = [name for name in batch if not name.startswith(_OTHER_COLUMN_PREFIXES)]
    return {name: batch.get(prefix + name, batch[name]) for name in names}


def to_stored_batches(batches: list[Batch]) -> list[Batch]:
    """Return sampled micro-batches with their PIL images as tensors, so that loading them unpickles no objects."""
    tensors: dict[int, torch.Tensor] = {}  # All answers to a prompt share its images, which are then written once.

    def to_tensor(image: Image.Image) -> torch.Tensor:
        if id(image) not in tensors:
            tensors[id(image)] = torch.from_numpy(np.array(image.convert("RGB")))
        return tensors[id(image)]

    return [_convert_images(batch, to_tensor) for batch in batches]


def from_stored_batches(stored: list[Batch], device: torch.device) -> list[Batch] | None:
    """Return the micro-batches that were given to `to_stored_batches`, or None if they must be sampled again."""
    if any("pixel_values" in batch for batch in stored):
        # These have only the processor's outputs. TRL reads the images themselves, so it would train without any.
        notice(
            "The checkpoint has sampled answers that are still to be trained on, but not their images, so those "
            "answers are sampled again."
        )
        return None

    def to_image(pixels: torch.Tensor) -> Image.Image:
        return Image.fromarray(pixels.numpy())

    batches = [_convert_images(batch, to_image) for batch in stored]
    return send_to_device(batches, device)


def _convert_images(batch: Batch, convert: Callable[[AnyImage], object]) -> Batch:
    """Return the batch with `convert` applied to each image in its `images`, which has a list or None for each row."""
    if "images" not in batch:
        return batch
    converted = [[convert(image) for image in row_images or ()] for row_images in batch["images"]]
    return batch | {"images": converted}
