"""Images in a chat's text and tokens: the template writes one token for each, and the processor many in its place."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

from recipes.data.render.tokenise import Text
from recipes.data.types import IMAGE, BadRow, Message
from trainers.models.image_files import ImageFile, UnreadableImage

if TYPE_CHECKING:
    from trainers.models.images import Processor

_MISMATCH = "the chat template and the text don't give one image token for each image. Remove any that is typed"


def with_parts(message: Message, always: bool = False) -> Message:
    """As templates take a message with images."""
    if "image_files" not in message and not always:
        return message
    texts = message["content"].split(IMAGE) if "image_files" in message else [message["content"]]
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    content = [part for part in parts if part.get("text") != ""] or parts
    return {key: value for key, value in message.items() if key != "image_files"} | {"content": content}


def expanded(texts: list[Text], files: list[ImageFile], processor: Processor) -> tuple[list[Text], list[int]]:
    """With the number of image tokens that each image has."""
    try:
        expansions = list(map(processor.expansion, files))
    except UnreadableImage as error:
        raise BadRow(str(error)) from None
    stock, results = processor.stock, []
    if max(text.count(stock.image_token) for text, _ in texts) > len(files):
        raise BadRow(_MISMATCH)
    for text, spans in texts:
        [longer], [places] = stock.get_text_with_replacements([text], expansions)

        def moved(offset: int, places: list[dict] = places) -> int:
            before = [place for place in places if place["span"][1] <= offset]
            return offset + (before[-1]["new_span"][1] - before[-1]["span"][1] if before else 0)

        results.append(Text(longer, [(moved(start), moved(stop)) for start, stop in spans]))
    return results, list(map(processor.count_tokens, expansions))


def images_shown(rows: list[list[int]], sizes: list[int], processor: Processor) -> int:
    """How many of a chat's first images are in a record's rows of tokens. Each is whole, and in all of the rows."""
    counts, totals = {ids.count(processor.image_token_id) for ids in rows}, [0, *accumulate(sizes)]
    if len(counts) > 1:
        raise BadRow("the two answers have other images. Move the images into the prompt")
    if not counts <= set(totals):
        raise BadRow(_MISMATCH)
    return totals.index(counts.pop())
