"""Join a row's `Sides` into TRL's row, in which the prompt and the answers are either all text or all messages.

as plain text   {"prompt": "Be brief.\\n\\n2 + 3?\\n", "completion": "5"}
as a chat       {"prompt": [SYSTEM_TURN, USER_TURN], "completion": [ASSISTANT_TURN], "tools": [...]}
"""

from os.path import commonprefix
from typing import Any

from recipes.data.formats.base import Format
from recipes.data.rows.identify import chat_turns, plain_turns
from recipes.data.rows.messages import without_template_text
from recipes.data.rows.prompting import Prompting
from recipes.data.rows.shapes import Fields
from recipes.data.rows.sides import Sides
from recipes.data.rows.tool_calls import Tool, as_tools, lists_tools
from recipes.data.rows.values import as_structure
from recipes.data.types import BadRow, Dropped, Example, Message, is_trained, new_turn

# Plain text.


def as_plain_text(example: Example, sides: Sides, fields: Fields, is_question: bool) -> Example:
    """Return the example with its system prompt, history and prompt as one text. A question ends in a newline."""
    prompt = sides.prompt
    answers = sides.answers
    example.is_question = is_question
    example.source_turns = plain_turns(sides.own_system_prompt, sides.history, prompt, answers)

    if prompt:
        example.system = sides.system_prompt
        earlier_texts = [sides.system_prompt, *(turn["content"] for turn in sides.history)]
        last_text = prompt + "\n" if is_question else prompt
        prompt = "\n\n".join([*filter(None, earlier_texts), last_text])
    elif len(answers) == 2 and all(answers) and "prompt" not in fields:
        # The prompt is what both start with. As in TRL, a space before the first difference goes with the answers.
        prompt = commonprefix([answer.rstrip()[:-1] for answer in answers]).removesuffix(" ")
        answers = [answer[len(prompt) :] for answer in answers]
    return example.with_prompt_and_answers(prompt, answers)


# Chats.


def as_chat(
    example: Example,
    sides: Sides,
    fields: Fields,
    format: Format,
    prompting: Prompting,
    *,
    has_images: bool,
    answer_replaces_last_turn: bool,
) -> Example:
    """Return the example with messages as its prompt and answers, and with its tools and template arguments.

    `answer_replaces_last_turn` says that the user has named a column for the answer, which then counts instead of an
    answer at the end of the chat.
    """
    prompt, answers = _prompt_and_answer_turns(sides, has_images, answer_replaces_last_turn)
    example.source_turns = chat_turns(sides.own_system_prompt, prompt, answers)

    chat_template = str(format.tokenizer.chat_template)
    prompt = without_template_text(prompt, chat_template)
    answers = [without_template_text(answer, chat_template) for answer in answers]
    roles_at_boundary = [message["role"] for message in (*prompt[-1:], *answers[0][:1])]
    if "prompt" in fields and roles_at_boundary == ["assistant", "assistant"]:
        column = fields.columns["prompt"]
        raise BadRow(f"field {column} ends in an answer that is only begun. End it with the user's turn")

    prompt = _with_system_turn(example, prompt, sides)
    template_kwargs = fields.read_optional("chat_template_kwargs", _as_template_kwargs)
    tools = _tools_to_show(example, fields, format, prompting)
    for_template = {"tools": tools, "chat_template_kwargs": template_kwargs}
    example.row = {name: value for name, value in for_template.items() if value}
    return example.with_prompt_and_answers(prompt, answers)


def _prompt_and_answer_turns(
    sides: Sides, has_images: bool, answer_replaces_last_turn: bool
) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt and each answer as messages, with no turn in both."""
    answers = [[new_turn("assistant", answer)] if isinstance(answer, str) else answer for answer in sides.answers]
    prompt = sides.prompt
    if isinstance(prompt, str):
        prompt = [*sides.history, new_turn("user", prompt)] if prompt or has_images else []

    repeats_side_of_pair = len(answers) == 2 and prompt[-1:] in answers
    has_replaced_answer = answer_replaces_last_turn and bool(prompt) and prompt[-1]["role"] == "assistant"
    if repeats_side_of_pair or has_replaced_answer:
        prompt = prompt[:-1]

    if not answers:
        return _split_whole_chats([], [prompt])
    start_with_prompt = any(answer and answer[0]["role"] in ("system", "user") for answer in answers)
    if start_with_prompt or (not prompt and len(answers) == 2):
        return _split_whole_chats(prompt, answers)
    return prompt, answers


def _split_whole_chats(prompt: list[Message], chats: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt and the answers of chats that each include their prompt.

    One chat is split at its first assistant turn, and a pair at its first difference. Of the row's own `prompt`, which
    they repeat, only system turns are kept.
    """
    first = chats[0]
    if len(chats) == 1:
        start = next((index for index, turn in enumerate(first) if turn["role"] == "assistant"), len(first))
    else:
        shortest = min(map(len, chats))
        differences = (index for index in range(shortest) if first[index] != chats[1][index])
        start = next(differences, max(shortest - 1, 0))

    has_only_system_turns = all(turn["role"] == "system" for turn in prompt)
    system_turns = prompt if has_only_system_turns else []
    return system_turns + first[:start], [chat[start:] for chat in chats]


def _with_system_turn(example: Example, prompt: list[Message], sides: Sides) -> list[Message]:
    """Return the prompt with the system prompt in front, unless it has a system turn. Set `example.system`."""
    system_texts = [message["content"] for message in prompt if message["role"] == "system"]
    if not system_texts:
        example.system = sides.system_prompt
        return [new_turn("system", sides.system_prompt), *prompt] if sides.system_prompt else prompt

    example.system = system_texts[0]
    column_text = sides.own_system_prompt.strip()
    if column_text and column_text not in map(str.strip, system_texts):
        example.left_out.add("the system column: the messages have a system turn already. Join the two")
    return prompt


def _as_template_kwargs(value: Any, field: str) -> dict[str, Any]:
    kwargs = as_structure(value, field) or {}
    if not isinstance(kwargs, dict):
        raise BadRow(f"field {field} is not an object. Write it as {{name: value}}")
    return kwargs


def _tools_to_show(example: Example, fields: Fields, format: Format, prompting: Prompting) -> list[Tool]:
    """Return the tools that the chat template is to list. Set `example.source_tools`, and note any change to them."""
    own_tools = fields.read_optional("tools", as_tools) or []
    example.source_tools = own_tools
    if format.running_tools:
        if own_tools and own_tools != prompting.tools:
            example.adapted.add("the tools that run take the place of the row's own")
        return format.running_tools

    tools = own_tools or prompting.tools
    if tools and lists_tools(example.system, tools):
        example.adapted.add("the system message lists the tools, so the template doesn't list them again")
        return []
    return tools


# Rows with nothing to learn.


def drop_if_empty(example: Example, has_prompt_column: bool) -> None:
    """Raise `Dropped` if an answer or the prompt is empty, or if a pair's answers are the same."""
    if example.is_chat:
        _drop_empty_chat(example, has_prompt_column)
    elif not all(answer if example.is_tokenised else answer.strip() for answer in example.answers):
        is_document = not has_prompt_column and len(example.answers) == 1
        raise Dropped("empty text" if is_document else "empty answer")
    elif has_prompt_column and not example.prompt.strip():
        raise Dropped("empty prompt")

    if len(example.answers) == 2 and example.answers[0] == example.answers[1]:
        raise Dropped("equal sides")


def _drop_empty_chat(example: Example, has_prompt_column: bool) -> None:
    replies_by_answer = [[turn for turn in answer if turn["role"] == "assistant"] for answer in example.answers]
    if not all(replies_by_answer):
        raise Dropped("no assistant turn")
    if not all(any(map(is_trained, replies)) for replies in replies_by_answer):
        raise Dropped("nothing to train on")
    for replies in replies_by_answer:
        if any(not reply["content"].strip() and "tool_calls" not in reply for reply in replies):
            raise Dropped("empty answer")

    asks_something = any(turn["content"].strip() for turn in example.prompt if turn["role"] != "system")
    if not example.prompt or (has_prompt_column and not asks_something):
        raise Dropped("empty prompt")
