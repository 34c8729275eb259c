"""The routes of `recipes serve`.

GET  /health                 {"status": "ok"}
GET  /v1/models              the models, each with its task
POST /v1/chat/completions    as in OpenAI's API
POST /predict                from {"rows": [...]} to {"results": [...]}
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from recipes.inference.answers import Answer
from recipes.inference.served import TASK_FIELD
from recipes.serving.chat_replies import ChatReply, checked_answer
from recipes.serving.errors import ApiError
from recipes.serving.exchange import Exchange, Finished
from recipes.serving.guard import Guard
from recipes.serving.reading import Deployment, RequestReader, find_deployment
from recipes.serving.settings import Limits
from recipes.serving.workers import Worker
from trainers.runtime.console import printable

_ROUTES = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /predict"


def create_app(deployments: Sequence[Deployment], worker: Worker, limits: Limits, key: str) -> FastAPI:
    """Return the application that serves these models. With "" as the `key`, requests need none."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, key=key, limits=limits)
    app.add_exception_handler(HTTPException, _unknown_route)
    start_time = int(time.time())
    # Tokenising takes too long for the event loop, and a tokenizer can be used by only one thread at a time.
    reading_thread = ThreadPoolExecutor(1, "reader")

    # FastAPI runs the ends of these two after the last byte of the reply, however the request has ended.
    async def open_reader() -> AsyncIterator[RequestReader]:
        reader = RequestReader(deployments, limits)
        try:
            yield reader
        finally:
            reader.close()

    async def open_exchange(request: Request) -> AsyncIterator[Exchange]:
        exchange = Exchange(request, worker)
        try:
            yield exchange
        finally:
            exchange.close()

    def describe(deployment: Deployment) -> dict[str, Any]:
        entry = {"id": deployment.name, "object": "model", "created": start_time, "owned_by": "finetune-recipes"}
        return entry | {TASK_FIELD: deployment.reader.task_for_clients()}

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(deployment) for deployment in deployments]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return JSONResponse(describe(find_deployment(deployments, name)))

    @app.post("/v1/chat/completions")
    async def complete_chat(
        request: Request,
        reader: Annotated[RequestReader, Depends(open_reader)],
        exchange: Annotated[Exchange, Depends(open_exchange)],
    ) -> Response:
        work = await asyncio.wrap_future(reading_thread.submit(reader.read_chat, request.state.body))
        reply = ChatReply(work)
        exchange.submit(work.deployment.model, dict(enumerate(work.queries)), wants_text=work.request.stream)
        if not work.request.stream:
            outcomes = await exchange.all_outcomes()
            return JSONResponse(reply.completion([checked_answer(outcomes[index]) for index in sorted(outcomes)]))

        # The status is sent only after the first event, so that a request which fails at once still gets its own.
        first_event = await exchange.next_event()
        if isinstance(first_event, Finished):
            checked_answer(first_event.outcome)
        return StreamingResponse(reply.stream(exchange, first_event), media_type="text/event-stream")

    @app.post("/predict")
    async def predict(
        request: Request,
        reader: Annotated[RequestReader, Depends(open_reader)],
        exchange: Annotated[Exchange, Depends(open_exchange)],
    ) -> Response:
        work = await asyncio.wrap_future(reading_thread.submit(reader.read_rows, request.state.body))
        exchange.submit(work.deployment.model, work.items)
        outcomes = await exchange.all_outcomes()

        results = []
        for index, example in enumerate(work.examples):
            # The reason may quote half of a character from the row, which UTF-8 can't hold.
            outcome = Answer.none(printable(str(example.problem))) if example.problem else outcomes[index]
            results.append(outcome.to_json() if isinstance(outcome, Answer) else outcome)
        return JSONResponse({"results": results})

    return app


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return ApiError(error.status_code, f"This server has only {_ROUTES}.", "unknown_url").response()
