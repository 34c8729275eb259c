"""`general`: the bundled regression set, which shows whether a model can still do simple everyday tasks.

Its rows are in general.jsonl. A language model wrote them for this project, and a program checks the answers:

    {"question": "What is the capital of France?", "answer": "Paris", "kind": "facts", "check": {"mentions": ["Paris"]}}

    mentions   The answer has at least one of these as whole words, in any case.
    avoids     The answer has none of these.
    matches    The whole answer matches this regular expression.
    json       The answer contains this JSON value.

`answer` is only an example of an answer that passes. The rows and the checks are frozen, so that scores from
different releases can be compared.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recipes.data.questions import Question
from recipes.inference.answers import Answer
from recipes.scoring.base import Context, Scorer, Scores
from recipes.scoring.json_values import is_same_json

ROWS_FILE = Path(__file__).with_name("general.jsonl")
MAX_NEW_TOKENS = 64  # Every right answer fits into this, with a sentence before it.
# The patterns backtrack, and a model that repeats itself may write a very long answer if it is allowed to.
_CHARACTERS_CHECKED = 2000


class PassRate(Scorer):
    """1 if the answer passes its row's check. Each kind of row is also a metric of its own."""

    name = "pass_rate"

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        kinds = dict.fromkeys(question.columns["kind"] for question in questions)
        return [self.name, *(f"{self.name}/{kind}" for kind in kinds)]

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        all_scores: list[Scores] = []
        for question, answer in zip(questions, answers, strict=True):
            has_passed = passes(answer.content, question.columns["check"])
            all_scores.append({self.name: has_passed, f"{self.name}/{question.columns['kind']}": has_passed})
        return all_scores


def passes(answer: str, check: dict[str, Any]) -> bool:
    """Return whether an answer, without its reasoning, passes a row's check."""
    answer = answer.strip()[:_CHARACTERS_CHECKED]
    if "matches" in check:
        return re.fullmatch(check["matches"], answer) is not None
    if "json" in check:
        return _contains_json(answer, check["json"])
    has_right_words = any(_mentions(answer, words) for words in check["mentions"])
    has_wrong_words = any(_mentions(answer, words) for words in check.get("avoids", ()))
    return has_right_words and not has_wrong_words


def _mentions(answer: str, words: str) -> bool:
    """Return whether the words stand by themselves in the answer. 5 is not in 15, -5, 2.5 or 5,000."""
    pattern = rf"(?<![\w-])(?<!\d[.,]){re.escape(words)}(?!\w|[.,]\d)"
    return re.search(pattern, answer, re.IGNORECASE) is not None


def _contains_json(answer: str, expected: object) -> bool:
    """Return whether the answer has this JSON value anywhere, such as in a code block."""
    for opening in re.finditer(r"[{\[]", answer):
        try:
            value, _ = json.JSONDecoder().raw_decode(answer, opening.start())
        except (ValueError, RecursionError):
            continue
        if is_same_json(value, expected):
            return True
    return False
