"""Find the pieces of a chat (texts, reasoning, tool calls, tool definitions) that the chat template leaves out.

Searching the rendered text for each piece is not enough. A template may drop a system message whose words also occur
in the question. So each distinct structure of chat is also rendered once with a unique tag in place of every piece:

    system: Be brief.   user: Why?   assistant: So.     becomes     system: ZQX0XQZ   user: ZQX1XQZ   assistant: ZQX2XQZ
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import xxhash

from recipes.data.render.reasoning import reasoning_and_text
from recipes.data.render.tokenise import Text
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Example, Message, is_trained

RenderFunction = Callable[[Example], list[Text]]

# The kinds of piece, as the data report names them. A message's own text is "system text", "user text" and so on.
_REASONING = "reasoning"
_UNTRAINED_REASONING = "reasoning of turns that aren't trained"
_TOOL_CALLS = "tool calls"
_TOOL_RESULTS = "tool results"
_TOOL_DEFINITIONS = "tool definitions"
_TRAILING_TURNS = "turns after the last trained answer"

# A row that loses only pieces whose kind starts with one of these is kept, as no server would send them to the model.
HARMLESS_LOSS_PREFIXES = ("reasoning", "turns after")

_EXPLANATIONS = {
    _REASONING: (
        "thinking is turned off, or the chat template drops reasoning. Remove the template argument that turns "
        "thinking off, or write the reasoning as ordinary text"
    ),
    _UNTRAINED_REASONING: (
        "the chat template drops reasoning from the prompt, so a server wouldn't send it either. To train on those "
        "turns too, give the whole chat in a messages column"
    ),
    _TOOL_CALLS: (
        "the chat template doesn't write all of the calls. Put each call in its own assistant turn, followed by its "
        "result"
    ),
    _TRAILING_TURNS: "the model learns nothing from them. To use them, add the assistant's answer that follows",
}
_DEFAULT_EXPLANATION = (
    "the chat template doesn't write it at that position in a chat. Move it into another message, or choose another "
    "--chat_template"
)
_MAX_CACHED_STRUCTURES = 10_000


class _Piece(NamedTuple):
    kind: str
    text: str


class LostPieceFinder:
    """Records on each example which kinds of piece are missing from its rendered text."""

    def __init__(self) -> None:
        self._lost_kinds_by_structure: dict[str, set[str]] = {}

    def record_lost_pieces(self, example: Example, side: int, texts: list[Text], render: RenderFunction) -> None:
        """Add an entry to `example.left_out` for each kind of piece that the chat template left out.

        `texts` is the result of `render(example)`, which renders the prompt with the answer `example.answers[side]`.
        """
        lost_by_position = self._kinds_lost_by_structure(example, side, render)
        lost_from_text = _missing_kinds(example, side, texts)
        for kind in lost_by_position | lost_from_text:
            explanation = _EXPLANATIONS.get(kind, _DEFAULT_EXPLANATION)
            example.left_out.add(f"{kind}: {explanation}")

    def _kinds_lost_by_structure(self, example: Example, side: int, render: RenderFunction) -> set[str]:
        """Return the kinds of piece that the template drops from any chat with this structure. The result is cached."""
        cache = self._lost_kinds_by_structure
        structure = _chat_structure(example, side)
        if structure in cache:
            return cache[structure]

        if len(cache) == _MAX_CACHED_STRUCTURES:
            cache.clear()
        tagged = _example_with_tags(example)
        try:
            cache[structure] = _missing_kinds(tagged, side, render(tagged))
        except BadRow:  # The template accepts the real chat but not the tagged copy, which then shows nothing.
            cache[structure] = set()
        return cache[structure]


def _chat_structure(example: Example, side: int) -> str:
    """Return a cache key that is equal for chats that differ only in their wording and in which tools they list."""
    settings = {name: bool(value) if name == "tools" else value for name, value in example.template_kwargs.items()}
    message_lists = [example.prompt, *example.answers]
    structures = [[_message_structure(message) for message in messages] for messages in message_lists]
    # A server's clients decide how long the settings and the chat are, so only a hash of them is kept.
    return xxhash.xxh3_128_hexdigest(repr([side, settings, structures]).encode())


def _message_structure(message: Message) -> list[str | bool | int]:
    """Return everything about a message, apart from its wording, that can affect which pieces a template writes."""
    reasoning, text = reasoning_and_text(message)
    has_reasoning_field = "reasoning_content" in message
    has_reasoning = bool(reasoning.strip())
    has_text = bool(text.strip())
    call_count = len(message.get("tool_calls", ()))
    return [message["role"], is_trained(message), has_reasoning_field, has_reasoning, has_text, call_count]


def _example_with_tags(example: Example) -> Example:
    """Return a copy of a chat in which every piece of every message is replaced with a unique tag."""
    tags = (f"ZQX{number}XQZ" for number in count())
    prompt = [_message_with_tags(message, tags) for message in example.prompt]
    answers = [[_message_with_tags(message, tags) for message in answer] for answer in example.answers]
    # Rendering adds report entries to `adapted`, so the copy must not share that set with the real example.
    return replace(example.with_prompt_and_answers(prompt, answers), adapted=set())


def _message_with_tags(message: Message, tags: Iterator[str]) -> Message:
    """Return a copy of a message with the next tags in place of its reasoning, its text and its calls' arguments."""
    reasoning, text = reasoning_and_text(message)
    reasoning_tag = next(tags) if reasoning.strip() else ""
    text_tag = next(tags) if text.strip() else ""
    if "reasoning_content" in message:
        tagged = message | {"content": text_tag, "reasoning_content": reasoning_tag}
    elif reasoning_tag:
        tagged = message | {"content": f"<think>\n{reasoning_tag}\n</think>\n\n{text_tag}"}
    else:
        tagged = message | {"content": text_tag}

    tagged_calls = []
    for call in message.get("tool_calls", ()):
        arguments = {"a": next(tags)}
        is_json_string = isinstance(call["function"].get("arguments"), str)
        function = call["function"] | {"arguments": json.dumps(arguments) if is_json_string else arguments}
        tagged_calls.append(call | {"function": function})
    if tagged_calls:
        tagged["tool_calls"] = tagged_calls
    return tagged


def _missing_kinds(example: Example, side: int, texts: list[Text]) -> set[str]:
    """Return the kinds of the chat's pieces that can't be found in `texts`, which the chat was rendered to."""
    rendered = "".join(text for text, _ in texts)
    return {piece.kind for piece in _chat_pieces(example, side) if not _occurs_in(piece.text, rendered)}


def _occurs_in(text: str, rendered: str) -> bool:
    """Return whether the rendered chat contains the text, or at least every word of it."""
    if text.strip() in rendered:
        return True
    # Templates trim text, and escape the text that they put into JSON. The words come through either way.
    words = re.findall(r"\w+", text) or [text]
    return all(word in rendered for word in words)


def _chat_pieces(example: Example, side: int) -> Iterator[_Piece]:
    """Yield the pieces of a chat's prompt and of the answer `example.answers[side]`, and the names of its tools."""
    for message in example.prompt:
        yield from _message_pieces(message, is_target=False)

    answer = example.answers[side]
    trained_indices = (index for index, message in enumerate(answer) if is_trained(message))
    end_of_trained_turns = max(trained_indices, default=len(answer)) + 1
    for message in answer[:end_of_trained_turns]:
        yield from _message_pieces(message, is_target=is_trained(message))
    for message in answer[end_of_trained_turns:]:
        yield _Piece(_TRAILING_TURNS, message["content"])

    for tool in example.template_kwargs.get("tools", ()):
        function = tool.get("function", tool)
        yield _Piece(_TOOL_DEFINITIONS, str(function.get("name", "")))


def _message_pieces(message: Message, is_target: bool) -> Iterator[_Piece]:
    """Yield a message's reasoning, its text, and the names and argument values of its tool calls.

    `is_target` says whether the model is trained on the message.
    """
    reasoning, text = reasoning_and_text(message)
    yield _Piece(_REASONING if is_target else _UNTRAINED_REASONING, reasoning)

    if "image_files" in message:
        text = text.replace(IMAGE_PLACEHOLDER, " ")  # The template writes the model's own image token there.
    role = message["role"]
    yield _Piece(_TOOL_RESULTS if role == "tool" else f"{role} text", text)

    for call in message.get("tool_calls", ()):
        function = call["function"]
        for value in _strings_and_integers([function["name"], function.get("arguments")]):
            yield _Piece(_TOOL_CALLS, value)


def _strings_and_integers(value: object) -> Iterator[str]:
    """Yield, as text, every string and integer nested in a JSON value. Keys, floats and booleans are skipped."""
    if isinstance(value, dict):
        for item in value.values():
            yield from _strings_and_integers(item)
    elif isinstance(value, list):
        for item in value:
            yield from _strings_and_integers(item)
    elif type(value) in (str, int):  # `isinstance` would count a boolean as an integer.
        yield str(value)
