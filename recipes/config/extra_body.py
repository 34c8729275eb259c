"""`--extra_body`: JSON fields that the user adds to each request to an OpenAI-compatible server."""

from collections.abc import Mapping

from trainers.runtime.errors import Refusal

EXTRA_BODY_HELP = (
    'JSON fields to add to each request to a server, such as {"reasoning_effort": "low"}. A field that is set to null '
    "is left out of the requests, also those to a judge."
)


def is_null(value: object) -> bool:
    return value in (None, "null")  # Written as KEY=null, the value arrives as text.


def check_extra_body(extra_body: Mapping[str, object] | None) -> None:
    """Refuse an --extra_body that would remove `model` or `messages` from the requests."""
    for name in ("model", "messages"):
        if extra_body and name in extra_body and is_null(extra_body[name]):
            raise Refusal(f"--extra_body sets {name} to null, but every request needs that field. Remove the entry.")
