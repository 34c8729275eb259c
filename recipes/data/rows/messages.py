"""Read a cell as chat messages, in the form that transformers takes.

{"from": "gpt", "value": [{"type": "text", "text": "Hi"}]}        {"role": "assistant", "content": "Hi"}
"""

import re
from contextlib import suppress
from typing import Any

from recipes.data.rows.message_parts import IMAGE_PARTS, read_part
from recipes.data.rows.tool_calls import as_call
from recipes.data.rows.values import as_structure, as_text, as_truth, parsed_if_structure
from recipes.data.types import BadRow, Message, is_trained, new_turn

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A turn isn't trained if one of these is false or 0.
_TRAINED_KEYS = (
    "weight", "train", "training", "trainable", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask",
)  # fmt: skip
_MASKED_KEYS = ("mask", "masked")  # Nor is it if one of these is true.

_STARTS_OF_JSON_MESSAGES = ('[{"role"', '[{"content"', '[{"from"')
_PRINTED_MESSAGES = re.compile(r"""\s*[\[{].*?["'](role|from)["']\s*:""", re.DOTALL)
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")  # as in hh-rlhf
_TAGGED_TEXT = re.compile(r"\s*<(?P<tag>\w+)>(?P<text>.*)</(?P=tag)>\s*", re.DOTALL)


def as_messages(value: Any, field: str) -> list[Message]:
    """Return a list of messages, a single message, or the text of either, as a list of messages."""
    value = as_structure(value, field) or []
    if not isinstance(value, list | dict):
        raise BadRow(f"field {field} is not a list of messages. Give each a role and a content")

    messages: list[Message] = []
    for index, item in enumerate([value] if isinstance(value, dict) else value):
        new_messages = _read_message(item, f"{field}[{index}]")
        # ms-swift gives each call of a turn, and the text before the calls, a message of its own.
        if item.get("role") == "tool_call" and _can_join(messages, new_messages[0]):
            calls = [*messages[-1].get("tool_calls", ()), *new_messages[0].get("tool_calls", ())]
            messages[-1]["tool_calls"] = calls
        else:
            messages += new_messages
    return messages


def as_text_or_messages(value: Any, field: str) -> str | list[Message]:
    """Return messages for a list, an object, or a text that starts as a JSON list of messages, and else text."""
    is_json_messages = isinstance(value, str) and value.startswith(_STARTS_OF_JSON_MESSAGES)
    if is_json_messages or isinstance(value, list | dict):
        return as_messages(value, field)
    return as_text(value, field)


def as_printed_messages(text: str) -> list[Message] | None:
    """Return the messages that a text spells in JSON or as Python prints them, or None if it is anything else."""
    if _PRINTED_MESSAGES.match(text):
        with suppress(BadRow):
            return as_messages(text, "")
    return None


def role_of(item: object) -> str | None:
    """Return the role of a value that is a message, with a known role and a content. Otherwise return None."""
    if not (isinstance(item, dict) and item.keys() & {*_CONTENT_KEYS, *_CALL_KEYS}):
        return None
    return ROLES.get(_speaker(item))


def are_messages(value: object) -> bool:
    """Return whether a value is one message, or a list of nothing but messages."""
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(map(role_of, items))


def as_system_text(value: Any, field: str) -> str:
    """Return a system prompt that is a text, a message, or a list of parts. Each part is a paragraph."""
    if isinstance(value, str) and value.startswith(("[{'text':", '[{"text":')):
        value = parsed_if_structure(value)
    if isinstance(value, dict):
        value = _pop_first(dict(value), _CONTENT_KEYS)
    if isinstance(value, list):
        return "\n\n".join(as_text(read_part(part, field).get("text"), field) for part in value)
    return as_text(value, field)


def as_history(value: Any, field: str) -> list[Message]:
    """Return Alpaca's `history`, a list of [question, answer] pairs, as messages."""
    pairs = as_structure(value, field) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow(f"field {field} is not a list of [question, answer] pairs. Write it as one")
    turns = []
    for question, answer in pairs:
        turns.append(new_turn("user", as_text(question, field)))
        turns.append(new_turn("assistant", as_text(answer, field)))
    return turns


def from_transcript(text: str) -> list[Message] | None:
    """Return the messages of a text whose turns open with "Human:" and "Assistant:", or None for any other text."""
    before, *speakers_and_texts = _TRANSCRIPT_TURN.split(text)
    speakers = speakers_and_texts[::2]
    texts = speakers_and_texts[1::2]
    if before or speakers[:1] != ["Human"] or speakers[-1] != "Assistant":
        return None
    return [new_turn(ROLES[speaker.lower()], text.strip()) for speaker, text in zip(speakers, texts, strict=True)]


def without_template_text(messages: list[Message], chat_template: str) -> list[Message]:
    """Return the messages without any typed tags around a tool's result that the chat template adds by itself."""
    bare_messages = []
    for message in messages:
        tagged = _TAGGED_TEXT.fullmatch(message["content"]) if message["role"] == "tool" else None
        if tagged and f"<{tagged['tag']}>" in chat_template:
            message = message | {"content": tagged["text"].strip()}
        bare_messages.append(message)
    return bare_messages


def _can_join(earlier_messages: list[Message], call: Message) -> bool:
    """Return whether a tool call belongs to the message before it."""
    if not earlier_messages or earlier_messages[-1]["role"] != "assistant":
        return False
    return is_trained(earlier_messages[-1]) == is_trained(call)


def _speaker(item: dict[str, Any]) -> str:
    return str(item.get("role") or item.get("from") or "").strip().lower()


def _checked_role(item: object, field: str) -> str:
    """Return a message's role as transformers names it. Raise `BadRow` if the value is no usable message."""
    if not isinstance(item, dict):
        raise BadRow(f"field {field} is not a message. Give it a role and a content")
    speaker = _speaker(item)
    if not speaker:
        raise BadRow(f"field {field} has no role. Its keys are {', '.join(map(str, item)) or 'none'}")
    role = ROLES.get(speaker)
    if role is None:
        raise BadRow(f"field {field} has the role {speaker!r}. Use system, user, assistant or tool")
    if role != "assistant" and not item.keys() & {*_CONTENT_KEYS, *_CALL_KEYS}:
        raise BadRow(f"field {field} has no content. Its keys are {', '.join(map(str, item))}")
    return role


def _read_message(item: Any, field: str) -> list[Message]:
    """Return one message, after a message for each tool result that is among its parts."""
    role = _checked_role(item, field)
    message = {key: value for key, value in item.items() if value is not None and key != "from"}
    content = _pop_first(message, _CONTENT_KEYS)
    reasoning = as_text(_pop_first(message, _REASONING_KEYS), f"{field}.reasoning_content")

    calls = _as_list(as_structure(message.pop("tool_calls", None), f"{field}.tool_calls"))
    if "function_call" in message:
        calls = _as_list(as_structure(message.pop("function_call"), field))
    elif _speaker(item) in ("function_call", "tool_call"):
        calls = _as_list(as_structure(content, field))
        content = None

    tool_results = []
    if isinstance(content, list):
        parts = [read_part(part, field) for part in content]
        content = "".join(as_text(part.get("text"), field) for part in parts)
        reasoning += "".join(as_text(part.get("reasoning"), field) for part in parts)
        calls += [as_structure(part["call"], field) for part in parts if "call" in part]
        tool_results = [part["result"] for part in parts if "result" in part]
        images = [part["image"] for part in parts if "image" in part]
        if images:
            message[IMAGE_PARTS] = images
        message |= {part["clip"]: True for part in parts if "clip" in part}  # meaning.py refuses such a turn.

    message["role"] = role
    message["content"] = as_text(content, f"{field}.content")
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [as_call(call, field) for call in calls]
    if _is_marked_untrained(message):
        message["weight"] = 0

    has_only_tool_results = tool_results and not message["content"]
    return tool_results if has_only_tool_results else [*tool_results, message]


def _pop_first(message: Message, keys: tuple[str, ...]) -> Any:
    """Remove all these keys from the message, and return the value of the first that it had, or None."""
    values = [message.pop(key) for key in keys if key in message]
    return values[0] if values else None


def _as_list(value: object) -> list[Any]:
    if isinstance(value, list):
        return list(value)
    return [value] if value else []


def _is_marked_untrained(message: Message) -> bool:
    for key in _TRAINED_KEYS:
        if key in message and as_truth(message[key], key) is False:
            return True
    return any(as_truth(message[key], key) is True for key in _MASKED_KEYS if key in message)
