"""Decide which rows have the same prompt. Every command uses this module, so they all agree.

A row's prompt is everything that the row itself shows the model, up to the user's last turn:

    system      Be brief.             part of the prompt, as are the row's tools, images and choices
    user        Hi                    the chat's first prompt ends here
    assistant   Hello!
    user        Where is my card?     the row's prompt ends here
    assistant   It is on its way.

What a setting adds to every row doesn't count: `--system_prompt`, `--tools`, the chat template, and the words that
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
_PUNCTUATION_IGNORED_AFTER_A_WORD = ".,?"


class Turn(NamedTuple):
    """The parts of a chat message that count when prompts are compared."""

    role: str
    text: str
    attachments: str = ""  # the message's tool calls and the digests of its images, as JSON

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Turn":
        """Return a message as a turn, without what may vary between copies of it: call ids and image paths."""
        calls = [call["function"] for call in message.get("tool_calls", ())]
        image_digests = [file["digest"] for file in message.get("image_files", ())]
        attachments = _as_json([calls, image_digests]) if calls or image_digests else ""
        return cls(message["role"], message["content"], attachments)


@dataclass(frozen=True)
class PromptIdentity:
    """A row's prompt, in the form in which prompts are compared. Two rows have the same prompt if their `id` is equal.

    The system prompt, the tools and the choices are together called the prompt's context.
    """

    turns: tuple[Turn, ...]  # all but the system turn. A document counts as a single user turn.
    system: str = ""
    tools: Sequence[dict[str, Any]] = ()
    choices: Sequence[str] = ()
    # With --prompt_template, the last of `turns` has only the row's own values. This is that turn's complete text.
    filled_template: str | None = None

    @property
    def id(self) -> int:
        """A 64-bit hash that is equal for rows with the same prompt."""
        return self.ids_by_turn[-1]

    @property
    def earlier_ids(self) -> list[int]:
        """The hashes of a chat's earlier prompts: one for the chat up to each user turn before the last."""
        return self.ids_by_turn[:-1]

    @cached_property
    def ids_by_turn(self) -> list[int]:
        """One 64-bit hash for each user turn. It covers the context, and the chat up to and including that turn."""
        running_hash = xxhash.xxh3_64(seed=_SEED)
        if self._has_context:
            choices = sorted(map(comparable_text, self.choices))
            running_hash.update(_as_json([comparable_text(self.system), self.tools, choices]).encode())

        ids = []
        for turn in self.turns:
            running_hash.update(f"\0{turn.role}\0{comparable_text(turn.text)}\0{turn.attachments}".encode())
            if turn.role == "user":
                ids.append(running_hash.intdigest())
        # A chat without a user turn gets one hash, which covers all of its turns.
        return ids or [running_hash.intdigest()]

    def without_context(self) -> "PromptIdentity":
        """Return a prompt with the same turns, but with no system prompt, tools or choices."""
        if not self._has_context:
            return self
        return PromptIdentity(self.turns)

    @property
    def _has_context(self) -> bool:
        """Whether the prompt comes with a system prompt, tools or choices."""
        return bool(self.system.strip() or self.tools or self.choices)

    def wordings(self) -> list["PromptIdentity"]:
        """Return the ways in which a data file could hold this prompt.

        The first is the prompt itself. With --prompt_template there is a second, whose last turn is the filled-in
        template, since another file may have that text written out.
        """
        if self.filled_template is None:
            return [self]
        written_out_turn = self.turns[-1]._replace(text=self.filled_template)
        written_out = replace(self, turns=(*self.turns[:-1], written_out_turn), filled_template=None)
        return [self, written_out]

    def fingerprints(self) -> list[int]:
        """Return the hashes of all prompts that a model has seen once it is trained on the row, earlier turns too."""
        return [prompt_id for wording in self.wordings() for prompt_id in wording.ids_by_turn]


def comparable_text(text: str) -> str:
    """Return text in the form in which prompts are compared: "Hi,  THERE?" becomes "hi there".

    Case, the amount of whitespace, and a full stop, comma or question mark at the end of a word make no difference.
    """
    words = unicodedata.normalize("NFC", text).casefold().split()
    spaced = " ".join(words) + " "  # Every word is followed by a space, the last one too.
    for mark in _PUNCTUATION_IGNORED_AFTER_A_WORD:
        spaced = spaced.replace(f"{mark} ", " ")
    return spaced.rstrip()


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
