"""Direct preference optimization (DPO): train a model to prefer each prompt's chosen answer to its rejected one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.config.dependents import Dependents
from recipes.config.values import setting
from recipes.core.metrics import ENTROPY, LOSS, PERPLEXITY, PREFERENCE_LOSS, TOKEN_ACCURACY, Metric
from recipes.core.recipe import Recipe
from recipes.data.formats.pairs import Pairs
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

if TYPE_CHECKING:
    from trl import DPOTrainer

    from recipes.core.job import Job


@dataclass
class DPOArguments(MetricsArguments, PromptArguments, ReferenceArguments):
    ignore_bias_buffers: bool = setting(
        False, "Don't let DDP broadcast the model's boolean buffers, which fails for some models.", "may_change"
    )


def make_trainer(job: Job) -> DPOTrainer:
    """Load the model and, if one is needed, a separate reference model, and return the DPO trainer."""
    # TRL is imported here, and not at the top of the file, so that --help doesn't wait for it.
    from trainers.dpo import DPORecipeTrainer

    ref_model = load_reference(job)
    model = job.load_model()
    return DPORecipeTrainer(
        model=model,
        ref_model=ref_model,
        args=job.trainer_config(precompute_ref_log_probs=can_precompute_reference(job.settings)),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        peft_config=job.peft_config(model),
        ignore_bias_buffers=job.settings.own.ignore_bias_buffers,
    )


RECIPE = Recipe(
    name="dpo",
    summary=__doc__,
    config="trl:DPOConfig",
    arguments=DPOArguments,
    format=Pairs,
    make_trainer=make_trainer,
    hooks=(ReferenceModel(), ShowSamples(), ScoreAnswers()),
    learning_rates=(1e-6, 2e-5),
    defaults={"beta": 0.1},
    metrics=(
        ENTROPY,
        PERPLEXITY,
        TOKEN_ACCURACY,
        Metric("rewards/accuracies", "curve"),
        Metric("rewards/margins"),
        Metric("mean_token_accuracy", "never"),
        Metric("rewards/chosen", "never"),
        Metric("logps/chosen", "never"),
        LOSS,
        PREFERENCE_LOSS,
    ),
    compared_by=PREFERENCE_LOSS.name,
    defining=("beta",),
    losses=(
        "sigmoid",
        "hinge",
        "ipo",
        "exo_pair",
        "nca_pair",
        "robust",
        "bco_pair",
        "sppo_hard",
        "aot",
        "aot_unpaired",
        "apo_zero",
        "apo_down",
        "discopop",
        "sft",
        "sigmoid_norm",
        "udpo",
    ),
    dependents=(
        SYNC_DEPENDENTS,
        Dependents("loss_type", ("discopop_tau",), on=("discopop",)),
        Dependents("loss_type", ("label_smoothing",), on=("exo_pair", "robust", "aot", "aot_unpaired", "udpo")),
        Dependents("f_divergence_type", ("f_alpha_divergence_coef",), on=("alpha_divergence",)),
    ),
    in_short_help={
        "beta": "How strongly the model is kept close to the reference model (default: 0.1).",
        "loss_type": "One or more of TRL's DPO losses (default: sigmoid).",
        "ref_model_name_or_path": None,
        "max_prompt_length": None,
    },
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
