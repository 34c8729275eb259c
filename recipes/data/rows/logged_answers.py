"""Read the answer in a logged response, or drop the call because it failed, was refused or was cut.

    {"choices": [{"message": {"role": "assistant", "content": "4"}, "finish_reason": "stop"}]}      the answer "4"
    {"choices": [{"message": {"role": "assistant", "content": "4"}, "finish_reason": "length"}]}    a cut answer

logs.py finds the response in its row.
"""

import re
from typing import Any

from recipes.data.reasons import LOGGED_CUT, LOGGED_FAILURE, LOGGED_REFUSAL
from recipes.data.rows.messages import are_messages, as_messages, role_of
from recipes.data.rows.responses_api import is_response, messages_of_output
from recipes.data.rows.values import is_blank, parsed_if_structure
from recipes.data.types import BadRow, Columns, Dropped, Message, new_turn

# The values of `finish_reason`, as OpenAI, TGI, Together, Mistral and gateways to Claude name them.
COMPLETE = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use")
CUT = ("length", "max_tokens", "model_length")
FILTERED = "content_filter"
_REFUSED = (FILTERED, "refusal")

_KEYS_OF_AN_ANSWER = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "audio")
_NO_ERROR = ("", "none", "null", "false", "0")  # what a column `error` may hold for a call that went well
_STATUS_OF_A_FAILURE = re.compile(r"[345]\d\d\b|error|fail|cancel|time_?out|incomplete")
# A whole response as Python prints it, or its JSON, which a logger may have truncated.
_RESPONSE_AS_TEXT = re.compile(
    r"""(ChatCompletion|ModelResponse|Response|Message)\(id="""
    r"""|[\[{].*?["']object["']: ?["'](chat\.completion|response)""",
    re.DOTALL,
)


# Telling what a value is.


def is_api_response(cell: object) -> bool:
    """Return whether a cell is unmistakably a model's response, even in a row that has no request."""
    body = unwrapped(parsed_if_structure(cell))
    return isinstance(body, dict) and (is_chat_completion(body) or is_response(body) or _is_claude_message(body))


def is_http_reply(value: object) -> bool:
    """Return whether a value has a status beside its body, as the result of a Batch job does."""
    return isinstance(value, dict) and "status_code" in value and "body" in value


def unwrapped(value: Any) -> Any:
    return parsed_if_structure(value["body"]) if is_http_reply(value) else value


def is_error(body: dict[str, Any]) -> bool:
    return isinstance(body.get("error"), dict) and "message" in body["error"]


def is_chat_completion(body: dict[str, Any]) -> bool:
    choices = body.get("choices")
    if not isinstance(choices, list):
        return False
    has_message = bool(choices) and isinstance(choices[0], dict) and isinstance(choices[0].get("message"), dict)
    return has_message or body.get("object") == "chat.completion"


def _is_claude_message(body: dict[str, Any]) -> bool:
    return role_of(body) == "assistant" and "stop_reason" in body


# Reading the answer.


def logged_answer(body: Any, cells: Columns, notes: set[str]) -> list[Message]:
    """Return the turns of a response's answer. Raise `Dropped` if it has no complete one. `cells` is its row."""
    if is_blank(body):
        raise Dropped(LOGGED_FAILURE)
    parsed = parsed_if_structure(body)
    if isinstance(body, str) or are_messages(parsed):
        _drop_if_row_reports_failure(cells)
    if are_messages(parsed):
        return _answer_turns(parsed if isinstance(parsed, list) else [parsed])
    if isinstance(body, str) and not (_is_stream(body, parsed) or _RESPONSE_AS_TEXT.match(body)):
        return [new_turn("assistant", body)]

    if isinstance(body, dict) and body.get("error"):
        raise Dropped(LOGGED_FAILURE)
    if isinstance(body, dict) and is_response(body):
        return messages_of_output(body, notes)
    if isinstance(body, dict) and is_chat_completion(body):
        return _answer_of_chat_completion(body, notes)
    raise BadRow(
        "the logged response is not a chat completion, a Response, a message or an answer's text. Log its whole JSON. "
        "If it was streamed, join its pieces into one message"
    )


def _drop_if_row_reports_failure(cells: Columns) -> None:
    """Raise `Dropped` if the columns beside a bare answer say that it is an error's text, or is not complete."""
    has_error = _plain_word(cells.get("error")) not in _NO_ERROR
    statuses = [_plain_word(cells.get(column)) for column in ("status", "status_code", "http_status")]
    if has_error or any(map(_STATUS_OF_A_FAILURE.match, statuses)):
        raise Dropped(LOGGED_FAILURE)
    _drop_unless_complete(cells.get("finish_reason") or cells.get("stop_reason") or "stop")


def _plain_word(cell: object) -> str:
    return "" if is_blank(cell) else str(cell).strip().lower()


def _drop_unless_complete(finish_reason: object) -> None:
    if finish_reason in CUT:
        raise Dropped(LOGGED_CUT)
    if finish_reason in _REFUSED:
        raise Dropped(LOGGED_REFUSAL)
    if finish_reason not in COMPLETE:
        raise Dropped(LOGGED_FAILURE)


def has_used_all_tokens(request: Columns, response: object) -> bool:
    """Return whether a Response is as long as its request allowed. llama-server calls even such a one complete."""
    usage = parsed_if_structure(response.get("usage")) if isinstance(response, dict) else None
    if not isinstance(usage, dict) or is_blank(request.get("max_output_tokens")):
        return False
    limit = str(request["max_output_tokens"]).removesuffix(".0")  # A table has it as text.
    return str(usage.get("output_tokens")) == limit


def _is_stream(text: str, parsed: object) -> bool:
    """Return whether a logged text is the raw events or chunks of a streamed response, and not an answer."""
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    return text.startswith(("data: {", "event: response.")) or (isinstance(first, dict) and "choices" in first)


def _answer_of_chat_completion(completion: dict[str, Any], notes: set[str]) -> list[Message]:
    if not completion["choices"]:
        raise Dropped(LOGGED_FAILURE)
    choice, *other_choices = completion["choices"]
    if other_choices:
        notes.add("of a logged response with several choices, only the first is used")

    # Some logs leave the reason out. A null means that the answer broke off.
    _drop_unless_complete(choice.get("finish_reason", "stop"))
    return _answer_turns([{"role": "assistant"} | choice["message"]])


def _answer_turns(messages: list[Message]) -> list[Message]:
    """Return logged messages without what only describes them, such as their annotations."""
    for message in messages:
        if message.get("refusal"):
            raise Dropped(LOGGED_REFUSAL)
        _drop_unless_complete(message.get("stop_reason") or "stop")
    turns = as_messages(messages, "response")
    return [{key: value for key, value in turn.items() if key in _KEYS_OF_AN_ANSWER} for turn in turns]
