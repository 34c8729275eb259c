"""Put images into requests. An image is encoded only when its request is sent, and is freed afterwards.

A photo's encoding can be ten times as large as its file, so a data set's images wouldn't fit in memory together.
"""

import base64
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainers.models.image_files import ImageFile, open_image

_MOST_PIXELS_AS_PNG = 2_000_000  # Larger images are sent as JPEG, because servers take only a few megabytes.
_LONGEST_JPEG_SIDE = 65_500  # pixels
# `open_image` changes the process's warning filters and shares its images, and saving an image writes to it.
_ONE_IMAGE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class ImagePart:
    """Stands for an image in a message's content, until the request is sent.

    This is a class and not a dict, so that no JSON from a row or from a client can make us send a local file.
    """

    file: ImageFile

    def encoded(self) -> dict[str, Any]:
        """Return OpenAI's content part. It has the pixels that a local model gets, and none of the file's metadata."""
        content = io.BytesIO()
        with _ONE_IMAGE_AT_A_TIME:
            image = open_image(self.file)
            is_large = image.width * image.height > _MOST_PIXELS_AS_PNG
            fits_jpeg = max(image.size) <= _LONGEST_JPEG_SIDE
            kind = "jpeg" if is_large and fits_jpeg else "png"
            image.save(content, kind, quality=95, exif=b"", comment=b"", icc_profile=None)
        url = f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def hashed(self) -> dict[str, Any]:
        """Return a content part that identifies the image by its file's hash, for a journal's key."""
        return {"type": "image_digest", "digest": self.file["digest"]}


def has_images(body: dict[str, Any]) -> bool:
    for message in body["messages"]:
        content = message.get("content")
        if isinstance(content, list) and any(isinstance(part, ImagePart) for part in content):
            return True
    return False


def replace_images(body: dict[str, Any], replace: Callable[[ImagePart], dict[str, Any]]) -> dict[str, Any]:
    """Return a copy of a request's body, with `replace(part)` in place of each `ImagePart`."""
    messages = []
    for message in body["messages"]:
        content = message.get("content")
        if isinstance(content, list):
            parts = [replace(part) if isinstance(part, ImagePart) else part for part in content]
            message = message | {"content": parts}
        messages.append(message)
    return body | {"messages": messages}
