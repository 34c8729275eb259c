"""Put a chat's images into its text, and check that they are still there in its tokens.

A chat template writes a single image token for each image. The model's processor then replaces that token with as
many tokens as the image needs.
"""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, TypedDict

from recipes.data.render.tokenise import Text
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Message
from trainers.models.image_files import ImageFile, UnreadableImage

if TYPE_CHECKING:
    from trainers.models.images import Processor

_WRONG_NUMBER_OF_IMAGE_TOKENS = (
    "after the chat template is applied, the text doesn't have exactly one image token for each image. If the row's "
    "own text spells out the model's image token, remove it"
)


class _Replacement(TypedDict):
    """Where the processor replaced one image token, as character offsets."""

    span: tuple[int, int]  # The single token, in the original text.
    new_span: tuple[int, int]  # The tokens that replace it, in the expanded text.


def with_content_parts(message: Message, always: bool = False) -> Message:
    """Return the message with its content as a list of text and image parts, as chat templates for images expect.

    A message without images is returned unchanged, unless `always` is set.
    """
    has_images = "image_files" in message
    if not has_images and not always:
        return message

    texts = message["content"].split(IMAGE_PLACEHOLDER) if has_images else [message["content"]]
    parts = []
    for index, text in enumerate(texts):
        if index > 0:
            parts.append({"type": "image"})
        if text != "":
            parts.append({"type": "text", "text": text})
    if not parts:  # An empty message still needs one part.
        parts.append({"type": "text", "text": ""})

    without_files = {key: value for key, value in message.items() if key != "image_files"}
    return without_files | {"content": parts}


def expand_image_tokens(
    texts: list[Text], files: list[ImageFile], processor: Processor
) -> tuple[list[Text], list[int]]:
    """Replace each single image token in the texts with all the tokens that its image needs.

    Return the new texts, with their answer spans shifted to match, and the number of image tokens of each image.
    """
    try:
        expansions = [processor.expansion(file) for file in files]
    except UnreadableImage as error:
        raise BadRow(str(error)) from None

    most_image_tokens = max(text.count(processor.hf_processor.image_token) for text, _ in texts)
    if most_image_tokens > len(files):
        raise BadRow(_WRONG_NUMBER_OF_IMAGE_TOKENS)

    new_texts = []
    for text, spans in texts:
        [new_text], [replacements] = processor.hf_processor.get_text_with_replacements([text], expansions)
        new_spans = [(_shift_offset(start, replacements), _shift_offset(stop, replacements)) for start, stop in spans]
        new_texts.append(Text(new_text, new_spans))
    token_counts = [processor.count_tokens(expansion) for expansion in expansions]
    return new_texts, token_counts


def _shift_offset(offset: int, replacements: list[_Replacement]) -> int:
    """Return where a character offset ends up once the image tokens before it have been expanded."""
    added_characters = 0
    for replacement in replacements:
        _, old_end = replacement["span"]
        _, new_end = replacement["new_span"]
        if old_end <= offset:
            added_characters = new_end - old_end  # This includes the growth from all earlier replacements.
    return offset + added_characters


def count_images_in_record(rows: list[list[int]], sizes: list[int], processor: Processor) -> int:
    """Return how many of a chat's images, counted from the first, appear in one training record.

    `rows` are the record's token sequences, of which a preference pair has two. `sizes` gives the number of image
    tokens of each image. Raise `BadRow` unless all sequences hold the same images, and each image is complete.
    """
    token_counts = {ids.count(processor.image_token_id) for ids in rows}
    if len(token_counts) > 1:
        raise BadRow("the chosen and the rejected answer have different images. Move the images into the prompt")

    tokens_of_first_images = [0, *accumulate(sizes)]  # Item n is the number of tokens of the first n images.
    if not token_counts.issubset(tokens_of_first_images):
        raise BadRow(_WRONG_NUMBER_OF_IMAGE_TOKENS)
    return tokens_of_first_images.index(token_counts.pop())
