"""Read a logged call to OpenAI's API: a request and its response in one row. Only the logged answer is trained.

    {"request": {"messages": [...], "tools": [...]}, "response": {"choices": [{"message": {...}, ...}]}}
    {"prompt": [...], "completion": [{...}], "tools": [...]}

The request is in a column `request`, `body` or `input`, or its fields are the row's own. So is the response, in a
column `response` or `output`. Both are of Chat Completions or of the Responses API, and may be JSON text.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from recipes.data.reasons import LOGGED_CUT
from recipes.data.rows.logged_answers import (
    has_used_all_tokens,
    is_api_response,
    is_chat_completion,
    is_error,
    is_http_reply,
    logged_answer,
    unwrapped,
)
from recipes.data.rows.messages import are_messages, as_messages, role_of
from recipes.data.rows.responses_api import is_response, messages_of_request
from recipes.data.rows.values import MALFORMED, is_blank, parsed_if_structure, without_nulls
from recipes.data.types import BadRow, Columns, Dropped, normalised_column_name

_REQUEST_COLUMNS = ("request", "body", "input")
RESPONSE_COLUMNS = ("response", "output")
_COLUMNS_OF_ANY_LOG = (*_REQUEST_COLUMNS, *RESPONSE_COLUMNS, "choices", "error")  # Each log has at least one.
# A row with one of these has a prompt or an answer of its own, and keeps a request or a response only as its source.
_OWN_PROMPT_COLUMNS = ("prompt", "question", "instruction")
_OWN_ANSWER_COLUMNS = ("completion", "chosen")
# Where a request's or a response's fields are the row's own columns, these must not be taken for fields of a shape.
_KEYS_OF_A_REQUEST = ("messages", "input", "instructions", "text", "conversation", "functions")
_KEYS_OF_A_RESPONSE = ("choices", "output", "instructions", "text", "conversation")


class _Found(NamedTuple):
    """A request or a response."""

    body: Any
    column: str | None  # None if its fields are the row's own.


def without_log_format(
    row: Columns, reads_answer: bool, needs_answer: bool, verbatim_columns: Collection[str], notes: set[str]
) -> Columns:
    """Return a logged call as a prompt and a completion, and any other row unchanged.

    Raise `Dropped` if the call failed, or if its answer was refused or truncated. `reads_answer` is False if the user
    has named another column for the answer. With `needs_answer`, a chat with an empty `response` is a failed call.
    """
    spellings = {normalised_column_name(name): name for name in row}
    if spellings.keys().isdisjoint(_COLUMNS_OF_ANY_LOG):
        return row
    cells = {name: row[column] for name, column in spellings.items() if name not in verbatim_columns}
    request = _wrapped_request(cells)
    response = _find_response(cells, request is not None, needs_answer) if reads_answer else None
    if request is None and response is None:
        return row
    request = request or _request_in_own_columns(cells)

    try:
        answer = logged_answer(response.body, cells, notes) if response else None
        if request and response and has_used_all_tokens(request.body, response.body):
            raise Dropped(LOGGED_CUT)
        new_columns = _prompt_columns(request.body, response) if request else {}
    except MALFORMED:
        raise _incomplete_log() from None
    if response:
        new_columns["completion"] = answer
    if request and response:
        notes.add("the rows are logged calls, so only the logged answer counts, and earlier turns are its prompt")

    replaced = set(new_columns)
    for found, own_keys in ((request, _KEYS_OF_A_REQUEST), (response, _KEYS_OF_A_RESPONSE)):
        if found:
            replaced.update([found.column] if found.column else own_keys)
    return new_columns | {column: row[column] for name, column in spellings.items() if name not in replaced}


def drop_if_generated_and_cut(row: Columns) -> None:
    """Raise `Dropped` for a line of `recipes generate`'s output whose answer was truncated at --max_new_tokens."""
    if row.get("cut") is True and row.keys() >= {"row", "prompt", "answer"}:
        raise Dropped(LOGGED_CUT)


def with_logged_answer(row: Columns, columns: Collection[str], notes: set[str]) -> Columns:
    """Return the row with the answer in place of a whole response, if one of these normalised columns holds one.

    This is for a row whose prompt or answer the user has named. Raise `Dropped` as `without_log_format` does.
    """
    for name, value in row.items():
        if normalised_column_name(name) in columns and is_api_response(value):
            try:
                row = row | {name: logged_answer(unwrapped(parsed_if_structure(value)), {}, notes)}
            except MALFORMED:
                raise _incomplete_log() from None
    return row


def _incomplete_log() -> BadRow:
    return BadRow("the row looks like a logged call to OpenAI's API, but lacks a part of one. Complete it")


# Finding the request and the response.


def _wrapped_request(cells: Columns) -> _Found | None:
    """Return the request that one of the row's columns holds, or None."""
    for column in _REQUEST_COLUMNS:
        body = parsed_if_structure(cells.get(column))
        if not isinstance(body, dict):
            continue
        body = parsed_if_structure(body.get("body", body))  # A log of HTTP calls has the headers beside it.
        if not _is_request(body) or _has_any(cells, ("messages",)):
            continue

        if _has_own_prompt(cells):  # It may only name the prompt's version, or repeat the user's last turn.
            is_log = not _has_any(cells, _OWN_ANSWER_COLUMNS) and _api_response(cells, has_request=False) is not None
        elif column == "input" and "messages" not in body:  # Any JSON may have the keys `model` and `input`.
            is_log = _api_response(cells, has_request=True) is not None
        else:
            is_log = True
        if is_log:
            return _Found(body, column)
    return None


def _request_in_own_columns(cells: Columns) -> _Found | None:
    """Return the row itself as the request beside its response, or None if it has a prompt of any other kind."""
    if _has_any(cells, ("messages",)) or ("input" in cells and not _has_own_prompt(cells)):
        return _Found(cells, None)
    if "custom_id" in cells and not _has_own_prompt(cells):
        raise BadRow(
            "the row is a result of a Batch job, and no request has its custom_id. Pass the folder that has both the "
            "job's input file and its output file"
        )
    return None


def _has_own_prompt(cells: Columns) -> bool:
    """Return whether a row has an ordinary prompt. An object under `prompt` names one that OpenAI stores."""
    prompts = (cells.get(column) for column in _OWN_PROMPT_COLUMNS)
    return any(prompt and not isinstance(prompt, dict) for prompt in prompts)


def _is_request(body: object) -> bool:
    if not isinstance(body, dict):
        return False
    is_for_responses_api = "input" in body and bool(body.keys() & {"model", "instructions", "tools"})
    return isinstance(body.get("messages"), list) or is_for_responses_api


def _find_response(cells: Columns, has_wrapped_request: bool, needs_answer: bool) -> _Found | None:
    """Return the row's response, or None if it has none that can be told from an ordinary row's answer."""
    found = _api_response(cells, has_wrapped_request or _is_call(cells))
    column = next((name for name in RESPONSE_COLUMNS if name in cells), None)
    has_error = isinstance(parsed_if_structure(cells.get("error")), dict)
    if found is None and column is None and not has_error:
        return None
    if _has_any(cells, _OWN_ANSWER_COLUMNS) or _ends_with_answer(cells.get("messages")):
        return None
    if found:
        return found

    value = cells[column] if column else None
    if has_wrapped_request:  # Then it may also be the bare answer, as tracing tools log it.
        return _Found(None if has_error else value, column)
    is_call = _has_any(cells, ("messages", "custom_id"))
    is_failure = has_error or needs_answer or not is_blank(cells.get("error"))
    if is_call and is_blank(value) and is_failure:
        return _Found(None, column)
    return None


def _is_call(cells: Columns) -> bool:
    """Return whether a row's own columns are those of a request, or of a Batch job's result."""
    if _has_own_prompt(cells):
        return False
    return _has_any(cells, ("messages", "custom_id")) or _is_request(cells) or are_messages(cells.get("input"))


def _api_response(cells: Columns, has_request: bool) -> _Found | None:
    """Return the model's response that a column holds, or that the row itself is. Beside a request, it may be an error.

    Without a request, an error is an answer like any other, as in data that teaches a model to imitate an API.
    """
    for column in RESPONSE_COLUMNS:
        value = parsed_if_structure(cells.get(column))
        if not isinstance(value, dict):
            continue
        if has_request and (is_error(value) or (is_http_reply(value) and value["status_code"] != 200)):
            return _Found(None, column)
        if is_api_response(value) or (has_request and is_http_reply(value)):
            return _Found(unwrapped(value), column)

    if cells.keys().isdisjoint(("choices", "output")):
        return None
    body = cells | {key: parsed_if_structure(cells.get(key)) for key in ("choices", "output", "incomplete_details")}
    return _Found(body, None) if is_chat_completion(body) or is_response(body) else None


def _has_any(cells: Columns, columns: tuple[str, ...]) -> bool:
    return any(not is_blank(cells.get(column)) for column in columns)


def _ends_with_answer(messages: object) -> bool:
    messages = parsed_if_structure(messages)
    return isinstance(messages, list) and bool(messages) and role_of(messages[-1]) == "assistant"


# Reading the request.


def _prompt_columns(request: Columns, response: _Found | None) -> Columns:
    """Return a request's messages and tools as columns. Without a response, they are a chat that is still open."""
    # A Response repeats its request's instructions and tools, and a log may keep them only there.
    if response and isinstance(response.body, dict) and is_response(response.body):
        request = without_nulls(response.body) | without_nulls(request)

    messages = messages_of_request(request) if is_blank(request.get("messages")) else request["messages"]
    field = "prompt" if response else "messages"
    columns = {field: as_messages(messages, "messages"), "tools": _tools_of(request)}
    return without_nulls(columns | {"system": request.get("system")})  # Claude's system prompt is beside the messages.


def _tools_of(request: Columns) -> list[Any] | None:
    """Return a request's tools, without the nulls that the `openai` package writes for what wasn't set."""
    tools = parsed_if_structure(request.get("tools")) or parsed_if_structure(request.get("functions"))
    if not isinstance(tools, list):
        return tools or None
    return [without_nulls(tool) if isinstance(tool, dict) else tool for tool in tools]
