"""`Renderer`: turn a row in TRL's form into the text that is tokenised.

Training, evaluation, the dry run and generation all get their text here, so they all see the same prompts.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from recipes.data.render.pieces import LostPieceFinder, RenderFunction
from recipes.data.render.reasoning import reasoning_and_text
from recipes.data.render.template import ChatTemplate
from recipes.data.render.tokenise import Text
from recipes.data.render.turns import TurnRenderer
from recipes.data.types import Example, is_trained

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SCORED_AS_A_WHOLE = (
    "an answer of several turns is scored as a whole, so the tool results and other turns inside it are scored too"
)


class Renderer:
    """Renders both chats and plain text. Pass a row through `fitted` before any method that returns a `Text`.

    Where a method takes `side`, that is the index of the answer: 0 for the only or chosen one, 1 for the rejected one.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, kwargs: dict[str, Any], day: str | None) -> None:
        """Store the settings. The chat template isn't examined until a chat needs it.

        `kwargs` are the default template arguments, which a row's own override. `day` is the ISO date that the
        template writes in place of today's.
        """
        self.tokenizer = tokenizer
        self._default_kwargs = kwargs
        self._day = day
        self._lost_piece_finder = LostPieceFinder()

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._default_kwargs, self._day)

    @cached_property
    def _turn_renderer(self) -> TurnRenderer:
        return TurnRenderer(self.template)

    def adapt_to_template(self, example: Example, notes: set[str]) -> Example:
        """Return a chat in the form that the chat template accepts, or a row of plain text unchanged.

        Remarks for the data report are added to `notes`.
        """
        if not example.is_chat:
            return example
        return self.template.adapt_to_template(example, notes)

    def prompt(self, example: Example) -> Text:
        """Return the row's prompt alone, exactly as a server would send it to the model."""
        if not example.is_chat:
            return Text(example.prompt)
        return Text(self._turn_renderer.render_prompt(example))

    def render_full_text(self, example: Example, side: int = 0) -> Text:
        """Return the prompt followed by the answer `example.answers[side]`, without marking the answer's span.

        A chat is rendered as the template writes a finished conversation. Plain text ends with EOS.
        """
        if not example.is_chat:
            return Text(self.with_eos(example.prompt + example.answers[side]))

        def render(chat: Example) -> list[Text]:
            messages = chat.prompt + chat.answers[side]
            return [Text(self.template.render(messages, chat.template_kwargs))]

        [text] = self._render_and_record_losses(example, side, render)
        return text

    def render_for_sft(self, example: Example, may_split: bool) -> list[Text]:
        """Return a chat's text for supervised training, with a span for each assistant turn that is trained.

        Some templates rewrite earlier turns as a chat grows. With `may_split`, such a chat gives several texts, so
        that each trained turn follows exactly the prompt that a server would send for it.
        """

        def render(chat: Example) -> list[Text]:
            if may_split:
                return self._turn_renderer.render_as_served(chat)
            return [self._turn_renderer.render_as_one_sequence(chat)]

        return self._render_and_record_losses(example, 0, render)

    def render_scored_answer(self, example: Example, side: int) -> Text:
        """Return the prompt and the answer `example.answers[side]`, for recipes such as DPO that score whole answers.

        The text stops at the answer's end token. In a chat, a single span covers all of the answer's turns.
        """
        if not example.is_chat:
            return self.render_full_text(example, side)

        def render(chat: Example) -> list[Text]:
            # The answers share their prompt, so thinking must be on for all of them or for none.
            has_reasoning = _any_answer_has_reasoning(chat)
            text, spans = self._turn_renderer.render_as_one_sequence(chat, side, has_reasoning)
            if len(spans) > 1:
                chat.adapted.add(_SCORED_AS_A_WHOLE)
            answer_start, _ = spans[0]
            _, answer_end = spans[-1]
            return [Text(text[:answer_end], [(answer_start, answer_end)])]

        [text] = self._render_and_record_losses(example, side, render)
        return text

    def with_eos(self, text: str) -> str:
        """Return the text with the EOS token appended, unless it already ends with that token."""
        eos = self.tokenizer.eos_token
        return text if text.endswith(eos) else text + eos

    def _render_and_record_losses(self, example: Example, side: int, render: RenderFunction) -> list[Text]:
        """Return `render(example)`, and record in `example.left_out` any part of the chat that is missing from it."""
        texts = render(example)
        self._lost_piece_finder.record_lost_pieces(example, side, texts, render)
        return texts


def _any_answer_has_reasoning(chat: Example) -> bool:
    """Return whether a trained turn in any of the chat's answers has reasoning."""
    for answer in chat.answers:
        for message in answer:
            if not is_trained(message):
                continue
            reasoning, _ = reasoning_and_text(message)
            if reasoning:
                return True
    return False
