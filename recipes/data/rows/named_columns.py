"""`NamedColumns`: what --columns, --dataset_text_field, --prompt_template and --answer_columns say about a row."""

import json
from functools import cached_property

from recipes.config.arguments import RowArguments
from recipes.data.formats.base import Format
from recipes.data.rows.choices import has_choices
from recipes.data.rows.columns import cell, column_of, has_column, is_path, possible_columns
from recipes.data.rows.compose import ANSWER_COLUMN, PROMPT_COLUMN, Composer
from recipes.data.rows.remedies import columns_flag
from recipes.data.rows.shapes import FIELDS, SHAPELESS_FIELDS, field_named
from recipes.data.rows.values import as_text
from recipes.data.rows.winners import WINNER_FIELDS
from recipes.data.types import Columns, normalised_column_name
from trainers.runtime.errors import Refusal


class NamedColumns:
    """Holds the columns that flags name, and rewrites a row so that each of them is a plain column of it."""

    def __init__(self, format: Format, args: RowArguments) -> None:
        """Read the flags, and raise `Refusal` for one that doesn't suit this kind of row."""
        _refuse_unsuitable_flags(format, args)
        self.given: dict[str, str] = args.columns or {}  # the value of --columns
        self.composer = Composer(
            args.prompt_template, args.answer_columns, format.model_writes_answers, bool(args.label_column)
        )
        self._as_typed = _names_by_field(format, self.given)
        if args.prompt_template:
            self._as_typed |= {"prompt": PROMPT_COLUMN, "input": ""}
        if args.answer_columns:
            self._as_typed["completion"] = ANSWER_COLUMN

        normalised = {field: normalised_column_name(name) for field, name in self._as_typed.items()}
        # The normalised column of each field that has been named. "" leaves a field out.
        self.fields = {field: name for field, name in normalised.items() if field in FIELDS}
        self.winner_fields = {field: normalised.get(field, field) for field in WINNER_FIELDS}
        # These are None if the flag doesn't mention them.
        self.images = self._several("images")
        self.clips = self._several("clips")
        self.verbatim = self._several("verbatim")
        self.unused = self._several("unused")
        if self.clips:
            raise Refusal("Video and audio can't be trained. To train on the text alone, pass --columns clips=.")

    @property
    def names_prompt(self) -> bool:
        return bool(self.fields.get("prompt") or self.fields.get("messages") or self.fields.get("text"))

    @property
    def names_question(self) -> bool:
        """Whether the flags make the prompt a question, which goes through the chat template."""
        return self.composer.is_used or "question" in self.given or "instruction" in self.given

    @cached_property
    def verbatim_columns(self) -> set[str]:
        """The normalised columns that are text even if they spell messages or tool calls."""
        columns = set(self.verbatim or ())
        answer_names = [normalised_column_name(name) for name in self.composer.answer_columns]
        if len(answer_names) > 1 or columns.intersection(answer_names):  # Several columns are asked for as JSON.
            columns.add(ANSWER_COLUMN)
        if columns.intersection(map(normalised_column_name, self.composer.prompt_columns)):
            columns.add(PROMPT_COLUMN)
        return columns

    def name_of(self, column: str) -> str:
        """Return the user's own name for a column of the row that `applied` returns."""
        return self.composer.answer_columns[0] if column == ANSWER_COLUMN else column

    def possible_columns(self) -> set[str]:
        """Return the normalised name of every column that the flags may refer to."""
        names = [*self.composer.prompt_columns, *self.composer.answer_columns, *self.winner_fields]
        for name in self._as_typed.values():
            names += [name, *name.split("+")]
        return {column for name in names if name for column in possible_columns(name)}

    def applied(self, source: Columns) -> Columns:
        """Return a row with a column for each thing that the flags name, in place of the columns that it is made of."""
        if not self._as_typed:
            return source
        new_columns = self.composer.composed(source)
        used_names = [*self.composer.prompt_columns, *self.composer.answer_columns]

        for field, name in self._as_typed.items():
            parts = name.split("+") if field in ("images", "choices") else [name]
            if field == "choices" and len(parts) > 1 and all(has_column(source, part) for part in parts):
                new_columns[name] = _joined_choices(source, parts)
                used_names += parts
            elif field not in ("verbatim", "unused"):
                paths = [part for part in parts if is_path(source, part)]
                new_columns |= {path: cell(source, path, "columns") for path in paths}
                used_names += paths

        used_columns = {column_of(source, name) for name in used_names if not self._is_still_needed(source, name)}
        other_columns = {name: value for name, value in source.items() if name not in used_columns}
        return {name: value for name, value in other_columns.items() if not self.is_unused(name)} | new_columns

    def is_unused(self, name: str) -> bool:
        """Return whether the user has said that a column, or a path into one, holds nothing to train on."""
        return self.unused is not None and normalised_column_name(name) in self.unused

    def flag_for_verbatim(self, name: str) -> str:
        """Return the user's --columns flag, with this column added to those that stay text."""
        return columns_flag(self.given, verbatim="+".join([*(self.verbatim or ()), name]))

    def flag_for_unused(self, names: list[str]) -> str:
        """Return the user's --columns flag, with these columns added to the unused ones."""
        return columns_flag(self.given, unused="+".join([*(self.unused or ()), *names]))

    def _is_still_needed(self, source: Columns, name: str) -> bool:
        """Return whether a column that has gone into a template, or that holds a path, is also a field of its own."""
        column = column_of(source, name)
        if column is None:
            return False
        normalised = normalised_column_name(column)
        if normalised == self.fields.get("choices", "choices"):  # The answer may be one of their indices.
            return has_choices(source[column]) and name not in self.composer.answer_columns
        if not is_path(source, name):
            return False
        is_chat_of_answer = normalised in FIELDS["messages"] and not self.names_prompt
        return is_chat_of_answer or normalised in self.fields.values()

    def _several(self, field: str) -> list[str] | None:
        """Return the normalised columns of a field that takes several, joined by "+", or None if it isn't named."""
        if field not in self._as_typed:
            return None
        return [normalised_column_name(name) for name in self._as_typed[field].split("+") if name]


def _refuse_unsuitable_flags(format: Format, args: RowArguments) -> None:
    if not format.has_prompts and (args.prompt_template or args.system_text):
        raise Refusal("Documents have no prompts. Leave --prompt_template and --system_prompt out, or use sft.")
    if args.answer_columns and (format.is_pair or not format.has_prompts):
        flag = "--label_column" if args.label_column else "--answer_columns"
        raise Refusal(f"{flag} gives one answer, and this needs {format.required_fields}. Use --columns.")


def _names_by_field(format: Format, given: dict[str, str]) -> dict[str, str]:
    """Return the columns of --columns and --dataset_text_field as they were typed, by their fields' own names."""
    names = {}
    for typed_field, column in given.items():
        field = field_named(typed_field)
        if field is None:
            known = ", ".join([*FIELDS, *SHAPELESS_FIELDS, *WINNER_FIELDS])
            raise Refusal(f"--columns: {typed_field!r} is not a field. Write FIELD=YOUR_COLUMN, with {known}.")
        if field == "text" and format.is_pair:  # AutoTrain calls the chosen answer `text`.
            field = "chosen"
        names[field] = column
    if format.dataset_text_field != "text" and not format.is_pair:
        names["text"] = format.dataset_text_field
    return names


def _joined_choices(source: Columns, names: list[str]) -> str:
    """Return the choices that are in several columns as one list. It is JSON text, as a table's cell would be."""
    texts = [as_text(cell(source, name, "columns"), name) for name in names]
    while texts and not texts[-1].strip():  # A question may have fewer choices than the table has columns.
        texts.pop()
    return json.dumps(texts, ensure_ascii=False)
