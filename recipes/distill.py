"""On-policy distillation: the model answers your prompts, and learns a teacher's probabilities for each token.

To replace a model behind an API, train on its logged answers with `recipes sft` instead. See docs/guides/logs.md.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.hooks import Hooks
from recipes.core.metrics import ENTROPY, Metric
from recipes.core.models import FrozenModel, Models
from recipes.core.recipe import Recipe
from recipes.data.formats.rollouts import Rollouts
from recipes.features.metrics import ScoreAnswers
from recipes.features.on_policy import (
    MAX_COMPLETION_LENGTH_HELP,
    ON_POLICY_DEPENDENTS,
    OnPolicyArguments,
    OnPolicySampling,
)
from recipes.features.samples import ShowSamples
from recipes.run.lifecycle import entry_points, run_function
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from trl import DistillationTrainer

    from recipes.core.job import Job
    from recipes.data.load import Data
    from trainers.models.source import ModelSource


@dataclass
class DistillArguments(OnPolicyArguments):
    # These may change when a run resumes, because the teacher's weights are compared instead.
    teacher_model_name_or_path: str | None = setting(
        None, "The teacher: a model, an adapter or a run that has the same tokenizer as the student.", "may_change"
    )
    teacher_model_revision: str | None = setting(None, "The teacher's branch, tag or commit on the hub.", "may_change")

    def check(self, settings: Settings) -> None:
        """Refuse a run without a teacher, and separate loading arguments for the teacher."""
        super().check(settings)
        if not self.teacher_model_name_or_path:
            raise Refusal(
                "No teacher was given. Name one with --teacher_model_name_or_path. To learn from the logs of a model "
                "behind an API, pass them to `recipes sft` instead, as docs/guides/logs.md shows."
            )
        if settings.training.teacher_model_init_kwargs:
            raise Refusal(
                "--teacher_model_init_kwargs is not supported, because the teacher is loaded in the same way as the "
                "student. Use --model_init_kwargs, which applies to both."
            )


class Teacher(Hooks):
    settings_group = DistillArguments

    def chat_template(self, settings: Settings, models: Models) -> str | None:
        """Use the teacher's chat template, since the student learns to end its answers with the teacher's end token."""
        from recipes.task.record import Task
        from trainers.models.tokenizer import load_tokenizer

        teacher = _find_teacher(settings, models)
        teacher_tokenizer, _ = load_tokenizer(teacher)
        template = teacher_tokenizer.chat_template
        if not template or template == models.tokenizer.chat_template:
            return None
        was_trained_without_template = Task.read(teacher).prompt_format not in (None, "chat")
        return None if was_trained_without_template else teacher.name

    def frozen_models(self, settings: Settings, models: Models) -> list[FrozenModel]:
        """Return the teacher. Refuse one whose tokens don't match the student's."""
        from trainers.models.tokenizer import refuse_incompatible_teacher

        teacher = _find_teacher(settings, models)
        refuse_incompatible_teacher(teacher, models.source, models.tokenizer)
        return [FrozenModel("teacher", teacher)]

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        """Refuse data with images. Return the recipe's `own` metrics unchanged."""
        if data.has_images:
            raise Refusal(
                "distill doesn't support rows with images. Instead, write the teacher's answers with "
                "`recipes generate`, and train on them with sft."
            )
        return own


def _find_teacher(settings: Settings, models: Models) -> ModelSource:
    return models.find(settings.own.teacher_model_name_or_path, settings.own.teacher_model_revision)


def make_trainer(job: Job) -> DistillationTrainer:
    """Load the teacher and the student, and return the distillation trainer."""
    # TRL is imported here, and not at the top of the file, so that --help doesn't wait for it.
    from trainers.distill import DistillRecipeTrainer

    teacher = job.load_frozen("teacher")
    model = job.load_model()
    # Two sizes of one model family may pad their embedding matrices differently. The extra rows belong to no token.
    student_vocab_size = model.config.get_text_config().vocab_size
    if teacher.config.get_text_config().vocab_size > student_vocab_size:
        teacher.resize_token_embeddings(student_vocab_size)

    return DistillRecipeTrainer(
        model=model,
        teacher_model=teacher,
        args=job.trainer_config(),
        train_dataset=job.train_dataset,
        eval_dataset=job.eval_dataset,
        processing_class=job.processing_class,
        peft_config=job.peft_config(model),
    )


RECIPE = Recipe(
    name="distill",
    summary=__doc__.strip(),
    config="trl:DistillationConfig",
    arguments=DistillArguments,
    format=Rollouts,
    make_trainer=make_trainer,
    hooks=(OnPolicySampling(), Teacher(), ShowSamples(), ScoreAnswers()),
    learning_rates=(2e-5, 3e-4),
    # Only the forward KL divergence gives a large gradient for an end token that the student finds unlikely.
    defaults={"beta": 0.0},
    metrics=(
        Metric("divergence", "curve", higher_is_better=False),
        Metric("completions/clipped_ratio", higher_is_better=False),
        ENTROPY,
    ),
    compared_by="divergence",
    defining=("beta", "temperature", "teacher_model_name_or_path"),
    dependents=ON_POLICY_DEPENDENTS,
    in_short_help={
        "teacher_model_name_or_path": None,
        "max_completion_length": MAX_COMPLETION_LENGTH_HELP,
        "temperature": "The temperature for sampling, and for both models' probabilities in the loss (default: 1).",
        "beta": "The loss: 0 is the forward KL divergence (default), 1 the reverse one, and 0.5 Jensen-Shannon.",
    },
    example_flags="--teacher_model_name_or_path outputs/sft",
)
build, main = entry_points(RECIPE)
run = run_function(RECIPE)

if __name__ == "__main__":
    main()
