"""Read a field as text, or as chat messages in the form that transformers takes."""

import ast
import math
import re
from contextlib import suppress
from typing import Any

from recipes.data.read.json_files import SpelledFloat, parse_json
from recipes.data.read.options import fields_or_bad_row, without_null_keys
from recipes.data.rows import dialects
from recipes.data.types import BadRow, Message, is_trained

_TRUTHS = dict.fromkeys(("true", "1", "+1", "1.0"), True) | dict.fromkeys(("false", "0", "-1", "0.0", "-1.0"), False)
_JSON_MESSAGES = ('[{"role"', '[{"content"', '[{"from"')
_PRINTED_MESSAGES = re.compile(r"""\s*[\[{].*?["'](role|from)["']\s*:""", re.DOTALL)
# pandas prints NumPy's arrays without commas, and nested ones as calls. Strings are matched so as to skip them.
_PRINTED_ARRAYS = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(\})\s+(?=\{)|array\(|,\s*dtype=\w+\)""")
_TAGGED = re.compile(r"\s*<(\w+)>(.*)</\1>\s*", re.DOTALL)
MALFORMED = (AttributeError, LookupError, TypeError)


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
        number = float(text or 0)
        if math.isfinite(number):
            return number
    raise BadRow(f"field {field} is {text[:40]!r}, which is not a number. Write it as 0.5")


def as_truth(value: Any, field: str) -> bool | None:
    """True or 1; false, 0 or -1; and None for anything else."""
    return None if isinstance(value, list | dict) else _TRUTHS.get(as_text(value, field).strip().lower())


def as_structure(value: Any, field: str) -> Any:
    """A list or an object, which a table can only hold as JSON text, or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRow as error:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            literal = _PRINTED_ARRAYS.sub(lambda match: match[1] or ("}," if match[2] else ""), value.strip())
            printed = ast.literal_eval(literal)
            if isinstance(printed, list | dict):
                problem = fields_or_bad_row({field: printed})
                if isinstance(problem, BadRow):
                    raise problem from None
                return without_null_keys(printed)
        raise BadRow(f"field {field}: {error}") from None


def as_text_or_messages(value: Any, field: str) -> str | list[Message]:
    if isinstance(value, str) and value.startswith(_JSON_MESSAGES):
        return as_messages(value, field)
    return as_messages(value, field) if isinstance(value, list | dict) else as_text(value, field)


def as_printed_messages(text: str, field: str) -> list[Message] | None:
    """The messages that a table's cell holds, if it is nothing but those."""
    with suppress(BadRow):
        if _PRINTED_MESSAGES.match(text):
            return as_messages(text, field)
    return None


def as_system_text(value: Any, field: str) -> str:
    if isinstance(value, str) and value.startswith(("[{'text':", '[{"text":')):
        with suppress(BadRow):
            value = as_structure(value, field)
    if isinstance(value, dict):
        value = _first(dict(value), dialects.CONTENT_KEYS)
    if isinstance(value, list):  # each part is a paragraph
        return "\n\n".join(as_text(_part(part, field).get("text"), field) for part in value)
    return as_text(value, field)


def as_messages(value: Any, field: str) -> list[Message]:
    value = as_structure(value, field) or []
    if not isinstance(value, list | dict):
        raise BadRow(f"field {field} is not a list of messages. Give each a role and a content")
    messages: list[Message] = []
    for index, item in enumerate([value] if isinstance(value, dict) else value):
        new = _messages(item, f"{field}[{index}]")
        # ms-swift gives each call of a turn, and the text before them, a message of its own.
        if (
            item.get("role") == "tool_call"
            and messages
            and messages[-1]["role"] == "assistant"
            and is_trained(messages[-1]) == is_trained(new[0])
        ):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *new[0].get("tool_calls", ())]
        else:
            messages += new
    return messages


def from_transcript(text: str) -> list[Message] | None:
    """Turns that open with "Human:" and "Assistant:", as messages."""
    before, *turns = dialects.TRANSCRIPT_TURN.split(text)
    if before or turns[:1] != ["Human"] or turns[-2] != "Assistant":
        return None
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return [{"role": dialects.ROLES[speaker.lower()], "content": content.strip()} for speaker, content in pairs]


def as_tools(value: Any, field: str) -> list[dict] | None:
    """Return the tools with each function as {"type": "function", "function": ...}, as in OpenAI's API."""
    tools = as_structure(value, field) or []
    tools = [as_structure(tool, field) for tool in tools] if isinstance(tools, list) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"field {field} is not a list of tools. Give each as a JSON object")
    found: list[dict] = []
    for tool in tools:
        try:
            found += map(_as_tool, dialects.tool_definitions(tool) or [tool])
        except MALFORMED:
            raise BadRow(f"field {field} has a tool that can't be read. Give it a name and parameters") from None
    return found or None


def without_template_text(messages: list[Message], template: str) -> list[Message]:
    """Some data sets have typed the tags that the template puts around a tool's result."""
    bare = []
    for message in messages:
        tagged = _TAGGED.fullmatch(message["content"]) if message["role"] == "tool" else None
        bare.append(message | {"content": tagged[2].strip()} if tagged and f"<{tagged[1]}>" in template else message)
    return bare


def lists_tools(system: str, tools: list[dict]) -> bool:
    names = (re.escape(str(tool.get("function", tool).get("name"))) for tool in tools)
    return all(re.search(rf"""["']name["']\s*:\s*["']{name}["']""", system) for name in names)


def _messages(item: Any, field: str) -> list[Message]:
    """One message, after those of any tool results that it holds."""
    if not isinstance(item, dict):
        raise BadRow(f"field {field} is not a message. Give it a role and a content")
    speaker = str(item.get("role") or item.get("from") or "").strip().lower()
    if not speaker:
        raise BadRow(f"field {field} has no role. Its keys are {', '.join(map(str, item)) or 'none'}")
    role = dialects.ROLES.get(speaker)
    if role is None:
        raise BadRow(f"field {field} has the role {speaker!r}. Use system, user, assistant or tool")
    if not item.keys() & {*dialects.CONTENT_KEYS, "tool_calls", "function_call"} and role != "assistant":
        raise BadRow(f"field {field} has no content. Its keys are {', '.join(map(str, item))}")
    message = {key: value for key, value in item.items() if value is not None and key != "from"}
    content = _first(message, dialects.CONTENT_KEYS)
    reasoning = as_text(_first(message, dialects.REASONING_KEYS), f"{field}.reasoning_content")
    calls = _listed(as_structure(message.pop("tool_calls", None), f"{field}.tool_calls"))
    if "function_call" in message:
        calls = _listed(as_structure(message.pop("function_call"), field))
    elif speaker in ("function_call", "tool_call"):
        calls, content = _listed(as_structure(content, field)), None
    results = []
    if isinstance(content, list):
        parts = [_part(part, field) for part in content]
        content = "".join(as_text(part.get("text"), field) for part in parts)
        reasoning += "".join(as_text(part.get("reasoning"), field) for part in parts)
        calls += [as_structure(part["call"], field) for part in parts if "call" in part]
        images = [part["image"] for part in parts if "image" in part]
        message |= {dialects.IMAGE_PARTS: images} if images else {}
        results = [_without_nulls(part["result"]) for part in parts if "result" in part]
    message |= {"role": role, "content": as_text(content, f"{field}.content")}
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call, field) for call in calls]
    if _is_marked_untrained(message):
        message["weight"] = 0
    return results if results and not message["content"] else [*results, message]


def _first(message: Message, keys: tuple[str, ...]) -> Any:
    """Takes all those keys out."""
    return next(iter([message.pop(key) for key in keys if key in message]), None)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _part(part: Any, field: str) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"text": part}
    part = _without_nulls(part)
    names = ["image"] if part.get("image") else [str(part.get("type")), *part]
    kind = next((name for name in names if name in dialects.PARTS), None)
    if kind is None:
        kind = part.get("type") or ", ".join(map(str, part))
        raise BadRow(f"field {field} has a part of type {kind}. Only text and images can be used: remove it")
    try:
        return dialects.PARTS[kind](part)
    except MALFORMED:
        raise BadRow(f"field {field} has a {kind} part that isn't whole. Complete it, or remove it") from None


def _call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow(f"field {field} has a tool call without a name. Give each call a name and arguments")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(BadRow):  # some tools take plain text
            parsed = parse_json(arguments.strip() or "{}")
            if isinstance(parsed, dict):
                function = function | {"arguments": parsed}
    return _as_function(_without_nulls(call) | {"function": function} if "function" in call else function)


def _as_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return _as_function(tool)
    if "name" not in tool or tool.get("type", "function") != "function":
        return tool  # it is built into a server, as {"type": "web_search"} is
    return _as_function({key: value for key, value in tool.items() if key != "type"})


def _as_function(item: dict[str, Any]) -> dict[str, Any]:
    if "function" not in item:
        return {"type": "function", "function": item}
    return item if "type" in item else {"type": "function"} | item


def _is_marked_untrained(message: Message) -> bool:
    for key in dialects.TRAINED_KEYS:
        if key in message and as_truth(message[key], key) is False:
            return True
    return any(as_truth(message[key], key) is True for key in dialects.MASKED_KEYS if key in message)
