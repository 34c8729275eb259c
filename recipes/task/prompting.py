"""Turn rows into prompts as a model's training did. Every command that asks a model reads its rows through this.

For a model that was trained with --prompt_template "Ticket: {Body}", these rows all give the same prompt:

    {"Body": "Charged twice."}                                        has the training's columns
    {"prompt": "Charged twice."}                                      is a text, which is put into the template
    {"messages": [{"role": "user", "content": "Charged twice."}]}     likewise
    {"prompt": "Ticket: Charged twice."}                              is already in the template's form
"""

import json
from dataclasses import replace
from typing import Any

from recipes.config.arguments import RowArguments
from recipes.data.formats.base import Format
from recipes.data.rows.columns import has_column
from recipes.data.rows.compose import Composer
from recipes.data.rows.messages import as_messages, as_text_or_messages
from recipes.data.rows.recogniser import Recogniser
from recipes.data.rows.shapes import Fields, field_named
from recipes.data.rows.sides import Sides
from recipes.data.types import Example, Message, Row, normalised_column_name
from recipes.task.record import Task
from trainers.runtime.console import notice


class TaskRecogniser(Recogniser):
    """Recognises each row with the user's settings, and with those of the task's whose columns that row has."""

    def __init__(
        self,
        task: Task,
        format: Format,
        args: RowArguments,
        chat_template: str,
        needs_answers: bool = True,
        rows_are_chats: bool = False,
    ) -> None:
        """Set up the reading of rows that have all of the task's columns. `args` are the user's own settings.

        With `rows_are_chats`, no row's columns are taken for the template's, even if they have the same names.
        """
        self._rows_are_chats = rows_are_chats
        self._task = task if format.has_prompts else Task()
        self._args = args
        self._chat_template = chat_template
        self._needs_answers = needs_answers and not format.is_pair
        self._settings = self._task.column_settings(vars(args), None, self._needs_answers)
        super().__init__(format, replace(args, **self._settings), chat_template)

        if format.has_prompts and args.system_text is None:
            self.prompting.system_prompt = task.system_prompt or ""
        if self._task.tools and args.tools is None and self.prompting.takes_chats:
            self.prompting.tools = self._task.tools
            self.prompting.templating = "always"
        self._for_other_columns: dict[str, Recogniser] = {}

    def _example(self, row: Row, notes: set[str]) -> Example:
        if not isinstance(row.fields, dict) or not self._settings:
            return super()._example(row, notes)
        if self._rows_are_chats:
            return next(self._recogniser_for({}).examples([row], notes))
        settings = self._task.column_settings(vars(self._args), row.fields, self._needs_answers)
        if self._has_own_prompt(row.fields):
            settings.pop("prompt_template", None)
        if settings == self._settings:
            return super()._example(row, notes)

        lacks_template_columns = "prompt_template" in self._settings and "prompt_template" not in settings
        if lacks_template_columns and self._has_column_only_for_template(row.fields):
            return super()._example(row, notes)  # Its problem names the column that is missing.

        [example] = self._recogniser_for(settings).examples([row], notes)
        has_no_known_shape = not example.shape or example.shape == "text"
        if lacks_template_columns and example.problem and has_no_known_shape:
            # The row's likeliest fault is a misspelt column, and this message names the one that is missing.
            return super()._example(row, notes)
        return example

    def _has_own_prompt(self, fields: dict[str, Any]) -> bool:
        """Return whether a row brings a prompt, although the template names no column and so would fit any row."""
        if self.named.composer.prompt_columns:
            return False
        return any(isinstance(fields.get(name), list) for name in ("messages", "prompt"))

    def _has_column_only_for_template(self, fields: dict[str, Any]) -> bool:
        """Return whether a row has one of the template's columns, and would lose its text in any other reading."""
        own_names = [
            name for name in self.named.composer.prompt_columns if not field_named(normalised_column_name(name))
        ]
        return any(has_column(fields, name) for name in own_names)

    def _recogniser_for(self, settings: dict[str, Any]) -> Recogniser:
        """Return a recogniser for rows to which only these of the task's settings apply."""
        key = json.dumps(settings)
        if key not in self._for_other_columns:
            args = replace(self._args, **settings)
            template = None if "prompt_template" in settings else self._settings.get("prompt_template")
            self._for_other_columns[key] = _TemplateFiller(self.format, args, self._chat_template, template)

        recogniser = self._for_other_columns[key]
        # Callers may change these after this object has been made.
        recogniser.prompting = self.prompting
        recogniser.images.finder = self.images.finder
        return recogniser


class _TemplateFiller(Recogniser):
    """Recognises rows that lack a template's columns, and puts the text of their prompts into that template."""

    def __init__(self, format: Format, args: RowArguments, chat_template: str, prompt_template: str | None) -> None:
        super().__init__(format, args, chat_template)
        self._template = Composer(prompt_template) if prompt_template else None
        if self._template:
            self.asks_questions = True  # So it was in training, where the template wrote every prompt.

    def _read_sides(self, fields: Fields, has_images: bool) -> Sides:
        if self._template and "messages" in fields:
            turns = fields.read("messages", as_messages)
            fields = fields.with_value("messages", _fill_user_turns(self._template, turns))
        elif self._template and "prompt" in fields:
            prompt = fields.read("prompt", as_text_or_messages)
            if isinstance(prompt, list):
                fields = fields.with_value("prompt", _fill_user_turns(self._template, prompt))
            elif prompt.strip() or has_images:
                fields = fields.with_value("prompt", _fill(self._template, prompt))
        return super()._read_sides(fields, has_images)


def _fill_user_turns(template: Composer, turns: list[Message]) -> list[Message]:
    return [
        turn | {"content": _fill(template, turn["content"])} if turn["role"] == "user" and turn["content"] else turn
        for turn in turns
    ]


# The templates about which the user has been told that a text doesn't fit them.
_reported_templates: set[str | None] = set()


def _fill(template: Composer, text: str) -> str:
    """Return the text inside the template. If that needs several columns, return the text as it is, and say so once."""
    if template.has_written(text):
        return text
    filled = template.around(text)
    if filled is not None:
        return filled
    if template.template not in _reported_templates:
        _reported_templates.add(template.template)
        notice(
            f'The model was trained on prompts of the form "{template.template}", and a prompt has neither that form '
            "nor those columns. Such prompts are passed on as they are, and may get worse answers."
        )
    return text
