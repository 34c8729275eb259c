"""Send many requests to one model at a server, for a command that works through a data set.

A refusal (400 or 403) doesn't say in any standard way whether the row or a setting is at fault, so that is tried out:

the server answers a later request                  the row is at fault, and its reply is `Missing`
it answers only without an optional field of ours   that field is left out from now on, and the rows are sent again
it answers nothing                                  the command fails
"""

import json
import threading
from collections.abc import Callable, Iterable, Sequence

from recipes.data.encode import json_digest
from recipes.inference.client.batch import Batch
from recipes.inference.client.connection import FORBIDDEN, REFUSING_STATUSES, Connection
from recipes.inference.client.images import ImagePart, has_images, replace_images
from recipes.inference.client.replies import Missing, Reply, is_finished
from recipes.inference.client.requests import FALLBACKS, Request, trial_rows
from recipes.storage.journal import Journal
from trainers.runtime.console import notice
from trainers.runtime.errors import RunFailure


class Endpoint(Connection):
    """The client for one model. Each model needs its own, because it learns which fields that model refuses."""

    def __init__(self, base_url: str, api_key_env: str | None, concurrency: int, flags: str = "--") -> None:
        super().__init__(base_url, api_key_env, flags)
        self.concurrency = concurrency
        self.answered = 0  # how many requests `complete` has returned an answer for
        self.missing: list[Missing] = []  # and those that it had none for
        self._refused_fields: frozenset[str] = frozenset()
        self._last_answered: Request | None = None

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
            may_be_due_to_a_field = any(refusal.status in REFUSING_STATUSES for refusal in refusals)
            if not may_be_due_to_a_field:
                break
        raise RunFailure(self.refusing_all(model, refusals))

    def refusing_all(self, model: str, missing: Sequence[Missing]) -> str:
        """Return the message for a server that answers no row."""
        first = missing[0]
        if all(refusal.status == FORBIDDEN for refusal in missing):
            return str(self._failure_of_row(model, first.location, first.reason, FORBIDDEN))
        distinct_reasons = list(dict.fromkeys(refusal.reason for refusal in missing))
        return (
            f"{model} at {self.base_url} refuses every request that was tried, such as that for {first.location}: "
            f"{'; '.join(distinct_reasons[:3])}. Correct what it names. --extra_body sets a field of the requests, and "
            "null there drops one."
        )

    def _reply(
        self, request: Request, interrupted: threading.Event | None = None, left_out: frozenset[str] | None = None
    ) -> Reply | Missing:
        """Send a request with retries, and return its reply. By default, the fields refused so far are `left_out`."""
        if left_out is None:
            left_out = self._refused_fields
        reply = self._ask_with_retries(request, left_out, interrupted)
        if not isinstance(reply, Missing):
            self._last_answered = request
        return reply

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

    def has_saved_reply(self, request: Request, journal: Journal) -> bool:
        saved = journal.entries.get(self._key_of(request))
        return saved is not None and is_finished(saved)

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


def _is_from_earlier_release(journal: Journal) -> bool:
    """Return whether any reply in the journal was saved by a release that didn't store `usage` yet."""
    replies = (entry for entry in journal.entries.values() if isinstance(entry, dict) and "finish_reason" in entry)
    return any("usage" not in reply for reply in replies)
