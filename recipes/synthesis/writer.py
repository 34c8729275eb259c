"""Ask the model that writes the questions. Each reply is saved as it arrives, and is never requested again."""

from typing import NamedTuple

import recipes
from recipes.synthesis.prompts import Chat
from recipes.synthesis.settings import WriterArguments
from recipes.toolkit import Model, ServerArguments
from trainers import Refusal


class Reply(NamedTuple):
    text: str  # without any reasoning
    is_cut: bool  # It reached --max_new_tokens.
    failure: str  # why the request got no reply, or ""


def open_writer(name: str, args: WriterArguments, server: ServerArguments) -> Model:
    """Return the model. A local one loads its weights only when a reply is needed that hasn't been saved."""
    model = recipes.load(name, lazy=True, **vars(args), **vars(server))
    if model.labels or not model.writes_text:
        raise Refusal(f"{name} is a classifier or a reward model, so it can't write questions. Name a chat model.")
    return model


def ask(model: Model, chats: list[Chat]) -> list[Reply]:
    results = model.predict(_as_rows(chats))
    return [Reply(result["answer"], bool(result.get("cut")), result.get("missing", "")) for result in results]


def have_saved_replies(model: Model, chats: list[Chat]) -> list[bool]:
    return model.are_saved(_as_rows(chats))


def _as_rows(chats: list[Chat]) -> list[dict[str, Chat]]:
    return [{"messages": chat} for chat in chats]
