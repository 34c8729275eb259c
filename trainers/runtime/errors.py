"""The errors that a command reports as a plain message, without a traceback."""

_LONGEST_SERVER_MESSAGE = 300  # characters


class Refusal(ValueError):
    """The settings or the data can't be used. The message gives the cause and the remedy."""


class RunFailure(RuntimeError):
    """A run has started and can't continue. The message gives the cause, and says which results were kept."""


class Diverged(RunFailure):
    """Training has diverged, as when the loss is not finite. Resuming with the same settings would fail again."""


class Stopped(SystemExit):
    """A signal has stopped the command. Its own class tells it apart from a `sys.exit()` in the user's code."""


def http_status(error: Exception) -> int | None:
    """Return the status code of the HTTP response that caused an error, or None if there was no response."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def describe_hub_error(error: Exception) -> str:
    """Return why a request to the hub failed, on one line and without a final full stop.

    If the server responded, that is the status and any message of the server's, as in "HTTP 403 (No write access)".
    """
    status = http_status(error)
    if not status:
        return str(error).partition("\n")[0].rstrip(".")

    server_message = getattr(error, "server_message", None) or ""
    one_line = " ".join(server_message.split())
    reason = one_line[:_LONGEST_SERVER_MESSAGE].rstrip(".")
    return f"HTTP {status} ({reason})" if reason else f"HTTP {status}"
