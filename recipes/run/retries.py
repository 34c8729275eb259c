"""Retry requests to the Hugging Face Hub that fail for a temporary reason. Its own client retries only downloads.

info = with_retries(api.repo_info, "me/model")
"""

import json
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any, TypeVar

from huggingface_hub.utils import parse_ratelimit_headers

from trainers.runtime.console import notice
from trainers.runtime.errors import http_status

T = TypeVar("T")
_RETRY_SECONDS = (1, 2, 4)  # The shortest wait before each retry.
_LONGEST_WAIT_SECONDS = 600  # This is enough for the hub's rate limits, which are reset every five minutes.


def with_retries(request: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `request` with these arguments and return its result, retrying up to three times on transient errors.

    Each retry waits as long as the hub asks for, up to ten minutes. The error of the last try is raised.
    """
    for shortest_wait in _RETRY_SECONDS:
        try:
            return request(*args, **kwargs)
        except Exception as error:
            if not is_transient(error):
                raise
            requested_wait = min(_requested_wait_seconds(error), _LONGEST_WAIT_SECONDS)
            if requested_wait > shortest_wait:
                notice(
                    f"A request to the hub failed. Waiting {requested_wait:.0f} seconds, as the hub asks, to try again."
                )
            time.sleep(max(shortest_wait, requested_wait))
    return request(*args, **kwargs)


def is_transient(error: Exception) -> bool:
    """Return whether a request that failed with this error may succeed if it is sent again."""
    status = http_status(error)
    if status:
        is_server_error = status >= HTTPStatus.INTERNAL_SERVER_ERROR
        return is_server_error or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

    # The hub's client parses one kind of reply as JSON before it checks the status, so an error page ends up here.
    if isinstance(error, json.JSONDecodeError):
        return True
    is_bad_request = isinstance(error, ValueError | FileNotFoundError)
    return not is_bad_request


def _requested_wait_seconds(error: Exception) -> float:
    """Return how long the headers of a failed response ask the client to wait, or 0 if they don't say."""
    response = getattr(error, "response", None)
    headers = getattr(response, "headers", {})

    if http_status(error) == HTTPStatus.TOO_MANY_REQUESTS:
        rate_limit = parse_ratelimit_headers(headers)
        if rate_limit:
            return rate_limit.reset_in_seconds

    # Retry-After is either a number of seconds or a date.
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    retry_date = parsedate_tz(retry_after)
    if retry_date:
        return mktime_tz(retry_date) - time.time()
    return 0
