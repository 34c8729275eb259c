"""The reference model: a frozen model that the trained one is kept close to. By default it is the starting model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.config.dependents import Dependents
from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.hooks import Hooks, RecipeArguments
from recipes.core.models import FrozenModel, Models
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from recipes.core.job import Job

SYNC_DEPENDENTS = Dependents("sync_ref_model", ("ref_model_mixup_alpha", "ref_model_sync_steps"))


@dataclass
class ReferenceArguments(RecipeArguments):
    # The name may change when a run resumes, because the model's weights are compared instead.
    ref_model_name_or_path: str | None = setting(
        None, "The reference model. The default is the trained model as it was before training.", "may_change"
    )

    def check(self, settings: Settings) -> None:
        """Refuse --precompute_ref_batch_size, and --sync_ref_model where the reference model must stay fixed."""
        super().check(settings)
        if settings.given.get("precompute_ref_batch_size"):
            raise Refusal(
                "--precompute_ref_batch_size has no effect, because the reference model scores the same batches that "
                "training uses. Remove it."
            )
        needs_fixed_reference = settings.model.use_peft or settings.given.get("precompute_ref_log_probs")
        if settings.training.sync_ref_model and needs_fixed_reference:
            raise Refusal(
                "--sync_ref_model updates the reference model during training, so it can't be combined with "
                "--use_peft or --precompute_ref_log_probs. Remove one of them."
            )


class ReferenceModel(Hooks):
    """For dpo and kto. Where it can, the reference scores all rows before training and is then freed."""

    settings_group = ReferenceArguments

    def frozen_models(self, settings: Settings, models: Models) -> list[FrozenModel]:
        """Return the reference model, and whether a copy of it stays in memory. Refuse one with other tokens."""
        from trainers.models.tokenizer import refuse_incompatible_reference

        name = settings.own.ref_model_name_or_path
        source = models.find(name) if name else None
        if source:
            refuse_incompatible_reference(source, models.tokenizer)

        # With LoRA, the model with its adapter disabled is the reference, so no second copy is needed. But PEFT can't
        # disable the embeddings of new tokens inside TRL's fused output layer.
        can_disable_adapter = settings.model.use_peft and not models.new_token_ids and not source
        is_kept = self.is_needed_at_each_step(settings) and not can_disable_adapter
        return [FrozenModel("reference", source, is_kept)]

    def is_needed_at_each_step(self, settings: Settings) -> bool:
        """Return whether training runs the reference model, because its scores can't be computed in advance."""
        return not can_precompute_reference(settings)

    def inexact_resume(self, settings: Settings) -> str | None:
        """Return why resuming is inexact with --sync_ref_model, or None without it."""
        if settings.training.sync_ref_model:
            return "with --sync_ref_model, the reference model starts again from its original weights"
        return None


class KLReferenceModel(ReferenceModel):
    """For grpo and rloo. The answers are new at each step, so the reference is kept if the loss has a KL term."""

    def is_needed_at_each_step(self, settings: Settings) -> bool:
        """Return whether the loss has a KL penalty (--beta), which needs the reference model at each step."""
        return settings.training.beta != 0


def can_precompute_reference(settings: Settings) -> bool:
    """Return whether the reference's log-probabilities of all rows can be computed before training starts."""
    from trainers.reference import reference_is_tabulated

    return reference_is_tabulated(settings.training, settings.streams_train_data)


def load_reference(job: Job) -> PreTrainedModel | None:
    """Load TRL's `ref_model`. Return None if the trained model can serve as its own reference."""
    reference = job.frozen_models["reference"]
    if reference.source is None and not reference.is_kept:
        return None
    return job.load_frozen("reference")
