"""`Exchange`: one request's side of the work. It hands jobs to the worker, and takes back what the worker delivers."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from fastapi import Request
from starlette.requests import ClientDisconnect

from recipes.data.types import Example
from recipes.inference.answers import Answer
from recipes.inference.model import Model, Result
from recipes.inference.queries import Query
from recipes.serving.errors import ApiError
from recipes.serving.workers import Job, Ticket, Worker


class Piece(NamedTuple):
    """The next piece of an answer that is being written."""

    number: int  # of the answer, or of the row
    reasoning: str
    content: str


class Finished(NamedTuple):
    number: int
    outcome: Answer | Result  # a language model's answer, or a reward model's result


class Exchange:
    """Call `submit`, then `next_event` or `all_outcomes`, and in any case `close`."""

    def __init__(self, request: Request, worker: Worker) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Piece | Finished | Exception] = asyncio.Queue()
        self._tickets: list[Ticket] = []
        self._unfinished = 0
        self._watcher = asyncio.create_task(self._watch_for_hang_up(request))

    @property
    def is_finished(self) -> bool:
        return self._unfinished == 0

    def submit(self, model: Model, items: Mapping[int, Query | Example], wants_text: bool = False) -> None:
        """Have the worker answer these items. Each event has the number under which its item is given here."""
        if self._watcher.done():
            raise ClientDisconnect
        jobs = [Job(model, item, _EventTicket(self, number, wants_text)) for number, item in items.items()]
        self._tickets += [job.ticket for job in jobs]
        self._unfinished += len(jobs)
        self._worker.submit(jobs)

    async def next_event(self) -> Piece | Finished:
        """Wait for the next delivery. Raise `ApiError` if a job has failed, and `ClientDisconnect` after a hang-up."""
        event = await self._events.get()
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Finished):
            self._unfinished -= 1
        return event

    async def all_outcomes(self) -> dict[int, Answer | Result]:
        """Wait until all jobs are finished, and return their outcomes by number."""
        outcomes = {}
        while not self.is_finished:
            event = await self.next_event()
            if isinstance(event, Finished):
                outcomes[event.number] = event.outcome
        return outcomes

    def close(self) -> None:
        """Cancel whatever is unfinished, so that the worker spends no more time on it."""
        self._watcher.cancel()
        for ticket in self._tickets:
            ticket.is_cancelled = True
        self._tickets = []

    def post(self, event: Piece | Finished | Exception) -> None:
        """Add an event from the worker's thread."""
        with suppress(RuntimeError):  # The event loop has ended, and nobody waits for the event.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch_for_hang_up(self, request: Request) -> None:
        """Wait until the client has closed its connection. The guard has read the body, so no other message comes."""
        await request.receive()
        self._events.put_nowait(ClientDisconnect())


class _EventTicket(Ticket):
    """Turns what the worker delivers for one job into events of its exchange."""

    def __init__(self, exchange: Exchange, number: int, wants_text: bool) -> None:
        self._exchange = exchange
        self._number = number
        self.wants_text = wants_text

    def on_text(self, reasoning: str, content: str) -> None:
        self.has_output = True
        self._exchange.post(Piece(self._number, reasoning, content))

    def on_answer(self, answer: Answer) -> None:
        self._finish(Finished(self._number, answer))

    def on_result(self, result: Result) -> None:
        self._finish(Finished(self._number, result))

    def on_failure(self, error: ApiError) -> None:
        self._finish(error)

    def _finish(self, event: Finished | ApiError) -> None:
        self.is_finished = True
        self._exchange.post(event)
