"""`Turns`: all prompts, references and answers of a page, in one form, and each only once.

A row refers to its turns by their numbers. So a system prompt that all rows share takes no room in them.

    {"role": "assistant", "text": "...", "reasoning": "...", "calls": [{"name": "add", "arguments": "{...}"}],
     "images": [3]}

A plain text has the role "". An image is the number of a small copy in `Turns.images`, or the reason why there is none.
"""

import base64
import io
import json
from typing import Any

from recipes.data.render.reasoning import reasoning_and_text
from recipes.data.types import Message, new_turn
from recipes.evaluation.metrics import Result
from trainers.models.image_files import ImageFile, UnreadableImage, open_image

MOST_IMAGES = 500  # More would make the page too large to mail, and slow to write.
_LONGEST_IMAGE_SIDE = 512  # pixels
_JPEG_QUALITY = 70


class Turns:
    def __init__(self) -> None:
        self.turns: list[dict[str, Any]] = []
        self.images: list[str] = []  # data URLs
        self.size = 0  # about the bytes that both take on the page
        self._number_by_content: dict[object, int] = {}
        self._image_by_digest: dict[str, int | str] = {}

    def of_prompt(self, prompt: str | list[Message] | None) -> list[int]:
        """Return the numbers of a prompt's turns, or of a document's one turn."""
        if not prompt:
            return []
        messages = [new_turn("", prompt)] if isinstance(prompt, str) else prompt
        return [self._add(message) for message in messages]

    def of_completion(self, completion: str | list[Message] | None) -> list[int]:
        """Return the numbers of the turns of an answer in the data."""
        if isinstance(completion, str) and completion:
            completion = [new_turn("assistant", completion)]
        return self.of_prompt(completion)

    def of_reference(self, result: Result) -> list[int]:
        """Return the numbers of the turns of a row's right answer, which may be tool calls."""
        if "expects_call" in result:
            calls = [{"function": function} for function in json.loads(result["reference"])]
            return [self._add(new_turn("assistant", "") | {"tool_calls": calls})]
        texts = result.get("texts", {})
        return self.of_completion(result.get("reference") or texts.get("completion") or texts.get("chosen"))

    def of_answer(self, result: Result) -> list[int]:
        """Return the numbers of a model's turns: any tool calls that were run with their results, and its answer."""
        if "answer" not in result or "missing" in result:
            return []
        answer = new_turn("assistant", result["answer"])
        if "reasoning" in result:
            answer["reasoning_content"] = result["reasoning"]
        if "tool_calls" in result:
            answer["tool_calls"] = result["tool_calls"]
        return self.of_prompt([*result.get("turns", ()), answer])

    def _add(self, message: Message) -> int:
        """Add a chat message to `self.turns`, unless an equal one is there already, and return its index there."""
        is_only_text = len(message) == 2 and isinstance(message.get("content"), str)
        key = (message["role"], message["content"]) if is_only_text else json.dumps(message, default=str)
        if key not in self._number_by_content:
            self._number_by_content[key] = len(self.turns)
            turn = self._turn_of(message)
            self.turns.append(turn)
            self.size += sum(len(str(value).encode(errors="replace")) for value in turn.values())
        return self._number_by_content[key]

    def _turn_of(self, message: Message) -> dict[str, Any]:
        content = message.get("content") or ""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
        reasoning = None
        if message["role"] == "assistant":
            reasoning, text = reasoning_and_text(message | {"content": text})

        optional = {
            "reasoning": reasoning,
            "calls": [_shown_call(call) for call in message.get("tool_calls") or ()],
            "images": [self._image(file) for file in message.get("image_files", ())],
        }
        return {"role": message["role"], "text": text} | {name: value for name, value in optional.items() if value}

    def _image(self, file: ImageFile) -> int | str:
        """Return the number of an image's small copy, or the reason why the page has none."""
        if file["digest"] not in self._image_by_digest:
            self._image_by_digest[file["digest"]] = self._add_image(file)
        return self._image_by_digest[file["digest"]]

    def _add_image(self, file: ImageFile) -> int | str:
        if len(self.images) >= MOST_IMAGES:
            return f"This image is left out, since a page holds at most {MOST_IMAGES}."
        try:
            image = open_image(file).copy()  # It has none of the file's metadata, such as where a photo was taken.
        except UnreadableImage:
            return "This image's file has been moved or changed since the evaluation."

        image.thumbnail((_LONGEST_IMAGE_SIDE, _LONGEST_IMAGE_SIDE))
        content = io.BytesIO()
        image.save(content, "jpeg", quality=_JPEG_QUALITY)
        self.images.append(f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}")
        self.size += len(self.images[-1])
        return len(self.images) - 1


def _shown_call(call: dict[str, Any]) -> dict[str, str]:
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return {"name": str(function.get("name", "")), "arguments": arguments}
