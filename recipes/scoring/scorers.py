"""Find the scorers that a flag names, and score the answers to a set of questions with them."""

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
from recipes.inference.answers import Answer
from recipes.inference.settings import InferenceArguments
from recipes.scoring.base import Context, Scorer, Scores
from recipes.scoring.built_in import ExactMatch, FieldAccuracy, JsonValid, ToolCallMatch
from recipes.scoring.functions import Function, TrlReward
from recipes.scoring.judge import Judge
from recipes.scoring.reward_model import RewardModel
from recipes.scoring.settings import SCORER_CHOICES, JudgeArguments
from recipes.storage.journal import Journal
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import preserve_random_state

_ROWS_WITH_IMAGES_PER_CALL = 8
_BUILT_IN = {scorer_class.name: scorer_class for scorer_class in (ExactMatch, JsonValid, FieldAccuracy)}
_TRL_REWARDS = [name for name in trl.rewards.__all__ if not name.endswith("_rewards")]  # Those are its modules.
_FUNCTION_IN_FILE = re.compile(r"(.+\.py):(\w+)")
_FUNCTION_IN_MODULE = re.compile(r"([\w.]+)[.:](\w+)")


class Scoring:
    """Some scorers, and the questions whose answers they score."""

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
        first_scorer: Scorer | None = None,
    ) -> None:
        """`flag` is the flag that gave the `names`, for messages. `tokenizer` is None for a served model.

        `first_scorer` comes before the named ones.
        """
        if not questions:
            raise Refusal(
                f"{flag} needs eval rows that have a prompt and a right answer. Add such rows, or remove {flag}."
            )
        self.questions = questions
        self.flag = flag
        self.tokenizer = tokenizer
        self.scorers = [
            Judge(judge) if judge and name == Judge.name else _load_scorer(name, tokenizer, args, cache_dir)
            for name in names
        ]
        if first_scorer:
            self.scorers.insert(0, first_scorer)

        self.metrics: list[str] = []
        self.higher_is_better: dict[str, bool] = {}
        for scorer in self.scorers:
            if isinstance(scorer, Function):
                scorer.prepare(questions, has_tool_functions)
            for metric in scorer.metrics(questions):
                self.metrics.append(metric)
                self.higher_is_better[metric] = scorer.higher_is_better(metric)

    def check(self, taken: Sequence[str], runs_tools: bool = False) -> None:
        """Try each scorer, and refuse a metric whose name is used twice or is among the `taken` names.

        With `runs_tools`, the user's functions aren't tried, since they may need the results of tool calls.
        """
        for name in self.metrics:
            if name in taken or self.metrics.count(name) > 1:
                raise Refusal(f"{self.flag}: two metrics would be named {name}. Rename the scorer, or remove one.")
        for scorer in self.scorers:
            if not (runs_tools and isinstance(scorer, Function)):
                scorer.check(self.questions)

        if self.scorers and ToolCallMatch.name not in self.metrics and self._prompts_have_tool_calls():
            notice(
                f"{self.flag} scores only the last turn of each chat. To also score the tool calls before it, add the "
                "scorer tool_call_match."
            )

    def use_journal(self, journal: Journal) -> None:
        """Have the judge keep its replies in this journal, so that a repeated command doesn't pay for them again."""
        for scorer in self.scorers:
            if isinstance(scorer, Judge):
                scorer.journal = journal

    def scores(self, answers: Sequence[Answer], context: Context | None = None) -> list[Scores]:
        """Return the scores of each answer, given one answer to each question."""
        all_scores: list[Scores] = [{} for _ in answers]
        with preserve_random_state():
            for scorer in self.scorers:
                for batch in self._batches(scorer, answers):
                    batch_questions = [self.questions[index] for index in batch]
                    batch_answers = [answers[index] for index in batch]
                    for index, scores in zip(batch, scorer(batch_questions, batch_answers, context or {}), strict=True):
                        all_scores[index] |= {name: value for name, value in scores.items() if name in self.metrics}
                scorer.finish()
                scorer.release()  # Training may need the memory.
        return all_scores

    def by_metric(self, answers: Sequence[Answer], state: TrainerState) -> dict[str, list[float]]:
        """Score the answers of a model in training. Return each metric's values, with NaN where it has none."""
        all_scores = self.scores(answers, {"trainer_state": state})
        for name in self.metrics:
            if not any(name in scores for scores in all_scores):
                raise RunFailure(
                    f"The scorer {name} gave none of the {len(all_scores):,} answers a score. Check that it suits "
                    "these rows."
                )
        return {name: [float(scores.get(name, math.nan)) for scores in all_scores] for name in self.metrics}

    def _prompts_have_tool_calls(self) -> bool:
        prompts = (question.prompt for question in self.questions)
        return any(has_tool_turns(prompt) for prompt in prompts if not isinstance(prompt, str))

    def _batches(self, scorer: Scorer, answers: Sequence[Answer]) -> list[list[int]]:
        """Return the indices of the answers that a scorer scores, grouped into the calls that it gets."""
        scores_earlier_turns = isinstance(scorer, ToolCallMatch)
        indices = [
            index
            for index, question in enumerate(self.questions)
            if (scores_earlier_turns or not question.is_earlier_turn) and not answers[index].missing
        ]
        # A function gets its rows' images decoded, and those of all rows wouldn't fit in memory.
        gets_images = isinstance(scorer, Function) and any(images_in(question.prompt) for question in self.questions)
        if not gets_images:
            return [indices]
        size = _ROWS_WITH_IMAGES_PER_CALL
        return [indices[start : start + size] for start in range(0, len(indices), size)]


def scorer_options(use_cpu: bool, trust_remote_code: bool, max_new_tokens: int) -> InferenceArguments:
    """Return the `args` of `Scoring` during training: how a reward model is loaded, and how long an answer may be."""
    return InferenceArguments(use_cpu=use_cpu, trust_remote_code=trust_remote_code, max_new_tokens=max_new_tokens)


def names_a_model(name: str) -> bool:
    """Return whether a scorer's name is the hub id or the folder of a reward model."""
    is_built_in = name in (*_BUILT_IN, Judge.name, ToolCallMatch.name, *_TRL_REWARDS)
    is_python_file = re.search(r"\.py(:\w+)?$", name)
    if isinstance(name, PythonValue) or is_built_in or is_python_file:
        return False
    return "/" in name or Path(name).expanduser().is_dir()


def _load_scorer(
    name: str, tokenizer: PreTrainedTokenizerBase | None, args: InferenceArguments, cache_dir: str | None
) -> Scorer:
    """Return the scorer that one value of --metrics or --reward_funcs names."""
    if isinstance(name, PythonValue):
        return Function(name.value, tokenizer, is_from_python=True)
    if name == ToolCallMatch.name:
        return ToolCallMatch(tokenizer)
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    name_in_trl = name.removeprefix("trl.rewards.")
    if name_in_trl in _TRL_REWARDS:
        return TrlReward(_trl_reward_function(name_in_trl, args.max_new_tokens), tokenizer)
    if names_a_model(name):
        return RewardModel(name, args, cache_dir)

    match = _FUNCTION_IN_FILE.fullmatch(name) or _FUNCTION_IN_MODULE.fullmatch(name)
    if match and not name.endswith(".py"):
        module, function_name = match.groups()
        return Function(load_callable(module, function_name), tokenizer)
    raise Refusal(f"{name} is not a scorer. Choose from {SCORER_CHOICES}")


def _trl_reward_function(name: str, max_new_tokens: int) -> Callable:
    """Return a function of `trl.rewards`. A factory, whose name starts with get_, is called with the length limit."""
    function = getattr(trl.rewards, name)
    if not name.startswith("get_"):
        return function
    lengths = {
        "max_len": max_new_tokens,
        "max_completion_len": max_new_tokens,
        "soft_punish_cache": max(max_new_tokens // 5, 1),
    }
    parameters = inspect.signature(function).parameters
    return function(**{key: value for key, value in lengths.items() if key in parameters})
