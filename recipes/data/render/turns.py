"""Render a chat so that each trained answer follows exactly the prompt that a server would send for it.

Each answer also ends with the token that stops generation. If the chat template leaves earlier turns as they were
written, the whole chat is one sequence. The text in [[ ]] is trained:

    <user> 2 + 3? <assistant> [[5 <end>]] <user> Twice that? <assistant> [[10 <end>]]

If the template rewrites earlier turns, here by dropping their reasoning, no single sequence holds both answers as they
are served, and the chat is split:

    <user> 2 + 3? <assistant> [[<think> Add. </think> 5 <end>]]
    <user> 2 + 3? <assistant> 5 <end> <user> Twice that? <assistant> [[<think> Double. </think> 10 <end>]]
"""

import json
import re
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from recipes.data.render.reasoning import Thinking, reasoning_and_text, without_reasoning
from recipes.data.render.template import ChatTemplate
from recipes.data.render.tokenise import Spans, Text
from recipes.data.types import BadRow, Example, Message, is_trained
from trainers.models.endings import PLACEHOLDER, PROBE_ANSWER, PROBE_QUESTION, added_token_regex

# These are entries for `Example.adapted`, which the data report counts.
KEPT_AS_ONE_SEQUENCE_REMARK = (
    "the chat is kept as one sequence, although this chat template changes earlier turns, so its later answers follow "
    "a different prompt than a server would send"
)
_THINKING_BLOCK_LEFT_EMPTY = (
    "the chat template opens a thinking block, and thinking either can't be turned off or was turned on explicitly. "
    "Answers without reasoning close the block at once, which teaches the model not to think. To keep it thinking, "
    "add reasoning to the answers"
)
_REASONING_INSERTED = "the chat template drops reasoning, so it is inserted as a thinking block before the answer"


class _RenderedAnswer(NamedTuple):
    text: str  # The model writes this, up to and including the end token.
    after_end_token: str  # The template adds this, often a newline.


class _TrainedTurn(NamedTuple):
    """An assistant message that the model is trained on, rendered as if it were the last in its chat."""

    message_index: int
    template_kwargs: dict[str, Any]
    prompt: str  # A server would send this to get the answer.
    answer: str  # It includes the end token.
    after_end_token: str


class TurnRenderer:
    """Renders each trained turn of a chat on its own, and then combines the turns into sequences."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.thinking = Thinking(template)
        self._empty_thinking_block = _text_before_plain_answer(template)
        self._end_tokens = [*template.stops, *_end_token_of_earlier_turns(template)]

    def render_prompt(self, example: Example) -> str:
        """Return a chat's prompt as a server would send it, with the generation prompt at the end."""
        messages = self.thinking.move_reasoning_to_field(example.prompt)
        return self.template.render(messages, example.template_kwargs, prompting=True)

    def render_as_served(self, example: Example) -> list[Text]:
        """Return as few sequences as it takes for each trained turn to follow the prompt that a server would send."""
        messages = self._messages(example, side=0)
        turns = self._render_trained_turns(example, messages, has_reasoning=None)
        return self._group_into_sequences(messages, turns)

    def render_as_one_sequence(self, example: Example, side: int = 0, has_reasoning: bool | None = None) -> Text:
        """Return the prompt and `example.answers[side]` as one sequence, with each trained turn as the model writes it.

        If the template rewrites earlier turns, this differs from what a server would send, and that is recorded in
        `example.adapted`. `has_reasoning` turns thinking on or off for all turns. With None, each turn's own
        reasoning decides.
        """
        messages = self._messages(example, side)
        turns = self._render_trained_turns(example, messages, has_reasoning)
        if not turns:
            return Text(self.render_prompt(example))

        sequences = self._group_into_sequences(messages, turns)
        if len(sequences) == 1:
            return sequences[0]
        example.adapted.add(KEPT_AS_ONE_SEQUENCE_REMARK)
        return self._concatenate_turns(messages, turns)

    # Rendering one turn at a time.

    def _messages(self, example: Example, side: int) -> list[Message]:
        """Return the messages of the prompt and of `example.answers[side]`, with reasoning as the template reads it."""
        return self.thinking.move_reasoning_to_field(example.prompt + example.answers[side])

    def _render_trained_turns(
        self, example: Example, messages: list[Message], has_reasoning: bool | None
    ) -> list[_TrainedTurn]:
        """Render each trained message after the example's prompt, with thinking turned on or off to suit it.

        `has_reasoning` makes that choice for all turns, unless it is None. The template arguments that were chosen for
        the last turn are stored in `example.auto_template_kwargs`.
        """
        turns = []
        for index in range(len(example.prompt), len(messages)):
            if not is_trained(messages[index]):
                continue

            needs_thinking = has_reasoning
            if needs_thinking is None:
                reasoning, _ = reasoning_and_text(messages[index])
                needs_thinking = bool(reasoning)

            thinking_kwargs = self.thinking.kwargs_for_answer(needs_thinking, example.template_kwargs)
            example.auto_template_kwargs = thinking_kwargs
            if thinking_kwargs:
                answers = "answers with reasoning" if needs_thinking else "answers without reasoning"
                example.adapted.add(
                    f"{answers} are trained after the prompt that a server sends when it is given the chat template "
                    f"arguments {json.dumps(thinking_kwargs)}"
                )

            kwargs = example.template_kwargs | thinking_kwargs
            turns.append(self._render_turn(messages, index, kwargs, example.adapted))
        return turns

    def _render_turn(
        self, messages: list[Message], index: int, kwargs: dict[str, Any], adapted: set[str]
    ) -> _TrainedTurn:
        """Render `messages[index]` as the answer to the messages before it. Add remarks for the report to `adapted`."""
        history = messages[:index]
        message = messages[index]
        if self.thinking.is_turned_off(kwargs):
            message = without_reasoning(message)

        prompt = self.template.render(history, kwargs, prompting=True)
        answer = self._render_answer(history, message, prompt, kwargs)

        reasoning, _ = reasoning_and_text(message)
        if reasoning:
            # The reasoning's text may also occur in the answer itself, so the occurrences are counted both ways.
            plain_answer = self._render_answer(history, without_reasoning(message), prompt, kwargs)
            template_drops_reasoning = answer.text.count(reasoning) <= plain_answer.text.count(reasoning)
            if template_drops_reasoning:
                answer = self._insert_reasoning(plain_answer, history, message, prompt, kwargs)
                adapted.add(_REASONING_INSERTED)
        elif self.thinking.text_to_close_thinking(prompt):
            adapted.add(_THINKING_BLOCK_LEFT_EMPTY)
        return _TrainedTurn(index, kwargs, prompt, answer.text, answer.after_end_token)

    def _insert_reasoning(
        self,
        plain_answer: _RenderedAnswer,
        history: list[Message],
        message: Message,
        prompt: str,
        kwargs: dict[str, Any],
    ) -> _RenderedAnswer:
        """Return the answer with the message's reasoning in front, for a chat template that drops reasoning.

        `plain_answer` is the message as it is rendered without its reasoning.
        """
        reasoning, _ = reasoning_and_text(message)
        if self.thinking.text_to_close_thinking(prompt):
            # The prompt has opened a thinking block, and `plain_answer` closes it.
            return _RenderedAnswer(reasoning + plain_answer.text, plain_answer.after_end_token)

        # If the template keeps a thinking block that is part of the message's text, let it position the block.
        block = self.thinking.opening + reasoning + self.thinking.closing
        plain_message = without_reasoning(message)
        message_with_block = plain_message | {"content": block + plain_message["content"]}
        answer = self._render_answer(history, message_with_block, prompt, kwargs)
        if block in answer.text:
            return answer
        return _RenderedAnswer(block + plain_answer.text, plain_answer.after_end_token)

    def _render_answer(
        self, history: list[Message], message: Message, prompt: str, kwargs: dict[str, Any]
    ) -> _RenderedAnswer:
        """Return what the model must write to produce `message`, after `prompt`, which is the rendered `history`.

        The answer closes any thinking block that the prompt opens, and always ends with a token that stops generation.
        """
        template = self.template
        text = self._text_after_prompt(history, message, prompt, kwargs)

        end_of_thinking = self.thinking.text_to_close_thinking(prompt)
        if end_of_thinking.strip() not in text:
            text = end_of_thinking + text

        has_usual_ending = text.endswith(template.end_of_turn_text + template.after_end_token)
        answer = text.removesuffix(template.after_end_token) if has_usual_ending else text
        answer = answer.rstrip()
        if not answer:
            raise BadRow(
                "the chat template writes nothing for one of the assistant's turns. Change the messages, or choose "
                "another --chat_template"
            )

        if answer.endswith(template.stops):
            return _RenderedAnswer(answer, after_end_token=text[len(answer) :])
        # Without an end token, the model would never learn to stop.
        return _RenderedAnswer(answer + self._ending_of_answer(), after_end_token="")

    def _text_after_prompt(self, history: list[Message], message: Message, prompt: str, kwargs: dict[str, Any]) -> str:
        """Return the text that the template adds for `message` after `prompt`, which is the rendered `history`."""
        chat = self.template.render([*history, message], kwargs)
        if chat.startswith(prompt):
            return chat[len(prompt) :]

        # This template changes the prompt once it is answered. So put a placeholder at the end of the prompt's last
        # message, and compare only the text after that.
        *older_messages, last_message = history
        marked_history = [*older_messages, last_message | {"content": last_message["content"] + PLACEHOLDER}]
        _, _, prompt_tail = self.template.render(marked_history, kwargs, prompting=True).rpartition(PLACEHOLDER)
        _, _, chat_tail = self.template.render([*marked_history, message], kwargs).rpartition(PLACEHOLDER)

        # The common start must not end inside a tag, which it could because <think> and </think> both start with "<".
        header = re.sub(r"<[^<>]*$", "", commonprefix([prompt_tail, chat_tail]))
        return chat_tail[len(header) :]

    def _ending_of_answer(self) -> str:
        """Return the text that ends an answer: the template's own end of turn, or EOS if it has none."""
        return self.template.end_of_turn_text or self.template.tokenizer.eos_token

    # Combining turns into sequences.

    def _group_into_sequences(self, messages: list[Message], turns: list[_TrainedTurn]) -> list[Text]:
        """Combine rendered turns into as few sequences as possible, while each turn keeps its exact prompt.

        This works backwards from the last turn. A turn joins the sequence of the turns after it if that sequence
        starts with the turn's prompt and answer. Otherwise the turn gets a new sequence.
        """
        if not turns:
            return []

        *earlier_turns, last_turn = turns
        sequences = [self._sequence_for_last_turn(messages, last_turn)]
        for turn in reversed(earlier_turns):
            following = sequences[0]
            spans = self._find_turn(turn, following.text)
            if spans:
                sequences[0] = Text(following.text, spans + following.spans)
            else:
                sequences.insert(0, _sequence_ending_with(turn))
        return sequences

    def _sequence_for_last_turn(self, messages: list[Message], turn: _TrainedTurn) -> Text:
        """Return the sequence for a chat's last trained turn. It includes any later messages that don't change it."""
        has_later_messages = turn.message_index + 1 < len(messages)
        if has_later_messages:
            full_chat = self.template.render(messages, turn.template_kwargs)
            spans = self._find_turn(turn, full_chat)
            if spans:
                return Text(full_chat, spans)
        return _sequence_ending_with(turn)

    def _find_turn(self, turn: _TrainedTurn, text: str) -> Spans:
        """Return the span of the turn's answer in a longer chat, or [] unless that starts with its prompt and answer.

        One difference is allowed: the longer chat may lack an empty thinking block at the start of the answer.
        """
        start = len(turn.prompt)
        for answer in (turn.answer, turn.answer.removeprefix(self._empty_thinking_block)):
            if text.startswith(answer, start) and text.startswith(turn.prompt):
                return [(start, start + len(answer))]
        return []

    def _concatenate_turns(self, messages: list[Message], turns: list[_TrainedTurn]) -> Text:
        """Return one sequence with all the answers as the model writes them, and the other messages between them."""
        first_turn = turns[0]
        text = first_turn.prompt + first_turn.answer
        spans = [(len(first_turn.prompt), len(text))]
        for previous_turn, turn in pairwise(turns):
            text += self._text_between_answers(messages, previous_turn, turn)
            answer_start = len(text)
            text += turn.answer
            spans.append((answer_start, len(text)))
        return Text(text + turns[-1].after_end_token, spans)

    def _text_between_answers(self, messages: list[Message], previous_turn: _TrainedTurn, turn: _TrainedTurn) -> str:
        """Return the part of a turn's prompt that comes after the answer of the previous trained turn.

        The template may have rewritten that answer in the prompt, so it can't simply be searched for.
        """
        # A placeholder at the start of the next message limits how far the previous answer can reach.
        history = messages[: turn.message_index]
        next_index = previous_turn.message_index + 1
        if next_index < turn.message_index:
            next_message = history[next_index]
            history[next_index] = next_message | {"content": PLACEHOLDER + next_message["content"]}
        prompt = self.template.render(history, turn.template_kwargs, prompting=True)
        head, _, tail = prompt.partition(PLACEHOLDER)
        return head[self._end_of_answer_in(head, previous_turn) :] + tail

    def _end_of_answer_in(self, text: str, turn: _TrainedTurn) -> int:
        """Return the offset at which a turn's answer ends in `text`, a chat that stops before the next message's text.

        The template may have rewritten the answer there, so the latest of several possible ends is taken.
        """
        answer_without_ending = turn.answer.removesuffix(self._ending_of_answer())
        end_of_unchanged_text = len(commonprefix([text, turn.prompt + answer_without_ending]))

        possible_ends = [end_of_unchanged_text]
        possible_ends += [text.rindex(token) + len(token) for token in self._end_tokens if token in text]
        if not self.template.end_of_turn_text:
            # This template writes no end token, so only the token that starts the next turn shows where one ended.
            possible_ends += [match.start() for match in self.template.delimiter_pattern.finditer(text)]
        return max(possible_ends)


def _sequence_ending_with(turn: _TrainedTurn) -> Text:
    """Return a turn's prompt and answer as a sequence in which only that answer is trained."""
    answer_start = len(turn.prompt)
    answer_end = answer_start + len(turn.answer)
    return Text(turn.prompt + turn.answer + turn.after_end_token, [(answer_start, answer_end)])


def _text_before_plain_answer(template: ChatTemplate) -> str:
    """Return what the template writes between the prompt and a last answer that has no reasoning.

    That is an empty thinking block for some reasoning models, and "" for most models.
    """
    prompt = template.probe([PROBE_QUESTION], prompting=True)
    after_prompt = template.probe([PROBE_QUESTION, PROBE_ANSWER]).removeprefix(prompt)
    before_answer, _, _ = after_prompt.partition(PLACEHOLDER)
    return before_answer


def _end_token_of_earlier_turns(template: ChatTemplate) -> list[str]:
    """Return the token that ends an answer when more turns follow it, as a list that is empty if there is none.

    Some templates end the last answer of a chat with a different token.
    """
    if not template.end_of_turn_text:
        return []
    _, _, after_answer = template.probe([PROBE_QUESTION, PROBE_ANSWER, PROBE_QUESTION]).partition(PLACEHOLDER)
    return added_token_regex(template.tokenizer).findall(after_answer)[:1]
