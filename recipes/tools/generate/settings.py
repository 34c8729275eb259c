"""The flags for best-of-n sampling in `recipes generate`. This module imports no heavy library, so --help is quick."""

from dataclasses import dataclass
from typing import Literal

from recipes.config.values import setting
from recipes.scoring.settings import SCORER_CHOICES
from trainers.runtime.errors import Refusal


@dataclass
class BestOfArguments:
    num_samples: int = setting(
        1,
        "The number of answers to sample for each prompt. With more than one, the default temperature is 1.",
        "positive",
    )
    reward_funcs: list[str] | None = setting(None, f"Score each answer with these scorers: {SCORER_CHOICES}")
    reward_weights: list[float] | None = setting(
        None, "The weight of each of --reward_funcs in an answer's total score. By default, each weight is 1."
    )
    keep: Literal["all", "best", "pairs"] = setting(
        "all",
        "Which of a prompt's answers to write. `all` (the default) writes every answer, `best` writes the best as a "
        "training row for sft, and `pairs` writes the best and the worst as a preference pair for dpo.",
    )
    min_score: float | None = setting(
        None, "With --keep best or --keep pairs, skip each prompt whose best answer scores less than this."
    )

    def __post_init__(self) -> None:
        if self.keep == "pairs" and self.num_samples < 2:
            raise Refusal(
                "--keep pairs needs at least two scored answers for each prompt. Pass --num_samples 2 or more, and "
                "--reward_funcs."
            )
        selects_by_score = self.keep != "all" and (self.num_samples > 1 or self.min_score is not None)
        if selects_by_score and not self.reward_funcs:
            raise Refusal(f"--keep {self.keep} selects answers by their scores. Name a scorer with --reward_funcs.")
        if self.min_score is not None and self.keep == "all":
            raise Refusal(
                "--min_score has no effect without --keep best or --keep pairs. Add one of them, or remove --min_score."
            )
        if self.reward_weights and len(self.reward_weights) != len(self.reward_funcs or ()):
            raise Refusal("--reward_weights must have exactly one number for each scorer in --reward_funcs.")

    @property
    def is_requested(self) -> bool:
        """Whether the flags ask for more than one unscored answer to each prompt: samples, scores or training rows."""
        return self.num_samples > 1 or bool(self.reward_funcs) or self.keep != "all"
