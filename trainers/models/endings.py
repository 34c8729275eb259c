"""Find out from a chat template which tokens end an answer."""

from __future__ import annotations

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLACEHOLDER = "ZQXplaceholderXQZ"
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError)
QUESTION = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": PLACEHOLDER}


def calling(arguments: dict[str, Any] | str, count: int = 1) -> dict[str, Any]:
    call = {"type": "function", "id": "call00000", "function": {"name": PLACEHOLDER, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def any_of(tokens: Iterable[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def added_tokens(tokenizer: PreTrainedTokenizerBase) -> re.Pattern:
    return any_of(token for token in tokenizer.get_added_vocab() if token.strip())


def turn_ending(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """What the template writes after an answer: up to and with its end token, and what follows that."""
    tail, tokens = _tail(tokenizer, [QUESTION, ANSWER]), added_tokens(tokenizer)
    last = tokens.search(tail)
    if last is None:
        return "", tail
    # Some close the text and then the turn. What only a chat's end gets is no part of that, nor is a next header.
    if not _tail(tokenizer, [QUESTION | {"content": PLACEHOLDER}], prompting=True).endswith(tail):
        in_every_turn = commonprefix([tail, _tail(tokenizer, [QUESTION, ANSWER, QUESTION])])
        while following := tokens.match(in_every_turn, last.end()):
            last = following
    return tail[: last.end()], tail[last.end() :]


def stop_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Where generation must stop: at the end of a turn, at any end that tool calls have instead, and at EOS."""
    tokens = added_tokens(tokenizer)
    stops = tokens.findall(turn_ending(tokenizer)[0])[-1:] if tokenizer.chat_template else []
    if not stops:
        return [tokenizer.eos_token]
    for arguments in ({"a": 1}, '{"a": 1}'):  # some templates take an object, and others its JSON
        tail = _tail(tokenizer, [QUESTION, calling(arguments, count=2)])
        written = tokens.findall(tail)
        if written and stops[0] not in written and written.count(written[-1]) == 1 and tail.endswith(written[-1]):
            stops.append(written[-1])
    return list(dict.fromkeys([*stops, tokenizer.eos_token]))


def end_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer.convert_tokens_to_ids(stop_tokens(tokenizer))


def _tail(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], prompting: bool = False) -> str:
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompting)
    except TEMPLATE_ERRORS:
        return ""
    return text.partition(PLACEHOLDER)[2]
