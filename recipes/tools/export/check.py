"""Compare a server with transformers: the prompt's tokens, the greedy answer, where it stops, and its tool calls.

    sft-f16.gguf in llama-server, against transformers on 4 prompts
      prompt tokens   the same on 4
      greedy answer   the same on 4
      stop            at the trained end token

A different prompt or a wrong stop fails the export. A different answer is only reported, because rounding can change
which of two almost equally likely tokens is chosen.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

from PIL import Image
from transformers import PreTrainedTokenizerBase

from recipes.data.questions import Question
from recipes.data.types import Message, new_turn
from recipes.inference.answer_reader import AnswerReader
from recipes.inference.local import LocalModel
from recipes.tools.export.servers import Client, Reply
from trainers.generation import generate_ids
from trainers.models.endings import added_token_regex
from trainers.models.portable import JsonObject
from trainers.runtime.console import gist, say
from trainers.runtime.errors import RunFailure

# The second prompt has what tokenizers tend to disagree on: accents, digits, an emoji, quotes and runs of whitespace.
_BUILT_IN_PROMPTS = ("What is 17 + 25?", 'My café\'s order #20341 came twice 😀\n\n  Who pays for the "second" one?')
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city."}}, "required": ["city"]}
_BUILT_IN_TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": _CITY}}
    for name, description in (("get_weather", "Get the weather in a city."), ("get_time", "Get the time in a city."))
]
_REMEDY = "Nothing was written. To export the model anyway, pass --check false."
_MAX_CALL_TOKENS = 160
_MAX_QUOTED_ANSWERS = 2
_IMAGE_SIZE = (256, 64)  # A wide, low image is cut into few tiles, so it is quick to encode.


@dataclass(frozen=True)
class Case:
    """A chat to send to the server, with the prompt and the greedy answer that transformers gives for it."""

    chat: list[Message]
    prompt_ids: list[int]
    answer: str
    stopped: bool  # True means that an end token ended the answer, and False that the length limit did.
    tools: list[dict] | None = None
    calls: Sequence[JsonObject] = ()


class _Result(NamedTuple):
    """A case, and the server's reply to it."""

    case: Case
    reply: Reply

    @property
    def has_same_prompt(self) -> bool:
        expected_ids = self.case.prompt_ids
        return self.reply.prompt_ids == expected_ids and self.reply.prompt_length == len(expected_ids)

    @property
    def has_same_answer(self) -> bool:
        # A truncated answer may end in half a character, which is decoded as U+FFFD.
        expected = self.case.answer.strip().rstrip("\ufffd")
        served = self.reply.answer.strip().rstrip("\ufffd")
        # If the prompt opens a thinking block, llama-server repeats that opening in its answer.
        repeats_thinking = bool(expected) and served.startswith("<think>") and served.endswith(expected)
        return (served == expected or repeats_thinking) and self.case.stopped == self.reply.stopped


class _StopVerdict(NamedTuple):
    is_wrong: bool
    description: str


def expected_cases(model: LocalModel, own_prompts: list[str]) -> list[Case]:
    """Return a case for each of the user's prompts and the built-in ones.

    The first prompt is used twice more: with another system prompt, and after an earlier exchange.
    """
    chats = [[new_turn("user", text)] for text in (*own_prompts, *_BUILT_IN_PROMPTS)]
    first_chat = chats[0]
    chats.append([new_turn("system", "Answer briefly."), *first_chat])
    chats.append([new_turn("user", "Hello"), new_turn("assistant", "Hello!"), *first_chat])

    prompts = [model.prompt_ids(chat) for chat in chats]
    answers = generate_ids(model.model, model.tokenizer, prompts, model.args.max_new_tokens, 1)
    cases = []
    for chat, prompt_ids, (answer_ids, is_truncated) in zip(chats, prompts, answers, strict=True):
        cases.append(Case(chat, prompt_ids, model.tokenizer.decode(answer_ids), stopped=not is_truncated))
    return cases


def expected_tool_cases(model: LocalModel, own_prompts: list[str], own_tools: list[dict]) -> list[Case]:
    """Return cases with tools: a question, the same after a call and its result, and the user's prompts and tools."""
    question = new_turn("user", "What is the weather in Lisbon?")
    function = {"name": "get_weather", "arguments": {"city": "Lisbon"}}
    call = new_turn("assistant", "") | {"tool_calls": [{"type": "function", "id": "call00000", "function": function}]}
    result = new_turn("tool", "21 C") | {"tool_call_id": "call00000"}

    cases = [_tool_case(model, chat, _BUILT_IN_TOOLS) for chat in ([question], [question, call, result])]
    if own_tools:
        cases += [_tool_case(model, [new_turn("user", text)], own_tools) for text in own_prompts]
    return cases


def check(client: Client, cases: list[Case], model: LocalModel, title: str, is_quantized: bool) -> None:
    """Send the cases to a server and print how it compares. Raise `RunFailure` if it serves the model wrongly."""
    results = [_Result(case, client.ask(case.chat, model.args.max_new_tokens)) for case in cases if not case.tools]
    wrong_prompts = [result for result in results if not result.has_same_prompt]
    different_answers = [result for result in results if not result.has_same_answer]
    stop = _judge_stop(results, is_quantized)

    say(f"{title}, against transformers on {len(results)} prompts")
    say(f"  prompt tokens   the same on {len(results) - len(wrong_prompts)}")
    say(f"  greedy answer   the same on {len(results) - len(different_answers)}")
    for case, reply in different_answers[:_MAX_QUOTED_ANSWERS]:
        say(f"                  to {gist(case.chat, 40)!r}: {gist(reply.answer, 60)!r}, not {gist(case.answer, 60)!r}")
    say(f"  stop            {stop.description}")

    if wrong_prompts:
        raise _wrong_prompt_failure(wrong_prompts[0], model.tokenizer)
    for result in different_answers:
        _fail_if_added_token_is_lost(result, model.tokenizer)
    if stop.is_wrong:
        raise RunFailure(f"The server doesn't stop where the model was trained to. {_REMEDY}")

    tool_cases = [case for case in cases if case.tools]
    if tool_cases:
        _check_tools(client, tool_cases, model.tokenizer)


def check_image(client: Client) -> None:
    """Send the server an image, and print how many tokens it takes. Raise `RunFailure` if it doesn't reach the model.

    The tokens are not compared with those of transformers, because llama.cpp resizes and tiles images in its own way.
    """
    png = io.BytesIO()
    Image.new("RGB", _IMAGE_SIZE, "red").save(png, "png")
    question = "What colour is this?"
    image_length = client.prompt_length(question, png.getvalue()) - client.prompt_length(question)
    if image_length <= 0:
        raise RunFailure(f"The server leaves images out of the prompt. {_REMEDY}")
    say(f"  image           accepted: a test image adds {image_length} tokens to the prompt")


def _tool_case(model: LocalModel, chat: list[Message], tools: list[dict]) -> Case:
    """Return the case for a chat with tools, with any calls that the model makes in transformers."""
    question = model.with_tokens(Question("", chat, [], "", {}, tools))
    [generated] = generate_ids(model.model, model.tokenizer, [question.prompt_ids], _MAX_CALL_TOKENS, 1)
    answer = AnswerReader(model.tokenizer).read(question, *generated)
    calls = [call["function"] for call in answer.tool_calls]
    return Case(chat, question.prompt_ids, answer.text, stopped=not answer.is_cut, tools=tools, calls=calls)


def _check_tools(client: Client, cases: list[Case], tokenizer: PreTrainedTokenizerBase) -> None:
    """Print how the server's prompts and tool calls compare. Raise `RunFailure` for a wrong prompt or a lost call."""
    results = []
    for case in cases:
        # If no call is expected, only the prompt matters. A longer answer might be a malformed call, on which
        # llama-server fails.
        max_new_tokens = _MAX_CALL_TOKENS if case.calls else 1
        results.append(_Result(case, client.ask(case.chat, max_new_tokens, case.tools)))

    wrong_prompts = [result for result in results if not result.has_same_prompt]
    say(f"  with tools      the same prompt tokens on {len(results) - len(wrong_prompts)} of {len(results)}")
    for result in wrong_prompts:
        # Servers leave the built-in schemas as they are, so with those, a difference comes from the template.
        if result.case.tools is _BUILT_IN_TOOLS:
            raise _wrong_prompt_failure(result, tokenizer)
    if wrong_prompts:
        say("                  the server rewrites the schemas of your tools: it sorts or drops keys")

    with_calls = [result for result in results if result.case.calls]
    if not with_calls:
        say("  tool calls      not seen: the model called no tool. Try --tools with a --prompt")
        return
    same_count = sum(list(case.calls) == list(reply.calls) for case, reply in with_calls)
    say(f"  tool calls      the same on {same_count} of {len(with_calls)}")
    for case, reply in with_calls:
        wrote_something_else = reply.answer.strip() and reply.answer.split() != case.answer.split()
        if not reply.calls and not wrote_something_else:
            raise RunFailure(f"The server doesn't return {gist(case.answer, 100)!r} as tool_calls. {_REMEDY}")


def _wrong_prompt_failure(result: _Result, tokenizer: PreTrainedTokenizerBase) -> RunFailure:
    """Return an error that shows where the server's prompt starts to differ from the trained one."""
    case, reply = result
    start = len(commonprefix([case.prompt_ids, reply.prompt_ids]))
    served_tokens = tokenizer.convert_ids_to_tokens(reply.prompt_ids[start : start + 6])
    trained_tokens = tokenizer.convert_ids_to_tokens(case.prompt_ids[start : start + 6])
    return RunFailure(
        f"The server's prompt differs from the one in training. It has {reply.prompt_length} tokens where training "
        f"has {len(case.prompt_ids)}, and from token {start} on, it has {served_tokens} instead of {trained_tokens}. "
        f"{_REMEDY}"
    )


def _fail_if_added_token_is_lost(result: _Result, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise `RunFailure` if the server's answer is the expected one, except that its added tokens are missing."""
    case, reply = result
    added_token = added_token_regex(tokenizer)
    lost_tokens = [token for token in added_token.findall(case.answer) if token not in reply.answer]
    is_otherwise_same = reply.answer.split() == added_token.sub("", case.answer).split()
    if lost_tokens and is_otherwise_same:
        raise RunFailure(
            f"The server leaves {lost_tokens[0]} out of its answers, because llama.cpp treats it as a control token. "
            "Give the token a name that isn't of the form <|name|>, or pass --check false and start llama-server with "
            "--special."
        )


def _judge_stop(results: list[_Result], is_quantized: bool) -> _StopVerdict:
    """Return whether the server's answers end in the wrong place, and the text for the check's table.

    Quantizing can change what a model writes, so the answers of a quantized model are no proof of a wrong stop.
    """
    right = _StopVerdict(is_wrong=False, description="at the trained end token")

    answers_that_need_text = [reply.answer for case, reply in results if case.answer.strip()]
    all_are_empty = bool(answers_that_need_text) and not any(answer.strip() for answer in answers_that_need_text)
    if all_are_empty and not is_quantized:
        return _StopVerdict(is_wrong=True, description="wrong: every answer is empty")

    forced_stops = {reply.stops_if_forced for _, reply in results}
    if forced_stops == {True}:
        return right
    if forced_stops != {None}:
        return _StopVerdict(is_wrong=True, description="wrong: the end token doesn't stop it")

    # This server can't be made to write the end token, so only an answer that got as far as that token tells.
    reached_the_end = [
        result
        for result in results
        if result.case.stopped and result.reply.answer.strip().startswith(result.case.answer.strip())
    ]
    if any(result.has_same_answer for result in reached_the_end):
        return right
    if reached_the_end and not is_quantized:
        return _StopVerdict(is_wrong=True, description="wrong: it goes on where transformers stops")
    return _StopVerdict(
        is_wrong=False, description="not seen: no answer came to its end token. Try --prompt, or more --max_new_tokens"
    )
