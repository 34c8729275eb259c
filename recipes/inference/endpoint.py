"""One model at an OpenAI-compatible server, asked through OpenAI's client, which retries by itself.

A refusal (400 or 403) doesn't say in any standard way whether the row or a setting is at fault, so that is tried out:

the server answers a later request                  the row is at fault, and its reply is `Missing`
it answers only without an optional field of ours   that field is left out from now on, and the rows are asked again
it answers nothing                                  the command fails
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import urlsplit

from recipes.data.encode import json_digest
from recipes.inference.replies import (
    Missing,
    Reply,
    correct_status,
    first_choice,
    is_finished,
    json_body,
    why_unfinished,
)
from recipes.inference.requests import FALLBACKS, Request
from recipes.storage.journal import Journal
from trainers.runtime.console import gist, notice, progress
from trainers.runtime.errors import Refusal, RunFailure, http_status

T = TypeVar("T")
_RETRIES = 6
_OPENAI = "https://api.openai.com/v1"
_REFUSING_STATUSES = (400, 413, 422)
_FORBIDDEN = 403  # either the key may not use the model, or a content filter has flagged the row
_REFUSALS_IN_A_ROW = 16  # after which no further row is sent until the cause is known


class Endpoint:
    def __init__(self, base_url: str, api_key_env: str | None, concurrency: int, flags: str = "--") -> None:
        """`flags` is how its settings' names start, for messages."""
        import openai  # it takes a second

        self.base_url, self.concurrency, self._flags = base_url.rstrip("/"), concurrency, flags
        if not _origin(base_url):
            raise Refusal(
                f"{flags}base_url takes an address such as http://127.0.0.1:8080/v1, without a key or a password. "
                f"Put a key into an environment variable, and name that with {flags}api_key_env."
            )
        # OPENAI_API_KEY, and the headers that the client reads beside it, were set for one host.
        is_default_host = _origin(base_url) == _origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI)
        variable = api_key_env or ("OPENAI_API_KEY" if is_default_host else "")
        self._key = os.environ.get(variable, "").strip()
        if api_key_env and not self._key:  # which isn't repeated, as it may be the key itself
            raise Refusal(f"{flags}api_key_env takes the name of an environment variable that is set to the key.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise Refusal(f"The key in {variable} has a character that no key has. Set it anew.")
        others = [] if is_default_host else [name for name in os.environ if name.startswith("OPENAI_")]
        hidden = {name: os.environ.pop(name) for name in others}
        try:
            self._client = openai.OpenAI(
                base_url=self.base_url,
                api_key=self._key or "none",
                max_retries=_RETRIES,
                http_client=openai.DefaultHttpxClient(
                    follow_redirects=False, event_hooks={"response": [correct_status]}
                ),
            )
        finally:
            os.environ.update(hidden)
        self._refused_fields: frozenset[str] = frozenset()
        self._last_answered: Request | None = None
        self.answered = 0
        self.missing: list[Missing] = []

    def lacks(self, name: str) -> bool:
        """Whether it lists its models, and not that one."""
        import openai

        with suppress(openai.OpenAIError, AttributeError, TypeError, ValueError):
            listed = {model.id for model in self._client.with_options(max_retries=1).models.list().data}
            return not listed & {name, f"{name}:latest"}
        return False

    def complete(
        self, requests: Sequence[Request], journal: Journal, spares: Callable[[], Iterable[Request]] = tuple
    ) -> list[Reply | Missing]:
        """Return each request's reply. Only finished replies are saved in the journal, or taken from it.

        `spares` makes further requests with the same settings. They are tried if the server refuses all of these,
        which may be only a small part of the work.
        """
        keys = list(map(self._key_of, requests))
        by_key = dict(zip(keys, requests, strict=True))
        saved = [key for key in keys if is_finished(journal.entries.get(key, {}))]
        replies: dict[str, Reply | Missing] = journal.saved_answers(saved)
        if saved and not self._last_answered:
            self._last_answered = by_key[saved[0]]
        while len(replies) < len(by_key):
            waiting = {key: request for key, request in by_key.items() if key not in replies}
            replies |= self._ask(waiting, journal)
            last_sent = next(key for key in reversed(waiting) if key in replies)
            if not isinstance(replies[last_sent], Missing):
                continue
            # The server has answered nothing since it refused, so the rows may not be at fault.
            refused_before = self._refused_fields
            request, reply = self.try_out(self._trial_requests([*requests, *spares()], replies))
            if self._refused_fields != refused_before:
                replies = {key: one for key, one in replies.items() if not isinstance(one, Missing)}
            key = self._key_of(request)
            if key in by_key and isinstance(replies.get(key), Missing | None):
                replies[key] = reply
                journal.add({key: reply})
        found = [replies[key] for key in keys]
        self._count(found, requests)
        return found

    def try_out(self, requests: Sequence[Request]) -> tuple[Request, Reply]:
        """Return the first of the requests that the server answers, with its reply, or raise `RunFailure`.

        If it refuses them all, they are sent with fewer optional fields, and what works is kept for later requests.
        """
        model = requests[0].fields["model"]
        failed: list[Missing] = []
        for refused_fields in requests[0].fallbacks(self._refused_fields):
            for request in requests:
                reply = self._reply(request, refused_fields)
                if not isinstance(reply, Missing):
                    for name in sorted(refused_fields - self._refused_fields):
                        notice(f"{model} {FALLBACKS[name]}")
                    self._refused_fields = refused_fields
                    return request, reply
                if reply.is_server_failure:  # the client has already asked again and again
                    raise RunFailure(self._failure(model, reply.location, reply.reason, reply.status))
                failed.append(reply)
            if not any(one.status in _REFUSING_STATUSES for one in failed):
                break
        raise RunFailure(self.refusing_all(model, failed))

    def refusing_all(self, model: str, missing: Sequence[Missing]) -> str:
        """Return the message for a server that answers no row."""
        if all(one.status == _FORBIDDEN for one in missing):
            return self._failure(model, missing[0].location, missing[0].reason, _FORBIDDEN)
        reasons = list(dict.fromkeys(one.reason for one in missing))[:3]
        return (
            f"{model} at {self.base_url} refuses every request that was tried, such as that for {missing[0].location}: "
            f"{'; '.join(reasons)}. Correct what it names. --extra_body sets a field of the requests, and null there "
            "drops one."
        )

    def _key_of(self, request: Request) -> str:
        return json_digest([self.base_url, request.body(), request.draw])

    def _ask(self, requests: dict[str, Request], journal: Journal) -> dict[str, Reply | Missing]:
        """Send the requests in order, until all are sent or the server seems to answer none, and return the replies.

        After a failure, those under way are still waited for and saved.
        """
        replies: dict[str, Reply | Missing] = {}
        failures: list[RunFailure] = []
        lock = threading.Lock()
        pause = threading.Event()
        refusals_in_a_row = 0

        def keep(key: str, reply: Reply | Missing) -> None:
            nonlocal refusals_in_a_row
            replies[key] = reply
            if isinstance(reply, Missing):
                refusals_in_a_row += 1
                # A reply that never finished has used up all retries, which takes too long to repeat for many rows.
                if refusals_in_a_row >= _REFUSALS_IN_A_ROW or reply.is_server_failure:
                    pause.set()
            else:
                refusals_in_a_row = 0
                journal.add({key: reply})

        def ask(key: str) -> None:
            if failures or pause.is_set():
                return
            try:
                reply = self._reply(requests[key], self._refused_fields)
                with lock:
                    keep(key, reply)
            except RunFailure as error:
                failures.append(error)

        with ThreadPool(self.concurrency) as pool:  # unlike an executor's, its threads don't hold up a stop
            for _ in progress(pool.imap_unordered(ask, requests), "asking", len(requests)):
                pass
        if failures:
            raise failures[0]
        return replies

    def _trial_requests(self, requests: list[Request], replies: dict[str, Reply | Missing]) -> list[Request]:
        """Return a few requests, the likeliest to be answered first: one that was, then others, then refused ones."""
        refused_rows = {reply.location for reply in replies.values() if isinstance(reply, Missing)}
        trials = [self._last_answered] if self._last_answered else []
        for was_refused in (False, True):
            group = [request for request in requests if (request.location in refused_rows) == was_refused]
            trials += trial_rows(group, lambda request: len(json.dumps(request.fields)))
        return trials

    def _reply(self, request: Request, refused_fields: frozenset[str]) -> Reply | Missing:
        import openai

        body = request.body(refused_fields)
        model = body.pop("model")
        messages = body.pop("messages")
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=model, messages=messages, extra_body=body
            ).http_response
        except openai.APIStatusError as error:
            response = error.response
        except (openai.OpenAIError, ValueError) as error:
            raise RunFailure(self._failure(model, request.location, self._shown(error), http_status(error))) from None
        status = response.status_code
        content = json_body(response)
        reply = first_choice(content)
        if reply and is_finished(reply) and status == 200:
            self._last_answered = request
            return reply
        if reply and not is_finished(reply) and (status == 200 or status >= 500):
            return Missing(request.location, self._shown(why_unfinished(reply)), status)
        if status == 200:
            raise RunFailure(self._failure(model, request.location, "its reply is no chat completion", None))
        if status == _FORBIDDEN:  # The server's own reason is not shown, as it may quote parts of the key.
            return Missing(request.location, f"HTTP {status}, as when a content filter flags a row", status)
        reason = self._shown(f"HTTP {status}, {_error_message(content) or response.text.strip() or 'no reason given'}")
        if status in _REFUSING_STATUSES:
            return Missing(request.location, reason, status)
        raise RunFailure(self._failure(model, request.location, reason, status))

    def _count(self, replies: list[Reply | Missing], requests: Sequence[Request]) -> None:
        missing = [reply for reply in replies if isinstance(reply, Missing)]
        self.missing += missing
        self.answered += len(replies) - len(missing)
        if missing:
            notice(
                f"{requests[0].fields['model']} gave no answer to {len(self.missing):,} of "
                f"{len(self.missing) + self.answered:,} requests so far, which are left out; "
                f"{missing[0].location}: {missing[0].reason}"
            )

    def _shown(self, reason: object) -> str:
        """Return the reason on one line, without the key."""
        text = str(reason).replace(self._key, "***") if self._key else str(reason)
        return gist(text.encode(errors="replace").decode(), 300).rstrip(".")

    def _failure(self, model: str, location: str, reason: str, status: int | None) -> str:
        remedy = f"Check that it is running, and that {self._flags}base_url ends as its API does, usually in /v1."
        if status in (401, _FORBIDDEN):  # such replies quote parts of the key
            reason = f"HTTP {status}"
            remedy = f"Put its key into an environment variable, and name that with {self._flags}api_key_env."
        elif status == 404:
            remedy = f"Check the model's name, and that {self._flags}base_url ends as its API does, usually in /v1."
        elif status and (status == 429 or status >= 500):
            remedy = "Run the command again later, or with a lower --max_concurrency."
            if "finish_reason" in reason:
                remedy += " A server must end each complete answer with a finish_reason such as stop."
        elif status and status >= 400:
            remedy = "Correct what it names."
        return f"{model} at {self.base_url} didn't answer {location}: {reason}. {remedy}"


def trial_rows(rows: Sequence[T], length: Callable[[T], int]) -> list[T]:
    """Return the rows to try a server with: the shortest, and in case it refuses that, the middle one and the last."""
    if not rows:
        return []
    shortest = min(range(len(rows)), key=lambda index: length(rows[index]))
    return [rows[index] for index in dict.fromkeys([shortest, len(rows) // 2, len(rows) - 1])]


def _error_message(body: Any) -> Any:
    error = body.get("error", body) if isinstance(body, dict) else None
    return error.get("message") if isinstance(error, dict) else error


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            return None
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
