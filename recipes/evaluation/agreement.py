"""How well the judge's grades agree with the user's own, for the rows' own answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from recipes.data.questions import question_from_prompt
from recipes.data.rows.messages import as_number, as_text, as_truth
from recipes.data.types import BadRow, Example, normalised_column_name
from recipes.inference.answers import Answer
from recipes.scoring.judge import Judge
from trainers.runtime.console import table
from trainers.runtime.errors import Refusal, RunFailure


def graded_rows(judge: Judge, examples: Sequence[Example], column: str) -> list[dict[str, Any]]:
    """Those that have a grade of the user's, with the judge's where its reply could be read."""
    grades = {index: _own_grade(example, column) for index, example in enumerate(examples)}
    grades = {index: grade for index, grade in grades.items() if grade is not None}
    if len(set(grades.values())) < 2:
        raise Refusal(f"--judge_grades: no column {column} has two different grades. Name one that has.")
    chosen = [examples[index] for index in grades]
    answers = [Answer.from_text(example.removed_answer) for example in chosen]
    asked = [question_from_prompt(example)._replace(reference=_right_answer(example)) for example in chosen]
    judged = zip(asked, answers, grades.values(), judge(asked, answers, {}), strict=True)
    judge.finish()
    return [
        {"row": question.location, "prompt": question.prompt, "answer": answer.content, "grade": grade, **scores}
        for question, answer, grade, scores in judged
    ]


def agreement(rows: list[dict[str, Any]]) -> dict[str, Any]:
    both = pd.DataFrame([row for row in rows if Judge.name in row])
    if both.empty:
        raise RunFailure("None of the judge's replies holds a grade. Use a model that can write JSON.")
    own, judged = both["grade"], both[Judge.name]
    levels = np.unique([row["grade"] for row in rows])
    on_own_scale = levels[0] + judged.to_numpy() * (levels[-1] - levels[0])
    nearest = levels[np.abs(on_own_scale[:, None] - levels).argmin(1)]
    has_spread = own.nunique() > 1 and judged.nunique() > 1
    return {
        "rows": len(both),
        "missing": len(rows) - len(both),
        "rank_correlation": float(own.rank().corr(judged.rank())) if has_spread else None,
        "same_grade": float((nearest == own).mean()),
        "same_grade_by_chance": float(sum((nearest == level).mean() * (own == level).mean() for level in levels)),
        "by_grade": [{"grade": g, "rows": len(part), "judge": part.mean()} for g, part in judged.groupby(own)],
    }


def describe_agreement(found: dict[str, Any]) -> str:
    correlation = found["rank_correlation"]
    lines = [
        f"The judge against your grades, on {found['rows']:,} rows; {found['missing']:,} more got no grade from it",
        f"  rank correlation   {'none, as all grades are equal' if correlation is None else f'{correlation:.2f}'}",
        f"  the same grade     {found['same_grade']:.2f}, where chance gives {found['same_grade_by_chance']:.2f}",
    ]
    rows = [[f"{one['grade']:g}", f"{one['rows']:,}", f"{one['judge']:.2f}"] for one in found["by_grade"]]
    return "\n".join(
        [*lines, "", table([["your grade", "rows", "the judge's mean"], *rows])] if len(rows) < 12 else lines
    )


def _right_answer(example: Example) -> str:
    """The row's own answer is what is graded, so the right one can only stand in another column."""
    beside = example.reference if example.reference != example.removed_answer else ""
    return str(_cell(example, "reference") or beside)


def _cell(example: Example, column: str) -> Any:
    return next(
        (
            value
            for name, value in example.columns.items()
            if normalised_column_name(name) == normalised_column_name(column)
        ),
        None,
    )


def _own_grade(example: Example, column: str) -> float | None:
    value = _cell(example, column)
    try:
        text = as_text(value, column).strip().lower()
        if text in ("true", "false"):
            return float(bool(as_truth(value, column)))
        return as_number(value, column) if text else None
    except BadRow as error:
        raise Refusal(f"{example.location}: {error}.") from None
