"""Answer the work of many requests: in batches on local weights, or side by side at the server behind this one."""

import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from recipes.data.types import Example
from recipes.inference.client.connection import RequestFailure
from recipes.inference.model import Model, Result
from recipes.inference.queries import Listener, Query
from recipes.serving.errors import ApiError, internal_error
from trainers.runtime.console import notice

_MAX_BATCH_SIZE = 32
# A batch starts once no job has arrived for the first time, and at the latest after the second.
_SECONDS_WITHOUT_ARRIVALS = 0.01
_MAX_SECONDS_TO_GATHER = 0.1
# Python runs signal handlers only on the main thread, which is the worker's. A signal doesn't end its wait if it goes
# to another thread or comes just before the wait. So an idle worker wakes up this often, or it could miss a SIGTERM.
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2


class Ticket(Listener):
    """Takes the outcome of one job back to its request. The worker's thread calls these methods."""

    has_output = False  # True once any text or result has been delivered.
    is_finished = False

    def on_result(self, result: Result) -> None:
        """Take a reward model's result."""

    def on_failure(self, error: ApiError) -> None:
        """Take the error that the request is to get."""


class Job(NamedTuple):
    model: Model
    item: Query | Example  # a query for a language model, or an example for a reward model to score
    ticket: Ticket

    @property
    def batch_key(self) -> Hashable:
        """A value that is equal for jobs which can be in one batch."""
        if isinstance(self.item, Example):
            return (id(self.model),)
        return id(self.model), bool(self.item.choices), self.item.decoding.temperature, self.item.decoding.top_p


class Worker(Protocol):
    def submit(self, jobs: Sequence[Job]) -> None:
        """Add jobs to those that are waiting, and return at once. Each job's ticket gets its outcome."""

    def run(self) -> None:
        """Answer jobs until `stop` is called. Then finish the jobs that are running, and drop the others."""

    def stop(self) -> None:
        """Tell the worker to take no more jobs. `run` blocks its own thread, so another thread calls this."""


class Batcher:
    """Runs all local models on the thread that calls `run`. The jobs that wait when a batch ends form the next."""

    def __init__(self) -> None:
        self._waiting: list[Job] = []  # The oldest comes first.
        self._is_stopped = False
        self._changed = threading.Condition()

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            # Clients that keep hanging up during one long batch must not make the list grow.
            self._waiting = [job for job in (*self._waiting, *jobs) if not job.ticket.is_cancelled]
            self._changed.notify()

    def run(self) -> None:
        while not self._is_stopped:
            _run(self._next_batch())

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def _next_batch(self) -> list[Job]:
        """Wait for jobs, and return the oldest together with those that can share its batch."""
        with self._changed:
            while not (self._waiting or self._is_stopped):
                self._changed.wait(_SECONDS_BETWEEN_SIGNAL_CHECKS)

            deadline = time.monotonic() + _MAX_SECONDS_TO_GATHER
            while len(self._waiting) < _MAX_BATCH_SIZE and time.monotonic() < deadline:
                has_new_arrival = self._changed.wait(_SECONDS_WITHOUT_ARRIVALS)
                if not has_new_arrival:
                    break

            batch: list[Job] = []
            left_waiting: list[Job] = []
            for job in self._waiting:
                if job.ticket.is_cancelled:
                    continue
                fits = not batch or (len(batch) < _MAX_BATCH_SIZE and job.batch_key == batch[0].batch_key)
                if fits:
                    batch.append(job)
                else:
                    left_waiting.append(job)
            self._waiting = left_waiting
            return batch


class Forwarder:
    """Sends each job to the server that holds the weights, which forms its own batches."""

    def __init__(self, concurrency: int) -> None:
        self._pool = ThreadPoolExecutor(concurrency, "forwarder")
        self._stopped = threading.Event()

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._pool.submit(_run, [job])

    def run(self) -> None:
        while not self._stopped.is_set():
            self._stopped.wait(_SECONDS_BETWEEN_SIGNAL_CHECKS)
        self._pool.shutdown(cancel_futures=True)

    def stop(self) -> None:
        self._stopped.set()


def _run(batch: list[Job]) -> None:
    """Answer a batch. If that fails, answer its jobs one by one, so that one request can't fail the others."""
    batch = [job for job in batch if not job.ticket.is_cancelled]
    if not batch:
        return
    try:
        _answer(batch)
        return
    except Exception as error:
        unfinished = [job for job in batch if not (job.ticket.is_finished or job.ticket.is_cancelled)]
        # A job that has sent a part of its answer can't start again.
        to_retry = [job for job in unfinished if len(batch) > 1 and not job.ticket.has_output]
        for job in unfinished:
            if len(batch) == 1 or job.ticket.has_output:
                job.ticket.on_failure(_as_api_error(error))

    # This is outside the handler, where the error would keep the failed batch's tensors in memory.
    for job in to_retry:
        _run([job])


def _answer(batch: list[Job]) -> None:
    model = batch[0].model
    queries = [job.item._replace(listener=job.ticket) for job in batch if isinstance(job.item, Query)]
    if queries:
        model.answer(queries)
        return
    results = model.reward_results([job.item for job in batch if isinstance(job.item, Example)])
    for job, result in zip(batch, results, strict=True):
        job.ticket.on_result(result)


def _as_api_error(error: Exception) -> ApiError:
    if not isinstance(error, RequestFailure):
        return internal_error(error)
    # The reason is not logged, since the other server may have quoted the prompt in it.
    notice("The server at --base_url didn't answer a request, which gets a 502 with the reason.")
    return ApiError(502, str(error), "backend_failed")
