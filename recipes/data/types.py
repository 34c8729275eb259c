"""A row on its way: `Row` as it was read, and `Example` from there to its tokens.

{"question": "2 + 3?", "answer": "5"}                                    Example.columns
{"prompt": [{"role": "user", ...}], "completion": [{"role": ...}]}       Example.row, in TRL's form
{"input_ids": [...], "labels": [...]}                                    Example.records
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from recipes.data.prompt_identity import PromptIdentity
from trainers.models.image_files import ImageFile

IMAGE = "<image>"  # in a turn's text, where each of its `image_files` stands
Message = dict[str, Any]
Record = dict[str, Any]  # one training example's token columns
ANSWER_IDS = ("completion_ids", "chosen_ids", "rejected_ids")
_ANSWERS = ("completion", "text", "chosen", "rejected", "input_ids", *ANSWER_IDS)


class BadRow(Exception):
    """A row that can't be understood. It stops the run, unless bad rows are to be skipped."""


class Dropped(Exception):
    """A row that is understood, and has nothing to train on. Its message is the reason that the report counts."""


def without_traceback(problem: BadRow | Dropped) -> BadRow | Dropped:
    """Return a copy of a caught exception, without its traceback, to store as an example's `problem`.

    The traceback refers to the frames that were tokenising, and would keep all of their rows in memory.
    """
    return type(problem)(*problem.args)


class Row(NamedTuple):
    location: str  # "train.jsonl, line 3"
    fields: dict[str, Any] | BadRow
    folder: str | None = "."  # where its relative paths start. A row from the hub has none


class Shape(NamedTuple):
    """The fields by which a row is recognised."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


def normalised(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip("\ufeff\u200b").strip().lower())


def new_turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def images_in(turns: Any) -> list[ImageFile]:
    """Of a chat. A prompt that is text has none."""
    return [file for turn in turns for file in turn.get("image_files", ())] if isinstance(turns, list) else []


def text_with_image_digests(turn: Message) -> str:
    return turn["content"] + "".join(file["digest"] for file in turn.get("image_files", ()))


@dataclass
class Example:
    location: str
    row: dict[str, Any] = field(default_factory=dict)  # all of it text, all messages, or all token ids
    columns: dict[str, Any] = field(default_factory=dict)
    problem: BadRow | Dropped | None = None

    # What recognising it found.
    shape: str = ""
    annotations: dict[str, tuple[Any, str]] = field(default_factory=dict)  # a label or margin, and its column's name
    is_question: bool = False  # a question in plain text, which gets a newline before its answer
    system: str = ""  # its system prompt, which `prompt` holds too
    own_turns: list[Message] = field(default_factory=list)  # the row as a chat, without what the settings add
    own_tools: list[dict] = field(default_factory=list)
    prompt_identity: PromptIdentity = PromptIdentity(())  # it has no turns where the row wasn't understood
    verdict: bool | None = None  # whether its answer is labelled good
    own_answer: str = ""  # the one that was taken off, where the model is to answer
    reference: str = ""  # for scorers: the result beside a worked answer, or else that one
    choices: list[str] = field(default_factory=list)  # where its answer is one of several
    calls: list[dict[str, Any]] | None = None  # that the answer which was taken off makes, where that is a decision
    answered_turns: int = 0  # how many of the prompt's last turns came from that answer
    is_earlier: bool = False  # it stands for one of those

    # What tokenising it gave.
    records: list[Record] = field(default_factory=list)
    length: int = 0  # before any cut
    cut: str | None = None
    image_tokens: list[int] = field(default_factory=list)  # how many each of its images has
    reply: int = -1  # which of its trained turns the last record ends with
    served_with: dict[str, Any] = field(default_factory=dict)  # template arguments that were picked for its last answer
    left_out: set[str] = field(default_factory=set)  # the report counts it under each of these sentences
    adapted: set[str] = field(default_factory=set)

    @property
    def prompt(self) -> Any:
        """A document has none."""
        return self.row.get("prompt_ids", []) if self.is_tokenised else self.row.get("prompt", "")

    @property
    def answers(self) -> list[Any]:
        """One, or the chosen and the rejected one."""
        return [self.row[name] for name in _ANSWERS if name in self.row]

    @property
    def template_kwargs(self) -> dict[str, Any]:
        tools = {"tools": self.row["tools"]} if "tools" in self.row else {}
        return self.row.get("chat_template_kwargs", {}) | tools

    @property
    def is_tokenised(self) -> bool:
        return "prompt_ids" in self.row or "input_ids" in self.row

    @property
    def is_chat(self) -> bool:
        return isinstance(self.row.get("prompt"), list)

    @property
    def has_tools(self) -> bool:
        turns = (turn for side in (self.prompt, *self.answers) for turn in side) if self.is_chat else ()
        return "tools" in self.row or any("tool_calls" in turn for turn in turns)

    @property
    def images(self) -> list[ImageFile]:
        sides = (self.prompt, *self.answers) if self.is_chat else ()
        return [file for side in sides for file in images_in(side)]

    @property
    def prompt_format(self) -> str:
        if self.is_chat:
            return "chat"
        return "question" if self.is_question else "plain"

    def with_sides(self, prompt: Any, answers: list[Any]) -> "Example":
        suffix = "_ids" if self.is_tokenised else ""
        names = ("chosen", "rejected") if len(answers) == 2 else ("completion",)
        sides = {name + suffix: side for name, side in zip(("prompt", *names), (prompt, *answers), strict=False)}
        if prompt == "" and len(answers) == 1:
            sides = {"text": answers[0]}
        others = {name: value for name, value in self.row.items() if name not in ("prompt", "prompt_ids", *_ANSWERS)}
        return replace(self, row=sides | others)

    def replies(self) -> list[str]:
        """The text of each turn of the first answer that is to be trained."""
        if not self.is_chat:
            return self.answers[:1]
        return [turn["content"] for turn in self.answers[0] if is_trained(turn)]

    def batch_key(self) -> int:
        """Return a number that is equal for rows whose tokens open alike, so that batching can put them together.

        `prompt_identity` says which prompts are the same. This must not change: a resumed run needs the same order of
        rows, and the migrations in `recipes.compat.prompts` build on it.
        """
        if self.is_chat:
            turns = [text_with_image_digests(message) for message in self.prompt if message["role"] != "system"]
            text = "\n".join(turns or [answer[0]["content"] for answer in self.answers[:1]])
        else:
            text = str(self.prompt or self.answers[0])
            if len(self.answers) == 2:  # an implicit prompt takes in the words that both answers open with
                text = text.rpartition("Assistant:")[0] or text
        return xxhash.xxh3_64_intdigest(text.strip().encode())
