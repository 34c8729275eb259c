"""Write a chat, its tools and its images as OpenAI's API demands them. Rows for training are less strict.

in the row                          in the request
assistant  shop.weigh(item=lamp)    assistant  id call00000, shop_weigh(item=lamp)
tool       2 kg                     tool       tool_call_id call00000, 2 kg
"""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from recipes.data.render.images import with_content_parts
from recipes.data.types import Message, new_turn
from recipes.inference.answers import openai_calls
from recipes.inference.client.images import ImagePart
from trainers.models.image_files import ImageFile

_LONGEST_TOOL_NAME = 64
_LONGEST_CALL_ID = 40
_MESSAGE_KEYS = ("role", "content", "name", "tool_call_id")
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


def chat_fields(chat: Sequence[Message], tools: Sequence[dict] | None) -> dict[str, Any]:
    """Return a request's `messages`, and its `tools` if there are any."""
    names = sent_names(chat, tools)
    messages = [openai_message(message) for message in chat]
    fields: dict[str, Any] = {"messages": _link_calls_to_results(messages, names)}
    if tools:
        fields["tools"] = [_openai_tool(tool, names) for tool in tools]
    return fields


def image_part(file: ImageFile) -> ImagePart:
    """Return a part for a message's content. `Endpoint` encodes the image when it sends the request."""
    return ImagePart(file)


def openai_message(message: Message) -> Message:
    """Return the message with only the keys that the API knows, its images as parts, and call arguments as text."""
    sent = {key: message[key] for key in _MESSAGE_KEYS if key in message}
    if "image_files" in message:
        files = iter(message["image_files"])
        parts = with_content_parts(message)["content"]
        sent["content"] = [image_part(next(files)) if part["type"] == "image" else part for part in parts]
    if message.get("tool_calls"):
        sent["tool_calls"] = openai_calls(message["tool_calls"])
    return sent


# The tools' names.


def sent_names(chat: Sequence[Message], tools: Sequence[dict] | None) -> dict[str, str]:
    """Return, for the name of each tool that is offered or called, a distinct name that the API allows.

    A valid name stays as it is.
    """
    entries = list(tools or ())
    for message in chat:
        entries += message.get("tool_calls", ())
    own_names = dict.fromkeys(str(entry["function"].get("name")) for entry in entries if "function" in entry)

    names: dict[str, str] = {}
    for own_name in own_names:
        other_own_names = own_names.keys() - {own_name}
        names[own_name] = _allowed_name(own_name, taken=other_own_names | set(names.values()))
    return names


def _allowed_name(name: str, taken: set[str]) -> str:
    """Return a tool's name as OpenAI's API accepts it, such as math_add for math.add, or math_add_2 if that's taken."""
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    candidate = stem[:_LONGEST_TOOL_NAME]
    numbers = count(2)
    while candidate in taken:
        suffix = f"_{next(numbers)}"
        candidate = stem[: _LONGEST_TOOL_NAME - len(suffix)] + suffix
    return candidate


def _openai_tool(tool: dict, names: dict[str, str]) -> dict:
    """Return the tool's schema under its allowed name, with only the keys that the API knows."""
    if "function" not in tool:  # This tool is built into the server.
        return tool
    function = {key: value for key, value in tool["function"].items() if key in _FUNCTION_KEYS and value is not None}
    function["name"] = names[str(function.get("name"))]
    return {"type": "function", "function": function}


# Calls and their results.


class _OpenCall(NamedTuple):
    """A call that has no result yet."""

    sent_id: str
    own_id: object  # as in the row, where it may be missing, repeated or too long
    name: str


def _link_calls_to_results(chat: Sequence[Message], names: dict[str, str]) -> list[Message]:
    """Return the chat with a distinct id on each call, and exactly one result that has that id.

    The API refuses anything else, so a call without a result gets an empty one, and a result without a call becomes
    a user's turn. The messages must come from `openai_message`.
    """
    linked: list[Message] = []
    open_calls: list[_OpenCall] = []
    used_ids: set[str] = set()
    for message in chat:
        if message["role"] == "tool" and open_calls:
            answered = _call_answered_by(message, open_calls)
            open_calls.remove(answered)
            linked.append(_result_message(answered, message["content"]))
            continue

        linked += [_result_message(call, "") for call in open_calls]
        open_calls = []
        if message["role"] == "tool":
            linked.append(new_turn("user", message["content"]))
            continue

        calls = []
        for call in message.get("tool_calls", ()):
            name = str(call["function"]["name"])
            sent_id = _unused_id(call.get("id"), used_ids)
            used_ids.add(sent_id)
            open_calls.append(_OpenCall(sent_id, call.get("id"), name))
            function = {"name": names[name], "arguments": call["function"]["arguments"]}
            calls.append({"id": sent_id, "type": "function", "function": function})
        if calls:
            message = message | {"tool_calls": calls}
        linked.append(message)
    return linked + [_result_message(call, "") for call in open_calls]


def _call_answered_by(result: Message, open_calls: list[_OpenCall]) -> _OpenCall:
    """Return the call with the result's id, or else the first with its name, or else the first."""
    same_id = [call for call in open_calls if call.own_id is not None and call.own_id == result.get("tool_call_id")]
    same_name = [call for call in open_calls if call.name == result.get("name")]
    return (same_id or same_name or open_calls)[0]


def _result_message(call: _OpenCall, content: str | list) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call.sent_id}


def _unused_id(own_id: object, used_ids: set[str]) -> str:
    """Return the call's own id if the API allows it and no earlier call has it, and otherwise a new one."""
    if isinstance(own_id, str) and 0 < len(own_id) <= _LONGEST_CALL_ID and own_id not in used_ids:
        return own_id
    new_ids = (f"call{number:05}" for number in count())  # Mistral insists on nine letters and digits.
    return next(new_id for new_id in new_ids if new_id not in used_ids)
