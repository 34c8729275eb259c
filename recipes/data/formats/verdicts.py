"""Read the `label` beside an answer. It may be a *verdict*, which says whether the answer is good or bad.

A bad answer is not trained on by sft, and is not used as a reference by the scorers.

| the column                                           | is                                                  |
| ---------------------------------------------------- | --------------------------------------------------- |
| `kto_tag`, or the one that `--columns label=X` names | a verdict                                           |
| `label`, with true or false                          | a verdict                                           |
| `label`, with 1, 0 or -1                             | refused: it could be a verdict or a class's number  |
| `label`, with any other value                        | no verdict, and not used                            |
"""

from collections.abc import Mapping

from recipes.data.formats.base import Format
from recipes.data.rows.remedies import columns_flag
from recipes.data.rows.values import as_text, as_truth
from recipes.data.types import BadRow, Example, Shape, normalised_column_name
from trainers.runtime.errors import Refusal


def _with_optional_label(shape: Shape) -> Shape:
    """Return the row shape with `label` as an optional column, if rows of that shape have a single answer."""
    # A label can only be a verdict on a row's one answer. Beside a document or token ids, it is a class.
    has_one_answer = shape.required in (("messages",), ("prompt", "completion"))
    return Shape(shape.required, (*shape.optional, "label")) if has_one_answer else shape


LABELLED_SHAPES = tuple(_with_optional_label(shape) for shape in Format.shapes)


def read_verdict(example: Example, is_settled: bool, given_columns: Mapping[str, str]) -> bool | None:
    """Return whether the row's answer is labelled good, or None if the row has no verdict.

    `is_settled` says that the recipe or the user has declared the column a verdict. `given_columns` is the value of
    `--columns`, which a message repeats so that its remedy can be pasted.
    """
    value, column = example.annotations.get("label", (None, ""))
    if value is None or not str(value).strip():
        return None
    verdict = as_truth(value, column)
    if is_settled or normalised_column_name(column) == "kto_tag":
        if verdict is None:
            raise not_a_verdict(value, column)
        return verdict
    is_boolean = str(value).strip().lower() in ("true", "false")
    if verdict is None or is_boolean:
        return verdict
    raise Refusal(
        f"{example.location}: field {column} is {value}, which could be a rating of the answer or the number of a "
        f"class. If 0 or -1 marks a bad answer, pass {columns_flag(given_columns, label=column)}. If it is a class, or "
        f"means anything else, pass {columns_flag(given_columns, label='')} to use all answers."
    )


def not_a_verdict(value: object, column: str) -> BadRow:
    """Return the error for a label that should say good or bad, and says something else."""
    text = "a list or an object" if isinstance(value, list | dict) else as_text(value, column).strip()
    return BadRow(
        f"field {column} is {text[:40]!r}. Write true or 1 for a good answer, and false, 0 or -1 for a bad one"
    )
