"""The tool calls that a log expects of a model. It is asked at each call, and at each reply to the user without one.

user       Where is order 7?
assistant  order(id=7)               this call is expected
tool       lost
assistant  It is lost.               what follows a result may be worded in any way
user       Thanks.
assistant  You're welcome.           no call is expected
"""

from dataclasses import replace
from typing import Any

from recipes.data.types import Example, Message, is_trained

SCORER = "tool_call_match"


def expected_calls(before: list[Message], turn: Message) -> list[dict[str, Any]] | None:
    if turn.get("tool_calls"):
        return turn["tool_calls"]
    return None if before and before[-1]["role"] == "tool" else []


def earlier_turns(example: Example, prompt: Any) -> list[Example]:
    """Those of its answer's turns that `prompt` holds, each as a row to be answered."""
    found = []
    for index in range(len(example.prompt) - example.answer_turns_in_prompt, len(prompt)) if example.is_chat else ():
        before, turn = prompt[:index], prompt[index]
        calls = expected_calls(before, turn) if is_trained(turn) else None
        if calls is not None:
            row = example.with_prompt_and_answers(before, []).row
            row["chat_template_kwargs"] = example.auto_template_kwargs | row.get("chat_template_kwargs", {})
            number = sum(message["role"] == "assistant" for message in before) + 1
            asked = {"reference": turn["content"], "expected_tool_calls": calls, "answer_turns_in_prompt": 0}
            asked["is_earlier_turn"] = True
            found.append(replace(example, location=f"{example.location}, reply {number}", row=row, **asked))
    return found
