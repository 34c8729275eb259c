"""From what a row says of an image to a file. One that a row holds itself, or names by a URL, goes into the cache."""

import base64
import os
import re
import urllib.request
from contextlib import suppress
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from recipes.config.data_files import IMAGES
from recipes.data.types import BadRow
from trainers.models.image_files import ImageFile
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import digest_files, write_whole

# Where `datasets`, transformers, OpenAI, Anthropic, Gemini and Bedrock put an image, inside one another.
_BYTES_KEYS = ("bytes", "data", "base64")
_KEYS = (*_BYTES_KEYS, "image", "image_url", "source", "inlineData", "inline_data", "url", "path")
_START = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavif", re.DOTALL)
_BASE64_STARTS = ("data:image/", "iVBORw0KGg", "/9j/")  # PNG's and JPEG's
_LONGEST_PATH = 4096
_LARGEST_DOWNLOAD = 100 << 20


def image_value(value: Any) -> str | bytes | None:
    """A path, a URL or a file's bytes. None where it is only a place for an image."""
    if isinstance(value, dict):
        key = next((key for key in _KEYS if value.get(key)), None)
        if key in _BYTES_KEYS and isinstance(value[key], str) and not value[key].startswith("data:"):
            return _decoded(value[key])
        return image_value(value[key]) if key else None
    if isinstance(value, str) and value.startswith("data:"):
        return _decoded(value.partition(",")[2])
    if isinstance(value, str):
        return value.strip() or None
    if value is None or isinstance(value, bytes):
        return value
    raise BadRow(f"an image is given as a {type(value).__name__}. Give its file's path")


def holds_image(value: Any) -> bool:
    """Whether it is an image's bytes, as they are or in base64."""
    value = _first(value)
    if isinstance(value, str) and value.startswith("data:;base64,"):  # bytes from Python
        value = _decoded(value.partition(",")[2][:16])
    if isinstance(value, bytes):
        return bool(_START.match(value))
    return isinstance(value, str) and value.startswith(_BASE64_STARTS)


def names_image(value: Any) -> bool:
    value = _first(value)
    if not isinstance(value, str) or len(value) > _LONGEST_PATH or "\n" in value.strip():
        return False
    return value.strip().lower().partition("?")[0].endswith(IMAGES)


def is_file(value: Any, folder: str | None) -> bool:
    value = _first(value)
    return isinstance(value, str) and folder is not None and os.path.isfile(_path(value, folder))


def _first(value: Any) -> Any:
    """Of a list, and inside an object."""
    if isinstance(value, dict):
        return _first(next(filter(None, map(value.get, _KEYS)), None))
    return _first(value[0]) if isinstance(value, list) and value else value


def _path(name: str, folder: str) -> Path:
    return Path(folder, os.path.expanduser(name.strip().removeprefix("file://")))


class ImageFinder:
    def __init__(self, cache: Path, may_fetch: bool) -> None:
        self.cache, self.may_fetch = cache / "images", may_fetch

    def file(self, value: str | bytes, folder: str | None) -> ImageFile:
        """A relative path starts at `folder`. Rows from the hub have none, and mustn't name this machine's files."""
        if isinstance(value, bytes):
            path = self._kept(xxhash.xxh3_128_hexdigest(value), value)
        elif re.match("https?://", value):
            path = self._fetched(value)
        elif folder is None:
            raise BadRow(f"the image {value[:200]} is not in the row. Download the data set, and name its folder")
        else:
            path = _path(value, folder)
        with suppress(OSError, ValueError):
            if path.is_file():
                status = path.stat()
                return {"path": str(path.resolve()), "digest": _digest(path, status.st_size, status.st_ctime_ns)}
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9+/\s]{80,}=*", value):  # as Ollama takes it
            return self.file(_decoded(value), folder)
        raise BadRow(f"there is no image {str(path)[:_LONGEST_PATH]}. A relative path starts at the data file")

    def _fetched(self, url: str) -> Path:
        if not self.may_fetch:
            raise Refusal(f"A row names the image {url[:200]}. To download such images, pass --fetch_image_urls.")
        name = xxhash.xxh3_128_hexdigest(url.encode())
        if (self.cache / name).is_file():
            return self.cache / name
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read(_LARGEST_DOWNLOAD + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow(f"the image {url[:200]} can't be downloaded ({error}). Correct the URL") from None
        if len(content) > _LARGEST_DOWNLOAD:
            raise BadRow(f"the image {url[:200]} has more than {_LARGEST_DOWNLOAD >> 20} MB. Use a smaller one")
        return self._kept(name, content)

    def _kept(self, name: str, content: bytes) -> Path:
        path = self.cache / name
        try:
            if not (path.is_file() and path.read_bytes() == content):
                self.cache.mkdir(parents=True, exist_ok=True)
                with FileLock(self.cache / "writing"):
                    write_whole(path, content)
        except OSError as error:
            raise RunFailure(
                f"Can't write an image to {self.cache}: {error}. Make room, or choose another --cache_dir."
            ) from error
        return path


@cache
def _digest(path: Path, size: int, changed_at: int) -> str:
    """Rows are read several times, and a file only once while it stays as it is."""
    return digest_files([path])


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise BadRow("an image's base64 is damaged. Write it anew") from None
