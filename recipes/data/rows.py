"""What passes between the stages of the data layer."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

Message = dict[str, Any]
Record = dict[str, Any]  # one training example's token columns


class BadRow(Exception):
    """A row that can't be understood. It stops the run, unless bad rows are to be skipped."""


class Dropped(NamedTuple):
    """A row that is understood, and has nothing to train on."""

    reason: str


class Row(NamedTuple):
    location: str  # "train.jsonl, line 3"
    fields: dict[str, Any] | BadRow


@dataclass
class Example:
    """A prompt and one answer or a pair of them, all as plain text or all as messages. A document has no prompt."""

    shape: str
    prompt: Any
    answers: list[Any]
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    margin: float = 0.0
    is_tokenised: bool = False
    labels: list[int] | None = None
    is_question: bool = False  # a question in plain text, which gets a newline before its answer

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list) and not self.is_tokenised

    @property
    def prompt_format(self) -> str:
        return "chat" if self.is_chat else "question" if self.is_question else "plain"

    def prompt_key(self) -> int:
        """Equal for rows that ask the same thing, whatever their system message and answers."""
        if self.is_chat:
            turns = [message["content"] for message in self.prompt if message["role"] != "system"]
            text = "\n".join(turns or [self.answers[0][0]["content"]])
        else:
            text = str(self.prompt or self.answers[0])
            if len(self.answers) == 2:  # an implicit prompt takes in the words that both answers open with
                text = text.rpartition("Assistant:")[0] or text
        return xxhash.xxh3_64_intdigest(text.strip().encode())


class Encoded(NamedTuple):
    record: Record
    length: int  # before any cut
    cut: str | None = None
