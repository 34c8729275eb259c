"""Read a server's reply, and tell a finished one from one that only has the status 200.

finish_reason "stop", "tool_calls", ...      a complete answer
finish_reason "length"                       an answer that was truncated at the limit that we set
finish_reason "content_filter"               the server won't answer this row
a `refusal` in the message                   likewise, whatever the finish_reason is
any other, none, or an error in the body     a failure, which is retried
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from recipes.data.questions import Question
from recipes.data.rows.logged_answers import COMPLETE, CUT, FILTERED
from recipes.data.types import Message
from recipes.inference.answers import Answer, with_calls
from recipes.inference.client.messages import sent_names

if TYPE_CHECKING:
    from httpx2 import Response

UNAVAILABLE = 503


class Reply(TypedDict):
    """The first choice of a chat completion, as a journal stores it."""

    message: Message
    finish_reason: str | None
    usage: dict[str, Any] | None  # the response's token counts, if the server gave any


class Missing(NamedTuple):
    """Stands in for the reply to a request that the server refused, filtered, or never finished."""

    location: str
    reason: str
    status: int

    @property
    def is_server_failure(self) -> bool:
        """Whether the answer broke off at every try. A later attempt may still get it."""
        return self.status >= 500


# From a reply to an answer.


def read_reply(reply: Reply | Missing, question: Question | None = None) -> Answer:
    """Return the reply's content, reasoning and tool calls. With the `question`, calls get their tools' own names."""
    if isinstance(reply, Missing):
        return Answer("", "", missing=reply.reason)

    message = reply["message"]
    answer = Answer.from_text(_as_text(message.get("content")), is_cut=reply["finish_reason"] in CUT)
    reasoning = _as_text(message.get("reasoning_content") or message.get("reasoning"))
    if reasoning:
        answer = answer._replace(reasoning=reasoning)

    own_names = {}
    if question and isinstance(question.prompt, list):
        own_names = {sent: own for own, sent in sent_names(question.prompt, question.tools).items()}
    calls = [_read_call(call, own_names) for call in message.get("tool_calls") or ()]
    return with_calls(answer, calls)


def _as_text(value: object) -> str:
    """Return a message's field as text. It may be null, or a list of content parts."""
    if isinstance(value, list):
        value = "".join(part.get("text", "") for part in value if isinstance(part, dict))
    # A truncated answer may end in half a character, which can be neither tokenised nor saved.
    return str(value or "").encode(errors="replace").decode()


def _read_call(call: dict[str, Any], own_names: dict[str, str]) -> dict[str, Any]:
    """Return a tool call under the tool's own name, with its arguments parsed if they are valid JSON."""
    function = call.get("function", {})
    arguments = function.get("arguments")
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments or "{}")
    sent_name = function.get("name")
    name = own_names.get(str(sent_name), sent_name)
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def json_object(text: str) -> dict[str, Any]:
    """Return the JSON object that is the whole text, apart from a Markdown fence. Return {} for any other text."""
    unfenced = text.strip().strip("`").removeprefix("json")
    try:
        value = json.loads(unfenced, strict=False)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


# Whether a reply is finished.


def is_finished(reply: Reply) -> bool:
    return reply.get("finish_reason") in (*COMPLETE, *CUT) and not is_declined(reply)


def is_declined(reply: Reply) -> bool:
    return reply["finish_reason"] == FILTERED or bool(reply["message"].get("refusal"))


def why_unfinished(reply: Reply) -> str:
    refusal = reply["message"].get("refusal")
    if refusal:
        return f"it refused: {refusal}"
    return f"its finish_reason is {reply['finish_reason']}"


# From an HTTP response to a reply.


def json_body(response: Response) -> dict[str, Any]:
    """Return the response's JSON object, or {} if its body is anything else."""
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def first_choice(body: dict[str, Any]) -> Reply | None:
    """Return the reply in a chat completion, or None if the body is something else."""
    try:
        choices = body["choices"]
        choice = {} if choices == [] else choices[0]
        message = {**(choice.get("message") or {})}
    except (LookupError, TypeError, AttributeError):
        return None
    return Reply(message=message, finish_reason=choice.get("finish_reason"), usage=body.get("usage"))


def error_message(response: Response) -> str:
    """Return the reason that a server gives for an error."""
    body = json_body(response)
    error = body.get("error", body)
    message = error.get("message") if isinstance(error, dict) else error
    return str(message or response.text.strip() or "no reason given")


def is_event_stream(response: Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


def correct_status(response: Response) -> None:
    """Give a failed completion that came with the status 200 the status of a failure.

    This is a response hook for OpenAI's HTTP client. That client then retries as it does after any other failure,
    with its backoff and the server's Retry-After.
    """
    if response.request.method != "POST" or response.status_code != 200:
        return
    if is_event_stream(response):  # Reading it here would hold every chunk back until the last has arrived.
        return
    if not response.read().strip():  # A busy server sends blank lines to keep the connection open, and may give up.
        response.status_code = UNAVAILABLE
        return

    body = json_body(response)
    if not body:  # This is some other API, so a retry won't help.
        return
    reply = first_choice(body)
    if body.get("error") or body.get("choices") is None:
        response.status_code = _status_in(body.get("error") or body)
    elif reply and not is_finished(reply) and not is_declined(reply):
        response.status_code = UNAVAILABLE


def _status_in(error: object) -> int:
    """Return the HTTP status that an error gives as its code, or else one that is retried."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if code.isdecimal() and 400 <= int(code) < 600:
        return int(code)
    return UNAVAILABLE
