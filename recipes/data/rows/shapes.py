"""Find a row's shape, that is, which of its columns holds which field.

    row       {"Question": "2 + 3?", "Answer": "5", "id": 7}
    fields    prompt: Question, completion: Answer

Each kind of row lists the shapes that it takes, in `Format.shapes`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from recipes.data.rows.remedies import columns_flag
from recipes.data.rows.winners import WINNER_FIELDS
from recipes.data.types import ANSWER_ID_COLUMNS, BadRow, Columns, Shape, normalised_column_name

T = TypeVar("T")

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
# --columns also takes these, which are in no shape and apply to every recipe.
SHAPELESS_FIELDS = ("images", "clips", "verbatim", "unused")
TOKEN_FIELDS = ("input_ids", *ANSWER_ID_COLUMNS)
_MAIN_FIELDS = ("prompt", "completion", "messages", "chosen", "rejected", "text", *TOKEN_FIELDS)


def field_named(name: str) -> str | None:
    """Return the field that a name on the left of --columns stands for, such as "prompt" for "question", or None."""
    if name == "image":
        return "images"
    if name in FIELDS or name in SHAPELESS_FIELDS or name in WINNER_FIELDS:
        return name
    return next((field for field, names in FIELDS.items() if name in names), None)


@dataclass(frozen=True)
class Fields:
    """A row whose shape is known."""

    row: Columns
    columns: Mapping[str, str]  # the column of each field that the row has
    given: Mapping[str, str]  # the value of --columns, which a message repeats so that its remedy can be pasted

    def __contains__(self, field: str) -> bool:
        return field in self.columns

    @property
    def shape_name(self) -> str:
        """The columns of the prompt and the answers, such as "question/answer"."""
        return "/".join(column for field, column in self.columns.items() if field in _MAIN_FIELDS)

    @property
    def has_token_ids(self) -> bool:
        return any(field in self.columns for field in TOKEN_FIELDS)

    @property
    def unused(self) -> Columns:
        """The row's other columns, such as an id, which are no part of its prompt or its answers, with their values."""
        if len(self.row) == len(self.columns):
            return {}
        return {name: value for name, value in self.row.items() if name not in self.columns.values()}

    def value(self, field: str) -> Any:
        """Return a field's cell as it is, or None if the row lacks the field."""
        return self.row[self.columns[field]] if field in self.columns else None

    def read(self, field: str, reader: Callable[[Any, str], T]) -> T:
        """Return a field's cell as `reader`, such as `as_text`, reads it. A missing field is read as null."""
        return reader(self.value(field), self.columns.get(field, field))

    def read_optional(self, field: str, reader: Callable[[Any, str], T]) -> T:
        """Like `read`, for a field that the row can do without. A column may have such a field's name by chance."""
        try:
            return self.read(field, reader)
        except BadRow as problem:
            raise BadRow(f"{problem}. {self.how_to_leave_out(field)}") from None

    def how_to_leave_out(self, field: str) -> str:
        """Return the sentence, without its full stop, that says how to ignore a field's column."""
        return f"To leave the column out, pass {columns_flag(self.given, **{field: ''})}"

    def with_value(self, field: str, value: object) -> "Fields":
        """Return a copy in which a field that the row has holds another value."""
        return replace(self, row=self.row | {self.columns[field]: value})


class ShapeFinder:
    """Matches rows with a recipe's shapes."""

    def __init__(self, shapes: tuple[Shape, ...], named_columns: dict[str, str], given: Mapping[str, str]) -> None:
        """`named_columns` has the normalised column that a flag names for a field, or "" to leave the field out."""
        self.named_columns = named_columns
        self._shapes = shapes
        self._given = given
        self._matches: dict[tuple[str, ...], dict[str, str] | None] = {}  # Most rows have the same columns.

    def find(self, row: Columns) -> Fields | None:
        """Return the row's fields in the first shape that it has, or None if it has none."""
        # A table of mixed shapes has nulls where another shape's columns are, so the filled columns are tried first.
        filled_columns = tuple(name for name, value in row.items() if value is not None)
        columns = self._match(filled_columns) or self._match(tuple(row))
        return Fields(row, columns, self._given) if columns else None

    def _match(self, column_names: tuple[str, ...]) -> dict[str, str] | None:
        """Return the column of each field in the first shape that has its required fields, and all named ones."""
        if column_names not in self._matches:
            named_fields = {field for field, column in self.named_columns.items() if column}
            self._matches[column_names] = None
            for shape in self._shapes:
                columns = self._columns_of_fields(shape, column_names)
                if columns.keys() >= {*shape.required, *named_fields}:
                    self._matches[column_names] = columns
                    break
        return self._matches[column_names]

    def _columns_of_fields(self, shape: Shape, column_names: tuple[str, ...]) -> dict[str, str]:
        """Return a column for each of the shape's fields that has one. No column serves two fields."""
        free = {normalised_column_name(name): name for name in reversed(column_names)}  # The first spelling wins.
        columns = {}
        for field in (*shape.required, *shape.optional):
            if field in self.named_columns:
                candidates = [self.named_columns[field]]
            else:
                candidates = [name for name in FIELDS[field] if name not in self.named_columns.values()]
            name = next((name for name in candidates if name in free), None)
            if name is not None:
                columns[field] = free.pop(name)
        return columns
