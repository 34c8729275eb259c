"""The part of Ollama's template for chats with tools.

A chat is a row of items: the user's text, an answer, a call or a result. What the model's own template writes between
two kinds of item is found by rendering sample chats, and the Go template writes that before each item.
"""

import json
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from recipes.data.render.tools import call_opening, with_tool_support
from recipes.data.types import Message, new_turn
from recipes.inference.saved_model import SavedModel
from recipes.tools.export.go_template import JsonWriter, choice, go_text
from trainers.runtime.errors import Refusal

SYSTEM = "ZQXsystemXQZ"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}, "required": ["a"]}
_TOOL: Any = {"type": "function", "function": {"name": "ZQXtool", "description": "?", "parameters": _PARAMETERS}}
_ARGUMENTS = {"a": "ZQXvalue"}
_CALL = {"type": "function", "id": "call00000", "function": {"name": "ZQXcall", "arguments": _ARGUMENTS}}
_TURNS: dict[str, Message] = {
    "user": new_turn("user", "ZQXuser"),
    "answer": new_turn("assistant", "ZQXanswer"),
    "call": new_turn("assistant", "") | {"tool_calls": [_CALL]},
    "call+call": new_turn("assistant", "") | {"tool_calls": [_CALL, _CALL]},
    "answer+call": new_turn("assistant", "ZQXanswer") | {"tool_calls": [_CALL]},
    "result": new_turn("tool", "ZQXresult") | {"tool_call_id": "call00000"},
}
_NEEDED = ("user", "user call result", "user call result call result answer user answer user")
_OPTIONAL = (
    "user call+call result result",
    "user answer+call result",
    "user call result result",
    "user call result user",
)
_ITEM = re.compile(r"ZQX(user|answer|result|call(?=(.*?)" + re.escape(json.dumps(_ARGUMENTS)) + "))", re.DOTALL)


def tool_chat(model: SavedModel, has_system: bool, leading: str) -> str | None:
    """None where the template writes tools or calls otherwise than as JSON. Ollama itself writes `leading`."""
    gaps: dict[tuple[str, str], str] = {}
    middle = ""  # between a call's name and its arguments
    for chat in (*_NEEDED, *_OPTIONAL):
        parts = _ITEM.split(_rendered(model, chat.split(), has_system, [_TOOL]))
        texts, kinds = parts[::3], parts[1::3]
        if kinds != chat.replace("+", " ").split():
            if chat in _NEEDED:
                return None
            continue
        middle = next(filter(None, parts[2::3]), middle)
        for pair, text in zip(pairwise(["start", *kinds, "end"]), texts, strict=True):
            gaps.setdefault(pair, text.removeprefix(middle + json.dumps(_ARGUMENTS)) if pair[0] == "call" else text)
    opening = _opening(model, gaps.pop(("start", "user")).removeprefix(leading), has_system)
    if opening is None:
        return None

    def item(kind: str, text: str) -> str:
        before = [choice(f'eq $before "{one}"', go_text(gap)) for (one, other), gap in gaps.items() if other == kind]
        before += [choice('eq $before "start"', opening)] if kind == "user" else []
        written = "".join(before) + text + '{{ $before = "' + kind + '" }}'
        # Ollama drops a long chat's first turns. What is left of an exchange is passed over.
        return written if kind == "user" else choice('ne $before "start"', written)

    writer = JsonWriter(None)
    arguments = writer.each(".Function.Arguments", writer.value("$value0", 1), 0)
    calls = "{{ range .ToolCalls }}" + item("call", "{{ .Function.Name }}" + go_text(middle) + arguments) + "{{ end }}"
    quoted = [_TURNS["user"], _TURNS["call"], _TURNS["result"] | {"content": 'ZQX"'}]
    is_escaped = 'ZQX\\"' in model.prompt_text(quoted, [_TOOL])
    result = '{{ $text := printf "%q" .Content }}{{ slice $text 1 (len (slice $text 1)) }}'
    by_role = {
        "user": item("user", "{{ .Content }}"),
        "assistant": choice("or .Content (not .ToolCalls)", item("answer", "{{ .Content }}")) + calls,
        "tool": item("result", result if is_escaped else "{{ .Content }}"),
    }
    turns = "".join(choice(f'eq .Role "{role}"', text) for role, text in by_role.items())
    return '{{ $before := "start" }}{{ range .Messages }}' + turns + "{{ end }}" + item("end", "")


def call_hint(model: SavedModel) -> str:
    """It writes nothing. Ollama takes the first text under `if .ToolCalls` for the start of a call in an answer."""
    return choice(
        "false", choice(".ToolCalls", call_opening(with_tool_support(model.tokenizer)).partition("{")[0] + "{ ")
    )


def _rendered(model: SavedModel, kinds: list[str], has_system: bool, tools: list[dict]) -> str:
    chat = [new_turn("system", SYSTEM)] if has_system else []
    with suppress(Refusal):
        return model.prompt_text(chat + [_TURNS[kind] for kind in kinds], tools)
    return ""


def _opening(model: SavedModel, text: str, has_system: bool) -> str | None:
    """`text` with a loop over the tools in the place of its one tool."""

    def plain(piece: str) -> str:
        return "{{ $.System }}".join(map(go_text, piece.split(SYSTEM)))

    of_two = _rendered(model, ["user"], has_system, [_TOOL, _TOOL])
    for shown in (_TOOL, _TOOL["function"]):
        for indent in (None, 2, 4):
            written = json.dumps(shown, indent=indent)
            if text.count(written) == 1 and of_two.count(written) == 2:
                before, after = text.split(written)
                tool = choice("$index", go_text(of_two.split(written)[1])) + _tool(JsonWriter(indent), shown is _TOOL)
                return plain(before) + "{{ range $index, $_ := $.Tools }}" + tool + "{{ end }}" + plain(after)
    return None


def _tool(writer: JsonWriter, is_wrapped: bool) -> str:
    """With its keys in the order of transformers' `get_json_schema`. Ollama doesn't keep the request's."""
    level, parameters = int(is_wrapped), ".Function.Parameters"
    one = f"$value{level + 2}"
    keys = [("type", "{{ json " + one + ".Type }}", "")]
    keys += [
        (name.lower(), writer.value(f"{one}.{name}", level + 4), f"{one}.{name}")
        for name in ("Items", "Enum", "Properties", "Description")
    ]
    required = writer.each(f"{parameters}.Required", writer.string(f"$value{level + 2}"), level + 2, "[]")
    schema = [
        ("type", writer.string(f"{parameters}.Type"), ""),
        ("properties", writer.each(f"{parameters}.Properties", writer.fields(keys, level + 3), level + 2), ""),
        ("required", required, f"{parameters}.Required"),
    ]
    function = [
        ("name", writer.string(".Function.Name"), ""),
        ("description", writer.string(".Function.Description"), ".Function.Description"),
        ("parameters", writer.fields(schema, level + 1), ""),
    ]
    written = writer.fields(function, level)
    return (
        writer.fields([("type", writer.string(".Type"), ""), ("function", written, "")], 0) if is_wrapped else written
    )
