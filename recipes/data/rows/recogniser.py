"""`Recogniser`: takes each row through the steps that this package's docstring lists, and gives an `Example`."""

from collections.abc import Iterable, Iterator
from typing import Any

from recipes.config.arguments import RowArguments
from recipes.data.formats.base import Format
from recipes.data.formats.verdicts import read_verdict
from recipes.data.read.class_labels import is_unlabelled
from recipes.data.read.hub import cache_folder
from recipes.data.read.images import ImageFinder
from recipes.data.reasons import UNLABELLED
from recipes.data.rows import meaning
from recipes.data.rows.choices import CountsFromOne, as_choices, with_choices
from recipes.data.rows.columns import key_to_replace, python_lookup
from recipes.data.rows.compose import ANSWER_COLUMN
from recipes.data.rows.dialects import DIALECT_COLUMNS, translated
from recipes.data.rows.identify import identify
from recipes.data.rows.images import IMAGE_COLUMNS, RowImageReader
from recipes.data.rows.logs import RESPONSE_COLUMNS, drop_if_generated_and_cut, with_logged_answer, without_log_format
from recipes.data.rows.named_columns import NamedColumns
from recipes.data.rows.notes import MAX_NOTES, notes_on_prompt, notes_on_unused_columns
from recipes.data.rows.prompting import Prompting
from recipes.data.rows.remedies import beside_own_map, map_advice
from recipes.data.rows.shapes import FIELDS, Fields, ShapeFinder
from recipes.data.rows.sides import SideReader, Sides
from recipes.data.rows.token_ids import tokenised_row
from recipes.data.rows.trl_row import as_chat, as_plain_text, drop_if_empty
from recipes.data.rows.unknown_rows import image_without_prompt, refuse_doubtful_document, unknown_shape
from recipes.data.rows.values import as_text
from recipes.data.rows.winners import WINNER_FIELDS, as_pair_if_it_has_winner
from recipes.data.types import BadRow, Columns, Dropped, Example, Row, normalised_column_name, without_traceback
from trainers.runtime.errors import Refusal


class Recogniser:
    """Reads rows as one kind of row, such as preference pairs, with the user's settings."""

    def __init__(self, format: Format, args: RowArguments, chat_template: str | None = None) -> None:
        """Check the settings against the kind of row. `chat_template`, if given, overrides the one in `args`."""
        self.format = format
        self.named = NamedColumns(format, args)
        self.prompting = Prompting.from_settings(format, args, chat_template or args.chat_template)
        self.asks_questions = self.named.names_question  # Every prompt is then a question, whatever its column.

        finder = ImageFinder(cache_folder(getattr(args, "cache_dir", None)), args.fetch_image_urls, args.image_dir)
        self.images = RowImageReader(format, finder, self.named)
        self._shapes = ShapeFinder(format.shapes, self.named.fields, self.named.given)
        self._has_own_map = bool(args.map)

        self._known_columns = {name for names in FIELDS.values() for name in names}
        self._known_columns |= {*DIALECT_COLUMNS, *self.named.possible_columns()}
        if format.processor and not self.named.images:
            self._known_columns.update(IMAGE_COLUMNS)

    def examples(self, rows: Iterable[Row], notes: set[str]) -> Iterator[Example]:
        """Return an example for each row. One that can't be used has its `problem`. Remarks are added to `notes`."""
        return (self._example(row, notes) for row in rows)

    def is_known(self, column: str) -> bool:
        """Return whether a column of this name could be used. A table's header is found by such names."""
        return normalised_column_name(column) in self._known_columns

    def identity(self) -> list[Any]:
        """Return JSON values for the settings that decide how a row is read.

        A stream's checkpoints store a hash of them. So a setting is included only if it is used, or else runs of
        earlier releases couldn't resume.
        """
        named = self.named
        prompting = self.prompting
        identity: list[Any] = [named.fields, prompting.templating, self.asks_questions]

        wording = [prompting.system_prompt, named.composer.template, named.composer.answer_columns]
        if any(wording):
            identity.append(wording)
        if prompting.tools:
            identity.append([prompting.tools, bool(self.format.running_tools)])
        shapeless = {"images": named.images, "clips": named.clips, "verbatim": named.verbatim, "unused": named.unused}
        for field, columns in shapeless.items():
            if columns is not None:
                identity.append({field: columns})
        if named.composer.answer_is_label:
            identity.append("answers are labels")
        return identity

    @property
    def renames_winner_columns(self) -> bool:
        return set(self.named.winner_fields.values()) != set(WINNER_FIELDS)

    # The steps.

    def _example(self, row: Row, notes: set[str]) -> Example:
        """Return a row as the recipe will train on it, or with the reason why it can't."""
        if not isinstance(row.fields, dict):
            return Example(row.location, problem=row.fields)
        example = Example(row.location, columns=row.fields)
        try:
            example, fields = self._recognise(example, row, notes)
            if not self.format.model_writes_answers:
                meaning.refuse_unanswered_chat(example, fields, self.named)
                if is_unlabelled(fields.value("completion")):
                    raise Dropped(UNLABELLED)
                drop_if_generated_and_cut(row.fields)

            example = self.format.parse(example, notes)
            if not self.format.model_writes_answers:
                drop_if_empty(example, has_prompt_column="prompt" in fields)
            elif not example.prompt:
                raise Dropped("empty prompt")
        except BadRow as problem:
            example.problem = BadRow(beside_own_map(str(problem), self._has_own_map))
        except Dropped as problem:
            example.problem = without_traceback(problem)
        return example

    def _recognise(self, example: Example, source: Row, notes: set[str]) -> tuple[Example, Fields]:
        """Return the example with its row in TRL's form, which is the same for every recipe, and the row's fields."""
        source_columns = example.columns

        # 1. Apply the flags that name columns, and set the images aside.
        row = self.named.applied(source_columns)
        self.images.refuse_in_template(source, source_columns)
        image_columns = self.images.columns(source, row)
        images = self.images.values(source.location, row, image_columns)
        if image_columns:
            row = {name: value for name, value in row.items() if name not in image_columns}

        # 2. Translate other tools' forms.
        row = self._translated(row, notes)

        # 3. Find the shape.
        fields = self._shapes.find(row)
        if fields is None and images and not self.named.fields:
            raise image_without_prompt(row, fields)
        if fields is None:
            raise unknown_shape(source.location, row, self.format, self.named)
        if images and ("text" in fields or fields.has_token_ids):
            raise image_without_prompt(row, fields)
        self.images.refuse_unused(source, fields.unused, image_columns if images else [])
        refuse_doubtful_document(source.location, fields, self.format, self.named)

        # 4. Make TRL's row, and 5. check that it means what the row did.
        reference_column = self._reference_column(fields)
        example.reference = as_text(row[reference_column], reference_column) if reference_column else ""
        example.shape = fields.shape_name
        for field in ("label", "margin"):
            if field in fields:
                example.annotations[field] = (fields.value(field), fields.columns[field])
        example = self._with_trl_row(example, fields, reference_column, has_images=bool(images))
        self.images.place(example, image_columns, images, source.folder)
        if self.prompting.tools and not example.is_chat:
            raise BadRow("a row of text or of token ids has no place for tools. Give it a prompt, or messages")

        # 6. Describe it.
        example.has_class_label = self.named.composer.answer_is_label
        example.prompt_identity = identify(example, self.named.composer.prompt_values(source_columns))
        label_is_verdict = self.format.label_is_verdict or bool(self.named.fields.get("label"))
        example.is_labelled_good = read_verdict(example, label_is_verdict, self.named.given)
        self._add_notes(example, fields, reference_column, notes)
        return example, fields

    def _translated(self, row: Columns, notes: set[str]) -> Columns:
        """Return the row with another tool's columns, a logged call or a winner's column replaced by TRL's columns."""
        row = translated(row, self._shapes)
        if not self.named.names_prompt:
            row = without_log_format(
                row,
                reads_answer="completion" not in self.named.fields,
                needs_answer=not self.format.model_writes_answers,
                verbatim_columns=self.named.verbatim_columns,
                notes=notes,
            )
        if self.named.fields:
            named_answer = self.named.fields.get("completion")
            answer_columns = set(RESPONSE_COLUMNS) if named_answer is None else {named_answer}
            row = with_logged_answer(row, answer_columns - self.named.verbatim_columns - {ANSWER_COLUMN}, notes)
        if self._shapes.find(row) is None:
            row = as_pair_if_it_has_winner(row, self.named.winner_fields, self.named.given)
        return row

    def _reference_column(self, fields: Fields) -> str | None:
        """Return the `answer` column beside a worked `solution` or the like, which is what scorers compare with."""
        if "completion" not in fields or "completion" in self.named.fields:
            return None
        for name, value in fields.unused.items():
            if normalised_column_name(name) == "answer" and not isinstance(value, list | dict):
                return name
        return None

    def _with_trl_row(
        self, example: Example, fields: Fields, reference_column: str | None, has_images: bool
    ) -> Example:
        """Return the example with TRL's columns in its `row`, such as `prompt` and `completion`, or `input_ids`.

        In a multiple-choice row, the text of the right choice takes the place of its letter or index.
        """
        if fields.has_token_ids:
            example.row = tokenised_row(fields)
            return example
        if fields.value("choices") in (None, "", []):
            return self._with_prompt_and_answers(example, fields, has_images)

        choices = fields.read_optional("choices", as_choices)
        # Beside a worked solution, which is what is trained, it is the reference that picks a choice.
        column = reference_column if example.reference else fields.columns.get("completion")
        if column:
            try:
                picked = choices.picked_by(fields.row[column], column)
            except CountsFromOne as problem:
                raise self._refusal_of_numbers_from_one(example, column, problem) from None
            if example.reference:
                example.reference = picked
            else:
                fields = fields.with_value("completion", picked)
        return with_choices(self._with_prompt_and_answers(example, fields, has_images), choices)

    def _with_prompt_and_answers(self, example: Example, fields: Fields, has_images: bool) -> Example:
        """Return the example with its prompt and answers as a chat, or as plain text."""
        sides = self._read_sides(fields, has_images)
        meaning.refuse_messages_as_text(example.columns, fields, sides, self.named)
        meaning.refuse_unseen_choices(example.columns, fields, sides, self.named)
        if self.named.clips is None:
            meaning.refuse_clips(fields, sides, self.named)
        else:
            sides = meaning.without_clips(sides)

        is_question = self._is_question(fields)
        if has_images or sides.has_roles:
            self.prompting.refuse_without_chat_template()
        elif not (sides.prompt and self.prompting.makes_chat_of_text(is_question)):
            return as_plain_text(example, sides, fields, is_question)

        names_answer_to_chat = bool(self.named.fields.get("completion")) and "messages" in fields
        return as_chat(
            example,
            sides,
            fields,
            self.format,
            self.prompting,
            has_images=has_images,
            answer_replaces_last_turn=names_answer_to_chat and "label" not in fields,
        )

    def _read_sides(self, fields: Fields, has_images: bool) -> Sides:
        """Return the row's prompt and answers. A subclass may change the prompt, even one that is only images."""
        reader = SideReader(fields, self.prompting, self.named, self.format.model_writes_answers)
        return reader.sides()

    def _is_question(self, fields: Fields) -> bool:
        """Return whether the prompt is a question to answer. A column that is called `prompt` is a text to continue."""
        if "prompt" not in fields:
            return False
        if self.asks_questions:
            return True
        return "prompt" not in self.named.fields and normalised_column_name(fields.columns["prompt"]) != "prompt"

    def _refusal_of_numbers_from_one(self, example: Example, column: str, problem: CountsFromOne) -> Refusal:
        """Return the error for choices that are counted from 1. It is no bad row, which could be skipped."""
        name = self.named.name_of(column)
        lookup = python_lookup(example.columns, name)
        advice = map_advice(
            f"row | {{{key_to_replace(example.columns, name)!r}: int({lookup.code}) - 1}}", lookup.module
        )
        message = beside_own_map(f"{example.location}: {problem}. To count from 1, {advice}", self._has_own_map)
        return Refusal(f"{message}.")

    def _add_notes(self, example: Example, fields: Fields, reference_column: str | None, notes: set[str]) -> None:
        if len(notes) < MAX_NOTES:
            notes.update(notes_on_unused_columns(fields, reference_column if example.reference else None, self.format))
        notes.update(notes_on_prompt(example, fields, self.format, self.prompting, self.named))
