"""Check a judge against the user's own grades (--judge_grades). The judge grades the answers that are in the rows.

rank correlation    1 if both put the answers in the same order, 0 if the orders are unrelated, -1 if they are opposite
the same grade      how often the judge's grade, converted to the user's scale, is the user's grade
by chance           how often that would happen if the judge's grades were shuffled among the rows
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from recipes.data.questions import question_from_prompt
from recipes.data.rows.columns import cell
from recipes.data.rows.values import as_number, as_text, as_truth
from recipes.data.types import BadRow, Example
from recipes.inference.answers import Answer
from recipes.scoring.judge import Judge
from trainers.runtime.console import table
from trainers.runtime.errors import Refusal, RunFailure

_MOST_GRADES_IN_TABLE = 11  # enough for a scale from 0 to 10


def graded_rows(judge: Judge, examples: Sequence[Example], column: str) -> list[dict[str, Any]]:
    """Return a result for each row that has a grade in `column`, with the judge's grade if it gave one."""
    questions = []
    answers = []
    grades = []
    for example in examples:
        grade = _users_grade(example, column)
        if grade is not None:
            questions.append(question_from_prompt(example)._replace(reference=_right_answer(example)))
            answers.append(Answer.from_text(example.removed_answer))
            grades.append(grade)
    if len(set(grades)) < 2:
        raise Refusal(f"--judge_grades: no column {column} has two different grades. Name one that has.")

    all_scores = judge(questions, answers, {})
    judge.finish()
    return [
        {"row": question.location, "prompt": question.prompt, "answer": answer.content, "grade": grade, **scores}
        for question, answer, grade, scores in zip(questions, answers, grades, all_scores, strict=True)
    ]


def agreement(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the figures for evaluation.json, from the result of `graded_rows`."""
    graded_by_both = pd.DataFrame([row for row in rows if Judge.name in row])
    if graded_by_both.empty:
        raise RunFailure("None of the judge's replies holds a grade. Use a model that can write JSON.")
    users_grades = graded_by_both["grade"]
    judges_grades = graded_by_both[Judge.name]

    scale = np.unique([row["grade"] for row in rows])
    converted = _nearest_on_scale(judges_grades.to_numpy(), scale)
    # Two unrelated graders both give a certain grade as often as the product of how often each gives it.
    same_by_chance = sum((converted == grade).mean() * (users_grades == grade).mean() for grade in scale)
    return {
        "rows": len(graded_by_both),
        "missing": len(rows) - len(graded_by_both),
        "rank_correlation": _rank_correlation(users_grades, judges_grades),
        "same_grade": float((converted == users_grades).mean()),
        "same_grade_by_chance": float(same_by_chance),
        "by_grade": [
            {"grade": grade, "rows": len(group), "judge": group.mean()}
            for grade, group in judges_grades.groupby(users_grades)
        ],
    }


def _nearest_on_scale(grades: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Stretch grades from 0 to 1 over the sorted `scale`, and return the nearest of its values for each."""
    stretched = scale[0] + grades * (scale[-1] - scale[0])
    distances = np.abs(stretched[:, None] - scale)  # [row, value on the scale]
    return scale[distances.argmin(axis=1)]


def _rank_correlation(first: pd.Series, second: pd.Series) -> float | None:
    """Return Spearman's correlation, or None if either side gives every row the same grade."""
    if first.nunique() < 2 or second.nunique() < 2:
        return None
    return float(first.rank().corr(second.rank()))


def describe_agreement(found: dict[str, Any]) -> str:
    """Return the text that is printed for the result of `agreement`."""
    correlation = found["rank_correlation"]
    correlation_text = "none, as all grades are equal" if correlation is None else f"{correlation:.2f}"
    lines = [
        f"The judge against your grades, on {found['rows']:,} rows; {found['missing']:,} more got no grade from it",
        f"  rank correlation   {correlation_text}",
        f"  the same grade     {found['same_grade']:.2f}, where chance gives {found['same_grade_by_chance']:.2f}",
    ]
    if len(found["by_grade"]) <= _MOST_GRADES_IN_TABLE:
        rows = [[f"{entry['grade']:g}", f"{entry['rows']:,}", f"{entry['judge']:.2f}"] for entry in found["by_grade"]]
        lines += ["", table([["your grade", "rows", "the judge's mean"], *rows])]
    return "\n".join(lines)


# Reading the rows.


def _right_answer(example: Example) -> str:
    """Return the reference to show the judge, or "". It is never the row's own answer, since that is being graded."""
    reference = _value_in_column(example, "reference")
    if reference:
        return str(reference)
    if example.reference != example.removed_answer:
        return str(example.reference)
    return ""


def _users_grade(example: Example, column: str) -> float | None:
    """Return the row's grade, or None if it has none. True counts as 1, and false as 0."""
    value = _value_in_column(example, column)
    try:
        text = as_text(value, column).strip().lower()
        if not text:
            return None
        if text in ("true", "false"):
            return float(bool(as_truth(value, column)))
        return as_number(value, column)
    except BadRow as error:
        raise Refusal(f"{example.location}: {error}.") from None


def _value_in_column(example: Example, column: str) -> object:
    """Return the row's value in a column or at a dotted path, or None if it has none there."""
    try:
        return cell(example.columns, column, "judge_grades")
    except BadRow:
        return None
