"""Run the tools that a model calls, and prompt it again with their results. In training, TRL does that.

user        How heavy is the lamp?
assistant   weigh(item="lamp")        \\ one round, which is kept in
tool        2 kg                      / the answer's `turns`
assistant   It weighs 2 kg.           the answer
"""

from collections.abc import Callable, Sequence
from typing import Any

from recipes.config.code import awaited
from recipes.data.questions import Question
from recipes.data.tools import wrap_tool_function
from recipes.data.types import Message, new_turn
from recipes.inference.answers import Answer

# Gets a call's name and arguments, or None if the call can't be read, and the result.
ShowResult = Callable[[dict[str, Any] | None, str], None]

_UNREADABLE_CALL = str({"error": "The tool call can't be read. Write it again, with a name and valid arguments."})


def answers_with_tools(
    questions: Sequence[Question],
    functions: Sequence[Callable],
    most_rounds: int,
    ask: Callable[[list[Question]], list[Answer]],
    show: ShowResult = lambda *_: None,
) -> list[Answer]:
    """Return each question's last answer, with the calls and results that led to it as its `turns`.

    `ask` answers a list of questions. After the first round their `prompt_ids` are empty, so it must tokenise them.
    An answer may still be a tool call if `most_rounds` weren't enough.
    """
    answers = ask(list(questions))
    tools = {function.__name__: wrap_tool_function(function) for function in functions}
    if not tools:
        return answers

    for _ in range(most_rounds):
        calling = [index for index, answer in enumerate(answers) if answer.tool_calls or answer.has_unreadable_call]
        if not calling:
            break

        turns_by_index = {}
        follow_ups = []
        for index in calling:
            turns = [*answers[index].turns, *_run_calls(answers[index], tools, show)]
            turns_by_index[index] = turns
            follow_ups.append(questions[index]._replace(prompt=[*questions[index].prompt, *turns], prompt_ids=[]))
        for index, answer in zip(calling, ask(follow_ups), strict=True):
            answers[index] = answer._replace(turns=turns_by_index[index])
    return answers


def _run_calls(answer: Answer, tools: dict[str, Callable], show: ShowResult) -> list[Message]:
    """Run the answer's calls. Return its own turn, followed by a turn for each result."""
    if answer.has_unreadable_call:
        show(None, _UNREADABLE_CALL)
        # The error comes from the user, because some templates and servers refuse a tool's turn that follows no call.
        return [new_turn("assistant", answer.content), new_turn("user", _UNREADABLE_CALL)]

    # Each earlier call has added a turn, so ids that count from the number of turns are new.
    calls: list[dict[str, Any]] = [
        {"id": f"call{number:05}"} | call for number, call in enumerate(answer.tool_calls, start=len(answer.turns))
    ]
    turns = [answer.message() | {"tool_calls": calls}]
    for call in calls:
        function = call["function"]
        result = _call_tool(function["name"], function["arguments"], tools)
        show(function, result)
        turns.append(new_turn("tool", result) | {"name": function["name"], "tool_call_id": call["id"]})
    return turns


def _call_tool(name: str, arguments: dict[str, Any], tools: dict[str, Callable]) -> str:
    """Return the tool's result, or its error. Errors are worded as in TRL's loop, where the model may have met them."""
    if name not in tools:
        return str({"error": f"Tool {name} not found."})
    try:
        return awaited(tools[name](**arguments))
    except Exception as error:
        return str({"error": str(error)})
