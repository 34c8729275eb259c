"""`AnswerReader`: turn the tokens that a model wrote into an `Answer`, by the rules of its own chat template."""

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response

from recipes.data.questions import Question
from recipes.data.render.reasoning import Thinking
from recipes.data.render.template import ChatTemplate
from recipes.data.render.tools import call_opening, with_tool_support
from recipes.inference.answers import Answer, with_calls
from trainers.models.endings import PLACEHOLDER, PROBE_ANSWER, PROBE_QUESTION, end_token_ids

_PROMPT_END_TOKENS = 40  # These hold all that a template writes before an answer.


class AnswerReader:
    """Finds an answer's reasoning as training frames it, and its tool calls with transformers' response parser."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.call_opening = ""  # the text with which the model starts a tool call, if there is such a text
        self._call_parser: PreTrainedTokenizerBase | None = None
        self._thinking: Thinking | None = None
        # What the template writes before and after an answer's own text. Some announce the answer as a channel.
        self._header = ""
        self._footer = ""
        if tokenizer.chat_template:
            self._inspect_template()

    def read(self, question: Question, ids: list[int], is_cut: bool) -> Answer:
        """Return the answer that these tokens spell. `ids` don't include the end token."""
        answer = self.read_text(question, self.tokenizer.decode(ids))._replace(is_cut=is_cut, ids=ids)
        if isinstance(question.prompt, str):  # Only a chat can have tools.
            return answer
        if answer.content and not is_cut:
            with_tool_calls = self._with_parsed_calls(answer, question, ids)
            if with_tool_calls:
                return with_tool_calls
        may_call_tools = question.tools or question.calls
        return with_calls(answer, (), self.call_opening if may_call_tools else "")

    def read_text(self, question: Question, text: str) -> Answer:
        """Split a whole answer, or its start, into reasoning and content. Tool calls stay in the content."""
        if isinstance(question.prompt, str):
            # No template framed this prompt, but the user may have opened a thinking block in it.
            opening = "<think>" if question.prompt.rstrip().endswith("<think>") else ""
            return Answer.from_text(opening + text)._replace(text=text)
        if self._thinking is None:
            return Answer.from_text(text)

        prompt_end = self.tokenizer.decode(question.prompt_ids[-_PROMPT_END_TOKENS:])
        opening = self._thinking.opening.strip()
        closing_of_open_block = self._thinking.text_to_close_thinking(prompt_end).strip()
        opens_block = bool(opening) and text.lstrip().startswith(opening)
        if not (closing_of_open_block or opens_block):
            return Answer.from_text(self._without_frame(text))._replace(text=text)

        closing = closing_of_open_block or self._thinking.closing.strip()
        reasoning, _, content = text.lstrip().removeprefix(opening).partition(closing)
        return Answer(text, self._without_frame(content.lstrip()), reasoning.strip())

    def markers(self) -> list[str]:
        """Return the texts that structure an answer. Text that may be the start of one is not final yet."""
        markers = ["<think>", "</think>", self._header, self._footer, self.call_opening]
        if self._thinking:
            markers += [self._thinking.opening, self._thinking.closing]
        return [marker.strip() for marker in markers if marker.strip()]

    def _inspect_template(self) -> None:
        """Find out how the chat template writes reasoning, an answer and a tool call."""
        template = ChatTemplate(self.tokenizer, {}, None)
        self._thinking = Thinking(template)

        asked = template.probe([PROBE_QUESTION], prompting=True)
        answered = template.probe([PROBE_QUESTION, PROBE_ANSWER])
        if answered.startswith(asked):
            self._header, _, _ = answered.removeprefix(asked).partition(PLACEHOLDER)
        self._footer = template.end_of_turn_text.removesuffix(template.stops[0])

        parser = with_tool_support(self.tokenizer)
        self.call_opening = call_opening(parser)
        if parser.response_template:
            self._call_parser = parser

    def _with_parsed_calls(self, answer: Answer, question: Question, ids: list[int]) -> Answer | None:
        """Return the answer with its tool calls taken out of the content, or None if the parser finds none."""
        if self._call_parser is None:
            return None
        for end_token_id in end_token_ids(self.tokenizer):  # A turn of calls may have an end token of its own.
            parsed = parse_response(
                self._call_parser, [*ids, end_token_id], prefix=question.prompt_ids, tools=question.tools
            )
            if parsed.get("tool_calls"):
                called = with_calls(answer._replace(content=parsed["content"].strip()), parsed["tool_calls"], "")
                return called if called.tool_calls else called._replace(content=answer.content)
        return None

    def _without_frame(self, text: str) -> str:
        """Return the text without the template's header and footer of an answer."""
        header = self._header if text.startswith(self._header) else self._header.lstrip()
        return text.removeprefix(header).removesuffix(self._footer)
