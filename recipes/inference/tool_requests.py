"""Write a chat's tools, calls and results as OpenAI's API demands them. Rows for training are less strict.

in the row                          in the request
assistant  shop.weigh(item=lamp)    assistant  id call00000, shop_weigh(item=lamp)
tool       2 kg                     tool       tool_call_id call00000, 2 kg
"""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from recipes.data.types import Message, new_turn

_LONGEST_NAME = 64
_LONGEST_ID = 40
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class _OpenCall(NamedTuple):
    """A call that has no result yet."""

    sent_id: str
    own_id: Any
    name: str


def sent_names(chat: Sequence[Message], tools: Sequence[dict] | None) -> dict[str, str]:
    """Return, for the name of each tool in the chat, a distinct name that the API allows. A valid name stays."""
    calls = [call for message in chat for call in message.get("tool_calls", ())]
    own_names = dict.fromkeys(str(one["function"].get("name")) for one in (*(tools or ()), *calls) if "function" in one)
    names: dict[str, str] = {}
    for own in own_names:
        allowed = re.sub(r"[^A-Za-z0-9_-]", "_", own)
        sent = allowed[:_LONGEST_NAME]
        numbers = count(2)
        while sent != own and (sent in own_names or sent in names.values()):
            suffix = f"_{next(numbers)}"
            sent = allowed[: _LONGEST_NAME - len(suffix)] + suffix
        names[own] = sent
    return names


def sent_tools(tools: Sequence[dict], names: dict[str, str]) -> list[dict]:
    sent = []
    for tool in tools:
        if "function" not in tool:  # one that is built into the server
            sent.append(tool)
            continue
        function = {
            key: value for key, value in tool["function"].items() if key in _FUNCTION_KEYS and value is not None
        }
        sent.append({"type": "function", "function": function | {"name": names[str(function.get("name"))]}})
    return sent


def with_linked_calls(chat: Sequence[Message], names: dict[str, str]) -> list[Message]:
    """Return the chat with an id of its own on each call, and exactly one result that has that id.

    The API refuses anything else, so a call without a result gets an empty one, and a result without a call becomes
    a user's turn. The messages must already be in OpenAI's form, with each call's arguments as text.
    """
    linked: list[Message] = []
    open_calls: list[_OpenCall] = []
    used_ids: set[str] = set()
    for message in chat:
        if message["role"] == "tool" and open_calls:
            answered = _call_answered_by(message, open_calls)
            open_calls.remove(answered)
            linked.append(_result(answered, message["content"]))
            continue
        linked += [_result(call, "") for call in open_calls]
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
        linked.append(message | {"tool_calls": calls} if calls else message)
    return linked + [_result(call, "") for call in open_calls]


def _call_answered_by(result: Message, open_calls: list[_OpenCall]) -> _OpenCall:
    """Return the call with the result's id, or else the first with its name, or else the first."""
    same_id = [call for call in open_calls if call.own_id is not None and call.own_id == result.get("tool_call_id")]
    same_name = [call for call in open_calls if call.name == result.get("name")]
    return (same_id or same_name or open_calls)[0]


def _result(call: _OpenCall, content: Any) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call.sent_id}


def _unused_id(own_id: Any, used_ids: set[str]) -> str:
    if isinstance(own_id, str) and 0 < len(own_id) <= _LONGEST_ID and own_id not in used_ids:
        return own_id
    made_up = (f"call{number:05}" for number in count())  # nine letters and digits, which Mistral insists on
    return next(one for one in made_up if one not in used_ids)
