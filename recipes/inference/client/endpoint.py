"""Ask one model at an OpenAI-compatible server, through OpenAI's client, which retries by itself.

A refusal (400 or 403) doesn't say in any standard way whether the row or a setting is at fault, so that is tried out:

the server answers a later request                  the row is at fault, and its reply is `Missing`
it answers only without an optional field of ours   that field is left out from now on, and the rows are sent again
it answers nothing                                  the command fails
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from recipes.config.loopback import is_loopback
from recipes.data.encode import json_digest
from recipes.inference.client.batch import Batch
from recipes.inference.client.images import ImagePart, has_images, replace_images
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
from recipes.inference.client.requests import FALLBACKS, Request, trial_rows
from recipes.inference.client.streams import StreamedReply
from recipes.storage.journal import Journal
from trainers.runtime.console import gist, notice
from trainers.runtime.errors import Refusal, RunFailure, http_status

if TYPE_CHECKING:
    from httpx2 import Response
    from openai import OpenAI

OnDelta = Callable[[dict[str, Any]], bool | None]  # gets a chunk's delta, and returns False to hang up

_RETRIES = 6
_OPENAI_URL = "https://api.openai.com/v1"
_REFUSING_STATUSES = (400, 413, 422)
_FORBIDDEN = 403  # Either the key may not use the model, or a content filter has flagged the row.
_HUNG_UP = 499  # nginx's status for a request that its client closed
_LONGEST_REASON = 300  # characters


class Endpoint:
    """The client for one model. Each model needs its own, because it learns which fields that model refuses."""

    def __init__(self, base_url: str, api_key_env: str | None, concurrency: int, flags: str = "--") -> None:
        """Check the address and the key. `flags` is how their flags start in messages, such as "--judge_"."""
        import openai  # This takes a second.

        if not _origin(base_url):
            raise Refusal(
                f"{flags}base_url takes an address such as http://127.0.0.1:8080/v1, without a key or a password. "
                f"Put a key into an environment variable, and name that with {flags}api_key_env."
            )
        self.base_url = base_url.rstrip("/")
        self.concurrency = concurrency
        self.answered = 0  # how many requests `complete` has returned an answer for
        self.missing: list[Missing] = []  # and those that it had none for
        self._flags = flags
        self._refused_fields: frozenset[str] = frozenset()
        self._last_answered: Request | None = None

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

    # Many requests, for a command that works through a data set.

    def complete(
        self, requests: Sequence[Request], journal: Journal, spares: Callable[[], Iterable[Request]] = tuple
    ) -> list[Reply | Missing]:
        """Return each request's reply. Only finished replies are saved in the journal, or taken from it.

        `spares` makes further requests with the same settings. They are tried if the server refuses all of these,
        which may be only a small part of the work.
        """
        keys = [self._key_of(request) for request in requests]
        by_key = dict(zip(keys, requests, strict=True))
        replies = self._saved_replies(by_key, journal)
        if replies and not self._last_answered:
            self._last_answered = by_key[next(iter(replies))]

        while len(replies) < len(by_key):
            waiting = {key: request for key, request in by_key.items() if key not in replies}
            replies |= Batch(self._reply, journal).run(waiting, self.concurrency)
            last_sent = next(key for key in reversed(waiting) if key in replies)
            if not isinstance(replies[last_sent], Missing):
                continue

            # The server has answered nothing since it refused, so the rows may not be at fault.
            refused_before = self._refused_fields
            request, reply = self.try_out(self._trial_requests([*requests, *spares()], replies))
            if self._refused_fields != refused_before:  # The refused rows get another try, without those fields.
                replies = {key: kept for key, kept in replies.items() if not isinstance(kept, Missing)}
            key = self._key_of(request)
            has_no_answer_yet = key not in replies or isinstance(replies[key], Missing)
            if key in by_key and has_no_answer_yet:
                replies[key] = reply
                journal.add({key: reply})

        in_order = [replies[key] for key in keys]
        self._count_and_report_missing(in_order, requests)
        return in_order

    def try_out(self, requests: Sequence[Request]) -> tuple[Request, Reply]:
        """Return the first of the requests that the server answers, with its reply, or raise `RunFailure`.

        If it refuses them all, they are sent with fewer optional fields, and what works is kept for later requests.
        """
        model = requests[0].fields["model"]
        refusals: list[Missing] = []
        for left_out in requests[0].fallbacks(self._refused_fields):
            for request in requests:
                reply = self._reply(request, left_out=left_out)
                if not isinstance(reply, Missing):
                    self._leave_out_from_now_on(model, left_out)
                    return request, reply
                if reply.is_server_failure:  # The client has already used up its retries.
                    raise self._failure(request, reply.reason, reply.status)
                refusals.append(reply)
            may_be_due_to_a_field = any(refusal.status in _REFUSING_STATUSES for refusal in refusals)
            if not may_be_due_to_a_field:
                break
        raise RunFailure(self.refusing_all(model, refusals))

    def _leave_out_from_now_on(self, model: str, fields: frozenset[str]) -> None:
        consequences = dict.fromkeys(FALLBACKS[name] for name in sorted(fields - self._refused_fields))
        for consequence in consequences:
            notice(f"{model} {consequence}")
        self._refused_fields = fields

    def _trial_requests(self, requests: list[Request], replies: dict[str, Reply | Missing]) -> list[Request]:
        """Return a few requests, the likeliest to be answered first: one that was, then others, then refused ones."""

        def length(request: Request) -> int:
            return len(json.dumps(request.fields, default=str))

        refused_rows = {reply.location for reply in replies.values() if isinstance(reply, Missing)}
        # An answered request tells nothing about a JSON schema that it didn't have.
        last = self._last_answered
        lacks_schema = last and "response_format" in requests[0].fields and "response_format" not in last.fields
        answered = [last] if last and not lacks_schema else []
        others = [request for request in requests if request.location not in refused_rows]
        refused = [request for request in requests if request.location in refused_rows]
        return [*answered, *trial_rows(others, length), *trial_rows(refused, length)]

    def _count_and_report_missing(self, replies: list[Reply | Missing], requests: Sequence[Request]) -> None:
        missing = [reply for reply in replies if isinstance(reply, Missing)]
        self.missing += missing
        self.answered += len(replies) - len(missing)
        if missing:
            notice(
                f"{requests[0].fields['model']} gave no answer to {len(self.missing):,} of "
                f"{len(self.missing) + self.answered:,} requests so far, which are left out; "
                f"{missing[0].location}: {missing[0].reason}"
            )

    # The journal.

    def _key_of(self, request: Request, image_as: Callable[[ImagePart], dict] = ImagePart.hashed) -> str:
        """Return the key of the request's reply in a journal. It doesn't depend on which fields were refused."""
        return json_digest([self.base_url, replace_images(request.body(), image_as), request.draw])

    def _saved_replies(self, requests: dict[str, Request], journal: Journal) -> dict[str, Reply | Missing]:
        """Return the finished replies that the journal has for any of these requests, by the requests' keys."""
        # Earlier releases hashed the encoded images into a key. Encoding is slow, so such keys are computed only for a
        # journal of theirs.
        any_has_images = any(has_images(request.fields) for request in requests.values())
        may_have_earlier_keys = any_has_images and _is_from_earlier_release(journal)
        key_by_saved_key = {}
        for key, request in requests.items():
            saved_key = key
            if may_have_earlier_keys and key not in journal.entries:
                saved_key = self._key_of(request, ImagePart.encoded)
            if saved_key in journal.entries and is_finished(journal.entries[saved_key]):
                key_by_saved_key[saved_key] = key

        saved = journal.saved_answers(list(key_by_saved_key))
        return {key_by_saved_key[saved_key]: {"usage": None} | reply for saved_key, reply in saved.items()}

    # One request.

    def ask_once(self, request: Request, on_delta: OnDelta | None = None) -> Reply | Missing:
        """Return the reply to one request, or `Missing` if it is refused. Raise `RunFailure` if the server fails.

        This is for a long-lived process, and may be called from many threads. It doesn't retry, print or store
        anything. With `on_delta` the reply is streamed, and that function gets each chunk's delta. If it returns False,
        the connection is closed and the result is `Missing`.
        """
        body = replace_images(request.body(self._refused_fields), ImagePart.encoded)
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

    def _reply(
        self, request: Request, interrupted: threading.Event | None = None, left_out: frozenset[str] | None = None
    ) -> Reply | Missing:
        """Send a request with retries, and return its reply. By default, the fields refused so far are `left_out`."""
        if left_out is None:
            left_out = self._refused_fields
        body = replace_images(request.body(left_out), ImagePart.encoded)
        if interrupted and interrupted.is_set():  # The signal came while the images were being encoded.
            return _hung_up(request)

        reply = self._read_response(request, self._post(self._client, request, body))
        if not isinstance(reply, Missing):
            self._last_answered = request
        return reply

    def _post(self, client: OpenAI, request: Request, body: dict[str, Any], stream: bool = False) -> Response:
        """Send the body, and return the response whatever its status. Raise `RunFailure` if there is none."""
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
        """Return a finished reply, or `Missing` if this row may be at fault. Raise `RunFailure` for anything else."""
        status = response.status_code
        reply = first_choice(json_body(response))
        if reply and is_finished(reply) and status == 200:
            return reply
        if reply and not is_finished(reply) and (status == 200 or status >= 500):
            return Missing(request.location, self._printable(why_unfinished(reply)), status)
        if status == 200:
            raise self._failure(request, "its reply is no chat completion", None)
        if status == _FORBIDDEN:  # The server's own reason is not shown, as it may quote parts of the key.
            return Missing(request.location, f"HTTP {status}, as when a content filter flags a row", status)

        reason = self._printable(f"HTTP {status}, {error_message(response)}")
        if status in _REFUSING_STATUSES:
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
        """Add each chunk to `streamed`, and yield its delta. Raise `RunFailure` if the stream breaks or is invalid."""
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

    def refusing_all(self, model: str, missing: Sequence[Missing]) -> str:
        """Return the message for a server that answers no row."""
        first = missing[0]
        if all(refusal.status == _FORBIDDEN for refusal in missing):
            return self._failure_message(model, first.location, first.reason, _FORBIDDEN)
        distinct_reasons = list(dict.fromkeys(refusal.reason for refusal in missing))
        return (
            f"{model} at {self.base_url} refuses every request that was tried, such as that for {first.location}: "
            f"{'; '.join(distinct_reasons[:3])}. Correct what it names. --extra_body sets a field of the requests, and "
            "null there drops one."
        )

    def _failure(self, request: Request, reason: str, status: int | None) -> RunFailure:
        return RunFailure(self._failure_message(request.fields["model"], request.location, reason, status))

    def _failure_message(self, model: str, location: str, reason: str, status: int | None) -> str:
        """Return what went wrong, with the remedy that suits the HTTP status. That is None if there is no status."""
        if status in (401, _FORBIDDEN):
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
        return f"{model} at {self.base_url} didn't answer {location}: {reason}. {remedy}"

    def _printable(self, reason: object) -> str:
        """Return the reason on one line, without the key and without a final full stop."""
        text = str(reason)
        if self._key:
            text = text.replace(self._key, "***")
        return gist(text.encode(errors="replace").decode(), _LONGEST_REASON).rstrip(".")


def _is_from_earlier_release(journal: Journal) -> bool:
    """Return whether any reply in the journal was saved by a release that didn't store `usage` yet."""
    replies = (entry for entry in journal.entries.values() if isinstance(entry, dict) and "finish_reason" in entry)
    return any("usage" not in reply for reply in replies)


def _hung_up(request: Request) -> Missing:
    return Missing(request.location, "the request was cancelled", _HUNG_UP)


def _as_delta(reply: Reply) -> dict[str, Any]:
    """Return a complete message as the only delta of a stream, where each tool call has an index."""
    delta = dict(reply["message"])
    if delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(delta["tool_calls"])]
    return delta


def _read_key(api_key_env: str | None, is_default_host: bool, flags: str) -> str:
    """Return the key in the named variable, or else OPENAI_API_KEY for the host that it was set for, or else ""."""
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
    """Return an HTTP address's scheme, host and port. Return None if it is invalid, or may contain a secret."""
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
