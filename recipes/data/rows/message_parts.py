"""Read the parts of a message's content, as the APIs and the training tools write them.

Each part gives a dict with some of the keys "text", "reasoning", "image", "clip", "call" and "result":

    {"type": "tool_use", "name": "add", "input": {"a": 1}}    {"call": {"function": {"name": "add", "arguments": ...}}}
"""

import json
from collections.abc import Callable
from typing import Any

from recipes.data.rows.values import MALFORMED, without_nulls
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow

Part = dict[str, Any]

IMAGE_PARTS = "image_parts"  # A message keeps its image parts under this key, until their files have been found.


def read_part(part: object, field: str) -> Part:
    """Return what one part of a message's content holds. A part that is no object is text."""
    if not isinstance(part, dict):
        return {"text": part}
    part = without_nulls(part)
    # A part shows its kind by its `type`, or else by one of its keys.
    possible_kinds = ["image"] if part.get("image") else [str(part.get("type")), *part]
    kind = next((name for name in possible_kinds if name in _READERS), None)
    if kind is None:
        kind = part.get("type") or ", ".join(map(str, part))
        raise BadRow(f"field {field} has a part of type {kind}. Only text and images can be used: remove it")
    try:
        return _READERS[kind](part)
    except MALFORMED:
        raise BadRow(f"field {field} has an incomplete {kind} part. Complete it, or remove it") from None


def _text(part: Part) -> Part:
    kind = "reasoning" if part.get("thought") else "text"  # Gemini marks reasoning as a `thought`.
    return {kind: part.get("text", part.get("value"))}


def _image(part: Part) -> Part:
    return {"text": IMAGE_PLACEHOLDER + part.get("text", ""), "image": part}


def _call(name: str, arguments: object, call_id: str | None = None) -> Part:
    return {"call": {"id": call_id, "function": {"name": name, "arguments": arguments or {}}}}


def _result(content: Any, name: str | None = None, call_id: str | None = None) -> Part:
    """Return a tool's result as a message of its own. Its content may be a list of text, JSON and image parts."""
    images = []
    if isinstance(content, list):
        texts = []
        for part in content:
            if part.get("type") == "image" or "image" in part:
                images.append(part)
                texts.append(IMAGE_PLACEHOLDER)
            else:
                texts.append(_json_text(part.get("text", part.get("json", part))))
        content = "".join(texts)

    message = {"role": "tool", "content": _json_text(content), "name": name, "tool_call_id": call_id}
    return {"result": without_nulls(message | {IMAGE_PARTS: images or None})}


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _gemini_call(call: Part) -> Part:
    return _call(call["name"], call.get("args"))


def _gemini_result(result: Part) -> Part:
    return _result(result["response"], result["name"])


def _bedrock_call(call: Part) -> Part:
    return _call(call.get("name", ""), call.get("input"), call.get("toolUseId"))


_READERS: dict[str, Callable[[Part], Part]] = {
    "text": _text,
    **dict.fromkeys(("image", "image_url", "input_image", "inlineData", "inline_data"), _image),
    **dict.fromkeys(("video", "video_url"), lambda part: {"clip": "video"}),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), lambda part: {"clip": "audio"}),
    # LLaMA-Factory
    "reasoning": lambda part: {"reasoning": part.get("value", part.get("text"))},
    "tool_call": lambda part: {"call": part["value"]},
    # Gemini
    "functionCall": lambda part: _gemini_call(part["functionCall"]),
    "function_call": lambda part: _gemini_call(part["function_call"]),
    "functionResponse": lambda part: _gemini_result(part["functionResponse"]),
    "function_response": lambda part: _gemini_result(part["function_response"]),
    # Bedrock
    "toolUse": lambda part: _bedrock_call(part["toolUse"]),
    "toolResult": lambda part: _result(part["toolResult"]["content"], call_id=part["toolResult"].get("toolUseId")),
    "reasoningContent": lambda part: {"reasoning": part["reasoningContent"]["reasoningText"]["text"]},
    # Anthropic
    "thinking": lambda part: {"reasoning": part["thinking"]},
    "tool_use": lambda part: _call(part["name"], part.get("input"), part.get("id")),
    "tool_result": lambda part: _result(part.get("content", ""), call_id=part.get("tool_use_id")),
}
