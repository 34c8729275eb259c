"""Scorers as TRL's `reward_funcs`."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from recipes.data.formats.rollouts import stored_question
from recipes.data.questions import Question
from recipes.data.types import Record
from recipes.inference.answers import Answer, AnswerReader, with_calls
from recipes.scoring.base import PER_ANSWER_CONTEXT, Scorer
from trainers.runtime.errors import RunFailure
from trainers.runtime.processes import on_each_process

# What TRL passes beside the columns. A user's function gets these as TRL made them.
_CONTEXT = (*PER_ANSWER_CONTEXT, "trainer_state", "log_extra", "log_metric")


def reward_functions(
    scorers: Sequence[Scorer], tokenizer: PreTrainedTokenizerBase, end_ids: Sequence[int]
) -> list[Callable]:
    """One for each. An answer that a reward model can't read gets no reward from any, so the first runs them all."""
    for scorer in scorers:
        on_each_process(scorer.load)
    reader, ends = AnswerReader(tokenizer), {*end_ids, *tokenizer.all_special_ids}
    rewards: list[dict[str, float]] = []

    def read(question: Question, ids: list[int], turns: Any) -> Answer:
        is_cut = ids[-1] not in ends
        if isinstance(turns, str) or len(turns) == 1:
            return reader.read(question, ids if is_cut else ids[:-1], is_cut)._replace(ids=ids)
        # Tools were run, and TRL has taken the turns apart. One that was cut may be unfinished reasoning.
        *before, last = turns if turns[-1]["role"] == "assistant" else [*turns, {}]
        answer = Answer.from_text("" if is_cut else last.get("content", "").strip(), is_cut)
        reasoning = last.get("reasoning_content") or last.get("thinking") or answer.reasoning
        answer = answer._replace(reasoning=reasoning, ids=ids, turns=before)
        return with_calls(answer, last.get("tool_calls", ()), reader.call_opening)

    def score(rows: list[Record], context: dict[str, Any]) -> list[dict[str, float]]:
        questions = list(map(stored_question, rows))
        answers = list(map(read, questions, context["completion_ids"], context["completions"]))
        try:
            return comparable_scores(scorers, questions, answers, context)
        except RunFailure as error:
            raise RunFailure(
                f"{error} A changed reward is a changed run: to go on from a checkpoint's weights, name it as the "
                "model, with a new --output_dir."
            ) from error

    def function_of(scorer: Scorer) -> Callable:
        def function(stored_row: list[Record], **kwargs: Any) -> list[float | None]:
            if scorer is scorers[0]:
                context = {name: kwargs[name] for name in _CONTEXT if name in kwargs}
                rewards[:] = on_each_process(lambda: score(stored_row, context))
            return [scores.get(scorer.name) for scores in rewards]

        function.__name__ = scorer.name
        return function

    return list(map(function_of, scorers))


def comparable_scores(
    scorers: Sequence[Scorer], questions: Sequence[Question], answers: Sequence[Answer], context: dict[str, Any]
) -> list[dict[str, float]]:
    """Each answer's score by scorer. One that a model left out has none: 0 may be the best of its group."""
    columns = {scorer.name: scorer(questions, answers, context) for scorer in scorers}
    needed = {scorer.name for scorer in scorers if scorer.applies_to_all}
    found = [
        {name: float(rows[index][name]) for name, rows in columns.items() if name in rows[index]}
        for index in range(len(answers))
    ]
    return [scores if needed <= scores.keys() else {} for scores in found]
