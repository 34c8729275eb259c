"""Images as a person sees them, and as a vision-language model takes them.

{"path": "/data/img/0.png", "digest": "9f2c..."}      an `ImageFile`, which is all that rows and caches hold
<image> Which shop?                                   the chat template's text
<image><image> ... <image> Which shop?                with the processor's `expansion` of that image
"""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PROCESSOR_MAPPING, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from trainers.models.image_files import ImageFile, UnreadableImage, open_image
from trainers.models.portable import edited
from trainers.models.source import ModelSource
from trainers.models.towers import PROCESSOR_FILES
from trainers.runtime.errors import Refusal

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Processor:
    """A model's own processor. It loads at first use, so that training on text needs none."""

    def __init__(self, source: ModelSource, tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any] | None) -> None:
        self.source, self.tokenizer, self.kwargs = source, tokenizer, kwargs or {}
        self.image_token_id: int = source.config.image_token_id  # each stands for one of the tower's outputs
        self._expansions: dict[tuple[int, int], str] = {}

    @classmethod
    def of(cls, source: ModelSource, tokenizer: PreTrainedTokenizerBase, kwargs: dict | None) -> "Processor | None":
        if not (source.has_towers and getattr(source.config, "image_token_id", None) is not None):
            if kwargs:
                raise Refusal(f"--processor_kwargs has no effect: {source.name} takes no images. Leave it out.")
            return None
        processor = cls(source, tokenizer, kwargs)
        if kwargs:
            _ = processor.stock  # so that a wrong setting is refused now
        return processor

    @cached_property
    def stock(self) -> ProcessorMixin:
        source = self.source
        is_saved = any(map(source.file, PROCESSOR_FILES))
        name, revision = (source.name, source.revision) if is_saved else (source.base, source.base_revision)
        where = {"revision": revision, "cache_dir": source.cache_dir}
        try:
            images = AutoImageProcessor.from_pretrained(name, **where, **self.kwargs)
            # Some processors add tokens to their tokenizer.
            parts = {"image_processor": images, "tokenizer": copy.deepcopy(self.tokenizer)}
            processor = _without_video(PROCESSOR_MAPPING[type(source.config)]).from_pretrained(name, **where, **parts)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise Refusal(f"Can't load the image processor of {name}: {reason}") from error
        known = sorted(images.valid_kwargs.__annotations__.keys() - getattr(processor, "images_kwargs", {}).keys())
        for unknown in sorted(self.kwargs.keys() - known):
            raise Refusal(
                f"--processor_kwargs: {type(images).__name__} takes no {unknown}. It takes {', '.join(known)}."
            )
        for name, value in self.kwargs.items():
            if name.startswith("do_") and not isinstance(value, bool):
                raise Refusal(f"--processor_kwargs: {name} takes true or false.")
        processor.chat_template = self.tokenizer.chat_template
        # TRL's samplers tokenise their prompts twice, and lay the second call's token types over the first's tokens.
        processor.tokenizer.padding_side = "left"
        processor.text_kwargs = getattr(processor, "text_kwargs", {}) | {"add_special_tokens": False}
        return processor

    @property
    def settings(self) -> dict[str, Any]:
        return self.stock.image_processor.to_dict()

    def save_settings(self, folder: Path) -> None:
        """Over the model's own, which have been copied there."""
        for name in ("preprocessor_config.json", "processor_config.json") if self.kwargs else ():
            with edited(folder / name) as config:
                own = config if name.startswith("pre") else config.get("image_processor", {})
                own.update(self.settings)

    def expansion(self, file: ImageFile) -> str:
        """The text that takes the place of the template's one token. It depends on the image's size alone."""
        image = open_image(file)
        if image.size not in self._expansions:
            try:
                found = self.stock(
                    text=[self.stock.image_token], images=[[image]], return_text_replacement_offsets=True
                )
            except (ValueError, TypeError) as error:
                raise UnreadableImage(f"the processor refuses {file['path']} ({error}). Change one of them") from None
            if "text_replacement_offsets" not in found:
                raise Refusal(
                    f"{type(self.stock).__name__} doesn't say which tokens are an image's. Use another model."
                )
            self._expansions[image.size] = found["text_replacement_offsets"][0][0]["replacement"]
        return self._expansions[image.size]

    def count_tokens(self, expansion: str) -> int:
        """Without the markers around them."""
        return expansion.count(self.tokenizer.convert_ids_to_tokens(self.image_token_id))

    def pixels(self, rows: Iterable[Sequence[ImageFile]]) -> dict[str, torch.Tensor]:
        """The processor's outputs for those rows that have images. Its token types are for other tokens than ours."""
        images = [list(map(open_image, files)) for files in rows if files]
        if not images:
            return {}
        texts = [self.stock.image_token * len(own) for own in images]
        found = self.stock(text=texts, images=images, padding=True, return_tensors="pt")
        return {name: value for name, value in found.items() if name not in ("input_ids", "attention_mask")}

    def token_types(self, pixels: dict[str, torch.Tensor], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """For a model that is told which tokens are an image's."""
        names = [name for name in _TOKEN_TYPES if name in pixels]
        ids = input_ids.new_tensor(self.stock.image_token_ids) if names else None
        return {name: torch.isin(input_ids, ids).long() for name in names}  # type: ignore[arg-type]


class RowImages(NamedTuple):
    """The images of each of several rows of tokens."""

    processor: Processor | None = None
    files: Sequence[Sequence[ImageFile]] = ()

    def of(self, indices: Iterable[int]) -> "RowImages":
        return RowImages(self.processor, [self.files[index] for index in indices] if self.files else ())

    def inputs(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the model takes beside these rows' padded tokens."""
        if self.processor is None:
            return {}
        pixels = {name: value.to(input_ids.device) for name, value in self.processor.pixels(self.files).items()}
        return pixels | self.processor.token_types(pixels, input_ids)


NO_IMAGES = RowImages()


def _without_video(kind: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """A video processor needs torchvision, and no row has a video."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    if parts == kind.get_attributes():
        return kind
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
