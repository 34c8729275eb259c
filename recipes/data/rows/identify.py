"""Give a recognised row its `PromptIdentity`, before any recipe has taken its own part of the row."""

from os.path import commonprefix

from recipes.data.prompt_identity import PromptIdentity, Turn
from recipes.data.rows.messages import from_transcript
from recipes.data.types import IMAGE_PLACEHOLDER, Example, Message, new_turn


def chat_turns(system_column: str, prompt: list[Message], answers: list[list[Message]]) -> list[Message]:
    """Return a chat's own turns. Of a pair, those are the turns that both sides share."""
    turns = prompt if len(answers) == 2 else prompt + answers[0]
    if any(turn["role"] == "system" for turn in turns):
        return turns
    return [new_turn("system", system_column), *turns]


def plain_turns(system_column: str, history: list[Message], prompt: str, answers: list[str]) -> list[Message]:
    """Return the turns that a row of plain text would have as a chat, so that a template changes no identity."""
    if prompt:
        return [new_turn("system", system_column), *history, new_turn("user", prompt)]
    if len(answers) == 1:  # a document
        return [new_turn("user", answers[0])]
    # A pair without a prompt column repeats its prompt at the start of each side.
    turns = from_transcript(answers[0]) or [new_turn("user", commonprefix(answers) or answers[0])]
    return [new_turn("system", system_column), *turns]


def identify(example: Example, template_values: list[str] | None) -> PromptIdentity:
    """Return the identity of the row's prompt. `template_values` are the cells that `--prompt_template` has used."""
    if example.is_tokenised:
        return PromptIdentity((Turn("user", str(example.prompt or example.answers[0])),))
    system_texts = [message["content"] for message in example.source_turns if message["role"] == "system"]
    turns = [Turn.from_message(message) for message in example.source_turns if message["role"] != "system"]
    user_positions = [position for position, turn in enumerate(turns) if turn.role == "user"]
    if user_positions:
        turns = turns[: user_positions[-1] + 1]
    filled_template = None
    if template_values is not None and user_positions:
        filled_template = turns[-1].text
        image_marks = IMAGE_PLACEHOLDER * filled_template.count(IMAGE_PLACEHOLDER)
        turns[-1] = turns[-1]._replace(text=image_marks + " ".join(template_values))
    return PromptIdentity(tuple(turns), "\n".join(system_texts), example.source_tools, example.choices, filled_template)
