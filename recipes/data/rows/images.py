"""Find a row's images, and give each to the turn that shows it.

{"image": "img/0.png", "question": "Which shop?"}
{"role": "user", "content": "<image>Which shop?", "image_files": [{"path": "/data/img/0.png", "digest": ...}]}
"""

import re
import shlex
from typing import Any

from recipes.data.formats.base import Format
from recipes.data.read.images import ImageFinder, has_image_extension, image_path_or_bytes, is_image_content, is_url
from recipes.data.rows.columns import with_inner_values
from recipes.data.rows.message_parts import IMAGE_PARTS
from recipes.data.rows.named_columns import NamedColumns
from recipes.data.rows.remedies import columns_flag
from recipes.data.rows.values import parsed_if_structure
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Columns, Example, Message, Row, normalised_column_name
from trainers.models.image_files import ImageFile
from trainers.runtime.errors import Refusal

_NAMES_OF_IMAGES = ("images", "image", "image_paths", "image_path", "image_urls", "image_url")
IMAGE_COLUMNS = (*_NAMES_OF_IMAGES, "file_names", "file_name")  # the preferred one first
_IMAGE_KEYS_OF_A_TURN = (IMAGE_PARTS, "image_files", "images", "image")
# In a file of this name, `file_name` is the image, by the rule of the Hub's image folders.
_LOCATION_IN_METADATA_FILE = re.compile(r"(^|/)metadata\.\w+, ")
_NUMBERS_DIFFER = f"the row's images and its {IMAGE_PLACEHOLDER} places differ in number. Make them equal"
# LLaVA's data has a newline between an image and the text. A chat template writes a separator of its own.
_IMAGES_ON_OWN_LINES = re.compile(rf"^((?:{IMAGE_PLACEHOLDER}\n)+)|((?:\n{IMAGE_PLACEHOLDER})+)$")


class RowImageReader:
    def __init__(self, format: Format, finder: ImageFinder, named: NamedColumns) -> None:
        self.format = format
        self.finder = finder
        self._named = named
        self._is_text_only = named.images == []
        self._template_has_image = IMAGE_PLACEHOLDER in (named.composer.template or "")

    # The columns.

    def columns(self, source: Row, row: Columns) -> list[str]:
        """Return the columns of `row` that are for its images. They may be empty."""
        if self._is_text_only:
            return []
        spellings = {normalised_column_name(name): name for name in row}
        if self._named.images:
            missing = [name for name in self._named.images if name not in spellings]
            if missing:
                raise BadRow(f"field {missing[0]}, which --columns names, is missing. Add it, empty if need be")
            return [spellings[name] for name in self._named.images]

        present = [name for name in IMAGE_COLUMNS if name in spellings]
        for name in present:
            if self._holds_images(source, name, parsed_if_structure(row[spellings[name]])):
                return [spellings[name]]
        columns_for_images = [spellings[name] for name in present if name in _NAMES_OF_IMAGES]
        return [column for column in columns_for_images if not parsed_if_structure(row[column])]

    def values(self, location: str, row: Columns, columns: list[str]) -> list[str | bytes]:
        """Return the path, the URL or the content of each image in these columns."""
        images = [image for column in columns for image in _images_in(row[column])]
        if images:
            self._refuse_if_text_only(location)
        return images

    def _holds_images(self, source: Row, name: str, value: object) -> bool:
        """Return whether a column of a usual name holds images. `image` may be Docker's, and `file_name` a text's."""
        if is_image_content(value):
            return True
        if name in _NAMES_OF_IMAGES:
            return has_image_extension(value) or self.finder.exists(value, source.folder)
        if self.format.why_no_images:
            return has_image_extension(value) and self.finder.exists(value, source.folder)
        return has_image_extension(value) or bool(_LOCATION_IN_METADATA_FILE.search(source.location))

    # Images that the model wouldn't see.

    def refuse_in_template(self, source: Row, columns: Columns) -> None:
        """Raise `Refusal` if --prompt_template would write an image's path or content as text."""
        in_template = set(map(normalised_column_name, self._named.composer.prompt_columns))
        if not (in_template and self.format.processor):
            return
        # A column that --columns names by a path isn't among the row's own.
        named_images = self._named.images
        image_names = named_images or map(normalised_column_name, self.columns(source, columns))
        for name in image_names:
            if name in in_template:
                raise Refusal(
                    f"--prompt_template would write {name} as text. Write {IMAGE_PLACEHOLDER} where the image is to "
                    f"be. {self._text_only_advice()}"
                )

    def refuse_unused(self, source: Row, unused: Columns, used_columns: list[str]) -> None:
        """Raise `Refusal` if a column that isn't used may hold images, unless the user has said which columns do."""
        if self._named.images is not None:
            return
        values = dict(with_inner_values(unused))
        names = [name for name, value in values.items() if self._may_hold_images(source, name, value, used_columns)]
        names = [name for name in names if name.rpartition(".")[0] not in names]  # An image may itself be an object.
        if not names:
            return
        self._refuse_if_text_only(source.location)

        flags = columns_flag(self._named.given, images="+".join([*used_columns, *names]))
        other_folder = self.finder.other_folder_with(values[names[0]], source.folder)
        if other_folder:
            flags += f" --image_dir {shlex.quote(other_folder)}"
        raise Refusal(
            f"{source.location}: {', '.join(names)} may hold images, which the model wouldn't see. To show them, pass "
            f"{flags}. {self._text_only_advice()}"
        )

    def _may_hold_images(self, source: Row, name: str, value: object, used_columns: list[str]) -> bool:
        if is_image_content(value):
            return True
        if self.format.why_no_images or not value:
            return False
        if normalised_column_name(name) in _NAMES_OF_IMAGES and not used_columns:
            return True
        if not has_image_extension(value) or is_url(value):
            return False
        # If the row has images already, or the model may be one for text, the name of a file alone is too weak a sign.
        if not used_columns and not self.format.is_for_any_model:
            return True
        if self.finder.exists(value, source.folder):
            return True
        return not used_columns and bool(self.finder.other_folder_with(value, source.folder))

    def _refuse_if_text_only(self, location: str) -> None:
        if self.format.why_no_images:
            raise Refusal(f"{location} has an image, and {self.format.why_no_images}. {self._text_only_advice()}")

    def _text_only_advice(self) -> str:
        return f"For the text alone, pass {columns_flag(self._named.given, images='')}."

    # Giving the images to the turns.

    def place(self, example: Example, columns: list[str], images: list[str | bytes], folder: str | None) -> None:
        """Give `image_files` to each turn that has an <image>. If none has, the `images` open the first user turn."""
        turns = [turn for side in (example.prompt, *example.answers) for turn in side] if example.is_chat else []
        if self._is_text_only:
            for turn in turns:
                _take_images_out(turn)
            return
        if images or any(map(_has_own_images, turns)):
            self._refuse_if_text_only(example.location)
        elif self.format.why_no_images or not (columns or self._template_has_image):
            return  # A typed <image> is then text.
        elif self._template_has_image:
            flag = columns_flag(self._named.given, images="COLUMN")
            raise BadRow(f"--prompt_template has an {IMAGE_PLACEHOLDER}, and the row has none. To name it, pass {flag}")

        unplaced = [self.finder.file(image, folder) for image in images]
        if any(isinstance(image, bytes) for image in images):  # Many rows are held at once, so the bytes are let go.
            digests = tuple(file["digest"] for file in unplaced)
            example.columns = example.columns | dict.fromkeys(columns, digests)

        showing_turns = [turn for turn in turns if _may_show_image(turn)]
        if unplaced and not any(IMAGE_PLACEHOLDER in turn["content"] for turn in showing_turns):
            first_user_turn = next((turn for turn in turns if turn["role"] == "user"), None)
            if first_user_turn is None:
                raise BadRow("the row has an image, and no turn of the user's to show it in. Add one")
            first_user_turn["content"] = IMAGE_PLACEHOLDER * len(unplaced) + first_user_turn["content"]

        for turn in showing_turns:
            self._give_files(turn, unplaced, folder)
        if unplaced:
            raise BadRow(_NUMBERS_DIFFER)

    def _give_files(self, turn: Message, unplaced: list[ImageFile], folder: str | None) -> None:
        """Set a turn's `image_files` from its own images. For a place that has none, take the next of `unplaced`."""
        if turn["role"] == "assistant":
            raise BadRow("an answer has an image, which a language model can't write. Move it to the user's turn")

        parts, *other_values = (turn.pop(key, None) for key in _IMAGE_KEYS_OF_A_TURN)
        own_images: list[Any]  # None stands for a part that only marks a place.
        if parts:
            own_images = [image_path_or_bytes(part) for part in parts]
        else:
            own_images = _images_in(next(filter(None, other_values), None))
            turn["content"] = _IMAGES_ON_OWN_LINES.sub(lambda match: match[0].replace("\n", ""), turn["content"])
        if own_images and IMAGE_PLACEHOLDER not in turn["content"]:
            turn["content"] = IMAGE_PLACEHOLDER * len(own_images) + turn["content"]

        places = turn["content"].count(IMAGE_PLACEHOLDER)
        images: list[Any] = own_images or [None] * places
        if len(images) != places or images.count(None) > len(unplaced):
            raise BadRow(_NUMBERS_DIFFER)
        if images:
            turn["image_files"] = [
                unplaced.pop(0) if image is None else self.finder.file(image, folder) for image in images
            ]


def _has_own_images(turn: Message) -> bool:
    return any(turn.get(key) for key in _IMAGE_KEYS_OF_A_TURN)


def _may_show_image(turn: Message) -> bool:
    """Return whether an <image> in this turn marks an image. In a system prompt or an answer, it is text."""
    return turn["role"] in ("user", "tool") or _has_own_images(turn)


def _take_images_out(turn: Message) -> None:
    if _may_show_image(turn):
        turn["content"] = _IMAGES_ON_OWN_LINES.sub("", turn["content"]).replace(IMAGE_PLACEHOLDER, "")
    for key in _IMAGE_KEYS_OF_A_TURN:
        turn.pop(key, None)


def _images_in(cell: object) -> list[str | bytes]:
    """Return the path, the URL or the content of each image in a cell that has one or a list of them."""
    value = parsed_if_structure(cell)
    images = map(image_path_or_bytes, value if isinstance(value, list) else [value])
    return [image for image in images if image]
