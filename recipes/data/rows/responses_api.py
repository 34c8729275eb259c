"""Turn the items of OpenAI's Responses API into chat messages.

{"type": "reasoning", "content": [...]}                 {"role": "assistant",
{"type": "message", "role": "assistant", ...}            "reasoning_content": ..., "content": ...,
{"type": "function_call", "call_id": "c1", ...}          "tool_calls": [...]}
{"type": "function_call_output", "call_id": "c1", ...}  {"role": "tool", "tool_call_id": "c1", "content": ...}
"""

from typing import Any

from recipes.data.reasons import LOGGED_CUT, LOGGED_FAILURE, LOGGED_REFUSAL
from recipes.data.rows.values import is_blank, parsed_if_structure
from recipes.data.types import Dropped, Message, new_turn

Item = dict[str, Any]

# With one of these in a request, the server added text to the prompt that the log doesn't have.
_KEYS_OF_STORED_CONTEXT = ("previous_response_id", "conversation", "prompt")
# For each type of item, a key by which it is told from other JSON that happens to have such a `type`.
_TYPICAL_KEYS = {"message": "role", "function_call": "call_id", "reasoning": "summary"}


def is_response(body: dict[str, Any]) -> bool:
    """Return whether an object is a Response, or has the `output` of one."""
    output = body.get("output")
    if body.get("object") == "response":
        return True
    if not isinstance(output, list):
        return False
    if not output:
        return body.get("status") in ("failed", "incomplete", "cancelled") and "input" in body
    return any(isinstance(item, dict) and _TYPICAL_KEYS.get(str(item.get("type"))) in item for item in output)


def messages_of_request(request: dict[str, Any]) -> list[Message]:
    """Return a request's `instructions` and `input` as a chat. Raise `Dropped` if a part of it isn't in the log."""
    for key in _KEYS_OF_STORED_CONTEXT:
        if request.get(key):
            raise Dropped(f"the logged request has a `{key}`, so a part of its prompt is stored only at the server")

    messages = _as_messages(request.get("instructions"), "system") + _as_messages(request["input"], "user")
    # Most chat templates take only one system turn.
    system_texts = []
    while messages and messages[0]["role"] in ("system", "developer"):
        system_texts.append(_text_of(messages.pop(0)["content"]))
    return [new_turn("system", "\n\n".join(system_texts)), *messages] if system_texts else messages


def messages_of_output(response: dict[str, Any], notes: set[str]) -> list[Message]:
    """Return the answer of a Response. Raise `Dropped` if it failed, was refused or is incomplete."""
    items = response.get("output") or []
    statuses = {response.get("status"), *(item.get("status") for item in items)}
    reason = (response.get("incomplete_details") or {}).get("reason")
    parts = [part for item in items if isinstance(item.get("content"), list) for part in item["content"]]

    if reason == "content_filter" or any(part.get("type") == "refusal" for part in parts):
        raise Dropped(LOGGED_REFUSAL)
    if "incomplete" in statuses:
        raise Dropped(LOGGED_CUT)
    if not items or statuses - {"completed", None, ""}:
        raise Dropped(LOGGED_FAILURE)

    if any(item.get("summary") and not item.get("content") for item in items):
        notes.add("a summary of the logged model's reasoning is not that reasoning, and is not trained on")
    return _items_as_messages(items)


def _as_messages(value: Any, role_of_text: str) -> list[Message]:
    """Return the messages of a request's field, which is a list of items, or a text that has this role."""
    if is_blank(value):
        return []
    items = parsed_if_structure(value)
    are_items = isinstance(items, list) and all(
        isinstance(one, dict) and one.keys() & {"role", "type"} for one in items
    )
    return _items_as_messages(items) if are_items else [new_turn(role_of_text, value)]


def _items_as_messages(items: list[Item]) -> list[Message]:
    """Return items as messages. The assistant's reasoning, text and calls in a row are one turn."""
    messages: list[Message] = []
    for item in items:
        kind = item.get("type") or "message"
        if item.keys() & {"tool_calls", "tool_call_id"}:  # A tracing tool has put Chat Completions' messages here.
            messages.append(item)
        elif kind == "function_call_output":
            messages.append(new_turn("tool", _content(item["output"])) | {"tool_call_id": item.get("call_id")})
        elif kind == "message" and item["role"] != "assistant":
            messages.append(new_turn(item["role"], _content(item["content"])))
        elif kind in ("message", "function_call", "reasoning"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(new_turn("assistant", ""))
            _add_to_assistant_turn(messages[-1], item, kind)
        else:
            raise Dropped(f"the logged call has an item of type {str(kind)[:40]}, which a chat can't hold")
    return messages


def _add_to_assistant_turn(turn: Message, item: Item, kind: str) -> None:
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        turn["tool_calls"] = [*turn.get("tool_calls", ()), call]
        return
    key = "reasoning_content" if kind == "reasoning" else "content"
    paragraphs = [turn.get(key), _text_of(_content(item.get("content") or ""))]
    turn[key] = "\n\n".join(filter(None, paragraphs))


def _content(content: Any) -> Any:
    """Return an item's content, with its parts of text as Chat Completions writes them."""
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        if part["type"] in ("input_text", "output_text", "reasoning_text", "refusal"):
            part = {"type": "text", "text": part.get("text") or part.get("refusal") or ""}
        parts.append(part)
    return parts


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
