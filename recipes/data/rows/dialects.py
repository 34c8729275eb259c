"""How other tools write the same things. A new shape is an entry here.

{"contents": [{"role": "model", "parts": [{"text": "Hi"}]}]}
{"messages": [{"role": "assistant", "content": "Hi"}]}
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from recipes.data.types import IMAGE_PLACEHOLDER

Fields = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
IMAGE_PARTS = "image_parts"  # of a message, until its images have been found
CONTENT_KEYS = ("content", "value", "parts")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A turn isn't trained where one of the first is false or 0, or one of the second is true.
TRAINED_KEYS = (
    "weight", "train", "training", "trainable", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask",
)  # fmt: skip
MASKED_KEYS = ("mask", "masked")
TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")  # hh-rlhf


def _result(content: Any, name: str | None = None, call_id: str | None = None) -> Fields:
    result: Fields = {"name": name, "tool_call_id": call_id}
    if isinstance(content, list):
        images = [part for part in content if part.get("type") == "image" or "image" in part]
        texts = (
            IMAGE_PLACEHOLDER if part in images else _json_text(part.get("text", part.get("json", part)))
            for part in content
        )
        content, result[IMAGE_PARTS] = "".join(texts), images or None
    return {"result": {"role": "tool", "content": _json_text(content)} | result}


def _call(name: str, arguments: Any, call_id: str | None = None) -> Fields:
    return {"call": {"id": call_id, "function": {"name": name, "arguments": arguments or {}}}}


def _image(part: Fields) -> Fields:
    return {"text": IMAGE_PLACEHOLDER + part.get("text", ""), "image": part}


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# The parts of a message's content, by their `type` or else their key. Each gives one kind of piece.
PARTS: dict[str, Callable[[Fields], Fields]] = {
    "text": lambda part: {"reasoning" if part.get("thought") else "text": part.get("text", part.get("value"))},
    **dict.fromkeys(("image", "image_url", "input_image", "inlineData", "inline_data"), _image),
    # LLaMA-Factory
    "reasoning": lambda part: {"reasoning": part.get("value", part.get("text"))},
    "tool_call": lambda part: {"call": part["value"]},
    # Gemini
    "functionCall": lambda part: _call(part["functionCall"]["name"], part["functionCall"].get("args")),
    "functionResponse": lambda part: _result(part["functionResponse"]["response"], part["functionResponse"]["name"]),
    "function_call": lambda part: PARTS["functionCall"]({"functionCall": part["function_call"]}),
    "function_response": lambda part: PARTS["functionResponse"]({"functionResponse": part["function_response"]}),
    # Bedrock
    "toolUse": lambda part: _call(*map(part["toolUse"].get, ("name", "input", "toolUseId"))),
    "toolResult": lambda part: _result(part["toolResult"]["content"], call_id=part["toolResult"].get("toolUseId")),
    "reasoningContent": lambda part: {"reasoning": part["reasoningContent"]["reasoningText"]["text"]},
    # Anthropic
    "thinking": lambda part: {"reasoning": part["thinking"]},
    "tool_use": lambda part: _call(part["name"], part.get("input"), part.get("id")),
    "tool_result": lambda part: _result(part.get("content", ""), call_id=part.get("tool_use_id")),
}


def tool_definitions(tool: Fields) -> list[Fields] | None:
    """The functions in an entry of Gemini's, Bedrock's or Anthropic's tools."""
    declared = tool.get("functionDeclarations") or tool.get("function_declarations")
    if declared:
        return declared
    spec = tool.get("toolSpec", tool)
    schema = spec.get("inputSchema", spec.get("input_schema"))
    if schema is None:
        return None
    named = {key: spec[key] for key in ("name", "description") if key in spec}
    return [named | {"parameters": schema.get("json", schema)}]


class Dialect(NamedTuple):
    columns: tuple[str, ...]  # a row that has them all is converted, and loses them
    convert: Callable[..., Fields]  # from their values
    only_if_unknown: bool = False  # a recipe that takes the row as it is does so


def _openai_pair(request: Fields, chosen: Any, rejected: Any) -> Fields:
    return {"messages": request["messages"], "tools": request.get("tools"), "chosen": chosen, "rejected": rejected}


def _pair(chosen: Any, rejected: Any) -> Fields:
    return {"chosen": chosen, "rejected": rejected}


def _swift_pair(messages: list, rejected: Any) -> Fields:
    if isinstance(rejected, list) and len(rejected) == 1 and isinstance(rejected[0], str):
        rejected = rejected[0]
    return {"messages": messages[:-1], "chosen": messages[-1:], "rejected": rejected}


def _gemini_pair(completions: list[Fields]) -> Fields:
    by_score = {completion["score"]: completion["completion"] for completion in completions}
    return _pair(by_score[1], by_score[0])


def _bedrock_pair(messages: list) -> Fields:
    sides = {
        answer["preferenceLabel"]: {"role": "assistant", "content": answer["content"]}
        for answer in messages[-1]["candidates"]
    }
    return {"messages": messages[:-1]} | _pair(sides["preferred"], sides["non-preferred"])


DIALECTS = (
    # OpenAI
    Dialect(("input", "preferred_output", "non_preferred_output"), _openai_pair),
    Dialect(("messages", "functions"), lambda chat, old: {"messages": chat, "tools": [{"function": f} for f in old]}),
    # Gemini
    Dialect(("contents",), lambda chat: {"messages": [{"role": "user"} | turn for turn in chat]}, only_if_unknown=True),
    Dialect(("completions",), _gemini_pair),
    Dialect(("systemInstruction",), lambda system: {"system": system}),
    Dialect(("system_instruction",), lambda system: {"system": system}),
    # Bedrock
    Dialect(("toolConfig",), lambda config: {"tools": config["tools"]}),
    Dialect(("messages",), _bedrock_pair),
    # ms-swift
    Dialect(("messages", "rejected_response"), _swift_pair, only_if_unknown=True),
    Dialect(("messages", "rejected_messages"), _pair, only_if_unknown=True),
    Dialect(("response", "rejected_response"), _pair, only_if_unknown=True),
    # LLaMA-Factory
    Dialect(("chosen_messages", "rejected_messages"), _pair),
)
