"""A row as the checks see it, and what they say of one."""

import json
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from recipes.toolkit import ListedRow

_ANSWERS = ("completion", "text", "chosen", "rejected", "input_ids", "completion_ids", "chosen_ids", "rejected_ids")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts in which each character counts as a word
# Punctuation is left out, but not signs such as +, - and the ! of !=, which change what is asked.
_PUNCTUATION = ".,!?;:'\"\u2018\u2019\u201c\u201d\u3001\u3002"
_WORD = re.compile(rf"\d+(?:[.,]\d+)*|[^\W{_UNSPACED}]+|!(?=[=\w(])|[^\s{_PUNCTUATION}]")


@dataclass
class Row:
    listed: ListedRow
    context: str  # the system prompt, tools, images and choices
    prompt: str  # a document has none
    answers: tuple[str, ...]  # none, one, or the chosen and the rejected one

    @classmethod
    def of(cls, listed: ListedRow) -> "Row":
        if listed.problem:  # it may have been understood only in part
            return cls(listed, "", json.dumps(listed.columns, ensure_ascii=False, default=str), ())
        row = listed.row
        prompt = row.get("prompt", row.get("prompt_ids", ""))
        sides = [row[name] for name in _ANSWERS if name in row]
        if len(sides) == 1 and _is_chat(sides[0]):  # a chat's answer is what follows the user's last turn
            start = max((index + 1 for index, turn in enumerate(sides[0]) if turn["role"] == "user"), default=0)
            prompt, sides = [*prompt, *sides[0][:start]], [sides[0][start:]]
        turns = prompt if _is_chat(prompt) else []
        systems = [turn for turn in turns if turn["role"] == "system"]
        chat = [turn for side in filter(_is_chat, (prompt, *sides)) for turn in side]
        images = [file["digest"] for turn in chat for file in turn.get("image_files", ())]
        given = [_text(systems), row.get("tools"), images, row.get("choices")]
        context = json.dumps(given, default=str) if any(given) else ""
        asked = [turn for turn in turns if turn not in systems] if turns else prompt
        return cls(listed, context, _text(asked), tuple(map(_text, sides)))

    @property
    def label(self) -> bool | None:
        """A thumbs up or down."""
        return self.listed.row.get("label")

    @cached_property
    def prompt_words(self) -> str:
        """The words by which prompts are found to be nearly the same. `listed.prompt_id` says which are the same."""
        return " ".join(words(self.prompt or self.answers[0]))

    @cached_property
    def plain_answers(self) -> tuple[str, ...]:
        return tuple(" ".join(words(answer)) for answer in self.answers)


class Finding(NamedTuple):
    row: Row
    problem: str
    detail: str
    other: Row | None = None  # the row that it is compared with
    suggestion: str = ""
    weight: float = 0  # among findings of one problem, the heaviest comes first


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold()) or [text.strip()]


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _text(value: Any) -> str:
    """Of text, messages or token ids."""
    if not _is_chat(value):
        return value if isinstance(value, str) else " ".join(map(str, value))
    parts = []
    for turn in value:
        calls = [json.dumps(call["function"], sort_keys=True, default=str) for call in turn.get("tool_calls", ())]
        parts += [turn["content"], *calls]
    return "\n".join(filter(None, parts))
