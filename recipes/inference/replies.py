"""Tell a server's finished reply from one that only has the status 200.

finish_reason "stop", "tool_calls", ...      a complete answer
finish_reason "length"                       an answer that was cut at the limit that we set
finish_reason "content_filter"               the server won't answer this row
a `refusal` in the message                   likewise, whatever the finish_reason is
any other, none, or an error in the body     a failure, which is asked again
"""

from typing import Any, NamedTuple

# OpenAI's names, and those that TGI, Together, Mistral and gateways to Claude use for the same endings.
COMPLETE = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use")
CUT = ("length", "max_tokens", "model_length")
FILTERED = "content_filter"
_UNAVAILABLE = 503

Reply = dict[str, Any]  # a choice's `message` and `finish_reason`, as a journal keeps them


class Missing(NamedTuple):
    """Stands in for the reply to a request that the server refused, filtered, or never finished."""

    location: str
    reason: str
    status: int

    @property
    def is_server_failure(self) -> bool:
        """Whether the answer broke off at every try, which a later try may not."""
        return self.status >= 500


def is_finished(reply: Reply) -> bool:
    return reply.get("finish_reason") in (*COMPLETE, *CUT) and not _is_declined(reply)


def why_unfinished(reply: Reply) -> str:
    refusal = reply["message"].get("refusal")
    if refusal:
        return f"it refused: {refusal}"
    return f"its finish_reason is {reply['finish_reason']}"


def _is_declined(reply: Reply) -> bool:
    return reply["finish_reason"] == FILTERED or bool(reply["message"].get("refusal"))


def first_choice(body: Any) -> Reply | None:
    """Return the reply in a chat completion, or None if the body is something else."""
    try:
        choice = body["choices"][0] if body["choices"] != [] else {}
        return {"message": {**(choice.get("message") or {})}, "finish_reason": choice.get("finish_reason")}
    except (LookupError, TypeError, AttributeError):
        return None


def json_body(response: Any) -> Any:
    try:
        return response.json()
    except ValueError:
        return None


def correct_status(response: Any) -> None:
    """Give a failed completion that came with the status 200 the status of a failure.

    This is a response hook for OpenAI's HTTP client. That client then asks again as it does after any other failure,
    with its backoff and the server's Retry-After.
    """
    if response.request.method != "POST" or response.status_code != 200:
        return
    if not response.read().strip():  # a busy server sends blank lines to keep the connection open, and may give up
        response.status_code = _UNAVAILABLE
        return
    body = json_body(response)
    if not isinstance(body, dict) or not body:
        return  # this is no such API, and asking again won't help
    reply = first_choice(body)
    if body.get("error") or body.get("choices") is None:
        response.status_code = _status_in(body.get("error") or body)
    elif reply and not is_finished(reply) and not _is_declined(reply):
        response.status_code = _UNAVAILABLE


def _status_in(error: Any) -> int:
    """Return the HTTP status that an error gives as its code, or else one that is retried."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if code.isdecimal() and 400 <= int(code) < 600:
        return int(code)
    return _UNAVAILABLE
