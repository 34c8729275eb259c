"""Render chats with the tokenizer's own template, and find the assistant's turns in the text.

    messages   user: "2 + 3?", assistant: "5"
    text       <|im_start|>user\\n2 + 3?<|im_end|>\\n<|im_start|>assistant\\n5<|im_end|>\\n
    span                                                                  ^^^^^^^^^^^

The turns are found by comparing renderings, so a template needs no generation markers.
"""

import json
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from recipes.data.rows import BadRow, Example, Message
from trainers.models.tokenizer import PLACEHOLDER, turn_ending

_QUESTION = {"role": "user", "content": "?"}
_CALL = {"type": "function", "id": "call00000", "function": {"name": PLACEHOLDER, "arguments": {"a": 1}}}
_TOOL = {"name": PLACEHOLDER, "description": "?", "parameters": {"type": "object", "properties": {}}}


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.closing, self.trailer = turn_ending(tokenizer)
        calling = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        result = {"role": "tool", "tool_call_id": _CALL["id"], "content": "ZQXresult"}
        self._has_calls = self._shows(calling)
        self._has_tools = self._shows([_QUESTION], tools=[{"type": "function", "function": _TOOL}])
        self._has_results = self._shows([*calling, result], "ZQXresult")
        self._has_system = self._shows([{"role": "system", "content": PLACEHOLDER}, _QUESTION])

    def render(self, messages: list[Message], kwargs: dict[str, Any], prompting: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting, **kwargs
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(
                f"the chat template refuses these messages ({error}). Change them or --chat_template"
            ) from None

    def fitted(self, example: Example, notes: set[str]) -> Example:
        """`example` with whatever the template would leave out or refuse written as plain text."""
        kwargs, prompt = example.template_kwargs, example.prompt
        if "tools" in kwargs and not self._has_tools:
            notes.add("the chat template has no place for tools: they are listed as JSON in the system message")
            kwargs = dict(kwargs)
            listing = "Tools:\n" + "\n".join(_json(tool.get("function", tool)) for tool in kwargs.pop("tools"))
            if prompt[0]["role"] == "system":
                listing, prompt = f"{prompt[0]['content']}\n\n{listing}", prompt[1:]
            prompt = [{"role": "system", "content": listing}, *prompt]
        if not self._has_system and len(prompt) > 1 and prompt[0]["role"] == "system":
            notes.add("the chat template has no system role: that text opens the first user turn")
            prompt = [prompt[1] | {"content": f"{prompt[0]['content']}\n\n{prompt[1]['content']}"}, *prompt[2:]]
        prompt, *answers = ([self._fitted(m, notes) for m in messages] for messages in (prompt, *example.answers))
        return Example(example.shape, prompt, answers, kwargs, example.annotations)

    def _fitted(self, message: Message, notes: set[str]) -> Message:
        if "tool_calls" in message and not self._has_calls:
            notes.add("the chat template has no place for tool calls: they are trained as JSON in the assistant's text")
            calls = [_json(call.get("function", call)) for call in message["tool_calls"]]
            return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}
        if message["role"] == "tool" and not self._has_results:
            notes.add("the chat template has no tool role: results are given as user turns")
            return {"role": "user", "content": message["content"]}
        return message

    def answered(self, example: Example, side: int = 0) -> tuple[str, list[tuple[int, int]]]:
        """The whole chat, and the span of each assistant turn of its answer, with that turn's end token."""
        messages, kwargs = example.prompt + example.answers[side], example.template_kwargs
        text = self.render(messages, kwargs)
        spans = [
            self._span(messages, index, text, kwargs)
            for index in range(len(example.prompt), len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
        ]
        if not self.closing and spans and not text[spans[-1][1] :].strip():
            # A template with no end token would never teach the model to stop.
            text = text[: spans[-1][1]] + self.tokenizer.eos_token
            spans[-1] = (spans[-1][0], len(text))
        return text, spans

    def openings(self, example: Example) -> list[str]:
        """What stands before the first user text, and before the first text of any kind."""
        roles = [message["role"] for message in example.prompt]
        texts = []
        for index in dict.fromkeys([roles.index("user") if "user" in roles else 0, 0]):
            marked = _replaced(example.prompt, index, {"role": roles[index], "content": PLACEHOLDER})
            texts.append(self.render(marked, example.template_kwargs, True).partition(PLACEHOLDER)[0])
        return texts

    def _span(self, messages: list[Message], index: int, text: str, kwargs: dict[str, Any]) -> tuple[int, int]:
        before = self.render(messages[:index], kwargs, prompting=True)
        through = text if index == len(messages) - 1 else self.render(messages[: index + 1], kwargs)
        if through.endswith(self.closing + self.trailer):
            through = through.removesuffix(self.trailer)
        through = through.rstrip()
        if text.startswith(through) and through.startswith(before):
            return len(before), len(through)
        # This template writes a turn differently once others follow. Swap the turn out and see what changes.
        swapped = self.render(_replaced(messages, index, {"role": "assistant", "content": PLACEHOLDER}), kwargs)
        head, found, tail = swapped.partition(PLACEHOLDER)
        start = len(before) if text.startswith(before) else len(commonprefix([head, text]))
        stop = len(text) - len(commonprefix([tail[::-1], text[::-1]]))
        if not found or stop <= start:
            raise BadRow("the chat template leaves an assistant turn out. Change the messages or --chat_template")
        return start, stop + len(self.closing) if text.startswith(self.closing, stop) else stop

    def _shows(self, messages: list, expected: str = PLACEHOLDER, **kwargs: Any) -> bool:
        try:
            return expected in self.render(messages, kwargs)
        except BadRow:
            return False


def _replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
