"""Decide which rows have the same prompt. Every command asks this module, so they all agree.

A row's prompt is all that the row itself shows the model, up to the user's last turn:

    system      Be brief.             part of the prompt, as are the row's tools, images and choices
    user        Hi                    the chat's first prompt ends here
    assistant   Hello!
    user        Where is my card?     the row's prompt ends here
    assistant   It is on its way.

What a setting adds to every row is left out: `--system_prompt`, `--tools`, the chat template, and the words that
`--prompt_template` puts around the columns. So a row has one identity in every recipe, with any model.
"""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import xxhash

# Stored files hold these hashes, so neither the seed nor what is hashed may change without a migration.
_SEED = 1
_IGNORED_AFTER_A_WORD = ".,?"


class Turn(NamedTuple):
    role: str
    text: str
    attachments: str = ""  # its tool calls, and the digests of its images

    @classmethod
    def of_message(cls, message: dict[str, Any]) -> "Turn":
        calls = [call["function"] for call in message.get("tool_calls", ())]
        images = [file["digest"] for file in message.get("image_files", ())]
        attachments = _as_json([calls, images]) if calls or images else ""
        return cls(message["role"], message["content"], attachments)


@dataclass(frozen=True)
class PromptIdentity:
    turns: tuple[Turn, ...]  # without the system turn. A document is one turn of the user's
    system: str = ""
    tools: Sequence[dict[str, Any]] = ()
    choices: Sequence[str] = ()
    filled_template: str | None = None  # the last turn as `--prompt_template` writes it

    @property
    def id(self) -> int:
        """A 64-bit number that is equal for rows with the same prompt."""
        return self.ids_by_turn[-1]

    @property
    def earlier_ids(self) -> list[int]:
        """The ids of a chat's earlier prompts: one for the chat up to each user turn before the last."""
        return self.ids_by_turn[:-1]

    @cached_property
    def ids_by_turn(self) -> list[int]:
        running_hash = xxhash.xxh3_64(seed=_SEED)
        if self._has_context:
            choices = sorted(map(comparable, self.choices))
            running_hash.update(_as_json([comparable(self.system), self.tools, choices]).encode())
        ids = []
        for turn in self.turns:
            running_hash.update(f"\0{turn.role}\0{comparable(turn.text)}\0{turn.attachments}".encode())
            if turn.role == "user":
                ids.append(running_hash.intdigest())
        # A chat in which the user says nothing can only be told apart by all of its turns.
        return ids or [running_hash.intdigest()]

    def without_context(self) -> "PromptIdentity":
        """Return the prompt of a row that has the same turns, and no system prompt, tools or choices."""
        return PromptIdentity(self.turns) if self._has_context else self

    @property
    def _has_context(self) -> bool:
        return bool(self.system.strip() or self.tools or self.choices)

    def wordings(self) -> list["PromptIdentity"]:
        """Return this prompt, and with a template also that of a row which has the filled template as its text."""
        if self.filled_template is None:
            return [self]
        last_turn = self.turns[-1]._replace(text=self.filled_template)
        return [self, replace(self, turns=(*self.turns[:-1], last_turn), filled_template=None)]

    def fingerprints(self) -> list[int]:
        """Return the ids of all prompts that a model has seen once it is trained on the row."""
        return [prompt_id for wording in self.wordings() for prompt_id in wording.ids_by_turn]


def comparable(text: str) -> str:
    """Return the text without its case, its spacing, and any full stop, comma or question mark that ends a word."""
    words = unicodedata.normalize("NFC", text).casefold().split()
    spaced = " ".join(words) + " "
    for mark in _IGNORED_AFTER_A_WORD:
        spaced = spaced.replace(f"{mark} ", " ")
    return spaced.rstrip()


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
