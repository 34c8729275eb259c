"""Write answers as OpenAI's API does: as one chat completion, or as a stream of its chunks."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from recipes.inference.answers import Answer
from recipes.inference.model import Result
from recipes.serving.errors import ApiError
from recipes.serving.exchange import Exchange, Finished, Piece
from recipes.serving.reading import ChatWork

_TEXT_FIELDS = ("role", "content", "reasoning_content")  # A stream has sent these before the answer is finished.


class ChatReply:
    """The reply to one request for a chat completion."""

    def __init__(self, work: ChatWork) -> None:
        self._work = work
        self._id = f"chatcmpl-{uuid.uuid4().hex}"
        self._created = int(time.time())

    def completion(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """Return the body for a request that doesn't stream."""
        choices = []
        for index, answer in enumerate(answers):
            message = answer.openai_message(self._work.earlier_tool_calls)
            choices.append(
                {"index": index, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
            )
        return self._body("chat.completion", choices) | {"usage": _usage(answers)}

    async def stream(self, exchange: Exchange, first_event: Piece | Finished) -> AsyncIterator[str]:
        """Yield the server-sent events of a streaming request, from the exchange's first event to its last."""
        for index in range(len(self._work.queries)):
            yield self._chunk(index, {"role": "assistant", "content": ""})

        answers = []
        event = first_event
        try:
            while True:
                if isinstance(event, Piece):
                    pieces = {"reasoning_content": event.reasoning, "content": event.content}
                    yield self._chunk(event.number, {name: text for name, text in pieces.items() if text})
                else:
                    answers.append(checked_answer(event.outcome))
                    yield self._last_chunks(event.number, answers[-1])
                if exchange.is_finished:
                    break
                event = await exchange.next_event()
        except ApiError as error:  # The status has been sent already. OpenAI's client raises an error for this event.
            yield _server_sent_event(error.body())
            return

        if self._work.request.stream_options.include_usage:
            yield _server_sent_event(self._body("chat.completion.chunk", []) | {"usage": _usage(answers)})
        yield "data: [DONE]\n\n"

    def _last_chunks(self, index: int, answer: Answer) -> str:
        """Return the events with what is known only at an answer's end: its calls or probability, and why it ended."""
        message = answer.openai_message(self._work.earlier_tool_calls)
        delta = {name: value for name, value in message.items() if name not in _TEXT_FIELDS}
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": number} | call for number, call in enumerate(delta["tool_calls"])]
        return (self._chunk(index, delta) if delta else "") + self._chunk(index, {}, _finish_reason(answer))

    def _chunk(self, index: int, delta: dict[str, Any], finish_reason: str | None = None) -> str:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return _server_sent_event(self._body("chat.completion.chunk", [choice]))

    def _body(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        name = self._work.deployment.name
        return {"id": self._id, "object": kind, "created": self._created, "model": name, "choices": choices}


def checked_answer(outcome: Answer | Result) -> Answer:
    """Return a chat's answer, or raise `ApiError` with the reason if the model or the server behind gave none."""
    assert isinstance(outcome, Answer)  # A reward model's chat is refused before it becomes a job.
    if outcome.missing:
        raise ApiError(400, f"The request can't be answered: {outcome.missing}.", "invalid_value", "messages")
    return outcome


def _finish_reason(answer: Answer) -> str:
    if answer.tool_calls:
        return "tool_calls"
    return "length" if answer.is_cut else "stop"


def _usage(answers: Sequence[Answer]) -> dict[str, int] | None:
    """Return the tokens of the prompt and of all answers, or None if the server behind this one didn't count them."""
    usages = [answer.usage for answer in answers if answer.usage]
    if len(usages) < len(answers):
        return None
    prompt_tokens = usages[0].prompt_tokens
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _server_sent_event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
