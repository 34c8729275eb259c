"""Direct preference optimization: make chosen answers likelier than rejected ones, relative to a reference."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trl import DPOConfig, DPOTrainer

from recipes.config.arguments import AnswerArguments, PairArguments, setting
from recipes.data.encoders import PairEncoder
from recipes.recipe import Recipe
from recipes.run.job import Job
from recipes.run.lifecycle import build_trainer, run_command
from trainers.dpo import DPORecipeTrainer, reference_is_tabulated


@dataclass
class DPOArguments(AnswerArguments, PairArguments):
    ref_model_name_or_path: str | None = setting(None, "The reference. By default, the model before training.")
    ignore_bias_buffers: bool = setting(False, "Keep boolean buffers out of DDP, which can't broadcast them.")


def _make_trainer(job: Job) -> DPOTrainer:
    settings = job.settings
    # An adapter is switched off to give the reference, and a table made before training needs no second model.
    # PEFT can't switch new tokens off in TRL's head.
    can_switch_off = settings.model.use_peft and not job.new_token_ids
    is_own_reference = can_switch_off or reference_is_tabulated(settings.training, bool(job.data.stream))
    origin = job.reference or (None if is_own_reference else job.origin)
    return DPORecipeTrainer(
        ref_model=job.load_frozen(origin) if origin else None,
        ignore_bias_buffers=settings.own.ignore_bias_buffers,
        **job.trainer_arguments(),
    )


RECIPE = Recipe(
    name="dpo",
    summary="Direct preference optimization: train on pairs of a chosen and a rejected answer.",
    config=DPOConfig,
    arguments=DPOArguments,
    encoder=PairEncoder,
    make_trainer=_make_trainer,
    learning_rates=(1e-6, 2e-5),
    metrics=(
        *("perplexity", "token_accuracy", "entropy", "mean_token_accuracy"),
        *("rewards/accuracies", "rewards/margins", "rewards/chosen", "logps/chosen"),
    ),
    in_short_help={
        "beta": "How closely the model is held to the reference (0.1).",
        "loss_type": "One or more of TRL's losses (sigmoid).",
        "ref_model_name_or_path": None,
        "max_prompt_length": None,
    },
    has_reference=True,
)


def build(settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> DPOTrainer:
    """The trainer, ready to train. Settings have the names of the flags."""
    return build_trainer(RECIPE, settings, **overrides)


def main(argv: list[str] | None = None) -> None:
    run_command(RECIPE, argv)


if __name__ == "__main__":
    main()
