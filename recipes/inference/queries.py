"""`Query`: a question, together with how to answer it and who waits for the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recipes.data.questions import Question
from recipes.inference.answers import Answer

_INCOMPLETE_CHARACTER = "\ufffd"  # A tokenizer decodes the first bytes of a character as this.


@dataclass(frozen=True)
class Decoding:
    """How an answer is written or chosen."""

    max_new_tokens: int
    temperature: float = 0.0  # 0 gives the likeliest tokens, or the likeliest label.
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()  # The answer ends before the first of these texts.
    labels: tuple[str, ...] = ()  # If there are any, the answer is one of them.
    min_probability: float | None = None  # A label that is less likely than this is not given as the answer.


class Listener:
    """Gets one answer as soon as it is ready, while others are still being written. This base class does nothing."""

    wants_text = False  # Set this to have `on_text` called.
    is_cancelled = False  # Once this is set, no more work is spent on the answer.

    def on_text(self, reasoning: str, content: str) -> None:
        """Take the next piece of the reasoning and of the content. All pieces together give the final answer's."""

    def on_answer(self, answer: Answer) -> None:
        """Take the final answer."""


class Query(NamedTuple):
    question: Question
    decoding: Decoding
    # A sampled answer follows from the seed and these three, and not from what else is being answered.
    number: int = 0  # the question's position in its file
    sample: int = 0  # which of the question's answers this is
    num_samples: int = 1
    listener: Listener | None = None

    @property
    def choices(self) -> Sequence[str]:
        """The texts that the answer is chosen from, or () if it is written freely.

        They are the labels, or else a multiple-choice question's own choices, unless its answer is to be sampled.
        """
        if self.decoding.labels or self.decoding.temperature:
            return self.decoding.labels
        return self.question.choices


class Delivery:
    """Finishes one query's answer, and passes it to the query's listener, in pieces if that wants them."""

    def __init__(self, query: Query, markers: Sequence[str] = ()) -> None:
        """`markers` are the texts that structure an answer, such as the start of a tool call."""
        self._decoding = query.decoding
        self._listener = query.listener or Listener()
        self._markers = [*markers, *query.decoding.stop]
        self._sent_reasoning = ""
        self._sent_content = ""
        self._reasoning_is_in_content = False

    def send_so_far(self, reasoning: str, content: str) -> None:
        """Send what is new in an unfinished answer, except for an end that the next tokens may still change."""
        reasoning, content = self._as_begun(reasoning, self._before_stop(content))
        self._send(self._settled_part(reasoning), self._settled_part(content))

    def finish(self, answer: Answer) -> Answer:
        """Apply the query's stop texts and --min_probability to an answer, deliver it, and return it."""
        if answer.choice is None and self._before_stop(answer.content) != answer.content:
            answer = answer._replace(content=self._before_stop(answer.content), is_cut=False)

        least = self._decoding.min_probability
        choice = answer.choice
        if least and choice and choice.probability is not None and choice.probability < least:
            answer = answer._replace(text="", content="", choice=choice._replace(unsure_label=answer.content))

        if self._listener.wants_text:
            self._send(*self._as_begun(answer.reasoning or "", answer.content))
        self._listener.on_answer(answer)
        return answer

    def _as_begun(self, reasoning: str, content: str) -> tuple[str, str]:
        """Return the reasoning and the content in a form that continues what has been sent.

        Reasoning without an opening tag looks like content until its closing tag comes. What has been sent can't be
        taken back, so such an answer is continued as the model wrote it, with the tag in the content.
        """
        if self._sent_content and not self._sent_reasoning and reasoning.startswith(self._sent_content.lstrip()):
            self._reasoning_is_in_content = True
        return ("", f"{reasoning}</think>{content}") if self._reasoning_is_in_content else (reasoning, content)

    def _send(self, reasoning: str, content: str) -> None:
        new_reasoning = _continuation(self._sent_reasoning, reasoning)
        new_content = _continuation(self._sent_content, content)
        self._sent_reasoning += new_reasoning
        self._sent_content += new_content
        if new_reasoning or new_content:
            self._listener.on_text(new_reasoning, new_content)

    def _before_stop(self, text: str) -> str:
        for stop in self._decoding.stop:
            text, _, _ = text.partition(stop)
        return text

    def _settled_part(self, text: str) -> str:
        """Return the text without spaces at its end, or an end that may start a marker or a character."""
        text = text.rstrip(_INCOMPLETE_CHARACTER)
        unsettled_lengths = [
            length
            for marker in self._markers
            for length in range(1, min(len(marker), len(text)) + 1)
            if text.endswith(marker[:length])
        ]
        return text[: len(text) - max(unsettled_lengths, default=0)].rstrip()


def _continuation(sent: str, text: str) -> str:
    """Return what `text` adds to the part that has been sent, or "" if it doesn't continue that."""
    if text.startswith(sent):
        return text.removeprefix(sent)
    # The text beside a tool call loses its leading spaces once the call has been parsed.
    if text.startswith(sent.lstrip()):
        return text.removeprefix(sent.lstrip())
    return ""
