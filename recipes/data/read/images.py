"""Recognise the images in a row's fields, and get a local file for each.

A row can give an image as a path, as a URL, or as its bytes, raw or in base64. Images that are given by URL or as bytes
are written to the cache.
"""

import base64
import glob
import os
import re
import shlex
import unicodedata
import urllib.request
from contextlib import suppress
from functools import cache
from http.client import HTTPException
from pathlib import Path

import xxhash
from filelock import FileLock

from recipes.config.data_files import IMAGES
from recipes.data.types import BadRow
from trainers.models.image_files import ImageFile
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import digest_files, write_atomically

# `datasets`, transformers, LLaMA-Factory and the providers' APIs put an image under these keys, often in nested dicts.
_BYTES_KEYS = ("bytes", "data", "base64")
_IMAGE_KEYS = (*_BYTES_KEYS, "image", "image_url", "source", "inlineData", "inline_data", "url", "path", "value")
# The first bytes of a PNG, JPEG, GIF, WebP, BMP, TIFF (two forms) or AVIF file.
_FILE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavif", re.DOTALL
)
_SIGNATURE_BASE64_CHARACTERS = 16  # These encode 12 bytes, the length of the longest signature.
_BASE64_IMAGE_STARTS = ("data:image/", "iVBORw0KGg", "/9j/")  # A data URL, a PNG file and a JPEG file.
_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{80,}=*")
_MAX_PATH_CHARACTERS = 4096
_MAX_QUOTED_CHARACTERS = 200  # Messages show at most this much of a URL or name.
_MAX_FOLDERS_SEARCHED = 50
_MAX_DOWNLOAD_MB = 100
_MAX_DOWNLOAD_BYTES = _MAX_DOWNLOAD_MB << 20


def image_path_or_bytes(value: object) -> str | bytes | None:
    """Return the path, URL or file content that a row's value gives for an image, unwrapping dicts and base64.

    Returns None for a placeholder such as {"type": "image"}, which marks a position but gives no image.
    """
    if isinstance(value, dict):
        key = _first_image_key(value)
        if key is None:
            return None
        content = value[key]
        is_bare_base64 = key in _BYTES_KEYS and isinstance(content, str) and not content.startswith("data:")
        return _decode_base64(content) if is_bare_base64 else image_path_or_bytes(content)
    if isinstance(value, str):
        if value.startswith("data:"):
            _, _, encoded = value.partition(",")
            return _decode_base64(encoded)
        return value.strip() or None
    if value is None or isinstance(value, bytes):
        return value
    raise BadRow(f"an image is given as a value of type {type(value).__name__}. Give the path of its file instead")


def is_image_content(value: object) -> bool:
    """Return whether a field's value is the content of an image file, raw or in base64. A list's first item decides."""
    value = _unwrap_first(value)
    # `objects.py` writes bytes that were passed from Python in this form.
    if isinstance(value, str) and value.startswith("data:;base64,"):
        _, _, encoded = value.partition(",")
        value = _decode_base64(encoded[:_SIGNATURE_BASE64_CHARACTERS])
    if isinstance(value, bytes):
        return bool(_FILE_SIGNATURE.match(value))
    return isinstance(value, str) and value.startswith(_BASE64_IMAGE_STARTS)


def has_image_extension(value: object) -> bool:
    """Return whether a field's value is a path or URL with an image file's extension. A list's first item decides."""
    value = _unwrap_first(value)
    if not isinstance(value, str) or len(value) > _MAX_PATH_CHARACTERS:
        return False
    name = value.strip()
    if "\n" in name:
        return False
    without_query, _, _ = name.lower().partition("?")
    return without_query.endswith(IMAGES)


def is_url(value: object) -> bool:
    """Return whether a field's value is a web address. A list's first item decides."""
    value = _unwrap_first(value)
    return isinstance(value, str) and value.startswith(("http://", "https://"))


def _first_image_key(wrapper: dict) -> str | None:
    """Return the first of `_IMAGE_KEYS` under which the dict has a value that isn't empty, or None."""
    for key in _IMAGE_KEYS:
        if wrapper.get(key):
            return key
    return None


def _unwrap_first(value: object) -> object:
    """Return the innermost value, found by taking the first item of each list and the image entry of each dict."""
    if isinstance(value, dict):
        key = _first_image_key(value)
        return _unwrap_first(value[key]) if key else None
    if isinstance(value, list) and value:
        return _unwrap_first(value[0])
    return value


def _local_path(name: str, folder: str) -> Path:
    """Return the path for a file name or file:// URL in a row. A relative name starts at `folder`.

    Windows writes backslashes in paths, and macOS writes an accent apart from its letter. The row and the file may
    come from different systems, so the first spelling that exists is taken.
    """
    name = os.path.expanduser(name.strip().removeprefix("file://"))
    with_slashes = name.replace("\\", "/")
    spellings = (name, with_slashes, *(unicodedata.normalize(form, with_slashes) for form in ("NFC", "NFD")))
    paths = [Path(folder, spelling) for spelling in dict.fromkeys(spellings)]
    return next((path for path in paths if os.path.isfile(path)), paths[0])


def _nearby_folders(folder: str) -> list[str]:
    """Return the folder's subfolders, and those of a few of them. These are searched for an image that is missing."""
    subfolders = sorted(glob.glob("*/", root_dir=folder or None))[:_MAX_FOLDERS_SEARCHED]
    deeper = [
        inner for name in subfolders for inner in sorted(glob.glob(f"{glob.escape(name)}*/", root_dir=folder or None))
    ]
    return [os.path.normpath(os.path.join(folder, name)) for name in (subfolders + deeper)[:_MAX_FOLDERS_SEARCHED]]


class ImageFinder:
    """Turns an image's path, URL or bytes into a local file.

    Each method takes the `folder` of the row's file, at which a relative path starts unless there is an `image_dir`.
    Rows from the hub have no folder, and must not be able to name any local file outside `image_dir`.
    """

    image_dir: str | None = None

    def __init__(self, cache: Path, may_fetch: bool, image_dir: str | None = None) -> None:
        """`may_fetch` says whether URLs may be downloaded."""
        self.image_cache = cache / "images"
        self.may_fetch = may_fetch
        self.image_dir = os.path.expanduser(image_dir) if image_dir else None

    def exists(self, value: object, folder: str | None) -> bool:
        """Return whether a field's value is the path of an existing file. A list's first item decides."""
        name = _unwrap_first(value)
        path = self._path(name, folder) if isinstance(name, str) else None
        return path is not None and os.path.isfile(path)

    def other_folder_with(self, value: object, folder: str | None) -> str | None:
        """Return a subfolder of the data's in which a missing image's path does lead to a file, or None."""
        name = _unwrap_first(value)
        if folder is None or not isinstance(name, str) or self.exists(name, folder):
            return None
        return next((other for other in _nearby_folders(folder) if os.path.isfile(_local_path(name, other))), None)

    def _path(self, name: str, folder: str | None) -> Path | None:
        """Return the path that a row's name for an image stands for, or None if the row may not name that path."""
        if folder is not None:
            return _local_path(name, self.image_dir or folder)
        if self.image_dir is None:
            return None
        path = _local_path(name, self.image_dir)
        return path if Path(os.path.abspath(path)).is_relative_to(os.path.abspath(self.image_dir)) else None

    def file(self, value: str | bytes, folder: str | None) -> ImageFile:
        """Return the path and digest of the local file for an image's path, URL or bytes, or raise `BadRow`."""
        path: Path | None
        if isinstance(value, bytes):
            path = self._write_to_cache(xxhash.xxh3_128_hexdigest(value), value)
        elif is_url(value):
            path = self._download(value)
        else:
            path = self._path(value, folder)
        if path is None:
            raise BadRow(
                f"the image {value[:_MAX_QUOTED_CHARACTERS]!s} is given as a path, which in a row from the hub must "
                "lie inside --image_dir. Download the images, and pass their folder as --image_dir FOLDER"
            )

        with suppress(OSError, ValueError):  # The text may be too long for a path, or contain a zero byte.
            if path.is_file():
                status = path.stat()
                digest = _cached_digest(path, status.st_size, status.st_ctime_ns)
                return {"path": str(path.resolve()), "digest": digest}
        # Ollama's format gives images as base64 without any prefix.
        if isinstance(value, str) and _BARE_BASE64.fullmatch(value):
            return self.file(_decode_base64(value), folder)
        start = "--image_dir" if self.image_dir else "the folder of the data file"
        other_folder = self.other_folder_with(value, folder)
        raise BadRow(
            f"there is no image file {str(path)[:_MAX_PATH_CHARACTERS]}. A relative path starts at {start}. To start "
            f"at another folder, pass --image_dir {shlex.quote(other_folder) if other_folder else 'FOLDER'}"
        )

    def _download(self, url: str) -> Path:
        """Return the cached file for an image's URL, after downloading it if it isn't in the cache yet."""
        shown_url = url[:_MAX_QUOTED_CHARACTERS]
        if not self.may_fetch:
            raise Refusal(f"A row gives an image by its URL, {shown_url}. To download it, pass --fetch_image_urls.")
        file_name = xxhash.xxh3_128_hexdigest(url.encode())
        cached_file = self.image_cache / file_name
        if cached_file.is_file():
            return cached_file

        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read(_MAX_DOWNLOAD_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow(f"the image {shown_url} can't be downloaded ({error}). Correct the URL") from None
        if len(content) > _MAX_DOWNLOAD_BYTES:
            raise BadRow(f"the image {shown_url} is larger than {_MAX_DOWNLOAD_MB} MB. Use a smaller image")
        return self._write_to_cache(file_name, content)

    def _write_to_cache(self, file_name: str, content: bytes) -> Path:
        """Write an image to the cache, unless an identical file is there already, and return the file's path."""
        path = self.image_cache / file_name
        try:
            is_cached = path.is_file() and path.read_bytes() == content
            if not is_cached:
                self.image_cache.mkdir(parents=True, exist_ok=True)
                with FileLock(self.image_cache / "writing"):
                    write_atomically(path, content)
        except OSError as error:
            raise RunFailure(
                f"Can't write an image to {self.image_cache}: {error}. Free some disk space, or choose another "
                "--cache_dir."
            ) from error
        return path


@cache
def _cached_digest(path: Path, size: int, changed_at: int) -> str:
    """Return a file's digest. Rows are read several times, and this avoids hashing their images each time.

    `size` and `changed_at` are only part of the cache key, so that a file is hashed again after it has changed.
    """
    return digest_files([path])


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise BadRow("an image is not valid base64. Encode the image again") from None
