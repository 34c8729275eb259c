"""Compare a server with transformers: the prompt's tokens, the greedy answer, where it stops, and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from recipes.data.questions import Question
from recipes.data.types import Message, new_turn
from recipes.inference.answers import AnswerReader
from recipes.inference.saved_model import SavedModel
from recipes.tools.export.servers import Ask, Reply
from trainers.generation import generate_ids
from trainers.models.endings import added_token_regex
from trainers.runtime.console import gist, say
from trainers.runtime.errors import RunFailure

_PROMPTS = ("What is 17 + 25?", 'My café\'s order #20341 came twice 😀\n\n  Who pays for the "second" one?')
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city."}}, "required": ["city"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": _CITY}}
    for name, description in (("get_weather", "Get the weather in a city."), ("get_time", "Get the time in a city."))
]
_REMEDY = "Nothing was written; --check false exports it anyway."
_LONGEST_CALL = 160  # tokens


@dataclass(frozen=True)
class Case:
    chat: list[Message]
    prompt_ids: list[int]
    answer: str
    stopped: bool
    tools: list[dict] | None = None
    calls: Sequence[dict[str, Any]] = ()


def expected_cases(model: SavedModel, prompts: list[str]) -> list[Case]:
    """The user's prompts and a few of every kind: alone, with another system prompt, and after an earlier exchange."""
    chats = [[new_turn("user", text)] for text in (*prompts, *_PROMPTS)]
    chats += [[new_turn("system", "Answer briefly."), *chats[0]]]
    chats += [[new_turn("user", "Hello"), new_turn("assistant", "Hello!"), *chats[0]]]
    ids, limit = list(map(model.prompt_ids, chats)), model.args.max_new_tokens
    answers = generate_ids(model.model, model.tokenizer, ids, limit, 1)
    return [
        Case(chat, prompt, model.tokenizer.decode(answer), not is_cut)
        for chat, prompt, (answer, is_cut) in zip(chats, ids, answers, strict=True)
    ]


def expected_tool_cases(model: SavedModel, prompts: list[str], tools: list[dict]) -> list[Case]:
    """A question for a tool, the same after a call and its result, and the user's prompts with the user's tools."""
    question = new_turn("user", "What is the weather in Lisbon?")
    function = {"name": "get_weather", "arguments": {"city": "Lisbon"}}
    call = new_turn("assistant", "") | {"tool_calls": [{"type": "function", "id": "call00000", "function": function}]}
    result = new_turn("tool", "21 C") | {"tool_call_id": "call00000"}
    chats: list[tuple[list[Message], list[dict]]] = [([question], _TOOLS), ([question, call, result], _TOOLS)]
    chats += [([new_turn("user", text)], tools) for text in prompts if tools]
    cases, reader = [], AnswerReader(model.tokenizer)
    for chat, shown in chats:
        asked = model.with_tokens(Question("", chat, [], "", {}, shown))
        [drawn] = generate_ids(model.model, model.tokenizer, [asked.prompt_ids], _LONGEST_CALL, 1)
        answer = reader.read(asked, *drawn)
        calls = [one["function"] for one in answer.tool_calls]
        cases.append(Case(chat, asked.prompt_ids, answer.text, not answer.is_cut, shown, calls))
    return cases


def check(ask: Ask, cases: list[Case], model: SavedModel, title: str, is_quantized: bool) -> None:
    """Prints the result. Another answer is only reported, as rounding can tip a close choice."""
    pairs = [(case, ask(case.chat, model.args.max_new_tokens)) for case in cases if not case.tools]
    wrong = [(case, reply) for case, reply in pairs if not _has_same_prompt(case, reply)]
    differing = [(case, reply) for case, reply in pairs if not _has_same_answer(case, reply)]
    stop_is_right, stop = _stop(pairs, is_quantized)
    say(f"{title}, against transformers on {len(pairs)} prompts")
    say(f"  prompt tokens   the same on {len(pairs) - len(wrong)}")
    say(f"  greedy answer   the same on {len(pairs) - len(differing)}")
    for case, reply in differing[:2]:
        say(f"                  to {gist(case.chat, 40)!r}: {gist(reply.answer, 60)!r}, not {gist(case.answer, 60)!r}")
    say(f"  stop            {stop}")
    if wrong:
        raise _other_prompt(*wrong[0], model)
    for case, reply in differing:
        lost = [token for token in added_token_regex(model.tokenizer).findall(case.answer) if token not in reply.answer]
        if lost and reply.answer.split() == added_token_regex(model.tokenizer).sub("", case.answer).split():
            raise RunFailure(
                f"The server leaves {lost[0]} out of its answers, as llama.cpp takes it for a control token. Name it "
                "otherwise than <|this|>, or pass --check false and start llama-server with --special."
            )
    if not stop_is_right:
        raise RunFailure(f"The server doesn't stop where the model was trained to. {_REMEDY}")
    if len(pairs) < len(cases):
        # Without a call to compare, only the prompt counts, and llama-server fails on a call that it can't read.
        limited = [(case, _LONGEST_CALL if case.calls else 1) for case in cases if case.tools]
        _check_tools([(case, ask(case.chat, limit, case.tools)) for case, limit in limited], model)


def _check_tools(pairs: list[tuple[Case, Reply]], model: SavedModel) -> None:
    wrong = [(case, reply) for case, reply in pairs if not _has_same_prompt(case, reply)]
    calling = [(case, reply) for case, reply in pairs if case.calls]
    same = sum(list(case.calls) == list(reply.calls) for case, reply in calling)
    say(f"  with tools      the same prompt tokens on {len(pairs) - len(wrong)} of {len(pairs)}")
    for case, reply in wrong:
        if case.tools is _TOOLS:
            raise _other_prompt(case, reply, model)
    if wrong:
        say("                  the server rewrites the schemas of your tools: it sorts or drops keys")
    unseen = "not seen: the model called no tool. Try --tools with a --prompt"
    say(f"  tool calls      {f'the same on {same} of {len(calling)}' if calling else unseen}")
    for case, reply in calling:
        if not reply.calls and (not reply.answer.strip() or reply.answer.split() == case.answer.split()):
            raise RunFailure(f"The server doesn't return {gist(case.answer, 100)!r} as tool_calls. {_REMEDY}")


def _other_prompt(case: Case, reply: Reply, model: SavedModel) -> RunFailure:
    same = len(commonprefix([case.prompt_ids, reply.prompt_ids]))
    served, trained = (
        model.tokenizer.convert_ids_to_tokens(ids[same : same + 6]) for ids in (reply.prompt_ids, case.prompt_ids)
    )
    return RunFailure(
        f"The server gives the model another prompt: {reply.prompt_length} tokens for {len(case.prompt_ids)}, and "
        f"from token {same} on {served} for {trained}. {_REMEDY}"
    )


def _has_same_prompt(case: Case, reply: Reply) -> bool:
    return reply.prompt_ids == case.prompt_ids and reply.prompt_length == len(case.prompt_ids)


def _has_same_answer(case: Case, reply: Reply) -> bool:
    # llama-server repeats a thinking block that the prompt opens, and a cut answer may end in half a character.
    expected, given = (text.strip().rstrip("\ufffd") for text in (case.answer, reply.answer))
    repeats_thinking = bool(expected) and given.startswith("<think>") and given.endswith(expected)
    return (given == expected or repeats_thinking) and case.stopped == reply.stopped


def _stop(pairs: list[tuple[Case, Reply]], is_quantized: bool) -> tuple[bool, str]:
    """Whether the server stops rightly, and what was seen."""
    expects_text = [reply for case, reply in pairs if case.answer.strip()]
    if expects_text and not is_quantized and not any(reply.answer.strip() for reply in expects_text):
        return False, "wrong: every answer is empty"
    forced = {reply.stops_if_forced for _, reply in pairs}
    if forced == {True}:
        return True, "at the trained end token"
    if forced != {None}:
        return False, "wrong: the end token doesn't stop it"
    # Only an answer that went as far as the end token shows whether that stops it.
    reached = [
        (case, reply) for case, reply in pairs if case.stopped and reply.answer.strip().startswith(case.answer.strip())
    ]
    if any(_has_same_answer(case, reply) for case, reply in reached):
        return True, "at the trained end token"
    if reached and not is_quantized:
        return False, "wrong: it goes on where transformers stops"
    return True, "not seen: no answer came to its end token. Try --prompt, or more --max_new_tokens"
