"""Send one request to an OpenAI-compatible server, through OpenAI's client, and read its reply.

A key is sent only to the host that it was set for, and never appears in a message.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from recipes.config.loopback import is_loopback
from recipes.inference.client.images import ImagePart, replace_images
from recipes.inference.client.replies import (
    UNAVAILABLE,
    Missing,
    Reply,
    correct_status,
    error_message,
    first_choice,
    is_declined,
    is_event_stream,
    is_finished,
    json_body,
    why_unfinished,
)
from recipes.inference.client.requests import Request
from recipes.inference.client.streams import StreamedReply
from trainers.runtime.console import gist
from trainers.runtime.errors import Refusal, RunFailure, http_status

if TYPE_CHECKING:
    from httpx2 import Response
    from openai import OpenAI

OnDelta = Callable[[dict[str, Any]], bool | None]  # gets a chunk's delta, and returns False to hang up

_RETRIES = 6
_OPENAI_URL = "https://api.openai.com/v1"
REFUSING_STATUSES = (400, 413, 422)
FORBIDDEN = 403  # Either the key may not use the model, or a content filter has flagged the row.
_HUNG_UP = 499  # nginx's status for a request that its client closed
_LONGEST_REASON = 300  # characters


class RequestFailure(RunFailure):
    """A server has failed to answer a request. `problem` says what happened, and `remedy` which flags may help."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy}"


class Connection:
    """A server's address and key, and the ways to send it one request."""

    def __init__(self, base_url: str, api_key_env: str | None, flags: str = "--") -> None:
        """Check the address and the key. `flags` is how their flags start in messages, such as "--judge_"."""
        import openai  # This takes a second.

        if not _origin(base_url):
            raise Refusal(
                f"{flags}base_url takes an address such as http://127.0.0.1:8080/v1, without a key or a password. "
                f"Put a key into an environment variable, and name that with {flags}api_key_env."
            )
        self.base_url = base_url.rstrip("/")
        self._flags = flags

        # OPENAI_API_KEY, and the headers that the client reads from other variables, were set for one host.
        is_default_host = _origin(base_url) == _origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)
        self._key = _read_key(api_key_env, is_default_host, flags)
        hidden = [] if is_default_host else [name for name in os.environ if name.startswith("OPENAI_")]
        with _without_variables(hidden):  # `with_options` reads the environment again.
            http_client = openai.DefaultHttpxClient(
                follow_redirects=False,
                event_hooks={"response": [correct_status]},
                trust_env=not _is_local_http(base_url),
            )
            self._client = openai.OpenAI(
                base_url=self.base_url, api_key=self._key or "none", max_retries=_RETRIES, http_client=http_client
            )
            self._client_with_one_retry = self._client.with_options(max_retries=1)
            self._client_without_retries = self._client.with_options(max_retries=0)

    # The server's models.

    def models(self) -> dict[str, dict[str, Any]] | None:
        """Return each listed model's JSON by its id, or None if the server lists none. It is asked only once."""
        return self._listed_models

    def lacks(self, name: str) -> bool:
        """Return whether the server lists its models, and that one is not among them."""
        models = self.models()
        if models is None:
            return False
        return name not in models and f"{name}:latest" not in models  # Ollama adds that tag.

    @cached_property
    def _listed_models(self) -> dict[str, dict[str, Any]] | None:
        import openai

        try:
            response = self._client_with_one_retry.models.with_raw_response.list().http_response
            return {entry["id"]: entry for entry in json_body(response)["data"]}
        except (openai.OpenAIError, LookupError, TypeError, ValueError):
            return None

    # One request.

    def ask_once(self, request: Request, on_delta: OnDelta | None = None) -> Reply | Missing:
        """Return one request's reply, or `Missing` if it is refused. Raise `RequestFailure` if the server fails.

        This is for a long-lived process, and may be called from many threads. It doesn't retry, print or store
        anything. With `on_delta` the reply is streamed, and that function gets each chunk's delta. If it returns False,
        the connection is closed and the result is `Missing`.
        """
        body = replace_images(request.body(), ImagePart.encoded)
        body.pop("stream", None)
        body.pop("stream_options", None)
        if on_delta:
            body |= {"stream": True, "stream_options": {"include_usage": True}}

        with closing(self._post(self._client_without_retries, request, body, stream=bool(on_delta))) as response:
            if on_delta and response.status_code == 200 and is_event_stream(response):
                reply = self._read_stream(request, response, on_delta)
            else:
                reply = self._read_response(request, response)
                # A server that ignores `stream` sends its whole answer at once.
                if on_delta and not isinstance(reply, Missing) and on_delta(_as_delta(reply)) is False:
                    return _hung_up(request)

        if isinstance(reply, Missing) and reply.is_server_failure:
            raise self._failure(request, reply.reason, reply.status)
        return reply

    def _ask_with_retries(
        self, request: Request, left_out: frozenset[str], interrupted: threading.Event | None
    ) -> Reply | Missing:
        """Send a request without the fields that are `left_out`, and return its reply. OpenAI's client retries."""
        body = replace_images(request.body(left_out), ImagePart.encoded)
        if interrupted and interrupted.is_set():  # The signal came while the images were being encoded.
            return _hung_up(request)
        return self._read_response(request, self._post(self._client, request, body))

    def _post(self, client: OpenAI, request: Request, body: dict[str, Any], stream: bool = False) -> Response:
        """Post a chat completion, and return the HTTP response even if it has an error status.

        Raise `RequestFailure` if no response arrives, as when the server isn't running.
        """
        import openai

        other_fields = {name: value for name, value in body.items() if name not in ("model", "messages")}
        try:
            return client.chat.completions.with_raw_response.create(
                model=body["model"],
                messages=body["messages"],
                stream=True if stream else openai.omit,
                extra_body=other_fields,
            ).http_response
        except openai.APIStatusError as error:
            return error.response
        except (openai.OpenAIError, ValueError) as error:
            raise self._failure(request, self._printable(error), http_status(error)) from None

    def _read_response(self, request: Request, response: Response) -> Reply | Missing:
        """Return the chat completion in an HTTP response.

        If the server has refused this request, such as for its length, or has broken its answer off, return `Missing`
        with the reason. Raise `RequestFailure` for an error that any request would get, such as a wrong key.
        """
        status = response.status_code
        reply = first_choice(json_body(response))
        if reply and is_finished(reply) and status == 200:
            return reply
        if reply and not is_finished(reply) and (status == 200 or status >= 500):
            return Missing(request.location, self._printable(why_unfinished(reply)), status)
        if status == 200:
            raise self._failure(request, "its reply is no chat completion", None)
        if status == FORBIDDEN:  # The server's own reason is not shown, as it may quote parts of the key.
            return Missing(request.location, f"HTTP {status}, as when a content filter flags a row", status)

        reason = self._printable(f"HTTP {status}, {error_message(response)}")
        if status in REFUSING_STATUSES:
            return Missing(request.location, reason, status)
        raise self._failure(request, reason, status)

    def _read_stream(self, request: Request, response: Response, on_delta: OnDelta) -> Reply | Missing:
        """Pass each delta to `on_delta`, and return the assembled reply, or `Missing` if it is unfinished."""
        streamed = StreamedReply()
        for delta in self._deltas(request, response, streamed):
            if on_delta(delta) is False:
                return _hung_up(request)

        reply = streamed.reply()
        if is_finished(reply):
            return reply
        status = 200 if is_declined(reply) else UNAVAILABLE
        return Missing(request.location, self._printable(why_unfinished(reply)), status)

    def _deltas(self, request: Request, response: Response, streamed: StreamedReply) -> Iterator[dict[str, Any]]:
        """Add each chunk to `streamed`, and yield its delta. Raise `RequestFailure` for a broken stream."""
        import openai

        try:
            chunks: Iterable[Any] = openai.Stream(cast_to=object, response=response, client=self._client)
            for chunk in chunks:
                delta = streamed.add(chunk)
                if delta is not None:
                    yield delta
        except openai.OpenAIError as error:
            raise self._failure(request, self._printable(error), UNAVAILABLE) from None
        except (ValueError, TypeError, AttributeError):
            raise self._failure(request, "its stream is no chat completion", None) from None

    # Messages.

    def _failure(self, request: Request, reason: str, status: int | None) -> RequestFailure:
        return self._failure_of_row(request.fields["model"], request.location, reason, status)

    def _failure_of_row(self, model: str, location: str, reason: str, status: int | None) -> RequestFailure:
        """Return the error for a row, with the remedy that suits the HTTP `status`, which is None if there was none."""
        if status in (401, FORBIDDEN):
            reason = f"HTTP {status}"  # The server's own reason may quote parts of the key.
            remedy = f"Put its key into an environment variable, and name that with {self._flags}api_key_env."
        elif status == 404:
            remedy = f"Check the model's name, and that {self._flags}base_url ends as its API does, usually in /v1."
        elif status and (status == 429 or status >= 500):
            remedy = "Run the command again later, or with a lower --max_concurrency."
            if "finish_reason" in reason:
                remedy += " A server must end each complete answer with a finish_reason such as stop."
        elif status and status >= 400:
            remedy = "Correct what it names."
        else:
            remedy = f"Check that it is running, and that {self._flags}base_url ends as its API does, usually in /v1."
        return RequestFailure(f"{model} at {self.base_url} didn't answer {location}: {reason}", remedy)

    def _printable(self, reason: object) -> str:
        """Return the reason on one line, without the key and without a final full stop."""
        text = str(reason)
        if self._key:
            text = text.replace(self._key, "***")
        return gist(text.encode(errors="replace").decode(), _LONGEST_REASON).rstrip(".")


def _hung_up(request: Request) -> Missing:
    return Missing(request.location, "the request was cancelled", _HUNG_UP)


def _as_delta(reply: Reply) -> dict[str, Any]:
    """Return a complete message as the only delta of a stream, where each tool call has an index."""
    delta = dict(reply["message"])
    if delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(delta["tool_calls"])]
    return delta


def _read_key(api_key_env: str | None, is_default_host: bool, flags: str) -> str:
    """Return the API key to send, or "" to send none.

    It is in the environment variable that `api_key_env` names. Without that, OPENAI_API_KEY is used, but only for
    OpenAI's own host or that of OPENAI_BASE_URL, so that the key never reaches another server.
    """
    if not api_key_env and not is_default_host:
        return ""
    variable = api_key_env or "OPENAI_API_KEY"
    key = os.environ.get(variable, "").strip()
    if api_key_env and not key:  # The message doesn't repeat the name, since the user may have passed the key itself.
        raise Refusal(f"{flags}api_key_env takes the name of an environment variable that is set to the key.")
    if not (key.isascii() and key.isprintable()):
        raise Refusal(f"The key in {variable} has a character that no key has. Set it anew.")
    return key


@contextmanager
def _without_variables(names: list[str]) -> Iterator[None]:
    """Remove these variables from the environment while the block runs."""
    removed = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(removed)


def _is_local_http(url: str) -> bool:
    """Return whether this is a plain server on this machine. A proxy couldn't reach it, and mustn't get the rows."""
    parts = urlsplit(url)
    return parts.scheme == "http" and is_loopback(parts.hostname or "")


def _origin(url: str) -> tuple[str, str, int] | None:
    """Return a URL's scheme, host and port, or None if it isn't HTTP(S), or has a user name, password or query."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    may_contain_secret = "@" in parts.netloc or bool(parts.query)
    if parts.scheme not in ("http", "https") or not parts.hostname or may_contain_secret:
        return None
    default_port = 443 if parts.scheme == "https" else 80
    return parts.scheme, parts.hostname, port or default_port
