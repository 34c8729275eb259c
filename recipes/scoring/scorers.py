"""All that judges an answer: a built-in, a function like TRL's reward functions, a reward model or a served one."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import trl.rewards
from transformers import PreTrainedTokenizerBase, TrainerState

from recipes.config.code import load_callable
from recipes.config.values import PythonValue
from recipes.data.questions import Question
from recipes.data.render.tools import has_tool_turns
from recipes.data.types import images_in
from recipes.inference.answers import Answer, AnswerReader
from recipes.inference.model import InferenceArguments
from recipes.scoring.base import Context, ExactMatch, FieldAccuracy, JsonValid, Scorer, Scores, ToolCallMatch
from recipes.scoring.functions import Function, TrlReward
from recipes.scoring.judge import Judge
from recipes.scoring.reward_model import RewardModel
from recipes.scoring.settings import SCORER_CHOICES, JudgeArguments
from recipes.storage.journal import Journal
from trainers.generation import Drawn
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import random_state_kept

_IMAGE_ROWS_A_CALL = 8
_BUILT_IN = {kind.name: kind for kind in (ExactMatch, JsonValid, FieldAccuracy)}
_TRL_REWARDS = [name for name in trl.rewards.__all__ if not name.endswith("_rewards")]  # those are its modules


class Scoring:
    """The scorers that `names` stand for, on these questions."""

    def __init__(
        self,
        names: Sequence[str],
        questions: Sequence[Question],
        tokenizer: PreTrainedTokenizerBase | None,
        args: InferenceArguments,
        cache_dir: str | None,
        flag: str = "--metrics",
        judge: JudgeArguments | None = None,
        has_tool_functions: bool = False,
    ) -> None:
        if not questions:
            raise Refusal(f"{flag} needs eval rows with a prompt and a right answer. Add some, or leave it out.")
        self.questions, self.flag, self.tokenizer = questions, flag, tokenizer
        self.scorers = [
            Judge(judge) if judge and name == Judge.name else _scorer(name, tokenizer, args, cache_dir)
            for name in names
        ]
        self.metrics: list[str] = []
        self.higher_is_better: dict[str, bool] = {}
        for scorer in self.scorers:
            if isinstance(scorer, Function):
                scorer.prepare(questions, has_tool_functions)
            for metric in scorer.metrics(questions):
                self.metrics.append(metric)
                self.higher_is_better[metric] = scorer.higher_is_better(metric)

    def check(self, taken: Sequence[str], runs_tools: bool = False) -> None:
        """`taken` are the names that are reported anyway. A function may need tools' results, and isn't tried then."""
        for name in self.metrics:
            if name in taken or self.metrics.count(name) > 1:
                raise Refusal(f"{self.flag}: two results would be named {name}. Rename the scorer, or leave one out.")
        for scorer in self.scorers:
            if not (runs_tools and isinstance(scorer, Function)):
                scorer.check(self.questions)
        chats = (question.prompt for question in self.questions if not isinstance(question.prompt, str))
        if self.scorers and ToolCallMatch.name not in self.metrics and any(map(has_tool_turns, chats)):
            notice(f"{self.flag} scores each chat's last turn, and not the tool calls before it; tool_call_match does")

    def use_journal(self, journal: Journal) -> None:
        for scorer in self.scorers:
            if isinstance(scorer, Judge):
                scorer.journal = journal

    def scores(self, answers: Sequence[Answer], context: Context | None = None) -> list[Scores]:
        rows: list[Scores] = [{} for _ in answers]
        with random_state_kept():
            for scorer in self.scorers:
                takes_all = isinstance(scorer, ToolCallMatch)
                taken = [index for index, question in enumerate(self.questions) if takes_all or not question.is_earlier]
                taken = [index for index in taken if not answers[index].missing]
                found: list[Scores] = []
                for batch in self._batches(scorer, taken):
                    found += scorer([self.questions[i] for i in batch], [answers[i] for i in batch], context or {})
                for index, scores in zip(taken, found, strict=True):
                    rows[index] |= {name: value for name, value in scores.items() if name in self.metrics}
                scorer.finish()
                scorer.release()  # the room may be needed for training
        return rows

    def _batches(self, scorer: Scorer, indices: list[int]) -> list[list[int]]:
        """Return all rows as one batch, unless a function would get all their images decoded at once."""
        if not (isinstance(scorer, Function) and any(images_in(question.prompt) for question in self.questions)):
            return [indices]
        return [indices[start : start + _IMAGE_ROWS_A_CALL] for start in range(0, len(indices), _IMAGE_ROWS_A_CALL)]

    def by_metric(self, drawn: Sequence[Drawn], state: TrainerState) -> dict[str, list[float]]:
        reader = AnswerReader(self.tokenizer)
        answers = [reader.read(question, *one) for question, one in zip(self.questions, drawn, strict=True)]
        rows = self.scores(answers, {"trainer_state": state})
        for name in self.metrics:
            if not any(name in row for row in rows):
                raise RunFailure(f"The scorer {name} applied to none of the {len(rows):,} answers. Correct it.")
        return {name: [float(row.get(name, math.nan)) for row in rows] for name in self.metrics}


def scorer_options(use_cpu: bool, trust_remote_code: bool, max_new_tokens: int) -> InferenceArguments:
    """Return the `args` of `Scoring` during training: how a reward model is loaded, and how long an answer may be."""
    return InferenceArguments(use_cpu=use_cpu, trust_remote_code=trust_remote_code, max_new_tokens=max_new_tokens)


def _scorer(
    name: str, tokenizer: PreTrainedTokenizerBase | None, args: InferenceArguments, cache_dir: str | None
) -> Scorer:
    if isinstance(name, PythonValue):
        return Function(name.value, tokenizer, is_from_python=True)
    if name == ToolCallMatch.name:
        return ToolCallMatch(tokenizer)
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    if name.removeprefix("trl.rewards.") in _TRL_REWARDS:
        return TrlReward(_trl_reward(name.removeprefix("trl.rewards."), args.max_new_tokens), tokenizer)
    if names_a_model(name):
        return RewardModel(name, args, cache_dir)
    match = re.fullmatch(r"(.+\.py):(\w+)", name) or re.fullmatch(r"([\w.]+)[.:](\w+)", name)
    if match and not name.endswith(".py"):
        return Function(load_callable(match[1], match[2]), tokenizer)
    raise Refusal(f"{name} is no scorer. Name {SCORER_CHOICES}")


def names_a_model(name: str) -> bool:
    if (
        isinstance(name, PythonValue)
        or name in (*_BUILT_IN, Judge.name, ToolCallMatch.name, *_TRL_REWARDS)
        or re.search(r"\.py(:\w+)?$", name)
    ):
        return False
    return "/" in name or Path(name).expanduser().is_dir()


def _trl_reward(name: str, longest: int) -> Callable:
    """Those that are made by a `get_` function are fitted to the `longest` answer."""
    function = getattr(trl.rewards, name)
    if not name.startswith("get_"):
        return function
    lengths = {"max_len": longest, "max_completion_len": longest, "soft_punish_cache": max(longest // 5, 1)}
    return function(**{key: value for key, value in lengths.items() if key in inspect.signature(function).parameters})
