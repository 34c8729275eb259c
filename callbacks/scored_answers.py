"""The base class of a callback that has the model answer prompts at each evaluation, and scores the answers."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from accelerate.utils import gather_object
from transformers import PreTrainedModel, TrainerState, TrainingArguments

from callbacks.metric import MetricCallback
from trainers.runtime.errors import RunFailure
from trainers.runtime.processes import on_main_process, wait_for_all
from trainers.runtime.sharding import is_sharded

AnswerT = TypeVar("AnswerT")


class ScoredAnswersCallback(MetricCallback, Generic[AnswerT]):
    """Divides the prompts among the processes, and adds the answers' mean scores as metrics.

    A subclass says how prompts are answered, scored and shown.
    """

    def __init__(self, prompt_keys: Sequence[int]) -> None:
        """`prompt_keys` has a key for each prompt. Those with equal keys count as one in a confidence interval."""
        self.prompt_keys = prompt_keys
        # If True, an error of `score` at the last step is stored in `failure`, so the caller can save the model first.
        self.defers_last_failure = False

        # These are the results of the latest evaluation.
        self.answers: list[AnswerT] = []
        self.scores: dict[str, list[float]] = {}
        self.failure: RunFailure | None = None

    def answer(self, indices: Sequence[int], model: PreTrainedModel, args: TrainingArguments) -> list[AnswerT]:
        """Return the answers to the prompts at `indices`."""
        raise NotImplementedError

    def score(self, answers: Sequence[AnswerT], state: TrainerState) -> dict[str, list[float]]:
        """Return each metric's score for every answer, with NaN where the metric doesn't apply to an answer."""
        raise NotImplementedError

    @property
    def prompts_and_answers(self) -> list[dict[str, str]]:
        """The text of each "prompt" and of its latest "answer"."""
        raise NotImplementedError

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        """Answer all prompts, score the answers on the main process, and return each metric's mean score."""
        state = kwargs["state"]
        self.answers = self._answer_all_prompts(args, kwargs["model"])
        try:
            self.scores = on_main_process(lambda: self.score(self.answers, state))
        except RunFailure as error:
            is_last_step = state.global_step >= state.max_steps
            if not (self.defers_last_failure and is_last_step):
                raise
            self.failure = error
            self.scores = {}
        return {name: float(np.nanmean(scores)) for name, scores in self.scores.items()}

    def _answer_all_prompts(self, args: TrainingArguments, model: PreTrainedModel) -> list[AnswerT]:
        """Divide the prompts among the processes, and return all answers on each process, in the prompts' order."""
        # A sharded model runs only when all processes call it, so then each process answers every prompt.
        share_count = 1 if is_sharded(args) else args.world_size
        own_indices = range(args.process_index % share_count, len(self.prompt_keys), share_count)
        own_answers = self.answer(own_indices, model, args)

        wait_for_all()  # Gathering would time out while a slower process is still answering.
        answer_by_index = dict(gather_object(list(zip(own_indices, own_answers, strict=True))))
        return [answer_by_index[index] for index in range(len(self.prompt_keys))]
