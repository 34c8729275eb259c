"""Images in a trainer's batches, among which some rows may be text alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate.utils import send_to_device
from PIL import Image
from torch.utils.data import DataLoader
from transformers import Trainer

from trainers.models.images import Processor
from trainers.runtime.console import notice
from trainers.runtime.wrapping import Batch, wrap_method

IMAGE_KEYS = "image_keys"  # a number for each row of a batch, which tells rows of equal tokens apart
_NOT_ABOUT_IMAGES = ("input_ids", "attention_mask", "completion_mask", "label", "KL_", "ref_", IMAGE_KEYS)


class ImageCollator:
    """TRL's collators for images tokenise each batch themselves, so this adds to the one that takes our tokens."""

    def __init__(self, stock: Callable[[list], Batch], processor: Processor, adds_keys: bool) -> None:
        self.stock, self.processor, self.adds_keys = stock, processor, adds_keys

    def __call__(self, examples: list[dict[str, Any]]) -> Batch:
        batch = self.stock(examples)
        rows = [example.get("image_files") or [] for example in examples]
        rows *= len(batch["input_ids"]) // len(examples)  # the chosen sides, and then the rejected ones
        pixels = self.processor.pixels(rows)
        if not pixels:
            return batch
        batch |= pixels | self.processor.token_types(pixels, batch["input_ids"])
        if "KL_input_ids" in batch:
            types = self.processor.token_types(pixels, batch["KL_input_ids"])
            batch |= {f"KL_{name}": value for name, value in types.items()}
        if self.adds_keys:
            how = repr(self.processor.kwargs)
            digests = ("".join(file["digest"] + how for file in files).encode() for files in rows)
            batch[IMAGE_KEYS] = torch.tensor([xxhash.xxh3_64_intdigest(one) >> 1 if one else 0 for one in digests])
        return batch


def collate_images(trainer: Trainer, processor: Processor) -> None:
    """Those in each row's `image_files`."""
    trainer.args.remove_unused_columns = False

    @wrap_method(trainer)
    def _get_dataloader(original: Callable, *args: Any, **kwargs: Any) -> DataLoader:
        own = trainer.data_collator
        trainer.data_collator = ImageCollator(own, processor, adds_keys=hasattr(trainer, "reference_rows"))
        try:
            return original(*args, **kwargs)
        finally:
            trainer.data_collator = own


def image_inputs(batch: Mapping[str, Any], prefix: str = "") -> Batch:
    """What a model takes from a batch beside the tokens in `{prefix}input_ids`."""
    names = [name for name in batch if not name.startswith(_NOT_ABOUT_IMAGES)] if "pixel_values" in batch else []
    return {name: batch.get(prefix + name, batch[name]) for name in names}


def to_stored_batches(batches: list[Batch]) -> list[Batch]:
    """Return sampled micro-batches with their PIL images as tensors, so that loading them unpickles no objects."""
    stored: dict[int, torch.Tensor] = {}  # All answers to a prompt share its images, which are then written once.

    def to_tensor(image: Image.Image) -> torch.Tensor:
        if id(image) not in stored:
            stored[id(image)] = torch.from_numpy(np.array(image.convert("RGB")))
        return stored[id(image)]

    return [_convert_images(batch, to_tensor) for batch in batches]


def from_stored_batches(stored: list[Batch], device: torch.device) -> list[Batch] | None:
    """Return the micro-batches that were given to `to_stored_batches`, or None if they must be sampled again."""
    if any("pixel_values" in batch for batch in stored):
        # TRL reads only the images themselves, and would train on these answers as if they had none.
        notice("the checkpoint holds unused answers without their images, so those answers are sampled again")
        return None
    batches = [_convert_images(batch, lambda pixels: Image.fromarray(pixels.numpy())) for batch in stored]
    return send_to_device(batches, device)


def _convert_images(batch: Batch, convert: Callable[[Any], Any]) -> Batch:
    if "images" not in batch:
        return batch
    return batch | {"images": [[convert(image) for image in row or ()] for row in batch["images"]]}
