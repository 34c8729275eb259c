"""`Row`, a row reduced to the texts that the checks compare, and `Finding`, a problem that they see in one."""

import json
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from recipes.audits.own_columns import without_file_content
from recipes.toolkit import ListedRow

# The values of the column `problem` in audit.csv.
UNUSABLE = "unusable"
CONTRADICTION = "contradicting answers"
CONTRADICTING_PAIR = "contradicting pairs"
TYPO = "label typo"
IN_TRAIN = "eval row in train"
UNLIKELY = "unlikely answer"
DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near duplicate"
LENGTH = "explained by length"
MOST_SERIOUS_FIRST = (
    UNUSABLE, CONTRADICTION, CONTRADICTING_PAIR, TYPO, IN_TRAIN, UNLIKELY, DUPLICATE, NEAR_DUPLICATE, LENGTH
)  # fmt: skip

MOST_LABELS = 1000  # With more different answers than this, they are taken for free text.
_ANSWER_FIELDS = (
    "completion", "text", "chosen", "rejected", "input_ids", "completion_ids", "chosen_ids", "rejected_ids"
)  # fmt: skip

_SCRIPTS_WITHOUT_SPACES = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
_PUNCTUATION = ".,!?;:'\"\u2018\u2019\u201c\u201d\u3001\u3002"
_WORD = re.compile(
    r"\d+(?:[.,]\d+)*"  # a number such as 1,000.5
    rf"|[^\W{_SCRIPTS_WITHOUT_SPACES}]+"  # a run of letters
    r"|!(?=[=\w(])"  # the ! of != or !x, which changes what is asked
    rf"|[^\s{_PUNCTUATION}]"  # any other single sign, such as + or a Chinese character
)

# A prompt or an answer in TRL's form: text, a list of messages, or a list of token ids.
Side = str | list[Any]


@dataclass
class Row:
    listed: ListedRow
    context: str  # the system prompt, tools, images and choices as JSON, or "" if the row has none of them
    prompt: str  # "" for a document
    answers: tuple[str, ...]  # none, one, or the chosen and the rejected one

    @classmethod
    def from_listed(cls, listed: ListedRow) -> "Row":
        """Return a listed row as the texts that audits compare: its context, its question and its answers."""
        if listed.problem:  # It may have been understood only in part, so its columns are shown as they were read.
            columns = without_file_content(listed.columns)
            return cls(listed, "", json.dumps(columns, ensure_ascii=False, default=str), ())

        prompt, answers = _prompt_and_answers(listed.row)
        system_turns = []
        question = prompt
        if _is_chat(prompt):
            system_turns = [turn for turn in _turns(prompt) if turn["role"] == "system"]
            question = [turn for turn in _turns(prompt) if turn["role"] != "system"]

        all_turns = [turn for side in (prompt, *answers) for turn in _turns(side)]
        image_digests = [file["digest"] for turn in all_turns for file in turn.get("image_files", ())]
        context_parts = [_as_text(system_turns), listed.row.get("tools"), image_digests, listed.row.get("choices")]
        context = json.dumps(context_parts, default=str) if any(context_parts) else ""
        return cls(listed, context, _as_text(question), tuple(_as_text(answer) for answer in answers))

    @property
    def is_pair(self) -> bool:
        return len(self.answers) == 2

    @property
    def label(self) -> bool | None:
        """Whether the answer is labelled good, or None if the row has no such label."""
        return self.listed.row.get("label")

    @cached_property
    def prompt_words(self) -> str:
        """The prompt, or a document's text, without case and punctuation. Nearly equal prompts are found by it."""
        return " ".join(words(self.prompt or self.answers[0]))

    @cached_property
    def answer_words(self) -> tuple[str, ...]:
        """Each answer without case and punctuation."""
        return tuple(" ".join(words(answer)) for answer in self.answers)


class Finding(NamedTuple):
    row: Row
    problem: str  # one of `MOST_SERIOUS_FIRST`
    detail: str
    other: Row | None = None  # the row that it repeats or contradicts
    suggestion: str = ""  # the answer that was probably meant
    weight: float = 0  # Among findings of the same problem, those with a higher weight are listed first.


def words(text: str) -> list[str]:
    """Split a text into lower-case words, numbers and signs, without punctuation. The result is never empty."""
    normalised = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall(normalised) or [text.strip()]


def answers_are_labels(rows: list[Row]) -> bool:
    """Return whether each row has one answer from a small set, as in classification."""
    distinct_answers = Counter(row.answers for row in rows)
    are_few = len(distinct_answers) <= min(MOST_LABELS, len(rows) / 3)
    return are_few and all(len(answers) == 1 for answers in distinct_answers)


def _prompt_and_answers(row: dict[str, Any]) -> tuple[Side, list[Side]]:
    """Return the prompt and the answers of a row in TRL's form. A chat's answer is all after the user's last turn."""
    prompt = row.get("prompt", row.get("prompt_ids", ""))
    answers = [row[name] for name in _ANSWER_FIELDS if name in row]
    if len(answers) == 1 and _is_chat(answers[0]):
        turns = answers[0]
        answer_start = max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        return [*prompt, *turns[:answer_start]], [turns[answer_start:]]
    return prompt, answers


def _is_chat(side: Side) -> bool:
    return isinstance(side, list) and bool(side) and isinstance(side[0], dict)


def _turns(side: Side) -> list[dict[str, Any]]:
    """Return the messages of a prompt or an answer, or [] if it is text or token ids."""
    return side if isinstance(side, list) and _is_chat(side) else []


def _as_text(side: Side) -> str:
    """Return text as it is, token ids with spaces between them, and messages with their tool calls as JSON."""
    if isinstance(side, str):
        return side
    if not _is_chat(side):
        return " ".join(map(str, side))
    parts = []
    for turn in side:
        parts.append(turn["content"])
        parts += [json.dumps(call["function"], sort_keys=True, default=str) for call in turn.get("tool_calls", ())]
    return "\n".join(part for part in parts if part)
