"""Damaged metadata never ends a command: the image is used, upright if its orientation can be read, or is a bad row."""

import base64
import io
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from recipes.inference.client.messages import image_part
from trainers.models.image_files import ImageFile, UnreadableImage, open_image
from trainers.runtime.files import digest_files

from support import tiny

UPRIGHT = np.zeros((32, 16, 3), np.uint8)
UPRIGHT[:16] = 255  # white above black
UPRIGHT[16:, :8] = 128
TEXT, SHORT, RATIONAL = 2, 3, 5  # TIFF's types
MISTYPED_TAGS = [(0x011A, TEXT, 3, b"72\0\0"), (0x0128, TEXT, 3, b"in\0\0"), (0x0131, RATIONAL, 1, b"\x08\0\0\0")]


def exif(orientation: int, *other_tags: tuple[int, int, int, bytes]) -> bytes:
    """Return an EXIF block. Each tag is its number, type, count and value, which Pillow would refuse to write."""
    tags = [(0x0112, SHORT, 1, struct.pack("<I", orientation)), *other_tags]
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + b"\0\0\0\0"


def save_sideways(path: Path, metadata: bytes) -> Path:
    Image.fromarray(UPRIGHT).rotate(90, expand=True).save(path, exif=metadata, quality=100, lossless=True)
    return path


def image_file(path: Path) -> ImageFile:
    return {"path": str(path), "digest": digest_files([path])}


def test_a_mistyped_tag_leaves_an_image_upright_locally_and_for_a_server(tokens, vision_models, serve, cli, tmp_path):
    paths = [
        save_sideways(tmp_path / f"{tag[0]}.{kind}", exif(6, tag))
        for tag in MISTYPED_TAGS
        for kind in ("jpg", "png", "webp")
    ]
    rows = [{"image": path.name, "question": f"why {path.name}", "answer": "red"} for path in paths]
    data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    records = tokens(data, model_name_or_path=vision_models("gemma3"))
    images = [open_image(record["image_files"][0]) for record in records]

    server = serve(lambda _: "cat")
    cli("generate", "big", base_url=server.url, dataset_name=data)
    for body in server.bodies[-len(paths) :]:
        url = body["messages"][-1]["content"][0]["image_url"]["url"]
        images.append(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))

    assert len(images) == 2 * len(paths)
    for image in images:
        np.testing.assert_allclose(np.asarray(image, int), UPRIGHT, atol=3)
        assert not image.getexif()


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_applied_as_pillow_applies_it(orientation, kind, tmp_path):
    path = save_sideways(tmp_path / f"a.{kind}", exif(orientation))
    with Image.open(path) as stored:
        expected = ImageOps.exif_transpose(stored).convert("RGB")
    np.testing.assert_array_equal(open_image(image_file(path)), expected)


def test_an_image_whose_metadata_cant_be_read_is_used_as_it_is_stored(tmp_path):
    path = save_sideways(tmp_path / "a.png", b"Exif\0\0no TIFF header")
    np.testing.assert_array_equal(open_image(image_file(path)), np.rot90(UPRIGHT))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff", "avif", "gif", "bmp"])
def test_a_damaged_file_gives_an_image_or_a_message(kind, tmp_path):
    is_rewritten = kind in ("tiff", "avif")  # Pillow parses the tags to write these
    path = save_sideways(tmp_path / f"a.{kind}", exif(6) if is_rewritten else exif(6, *MISTYPED_TAGS))
    whole = path.read_bytes()
    draw = random.Random(kind)
    used = 0
    for _ in range(200):
        content = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            content[draw.randrange(min(len(content), 400))] = draw.randrange(13)  # TIFF has twelve types
        path.write_bytes(content)
        try:
            image_part(image_file(path)).encoded()
            used += 1
        except UnreadableImage as error:
            assert path.name in str(error)
    assert used
