"""Read tool calls and tool definitions, and return them in the form of OpenAI's API.

{"name": "add", "args": "{\\"a\\": 1}"}    {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
"""

import re
from contextlib import suppress
from typing import Any

from recipes.data.read.json_files import parse_json
from recipes.data.rows.values import MALFORMED, as_structure, parsed_if_structure, without_nulls
from recipes.data.types import BadRow

Call = dict[str, Any]
Tool = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "args", "parameters")  # as OpenAI, LangChain and Llama name them
_KEYS_ABOUT_A_CALL = ("name", "id", "call_id", "type", "index")


def as_call(call: Any, field: str) -> Call:
    """Return one tool call, with its arguments parsed if they are a JSON object in a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise BadRow(f"field {field} has a tool call without a name. Give each call a name and arguments")

    if function.get("arguments") is None:
        arguments = _arguments_under_another_key(function, field)
        if arguments is not None:
            function = {"name": function["name"], "arguments": arguments}
            call = {"id": call.get("id"), "function": function}

    if isinstance(function.get("arguments"), str):
        with suppress(BadRow):  # Some tools take plain text.
            parsed = parse_json(function["arguments"].strip() or "{}")
            if isinstance(parsed, dict):
                function = function | {"arguments": parsed}

    if "function" in call:
        return _with_function_type(without_nulls(call) | {"function": function})
    return _with_function_type(function)


def calls_in(value: object) -> list[Call]:
    """Return the tool calls that a cell consists of, as they are written. Return [] if it is anything else."""
    value = parsed_if_structure(value)
    items = value if isinstance(value, list) else [value]
    return items if all(map(_looks_like_call, items)) else []


def name_of(call_or_tool: Call | Tool) -> str:
    return str(call_or_tool.get("function", call_or_tool).get("name"))


def as_tools(value: Any, field: str) -> list[Tool] | None:
    """Return the tools with each function as {"type": "function", "function": ...}, or None if there are none."""
    entries = as_structure(value, field) or []
    if isinstance(entries, list):
        entries = [as_structure(entry, field) for entry in entries]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadRow(f"field {field} is not a list of tools. Give each as a JSON object")

    try:
        tools = [_as_tool(definition) for entry in entries for definition in _definitions_in(entry)]
    except MALFORMED:
        raise BadRow(f"field {field} has a tool that can't be read. Give it a name and parameters") from None
    return tools or None


def lists_tools(system_prompt: str, tools: list[Tool]) -> bool:
    """Return whether a system prompt has a definition of each of the tools."""
    names = (re.escape(name_of(tool)) for tool in tools)
    return all(re.search(rf"""["']name["']\s*:\s*["']{name}["']""", system_prompt) for name in names)


def _arguments_under_another_key(function: Call, field: str) -> object:
    """Return the arguments of a call that has no key `arguments`, or None if it takes none.

    Raise `BadRow` if they may be under a key that isn't known, since the call would be trained without them.
    """
    for key in _ARGUMENT_KEYS:
        if function.get(key) is not None:
            return function[key]
    for key, value in function.items():
        if key not in _KEYS_ABOUT_A_CALL and value and isinstance(value, dict | list | str):
            raise BadRow(
                f"field {field} has a tool call with the key {key} and no arguments. Name that key `arguments`"
            )
    return None


def _looks_like_call(item: object) -> bool:
    """Return whether a value has a name and arguments, and nothing that a tool call doesn't have."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return False
    other_keys = function.keys() - set(_KEYS_ABOUT_A_CALL)
    return len(other_keys) == 1 and other_keys <= set(_ARGUMENT_KEYS)


def _definitions_in(entry: Tool) -> list[Tool]:
    """Return the functions in one entry of a list of tools. Gemini, Bedrock and Anthropic each wrap them."""
    declarations = entry.get("functionDeclarations") or entry.get("function_declarations")
    if declarations:
        return declarations
    specification = entry.get("toolSpec", entry)
    schema = specification.get("inputSchema", specification.get("input_schema"))
    if schema is None:
        return [entry]
    described = {key: specification[key] for key in ("name", "description") if key in specification}
    return [described | {"parameters": schema.get("json", schema)}]


def _as_tool(tool: Tool) -> Tool:
    if "function" in tool:
        return _with_function_type(tool)
    is_built_into_server = "name" not in tool or tool.get("type", "function") != "function"  # such as web_search
    if is_built_into_server:
        return tool
    return _with_function_type({key: value for key, value in tool.items() if key != "type"})


def _with_function_type(item: dict[str, Any]) -> dict[str, Any]:
    """Return a call or a tool as {"type": "function", "function": ...}, whichever of the two keys it lacks."""
    if "function" not in item:
        return {"type": "function", "function": item}
    if "type" not in item:
        return {"type": "function"} | item
    return item
