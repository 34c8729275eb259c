"""Kahneman-Tversky optimization (KTO): train a model on answers that are each labelled good or bad."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recipes.config.settings import Settings
from recipes.core.hooks import Hooks
from recipes.core.metrics import ENTROPY, PERPLEXITY, PREFERENCE_LOSS, TOKEN_ACCURACY, Metric
from recipes.core.recipe import Recipe
from recipes.data.formats.labelled import DESIRABLE, UNDESIRABLE, Labelled
from recipes.features.metrics import MetricsArguments, ScoreAnswers
from recipes.features.prompt_length import PromptArguments
from recipes.features.reference import (
    SYNC_DEPENDENTS,
    ReferenceArguments,
    ReferenceModel,
    can_precompute_reference,
    load_reference,
)
from recipes.features.samples import ShowSamples
from recipes.run.lifecycle import entry_points, run_function
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from trl import KTOTrainer

    from recipes.core.job import Job
    from recipes.data.load import Data


@dataclass
class KTOArguments(MetricsArguments, PromptArguments, ReferenceArguments):
    positive = ("beta", "desirable_weight", "undesirable_weight")

    @classmethod
    def implied(cls, given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        """Keep shuffling a stream, although the sampler is sequential. KTO's rows are shuffled before it reads them."""
        return {name: value for name, value in shared.items() if name != "shuffle_buffer_size"}

    def check(self, settings: Settings) -> None:
        """Refuse batch settings with which the KTO loss can't estimate its KL term."""
        super().check(settings)
        args = settings.training
        if args.loss_type != "kto":
            return
        reason = "The KTO loss estimates a KL term from the other answers in each batch"
        if args.per_device_train_batch_size < 2:
            raise Refusal(
                f"{reason}, so --per_device_train_batch_size must be at least 2. Gradient accumulation doesn't count. "
                "Or use --loss_type apo_zero_unpaired, which has no such term."
            )
        if args.train_sampling_strategy not in ("sequential", "group_by_prompt") or args.auto_find_batch_size:
            raise Refusal(
                f"{reason}, so the batches must be the same in every epoch. Remove --train_sampling_strategy and "
                "--auto_find_batch_size. The rows are shuffled once before training."
            )


class RequireEvalLabels(Hooks):
    """Refuses a --metric_for_best_model that can't be computed because the eval rows lack one of the two labels."""

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        """Refuse a --metric_for_best_model that needs a label which no eval row has. Return `own` unchanged."""
        metric = (settings.training.metric_for_best_model or "loss").removeprefix("eval_")
        for label in _labels_needed_by(metric):
            if data.eval and not data.eval.counts.labels[label]:
                raise Refusal(
                    f"--metric_for_best_model {metric} needs eval rows that are labelled {label}, and there are none. "
                    "Add such rows, or pass --metric_for_best_model loss."
                )
        return own


def _labels_needed_by(metric: str) -> list[str]:
    """Return the labels (desirable, undesirable) that the eval rows must include to measure `metric`."""
    if metric in ("loss", "kl", "entropy", PREFERENCE_LOSS.name):
        return []
    if metric == "rewards/margins":
        return [DESIRABLE, UNDESIRABLE]
    if metric == "rewards/rejected":
        return [UNDESIRABLE]
    return [DESIRABLE]  # Perplexity and the scorers, for example, are measured on the good answers.


def make_trainer(job: Job) -> KTOTrainer:
    """Load the model and, if one is needed, a separate reference model, and return the KTO trainer."""
    # TRL is imported here, and not at the top of the file, so that --help doesn't wait for it.
    from trainers.kto import KTORecipeTrainer

    ref_model = load_reference(job)
    model = job.load_model()
    return KTORecipeTrainer(
        model=model,
        ref_model=ref_model,
        args=job.trainer_config(precompute_ref_log_probs=can_precompute_reference(job.settings)),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        peft_config=job.peft_config(model),
    )


RECIPE = Recipe(
    name="kto",
    summary=__doc__,
    config="trl:KTOConfig",
    arguments=KTOArguments,
    format=Labelled,
    make_trainer=make_trainer,
    hooks=(RequireEvalLabels(), ReferenceModel(), ShowSamples(), ScoreAnswers()),
    learning_rates=(1e-6, 2e-5),
    defaults={"beta": 0.1},
    metrics=(
        ENTROPY,
        PERPLEXITY,
        TOKEN_ACCURACY,
        Metric("rewards/chosen"),
        Metric("rewards/rejected", higher_is_better=False),
        Metric("rewards/margins", "curve"),
        Metric("kl", "log", higher_is_better=False),
        PREFERENCE_LOSS,
    ),
    compared_by=PREFERENCE_LOSS.name,
    defining=("beta",),
    losses=("kto", "apo_zero_unpaired"),
    dependents=(SYNC_DEPENDENTS,),
    in_short_help={
        "beta": "How strongly the model is kept close to the reference model (default: 0.1).",
        "desirable_weight": "The weight of good answers in the loss (default: 1). If the labels are unbalanced, the "
        "data report suggests a value.",
        "undesirable_weight": "The weight of bad answers in the loss (default: 1).",
        "ref_model_name_or_path": None,
    },
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
