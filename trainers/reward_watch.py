"""Tell the user when the rewards give the model nothing to learn from, and why.

GRPO and RLOO sample a *group* of answers to each prompt, and learn from the differences between their rewards. Here a
tensor of rewards has the shape (groups, answers), with NaN for an answer that has no reward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from trainers.runtime.console import gist, notice
from trainers.runtime.errors import RunFailure

_BATCHES_BEFORE_WARNING = 10  # Both count generation batches.
_BATCHES_BETWEEN_WARNINGS = 100
_LOGGED_ANSWER_WIDTH = 160  # characters

Prompt = str | list[dict[str, Any]]  # a text, or a chat's messages


class SampledAnswer(NamedTuple):
    prompt: Prompt
    token_ids: list[int]


def has_unequal_rewards(rewards: torch.Tensor) -> torch.Tensor:
    """Return, for each group, whether one of its answers has a higher reward than another. NaN is ignored."""
    highest = rewards.nan_to_num(-torch.inf).amax(1)
    lowest = rewards.nan_to_num(torch.inf).amin(1)
    return highest > lowest


def describe_best_and_worst(
    rewards: torch.Tensor, answers: list[SampledAnswer], tokenizer: PreTrainedTokenizerBase
) -> list[str]:
    """Return lines for the log that show one prompt with its best and its worst answer.

    The prompt is the first whose answers have unequal rewards, or else the first of all. `answers` has the answers of
    all groups, one group after another.
    """
    group = int(has_unequal_rewards(rewards).int().argmax())
    group_size = rewards.shape[1]
    group_rewards = rewards[group]
    group_answers = answers[group * group_size : (group + 1) * group_size]
    best_first = group_rewards.nan_to_num(-torch.inf).argsort(descending=True, stable=True).tolist()

    lines = [f"  prompt: {gist(group_answers[0].prompt)}"]
    for index in (best_first[0], best_first[-1]):
        reward = "none" if group_rewards[index].isnan() else f"{group_rewards[index]:.4g}"
        text = tokenizer.decode(group_answers[index].token_ids)
        lines.append(f"  reward {reward}: {gist(text, _LOGGED_ANSWER_WIDTH)}")
    return lines


@dataclass
class RewardWatch:
    """Warns when the rewards teach nothing for many generation batches, and stops a run that gets no rewards at all.

    All processes see the same rewards, so they all decide alike. The fields are stored in checkpoints by their names.
    """

    batches: int = 0  # the generation batches so far
    unscored: int = 0  # how many of the latest batches in a row had no reward at all
    idle: int = 0  # how many of the latest batches in a row had no group with unequal rewards
    cause: str = ""  # why the latest batch had no such group
    applied: list[str] = field(default_factory=list)  # the reward functions that have scored any answer

    def record_batch(
        self,
        scores_by_function: dict[str, torch.Tensor],
        rewards: torch.Tensor,
        is_truncated: torch.Tensor,
        answers_are_identical: bool,
    ) -> None:
        """Count one generation batch, and warn or raise `RunFailure` if the rewards have been useless for too long.

        `rewards` and `is_truncated` have the shape (groups, answers). An answer that the loss ignores must have NaN as
        its reward. `answers_are_identical` says that every group consists of copies of one answer.
        """
        self.batches += 1
        scoring_functions = [name for name, scores in scores_by_function.items() if not scores.isnan().all()]
        self.applied = sorted({*self.applied, *scoring_functions})
        self.unscored = 0 if scoring_functions else self.unscored + 1
        if has_unequal_rewards(rewards).any():
            self.idle = 0
            self.cause = ""
        else:
            self.idle += 1
            self.cause = _why_nothing_is_learnt(bool(scoring_functions), rewards, is_truncated, answers_are_identical)

        function_names = list(scores_by_function)
        if self.unscored >= _BATCHES_BEFORE_WARNING:
            raise _no_rewards_failure(function_names, self.unscored)
        if self.idle % _BATCHES_BETWEEN_WARNINGS == _BATCHES_BEFORE_WARNING:
            notice(
                f"The rewards of the last {self.idle} generation batches taught the model nothing: {self.cause}. "
                "Training continues with the current settings."
            )
        if self.batches == _BATCHES_BEFORE_WARNING:
            self._warn_of_unused_functions(function_names)

    def report_at_end(self, function_names: Sequence[str]) -> None:
        """After the last step, warn if no batch taught anything, and make the checks that a short run never reached."""
        if not self.batches:
            return
        if not self.applied:
            raise _no_rewards_failure(function_names, self.batches)
        if self.idle == self.batches:
            notice(f"The rewards taught the model nothing in the whole run: {self.cause}.")
        if self.batches < _BATCHES_BEFORE_WARNING:
            self._warn_of_unused_functions(function_names)

    def _warn_of_unused_functions(self, function_names: Sequence[str]) -> None:
        """Print a notice for each reward function that has scored no answer so far."""
        for name in function_names:
            if name not in self.applied:
                notice(
                    f"The reward function {name} has applied to no answer so far, so it hasn't affected training. The "
                    "run continues with the rewards of the other functions."
                )


def _why_nothing_is_learnt(
    has_rewards: bool, rewards: torch.Tensor, is_truncated: torch.Tensor, answers_are_identical: bool
) -> str:
    """Explain why no group of a generation batch has unequal rewards, and say what to change.

    The text is the end of a sentence, without the final full stop.
    """
    if not has_rewards:
        return "no answer got a reward"
    if answers_are_identical:
        return "the answers to each prompt were identical. Raise --temperature, or loosen --top_p and --top_k"
    distinct_rewards = rewards[~rewards.isnan()].unique()
    if len(distinct_rewards) == 0:
        return (
            "every answer was truncated, and --mask_truncated_completions excludes truncated answers from the loss. "
            "Raise --max_completion_length"
        )

    if rewards.isnan().any():
        finding = "the answers to each prompt all got the same reward, or were excluded from the loss"
    elif len(distinct_rewards) == 1:
        finding = f"every answer got the reward {distinct_rewards.item():g}"
    else:
        finding = "the answers to each prompt all got the same reward"
    if is_truncated.float().mean() > 0.5:
        return f"{finding}, and most answers were truncated. Raise --max_completion_length, or check --reward_funcs"
    return (
        f"{finding}. Check --reward_funcs against the sample answers in the log, or use prompts that the model "
        "sometimes answers correctly"
    )


def _no_rewards_failure(function_names: Sequence[str], batches: int) -> RunFailure:
    """Return the error for a run in which no answer got a reward in this many generation batches."""
    return RunFailure(
        f"No answer got a reward in {batches} generation batches, because the reward functions "
        f"({', '.join(function_names)}) applied to none of them. Make a reward function return numbers, and not None, "
        "for these rows. A reward model's context must be long enough for the prompt and the answer."
    )
