"""Sample several answers to each prompt, score them, and keep all, the best, or the best and the worst as a pair."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from recipes.data.questions import Question, question_from_prompt
from recipes.data.tools import load_tools
from recipes.data.types import Example
from recipes.evaluation.settings import BestOfArguments
from recipes.inference.answers import Answer
from recipes.inference.model import Model
from recipes.scoring import scorers
from recipes.scoring.rewards import comparable_scores
from recipes.scoring.settings import JudgeArguments

_PROMPTS_AT_A_TIME = 8  # are scored and written together


class Sample(NamedTuple):
    answer: Answer
    scores: dict[str, float]
    score: float | None  # their weighted sum, unless no scorer applied or a reward model couldn't read it


class Batch(NamedTuple):
    prompts_done: int
    lines: str
    outcomes: Counter  # of its prompts


class BestOf:
    def __init__(
        self, model: Model, rows: list[Example], options: BestOfArguments, temperature: float, judge: JudgeArguments
    ) -> None:
        self.model, self.rows, self.options, self.temperature = model, rows, options, temperature
        self.questions = list(map(question_from_prompt, rows))
        self.scorers = []
        if options.reward_funcs and rows:
            scoring = scorers.Scoring(
                options.reward_funcs,
                self.questions,
                model.tokenizer,
                model.args,
                cache_dir=None,
                flag="--reward_funcs",
                judge=judge,
                has_tool_functions=bool(load_tools(model.data.tools).functions),
            )
            scoring.check(())
            scoring.use_journal(model.journal)
            self.scorers = scoring.scorers

    def batches(self, start: int = 0) -> Iterator[Batch]:
        count = self.options.num_samples
        self.model.expect(self.questions)
        for first in range(start, len(self.rows), _PROMPTS_AT_A_TIME):
            questions = self.questions[first : first + _PROMPTS_AT_A_TIME]
            answers = self.model.samples(questions, count, self.temperature, first)
            samples = self._scored([question for question in questions for _ in range(count)], answers)
            lines, outcomes = [], Counter[str]()
            for index, row in enumerate(self.rows[first : first + len(questions)]):
                outcome, kept = self._kept(row, samples[index * count : (index + 1) * count])
                outcomes[outcome] += 1
                lines += [json.dumps({"row": row.location, **one}, ensure_ascii=False) + "\n" for one in kept]
            yield Batch(first + len(questions), "".join(lines), outcomes)
        for scorer in self.scorers:
            scorer.finish()

    def _scored(self, questions: list[Question], answers: list[Answer]) -> list[Sample]:
        given = [index for index, answer in enumerate(answers) if not answer.missing]
        scorers = self.scorers if given else []  # a user's function may not expect empty lists
        found = iter(comparable_scores(scorers, [questions[i] for i in given], [answers[i] for i in given], {}))
        weights = self.options.reward_weights or [1.0] * len(self.scorers)
        samples = []
        for answer in answers:
            scores = {} if answer.missing else next(found)
            total = sum(
                weight * scores.get(scorer.name, 0) for scorer, weight in zip(self.scorers, weights, strict=True)
            )
            samples.append(Sample(answer, scores, total if scores or not self.scorers else None))
        return samples

    def _kept(self, example: Example, samples: list[Sample]) -> tuple[str, list[dict[str, Any]]]:
        """What became of the prompt, and its rows."""
        keep = self.options.keep
        asked = {"prompt": example.prompt}
        is_missing = all(one.answer.missing for one in samples)
        if is_missing and keep != "all":
            return "left out, as the server gave no answer", []
        if keep == "all":
            scored = [{"score": one.score, "scores": one.scores} if self.scorers else {} for one in samples]
            answers = [one.answer.to_json() | {"cut": one.answer.is_cut} for one in samples]
            outcome = "written without an answer, as the server gave none" if is_missing else "written"
            return outcome, [asked | answer | score for answer, score in zip(answers, scored, strict=True)]
        answered = (one for one in samples if one.answer.content.strip() or one.answer.tool_calls)
        usable: list[Any] = [one for one in answered if one.score is not None]
        # Trained on, an answer that was cut would teach the model to stop in the middle.
        whole = [one for one in usable if not one.answer.is_cut]
        if not whole:
            return "left out, as each answer was empty, unscored or cut at --max_new_tokens", []
        best, worst = max(whole, key=lambda one: one.score), min(usable, key=lambda one: one.score)
        if self.options.min_score is not None and best.score < self.options.min_score:
            return "left out, as the best answer is below --min_score", []
        asked = example.row  # with any tools and template arguments

        def answer(sample: Sample) -> Any:
            return [sample.answer.message()] if example.is_chat else sample.answer.text

        if keep == "best":
            is_tie = best.score <= worst.score and len(samples) > 1
            score = {"score": best.score} if self.scorers else {}
            outcome = "written, though all answers scored the same" if is_tie else "written"
            return outcome, [asked | {"completion": answer(best)} | score]
        if best.score <= worst.score:
            return "left out, as no answer scored less than the best", []
        sides = {"chosen": answer(best), "rejected": answer(worst)}
        return "written", [asked | sides | {"chosen_score": best.score, "rejected_score": worst.score}]
