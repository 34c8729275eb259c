"""The two rules, on every text template that TRL ships.

1. A trained answer follows exactly the tokens that a server would send, and ends with a token that stops it.
2. Each piece of a row's text is in the tokens, or is counted as left out.

What a server sends is computed here with `apply_chat_template` alone.
"""

import json
import random
from contextlib import suppress
from itertools import groupby

import pytest
from jinja2 import TemplateError
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id, supports_tool_calling

from recipes.config.arguments import DataArguments
from recipes.data.encode import encode_chunk
from recipes.data.formats.answers import Answers
from recipes.data.formats.labelled import Labelled
from recipes.data.formats.pairs import Pairs
from recipes.data.rows.recogniser import Recogniser
from recipes.data.types import Row
from trainers.models.endings import end_token_ids

from support import templates, tiny
from support.tiny import turn

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_stock",
            "description": "Count an item.",
            "parameters": {"type": "object", "properties": {"item": {"type": "string", "description": "Its name."}}},
        },
    }
]
MODES = [{}, *({name: value} for name in ("enable_thinking", "thinking") for value in (True, False))]


def said(text, reasoning=None, item=None):
    message = turn("assistant", text) | ({"reasoning_content": reasoning} if reasoning else {})
    call = {"id": "abc123def", "type": "function", "function": {"name": "get_stock", "arguments": {"item": item}}}
    return message | {"tool_calls": [call]} if item else message


def result(text):
    return turn("tool", text) | {"tool_call_id": "abc123def", "name": "get_stock"}


SYSTEM, FIRST, SECOND = turn("system", "Rule0"), turn("user", "Ask1"), turn("user", "Ask2")
CHATS = [
    [FIRST, said("Say1")],
    [SYSTEM, FIRST, said("Say1"), SECOND, said("Say2")],
    [FIRST, said("Say1", "Why1"), SECOND, said("Say2", "Why2")],
    [FIRST, said("", item="Item1"), result("Got1"), said("Say1")],
    [SYSTEM, FIRST, said("", "Why1", "Item1"), result("Got1"), said("Say1", "Why2"), SECOND, said("Say2")],
]


def random_chat(draw):
    numbers = iter(range(100))

    def text(kind):
        return f"{kind}{next(numbers)}x {tiny.sentence(draw, 1, 4)}" + draw.choice(["", ".", "\nsecond line", ' "so"'])

    def maybe(kind):
        return text(kind) if draw.random() < 0.4 else None

    chat = [turn("system", text("Rule"))] if draw.random() < 0.4 else []
    for _ in range(draw.randint(1, 3)):
        chat.append(turn("user", text("Ask")))
        if draw.random() < 0.3:
            chat += [said("", maybe("Why"), text("Item")), result(text("Got"))]
        chat.append(said(text("Say"), maybe("Why")))
    return chat


def as_openai_writes(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def inline(message):
    if "reasoning_content" not in message:
        return message
    kept = {key: value for key, value in message.items() if key != "reasoning_content"}
    return kept | {"content": f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}"}


def tags(*messages):
    """The first word of each piece of text, which is unique."""
    texts = [m.get(key) for m in messages for key in ("reasoning_content", "content")]
    texts += [call["function"]["arguments"]["item"] for m in messages for call in m.get("tool_calls", ())]
    return [text.split()[0] for text in texts if text]


def tools_of(chat):
    return {"tools": TOOLS} if any("tool_calls" in message for message in chat) else {}


def encoded(format, row):
    notes = set()
    (outcome,), more = encode_chunk(
        format, list(Recogniser(format, DataArguments()).examples([Row("row", row)], notes))
    )
    assert not outcome.problem, (outcome.problem, row)
    assert not [sentence for sentence in outcome.left_out if not sentence.startswith("reasoning of")]
    return outcome.records, " ".join(notes | more), outcome.auto_template_kwargs


def has_no_place(made, messages, tools):
    """Whether the template itself refuses this chat, or loses a system text, a tool, a call or a result of it."""
    needed = [tag for tag in tags(*messages) if not tag.startswith("Why")]
    needed += [tool["function"]["description"] for tool in tools.get("tools", ())]
    for spelling in (messages, list(map(as_openai_writes, messages))):
        with suppress(TemplateError, TypeError, ValueError):
            text = made.apply_chat_template(spelling, add_generation_prompt=True, tokenize=False, **tools)
            if all(piece in text for piece in needed):
                return False
    return True


def forgets_system_text(made, messages, tools):
    """Whether the template writes the system text in the chat's first prompt, and not in this one.

    Mistral's put it into the last message if that is the user's, so a server sends none after a tool's result.
    """
    if messages[0]["role"] != "system" or messages[-1]["role"] != "tool" or has_no_place(made, messages[:2], tools):
        return False
    with suppress(TemplateError, TypeError, ValueError):
        return tags(messages[0])[0] not in made.apply_chat_template(messages, tokenize=False, **tools)
    return False


def served_prompts(made, messages, tools, modes):
    """Tool arguments are sent as objects, or as strings where the template takes only those."""
    for mode in modes:
        for spelling in (messages, list(map(as_openai_writes, messages))):
            try:
                yield made.apply_chat_template(spelling, add_generation_prompt=True, **tools, **mode)["input_ids"]
                break
            except TypeError:
                continue


def check_answer(made, prompt, answer, earlier, message, tools, notes, modes):
    text = made.decode(answer)
    assert answer[-1] in end_token_ids(made) and not set(answer[:-1]) & set(end_token_ids(made)), text
    assert all(text.count(tag) == 1 for tag in tags(message)), text
    assert not any(tag in text for tag in tags(*earlier)), text
    context = made.decode(prompt)
    sent = earlier[1:] if forgets_system_text(made, earlier, tools) else earlier
    assert all(tag in context for tag in tags(*sent) if not tag.startswith("Why")), context
    assert context.count("<think>") + text.count("<think>") <= context.count("</think>") + text.count("</think>") + 1
    if has_no_place(made, sent, tools):  # then the report says what to send instead
        assert "template" in notes, context
    else:
        assert prompt in served_prompts(made, earlier, tools, modes), context


def answers_in(records):
    for record in records:
        position = 0
        for is_trained, run in groupby(record["labels"], lambda label: label != -100):
            labels = list(run)
            if is_trained:
                assert labels == record["input_ids"][position : position + len(labels)]
                yield record["input_ids"][:position], labels
            position += len(labels)


@pytest.mark.parametrize("name", templates.NAMES)
def test_the_two_rules(name):
    draw = random.Random(name)
    made = tiny.tokenizer(draw.choice(["bytes", "pieces"]), **templates.shipped(name))
    sft, whole = Answers(made, len(made)), Answers(made, len(made), split_chats=False)
    dpo, kto = Pairs(made, len(made)), Labelled(made, len(made))
    for chat in [*CHATS, *(random_chat(draw) for _ in range(4))]:
        tools, trained = tools_of(chat), [index for index, m in enumerate(chat) if m["role"] == "assistant"]
        row = {"messages": list(map(as_openai_writes, chat)), **tools}
        records, notes, mode = encoded(sft, row)
        assert records == encoded(sft, {"messages": chat, **tools})[0]
        for index, (prompt, answer) in zip(trained, answers_in(records), strict=True):
            # The mode is recorded for a chat's last answer. An earlier one may have another.
            modes = [mode] if index == trained[-1] else MODES
            check_answer(made, prompt, answer, chat[:index], chat[index], tools, notes, modes)
        assert "tools" not in notes or not supports_tool_calling(made) or has_no_place(made, chat, tools)

        # Reasoning as <think> text, and the chat as one sequence: each answer is still trained whole.
        (one,), *_ = encoded(whole, row)
        assert all(made.decode(one["input_ids"]).count(tag) == 1 for tag in tags(*chat[1:]))
        typed = encoded(sft, row | {"messages": list(map(inline, chat))})[0]
        assert next(answers_in(typed))[0] == next(answers_in(records))[0]
        for other in (typed, [one]):
            for index, (_, answer) in zip(trained, answers_in(other), strict=True):
                assert answer[-1] in end_token_ids(made)
                assert all(made.decode(answer).count(tag) == 1 for tag in tags(chat[index]))

        for index in {trained[0], trained[-1]}:
            worse = said("Worse9", draw.choice([None, "Doubt9"]))
            pair = {"prompt": row["messages"][:index], "chosen": [row["messages"][index]], "rejected": [worse], **tools}
            if forgets_system_text(made, chat[:index], tools):  # a pair has no other sequence that could hold it
                with pytest.raises(AssertionError, match="system text"):
                    encoded(dpo, pair)
                continue
            (record,), notes, mode = encoded(dpo, pair)
            for side, message in (("chosen_ids", chat[index]), ("rejected_ids", worse)):
                check_answer(made, record["prompt_ids"], record[side], chat[:index], message, tools, notes, [mode])
            good, bad = encoded(kto, pair)[0]
            assert (good["completion_ids"], bad["completion_ids"]) == (record["chosen_ids"], record["rejected_ids"])


@pytest.mark.parametrize("name", templates.NAMES)
def test_the_end_token_is_the_one_that_trl_finds(name):
    made = tiny.tokenizer(**templates.shipped(name))
    (record,), *_ = encoded(Answers(made, len(made)), {"messages": CHATS[0]})
    ((_, answer),) = answers_in([record])
    # TRL takes the last token of a chat, which some write after the turn's own end.
    ending = record["input_ids"][len(record["labels"]) - record["labels"][::-1].index(answer[-1]) - 1 :]
    assert (get_chat_template_end_of_turn_token_id(made) or made.eos_token_id) in ending
