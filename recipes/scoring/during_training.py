"""The callback behind --metrics and a classifier's accuracy. It answers in the same loop as `recipes evaluate`."""

import sys
from collections.abc import Sequence

from transformers import PreTrainedModel, TrainerState, TrainingArguments

from callbacks.scored_answers import ScoredAnswersCallback
from recipes.config.values import instantiate
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format
from recipes.inference.answerer import Answerer, BatchSizes
from recipes.inference.answers import Answer
from recipes.inference.queries import Decoding, Query
from recipes.scoring.scorers import Scoring
from trainers.prefix_cache import PrefixCache, max_positions
from trainers.runtime.sharding import is_sharded

_FIELDS_THAT_MAKE_TOKENS = ("tokenizer", "vocab_size", "processor", "chat_template_kwargs", "template_date")


class AnswersCallback(ScoredAnswersCallback[Answer]):
    """At each evaluation in training, answers the eval prompts for the scorers: greedily, or with a label."""

    def __init__(self, scoring: Scoring, format: Format, max_new_tokens: int, labels: tuple[str, ...]) -> None:
        """`format` is the run's kind of row, from which the tokenizer and the chat template's settings are taken."""
        super().__init__([question.prompt_key for question in scoring.questions])
        self._scoring = scoring
        self._decoding = Decoding(max_new_tokens, labels=labels)
        token_settings = {name: getattr(format, name) for name in _FIELDS_THAT_MAKE_TOKENS}
        self._answer_format = instantiate(Answers, token_settings | {"max_length": sys.maxsize})
        # If True, batches are as large as memory allows, and the trainer's eval batch size is ignored.
        self.chooses_own_batch_size = False

    def answer(self, indices: Sequence[int], model: PreTrainedModel, args: TrainingArguments) -> list[Answer]:
        # The processes of a sharded model must form the same batches, although their free memory differs.
        follows_memory = self.chooses_own_batch_size and not is_sharded(args)
        greedy_size = None if follows_memory else args.eval_batch_size
        batch_sizes = BatchSizes(greedy_size, sampled=None, with_images=args.eval_batch_size)
        # This is made anew at each evaluation, since what it caches belongs to the present weights.
        answerer = Answerer(lambda: model, self._answer_format, max_positions(model), batch_sizes)
        answerer.prefixes = PrefixCache(model, max_prefixes=1)
        # The scorers get a written answer, even to a row that has choices of its own.
        questions = [self._scoring.questions[index]._replace(choices=()) for index in indices]
        return answerer.answer([Query(question, self._decoding) for question in questions])

    def score(self, answers: Sequence[Answer], state: TrainerState) -> dict[str, list[float]]:
        return self._scoring.by_metric(answers, state)

    @property
    def prompts_and_answers(self) -> list[dict[str, str]]:
        decode = self._answer_format.tokenizer.decode
        return [
            {"prompt": decode(question.prompt_ids), "answer": answer.text}
            for question, answer in zip(self._scoring.questions, self.answers, strict=True)
        ]
