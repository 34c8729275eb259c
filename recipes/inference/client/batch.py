"""Send many requests at a time, and save each answer as it arrives, because it may have been paid for."""

import threading
from collections.abc import Callable
from multiprocessing.pool import ThreadPool

from recipes.inference.client.replies import Missing, Reply
from recipes.inference.client.requests import Request
from recipes.storage.journal import Journal
from trainers.runtime.console import notice, progress
from trainers.runtime.errors import RunFailure, Stopped

_MOST_REFUSALS_IN_A_ROW = 16  # After this many, no further row is sent until the cause is known.
_LONGEST_WAIT_AFTER_A_SIGNAL = 60  # seconds


class Batch:
    """One pass over some requests. `send` is called from several threads, with a request and `interrupted`."""

    def __init__(self, send: Callable[[Request, threading.Event], Reply | Missing], journal: Journal) -> None:
        self._send = send
        self._journal = journal
        self._interrupted = threading.Event()  # This is set by a signal.
        self._state = threading.Condition()  # This guards the journal and all the fields below.
        self._replies: dict[str, Reply | Missing] = {}
        self._failures: list[RunFailure] = []
        self._refusals_in_a_row = 0
        self._under_way = 0
        self._is_paused = False
        self._is_over = False

    def run(self, requests: dict[str, Request], concurrency: int) -> dict[str, Reply | Missing]:
        """Send the requests in order, until all are sent or the server seems to answer none. Return replies by key.

        After a failure or a signal, the requests under way are waited for and saved before the error is raised.
        """
        with ThreadPool(concurrency) as pool:  # Unlike an executor's threads, these don't keep the process alive.
            try:
                for _ in progress(pool.imap_unordered(self._ask, requests.items()), "asking", len(requests)):
                    pass
            except (Stopped, KeyboardInterrupt):
                self._interrupted.set()
                self._wait_for_requests_under_way()
                raise
            finally:
                with self._state:
                    self._is_over = True
        if self._failures:
            raise self._failures[0]
        return self._replies

    def _wait_for_requests_under_way(self) -> None:
        """Wait for a limited time. A second signal raises its exception here, which ends the wait."""
        with self._state:
            if not self._under_way:
                return
            notice(
                f"Stopping. Waiting up to {_LONGEST_WAIT_AFTER_A_SIGNAL} seconds for the requests that are under way "
                f"({self._under_way:,}), so that their answers aren't lost. Press Ctrl-C to stop at once."
            )
            self._state.wait_for(lambda: not self._under_way, _LONGEST_WAIT_AFTER_A_SIGNAL)

    def _ask(self, keyed_request: tuple[str, Request]) -> None:
        key, request = keyed_request
        with self._state:
            if self._failures or self._is_paused or self._interrupted.is_set():
                return
            self._under_way += 1
        try:
            reply = self._send(request, self._interrupted)
            with self._state:
                self._keep(key, reply)
        except RunFailure as error:
            with self._state:
                self._failures.append(error)
        finally:
            with self._state:
                self._under_way -= 1
                self._state.notify_all()

    def _keep(self, key: str, reply: Reply | Missing) -> None:
        """Save an answer, or count a refusal and pause if the server seems to answer nothing."""
        if self._is_over:  # Another command may have the journal by now.
            return
        self._replies[key] = reply
        if not isinstance(reply, Missing):
            self._refusals_in_a_row = 0
            self._journal.add({key: reply})
            return

        self._refusals_in_a_row += 1
        # A reply that never finished has used up all retries, which takes too long to repeat for many rows.
        if self._refusals_in_a_row >= _MOST_REFUSALS_IN_A_ROW or reply.is_server_failure:
            self._is_paused = True
