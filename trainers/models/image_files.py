"""Open an image file so that the model sees what a person would see in an image viewer."""

import warnings
from functools import lru_cache
from pathlib import Path
from typing import TypedDict

import numpy as np
from PIL import ExifTags, Image

from trainers.runtime.errors import RunFailure
from trainers.runtime.files import digest_files

# Other formats are not allowed, because Pillow would run Ghostscript for some of them.
ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

# `ImageOps.exif_transpose` isn't used, because it also rewrites the other tags, and fails if one has the wrong type.
_ALREADY_UPRIGHT = 1
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageFile(TypedDict):
    """A reference to an image. Rows and caches store this, and never the pixels."""

    path: str
    digest: str  # This is a hash of the file's bytes at the time when the row was read.


class UnreadableImage(RunFailure):
    """An image can't be used. The message is a fragment, so that a caller can put the row's location before it."""


def open_image(file: ImageFile) -> Image.Image:
    """Return the image upright, in RGB, on a white background if it is transparent, and without its metadata.

    Raise `UnreadableImage` if the file is damaged, is too large, or has changed since its row was read.
    """
    return _load_image(file["path"], file["digest"])


# The two answers of a pair, and the sampled answers of a group, ask for the same image one after the other.
@lru_cache(2)
def _load_image(path: str, digest: str) -> Image.Image:
    """Check that the file still has the given digest and decode it. Turn any failure into an `UnreadableImage`."""
    try:
        if digest_files([Path(path)]) != digest:
            raise UnreadableImage(f"the image {path} has changed since the data was read. Restore the original file")
        image = _decode(path)
    except UnreadableImage:
        raise
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise UnreadableImage(
            f"the image {path} has more than {Image.MAX_IMAGE_PIXELS:,} pixels. Scale it down"
        ) from None
    except Exception as error:  # For a damaged file, Pillow's decoders raise errors of any type.
        raise UnreadableImage(f"the image {path} can't be read ({error}). Save it again as PNG or JPEG") from None

    # With its metadata, a processor would rotate the image again, and an encoder would copy the tags or fail on them.
    image.info = {}
    return image


def _decode(path: str) -> Image.Image:
    """Read an image file as upright RGB pixels. Pillow's warning about a huge image is raised as an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Pillow warns about each damaged metadata tag.
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        with Image.open(path, formats=ALLOWED_FORMATS) as image:
            return _convert_to_rgb(_turn_upright(image), path)


def _turn_upright(image: Image.Image) -> Image.Image:
    """Return the image rotated or flipped as its EXIF orientation says, or unchanged if that tag can't be read."""
    image.load()  # For a TIFF, loading already applies the orientation and removes the tag.
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, _ALREADY_UPRIGHT)
        transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(orientation)
    except Exception:  # Damaged metadata raises errors of any type, and a viewer would still show the pixels.
        return image
    return image if transpose is None else image.transpose(transpose)


def _convert_to_rgb(image: Image.Image, path: str) -> Image.Image:
    """Return the image in 8-bit RGB, with white behind any transparent parts. `path` is for the error message."""
    has_32_bit_values = image.mode in ("F", "I")
    if has_32_bit_values:
        raise UnreadableImage(
            f"the image {path} has 32-bit pixel values, so it is unknown which value means white. Save it with 8 bits "
            "per channel"
        )

    has_16_bit_values = image.mode.startswith("I;16")
    if has_16_bit_values:  # Pillow's own conversion would clip the values at 255 instead of scaling them.
        high_bytes = (np.asarray(image) >> 8).astype(np.uint8)
        image = Image.fromarray(high_bytes)

    if image.has_transparency_data:
        white_background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white_background, image.convert("RGBA"))
    return image.convert("RGB")
