"""Build the arguments that TRL's GRPOTrainer passes to a reward function, for answers that no trainer sampled.

The model wrote `<think>2 + 3</think>5<|im_end|>`:

    completions          [[{"role": "assistant", "content": "<think>2 + 3</think>5"}]]
    completion_ids       [[..., the id of <|im_end|>]]
    parsed_completions   [[{"role": "assistant", "content": "5", "reasoning_content": "2 + 3"}]]

In grpo and rloo the trainer's own `prompts`, `completions` and `completion_ids` are passed on instead.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response
from trl.data_utils import prepare_multimodal_messages

from recipes.data.questions import Question
from recipes.data.render.images import with_content_parts
from recipes.data.render.template import ChatTemplate
from recipes.data.render.tools import with_tool_support
from recipes.data.types import Example, Message, images_in, new_turn
from recipes.inference.answers import Answer
from trainers.models.endings import stop_tokens
from trainers.models.image_files import open_image

Completion = str | list[Message]  # text after a plain prompt, and messages after a chat


class CompletionWriter:
    """Gives an answer the form that it would have in GRPOTrainer. For a served model, the tokenizer is None."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, has_tool_functions: bool = False) -> None:
        self.tokenizer = tokenizer
        self.has_tool_functions = has_tool_functions

    def completion(self, question: Question, answer: Answer) -> Completion:
        """Return the answer's entry in `completions`."""
        if isinstance(question.prompt, str):
            return answer.text if answer.ids is None else self._text(self.completion_ids(question, answer))
        turns = [_as_in_trls_tool_loop(turn) for turn in answer.turns]
        if turns and answer.is_cut and not answer.text:  # The last result left no room for another turn.
            return turns
        return [*turns, self._last_turn(question, answer)]

    def completion_ids(self, question: Question, answer: Answer) -> list[int]:
        """Return all tokens after the prompt, with any tool results and the end token."""
        if self.tokenizer is None:
            return []
        return self._tool_round_ids(question, answer) + self._last_turn_ids(question, answer)

    def _last_turn(self, question: Question, answer: Answer) -> Message:
        """Return the answer's last turn as a message, with tool calls and reasoning apart if TRL would parse them."""
        if answer.ids is None:
            return _served_message(answer)
        ids = self._last_turn_ids(question, answer)
        if self._parser is None:
            return new_turn("assistant", self._text(ids))
        tools = question.tools if self.has_tool_functions else None
        return parse_response(self._parser, ids, prefix=question.prompt_ids, tools=tools)

    def _last_turn_ids(self, question: Question, answer: Answer) -> list[int]:
        """Return the tokens of the answer's last turn, with its end token unless it was truncated."""
        assert self.tokenizer is not None
        ids = self.tokenizer.encode(answer.text, add_special_tokens=False) if answer.ids is None else answer.ids
        if answer.is_cut:
            return list(ids)
        return [*ids, self.tokenizer.convert_tokens_to_ids(self._end_token(question, answer))]

    def _end_token(self, question: Question, answer: Answer) -> str:
        """Return the token that ends such an answer in training. Answers are stored without it."""
        assert self.tokenizer is not None
        if isinstance(question.prompt, str):
            return self.tokenizer.eos_token
        end_of_turn, *others = self._stop_tokens
        ends_of_calls = [token for token in others if token != self.tokenizer.eos_token]
        return ends_of_calls[0] if answer.tool_calls and ends_of_calls else end_of_turn

    def _tool_round_ids(self, question: Question, answer: Answer) -> list[int]:
        """Return the tokens of the calls and results that came before the last turn."""
        if not answer.turns:
            return []
        before = self._prompt_ids(question, [])
        after = self._prompt_ids(question, answer.turns)
        return after[len(commonprefix([before, after])) :]

    def _prompt_ids(self, question: Question, turns: Sequence[Message]) -> list[int]:
        """Return the tokens that prompt the model for its next turn, after the question and these further turns."""
        assert self.tokenizer is not None
        row = {"prompt": [*question.prompt, *turns], "tools": question.tools}
        chat = self._template.adapt_to_template(Example(question.location, row), notes=set())
        text = self._template.render(chat.prompt, chat.template_kwargs, prompting=True)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _text(self, ids: list[int]) -> str:
        """Decode token ids, leaving out special tokens."""
        assert self.tokenizer is not None
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    @cached_property
    def _stop_tokens(self) -> list[str]:
        return stop_tokens(self.tokenizer)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, kwargs={}, day=None)

    @cached_property
    def _parser(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer with which TRL would split answers into content, reasoning and calls, or None if it wouldn't.

        TRL parses answers only if the tokenizer has a schema for them, and adds one itself only to run tools.
        """
        tokenizer = with_tool_support(self.tokenizer) if self.has_tool_functions else self.tokenizer
        can_parse = getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)
        return tokenizer if can_parse else None


def parsed_completion(question: Question, answer: Answer) -> Completion:
    """Return the answer as the built-in scorers see it, with reasoning and tool calls apart from the content."""
    if isinstance(question.prompt, str):
        return answer.content
    return [*answer.turns, answer.message()]


def prompts_of(questions: Sequence[Question]) -> list[Any]:
    """Return the argument `prompts`. If any row has an image, each message is a list of parts, with PIL images."""
    if not any(images_in(question.prompt) for question in questions):
        return [question.prompt for question in questions]
    prompts = []
    for question in questions:
        messages = [with_content_parts(turn, always=True) for turn in question.prompt]  # type: ignore[arg-type]
        images = [open_image(file) for file in images_in(question.prompt)]
        prompts.append(prepare_multimodal_messages(messages, images=images))
    return prompts


def columns_of(questions: Sequence[Question], names: Iterable[str]) -> dict[str, list[Any]]:
    """Return each column as a list, with None for the rows that lack it, as in a `datasets.Dataset`."""
    columns = {name: [question.columns.get(name) for question in questions] for name in names}
    # Training stores its rows as JSON. Passing through JSON here gives every command the same values.
    columns = json.loads(json.dumps(columns, default=str))
    if "images" in columns:
        columns["images"] = list(map(_with_decoded_images, questions, columns["images"]))
    if "image" in columns:
        decoded = map(_with_decoded_images, questions, columns["image"])
        columns["image"] = [_single_item(value) for value in decoded]
    return columns


def _single_item(value: object) -> object:
    """Return the item of a list that has only one, and any other value unchanged."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _with_decoded_images(question: Question, value: Any) -> Any:
    """Return PIL images for a cell that held images' bytes, which reading replaced with their digests."""
    files = {file["digest"]: file for file in images_in(question.prompt)}
    if files and isinstance(value, list) and all(isinstance(item, str) and item in files for item in value):
        return [open_image(files[digest]) for digest in value]
    return value


def _served_message(answer: Answer) -> Message:
    """Return the message as the server sent it: the reasoning is a field only if the server took it out of the text."""
    message = answer.message() | {"content": answer.text}
    if answer.text != answer.content:
        message.pop("reasoning_content", None)
    return message


def _as_in_trls_tool_loop(turn: Message) -> Message:
    """Return the turn without the call ids that were made up for servers, which TRL's loop doesn't have."""
    turn = {key: value for key, value in turn.items() if key != "tool_call_id"}
    if "tool_calls" in turn:
        turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
        for call in turn["tool_calls"]:
            if re.fullmatch(r"call\d{5}", str(call.get("id"))):
                del call["id"]
    return turn
