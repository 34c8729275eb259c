"""Read a field as text, or as chat messages in OpenAI's or ShareGPT's form."""

import math
from contextlib import suppress
from typing import Any

from recipes.data.read.json_files import SpelledFloat, parse_json
from recipes.data.rows import BadRow, Message

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}


def as_text(value: Any, field: str) -> str:
    """A bare number or boolean as it was spelled, and null as nothing."""
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"field {field} holds a {type(value).__name__} where text is expected. Write it as a string")
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_number(value: Any, field: str) -> float:
    """An empty cell is zero."""
    text = as_text(value, field).strip()
    with suppress(ValueError):
        if math.isfinite(number := float(text or 0)):
            return number
    raise BadRow(f"field {field} is {text[:40]!r}, which is not a number. Write it as 0.5")


def as_structure(value: Any, field: str) -> Any:
    """A list or an object, which a table can only hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRow as error:
        raise BadRow(f"field {field}: {error}") from None


def as_text_or_messages(value: Any, field: str) -> str | list[Message]:
    if isinstance(value, str) and value.startswith(('[{"role"', '[{"content"', '[{"from"')):
        value = as_structure(value, field)
    return as_messages(value, field) if isinstance(value, list | dict) else as_text(value, field)


def as_messages(value: Any, field: str) -> list[Message]:
    value = as_structure(value, field) or []
    if not isinstance(value, list | dict):
        raise BadRow(f"field {field} is not a list of messages. Give each a role and a content")
    items = [value] if isinstance(value, dict) else value
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(items)]


def as_tools(value: Any, field: str, is_sharegpt: bool) -> list[dict] | None:
    tools = as_structure(value, field) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"field {field} is not a list of tools. Give each as a JSON object")
    return [_as_function(tool) if is_sharegpt else tool for tool in tools] or None


def _message(item: Any, field: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"field {field} is not a message. Give it a role and a content")
    message = {key: value for key, value in item.items() if value is not None and key not in ("from", "value")}
    speaker = str(item.get("role") or item.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"field {field} has the role {speaker!r}. Use system, user, assistant or tool")
    if not {"content", "value", "tool_calls", "function_call"} & item.keys() and _ROLES[speaker] != "assistant":
        raise BadRow(f"field {field} has no content. Its keys are {', '.join(item)}")
    content = item.get("content", item.get("value"))
    calls = as_structure(message.pop("tool_calls", None), f"{field}.tool_calls")
    if speaker in ("function_call", "tool_call") or "function_call" in message:
        called = as_structure(message.pop("function_call", content), field)
        calls = [_as_function(call) for call in (called if isinstance(called, list) else [called])]
        content = content if "function_call" in item else None
    if calls:
        functions = (
            [call.get("function", call) for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
        )
        if (
            not functions
            or len(functions) < len(calls)
            or not all(isinstance(f, dict) and "name" in f for f in functions)
        ):
            raise BadRow(f"field {field} has a tool call without a name. Give each call a name and arguments")
        message["tool_calls"] = calls
    if isinstance(content, list):
        content = "".join(_part_text(part, field) for part in content)
    return message | {"role": _ROLES[speaker], "content": as_text(content, f"{field}.content")}


def _part_text(part: Any, field: str) -> str:
    if isinstance(part, dict) and "text" not in part:
        raise BadRow(f"field {field} has a part of type {part.get('type')}. Only text can be trained on: remove it")
    return as_text(part["text"] if isinstance(part, dict) else part, field)


def _as_function(item: Any) -> Any:
    return item if not isinstance(item, dict) or "function" in item else {"type": "function", "function": item}
