"""`Guard`: the checks that every request passes before any route sees it.

A web page in the user's browser can send requests to loopback too. A key keeps such pages out. Without one, these do:

    Host           is not loopback if the page has pointed its own domain at 127.0.0.1
    Origin         names the page
    Content-Type   can't be JSON unless the browser has first asked for permission, which this server never gives
"""

import asyncio
import hmac
import time
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from recipes.config.loopback import is_loopback
from recipes.serving.errors import ApiError, internal_error
from recipes.serving.settings import Limits
from trainers.runtime.console import say

_HEALTH_PATH = "/health"  # A load balancer that has no key may ask for this.
_SECONDS_TO_SEND_A_BODY = 60  # A client that is slower would hold a place in the queue for as long as it likes.
HUNG_UP = 499  # nginx's status for a request that its client closed


class Guard:
    """An ASGI middleware. It reads a request's body into `request.state.body`, and logs one line for each request."""

    def __init__(self, app: ASGIApp, key: str, limits: Limits) -> None:
        self._app = app
        self._key = key
        self._limits = limits
        self._requests_under_way = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        status = None

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._check_and_pass_on(Request(scope, receive), send_and_note_status)
        except ClientDisconnect:
            status = HUNG_UP
        except Exception as error:
            api_error = error if isinstance(error, ApiError) else internal_error(error)
            if status is None:  # Otherwise the reply has begun.
                await api_error.response()(scope, receive, send_and_note_status)
        _log(scope, status, time.perf_counter() - start_time)

    async def _check_and_pass_on(self, request: Request, send: Send) -> None:
        if not self._key:
            _refuse_web_pages(request)
        elif request.scope["path"] != _HEALTH_PATH:
            self._check_key(request)
        if request.method != "POST":
            await self._app(request.scope, request.receive, send)
            return

        self._check_headers_of_body(request)
        if self._requests_under_way >= self._limits.max_queue:
            message = f"The server is busy with {self._limits.max_queue} requests, which is its limit. Try again soon."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._requests_under_way += 1
        try:
            request.state.body = await self._read_body(request)
            await self._app(request.scope, request.receive, send)
        finally:
            self._requests_under_way -= 1

    def _check_key(self, request: Request) -> None:
        scheme, _, given_key = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes a header as Latin-1, so this gives the bytes that were sent.
        is_right = hmac.compare_digest(given_key.strip().encode("latin-1"), self._key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError(
                401, "The key is missing or wrong. Send it as `Authorization: Bearer KEY`.", "invalid_api_key"
            )

    def _check_headers_of_body(self, request: Request) -> None:
        media_type, _, _ = request.headers.get("content-type", "").partition(";")
        if media_type.strip().lower() != "application/json":
            raise ApiError(415, "The body must be JSON. Send it with the header `Content-Type: application/json`.")
        if int(request.headers.get("content-length", 0)) > self._limits.max_body_bytes:
            raise self._body_too_large()

    async def _read_body(self, request: Request) -> bytes:
        """Return the body. One that is sent in chunks has no length, so it is refused once it passes the limit."""
        body = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_TO_SEND_A_BODY):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._limits.max_body_bytes:
                        raise self._body_too_large()
        except TimeoutError:
            raise ApiError(408, f"The body didn't arrive within {_SECONDS_TO_SEND_A_BODY} seconds.") from None
        return bytes(body)

    def _body_too_large(self) -> ApiError:
        message = f"The body is larger than {self._limits.max_body_bytes:,} bytes, which is the server's limit."
        return ApiError(413, message, "request_too_large")


def _refuse_web_pages(request: Request) -> None:
    """Refuse a request whose Host isn't loopback, or that a web page of another origin has sent."""
    host = request.headers.get("host", "")
    try:
        host_name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        host_name = ""
    remedy = "To allow that, start the server with a key, by --serve_key_env."
    if "@" in host or not is_loopback(host_name):
        raise ApiError(403, f"This server has no key, so it answers only if the Host header is loopback. {remedy}")

    origin = request.headers.get("origin")
    if origin is not None and origin.lower() != f"http://{host.lower()}":
        raise ApiError(403, f"This server has no key, so it answers no request from a web page. {remedy}")


def _log(scope: Scope, status: int | None, seconds: float) -> None:
    """Print the request's route, status and duration. Nothing that the client wrote is printed, not even the path."""
    route = scope.get("route")
    if route and route.path == _HEALTH_PATH:
        return
    say(f"{time.strftime('%H:%M:%S')} {route.path if route else '-'} {status} {seconds:.2f} s")
