"""Turn scorers into the `reward_funcs` that TRL's trainers take."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from recipes.data.formats.rollouts import stored_question
from recipes.data.questions import Question
from recipes.data.types import Record
from recipes.inference.answer_reader import AnswerReader
from recipes.inference.answers import Answer, with_calls
from recipes.scoring.arguments import Completion
from recipes.scoring.base import PER_ANSWER_CONTEXT, Context, Scorer, Scores
from trainers.runtime.errors import RunFailure
from trainers.runtime.processes import on_each_process

# What TRL passes besides the columns. A user's function gets these as TRL made them.
_CONTEXT = (*PER_ANSWER_CONTEXT, "trainer_state", "log_extra", "log_metric")


def reward_functions(
    scorers: Sequence[Scorer], tokenizer: PreTrainedTokenizerBase, end_ids: Sequence[int]
) -> list[Callable]:
    """Return one reward function for each scorer. `end_ids` are the tokens that end an answer."""
    for scorer in scorers:
        on_each_process(scorer.load)
    batch_scorer = _BatchScorer(scorers, tokenizer, end_ids)
    return [batch_scorer.reward_function(scorer) for scorer in scorers]


def comparable_scores(
    scorers: Sequence[Scorer], questions: Sequence[Question], answers: Sequence[Answer], context: Context
) -> list[Scores]:
    """Return each answer's score from each scorer, for ranking answers against each other.

    An answer that a reward model or the judge couldn't score gets no scores at all. Counting the missing one as 0 could
    make it the best of its group.
    """
    all_scores: list[Scores] = [{} for _ in answers]
    for scorer in scorers:
        for scores, own_scores in zip(all_scores, scorer(questions, answers, context), strict=True):
            if scorer.name in own_scores:
                scores[scorer.name] = float(own_scores[scorer.name])
    required = {scorer.name for scorer in scorers if scorer.applies_to_all}
    return [scores if required <= scores.keys() else {} for scores in all_scores]


class _BatchScorer:
    """Runs all scorers when TRL calls the first reward function, since one's failure removes the others' scores."""

    def __init__(self, scorers: Sequence[Scorer], tokenizer: PreTrainedTokenizerBase, end_ids: Sequence[int]) -> None:
        self.scorers = scorers
        self.reader = AnswerReader(tokenizer)
        self.end_ids = {*end_ids, *tokenizer.all_special_ids}
        self.batch_scores: list[Scores] = []

    def reward_function(self, scorer: Scorer) -> Callable:
        """Return the function that gives TRL one scorer's rewards. TRL logs them under its `__name__`."""

        def function(stored_row: list[Record], **kwargs: Any) -> list[float | None]:
            if scorer is self.scorers[0]:
                context = {name: kwargs[name] for name in _CONTEXT if name in kwargs}
                self.batch_scores = on_each_process(lambda: self._score(stored_row, context))
            return [scores.get(scorer.name) for scores in self.batch_scores]

        function.__name__ = scorer.name
        return function

    def _score(self, records: list[Record], context: Context) -> list[Scores]:
        """Return each sampled answer's scores. `records` has each answer's row, and `context` has the answers."""
        questions = [stored_question(record) for record in records]
        answers = list(map(self._read_answer, questions, context["completion_ids"], context["completions"]))
        try:
            return comparable_scores(self.scorers, questions, answers, context)
        except RunFailure as error:
            raise RunFailure(
                f"{error} A run can't resume once its reward has changed. To continue from a checkpoint's weights, "
                "pass that checkpoint as the model, with a new --output_dir."
            ) from error

    def _read_answer(self, question: Question, ids: list[int], completion: Completion) -> Answer:
        """Return the answer that TRL has sampled, given its token ids and its entry in `completions`."""
        is_truncated = ids[-1] not in self.end_ids
        if isinstance(completion, str) or len(completion) == 1:
            ids_without_end = ids if is_truncated else ids[:-1]
            return self.reader.read(question, ids_without_end, is_truncated)._replace(ids=ids)

        # Tools were run, and TRL has split the answer into turns. The last may be a tool's result.
        earlier_turns = list(completion)
        last_turn = earlier_turns.pop() if earlier_turns[-1]["role"] == "assistant" else {}
        # A truncated turn may be unfinished reasoning, so its text is not taken for an answer.
        text = "" if is_truncated else last_turn.get("content", "").strip()
        answer = Answer.from_text(text, is_truncated)
        reasoning = last_turn.get("reasoning_content") or last_turn.get("thinking") or answer.reasoning
        answer = answer._replace(reasoning=reasoning, ids=ids, turns=earlier_turns)
        return with_calls(answer, last_turn.get("tool_calls", ()), self.reader.call_opening)
