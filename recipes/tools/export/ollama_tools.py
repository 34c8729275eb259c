"""Build the part of Ollama's Go template that writes chats with tools.

A chat is treated as a sequence of items, each of which is a user's text, an answer, a call or a result. Sample chats
are rendered with the model's own template, to find the "gap" that it writes between each two kinds of item:

    ("user", "call")      <|im_end|>\\n<|im_start|>assistant\\n<tool_call>\\n{"name": "
    ("call", "result")    }\\n</tool_call><|im_end|>\\n<|im_start|>user\\n<tool_response>\\n

The Go template keeps the kind of the previous item in `$before`, and writes the matching gap before each item.
"""

import json
import re
from dataclasses import dataclass
from itertools import pairwise

from recipes.data.render.tools import call_opening, with_tool_support
from recipes.data.types import Message, new_turn
from recipes.inference.local import LocalModel
from recipes.tools.export.go_template import JsonField, JsonWriter, if_else, literal
from trainers.runtime.errors import Refusal

# The sample chats' texts start with ZQX, so that they can be told from anything that a template writes.
SYSTEM_PLACEHOLDER = "ZQXsystemXQZ"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}, "required": ["a"]}
_FUNCTION = {"name": "ZQXtool", "description": "?", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}
_ARGUMENTS = {"a": "ZQXvalue"}
_ARGUMENTS_JSON = json.dumps(_ARGUMENTS)
_CALL = {"type": "function", "id": "call00000", "function": {"name": "ZQXcall", "arguments": _ARGUMENTS}}

# A sample chat is written as the names of its turns. "+" joins the items of a single turn.
_TURNS: dict[str, Message] = {
    "user": new_turn("user", "ZQXuser"),
    "answer": new_turn("assistant", "ZQXanswer"),
    "call": new_turn("assistant", "") | {"tool_calls": [_CALL]},
    "call+call": new_turn("assistant", "") | {"tool_calls": [_CALL, _CALL]},
    "answer+call": new_turn("assistant", "ZQXanswer") | {"tool_calls": [_CALL]},
    "result": new_turn("tool", "ZQXresult") | {"tool_call_id": "call00000"},
}
_REQUIRED_CHATS = ("user", "user call result", "user call result call result answer user answer user")
# Some templates refuse these, for example because they allow only one call in a turn.
_OPTIONAL_CHATS = (
    "user call+call result result",
    "user answer+call result",
    "user call result result",
    "user call result user",
)

# The first group is the item's kind. For a call, the second is the text between its name and its arguments.
_ITEM = re.compile(r"ZQX(user|answer|result|call(?=(.*?)" + re.escape(_ARGUMENTS_JSON) + "))", re.DOTALL)


@dataclass
class _Layout:
    """What a chat template writes around the items of a chat."""

    gaps: dict[tuple[str, str], str]  # The keys are the kinds before and after the gap, or "start" and "end".
    before_arguments: str  # This stands between a call's name and its arguments.


def tool_chat_template(model: LocalModel, has_system: bool, added_by_server: str) -> str | None:
    """Return the Go template for chats with tools, or None if the model doesn't write its tools and calls as JSON.

    `added_by_server` is the BOS token if Ollama adds that to each prompt, and otherwise "".
    """
    layout = _find_layout(model, has_system)
    if layout is None:
        return None
    sample_opening = layout.gaps.pop(("start", "user")).removeprefix(added_by_server)
    opening = _opening_with_tool_loop(model, sample_opening, has_system)
    if opening is None:
        return None

    def item(kind: str, content: str) -> str:
        """Return the source that writes one item, after the gap that belongs before it."""
        source = ""
        for (previous_kind, next_kind), gap in layout.gaps.items():
            if next_kind == kind:
                source += if_else(f'eq $before "{previous_kind}"', literal(gap))
        if kind == "user":
            source += if_else('eq $before "start"', opening)
        source += content + '{{ $before = "' + kind + '" }}'
        # Ollama drops the first turns of a long chat. Anything that is then left before a user's turn is skipped.
        return source if kind == "user" else if_else('ne $before "start"', source)

    writer = JsonWriter(indent=None)
    arguments = writer.each(".Function.Arguments", writer.value("$value0", level=1), level=0)
    call = item("call", "{{ .Function.Name }}" + literal(layout.before_arguments) + arguments)
    answer = if_else("or .Content (not .ToolCalls)", item("answer", "{{ .Content }}"))
    source_by_role = {
        "user": item("user", "{{ .Content }}"),
        "assistant": answer + "{{ range .ToolCalls }}" + call + "{{ end }}",
        "tool": item("result", _result_content(model)),
    }
    turn = "".join(if_else(f'eq .Role "{role}"', source) for role, source in source_by_role.items())
    return '{{ $before := "start" }}{{ range .Messages }}' + turn + "{{ end }}" + item("end", "")


def call_start_hint(model: LocalModel) -> str:
    """Return a piece of template that writes nothing, but shows Ollama how the model starts a tool call.

    To find the calls in an answer, Ollama looks for the first text that its template has under `if .ToolCalls`.
    """
    before_json, _, _ = call_opening(with_tool_support(model.tokenizer)).partition("{")
    return if_else("false", if_else(".ToolCalls", before_json + "{ "))


def literal_with_system_prompt(text: str) -> str:
    """Return the source that writes `text`, with the request's system prompt in place of `SYSTEM_PLACEHOLDER`."""
    return "{{ $.System }}".join(literal(piece) for piece in text.split(SYSTEM_PLACEHOLDER))


def _find_layout(model: LocalModel, has_system: bool) -> _Layout | None:
    """Render the sample chats and collect their gaps. Return None if an item of a required chat isn't found."""
    layout = _Layout(gaps={}, before_arguments="")
    for chat in (*_REQUIRED_CHATS, *_OPTIONAL_CHATS):
        # The pattern has two groups, so every third part is a text between items.
        parts = _ITEM.split(_render(model, chat, has_system, [_TOOL]))
        texts = parts[::3]
        kinds = parts[1::3]
        texts_before_arguments = [text for text in parts[2::3] if text]

        if kinds != chat.replace("+", " ").split():
            if chat in _REQUIRED_CHATS:
                return None
            continue

        if texts_before_arguments:
            layout.before_arguments = texts_before_arguments[0]
        for (previous_kind, next_kind), text in zip(pairwise(["start", *kinds, "end"]), texts, strict=True):
            # Only a call's name was split off, so the text after it still starts with the rest of the call.
            rest_of_call = layout.before_arguments + _ARGUMENTS_JSON if previous_kind == "call" else ""
            layout.gaps.setdefault((previous_kind, next_kind), text.removeprefix(rest_of_call))
    return layout


def _render(model: LocalModel, chat: str, has_system: bool, tools: list[dict]) -> str:
    """Return the prompt for a sample chat such as "user call result", or "" if the chat template refuses it."""
    turns = [new_turn("system", SYSTEM_PLACEHOLDER)] if has_system else []
    turns += [_TURNS[name] for name in chat.split()]
    try:
        return model.prompt_text(turns, tools)
    except Refusal:
        return ""


def _result_content(model: LocalModel) -> str:
    """Return the source that writes a tool's result, escaped as in a JSON string if the model's template does that."""
    chat = [_TURNS["user"], _TURNS["call"], _TURNS["result"] | {"content": 'ZQX"'}]
    escapes_quotes = 'ZQX\\"' in model.prompt_text(chat, [_TOOL])
    if not escapes_quotes:
        return "{{ .Content }}"
    # The outer quotes are sliced off, because the gaps already have them.
    return '{{ $text := printf "%q" .Content }}{{ slice $text 1 (len (slice $text 1)) }}'


def _opening_with_tool_loop(model: LocalModel, sample_opening: str, has_system: bool) -> str | None:
    """Return the source that writes `sample_opening`, with a loop over the request's tools in place of the sample tool.

    Return None if the text doesn't have that tool as JSON.
    """
    prompt_with_two_tools = _render(model, "user", has_system, [_TOOL, _TOOL])
    for schema in (_TOOL, _FUNCTION):
        for indent in (None, 2, 4):
            schema_json = json.dumps(schema, indent=indent)
            if sample_opening.count(schema_json) != 1 or prompt_with_two_tools.count(schema_json) != 2:
                continue
            before, after = sample_opening.split(schema_json)
            _, separator, _ = prompt_with_two_tools.split(schema_json)
            tool = _tool_schema(JsonWriter(indent), is_wrapped=schema is _TOOL)
            loop = "{{ range $index, $_ := $.Tools }}" + if_else("$index", literal(separator)) + tool + "{{ end }}"
            return literal_with_system_prompt(before) + loop + literal_with_system_prompt(after)
    return None


def _tool_schema(writer: JsonWriter, is_wrapped: bool) -> str:
    """Return the source that writes one tool's schema. `is_wrapped` puts it in {"type": "function", "function": ...}.

    Ollama forgets the order of a request's keys, so they are written in the order of transformers' `get_json_schema`.
    """
    level = 1 if is_wrapped else 0
    function_fields = [
        JsonField("name", writer.string(".Function.Name")),
        JsonField("description", writer.string(".Function.Description"), condition=".Function.Description"),
        JsonField("parameters", _parameters_schema(writer, level + 1)),
    ]
    function = writer.fields(function_fields, level)
    if not is_wrapped:
        return function
    return writer.fields([JsonField("type", writer.string(".Type")), JsonField("function", function)], level=0)


def _parameters_schema(writer: JsonWriter, level: int) -> str:
    """Return the source that writes the "parameters" object of a tool's schema."""
    parameters = ".Function.Parameters"
    loop_value = f"$value{level + 1}"  # This is a property in the first loop below, and a name in the second.

    property_fields = [JsonField("type", "{{ json " + loop_value + ".Type }}")]
    for name in ("Items", "Enum", "Properties", "Description"):
        expression = f"{loop_value}.{name}"
        property_fields.append(JsonField(name.lower(), writer.value(expression, level + 3), condition=expression))

    properties = writer.each(f"{parameters}.Properties", writer.fields(property_fields, level + 2), level + 1)
    required = writer.each(f"{parameters}.Required", writer.string(loop_value), level + 1, brackets="[]")
    fields = [
        JsonField("type", writer.string(f"{parameters}.Type")),
        JsonField("properties", properties),
        JsonField("required", required, condition=f"{parameters}.Required"),
    ]
    return writer.fields(fields, level)
