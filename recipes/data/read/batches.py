"""Join the input file and the output file of an OpenAI Batch job, whose rows belong together by their `custom_id`.

    input     {"custom_id": "r1", "method": "POST", "url": "/v1/chat/completions", "body": REQUEST}
    output    {"id": "b1", "custom_id": "r1", "response": {"status_code": 200, "body": RESPONSE}, "error": null}
    joined    {"custom_id": "r1", "body": REQUEST, "response": {...}, "error": null}, at the request's location

rows/logs.py reads the joined row as any other logged call.
"""

from collections.abc import Iterable, Iterator

from recipes.data.types import Columns, Row
from trainers.runtime.errors import Refusal

_REQUEST_KEYS = {"custom_id", "method", "url", "body"}
_RESULT_KEYS = {"id", "custom_id", "response", "error"}
_KEYS_OF_A_PROMPT = {"body", "request", "messages", "input", "prompt", "question", "instruction"}
_NO_RESULT = {"response": None, "error": {"message": "The job has no result for this request."}}


def with_batch_jobs_joined(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield all other rows as they come, and then each request of a Batch job together with its result.

    The results come in any order, so the job's rows are held in memory. OpenAI limits an input file to 200 MB.
    """
    requests: dict[str, tuple[Row, Columns]] = {}
    results: dict[str, tuple[Row, Columns]] = {}
    for row in rows:
        fields = row.fields
        if not isinstance(fields, dict) or "custom_id" not in fields:
            yield row
        elif _is_request(fields):
            _add(requests, row, fields)
        elif _is_result(fields):
            _add(results, row, fields)
        else:
            yield row

    has_results = bool(results)  # Without any, the requests are only prompts.
    for custom_id, (row, request) in requests.items():
        if not has_results:
            yield row
            continue
        _, result = results.pop(custom_id, (None, _NO_RESULT))
        outcome = {"response": result.get("response"), "error": result.get("error")}
        yield row._replace(fields={"custom_id": request["custom_id"], "body": request["body"]} | outcome)
    for row, _ in results.values():  # These have no request, and are refused when they are recognised.
        yield row


def _is_request(fields: Columns) -> bool:
    if "body" not in fields or fields.keys() & {"response", "output"}:
        return False
    return "url" in fields or fields.keys() <= _REQUEST_KEYS


def _is_result(fields: Columns) -> bool:
    """Return whether a row is a result. Other providers add keys to it, but a row with a prompt needs no request."""
    if fields.keys() >= _RESULT_KEYS:
        return fields.keys().isdisjoint(_KEYS_OF_A_PROMPT)
    return bool(fields.keys() & {"response", "error"}) and fields.keys() <= _RESULT_KEYS


def _add(rows_by_id: dict[str, tuple[Row, Columns]], row: Row, fields: Columns) -> None:
    """Store a request or a result under its id. Refuse an id that comes twice, as it could be joined wrongly."""
    custom_id = str(fields["custom_id"])
    if custom_id in rows_by_id:
        earlier_row, _ = rows_by_id[custom_id]
        raise Refusal(
            f"{row.location} has the same custom_id as {earlier_row.location}, so requests and results can't be "
            "matched. Put the files of each Batch job into a folder of their own, and list the folders as a mixture, "
            'as in --datasets \'[{"path": "job1"}, {"path": "job2"}]\'.'
        )
    rows_by_id[custom_id] = (row, fields)
