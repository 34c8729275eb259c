"""Read a message's reasoning, and find out how a chat template writes reasoning and turns thinking on and off.

A row may give its reasoning inline or in a field. These two messages mean the same:

    {"role": "assistant", "content": "<think>2 + 3</think>5"}
    {"role": "assistant", "content": "5", "reasoning_content": "2 + 3"}
"""

import re
from typing import Any

from recipes.data.render.template import ChatTemplate
from recipes.data.types import Message
from trainers.models.endings import PROBE_ANSWER, PROBE_QUESTION

_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
# If the prompt has already opened the thinking block, the answer contains only the closing tag.
_INLINE_REASONING_WITHOUT_OPENING_TAG = re.compile(r"((?:(?!<think>).)*?)(?:\n</think>|</think>\n)\s*(.*)", re.DOTALL)
_OPENING_TAG_AT_END = re.compile(r"<([\w:]*(?:think|thought)\w*)>\s*$")
_CHARACTERS_SEARCHED_FOR_OPENING_TAG = 100

_SWITCH_NAMES = ("enable_thinking", "thinking")  # The template arguments that models use to turn thinking on or off.
THINKING_OFF = dict.fromkeys(_SWITCH_NAMES, False)  # A template ignores the argument that it doesn't know.
_PROBE_REASONING = "ZQXthought"  # No template writes this text by itself.
_PROBE_REASONING_FIELD = {"reasoning_content": _PROBE_REASONING}


def reasoning_and_text(message: Message) -> tuple[str, str]:
    """Return a message's reasoning ("" if it has none), and its text without the reasoning.

    The reasoning is taken from the `reasoning_content` field, or else from `<think>` tags in an assistant's text.
    """
    content = message["content"]
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message.get("reasoning_content", "").strip(), content
    if "</think>" not in content:
        return "", content

    match = _INLINE_REASONING.fullmatch(content) or _INLINE_REASONING_WITHOUT_OPENING_TAG.fullmatch(content)
    if not match:
        return "", content
    reasoning, text = match.groups()
    return reasoning.strip(), text


def without_reasoning(message: Message) -> Message:
    """Return a copy of a message with neither a `reasoning_content` field nor an inline thinking block."""
    _, text = reasoning_and_text(message)
    other_fields = {key: value for key, value in message.items() if key != "reasoning_content"}
    return other_fields | {"content": text}


class Thinking:
    """Describes how one chat template handles reasoning. All of it is found by rendering small test chats."""

    def __init__(self, template: ChatTemplate) -> None:
        """Probe the chat template for how it turns thinking on and off, and how it marks reasoning."""
        self._switch_name = _find_thinking_switch(template)

        # These template arguments turn thinking on. They are empty if it is on by default, or if there is no switch.
        self._thinking_on_kwargs: dict[str, Any] = {}
        if self._switch_name and not _thinks_by_default(template):
            self._thinking_on_kwargs = {self._switch_name: True}

        # The template writes these two texts before and after the reasoning.
        self.opening, self.closing = _find_reasoning_delimiters(template, self._thinking_on_kwargs)

        # These turn thinking off. They are needed only if the default prompt opens a thinking block.
        self._thinking_off_kwargs: dict[str, Any] = {}
        if self._switch_name and self.text_to_close_thinking(template.probe([PROBE_QUESTION], prompting=True)):
            self._thinking_off_kwargs = {self._switch_name: False}

        self._needs_reasoning_field = _needs_reasoning_field(template, self._thinking_on_kwargs)

    def move_reasoning_to_field(self, messages: list[Message]) -> list[Message]:
        """Return the messages with inline `<think>` text moved to `reasoning_content`, if the template needs that."""
        if not self._needs_reasoning_field:
            return messages

        converted = []
        for message in messages:
            reasoning, text = reasoning_and_text(message)
            has_thinking_block = text != message["content"]
            if has_thinking_block:
                message = message | {"content": text}
                if reasoning:
                    message["reasoning_content"] = reasoning
            converted.append(message)
        return converted

    def kwargs_for_answer(self, has_reasoning: bool, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the template arguments that turn thinking on for an answer with reasoning, or off for one without.

        The result is empty if the template's default already fits, or if the user has set the switch in `kwargs`.
        """
        if self._switch_name in kwargs:
            return {}
        return self._thinking_on_kwargs if has_reasoning else self._thinking_off_kwargs

    def is_turned_off(self, kwargs: dict[str, Any]) -> bool:
        """Return whether these template arguments explicitly turn thinking off."""
        return self._switch_name in kwargs and not kwargs[self._switch_name]

    def text_to_close_thinking(self, prompt: str) -> str:
        """Return the text that closes the thinking block that is open at the end of the prompt, or "" if none is."""
        opening_tag = _OPENING_TAG_AT_END.search(prompt[-_CHARACTERS_SEARCHED_FOR_OPENING_TAG:])
        if opening_tag:
            tag_name = opening_tag[1]
            return f"\n</{tag_name}>\n\n"
        if self.opening.strip() and prompt.endswith(self.opening):
            return self.closing
        return ""


def _find_thinking_switch(template: ChatTemplate) -> str | None:
    """Return the name of the template argument that turns thinking on and off, or None if the template has none."""
    for name in _SWITCH_NAMES:
        prompt_when_on = template.probe([PROBE_QUESTION], prompting=True, **{name: True})
        prompt_when_off = template.probe([PROBE_QUESTION], prompting=True, **{name: False})
        if prompt_when_on != prompt_when_off:
            return name
    return None


def _thinks_by_default(template: ChatTemplate) -> bool:
    """Return whether, without any arguments, the template writes an answer's reasoning after its usual prompt."""
    prompt = template.probe([PROBE_QUESTION], prompting=True)
    chat = template.probe([PROBE_QUESTION, PROBE_ANSWER | _PROBE_REASONING_FIELD])
    return _PROBE_REASONING in chat and chat.startswith(prompt)


def _find_reasoning_delimiters(template: ChatTemplate, thinking_on_kwargs: dict[str, Any]) -> tuple[str, str]:
    """Return the texts that the template writes before and after reasoning, or `<think>` tags if it doesn't show any.

    Some templates write the reasoning field only before a tool call. So a call is rendered with and without
    reasoning, and the delimiters are taken from the difference.
    """
    prompt = template.probe([PROBE_QUESTION], prompting=True, **thinking_on_kwargs)
    plain_chat = template.probe([PROBE_QUESTION, template.probe_call], **thinking_on_kwargs)
    reasoned_chat = template.probe([PROBE_QUESTION, template.probe_call | _PROBE_REASONING_FIELD], **thinking_on_kwargs)
    call_text = plain_chat[len(prompt) :]

    has_reasoning_before_call = (
        _PROBE_REASONING in reasoned_chat and plain_chat.startswith(prompt) and reasoned_chat.endswith(call_text)
    )
    if not has_reasoning_before_call:
        return "<think>\n", "\n</think>\n\n"

    thinking_block = reasoned_chat[len(prompt) : -len(call_text)]
    opening, _, closing = thinking_block.partition(_PROBE_REASONING)
    return opening, closing


def _needs_reasoning_field(template: ChatTemplate, thinking_on_kwargs: dict[str, Any]) -> bool:
    """Return whether the template reads `reasoning_content`, and renders inline `<think>` text differently from it."""
    inline_answer = PROBE_ANSWER | {"content": f"<think>\n{_PROBE_REASONING}\n</think>\n\n{PROBE_ANSWER['content']}"}
    chat_with_inline_text = template.probe([PROBE_QUESTION, inline_answer], **thinking_on_kwargs)
    chat_with_field = template.probe([PROBE_QUESTION, PROBE_ANSWER | _PROBE_REASONING_FIELD], **thinking_on_kwargs)
    call_with_field = template.probe(
        [PROBE_QUESTION, template.probe_call | _PROBE_REASONING_FIELD], **thinking_on_kwargs
    )

    reads_field = _PROBE_REASONING in chat_with_field or _PROBE_REASONING in call_with_field
    differs_only_in_whitespace = "".join(chat_with_field.split()) == "".join(chat_with_inline_text.split())
    return reads_field and not differs_only_in_whitespace
