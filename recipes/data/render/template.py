"""Render messages with the tokenizer's own template, in a form that it takes.

What a template can write is found by trying it, so an edited or unknown one works like any other.
"""

from __future__ import annotations

import json
import re
from datetime import date
from typing import TYPE_CHECKING, Any

from recipes.data.render.images import with_parts
from recipes.data.render.tools import RESULT, has_tool_turns, missing_lines
from recipes.data.types import BadRow, Example, Message, images_in
from trainers.models.endings import (
    ANSWER,
    PLACEHOLDER,
    QUESTION,
    TEMPLATE_ERRORS,
    added_tokens,
    any_of,
    calling,
    stop_tokens,
    turn_ending,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TYPED_MARKERS = "BOS, EOS or turn markers typed in a message are tokenised as ordinary text"
_ENDS_TEXT = re.compile(r"(begin|end).?of.?(text|sentence)|\beo[smt](\b|_)")


def writes_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    return any("strftime_now" in source for source in _sources(tokenizer))


def unread_names(tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any] | None) -> list[str]:
    words = {word for source in _sources(tokenizer) for word in re.findall(r"\w+", source)}
    return [name for name in kwargs or () if name not in words]


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any], day: str | None) -> None:
        """`kwargs` are for rows without their own. `day` stands in for today."""
        self.tokenizer, self.kwargs = tokenizer, kwargs
        self._dated = {
            source: _dated(source, day) if day and "strftime_now" in source else source
            for source in _sources(tokenizer)
        }
        self._tool_lines = {source: missing_lines(tokenizer, source) for source in self._dated}
        self.closing, self.trailer = turn_ending(tokenizer)
        self.stops = tuple(stop_tokens(tokenizer))
        self._takes_objects = "ZQXvalue" in self.probe([QUESTION, calling({"a": "ZQXvalue"})])
        self.call = self._fitted_calls(calling({"a": 1}))
        self.has_system = PLACEHOLDER in self.probe([{"role": "system", "content": PLACEHOLDER}, QUESTION])
        self.markers = any_of(self._turn_markers())

    def source(self, tools: Any = None, has_tool_turns: bool = False) -> str:
        own = self.tokenizer.get_chat_template(tools=tools)
        return (self._tool_lines[own] if tools or has_tool_turns else "") + self._dated[own]

    def render(self, messages: list[Message], kwargs: dict[str, Any], prompting: bool = False) -> str:
        try:
            source = self.source(kwargs.get("tools"), has_tool_turns(messages))
            return self.tokenizer.apply_chat_template(
                list(map(with_parts, messages)),
                chat_template=source,
                tokenize=False,
                add_generation_prompt=prompting,
                **kwargs,
            )
        except TEMPLATE_ERRORS as error:
            if images_in(messages) and isinstance(error, TypeError):
                raise BadRow("the chat template has no place for an image there. Change --chat_template") from None
            raise BadRow(
                f"the chat template refuses these messages ({error}). Change them or --chat_template"
            ) from None

    def probe(self, messages: list[Any], prompting: bool = False, **kwargs: Any) -> str:
        """The rendering, or nothing where the template refuses."""
        try:
            return self.render(messages, kwargs, prompting)
        except BadRow:
            return ""

    def fitted(self, example: Example, notes: set[str]) -> Example:
        """`example` in a form that the template takes."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        kwargs, prompt = self.kwargs | example.template_kwargs, example.prompt
        if "tools" in kwargs and self._tool_lines[self.tokenizer.get_chat_template(tools=kwargs["tools"])]:
            notes.add("the chat template has no place for tools, so it is given one")
        if not self.has_system and len(prompt) > 1 and prompt[0]["role"] == "system":
            notes.add("the chat template has no system role: that text opens the first user turn")
            prompt = [prompt[1] | {"content": f"{prompt[0]['content']}\n\n{prompt[1]['content']}"}, *prompt[2:]]
        typed = [[list(map(self._fitted_calls, messages)) for messages in (prompt, *example.answers)], kwargs]
        marked = mark_control_tokens(typed, self.markers)
        if marked != typed:
            example.adapted.add(TYPED_MARKERS)
        (prompt, *answers), kwargs = marked
        fitted = example.with_sides(prompt, answers)
        fitted.row.pop("tools", None)
        fitted.row["chat_template_kwargs"] = kwargs
        return fitted

    def openings(self, example: Example) -> list[str]:
        """What stands before the first user text, and before the first text of any kind."""
        roles = [message["role"] for message in example.prompt]
        texts = []
        for index in dict.fromkeys([roles.index("user") if "user" in roles else 0, 0]):
            marked = [
                *example.prompt[:index],
                {"role": roles[index], "content": PLACEHOLDER},
                *example.prompt[index + 1 :],
            ]
            texts.append(self.render(marked, example.template_kwargs, True).partition(PLACEHOLDER)[0])
        return texts

    def _fitted_calls(self, message: Message) -> Message:
        if self._takes_objects or "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"].get("arguments", {})
            text = arguments if isinstance(arguments, str) else _json(arguments)
            calls.append(call | {"function": call["function"] | {"arguments": text}})
        return message | {"tool_calls": calls}

    def _turn_markers(self) -> set[str]:
        """The tokens that frame turns. Tags for reasoning and tool calls are typed on purpose, and stay tokens."""
        tokens, system = added_tokens(self.tokenizer), {"role": "system", "content": "?"}
        chats = [[QUESTION, ANSWER, QUESTION], [system, QUESTION]]
        markers = {token for chat in chats for token in tokens.findall(self.probe(chat))}
        called, answered = self.probe([QUESTION, self.call]), self.probe([QUESTION, self.call, RESULT])
        if answered.startswith(called):  # the result's role
            markers.update(tokens.findall(answered[len(called) :].partition(RESULT["content"])[0])[:1])
        markers |= {self.tokenizer.bos_token or "", *self.stops}
        markers.update(filter(_ENDS_TEXT.search, self.tokenizer.get_added_vocab()))  # servers often stop at these too
        return {marker for marker in markers if marker and "think" not in marker.lower()}


def _sources(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    template = tokenizer.chat_template or {}
    return list(template.values()) if isinstance(template, dict) else [template]


def _dated(source: str, day: str) -> str:
    """transformers lets no function be passed to a template, so a macro takes the place of its own."""
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace('{code}', {_json(date.fromisoformat(day).strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
