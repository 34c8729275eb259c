"""The errors that a request can get, with the bodies that OpenAI's API gives them."""

import traceback
from typing import Any

from fastapi.responses import JSONResponse

from trainers.runtime.console import notice, printable

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 1000  # characters. A message may quote what the client sent.


class ApiError(Exception):
    """Raise this to answer a request with an error. `param` names the field of the body that is at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": _safe_to_send(str(self)),
                "type": _TYPE_BY_STATUS.get(self.status, usual_type),
                "param": self.param and _safe_to_send(self.param),
                "code": self.code,
            }
        }

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


def internal_error(error: Exception) -> ApiError:
    """Log where an unexpected error happened, and return the error for the client.

    Neither has the error's own message, since that may quote a prompt.
    """
    frames = "".join(traceback.format_tb(error.__traceback__))
    notice(f"A request failed with {type(error).__name__}, and the server continues. It was raised here:\n{frames}")
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log says where.")


def _safe_to_send(text: str) -> str:
    return printable(text[:_LONGEST_MESSAGE])  # This also escapes half of a character, which UTF-8 can't hold.
