"""Supervised fine-tuning: train on answers and their end tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trl import SFTConfig, SFTTrainer

from recipes.config.arguments import AnswerArguments, setting
from recipes.data.encoders import AnswerEncoder
from recipes.recipe import Recipe
from recipes.run.job import Job
from recipes.run.lifecycle import build_trainer, run_command
from trainers.language import SFTRecipeTrainer


@dataclass
class SFTArguments(AnswerArguments):
    normalize_constant: float | None = setting(None, "Train on each row's summed loss over this, not the token mean.")


def _make_trainer(job: Job) -> SFTTrainer:
    return SFTRecipeTrainer(**job.trainer_arguments(), normalize_constant=job.settings.own.normalize_constant)


RECIPE = Recipe(
    name="sft",
    summary="Supervised fine-tuning: train on answers and their end tokens.",
    config=SFTConfig,
    arguments=SFTArguments,
    encoder=AnswerEncoder,
    make_trainer=_make_trainer,
    learning_rates=(2e-5, 2e-4),
    metrics=("perplexity", "token_accuracy", "entropy", "mean_token_accuracy"),
    in_short_help={
        "packing": "Join short examples into rows of --max_length.",
        "assistant_only_loss": "false trains on the whole chat, not only the assistant's turns.",
    },
    defaults={"assistant_only_loss": True},
)


def build(settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> SFTTrainer:
    """The trainer, ready to train. Settings have the names of the flags."""
    return build_trainer(RECIPE, settings, **overrides)


def main(argv: list[str] | None = None) -> None:
    run_command(RECIPE, argv)


if __name__ == "__main__":
    main()
