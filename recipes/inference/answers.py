"""Take what a model wrote apart, once, for all that scores, shows or saves it.

<think>2 + 3</think>5      reasoning "2 + 3", content "5"
<think>Try 7 or            reasoning "Try 7 or", and no content: it never came to an answer
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response

from recipes.data.questions import Question
from recipes.data.render.reasoning import Thinking, reasoning_and_text
from recipes.data.render.template import ChatTemplate
from recipes.data.render.tools import call_opening, with_tool_support
from recipes.data.types import Message, new_turn
from trainers.models.endings import PLACEHOLDER, PROBE_ANSWER, PROBE_QUESTION, end_token_ids

_PROMPT_END = 40  # tokens, which hold all that a template writes before an answer


class Answer(NamedTuple):
    text: str  # as it was written
    content: str
    reasoning: str | None = None  # empty where a thinking block holds nothing
    tool_calls: Sequence[dict[str, Any]] = ()
    is_cut: bool = False
    ids: list[int] | None = None  # as it was sampled, which tokenising the text may not give
    has_unreadable_call: bool = False
    turns: Sequence[Message] = ()  # its calls and their results before this turn, where tools were run
    missing: str = ""  # why a server gave no answer. Such an answer is empty, and must not be scored or trained on

    @classmethod
    def from_text(cls, text: str, is_cut: bool = False) -> "Answer":
        """By `<think>` tags, which a model may write under any template."""
        reasoning, content = reasoning_and_text(new_turn("assistant", text))
        if content == text and text.lstrip().startswith("<think>"):
            reasoning, content = text.partition("<think>")[2].strip(), ""
        return cls(text, content, None if content == text else reasoning, is_cut=is_cut)

    def message(self) -> Message:
        parts = {"reasoning_content": self.reasoning, "tool_calls": list(self.tool_calls)}
        return new_turn("assistant", self.content) | {name: value for name, value in parts.items() if value}

    def tagged(self) -> str:
        """With its reasoning in `<think>` tags, whatever its model writes."""
        if self.reasoning is None or self.text.lstrip().startswith("<think>"):
            return self.content if self.reasoning is None else self.text
        return f"<think>\n{self.reasoning}" + (f"\n</think>\n\n{self.content}" if self.content else "")

    def to_json(self) -> dict[str, Any]:
        """For a row of results."""
        parts = {"reasoning": self.reasoning, "tool_calls": openai_calls(self.tool_calls), "cut": self.is_cut}
        parts |= {"unreadable_call": self.has_unreadable_call, "turns": list(self.turns), "missing": self.missing}
        return {"answer": self.content} | {name: value for name, value in parts.items() if value}


def openai_calls(calls: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each has an id, and its arguments as JSON text."""
    written = []
    for number, call in enumerate(calls):
        arguments = call["function"].get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        written.append({"id": f"call{number:05}"} | call | {"function": call["function"] | {"arguments": text}})
    return written


def with_calls(answer: Answer, calls: Sequence[dict[str, Any]], opening: str = "<tool_call>") -> Answer:
    """`opening` is what shows that an answer without any calls was meant as one."""
    if all(_is_whole(call.get("function")) for call in calls):
        return answer._replace(tool_calls=calls, has_unreadable_call=bool(opening) and opening in answer.content)
    return answer._replace(content=answer.content or json.dumps(calls), has_unreadable_call=True)


def _is_whole(function: Any) -> bool:
    """Half of a character, which JSON can spell, can be neither tokenised nor saved."""
    is_call = isinstance(function, dict) and function.get("name") and isinstance(function.get("arguments"), dict)
    return bool(is_call) and not re.search("[\ud800-\udfff]", json.dumps(function, ensure_ascii=False))


class AnswerReader:
    """Reasoning is found as training frames it, and tool calls by transformers' response parser."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._parser, self.call_opening = tokenizer, None, ""
        self._thinking, self._header, self._footer = None, "", ""
        if tokenizer.chat_template:
            template = ChatTemplate(tokenizer, {}, None)
            self._thinking = Thinking(template)
            asked, answered = template.probe([PROBE_QUESTION], True), template.probe([PROBE_QUESTION, PROBE_ANSWER])
            if answered.startswith(asked):  # some announce the final answer, as a channel
                self._header = answered[len(asked) :].partition(PLACEHOLDER)[0]
            self._footer = template.end_of_turn_text.removesuffix(template.stops[0])
            parser = with_tool_support(tokenizer)
            self._parser, self.call_opening = parser if parser.response_template else None, call_opening(parser)

    def read(self, question: Question, ids: list[int], is_cut: bool) -> Answer:
        """`ids` are without the end token."""
        text, prompt_ids = self.tokenizer.decode(ids), question.prompt_ids
        if isinstance(question.prompt, str):  # no template framed it, though the user may have opened a block
            opening = "<think>" if question.prompt.rstrip().endswith("<think>") else ""
            return Answer.from_text(opening + text, is_cut)._replace(text=text, ids=ids)
        answer = self._apart(self.tokenizer.decode(prompt_ids[-_PROMPT_END:]), text)._replace(is_cut=is_cut, ids=ids)
        if answer.content and not is_cut and self._parser:
            for end in end_token_ids(self.tokenizer):  # calls may have an end of their own
                parsed = parse_response(self._parser, [*ids, end], prefix=prompt_ids, tools=question.tools)
                if parsed.get("tool_calls"):
                    called = with_calls(answer._replace(content=parsed["content"].strip()), parsed["tool_calls"], "")
                    return called if called.tool_calls else called._replace(content=answer.content)
        return with_calls(answer, (), self.call_opening if question.tools or question.calls else "")

    def _apart(self, prompt: str, text: str) -> Answer:
        if not self._thinking:
            return Answer.from_text(text)
        opening, closing = self._thinking.opening.strip(), self._thinking.text_to_close_thinking(prompt).strip()
        if closing or (opening and text.lstrip().startswith(opening)):
            inside = text.lstrip().removeprefix(opening)
            reasoning, _, content = inside.partition(closing or self._thinking.closing.strip())
            return Answer(text, self._unframed(content.lstrip()), reasoning.strip())
        return Answer.from_text(self._unframed(text))._replace(text=text)

    def _unframed(self, text: str) -> str:
        header = self._header if text.startswith(self._header) else self._header.lstrip()
        return text.removeprefix(header).removesuffix(self._footer)
