"""What `evaluate` measures on each kind of row, beside any scorers."""

from typing import Any, ClassVar

import numpy as np

from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format
from recipes.data.formats.documents import Documents
from recipes.data.formats.labelled import DESIRABLE, UNDESIRABLE, Labelled
from recipes.data.formats.pairs import Pairs, ScoredPairs
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question
from recipes.data.types import BadRow, Example, Record
from recipes.evaluation import intervals
from recipes.evaluation.intervals import Estimate, estimate, ratio
from recipes.inference.answers import Answer
from recipes.inference.model import Choice
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

Result = dict[str, Any]  # of one record


class Evaluator:
    """Of rows with an answer: how likely the model finds its tokens."""

    format: ClassVar[type[Format]] = Answers
    uses_reference = False

    def matches_rows(self, start: list[Example]) -> bool:
        """Whether data whose first rows came out like this in its format is best measured so."""
        return any(not example.problem for example in start)

    def measure(self, record: Record, scores: list[Result], reference: list[Result] | None) -> Result:
        """From the model's scores of the record's sequences, and any reference's."""
        return scores[0]

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        tokens, prompts = column(results, "tokens"), column(results, "prompt_key")
        losses = [-log_prob for log_prob in column(results, "log_prob")]
        return {
            "perplexity": intervals.perplexity(losses, tokens, prompts, seed),
            "token_accuracy": intervals.share(np.divide, [column(results, "correct_tokens"), tokens], prompts),
            "entropy": ratio(column(results, "entropy"), tokens, prompts, seed).within(0.0),
        }


class DocumentEvaluator(Evaluator):
    format = Documents

    def matches_rows(self, start: list[Example]) -> bool:
        return next(("text" in example.row for example in start if not example.problem), False)


class PromptEvaluator(Evaluator):
    """Rows without answers are measured by scorers alone."""

    format = Prompts

    def matches_rows(self, start: list[Example]) -> bool:
        has_more = any(one.reference or one.expected_tool_calls or isinstance(one.problem, BadRow) for one in start)
        return super().matches_rows(start) and not has_more

    def measure(self, record: Record, scores: list[Result], reference: list[Result] | None) -> Result:
        return {}

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        return {}


class ChoiceEvaluator(PromptEvaluator):
    """The model picks one of `labels`, or else one of the row's own choices."""

    def __init__(self, labels: list[str] | None = None) -> None:
        self.labels = labels

    def matches_rows(self, start: list[Example]) -> bool:
        return any(example.choices for example in start)

    def check(self, examples: list[Example]) -> None:
        for example in examples:
            if not (self.labels or example.choices):
                raise Refusal(f"{example.location} has no choices, and other rows have. Add them, or remove the row.")
            if not example.reference.strip():
                raise Refusal(
                    f"{example.location} has no right answer. Add it, or name its column with --answer_columns."
                )
        known = {_key(label) for label in self.labels or ()}
        others = [example for example in examples if known and _key(example.reference) not in known]
        if others:
            problem = f"the right answer is none of --choices in {len(others):,} rows, as in {others[0].location}"
            if len(others) == len(examples):
                raise Refusal(f"{problem[0].upper()}{problem[1:]}. Write the choices as the rows do.")
            notice(f"{problem}; they count as wrong")

    def judged(self, choice: Choice, question: Question) -> Result:
        def is_right(text: str) -> bool:
            return _key(text) == _key(question.reference) if self.labels else text.strip() == question.reference.strip()

        if choice.missing:
            return {}
        result: Result = {"choice_accuracy": is_right(choice.text)}
        if choice.text_by_character is not None:
            result |= {"choice_accuracy_norm": is_right(choice.text_by_character), "probability": choice.probability}
        right_log_probs = [log_prob for text, log_prob in (choice.log_probs or {}).items() if is_right(text)]
        if right_log_probs:
            result["reference_log_prob"] = max(right_log_probs)
        return result

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        # A label's likelihood includes its end, so its length is no handicap to make up for.
        names = ["choice_accuracy"] if self.labels else ["choice_accuracy", "choice_accuracy_norm"]
        return {name: mean(results, name, seed) for name in names if name in results[0]}


class PairEvaluator(Evaluator):
    format = Pairs
    uses_reference = True

    def measure(self, record: Record, scores: list[Result], reference: list[Result] | None) -> Result:
        chosen, rejected = column(scores, "log_prob")
        result = {"chosen_is_longer": _chosen_is_longer(record), **scores[0], "rejected_log_prob": rejected}
        if reference:  # how much more the model prefers the chosen side than its reference does
            chosen_before, rejected_before = column(reference, "log_prob")
            result |= {"reference_log_prob": chosen_before, "reference_rejected_log_prob": rejected_before}
            result["margin"] = (chosen - chosen_before) - (rejected - rejected_before)
        return result

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        likelier = [result["log_prob"] > result["rejected_log_prob"] for result in results]
        found = super().metrics(results, seed)
        found["chosen_is_likelier"] = intervals.mean(likelier, column(results, "prompt_key"), seed)
        return found | _preference_metrics(results, seed)


class RewardModelEvaluator(Evaluator):
    format = ScoredPairs

    def measure(self, record: Record, scores: list[Result], reference: list[Result] | None) -> Result:
        chosen, rejected = column(scores, "score")
        sides = {"chosen_score": chosen, "rejected_score": rejected, "margin": chosen - rejected}
        return {"chosen_is_longer": _chosen_is_longer(record), **sides}

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        return _preference_metrics(results, seed)


class LabelEvaluator(Evaluator):
    format = Labelled
    uses_reference = True

    def matches_rows(self, start: list[Example]) -> bool:
        """Pairs alone are measured better as pairs."""
        return any("label" in example.annotations for example in start)

    def measure(self, record: Record, scores: list[Result], reference: list[Result] | None) -> Result:
        result = {"label": record["label"], **scores[0]}
        if reference:
            before = reference[0]["log_prob"]
            result |= {"reference_log_prob": before, "gain": result["log_prob"] - before}
        return result

    def metrics(self, results: list[Result], seed: int) -> dict[str, Estimate]:
        good, bad = ([result for result in results if result["label"] == label] for label in (True, False))
        found = super().metrics(good, seed) if good else {}
        if "gain" not in results[0]:
            return found
        for name, rows in ((DESIRABLE, good), (UNDESIRABLE, bad)):
            if rows:
                found[f"{name}_gain"] = mean(rows, "gain", seed)
        if good and bad:
            columns = [(r["gain"], 1, 0, 0) if r["label"] else (0, 0, r["gain"], 1) for r in results]
            found["margin"] = estimate(_margin, list(zip(*columns, strict=True)), column(results, "prompt_key"), seed)
        return found


def column(results: list[Result], name: str) -> list[Any]:
    return [result[name] for result in results]


def without_missing(results: list[Result]) -> list[Result]:
    """Return the results of the rows that count. A row that a server gave no answer to is neither right nor wrong."""
    return [result for result in results if "missing" not in result]


def mean(results: list[Result], name: str, seed: int) -> Estimate:
    return intervals.mean(column(results, name), column(results, "prompt_key"), seed)


def _key(label: str) -> str:
    return Answer.from_text(label).content.strip().casefold()


def _margin(good_gain: np.ndarray, good_count: np.ndarray, bad_gain: np.ndarray, bad_count: np.ndarray) -> np.ndarray:
    return good_gain / good_count - bad_gain / bad_count


def _chosen_is_longer(record: Record) -> float:
    """A tie counts half."""
    return float(np.heaviside(len(record["chosen_ids"]) - len(record["rejected_ids"]), 0.5))


def _preference_metrics(results: list[Result], seed: int) -> dict[str, Estimate]:
    prompts, found = column(results, "prompt_key"), {}
    if "margin" in results[0]:
        found["preference_accuracy"] = intervals.mean(
            [margin > 0 for margin in column(results, "margin")], prompts, seed
        )
        found["margin"] = mean(results, "margin", seed)
    return found | {"chosen_is_longer": mean(results, "chosen_is_longer", seed)}
