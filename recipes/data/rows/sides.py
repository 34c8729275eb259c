"""`Sides`: a row's prompt and its answers, each read as text or as messages, before they are joined into TRL's row."""

from dataclasses import dataclass
from typing import Any

from recipes.data.rows.compose import ANSWER_COLUMN, PROMPT_COLUMN
from recipes.data.rows.messages import (
    as_history,
    as_messages,
    as_printed_messages,
    as_system_text,
    as_text_or_messages,
    from_transcript,
)
from recipes.data.rows.named_columns import NamedColumns
from recipes.data.rows.prompting import Prompting
from recipes.data.rows.remedies import columns_flag
from recipes.data.rows.shapes import Fields
from recipes.data.rows.tool_calls import as_tools, calls_in, name_of
from recipes.data.rows.values import as_text, as_text_or_json
from recipes.data.types import BadRow, Message, normalised_column_name

Side = str | list[Message]
ANSWER_FIELDS = ("completion", "text", "chosen", "rejected")


@dataclass
class Sides:
    prompt: Any  # a `Side`. It is "" for a document, and for a pair whose answers each start with the prompt.
    answers: list[Any]  # one `Side`, or a pair's two. A chat that has its answers in it has none.
    own_system_prompt: str  # from the row's `system` column
    system_prompt: str  # that one, or else the one from the settings
    history: list[Message]  # Alpaca's earlier turns
    fields_read_as_text: list[str]  # those of the prompt and the answers, unless the user has asked for their text

    @property
    def has_roles(self) -> bool:
        return any(isinstance(side, list) for side in (self.prompt, *self.answers))


class SideReader:
    """Reads a row's prompt and its answer, or a pair's two answers, each as a text or as a list of messages."""

    def __init__(self, fields: Fields, prompting: Prompting, named: NamedColumns, answer_is_optional: bool) -> None:
        """An answer is optional if it isn't trained on, and is only the reference for scorers, as in grpo."""
        self._fields = fields
        self._prompting = prompting
        self._named = named
        self._answer_is_optional = answer_is_optional

    def sides(self) -> Sides:
        """Return the row's prompt, its answers, and what comes before the prompt."""
        fields = self._fields
        answers = {field: self._answer(field) for field in ANSWER_FIELDS if field in fields}
        prompt = self._prompt()
        answers = self._with_printed_messages(prompt, answers)
        fields_read_as_text = self._fields_read_as_text({"prompt": prompt, "input": "", **answers})
        is_only_a_prompt = not answers and "messages" not in fields
        answer_list: list[Side] = [""] if is_only_a_prompt else list(answers.values())

        own_system_prompt = fields.read_optional("system", as_system_text)
        system_prompt = own_system_prompt
        if not own_system_prompt.strip() and self._prompting.system_prompt:
            system_prompt = self._prompting.system_prompt
        history = fields.read_optional("history", as_history)
        prompt = self._with_input(prompt, history)

        if not prompt and self._prompting.templating == "always":
            answer_list = _as_chats_if_transcripts(answer_list)
        return Sides(prompt, answer_list, own_system_prompt, system_prompt, history, fields_read_as_text)

    def _fields_read_as_text(self, sides: dict[str, Side]) -> list[str]:
        """Return the fields that have become text without the user's word for it. A template is such a word."""
        return [
            field
            for field, side in sides.items()
            if field in self._fields
            and isinstance(side, str)
            and not self._is_verbatim(field)
            and self._fields.columns[field] != PROMPT_COLUMN
        ]

    def _is_verbatim(self, field: str) -> bool:
        if field not in self._fields:
            return False
        return normalised_column_name(self._fields.columns[field]) in self._named.verbatim_columns

    def _text_or_messages(self, field: str) -> Side:
        if self._is_verbatim(field):
            return self._fields.read(field, as_text_or_json)
        try:
            return self._fields.read(field, as_text_or_messages)
        except BadRow as problem:
            column = self._fields.columns[field]
            if not isinstance(self._fields.value(field), str) or column in (PROMPT_COLUMN, ANSWER_COLUMN):
                raise
            flag = self._named.flag_for_verbatim(column)
            raise BadRow(f"{problem}. If it is text, and only starts like messages, pass {flag}") from None

    def _prompt(self) -> Side:
        if "messages" in self._fields:
            return self._fields.read("messages", as_messages)
        prompt = self._text_or_messages("prompt")
        if isinstance(prompt, str) and not self._is_verbatim("prompt"):
            return as_printed_messages(prompt) or prompt
        return prompt

    def _answer(self, field: str) -> Side:
        """Return one answer. If it consists of calls to the row's tools, it is an assistant's turn that makes them."""
        calls = [] if self._is_verbatim(field) or field == "text" else calls_in(self._fields.value(field))
        if calls and self._offers_tools_for(calls):
            return as_messages({"role": "assistant", "tool_calls": calls}, self._fields.columns[field])
        if calls:  # They are refused as text, with a remedy for either meaning.
            return self._fields.read(field, as_text_or_json)
        try:
            return self._text_or_messages(field)
        except BadRow as problem:
            if field == "completion" and self._answer_is_optional:
                flag = columns_flag(self._fields.given, completion="")
                raise BadRow(f"{problem}. To leave the column to your scorers, pass {flag}") from None
            raise

    def _offers_tools_for(self, calls: list[dict[str, Any]]) -> bool:
        """Return whether any of the calls is to a tool that the row or the settings list."""
        tools = self._fields.read_optional("tools", as_tools) or self._prompting.tools
        return not set(map(name_of, calls)).isdisjoint(map(name_of, tools))

    def _with_printed_messages(self, prompt: Side, answers: dict[str, Side]) -> dict[str, Side]:
        """Return the answers, with those that spell messages read as such, if the rest of the row is a chat too."""
        is_chat = isinstance(prompt, list)
        if "text" in answers or not (is_chat or len(answers) == 2):
            return answers

        printed: dict[str, Side] = {}
        for field, answer in answers.items():
            if isinstance(answer, list):
                printed[field] = answer
            elif not self._is_verbatim(field):
                printed[field] = as_printed_messages(answer) or answer
        are_all_messages = all(isinstance(printed.get(field), list) for field in answers)
        return answers | printed if is_chat or are_all_messages else answers

    def _with_input(self, prompt: Side, history: list[Message]) -> Side:
        """Return the prompt followed by Alpaca's `input`. Neither that nor `history` can be added to messages."""
        fields = self._fields
        extra = fields.read_optional("input", as_text)
        if isinstance(prompt, list) and (extra.strip() or history):
            field = "input" if extra.strip() else "history"
            raise BadRow(
                f"field {fields.columns[field]} can't be joined to a prompt of messages. Put its text into them. "
                f"{fields.how_to_leave_out(field)}"
            )
        if not extra.strip():
            return prompt
        return f"{prompt}\n\n{extra}" if prompt else extra


def _as_chats_if_transcripts(answers: list[Side]) -> list[Side]:
    """Return a pair's answers as chats if both are transcripts with "Human:" and "Assistant:", or else unchanged."""
    chats = [from_transcript(answer) for answer in answers if isinstance(answer, str)]
    if len(chats) == 2 and all(chats):
        return [chat for chat in chats if chat]
    return answers
