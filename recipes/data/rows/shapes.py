"""Recognise a row by its columns, and bring it into TRL's form."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from recipes.config.arguments import RowArguments
from recipes.data.formats.base import Format
from recipes.data.formats.verdicts import read_verdict
from recipes.data.read.hub import cache_folder
from recipes.data.read.images import ImageFinder
from recipes.data.rows.choices import listed_choices, right_choice
from recipes.data.rows.compose import ANSWER_COLUMN, PROMPT_COLUMN, Composer
from recipes.data.rows.dialects import DIALECTS, ROLES
from recipes.data.rows.identify import chat_turns, identify, plain_turns
from recipes.data.rows.images import IMAGE_COLUMNS, RowImageReader
from recipes.data.rows.messages import (
    MALFORMED,
    as_messages,
    as_printed_messages,
    as_structure,
    as_system_text,
    as_text,
    as_text_or_messages,
    as_tools,
    from_transcript,
    lists_tools,
    without_template_text,
)
from recipes.data.rows.sides import drop_if_empty, history_turns, split_chat, tokenised_row
from recipes.data.rows.winners import WINNER_FIELDS, ranked
from recipes.data.tools import load_tools
from recipes.data.types import (
    ANSWER_ID_COLUMNS,
    IMAGE_PLACEHOLDER,
    BadRow,
    Dropped,
    Example,
    Row,
    new_turn,
    normalised_column_name,
    without_traceback,
)
from trainers.runtime.errors import Refusal

# Each field, and the column names that are taken for it, the preferred one first.
FIELDS = {
    "prompt": ("prompt", "question", "instruction", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "solution", "answer"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen", "text"),
    "rejected": ("rejected", "rejected_text"),
    "text": ("text",),
    "label": ("label", "kto_tag"),
    "margin": ("margin",),
    "choices": ("choices",),
    "chosen_ids": ("chosen_ids", "chosen_input_ids"),
    "rejected_ids": ("rejected_ids", "rejected_input_ids"),
    **{name: (name,) for name in ("history", "tools", "chat_template_kwargs", "prompt_ids", "completion_ids")},
    **{name: (name,) for name in ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")},
}
_MAIN = ("prompt", "completion", "messages", "chosen", "rejected", "text", "input_ids", *ANSWER_ID_COLUMNS)


def field_named(name: str) -> str | None:
    """Return the field that a name on the left of --columns stands for, such as "prompt" for "question", or None."""
    if name in ("image", "images"):
        return "images"
    if name in FIELDS or name in WINNER_FIELDS:
        return name
    return next((field for field, names in FIELDS.items() if name in names), None)


class Recogniser:
    def __init__(self, format: Format, args: RowArguments, chat_template: str | None = None) -> None:
        self.format, self.system_prompt = format, args.system_text or ""
        self.composer = Composer(
            args.prompt_template, args.answer_columns, format.model_writes_answers, bool(args.label_column)
        )
        chat_template = chat_template or args.chat_template
        self.given_columns = args.columns or {}
        columns = dict(self.given_columns)
        image_column = columns.pop("images", columns.pop("image", None))
        finder = ImageFinder(cache_folder(getattr(args, "cache_dir", None)), args.fetch_image_urls)
        self.images = RowImageReader(format, finder, image_column, args.prompt_template)
        if format.is_pair:  # AutoTrain calls the chosen side `text`
            columns = {"chosen" if field == "text" else field: name for field, name in columns.items()}
        elif format.dataset_text_field != "text":
            columns["text"] = format.dataset_text_field
        columns |= self._composed_columns(args)
        self.columns, self.winner_columns = {}, {name: name for name in WINNER_FIELDS}
        for name, column in columns.items():
            if name in WINNER_FIELDS:
                self.winner_columns[name] = normalised_column_name(column)
                continue
            field = field_named(name)
            if field is None:
                known = ", ".join([*FIELDS, "images", *WINNER_FIELDS])
                raise Refusal(f"--columns: {name!r} is not a field. Write FIELD=YOUR_COLUMN, with {known}.")
            self.columns[field] = normalised_column_name(column)
        self._known = {name for names in FIELDS.values() for name in names} | set(self.columns.values())
        self._known |= {
            *self.composer.names,
            *self.composer.holders,
            *(self.images.named or (IMAGE_COLUMNS if format.processor else ())),
            *self.winner_columns.values(),
            *(name.lower() for dialect in DIALECTS for name in dialect.columns),
        }
        # What goes through the template: nothing, rows with roles, those and question-like columns, or everything.
        has_template = bool(format.tokenizer.chat_template)
        self.takes_chats = chat_template != "none" and has_template
        by_choice = {"none": "never", "messages": "roles", "auto": "questions" if has_template else "roles"}
        self.templating = by_choice.get(chat_template, "always")
        self.tools = format.running_tools or load_tools(args.tools).schemas
        if self.tools and not (self.takes_chats and format.has_prompts):
            remedy = "Pass --chat_template chatml, zephyr or a Jinja file" if format.has_prompts else "Use sft"
            raise Refusal(f"Tools are shown to a model in a chat, and these rows can't become chats. {remedy}.")
        if self.tools:
            self.templating = "always"
        self.asks_questions = bool({"question", "instruction"} & columns.keys() or self.composer.is_used)
        self._matches: dict[tuple[str, ...], dict[str, str] | None] = {}

    def _composed_columns(self, args: RowArguments) -> dict[str, str]:
        if not self.format.has_prompts and (args.prompt_template or args.system_text):
            raise Refusal("Documents have no prompts. Leave --prompt_template and --system_prompt out, or use sft.")
        if args.answer_columns and (self.format.is_pair or not self.format.has_prompts):
            flag = "--label_column" if args.label_column else "--answer_columns"
            raise Refusal(f"{flag} gives one answer, and this needs {self.format.required_fields}. Use --columns.")
        columns = {"prompt": PROMPT_COLUMN, "input": ""} if args.prompt_template else {}
        return columns | ({"completion": ANSWER_COLUMN} if args.answer_columns else {})

    def identity(self) -> list[Any]:
        """Checkpoints of a stream hold this, so a setting joins only when it is used."""
        how: list[Any] = [self.columns, self.templating, self.asks_questions]
        later = [self.system_prompt, self.composer.template, self.composer.answer_columns]
        tools = [[self.tools, bool(self.format.running_tools)]] if self.tools else []
        images = [] if self.images.named is None else [{"images": self.images.named}]
        labels = ["answers are labels"] if self.composer.answer_is_label else []
        return [*how, *([later] if any(later) else []), *tools, *images, *labels]

    def is_known(self, column: str) -> bool:
        return normalised_column_name(column) in self._known

    def examples(self, rows: Iterable[Row], notes: set[str]) -> Iterator[Example]:
        """One for each row. One that can't be used has its `problem`."""
        return (self._example(row, notes) for row in rows)

    def _example(self, row: Row, notes: set[str]) -> Example:
        if isinstance(row.fields, BadRow):
            return Example(row.location, problem=row.fields)
        example = Example(row.location, columns=row.fields)
        try:
            example, has_prompt = self._recognised(example, row, notes)
            example = self.format.parse(example, notes)
            if not self.format.model_writes_answers:
                drop_if_empty(example, has_prompt)
            elif not example.prompt:
                raise Dropped("empty prompt")
        except (BadRow, Dropped) as problem:
            example.problem = without_traceback(problem)
        return example

    def _recognised(self, example: Example, source: Row, notes: set[str]) -> tuple[Example, bool]:
        """Return the row in TRL's form, which is the same for every recipe, and whether it has a prompt column."""
        source_columns = example.columns
        row = self.composer.composed(source_columns) if self.composer.is_used else source_columns
        if self.format.processor:
            self._refuse_image_as_text(source, example.columns)
        image_columns = self.images.columns(source, row)
        images = self.images.values(example.location, row, image_columns)
        row = self._in_our_dialect({key: row[key] for key in row if key not in image_columns} if image_columns else row)
        sides = None if self._found(row) else self._winner_columns(row)
        if sides:
            row = ranked(row, sides)
        found = self._found(row)
        if found is None:
            raise BadRow(self._unknown(row))
        if images and found.keys() & {"text", "input_ids", *ANSWER_ID_COLUMNS}:
            raise BadRow(
                "an image needs a prompt and an answer. For captions, pass "
                f'--prompt_template "{IMAGE_PLACEHOLDER}Describe this." '
                f"--answer_columns {shlex.quote(found.get('text', 'COLUMN'))}"
            )
        if len(row) > len(found):
            unused = {name: value for name, value in row.items() if name not in found.values()}
            self.images.refuse_unused(source, unused, image_columns if images else [])
        if found.keys() == {"text"} and "text" not in self.columns and _is_one_message(row):
            raise BadRow(f"{self._unknown(row)}, or train on each text alone with --columns text={found['text']}")
        self._refuse_doubtful_text(example.location, row, found)
        reference_column = self._reference_column(row, found)
        example.reference = as_text(row[reference_column], reference_column) if reference_column else ""
        values = {field: row[column] for field, column in found.items()}
        example.shape = "/".join(column for field, column in found.items() if field in _MAIN)
        example.annotations = {field: (values[field], found[field]) for field in ("label", "margin") if field in found}
        if found.keys() & {"input_ids", *ANSWER_ID_COLUMNS}:
            example.row = tokenised_row(values, found)
        elif values.get("choices") not in (None, "", []):
            example = self._with_choices(example, values, found, bool(images))
        else:
            example = self._with_text(example, values, found, bool(images))
        self.images.place(example, image_columns, images, source.folder)
        example.has_class_label = self.composer.answer_is_label
        example.prompt_identity = identify(example, self.composer.prompt_values(source_columns))
        is_verdict = self.format.label_is_verdict or bool(self.columns.get("label"))
        example.is_labelled_good = read_verdict(example, is_verdict, self.given_columns)
        self._add_notes(example, row, found, notes)
        return example, "prompt" in found

    def _refuse_image_as_text(self, source: Row, row: dict[str, Any]) -> None:
        in_prompt = set(map(normalised_column_name, self.composer.prompt_columns))
        for name in self.images.columns(source, row) if in_prompt else ():
            if normalised_column_name(name) in in_prompt:
                raise Refusal(
                    f"--prompt_template would write {name} as text. Write {IMAGE_PLACEHOLDER} where the image "
                    "is to be, or for the "
                    "text alone, pass --columns images=."
                )

    def _refuse_doubtful_text(self, location: str, row: dict[str, Any], found: dict[str, str]) -> None:
        is_settled = "text" in self.columns or self.format.text_field_is_given or not self.format.text_may_be_prompt
        if is_settled or found.keys() != {"text"}:
            return
        others = [name for name, value in row.items() if name != found["text"] and value not in (None, "")]
        if others:
            raise Refusal(
                f"{location}: {found['text']} could be a prompt or a document, and {', '.join(others[:10])} would go "
                f'unused. To learn an answer to it, pass --prompt_template "{{{found["text"]}}}" --answer_columns '
                f"{shlex.quote(others[-1])}. To learn the text itself, pass --columns text={found['text']}."
            )

    def _reference_column(self, row: dict[str, Any], found: dict[str, str]) -> str | None:
        """Return the `answer` column beside a worked `solution` or the like, which is what scorers compare with."""
        if "completion" not in found or "completion" in self.columns:
            return None
        spare = (name for name in row if name not in found.values() and normalised_column_name(name) == "answer")
        return next((name for name in spare if not isinstance(row[name], list | dict)), None)

    def _add_notes(self, example: Example, row: dict[str, Any], found: dict[str, str], notes: set[str]) -> None:
        others = [name for name in row if name not in found.values()] if len(notes) < 20 else []
        reference_column = self._reference_column(row, found) if example.reference else None
        if reference_column in others:
            others.remove(reference_column)
            notes.add(f"the column {reference_column} is not trained on; it is the reference that scorers compare with")
        filled = [name for name in others if row[name] is not None]
        if others and not self.format.model_writes_answers:
            notes.add(f"columns not used: {', '.join(others)}")
        elif filled:
            notes.add(f"columns that only scorer functions get: {', '.join(filled)}")
        if self.system_prompt and (example.is_tokenised or "text" in found):
            notes.add("rows of text or of token ids have no place for the system prompt")
        if self.tools and not example.is_chat:
            raise BadRow("a row of text or of token ids has no place for tools. Give it a prompt, or messages")
        if self.system_prompt and example.system not in ("", self.system_prompt):
            where = f"column {found['system']}" if "system" in found else "their messages"
            notes.add(f"rows with a system prompt of their own, in {where}, keep it in place of --system_prompt")
        elif self.composer.template and "system" in found and "system" not in self.columns and example.system:
            notes.add(f"the column {found['system']} is each row's system prompt; --columns system= leaves it out")
        is_raw = isinstance(example.prompt, str) and example.prompt.strip()
        if is_raw and self.templating == "questions" and self.format.has_prompts:
            notes.add(
                "these strings are joined as they are, and a chat server will send this model another prompt; "
                "--chat_template tokenizer makes them a chat"
            )

    def _found(self, row: dict[str, Any]) -> dict[str, str] | None:
        # A table of mixed shapes has nulls where another shape's columns are, so filled columns are tried first.
        return self._match(tuple(key for key, value in row.items() if value is not None)) or self._match(tuple(row))

    def _in_our_dialect(self, row: dict[str, Any]) -> dict[str, Any]:
        for columns, convert, only_if_unknown in DIALECTS:
            if any(row.get(name) in (None, "") for name in columns) or (only_if_unknown and self._found(row)):
                continue
            if any(name.lower() in self.columns.values() and name not in FIELDS for name in columns):
                continue  # the user has said what it is
            try:
                converted = convert(*(_structure_or_text(row[name], name) for name in columns))
            except MALFORMED:
                continue  # only the names are alike, and the usual message lists them
            kept = {name: value for name, value in row.items() if name not in columns}
            row = {name: value for name, value in converted.items() if value is not None} | {
                name: value for name, value in kept.items() if value is not None or name not in converted
            }
        return row

    def _winner_columns(self, row: dict[str, Any]) -> dict[str, str] | None:
        present = {normalised_column_name(name): name for name in row}
        found = {field: present[column] for field, column in self.winner_columns.items() if column in present}
        return found if len(found) > 2 and found.keys() >= {"response_a", "response_b"} else None

    def _match(self, keys: tuple[str, ...]) -> dict[str, str] | None:
        if keys not in self._matches:
            present = {normalised_column_name(key): key for key in reversed(keys)}
            self._matches[keys] = None
            for shape in self.format.shapes:
                found: dict[str, str] = {}
                for field in shape.required + shape.optional:
                    names = [self.columns[field]] if field in self.columns else FIELDS[field]
                    free = [n for n in names if n in present and present[n] not in found.values()]
                    free = [n for n in free if field in self.columns or n not in self.columns.values()]
                    if free:
                        found[field] = present[free[0]]
                if found.keys() >= {*shape.required, *(field for field, name in self.columns.items() if name)}:
                    self._matches[keys] = found
                    break
        return self._matches[keys]

    def _unknown(self, row: dict[str, Any]) -> str:
        present = {normalised_column_name(column) for column in row}
        listed = ", ".join([name for name in row if name not in (PROMPT_COLUMN, ANSWER_COLUMN)][:20]) or "none"
        named = [*self.columns.values(), *(name for field, name in self.winner_columns.items() if name != field)]
        missing = [column for column in named if column and column not in present]
        if missing:
            return f"field {missing[0]}, which --columns names, is missing. The columns are: {listed}"
        if _is_one_message(row):
            return f"each row looks like one message of a chat ({listed}). Gather each chat's into a list of messages"
        needs, flag = self.format.required_fields, self.format.columns_hint
        return f"the columns are: {listed}. This recipe needs {needs}: add what is missing, or pass --columns {flag}"

    def _with_choices(
        self, example: Example, values: dict[str, Any], found: dict[str, str], has_images: bool
    ) -> Example:
        choices, names = listed_choices(values["choices"], found["choices"])
        if "completion" in found:
            column = next((name for name in example.columns if normalised_column_name(name) == "answer"), None)
            # In a table all is text, and among choices that are numbers so is an answer.
            in_doubt = isinstance(values["choices"], str) or any(
                isinstance(one, int | float) for one in values["choices"]
            )
            if example.reference and column:  # beside a worked solution, which is what is trained
                example.reference = right_choice(example.columns[column], column, choices, names, in_doubt)
            else:
                values["completion"] = right_choice(values["completion"], found["completion"], choices, names, in_doubt)
        example = self._with_text(example, values, found, has_images)
        example.choices = choices
        if example.prompt_format != "plain" or not example.prompt[-1:].strip():
            return example
        example.choices = [f" {choice}" for choice in choices]  # as in lm-eval
        return example.with_prompt_and_answers(
            example.prompt, [f" {answer}" if answer else "" for answer in example.answers]
        )

    def _with_text(self, example: Example, values: dict[str, Any], found: dict[str, str], has_images: bool) -> Example:
        def read(field: str) -> Any:
            try:
                return as_text_or_messages(values.get(field), found.get(field, field))
            except BadRow as error:
                if field == "completion" and self.format.model_writes_answers:
                    raise BadRow(f"{error}, or leave the column to your scorers with --columns completion=") from None
                raise

        answers: list[Any] = [read(field) for field in ("completion", "text", "chosen", "rejected") if field in found]
        if not answers and "messages" not in found:  # a prompt alone
            answers = [""]
        prompt: Any = as_messages(values["messages"], found["messages"]) if "messages" in found else read("prompt")
        if isinstance(prompt, str):
            prompt = as_printed_messages(prompt, "prompt") or prompt
        # An answer may be about messages. It is taken for them where the rest of the row is a chat too.
        if "text" not in found and (isinstance(prompt, list) or len(answers) == 2):
            printed = [
                as_printed_messages(answer, "answer") if isinstance(answer, str) else answer for answer in answers
            ]
            if isinstance(prompt, list) or all(printed):
                answers = [messages or answer for messages, answer in zip(printed, answers, strict=True)]
        own_system = as_system_text(values.get("system"), "system")
        system = own_system if own_system.strip() else self.system_prompt or own_system
        history = history_turns(as_structure(values.get("history"), "history") or [])
        extra = as_text(values.get("input"), "input")
        if isinstance(prompt, list) and (extra.strip() or history):
            column = found["input" if extra.strip() else "history"]
            raise BadRow(f"field {column} can't be joined to a prompt of messages. Put its text into them")
        if extra.strip():
            prompt = f"{prompt}\n\n{extra}" if prompt else extra
        is_question = "prompt" in found and (
            self.asks_questions
            or ("prompt" not in self.columns and normalised_column_name(found["prompt"]) != "prompt")
        )
        if self.templating == "always" and not prompt and all(isinstance(answer, str) for answer in answers):
            chats = [from_transcript(answer) for answer in answers]
            if len(chats) == 2 and all(chats):
                answers = chats
        has_roles = has_images or any(isinstance(value, list) for value in (prompt, *answers))
        if has_roles and not self.takes_chats:
            cause = "--chat_template is none" if self.templating == "never" else "the model has no chat template"
            raise Refusal(f"The rows are chats, and {cause}. Pass --chat_template chatml, zephyr or a Jinja file.")
        if not has_roles and not (prompt and self.templating in ("always", "questions" if is_question else "")):
            example.is_question = is_question
            example.source_turns = plain_turns(own_system, history, prompt, answers)
            if prompt:
                example.system = system
                earlier = [text for text in (system, *(turn["content"] for turn in history)) if text]
                prompt = "\n\n".join([*earlier, prompt + "\n" if is_question else prompt])
            elif len(answers) == 2 and all(answers) and "prompt" not in found:
                # As in TRL, a space before the first difference goes with the answers.
                prompt = commonprefix([answer.rstrip()[:-1] for answer in answers]).removesuffix(" ")
                answers = [answer[len(prompt) :] for answer in answers]
            return example.with_prompt_and_answers(prompt, answers)
        answers = [[new_turn("assistant", answer)] if isinstance(answer, str) else answer for answer in answers]
        if isinstance(prompt, str):
            prompt = [*history, new_turn("user", prompt)] if prompt or has_images else []
        if len(answers) == 2 and prompt[-1:] in answers:  # `messages` holds an answer too
            prompt = prompt[:-1]
        if self.columns.get("completion") and "messages" in found and "label" not in found and prompt:
            prompt = prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt  # the named answer takes its place
        prompt, answers = split_chat(prompt, answers)
        example.source_turns = chat_turns(own_system, prompt, answers)
        template = str(self.format.tokenizer.chat_template)
        prompt, *answers = (without_template_text(messages, template) for messages in (prompt, *answers))
        meeting = [message["role"] for message in (*prompt[-1:], *answers[0][:1])]
        if "prompt" in found and meeting == ["assistant", "assistant"]:
            raise BadRow(f"field {found['prompt']} ends in an answer that is only begun. End it with the user's turn")
        systems = [message["content"] for message in prompt if message["role"] == "system"]
        if system and not systems:
            prompt = [new_turn("system", system), *prompt]
        if own_system.strip() and systems and own_system.strip() not in map(str.strip, systems):
            example.left_out.add("the system column: the messages have a system turn already. Join the two")
        example.system = systems[0] if systems else system
        kwargs = as_structure(values.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(kwargs, dict):
            raise BadRow("field chat_template_kwargs is not an object. Write it as {name: value}")
        tools = as_tools(values.get("tools"), "tools")
        example.source_tools = tools or []
        if tools and self.format.running_tools and tools != self.tools:
            example.adapted.add("the tools that run take the place of the row's own")
        tools = self.format.running_tools or tools or self.tools
        if tools and not self.format.running_tools and lists_tools(example.system, tools):
            example.adapted.add("the system message lists the tools, so the template doesn't list them again")
            tools = None
        for_template = {"tools": tools, "chat_template_kwargs": kwargs}
        example.row = {name: value for name, value in for_template.items() if value}
        return example.with_prompt_and_answers(prompt, answers)


def _is_one_message(row: dict[str, Any]) -> bool:
    speakers = [value for name, value in row.items() if normalised_column_name(name) in ("role", "speaker", "from")]
    return any(isinstance(speaker, str) and speaker.strip().lower() in ROLES for speaker in speakers)


def _structure_or_text(value: Any, field: str) -> Any:
    """A table's cell may hold either."""
    if isinstance(value, str) and value.startswith(("[{", "{")) and "response" not in field:
        with suppress(BadRow):
            return as_structure(value, field)
    return value
