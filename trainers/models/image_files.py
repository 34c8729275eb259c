"""Open an image file so that it looks as it does in a viewer."""

import warnings
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

import numpy as np
from PIL import ExifTags, Image

from trainers.runtime.errors import RunFailure
from trainers.runtime.files import digest_files

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow would run Ghostscript for some others
# By EXIF orientation. `ImageOps.exif_transpose` also writes the other tags anew, which fails if one is mistyped.
_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageFile(TypedDict):
    path: str
    digest: str


class UnreadableImage(RunFailure):
    pass


def open_image(file: ImageFile) -> Image.Image:
    """Return the pixels alone: upright, in RGB, and with white behind what is transparent."""
    return _opened(file["path"], file["digest"])


@lru_cache(2)  # a pair and a group ask for the same one in a row
def _opened(path: str, digest: str) -> Image.Image:
    try:
        if digest_files([Path(path)]) != digest:
            raise UnreadableImage(f"the image {path} has changed since it was read. Restore it")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Pillow warns of each damaged tag
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as stored:
                image = _in_rgb(_upright(stored), path)
    except UnreadableImage:
        raise
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        limit = f"{Image.MAX_IMAGE_PIXELS:,}"
        raise UnreadableImage(f"the image {path} has more than {limit} pixels. Scale it down") from None
    except Exception as error:  # Pillow's decoders raise errors of any type for a damaged file
        raise UnreadableImage(f"the image {path} can't be read ({error}). Save it anew, as PNG or JPEG") from None
    # Otherwise a processor would turn the image again, and an encoder would copy the metadata or fail on it.
    image.info = {}
    return image


def _upright(image: Image.Image) -> Image.Image:
    """Return the image turned as its orientation says, or as it is stored if no orientation can be read."""
    image.load()  # this turns a TIFF, and removes its orientation
    try:
        turn = _TURN_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata raises errors of any type, and a viewer shows the pixels all the same
        return image
    return image if turn is None else image.transpose(turn)


def _in_rgb(image: Image.Image, path: str) -> Image.Image:
    if image.mode in ("F", "I"):
        raise UnreadableImage(f"the image {path} has 32-bit values, which have no fixed white. Save it with 8 bits")
    if image.mode.startswith("I;16"):  # Pillow would clip it to 8 bits
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
