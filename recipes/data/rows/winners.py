"""Turn two answers, and a column that says which of them won, into a preference pair.

{"response_a": "5", "response_b": "6", "winner": "model_a"}        {"chosen": "5", "rejected": "6"}
"""

import re
from collections.abc import Mapping

from recipes.data.rows.remedies import columns_flag
from recipes.data.rows.values import as_bare_text, as_truth
from recipes.data.types import BadRow, Columns, Dropped, normalised_column_name

WINNER_FIELDS = ("response_a", "response_b", "winner", "a_wins")
_TIE_OR_EMPTY = re.compile(r"(tie|draw|both|neither|none|equal)\b.*|")
_FIRST_WINS_BY_WORD = {"a": True, "first": True, "b": False, "second": False}


def as_pair_if_it_has_winner(row: Columns, winner_columns: Mapping[str, str], given: Mapping[str, str]) -> Columns:
    """Return the row with `chosen` and `rejected`, or unchanged if it lacks the two answers or their verdict.

    `winner_columns` has the normalised name of the column for each of `WINNER_FIELDS`. `given` is --columns.
    """
    spellings = {normalised_column_name(name): name for name in row}
    columns = {field: spellings[name] for field, name in winner_columns.items() if name in spellings}
    verdict_column = columns.get("a_wins") or columns.get("winner")
    if not (verdict_column and "response_a" in columns and "response_b" in columns):
        return row

    first = columns["response_a"]
    second = columns["response_b"]
    verdict = as_bare_text(row[verdict_column], verdict_column).lower().removesuffix(".0")
    if _TIE_OR_EMPTY.fullmatch(verdict) or _is_marked_as_tie(row):
        raise Dropped("no winner")

    if "a_wins" in columns:
        first_wins = as_truth(row[verdict_column], verdict_column)
    else:
        first_wins = _names_first_answer(verdict, first, second)
    if first_wins is None:
        problem = f"field {verdict_column} is {verdict[:40]!r}, which names neither {first} nor {second}"
        if "a_wins" in columns:
            raise BadRow(f"{problem}. Write true or false")
        raise BadRow(
            f"{problem}. Write a, b or tie. Or, if the column is true or 1 where {first} won, pass "
            f"{columns_flag(given, a_wins=verdict_column)}"
        )

    others = {name: value for name, value in row.items() if name not in columns.values()}
    if first_wins:
        return others | {"chosen": row[first], "rejected": row[second]}
    return others | {"chosen": row[second], "rejected": row[first]}


def _is_marked_as_tie(row: Columns) -> bool:
    """Return whether a column such as `winner_tie` is true."""
    return any(as_truth(value, name) for name, value in row.items() if "tie" in _words(name.lower()))


def _names_first_answer(verdict: str, first_column: str, second_column: str) -> bool | None:
    """Return whether a verdict names the first answer or the second, or None if it names neither."""
    first_wins_by_name = {}
    for column in (first_column, second_column):
        first_wins_by_name[column.lower()] = column == first_column
        # By itself a number could count from 0 or from 1, so it has to be the one that ends a column's name.
        number = re.search(r"\d+$", column)
        if number:
            first_wins_by_name[number[0]] = column == first_column
    if verdict in first_wins_by_name:
        return first_wins_by_name[verdict]
    return _FIRST_WINS_BY_WORD.get(_words(verdict)[-1])


def _words(text: str) -> list[str]:
    return re.split(r"[\W_]", text)
