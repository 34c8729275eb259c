"""Causal language modelling: train on every token of documents, joined with EOS and cut into blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import Trainer

from recipes.config.arguments import SampleArguments, setting
from recipes.data.encoders import DocumentEncoder
from recipes.recipe import Recipe
from recipes.run.lifecycle import build_trainer, run_command
from trainers.language import CLMConfig, CLMRecipeTrainer


@dataclass
class CLMArguments(SampleArguments):
    min_train_seq_length: int | None = setting(None, "Leave out train documents with fewer tokens.")
    min_eval_seq_length: int | None = setting(None, "Leave out eval documents with fewer tokens.")
    from_scratch: bool = setting(False, "Take only the config and the tokenizer, and start from fresh weights.")
    tokenizer_name: str | None = setting(None, "Where the tokenizer is, if not with the model or the config.")
    load_states_in_eval_from_model_path: bool = setting(False, "Log an evaluation at the evaluated checkpoint's step.")


RECIPE = Recipe(
    name="clm",
    summary="Causal language modelling: train on every token of documents.",
    config=CLMConfig,
    arguments=CLMArguments,
    encoder=DocumentEncoder,
    make_trainer=lambda job: CLMRecipeTrainer(**job.trainer_arguments()),
    learning_rates=(5e-5, 2e-4),
    metrics=("perplexity", "token_accuracy"),
    in_short_help={"from_scratch": None},
    # As in pretraining scripts.
    metric_aliases={"eval_accuracy": "eval_token_accuracy"},
    switches_stand_alone=True,
)


def build(settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> Trainer:
    """The trainer, ready to train. Settings have the names of the flags."""
    return build_trainer(RECIPE, settings, **overrides)


def main(argv: list[str] | None = None) -> None:
    run_command(RECIPE, argv)


if __name__ == "__main__":
    main()
