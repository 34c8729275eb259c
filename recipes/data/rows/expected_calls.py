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
    """Return the calls that an assistant turn makes. [] means "must not call", and None means "not scored"."""
    if turn.get("tool_calls"):
        return turn["tool_calls"]
    follows_tool_result = bool(before) and before[-1]["role"] == "tool"
    return None if follows_tool_result else []


def earlier_turns(example: Example, prompt: Any) -> list[Example]:
    """Return an example for each scored assistant turn that has moved from the row's answer into `prompt`."""
    if not example.is_chat:
        return []
    examples = []
    first_answer_turn = len(example.prompt) - example.answer_turns_in_prompt
    for index in range(first_answer_turn, len(prompt)):
        before = prompt[:index]
        turn = prompt[index]
        calls = expected_calls(before, turn) if is_trained(turn) else None
        if calls is None:
            continue

        row = example.with_prompt_and_answers(before, []).row
        row["chat_template_kwargs"] = example.auto_template_kwargs | row.get("chat_template_kwargs", {})
        reply_number = sum(message["role"] == "assistant" for message in before) + 1
        turn_example = replace(
            example,
            location=f"{example.location}, reply {reply_number}",
            row=row,
            reference=turn["content"],
            expected_tool_calls=calls,
            answer_turns_in_prompt=0,
            is_earlier_turn=True,
        )
        examples.append(turn_example)
    return examples
