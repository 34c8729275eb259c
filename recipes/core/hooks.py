"""`Hooks`: the points at which a recipe can add to a run. `recipes/features/` has ready-made ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from recipes.config.settings import Settings
    from recipes.core.job import Job
    from recipes.core.metrics import Metric
    from recipes.core.models import FrozenModel, Models
    from recipes.data.load import Data


class Hooks:
    """Override any of these methods, and list an instance in `Recipe.hooks`. They are called in this order."""

    # The dataclass of the settings that these hooks read. They are used only if `Recipe.arguments` inherits from it.
    settings_group: ClassVar[type] = object

    def check(self, settings: Settings) -> None:
        """Raise `Refusal` for settings that don't go together."""

    def chat_template(self, settings: Settings, models: Models) -> str | None:
        """Return a default for --chat_template, or None to use the model's own template."""
        return None

    def frozen_models(self, settings: Settings, models: Models) -> list[FrozenModel]:
        """Return the other models that the run uses. Raise `Refusal` for one that doesn't suit the trained model."""
        return []

    def choose_settings(self, settings: Settings, models: Models, data: Data) -> dict[str, Any]:
        """Return values for settings whose default depends on the model or the data, such as the number of epochs."""
        return {}

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        """Return the recipe's `own` metrics with any additions. Raise `Refusal` for one that the data can't give."""
        return own

    def identity(self, job: Job) -> dict[str, Any]:
        """Return what decides the weights beside the settings, models and data. It must be unchanged to resume."""
        return {}

    def inexact_resume(self, settings: Settings) -> str | None:
        """Return why a resumed run would differ from an uninterrupted one, or None if it wouldn't."""
        return None

    def callbacks(self, job: Job) -> list[TrainerCallback]:
        """Return callbacks to add to the trainer."""
        return []


class RecipeArguments(Hooks):
    """A base class for a recipe's settings dataclass, which gives it `check` and `implied`.

    A recipe that has only a hook or two may override them here too, instead of writing a `Hooks` class.
    """

    # The rules of `setting()`, for fields of the trainer's config. These lists add to those of the base classes.
    positive: ClassVar[tuple[str, ...]] = ()
    may_change: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def implied(cls, given: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults that follow from the `given` settings. `shared` has the defaults so far."""
        return shared
