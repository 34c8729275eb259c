"""The two failures that are reported as a message, without a traceback."""


class Refusal(ValueError):
    """The settings or the data can't be used. The message gives the cause and the remedy."""


class RunFailure(RuntimeError):
    """A run that had started can't go on. The message says what was kept."""
