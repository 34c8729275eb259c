"""Score answers with a reward model, in the format that it was trained on."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from accelerate.utils import patch_environment

from recipes.config.arguments import DataArguments
from recipes.data.encode import encode_chunk
from recipes.data.formats.pairs import ScoredAnswers
from recipes.data.questions import Question
from recipes.data.types import Record, Row, images_in, new_turn
from recipes.inference.answers import Answer
from recipes.inference.model import InferenceArguments
from recipes.inference.saved_model import SavedModel
from recipes.scoring.base import Context, Scorer, Scores
from trainers.models.heads import SCORE_HEAD
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import random_state_kept
from trainers.runtime.sharding import zero3_init_disabled


class RewardModel(Scorer):
    applies_to_all = True

    def __init__(self, name: str, args: InferenceArguments, cache_dir: str | None) -> None:
        self.model = SavedModel(name, args, DataArguments(cache_dir=cache_dir))
        self.name = re.sub(r"[^\w.-]", "_", Path(self.model.source.name).name)
        if self.model.source.head is not SCORE_HEAD:
            raise Refusal(f"{name} is a language model, and gives no score. Train a reward model: `recipes reward`.")
        if self.model.source.adapter is None and self.model.source.config.num_labels != 1:
            raise Refusal(f"{name} is a classifier with several labels, and gives no single score.")
        self.model.pick_dtype(wants_exact=False)
        self._answers = self._too_long = self._noticed = 0

    def identity(self) -> str:
        return self.model.source.identity()

    def check(self, questions: Sequence[Question]) -> None:
        self._records(questions[:1], [questions[0].reference])

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        records = self._records(questions, [answer.content for answer in answers])
        self._count(len(answers), too_long=len(answers) - len(records))
        self.load()
        with random_state_kept():
            found = self.model.scores(self.model.format(ScoredAnswers), list(records.values()))
        scores = {index: sides[0]["score"] for index, sides in zip(records, found, strict=True)}
        for index, score in scores.items():
            if not math.isfinite(score):
                raise RunFailure(f"The reward model {self.name} gave {score} for {questions[index].location}.")
        return [{self.name: scores[index]} if index in scores else {} for index in range(len(answers))]

    def load(self) -> None:
        # Under FSDP only the main process would get the weights.
        with zero3_init_disabled(), patch_environment(fsdp_cpu_ram_efficient_loading=False), random_state_kept():
            self.model.model  # noqa: B018

    def release(self) -> None:
        self.model.release()

    def _count(self, answers: int, too_long: int) -> None:
        self._answers += answers
        self._too_long += too_long
        if self._too_long > 10 * self._noticed:
            self._noticed = self._too_long
            notice(
                f"{self._too_long:,} of {self._answers:,} answers so far are too long for the {self.model.positions:,} "
                f"positions of {self.name}, and are left out. Ask for shorter answers, or use another reward model"
            )

    def _records(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[int, Record]:
        """In the reward model's own format, by the answer's index. One that is too long for it has none."""
        format = self.model.format(ScoredAnswers, self.model.positions)
        examples = []
        for question, answer in zip(questions, answers, strict=True):
            prompt = question.prompt
            if images_in(prompt):
                raise Refusal(f"{question.location} has an image, which {self.name} can't see. Use another scorer.")
            if not isinstance(prompt, str) and self.model.trained_as != "chat":
                prompt = "\n\n".join(message["content"] for message in prompt)
            # The answer is put in afterwards: a row with an empty one would be dropped, and that deserves a score.
            row = Row(question.location, {self.model.prompt_column: prompt, "completion": "?"})
            [example] = self.model.recogniser(format).examples([row], set())
            examples.append(
                example.with_sides(example.prompt, [[new_turn("assistant", answer)] if example.is_chat else answer])
            )
        encoded, _ = encode_chunk(format, examples)
        return {index: example.records[0] for index, example in enumerate(encoded) if not example.problem}
