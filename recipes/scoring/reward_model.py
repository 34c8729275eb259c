"""Score answers with a reward model. They are rendered in the format that the reward model was trained on."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from accelerate.utils import patch_environment

from recipes.config.arguments import DataArguments
from recipes.data.encode import encode_chunk
from recipes.data.formats.base import Format
from recipes.data.formats.pairs import ScoredAnswers
from recipes.data.questions import Question
from recipes.data.types import Example, Record, Row, images_in, new_turn
from recipes.inference.answers import Answer
from recipes.inference.local import LocalModel
from recipes.inference.settings import InferenceArguments
from recipes.scoring.base import Context, Scorer, Scores
from trainers.models.heads import SCORE_HEAD
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import preserve_random_state
from trainers.runtime.sharding import zero3_init_disabled


class RewardModel(Scorer):
    applies_to_all = True

    def __init__(self, name: str, args: InferenceArguments, cache_dir: str | None) -> None:
        """Open the reward model without loading its weights. Raise `Refusal` unless it gives a single score."""
        self.model = LocalModel.open(name, args, DataArguments(cache_dir=cache_dir))
        source = self.model.source
        self.name = re.sub(r"[^\w.-]", "_", Path(source.name).name)  # It becomes the name of a metric.
        if source.head is not SCORE_HEAD:
            raise Refusal(
                f"{name} is a language model, and gives no score. Train a reward model with `recipes reward`."
            )
        if source.adapter is None and source.config.num_labels != 1:
            raise Refusal(f"{name} is a classifier with several labels, but a reward model must give a single score.")
        self.model.pick_dtype(wants_exact=False)
        self._answers = 0
        self._answers_too_long = 0
        self._count_at_last_notice = 0

    def identity(self) -> str:
        """Return a text that identifies the reward model's weights."""
        return self.model.identity()

    def check(self, questions: Sequence[Question]) -> None:
        """Tokenise the first question, so that a row that the reward model can't read is refused early."""
        self._tokenise(questions[:1], [questions[0].reference])

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        """Return each answer's score. An answer that is too long for the reward model gets none."""
        records = self._tokenise(questions, [answer.content for answer in answers])
        self._report_long_answers(len(answers), too_long=len(answers) - len(records))
        self.load()
        with preserve_random_state():
            results = self.model.scores(self.model.format(ScoredAnswers), list(records.values()))

        all_scores: list[Scores] = [{} for _ in answers]
        for index, sides in zip(records, results, strict=True):
            score = sides[0]["score"]  # A single answer fills both sides of its record.
            if not math.isfinite(score):
                raise RunFailure(
                    f"The reward model {self.name} gave {score} for {questions[index].location}. A score must be a "
                    "finite number, so scoring has stopped."
                )
            all_scores[index] = {self.name: score}
        return all_scores

    def load(self) -> None:
        """Load the reward model's weights now, in full on every process."""
        # Every process needs all of its weights. ZeRO-3 would shard them, and FSDP would load them on only one.
        with zero3_init_disabled(), patch_environment(fsdp_cpu_ram_efficient_loading=False), preserve_random_state():
            _ = self.model.model  # The weights load when this property is first read.

    def release(self) -> None:
        """Free the memory of the reward model's weights."""
        self.model.release()

    def _report_long_answers(self, answers: int, too_long: int) -> None:
        """Count such answers. Tell the user at the first one, and again each time their number has grown tenfold."""
        self._answers += answers
        self._answers_too_long += too_long
        if self._answers_too_long > 10 * self._count_at_last_notice:
            self._count_at_last_notice = self._answers_too_long
            notice(
                f"{self._answers_too_long:,} of {self._answers:,} answers so far are too long for {self.name}, whose "
                f"context length is {self.model.positions:,} tokens. They get no score, and scoring continues. Ask for "
                "shorter answers, or use another reward model."
            )

    def _tokenise(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[int, Record]:
        """Return the reward model's tokens for each answer, by its index. One that is too long for it is left out."""
        format = self.model.format(ScoredAnswers, self.model.positions)
        examples = [
            self._example(question, answer, format) for question, answer in zip(questions, answers, strict=True)
        ]
        encoded, _ = encode_chunk(format, examples)
        return {index: example.records[0] for index, example in enumerate(encoded) if not example.problem}

    def _example(self, question: Question, answer: str, format: Format) -> Example:
        """Return a prompt and its answer as a row like those that the reward model was trained on."""
        prompt = question.prompt
        if images_in(prompt):
            raise Refusal(f"{question.location} has an image, which {self.name} can't see. Use another scorer.")
        if not isinstance(prompt, str) and self.model.trained_as != "chat":
            prompt = "\n\n".join(message["content"] for message in prompt)

        # The answer is put in afterwards. A row with an empty one would be dropped, but that too deserves a score.
        row = Row(question.location, {self.model.prompt_column: prompt, "completion": "?"})
        [example] = self.model.recogniser(format).examples([row], set())
        if example.is_chat:
            return example.with_prompt_and_answers(example.prompt, [[new_turn("assistant", answer)]])
        return example.with_prompt_and_answers(example.prompt, [answer])
