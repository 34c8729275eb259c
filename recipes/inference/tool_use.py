"""Run the tools that a model calls, and ask it again with their results. In training, TRL does that."""

from collections.abc import Callable, Sequence
from typing import Any

from recipes.config.code import awaited
from recipes.data.questions import Question
from recipes.data.tools import wrap_tool_function
from recipes.data.types import Message, new_turn
from recipes.inference.answers import Answer

_UNREADABLE = str({"error": "The tool call can't be read. Write it again, with a name and valid arguments."})


def answers_with_tools(
    questions: Sequence[Question],
    functions: Sequence[Callable],
    most_rounds: int,
    ask: Callable[[list[Question]], list[Answer]],
    show: Callable[[dict[str, Any] | None, str], None] = lambda *_: None,
) -> list[Answer]:
    """Each last answer, with the `turns` before it. `ask` gets later rounds without tokens, and `show` each result."""
    tools = {function.__name__: wrap_tool_function(function) for function in functions}
    answers = ask(list(questions))
    for _ in range(most_rounds if tools else 0):
        calling = [index for index, answer in enumerate(answers) if answer.tool_calls or answer.has_unreadable_call]
        if not calling:
            break
        turns = {index: [*answers[index].turns, *_round(answers[index], tools, show)] for index in calling}
        again = [
            questions[index]._replace(prompt=[*questions[index].prompt, *turns[index]], prompt_ids=[])
            for index in calling
        ]
        for index, answer in zip(calling, ask(again), strict=True):
            answers[index] = answer._replace(turns=turns[index])
    return answers


def _round(answer: Answer, tools: dict[str, Callable], show: Callable) -> list[Message]:
    """The answer's turn, and what the model is told after it."""
    if answer.has_unreadable_call:
        show(None, _UNREADABLE)
        # A result's turn is refused by some templates and servers unless it follows a call.
        return [new_turn("assistant", answer.content), new_turn("user", _UNREADABLE)]
    calls: list[dict[str, Any]] = [
        {"id": f"call{number:05}"} | call for number, call in enumerate(answer.tool_calls, len(answer.turns))
    ]
    turns = [answer.message() | {"tool_calls": calls}]
    for call in calls:
        result = _result(call["function"], tools)
        show(call["function"], result)
        turns.append(new_turn("tool", result) | {"name": call["function"]["name"], "tool_call_id": call["id"]})
    return turns


def _result(call: dict[str, Any], tools: dict[str, Callable]) -> str:
    """An error is worded as in TRL's loop, where the model may have learnt to answer it."""
    if call["name"] not in tools:
        return str({"error": f"Tool {call['name']} not found."})
    try:
        return awaited(tools[call["name"]](**call["arguments"]))
    except Exception as error:
        return str({"error": str(error)})
