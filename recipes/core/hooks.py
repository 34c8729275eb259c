"""A recipe's own settings bring their rules along, as methods. These are the hooks, and the groups for any recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

from transformers import PreTrainedModel, TrainerCallback

from callbacks.perplexity import PerplexityCallback
from callbacks.samples import AnswersCallback, SamplesCallback
from recipes.config.dependents import Dependents
from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.job import FrozenModel, Job, Metric, Models
from recipes.data.load import Data
from recipes.data.questions import Question, prompt_and_answer
from recipes.data.rows import calls
from recipes.data.splits.base import Split
from recipes.data.tools import load_tools
from recipes.data.types import images_in
from recipes.evaluation import scorers
from recipes.evaluation.scorers.judge import JudgeArguments
from recipes.inference.model import InferenceArguments
from trainers.models.source import LM_HEAD
from trainers.models.tokenizer import refuse_unfit_reference
from trainers.reference import reference_is_tabulated
from trainers.runtime.errors import Refusal

TOKEN_METRICS = (Metric("perplexity", "curve", higher_is_better=False), Metric("token_accuracy"))
# The cross-entropy of the held-out preferences under the model's rewards, whichever loss trained it.
PREFERENCE_LOSS = Metric("preference_loss", "never", higher_is_better=False)
ENTROPY = Metric("entropy", "log", higher_is_better=False)
SYNC_DEPENDENTS = Dependents("sync_ref_model", ("ref_model_mixup_alpha", "ref_model_sync_steps"))


class RecipeArguments:
    """Every hook is optional, and a plain dataclass gets these defaults. An override calls `super()`."""

    # The rules of `setting`, for fields of the trainer's config. They add to those of the class's bases.
    positive: ClassVar[tuple[str, ...]] = ()
    may_change: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def implied(cls, given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        """The defaults that follow from what the user gave, starting from those of all recipes."""
        return shared

    def check(self, settings: Settings) -> None:
        """Raise `Refusal` for settings that don't go together."""

    def chat_template(self, settings: Settings, models: Models) -> str | None:
        """The default for --chat_template, where the model's own won't do."""
        return None

    def frozen_models(self, settings: Settings, models: Models) -> list[FrozenModel]:
        """A reference, a teacher or reward models. Raise `Refusal` for one that doesn't suit the trained model."""
        return []

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        """The recipe's `own`, with those that the settings add. Raise `Refusal` for one that the data can't give."""
        return own

    def identity(self, job: Job) -> dict[str, Any]:
        """What else decides the weights, beside settings, models and data. A run resumes only if it is the same."""
        return {}

    def inexact_resume(self, settings: Settings) -> str | None:
        """Why a resumed run won't equal an uninterrupted one, if the recipe knows a reason."""
        return None

    def callbacks(self, job: Job) -> list[TrainerCallback]:
        if job.models.head is LM_HEAD and job.data.main.format.answers_per_row:
            return [PerplexityCallback(sets_direction=False)]  # The run's metrics have their own directions.
        return []


def hooks_of(settings: Settings) -> RecipeArguments:
    return settings.own if isinstance(settings.own, RecipeArguments) else RecipeArguments()


@dataclass
class SampleArguments(RecipeArguments):
    generate_during_eval: bool = setting(
        False, "Answer a few eval prompts at each evaluation.", "may_change", "needs_eval_data"
    )
    max_new_tokens: int | None = setting(
        None, "The longest answer: by default 64 for samples, 256 for --metrics.", "positive", "may_change"
    )

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self.max_new_tokens and not (self.generate_during_eval or getattr(self, "metrics", None)):
            raise Refusal("--max_new_tokens has no effect without --generate_during_eval or --metrics.")

    def callbacks(self, job: Job) -> list[TrainerCallback]:
        callbacks, split = super().callbacks(job), job.data.eval
        if self.generate_during_eval and split:
            format = split.format
            records = list(islice((one for one in split.records() if format.sequences(one)[0].is_target), 3))
            prompts = [prompt_and_answer(format.sequences(record)[0])[0] for record in records]
            images = format.images(record.get("image_files") for record in records)
            callbacks.append(SamplesCallback(prompts, self.max_new_tokens or 64, images))
        return callbacks


@dataclass
class AnswerArguments(JudgeArguments, SampleArguments):
    metrics: list[str] | None = setting(
        None, f"Answer every eval prompt, and score that: {scorers.HELP}", "may_change", "needs_eval_data"
    )

    def check(self, settings: Settings) -> None:
        super().check(settings)
        self.check_judge([*(self.metrics or ()), *(getattr(self, "reward_funcs", None) or ())])
        targets = settings.model.lora_target_modules or ()
        if "lm_head" in ([targets] if isinstance(targets, str) else targets):
            raise Refusal(
                "TRL's trainers take no LoRA on lm_head. Train it whole, with --lora_modules_to_save lm_head."
            )

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        if not (self.metrics and data.eval):
            return own
        scoring = scoring_of("metrics", settings, data, self._questions(data.eval), self.max_new_tokens or 256)
        scoring.check(["loss", "runtime", "samples", *(metric.name for metric in own)])
        scored = [
            Metric(name, "table" if "/" in name else "curve", higher_is_better, is_scorer=True)
            for name, higher_is_better in scoring.higher_is_better.items()
        ]
        return (*own, *scored)

    def callbacks(self, job: Job) -> list[TrainerCallback]:
        callbacks, longest = super().callbacks(job), self.max_new_tokens or 256
        if self.metrics and job.data.eval:
            scoring = scoring_of("metrics", job.settings, job.data, self._questions(job.data.eval), longest)
            prompts = [question.prompt_ids for question in scoring.questions]
            images = job.data.eval.format.images(images_in(question.prompt) for question in scoring.questions)
            answers = AnswersCallback(prompts, scoring.by_metric, longest, images)
            answers.prompt_keys = [question.prompt_key for question in scoring.questions]
            answers.picks_batch_size = "per_device_eval_batch_size" not in job.settings.given
            callbacks.append(answers)
        return callbacks

    def _questions(self, split: Split) -> list[Question]:
        return split.questions + (split.earlier_questions if calls.SCORER in (self.metrics or ()) else [])


def scoring_of(flag: str, settings: Settings, data: Data, questions: list[Question], longest: int) -> scorers.Scoring:
    """Of the scorers that one of the recipe's own settings names, for answers of up to `longest` tokens."""
    options = InferenceArguments(
        use_cpu=settings.training.use_cpu, trust_remote_code=settings.loading.trust_remote_code, max_new_tokens=longest
    )
    return scorers.Scoring(
        getattr(settings.own, flag) or (),
        questions,
        data.main.format.tokenizer,
        options,
        cache_dir=settings.data.cache_dir,
        flag=f"--{flag}",
        judge=settings.own,
        has_tool_functions=bool(load_tools(settings.data.tools).functions),
    )


@dataclass
class PromptArguments(RecipeArguments):
    max_prompt_length: int | None = setting(None, "Cut longer prompts to this, keeping their end.", "positive")


@dataclass
class ReferenceArguments(RecipeArguments):
    # It may change, as its weights are compared instead.
    ref_model_name_or_path: str | None = setting(
        None, "The reference. By default, the model before training.", "may_change"
    )

    def check(self, settings: Settings) -> None:
        super().check(settings)
        args = settings.training
        if settings.given.get("precompute_ref_batch_size"):
            raise Refusal("--precompute_ref_batch_size has no effect: training's own batches are scored. Leave it out.")
        if args.sync_ref_model and (settings.model.use_peft or settings.given.get("precompute_ref_log_probs")):
            raise Refusal("--sync_ref_model moves the reference. Leave --use_peft and --precompute_ref_log_probs out.")

    def frozen_models(self, settings: Settings, models: Models) -> list[FrozenModel]:
        source = models.find(self.ref_model_name_or_path) if self.ref_model_name_or_path else None
        if source:
            refuse_unfit_reference(source, models.tokenizer)
        # An adapter is switched off to give the reference. PEFT can't switch new tokens off in TRL's head.
        can_switch_off = settings.model.use_peft and not models.new_token_ids and not source
        is_kept = self.needs_reference_at_each_step(settings) and not can_switch_off
        return [*super().frozen_models(settings, models), FrozenModel("reference", source, is_kept)]

    def inexact_resume(self, settings: Settings) -> str | None:
        return "--sync_ref_model restarts from the first reference" if settings.training.sync_ref_model else None

    def needs_reference_at_each_step(self, settings: Settings) -> bool:
        return not reference_is_tabulated(settings.training, settings.streams)

    def load_reference(self, job: Job) -> PreTrainedModel | None:
        """TRL's `ref_model`: None where the model can serve as its own."""
        reference = job.frozen["reference"]
        return job.load_frozen("reference") if reference.source or reference.is_kept else None

    def with_reference_table(self, job: Job) -> dict[str, Any]:
        """The arguments of a trainer with `ReferenceTableMixin`. TRL loads no reference that it is to precompute."""
        reference, is_tabulated = self.load_reference(job), not self.needs_reference_at_each_step(job.settings)
        return {"ref_model": reference, **job.trainer_arguments(precompute_ref_log_probs=is_tabulated)}
