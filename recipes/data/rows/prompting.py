"""`Prompting`: what the settings add to every row, and which rows go through the chat template."""

from dataclasses import dataclass
from typing import Literal

from recipes.config.arguments import RowArguments
from recipes.data.formats.base import Format
from recipes.data.rows.tool_calls import Tool
from recipes.data.tools import load_tools
from trainers.runtime.errors import Refusal

# Which rows become chats: none, those that have roles, those and the questions, or all that have a prompt.
Templating = Literal["never", "roles", "questions", "always"]


@dataclass
class Prompting:
    system_prompt: str  # for the rows that have none
    tools: list[Tool]  # likewise
    templating: Templating
    takes_chats: bool  # The model has a chat template, and the user hasn't turned it off.

    @classmethod
    def from_settings(cls, format: Format, args: RowArguments, chat_template: str) -> "Prompting":
        """Return the prompting for this value of --chat_template. Refuse tools if rows can't become chats."""
        has_template = bool(format.tokenizer.chat_template)
        takes_chats = has_template and chat_template != "none"
        tools = format.running_tools or load_tools(args.tools).schemas
        if tools and not (takes_chats and format.has_prompts):
            remedy = "Pass --chat_template chatml, zephyr or a Jinja file" if format.has_prompts else "Use sft"
            raise Refusal(f"Tools are shown to a model in a chat, and these rows can't become chats. {remedy}.")
        templating = "always" if tools else _templating(chat_template, has_template)
        return cls(args.system_text or "", tools, templating, takes_chats)

    def makes_chat_of_text(self, is_question: bool) -> bool:
        """Return whether a prompt that is plain text becomes a user's turn."""
        return self.templating == "always" or (is_question and self.templating == "questions")

    def refuse_without_chat_template(self) -> None:
        """Raise `Refusal` if there is no chat template to turn a row of messages into tokens."""
        if self.takes_chats:
            return
        cause = "--chat_template is none" if self.templating == "never" else "the model has no chat template"
        raise Refusal(f"The rows are chats, and {cause}. Pass --chat_template chatml, zephyr or a Jinja file.")


def _templating(chat_template: str, has_template: bool) -> Templating:
    if chat_template == "none":
        return "never"
    if chat_template == "auto" and has_template:
        return "questions"
    if chat_template in ("auto", "messages"):
        return "roles"
    return "always"
