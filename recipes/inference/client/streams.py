"""Assemble a reply from the chunks of a streamed chat completion.

deltas      {"role": "assistant", "content": "ca"}   {"content": "t"}   {"probability": 0.9}
message     {"role": "assistant", "content": "cat", "probability": 0.9}

OpenAI's own accumulator doesn't suit other servers. It adds up every repeated field, so a role that each chunk repeats
becomes "assistantassistant", and it raises an error for a tool call without an index.
"""

from typing import Any

from recipes.data.types import Message
from recipes.inference.client.replies import Reply

# These arrive in pieces. Any other field arrives complete, and its last value counts.
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "arguments")


class StreamedReply:
    """The reply so far. Give each chunk to `add`, and then call `reply`."""

    def __init__(self) -> None:
        self._message: Message = {"role": "assistant", "content": None}
        self._calls_by_index: dict[int, dict[str, Any]] = {}
        self._finish_reason: str | None = None
        self._usage: dict[str, Any] | None = None

    def add(self, chunk: dict[str, Any]) -> dict[str, Any] | None:
        """Add a chunk, and return its first choice's delta. Return None if it has no such choice, as with the usage."""
        self._usage = chunk.get("usage") or self._usage
        first_choices = [choice for choice in chunk.get("choices") or () if not choice.get("index")]
        if not first_choices:
            return None

        choice = first_choices[0]
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = choice.get("delta") or {}
        _merge(self._message, delta, skip="tool_calls")
        for piece in delta.get("tool_calls") or ():
            call = self._calls_by_index.setdefault(self._index_of(piece), {})
            _merge(call, piece, skip="index")
        return delta

    def reply(self) -> Reply:
        message = dict(self._message)
        if self._calls_by_index:
            message["tool_calls"] = list(self._calls_by_index.values())
        return Reply(message=message, finish_reason=self._finish_reason, usage=self._usage)

    def _index_of(self, piece: dict[str, Any]) -> int:
        """Return which call a piece belongs to. Without an index, a piece that names a function starts a new call."""
        if piece.get("index") is not None:
            return piece["index"]
        last_index = max(self._calls_by_index, default=-1)
        has_name = bool((piece.get("function") or {}).get("name"))
        return last_index + 1 if has_name else last_index


def _merge(merged: dict[str, Any], piece: dict[str, Any], skip: str = "") -> None:
    """Add the fields of `piece` to `merged`, except for the one named `skip`."""
    for name, value in piece.items():
        if name == skip or value is None:
            continue
        earlier = merged.get(name)
        if name == "function":
            _merge(merged.setdefault(name, {}), value)
        elif name in _TEXT_FIELDS and earlier:
            merged[name] = earlier + value
        elif value != "" or earlier is None:  # Some servers repeat a call's id and name as empty text.
            merged[name] = value
