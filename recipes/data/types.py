"""The types that hold a row of data: `Row` as it was read from a file, and `Example` from there to its tokens.

An `Example` keeps three forms of its row:

    Example.columns   {"question": "2 + 3?", "answer": "5"}                                  as it was read
    Example.row       {"prompt": [{"role": "user", ...}], "completion": [{"role": ...}]}     in TRL's form
    Example.records   [{"input_ids": [...], "labels": [...]}]                                tokenised
"""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from recipes.data.prompt_identity import PromptIdentity
from trainers.models.image_files import ImageFile

# Marks the place of an image in a message's text. The message has one such mark for each of its `image_files`.
IMAGE_PLACEHOLDER = "<image>"
Columns = dict[str, Any]  # the values of one row, by the names of their columns
Message = dict[str, Any]  # one turn of a chat, such as {"role": "user", "content": "Hi"}
Record = dict[str, Any]  # the token columns of one training example, such as {"input_ids": [...], "labels": [...]}

# The columns of `Example.row` that hold an answer's token ids.
ANSWER_ID_COLUMNS = ("completion_ids", "chosen_ids", "rejected_ids")
_ANSWER_COLUMNS = ("completion", "text", "chosen", "rejected", "input_ids", *ANSWER_ID_COLUMNS)
_PROMPT_AND_ANSWER_COLUMNS = ("prompt", "prompt_ids", *_ANSWER_COLUMNS)
_BYTE_ORDER_MARK_AND_ZERO_WIDTH_SPACE = "\ufeff\u200b"


class BadRow(Exception):
    """Raised for a row that can't be parsed. It stops the run, unless the user passed --skip_bad_rows."""


class Dropped(Exception):
    """Raised for a row that is valid but can't be used. The data report counts the row under this message."""


def without_traceback(problem: BadRow | Dropped) -> BadRow | Dropped:
    """Return a copy of a caught exception, without its traceback, to store as an example's `problem`.

    The traceback refers to the frames that were tokenising, and would keep all of their rows in memory.
    """
    return type(problem)(*problem.args)


class Row(NamedTuple):
    """A row as a file reader gives it."""

    location: str  # such as "train.jsonl, line 3"
    # The row's values by column, or the reason why it couldn't be read. It is a `Dropped` if --map has left it out.
    fields: Columns | BadRow | Dropped
    folder: str | None = "."  # The row's relative paths start here. None for a row from the hub.


class Shape(NamedTuple):
    """A set of fields by which a kind of row is recognised, such as `prompt` and `completion`."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


@lru_cache(maxsize=1024)  # It is called several times for each column of each row.
def normalised_column_name(column: str) -> str:
    """Return a column's name in the form in which names are compared: " Final-Answer" becomes "final_answer"."""
    name = column.strip(_BYTE_ORDER_MARK_AND_ZERO_WIDTH_SPACE).strip().lower()
    return re.sub(r"[\s-]+", "_", name)


def new_turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(message: Message) -> bool:
    """Return whether a message is an assistant turn to train on. A `weight` of 0 turns that off, as in OpenAI's API."""
    return message["role"] == "assistant" and message.get("weight") != 0


def images_in(turns: object) -> list[ImageFile]:
    """Return the image files of a list of messages, in order. Anything else, such as a plain-text prompt, has none."""
    if not isinstance(turns, list):
        return []
    return [file for turn in turns for file in turn.get("image_files", ())]


def text_with_image_digests(turn: Message) -> str:
    """Return a message's text followed by its images' digests, so that a hash of the result covers the images too."""
    return turn["content"] + "".join(file["digest"] for file in turn.get("image_files", ()))


@dataclass
class Example:
    """One row of data, with everything that is found out about it between reading and tokenising."""

    location: str  # such as "train.jsonl, line 3"
    # The row in TRL's form. Its prompt and answers are all text, all lists of messages, or all token ids.
    row: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # the row as it was read
    problem: BadRow | Dropped | None = None  # why the row can't be used, or None if it can

    # These fields are set when the row's columns are recognised.

    shape: str = ""  # the columns that hold its prompt and answers, such as "question/answer", for the data report
    # The row's "label" and "margin", if it has them. Each is the cell's raw value and the name of its column.
    annotations: dict[str, tuple[Any, str]] = field(default_factory=dict)
    is_question: bool = False  # The prompt is a question in plain text, so a newline was added before the answer.
    system: str = ""  # the system prompt, from the row or from --system_prompt. It is part of `prompt` too.
    # The row as a chat, and its tool schemas, without what --system_prompt and --tools add to every row.
    source_turns: list[Message] = field(default_factory=list)
    source_tools: list[dict] = field(default_factory=list)
    # Tells which rows have the same prompt. It has no turns if the row couldn't be recognised.
    prompt_identity: PromptIdentity = PromptIdentity(())
    is_labelled_good: bool | None = (
        None  # True if the answer is labelled good, False if bad, and None if it isn't rated.
    )
    has_class_label: bool = False  # The answer is a classifier's label, from the column that --label_column names.
    choices: list[str] = field(default_factory=list)  # the options of a multiple-choice question
    # What scorers compare a model's answer with. If the row has a worked answer and its bare result, this is the
    # result. Otherwise it is the answer that was removed from the row.
    reference: str = ""

    # These fields are set if the model is to write the row's last answer itself, as in GRPO or `evaluate`.

    removed_answer: str = ""  # the text of the row's last answer, which was removed from `row`
    # The tool calls that the removed answer makes. [] means "must not call a tool", and None means "not scored".
    expected_tool_calls: list[dict[str, Any]] | None = None
    # The turns of a chat's answer that come before the removed one are moved to the prompt. This is their number.
    answer_turns_in_prompt: int = 0
    is_earlier_turn: bool = (
        False  # The example was made to prompt for one of those earlier turns, and not for the last.
    )

    # These fields are set when the row is tokenised.

    records: list[Record] = field(default_factory=list)  # Usually one, but a chat may be split into several.
    length: int = 0  # the number of tokens in its longest sequence, before any truncation
    truncation: str | None = None  # how it was truncated, such as "end cut", or None if it wasn't
    image_tokens: list[int] = field(default_factory=list)  # the number of tokens of each of its images
    last_reply_index: int = -1  # the index in `replies()` of the turn that the last record ends with
    # Chat template arguments that were chosen automatically for its last answer, such as {"enable_thinking": False}.
    auto_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # Remarks for the data report, which counts the rows that have each.
    left_out: set[str] = field(default_factory=set)  # the parts of the row that are missing from its tokens
    adapted: set[str] = field(default_factory=set)  # the ways in which the row was changed to fit the chat template

    @property
    def prompt(self) -> Any:
        """The prompt as text, messages or token ids. It is empty for a document."""
        if self.is_tokenised:
            return self.row.get("prompt_ids", [])
        return self.row.get("prompt", "")

    @property
    def answers(self) -> list[Any]:
        """The row's one answer, or a pair's chosen and rejected answers. Each is text, messages or token ids."""
        return [self.row[name] for name in _ANSWER_COLUMNS if name in self.row]

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """The row's own arguments for the chat template, including its tools."""
        tools = {"tools": self.row["tools"]} if "tools" in self.row else {}
        return self.row.get("chat_template_kwargs", {}) | tools

    @property
    def is_tokenised(self) -> bool:
        """Whether the data file gave token ids in place of text."""
        return "prompt_ids" in self.row or "input_ids" in self.row

    @property
    def is_chat(self) -> bool:
        return isinstance(self.row.get("prompt"), list)

    @property
    def has_tools(self) -> bool:
        """Whether the row lists tools, or has a turn that calls one."""
        if "tools" in self.row:
            return True
        if not self.is_chat:
            return False
        return any("tool_calls" in turn for turns in (self.prompt, *self.answers) for turn in turns)

    @property
    def images(self) -> list[ImageFile]:
        """The image files in the prompt, followed by those in the answers."""
        if not self.is_chat:
            return []
        return [file for turns in (self.prompt, *self.answers) for file in images_in(turns)]

    @property
    def prompt_format(self) -> str:
        """How the model is prompted: with the chat template, with a question and a newline, or with plain text."""
        if self.is_chat:
            return "chat"
        if self.is_question:
            return "question"
        return "plain"

    def with_prompt_and_answers(self, prompt: Any, answers: list[Any]) -> "Example":
        """Return a copy of the example whose `row` has this prompt and these answers, and its other columns unchanged.

        Two answers become `chosen` and `rejected`, and one becomes `completion`. With no answers the row is only a
        prompt. One answer with "" as its prompt is a document, and becomes `text`.
        """
        if prompt == "" and len(answers) == 1:
            new_columns = {"text": answers[0]}
        else:
            names = ("prompt", "chosen", "rejected") if len(answers) == 2 else ("prompt", "completion")
            suffix = "_ids" if self.is_tokenised else ""
            new_columns = {name + suffix: value for name, value in zip(names, (prompt, *answers), strict=False)}
        other_columns = {name: value for name, value in self.row.items() if name not in _PROMPT_AND_ANSWER_COLUMNS}
        return replace(self, row=new_columns | other_columns)

    def replies(self) -> list[str]:
        """Return the text of each trained assistant turn in the row's first answer. A plain answer is one reply."""
        if not self.is_chat:
            return self.answers[:1]
        return [turn["content"] for turn in self.answers[0] if is_trained(turn)]

    def batch_key(self) -> int:
        """Return a hash that is equal for rows whose tokens start alike, so that batching can put them together.

        To find out whether two rows have the same prompt, use `prompt_identity` instead. This hash must never change:
        a resumed run needs the same order of rows, and the migrations in `recipes.compat.prompts` build on it.
        """
        if self.is_chat:
            turns = [text_with_image_digests(message) for message in self.prompt if message["role"] != "system"]
            if not turns and self.answers:
                first_answer = self.answers[0]
                turns = [first_answer[0]["content"]]
            text = "\n".join(turns)
        else:
            text = str(self.prompt or self.answers[0])
            if len(self.answers) == 2:
                # If a pair is two transcripts, its prompt is all that they start with. That includes any first words
                # that both last answers share, which differ from pair to pair.
                before_last_answer, _, _ = text.rpartition("Assistant:")
                text = before_last_answer or text
        return xxhash.xxh3_64_intdigest(text.strip().encode())
