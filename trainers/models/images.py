"""Turn image files into the tokens and tensors that a vision-language model takes.

An image goes through three forms:

    {"path": "/data/img/0.png", "digest": "9f2c..."}      an `ImageFile`, which is all that rows and caches store
    <image> Which shop?                                   the chat template's text, with one token for the image
    <image><image> ... <image> Which shop?                the same text, with that token replaced by its expansion

The pixels are read only when a batch is built.
"""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from transformers import PROCESSOR_MAPPING, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from trainers.models.image_files import ImageFile, UnreadableImage, open_image
from trainers.models.portable import edit_json_file
from trainers.models.source import ModelSource
from trainers.models.towers import PROCESSOR_FILES
from trainers.runtime.errors import Refusal

# Some models are told which tokens belong to an image, in an input with one of these names.
_TOKEN_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")
_MAX_CACHED_SIZES = 1024  # A server may get images of new sizes for as long as it runs.


class Processor:
    """Wraps a model's transformers processor. That is loaded at first use, so training on text alone never needs it."""

    def __init__(self, source: ModelSource, tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any] | None) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self.kwargs = kwargs or {}  # These are the user's --processor_kwargs.
        # The model replaces each token with this id by one output vector of its vision tower.
        self.image_token_id: int = source.config.image_token_id
        self._expansions_by_image_size: dict[tuple[int, int], str] = {}

    @classmethod
    def for_model(
        cls, source: ModelSource, tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any] | None
    ) -> "Processor | None":
        """Return the model's processor, or None if the model takes no images. Refuse unusable --processor_kwargs."""
        takes_images = source.has_towers and getattr(source.config, "image_token_id", None) is not None
        if not takes_images:
            if kwargs:
                raise Refusal(f"--processor_kwargs has no effect, because {source.name} takes no images. Remove it.")
            return None

        processor = cls(source, tokenizer, kwargs)
        if kwargs:
            _ = (
                processor.hf_processor
            )  # Loading it checks the settings, so a wrong one is refused before any other work.
        return processor

    @cached_property
    def hf_processor(self) -> ProcessorMixin:
        """The model's transformers processor, set up with --processor_kwargs and with this run's chat template."""
        processor = self._load_processor()
        self._check_kwargs(processor)

        processor.chat_template = self.tokenizer.chat_template
        # TRL's trainers that generate tokenise their prompts twice, and use the token types from the second call with
        # the tokens from the first. The two line up only with left padding and without added special tokens.
        processor.tokenizer.padding_side = "left"
        processor.text_kwargs = getattr(processor, "text_kwargs", {}) | {"add_special_tokens": False}
        return processor

    @property
    def settings(self) -> dict[str, Any]:
        """All settings of the image processor, with --processor_kwargs applied."""
        return self.hf_processor.image_processor.to_dict()

    def save_settings(self, folder: Path) -> None:
        """Apply --processor_kwargs to the model's processor files, which must already have been copied to `folder`."""
        if not self.kwargs:
            return
        with edit_json_file(folder / "preprocessor_config.json") as config:
            config.update(self.settings)
        with edit_json_file(folder / "processor_config.json") as config:
            if "image_processor" in config:
                config["image_processor"].update(self.settings)

    def expansion(self, file: ImageFile) -> str:
        """Return the run of tokens, as text, that replaces the single token which the chat template wrote for an image.

        The result depends only on the image's size, so it is cached by that.
        """
        image = open_image(file)
        if image.size not in self._expansions_by_image_size:
            if len(self._expansions_by_image_size) >= _MAX_CACHED_SIZES:
                self._expansions_by_image_size.clear()
            self._expansions_by_image_size[image.size] = self._compute_expansion(image, file["path"])
        return self._expansions_by_image_size[image.size]

    def count_tokens(self, expansion: str) -> int:
        """Return the number of image tokens in an image's expansion, not counting the delimiter tokens around them."""
        image_token = self.tokenizer.convert_ids_to_tokens(self.image_token_id)
        return expansion.count(image_token)

    def process_images(self, rows: Iterable[Sequence[ImageFile]]) -> dict[str, torch.Tensor]:
        """Open and process each row's images, and return `pixel_values` and the processor's other image outputs.

        Rows without images are skipped. Any token types in the result describe a dummy text and not the rows' real
        tokens, so replace them with the result of `token_types`.
        """
        images_by_row = [[open_image(file) for file in files] for files in rows if files]
        if not images_by_row:
            return {}
        dummy_texts = [self.hf_processor.image_token * len(images) for images in images_by_row]
        outputs = self.hf_processor(text=dummy_texts, images=images_by_row, padding=True, return_tensors="pt")
        return {name: value for name, value in outputs.items() if name not in ("input_ids", "attention_mask")}

    def token_types(self, pixels: dict[str, torch.Tensor], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the model inputs that are 1 at the image tokens of `input_ids` and 0 elsewhere, or {} if it has none.

        `pixels` holds the processor's outputs for the batch, whose keys show which such inputs the model takes.
        """
        names = [name for name in _TOKEN_TYPE_INPUTS if name in pixels]
        if not names:
            return {}
        image_token_ids = input_ids.new_tensor(self.hf_processor.image_token_ids)
        return {name: torch.isin(input_ids, image_token_ids).long() for name in names}

    def _load_processor(self) -> ProcessorMixin:
        """Load the transformers processor from the model, or from its base model if the model has no such files."""
        source = self.source
        has_own_processor = any(source.file(file_name) for file_name in PROCESSOR_FILES)
        name = source.name if has_own_processor else source.base
        revision = source.revision if has_own_processor else source.base_revision
        hub_options = {"revision": revision, "cache_dir": source.cache_dir}

        try:
            image_processor = AutoImageProcessor.from_pretrained(name, **hub_options, **self.kwargs)
            tokenizer = copy.deepcopy(self.tokenizer)  # Some processors add tokens to the tokenizer that they get.
            processor_class = _without_video(PROCESSOR_MAPPING[type(source.config)])
            return processor_class.from_pretrained(
                name, **hub_options, image_processor=image_processor, tokenizer=tokenizer
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError) as error:
            first_line, _, _ = str(error).strip().partition("\n")
            raise Refusal(f"Can't load the image processor of {name}: {first_line.rstrip('.')}.") from error

    def _check_kwargs(self, processor: ProcessorMixin) -> None:
        """Refuse --processor_kwargs that the image processor would ignore, and switches that aren't true or false."""
        image_processor = processor.image_processor
        # The processor passes its own `images_kwargs` on every call, and those would override the user's values.
        overridden = getattr(processor, "images_kwargs", {}).keys()
        supported = sorted(image_processor.valid_kwargs.__annotations__.keys() - overridden)
        unsupported = sorted(self.kwargs.keys() - supported)
        if unsupported:
            raise Refusal(
                f"--processor_kwargs sets {unsupported[0]}, which {type(image_processor).__name__} doesn't support. "
                f"The supported settings are {', '.join(supported)}."
            )

        for name, value in self.kwargs.items():
            if name.startswith("do_") and not isinstance(value, bool):
                raise Refusal(f"In --processor_kwargs, {name} must be true or false.")

    def _compute_expansion(self, image: Image, path: str) -> str:
        """Run the processor on one image, and return the text with which it replaces the single image token."""
        try:
            outputs = self.hf_processor(
                text=[self.hf_processor.image_token], images=[[image]], return_text_replacement_offsets=True
            )
        except (ValueError, TypeError) as error:
            raise UnreadableImage(
                f"the model's processor refuses the image {path} ({error}). Change the image or --processor_kwargs"
            ) from None

        if "text_replacement_offsets" not in outputs:
            raise Refusal(
                f"Images can't be used with this model, because its processor, "
                f"{type(self.hf_processor).__name__}, doesn't "
                "report which tokens belong to an image. Use another model."
            )
        replacements_in_text = outputs["text_replacement_offsets"][0]
        return replacements_in_text[0]["replacement"]


class RowImages(NamedTuple):
    """The image files of each row in a list of token sequences, and the processor that turns them into model inputs."""

    processor: Processor | None = None
    files: Sequence[Sequence[ImageFile]] = ()

    def select_rows(self, indices: Iterable[int]) -> "RowImages":
        """Return the images of only the rows at these indices, in that order."""
        selected_files = [self.files[index] for index in indices] if self.files else ()
        return RowImages(self.processor, selected_files)

    def model_inputs(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the image tensors to pass to the model along with `input_ids`, the padded tokens of these rows."""
        if self.processor is None:
            return {}
        pixels = {name: value.to(input_ids.device) for name, value in self.processor.process_images(self.files).items()}
        return pixels | self.processor.token_types(pixels, input_ids)


NO_IMAGES = RowImages()


def _without_video(processor_class: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """Return a version of the processor class that loads no video processor.

    A video processor would need torchvision, and rows never have videos.
    """
    all_parts = processor_class.get_attributes()
    if "video_processor" not in all_parts:
        return processor_class
    parts = [name for name in all_parts if name != "video_processor"]
    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda _: parts)})
