"""Supervised fine-tuning (SFT): train a model to write the answers in your data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from recipes.config.dependents import Dependents
from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.metrics import ENTROPY, PERPLEXITY, TOKEN_ACCURACY, Metric
from recipes.core.recipe import Recipe
from recipes.data.formats.answers import Answers
from recipes.features.classifier import TrainClassifier, classifier_defaults
from recipes.features.metrics import MetricsArguments, ScoreAnswers
from recipes.features.samples import ShowSamples
from recipes.run.lifecycle import entry_points, run_function
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from trl import SFTTrainer

    from recipes.core.job import Job


@dataclass
class SFTArguments(MetricsArguments):
    normalize_constant: float | None = setting(
        None, "Divide each row's summed token loss by this constant, instead of averaging over tokens.", "positive"
    )
    split_chats: bool = setting(
        True,
        "If the chat template changes earlier turns, for example by removing their reasoning, train each answer in a "
        "sequence of its own. With false, a chat always stays one sequence.",
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        """Return a classifier's defaults if --label_column is given, and otherwise the usual ones."""
        defaults = super().implied(given, shared)
        return classifier_defaults(given, defaults) if given.get("label_column") else defaults

    def check(self, settings: Settings) -> None:
        """Refuse --normalize_constant with another change to the loss, and --metrics if prompts are trained on."""
        super().check(settings)
        args = settings.training
        if self.normalize_constant and (args.loss_type == "dft" or args.label_smoothing_factor):
            raise Refusal(
                "--normalize_constant replaces the loss, so it can't be combined with --loss_type dft or "
                "--label_smoothing_factor. Remove one of them."
            )
        trains_on_prompts = False in (args.assistant_only_loss, args.completion_only_loss)
        if self.metrics and trains_on_prompts:
            raise Refusal(
                "--metrics needs to know where each answer starts, so only answers may be trained on. Remove "
                "--assistant_only_loss false and --completion_only_loss false."
            )


def make_trainer(job: Job) -> SFTTrainer:
    """Load the model, and return TRL's `SFTTrainer`, or its subclass for --normalize_constant."""
    # TRL is imported here, and not at the top of the file, so that --help doesn't wait for it.
    from trl import SFTTrainer

    from trainers.language import SFTRecipeTrainer

    trainer_class = SFTTrainer
    if job.settings.own.normalize_constant:
        trainer_class = partial(SFTRecipeTrainer, normalize_constant=job.settings.own.normalize_constant)

    model = job.load_model()
    return trainer_class(
        model=model,
        args=job.trainer_config(),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        peft_config=job.peft_config(model),
    )


RECIPE = Recipe(
    name="sft",
    summary=__doc__,
    config="trl:SFTConfig",
    arguments=SFTArguments,
    format=Answers,
    make_trainer=make_trainer,
    hooks=(ShowSamples(), ScoreAnswers(), TrainClassifier()),
    learning_rates=(2e-5, 3e-4),
    metrics=(ENTROPY, PERPLEXITY, TOKEN_ACCURACY, Metric("mean_token_accuracy", "never")),
    compared_by="perplexity",
    losses=("nll", "dft", "chunked_nll"),
    dependents=(Dependents("packing", ("packing_strategy",)),),
    in_short_help={
        "label_column": None,
        "packing": "Join short examples into rows of --max_length tokens.",
        "assistant_only_loss": "Train only on the assistant's turns (default). With false, train on the whole chat.",
    },
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
