"""`Answer`: what a model replied, taken apart once for everything that scores, shows or saves it.

<think>2 + 3</think>5      reasoning "2 + 3", content "5"
<think>Try 7 or            reasoning "Try 7 or", and no content, since the model never came to an answer
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from recipes.data.render.reasoning import reasoning_and_text
from recipes.data.types import Message, new_turn

ToolCall = dict[str, Any]  # such as {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int


class Choice(NamedTuple):
    """What is known about an answer that was chosen among labels, or among a question's own choices."""

    probability: float | None = None  # among the choices. None if a server gave none.
    unsure_label: str = ""  # the likeliest label, if its probability is too low for it to be the answer
    best_per_character: str | None = None  # the likeliest choice for its length, as in lm-eval's acc_norm
    reference_log_prob: float | None = None  # that of the right choice, among the choices


class Answer(NamedTuple):
    text: str  # as it was written
    content: str  # the text without its reasoning and tool calls
    reasoning: str | None = None  # This is "" if a thinking block holds nothing, and None if there is no such block.
    tool_calls: Sequence[ToolCall] = ()
    is_cut: bool = False  # The length limit truncated it.
    ids: list[int] | None = None  # the tokens as they were sampled, which tokenising the text may not give
    has_unreadable_call: bool = False
    turns: Sequence[Message] = ()  # the calls and their results that came before this turn, if tools were run
    # Why the row has no answer, or "". Such an answer is empty, and must not be scored or trained on.
    missing: str = ""
    choice: Choice | None = None  # None for free text
    usage: Usage | None = None  # None if a server reported none

    @classmethod
    def from_text(cls, text: str, is_cut: bool = False) -> "Answer":
        """Take a text apart by its `<think>` tags, which a model may write under any chat template."""
        reasoning, content = reasoning_and_text(new_turn("assistant", text))
        if content != text:
            return cls(text, content, reasoning, is_cut=is_cut)
        is_still_thinking = text.lstrip().startswith("<think>")
        if is_still_thinking:
            _, _, reasoning = text.partition("<think>")
            return cls(text, "", reasoning.strip(), is_cut=is_cut)
        return cls(text, text, is_cut=is_cut)

    @classmethod
    def none(cls, reason: str) -> "Answer":
        """Return the stand-in for an answer that a row didn't get."""
        return cls("", "", missing=reason)

    def message(self) -> Message:
        """Return the answer as a turn for a chat template, in which a tool call's arguments are a dict."""
        turn = new_turn("assistant", self.content)
        if self.reasoning:
            turn["reasoning_content"] = self.reasoning
        if self.tool_calls:
            turn["tool_calls"] = list(self.tool_calls)
        return turn

    def openai_message(self, earlier_calls: int = 0) -> Message:
        """Return the answer as OpenAI's API would, and a label with its `probability`.

        `earlier_calls` is the number of tool calls in the chat so far. The new calls' ids are numbered from there.
        """
        message = self.message() | self._choice_fields()
        if self.tool_calls:
            message["tool_calls"] = openai_calls(self.tool_calls, earlier_calls)
            message["content"] = self.content or None
        return message

    def tagged(self) -> str:
        """Return the text with any reasoning in `<think>` tags, whichever tags its model writes."""
        if self.reasoning is None:
            return self.content
        if self.text.lstrip().startswith("<think>"):
            return self.text
        if not self.content:
            return f"<think>\n{self.reasoning}"
        return f"<think>\n{self.reasoning}\n</think>\n\n{self.content}"

    def to_json(self) -> dict[str, Any]:
        """Return the fields of a result: "answer", and those of the others that apply."""
        optional_fields = {
            "reasoning": self.reasoning,
            "tool_calls": openai_calls(self.tool_calls),
            "cut": self.is_cut,
            "unreadable_call": self.has_unreadable_call,
            "turns": list(self.turns),
            "missing": self.missing,
        }
        present = {name: value for name, value in optional_fields.items() if value}
        return {"answer": self.content} | self._choice_fields() | present

    def _choice_fields(self) -> dict[str, Any]:
        if self.choice is None:
            return {}
        fields: dict[str, Any] = {"probability": self.choice.probability}
        if self.choice.unsure_label:
            fields["unsure_label"] = self.choice.unsure_label
        return fields


def openai_calls(calls: Sequence[ToolCall], first_number: int = 0) -> list[ToolCall]:
    """Return tool calls as OpenAI's API writes them: each has an id, and its arguments as JSON text."""
    written = []
    for number, call in enumerate(calls, first_number):
        arguments = call["function"].get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = call["function"] | {"arguments": arguments}
        written.append({"id": f"call{number:05}"} | call | {"function": function})
    return written


def with_calls(answer: Answer, calls: Sequence[ToolCall], opening: str = "<tool_call>") -> Answer:
    """Return the answer with these tool calls, or marked as having an unreadable call if any of them is incomplete.

    `opening` is the text that starts a call. If it is still in the content, a further call couldn't be parsed.
    """
    if not all(_is_complete(call.get("function")) for call in calls):
        return answer._replace(content=answer.content or json.dumps(calls), has_unreadable_call=True)
    has_unparsed_call = bool(opening) and opening in answer.content
    return answer._replace(tool_calls=calls, has_unreadable_call=has_unparsed_call)


def _is_complete(function: object) -> bool:
    """Return whether a call's function has a name, and arguments that are a valid object."""
    if not (isinstance(function, dict) and function.get("name") and isinstance(function.get("arguments"), dict)):
        return False
    # JSON can spell half of a character, which can be neither tokenised nor saved.
    return not _LONE_SURROGATE.search(json.dumps(function, ensure_ascii=False))
