"""From TRL's row to text and tokens. Training, evaluation, the dry run and generation all get theirs here."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from recipes.data.render.pieces import Pieces
from recipes.data.render.reasoning import reasoning_and_text
from recipes.data.render.template import ChatTemplate
from recipes.data.render.tokenise import Text
from recipes.data.render.turns import Turns
from recipes.data.types import Example, is_trained

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Renderer:
    """The methods that give a `Text` take a chat as `fitted` returns it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        kwargs: dict[str, Any],
        day: str | None,
    ) -> None:
        """`kwargs` are the template's arguments for rows without their own, and `day` stands in for today."""
        self.tokenizer, self._kwargs, self._day = tokenizer, kwargs, day
        self._pieces = Pieces()

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._kwargs, self._day)

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.template)

    def fitted(self, example: Example, notes: set[str]) -> Example:
        return self.template.fitted(example, notes) if example.is_chat else example

    def prompt(self, example: Example) -> Text:
        """What a server would send."""
        return Text(self.turns.prompt(example) if example.is_chat else example.prompt)

    def whole(self, example: Example, side: int = 0) -> Text:
        """The prompt and an answer: as the template writes a chat once it is over, or as text that ends with EOS."""
        if not example.is_chat:
            return Text(self.with_end(example.prompt + example.answers[side]))

        def render(chat: Example) -> list[Text]:
            return [Text(self.template.render(chat.prompt + chat.answers[side], chat.template_kwargs))]

        return self._checked(example, side, render)[0]

    def trained_turns(self, example: Example, may_split: bool) -> list[Text]:
        """A chat with a span for each trained turn, in several sequences where one can't hold them as served."""
        return self._checked(example, 0, self.turns.separate if may_split else lambda chat: [self.turns.joined(chat)])

    def judged(self, example: Example, side: int) -> Text:
        """The prompt and an answer, up to its end token. In a chat, all of the answer is one span."""
        if not example.is_chat:
            return self.whole(example, side)

        def render(chat: Example) -> list[Text]:
            # The answers share their prompt, so thinking is on for all of them or for none.
            thinks = any(reasoning_and_text(turn)[0] for answer in chat.answers for turn in answer if is_trained(turn))
            text, spans = self.turns.joined(chat, side, thinks)
            if len(spans) > 1:
                chat.adapted.add("an answer is judged whole, so the tool results or other turns inside it count too")
            return [Text(text[: spans[-1][1]], [(spans[0][0], spans[-1][1])])]

        return self._checked(example, side, render)[0]

    def with_end(self, text: str) -> str:
        return text if text.endswith(self.tokenizer.eos_token) else text + self.tokenizer.eos_token

    def _checked(self, example: Example, side: int, render: Callable[[Example], list[Text]]) -> list[Text]:
        texts = render(example)
        self._pieces.note_left_out(example, side, texts, render)
        return texts
