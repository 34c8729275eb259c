"""Find a row's images, and give each to the turn that shows it.

{"image": "img/0.png", "question": "Which shop?"}
{"role": "user", "content": "<image>Which shop?", "image_files": [{"path": "/data/img/0.png", "digest": ...}]}
"""

import re
import shlex
from contextlib import suppress
from typing import Any

from recipes.data.formats.base import Format
from recipes.data.read.images import ImageFinder, has_image_extension, image_path_or_bytes, is_file, is_image_content
from recipes.data.rows.dialects import IMAGE_PARTS
from recipes.data.rows.messages import as_structure
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Example, Message, Row, normalised_column_name
from trainers.models.image_files import ImageFile
from trainers.runtime.errors import Refusal

_NAMES = ("images", "image", "image_paths", "image_path", "image_urls", "image_url")
IMAGE_COLUMNS = (*_NAMES, "file_names", "file_name")  # the preferred one first
_IN_TURNS = (IMAGE_PARTS, "image_files", "images", "image")
_IN_METADATA = re.compile(r"(^|/)metadata\.\w+, ")  # where `file_name` is the rule of the Hub's image folders
_UNEQUAL = f"the row's images and its {IMAGE_PLACEHOLDER} places differ in number. Make them equal"
_LLAVAS_NEWLINE = re.compile(
    rf"^((?:{IMAGE_PLACEHOLDER}\n)+)|((?:\n{IMAGE_PLACEHOLDER})+)$"
)  # a template has a separator of its own


class RowImageReader:
    def __init__(self, format: Format, finder: ImageFinder, named: str | None, prompt_template: str | None) -> None:
        """`named` is what --columns gives for the images: None for nothing, and "" for the text alone."""
        self.format, self.finder = format, finder
        self.named = None if named is None else [normalised_column_name(name) for name in named.split("+") if name]
        self._always_has_one = IMAGE_PLACEHOLDER in (prompt_template or "")

    def columns(self, source: Row, row: dict[str, Any]) -> list[str]:
        """Those of `row` that are for its images. They may be empty."""
        if self.named == []:
            return []
        present = {normalised_column_name(name): name for name in row}
        for missing in (name for name in self.named or () if name not in present):
            raise BadRow(f"field {missing}, which --columns names, is missing. Add it, empty if need be")
        if self.named:
            return [present[name] for name in self.named]
        usual = [present[name] for name in IMAGE_COLUMNS if name in present]
        filled = [name for name in usual if self._is_for_images(source, name, _unpacked(row[name]))]
        return filled[:1] or [
            name for name in usual if normalised_column_name(name) in _NAMES and not _unpacked(row[name])
        ]

    def _is_for_images(self, source: Row, name: str, value: Any) -> bool:
        """`image` may also be Docker's, and `file_name` where a text came from."""
        if is_image_content(value):
            return True
        if normalised_column_name(name) in _NAMES:
            return has_image_extension(value) or is_file(value, source.folder)
        if self.format.why_no_images:
            return has_image_extension(value) and is_file(value, source.folder)
        return has_image_extension(value) or bool(_IN_METADATA.search(source.location))

    def values(self, location: str, row: dict[str, Any], columns: list[str]) -> list[str | bytes]:
        found = [value for name in columns for value in _values(row[name])]
        if found:
            self._check(location)
        return found

    def refuse_unused(self, source: Row, unused: dict[str, Any], used: list[str]) -> None:
        """Images that would go unseen, in a column of another name."""

        def may_be_images(name: str, value: Any) -> bool:
            if is_image_content(value) or self.format.why_no_images:
                return is_image_content(value)
            is_there = has_image_extension(value) and is_file(value, source.folder)
            return is_there or bool(value and not used and normalised_column_name(name) in _NAMES)

        if self.named is not None:
            return
        names = [name for name, value in unused.items() if may_be_images(name, _unpacked(value))]
        if names:
            self._check(source.location)
            flag = shlex.quote("images=" + "+".join([*used, *names]))
            raise Refusal(
                f"{source.location}: {', '.join(names)} may hold images. Name the columns that the model is to see, as "
                f"in --columns {flag}. For the text alone, pass --columns images=."
            )

    def place(self, example: Example, columns: list[str], values: list[str | bytes], folder: str | None) -> None:
        """Each turn with an <image> gets `image_files`. Without any, the columns' images open the first user turn."""
        turns = [turn for side in (example.prompt, *example.answers) for turn in side] if example.is_chat else []
        if self.named == []:
            for turn in turns:
                _take_images_out(turn)
            return
        if values or any(turn.get(key) for turn in turns for key in _IN_TURNS):
            self._check(example.location)
        elif self.format.why_no_images or not (columns or self._always_has_one):
            return  # a typed `IMAGE_PLACEHOLDER` is text
        waiting = [self.finder.file(value, folder) for value in values]
        if any(isinstance(value, bytes) for value in values):  # many rows are held at once
            example.columns = example.columns | dict.fromkeys(columns, tuple(file["digest"] for file in waiting))
        if waiting and not any(IMAGE_PLACEHOLDER in turn["content"] for turn in turns if _may_show_one(turn)):
            first = next((turn for turn in turns if turn["role"] == "user"), None)
            if first is None:
                raise BadRow("the row has an image, and no turn of the user's to show it in. Add one")
            first["content"] = IMAGE_PLACEHOLDER * len(waiting) + first["content"]
        for turn in filter(_may_show_one, turns):
            self._fill(turn, waiting, folder)
        if waiting:
            raise BadRow(_UNEQUAL)
        if self._always_has_one and not example.images:
            raise BadRow(
                f"--prompt_template has an {IMAGE_PLACEHOLDER}, and the row has none. Name its column with --columns"
            )

    def _fill(self, turn: Message, waiting: list[ImageFile], folder: str | None) -> None:
        if turn["role"] == "assistant":
            raise BadRow("an answer has an image, which a language model can't write. Move it to the user's turn")
        parts, *others = (turn.pop(key, None) for key in _IN_TURNS)
        own = list(map(image_path_or_bytes, parts)) if parts else _values(next(filter(None, others), None))
        if not parts:
            turn["content"] = _LLAVAS_NEWLINE.sub(lambda match: match[0].replace("\n", ""), turn["content"])
        if own and IMAGE_PLACEHOLDER not in turn["content"]:
            turn["content"] = IMAGE_PLACEHOLDER * len(own) + turn["content"]
        places = turn["content"].count(IMAGE_PLACEHOLDER)
        given: list[Any] = own or [None] * places
        if len(given) != places or given.count(None) > len(waiting):
            raise BadRow(_UNEQUAL)
        if given:
            turn["image_files"] = [waiting.pop(0) if one is None else self.finder.file(one, folder) for one in given]

    def _check(self, location: str) -> None:
        if self.format.why_no_images:
            raise Refusal(
                f"{location} has an image, and {self.format.why_no_images}. For the text alone, pass --columns images=."
            )


def _may_show_one(turn: Message) -> bool:
    """In a system prompt or an answer, a typed `IMAGE_PLACEHOLDER` is text."""
    return turn["role"] in ("user", "tool") or any(turn.get(key) for key in _IN_TURNS)


def _take_images_out(turn: Message) -> None:
    if _may_show_one(turn):
        turn["content"] = _LLAVAS_NEWLINE.sub("", turn["content"]).replace(IMAGE_PLACEHOLDER, "")
    for key in _IN_TURNS:
        turn.pop(key, None)


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as text."""
    if isinstance(value, str) and value.startswith(("['", '["', "[{", "[]", '{"')):
        with suppress(BadRow):
            return as_structure(value, "images")
    return value


def _values(value: Any) -> list[str | bytes]:
    value = _unpacked(value)
    return list(filter(None, map(image_path_or_bytes, value if isinstance(value, list) else [value])))
