"""Find out which tokens end an answer, by rendering small test chats with the tokenizer's chat template.

For ChatML, a test answer is rendered as "<|im_start|>assistant\\nZQXplaceholderXQZ<|im_end|>\\n". The text after the
placeholder shows that <|im_end|> ends the answer, and that a newline follows it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Test chats are made of these. No template writes the placeholder by itself, so it is easy to find in the output.
PLACEHOLDER = "ZQXplaceholderXQZ"
PROBE_QUESTION = {"role": "user", "content": "?"}
PROBE_ANSWER = {"role": "assistant", "content": PLACEHOLDER}

# A chat template may raise any of these for a chat that it doesn't support.
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError)
_MATCHES_NOTHING = "(?!)"


class TurnEnding(NamedTuple):
    """The text that a chat template writes after an answer, split after the end token."""

    through_end_token: str  # For ChatML this is "<|im_end|>". It is "" if the template writes no end token.
    after_end_token: str  # For ChatML this is "\n".


def probe_tool_call(arguments: dict[str, Any] | str, count: int = 1) -> dict[str, Any]:
    """Return an assistant message for a test chat, which calls a tool named `PLACEHOLDER`, `count` times."""
    call = {"type": "function", "id": "call00000", "function": {"name": PLACEHOLDER, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def pattern_for_any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a regular expression that matches any of the tokens literally, preferring the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    alternatives = "|".join(re.escape(token) for token in longest_first)
    return re.compile(alternatives or _MATCHES_NOTHING)


def added_token_regex(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    """Return a regular expression that matches the tokenizer's added tokens, except those that are only whitespace."""
    return pattern_for_any_of(token for token in tokenizer.get_added_vocab() if token.strip())


def turn_ending(tokenizer: PreTrainedTokenizerBase) -> TurnEnding:
    """Return what the chat template writes after an answer's text, split after the token that ends the turn."""
    after_answer = _text_after_placeholder(tokenizer, [PROBE_QUESTION, PROBE_ANSWER])
    token_pattern = added_token_regex(tokenizer)
    end_token = token_pattern.search(after_answer)
    if end_token is None:
        return TurnEnding("", after_answer)

    # Some templates write one token to close the text and another to close the turn, so the tokens that directly
    # follow count too. There are two exceptions: the header of a next answer, which some templates always append,
    # and tokens that only the last turn of a chat gets.
    question = PROBE_QUESTION | {"content": PLACEHOLDER}
    after_question = _text_after_placeholder(tokenizer, [question], add_generation_prompt=True)
    includes_next_header = after_question.endswith(after_answer)
    if not includes_next_header:
        after_earlier_answer = _text_after_placeholder(tokenizer, [PROBE_QUESTION, PROBE_ANSWER, PROBE_QUESTION])
        after_every_answer = commonprefix([after_answer, after_earlier_answer])
        while next_token := token_pattern.match(after_every_answer, end_token.end()):
            end_token = next_token

    end = end_token.end()
    return TurnEnding(after_answer[:end], after_answer[end:])


def stop_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the tokens at which generation must stop, without duplicates.

    In order, they are the token that ends a turn, any token that ends a turn of tool calls instead, and EOS.
    """
    if not tokenizer.chat_template:
        return [tokenizer.eos_token]
    token_pattern = added_token_regex(tokenizer)
    ending_tokens = token_pattern.findall(turn_ending(tokenizer).through_end_token)
    if not ending_tokens:
        return [tokenizer.eos_token]

    end_of_turn = ending_tokens[-1]
    stops = [end_of_turn]
    for arguments in ({"a": 1}, '{"a": 1}'):  # Some templates take the arguments as a dict, and others as JSON.
        after_name = _text_after_placeholder(tokenizer, [PROBE_QUESTION, probe_tool_call(arguments, count=2)])
        tokens = token_pattern.findall(after_name)
        if not tokens or end_of_turn in tokens:
            continue
        # There are two calls, so a token that only closes a call occurs twice, and one that ends the turn occurs once.
        last_token = tokens[-1]
        if tokens.count(last_token) == 1 and after_name.endswith(last_token):
            stops.append(last_token)
    return list(dict.fromkeys([*stops, tokenizer.eos_token]))


def end_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of the tokens at which generation must stop."""
    return tokenizer.convert_tokens_to_ids(stop_tokens(tokenizer))


def _text_after_placeholder(
    tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], add_generation_prompt: bool = False
) -> str:
    """Render a test chat, and return the text after the first `PLACEHOLDER`, or "" if the template rejects the chat."""
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
    except TEMPLATE_ERRORS:
        return ""
    _, _, after_placeholder = text.partition(PLACEHOLDER)
    return after_placeholder
