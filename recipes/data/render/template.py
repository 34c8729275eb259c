"""`ChatTemplate`: render messages with the tokenizer's own chat template, after adapting them to what it accepts.

What a template supports is found by rendering small test chats ("probing"), and never from the model's name. So an
edited or unknown template works like any other.
"""

from __future__ import annotations

import json
import re
from datetime import date
from typing import TYPE_CHECKING, Any

from recipes.data.render.images import with_content_parts
from recipes.data.render.tools import PROBE_ARGUMENT, PROBE_RESULT, ToolSchemas, has_tool_turns, tool_preamble_for
from recipes.data.types import BadRow, Example, Message, images_in
from trainers.models.endings import (
    PLACEHOLDER,
    PROBE_ANSWER,
    PROBE_QUESTION,
    TEMPLATE_ERRORS,
    added_token_regex,
    pattern_for_any_of,
    probe_tool_call,
    stop_tokens,
    turn_ending,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# This entry in `Example.adapted` also tells the tokeniser that the row's text has marks around such special tokens.
SPECIAL_TOKEN_TEXT_REMARK = (
    "a message contains the text of a special token (BOS, EOS or a turn delimiter), which is tokenised as ordinary text"
)
_TOOL_SUPPORT_ADDED = "the chat template has no support for tools, so it is extended to write tools, calls and results"
_SYSTEM_PROMPT_MOVED = (
    "the chat template has no system role, so the system prompt is put at the start of the first user turn"
)
# This matches the names of tokens such as <|endoftext|>, <|begin_of_text|> and <|eom_id|>.
_TEXT_BOUNDARY_TOKEN = re.compile(r"(begin|end).?of.?(text|sentence)|\beo[smt](\b|_)")


def writes_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether any of the tokenizer's chat templates puts the current date into the text."""
    return any("strftime_now" in source for source in _template_sources(tokenizer))


def unused_template_arguments(tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any] | None) -> list[str]:
    """Return the names in `kwargs` that none of the tokenizer's chat templates mentions, and that so have no effect."""
    words_in_templates = set()
    for source in _template_sources(tokenizer):
        words_in_templates.update(re.findall(r"\w+", source))
    return [name for name in kwargs or () if name not in words_in_templates]


class ChatTemplate:
    """Wraps a tokenizer's chat template, with a fixed date and with support for tools added where it is missing."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any], day: str | None) -> None:
        """Probe the template to find out what it supports.

        `kwargs` are the default template arguments, which a row's own override. `day` is the ISO date that the
        template writes in place of today's.
        """
        self.tokenizer = tokenizer
        self.kwargs = kwargs

        # A tokenizer may have several templates, such as a separate one for tools. Both dicts are keyed by the source.
        sources = _template_sources(tokenizer)
        self._sources_with_fixed_date = {source: _with_fixed_date(source, day) for source in sources}
        self._tool_preambles = {source: tool_preamble_for(tokenizer, source) for source in sources}

        ending = turn_ending(tokenizer)
        self.end_of_turn_text = ending.through_end_token  # This ends an answer, such as "<|im_end|>". It may be "".
        self.after_end_token = ending.after_end_token
        self.stops = tuple(stop_tokens(tokenizer))  # Generation stops at any of these tokens.

        chat_with_call = self.probe([PROBE_QUESTION, probe_tool_call({"a": PROBE_ARGUMENT})])
        self._accepts_dict_arguments = PROBE_ARGUMENT in chat_with_call
        self.probe_call = self._adapt_tool_arguments(probe_tool_call({"a": 1}))

        chat_with_system_prompt = self.probe([{"role": "system", "content": PLACEHOLDER}, PROBE_QUESTION])
        self.supports_system_role = PLACEHOLDER in chat_with_system_prompt
        self.delimiter_pattern = pattern_for_any_of(self._find_delimiter_tokens())

    def source(self, tools: ToolSchemas | None = None, has_tool_turns: bool = False) -> str:
        """Return the Jinja source to render a chat with: the model's template, extended if the chat uses tools."""
        original = self.tokenizer.get_chat_template(tools=tools)
        preamble = self._tool_preambles[original] if tools or has_tool_turns else ""
        return preamble + self._sources_with_fixed_date[original]

    def render(self, messages: list[Message], kwargs: dict[str, Any], prompting: bool = False) -> str:
        """Return the messages as text, or raise `BadRow` if the template rejects them.

        `kwargs` are the template's arguments. With `prompting`, the generation prompt is added at the end.
        """
        try:
            source = self.source(kwargs.get("tools"), has_tool_turns(messages))
            return self.tokenizer.apply_chat_template(
                [with_content_parts(message) for message in messages],
                chat_template=source,
                tokenize=False,
                add_generation_prompt=prompting,
                **kwargs,
            )
        except TEMPLATE_ERRORS as error:
            # A message with images has a list as its content, which fails where the template expects a string.
            if images_in(messages) and isinstance(error, TypeError):
                raise BadRow(
                    "the chat template doesn't support an image in one of these messages. Choose another "
                    "--chat_template"
                ) from None
            raise BadRow(
                f"the chat template refuses these messages ({error}). Change the messages, or choose another "
                "--chat_template"
            ) from None

    def probe(self, messages: list[Message], prompting: bool = False, **kwargs: Any) -> str:
        """Render a test chat to see what the template does with it. Return "" if the template rejects the chat."""
        try:
            return self.render(messages, kwargs, prompting)
        except BadRow:
            return ""

    def adapt_to_template(self, example: Example, notes: set[str]) -> Example:
        """Return a copy of a chat in the form that this template accepts, and add remarks for the report to `notes`.

        The copy has all of its template arguments, the defaults and its tools included, in `chat_template_kwargs`.
        """
        from transformers.utils.chat_template_utils import mark_control_tokens

        kwargs = self.kwargs | example.template_kwargs
        if "tools" in kwargs and self._tool_preambles[self.tokenizer.get_chat_template(tools=kwargs["tools"])]:
            notes.add(_TOOL_SUPPORT_ADDED)

        prompt = example.prompt
        if not self.supports_system_role and len(prompt) > 1 and prompt[0]["role"] == "system":
            notes.add(_SYSTEM_PROMPT_MOVED)
            prompt = _merge_system_prompt_into_next_turn(prompt)

        message_lists = []
        for messages in (prompt, *example.answers):
            message_lists.append([self._adapt_tool_arguments(message) for message in messages])

        # If a row's text spells out a token such as <|im_end|>, that must not end a turn. transformers puts marks
        # around such text, so that it can be told from the template's own tokens and tokenised as ordinary text.
        marked_lists, marked_kwargs = mark_control_tokens([message_lists, kwargs], self.delimiter_pattern)
        if marked_lists != message_lists or marked_kwargs != kwargs:
            example.adapted.add(SPECIAL_TOKEN_TEXT_REMARK)

        marked_prompt, *marked_answers = marked_lists
        result = example.with_prompt_and_answers(marked_prompt, marked_answers)
        result.row.pop("tools", None)
        result.row["chat_template_kwargs"] = marked_kwargs
        return result

    def prompt_beginnings(self, example: Example) -> list[str]:
        """Return the beginnings of a chat's rendered prompt that are worth keeping if the prompt must be truncated.

        The first is everything before the text of the first user message. If other messages come before that one, the
        second is everything before the text of the very first message.
        """
        roles = [message["role"] for message in example.prompt]
        first_user_index = roles.index("user") if "user" in roles else 0
        indices = [first_user_index, 0] if first_user_index > 0 else [0]

        beginnings = []
        for index in indices:
            messages = list(example.prompt)
            messages[index] = {"role": roles[index], "content": PLACEHOLDER}
            text = self.render(messages, example.template_kwargs, prompting=True)
            before_message_text, _, _ = text.partition(PLACEHOLDER)
            beginnings.append(before_message_text)
        return beginnings

    def _adapt_tool_arguments(self, message: Message) -> Message:
        """Return the message with its tool calls' arguments as JSON strings, if the template doesn't accept dicts."""
        if self._accepts_dict_arguments or "tool_calls" not in message:
            return message

        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"].get("arguments", {})
            if not isinstance(arguments, str):
                arguments = _to_json(arguments)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    def _find_delimiter_tokens(self) -> set[str]:
        """Return the special tokens that start or end a turn or a text. A row's own text must never produce these.

        Tags for reasoning and tool calls are not included. Rows contain those on purpose, so they stay single tokens.
        """
        added_token_pattern = added_token_regex(self.tokenizer)
        system_message = {"role": "system", "content": "?"}
        delimiters = set()
        for chat in ([PROBE_QUESTION, PROBE_ANSWER, PROBE_QUESTION], [system_message, PROBE_QUESTION]):
            delimiters.update(added_token_pattern.findall(self.probe(chat)))

        # The first token that a tool's result adds to a chat is the one that starts the result's turn.
        chat_with_call = self.probe([PROBE_QUESTION, self.probe_call])
        chat_with_result = self.probe([PROBE_QUESTION, self.probe_call, PROBE_RESULT])
        if chat_with_result.startswith(chat_with_call):
            result_header, _, _ = chat_with_result[len(chat_with_call) :].partition(PROBE_RESULT["content"])
            delimiters.update(added_token_pattern.findall(result_header)[:1])

        delimiters.add(self.tokenizer.bos_token or "")
        delimiters.update(self.stops)
        # Servers often stop at tokens such as <|endoftext|> too, even if the template never writes them.
        delimiters.update(token for token in self.tokenizer.get_added_vocab() if _TEXT_BOUNDARY_TOKEN.search(token))
        return {token for token in delimiters if token and "think" not in token.lower()}


def _template_sources(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the Jinja source of each of the tokenizer's chat templates. It may have none, one or several."""
    template = tokenizer.chat_template or {}
    return list(template.values()) if isinstance(template, dict) else [template]


def _merge_system_prompt_into_next_turn(messages: list[Message]) -> list[Message]:
    system_message, next_message, *others = messages
    content = f"{system_message['content']}\n\n{next_message['content']}"
    return [next_message | {"content": content}, *others]


def _with_fixed_date(source: str, day: str | None) -> str:
    """Return a chat template's source, changed so that `strftime_now` formats the ISO date `day` instead of today.

    transformers doesn't allow passing a function to a template. So a Jinja macro with the same name is put in front,
    which replaces each date code that occurs in the source, such as %Y, with its value on that day.
    """
    if not day or "strftime_now" not in source:
        return source

    filters = ""
    for code in sorted(set(re.findall(r"%-?[a-zA-Z]", source))):
        value = date.fromisoformat(day).strftime(code)
        filters += f" | replace('{code}', {_to_json(value)})"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
