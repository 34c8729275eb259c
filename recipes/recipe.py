"""What a recipe says about itself. All else is shared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from transformers import Trainer, TrainingArguments

from recipes.config.arguments import DataArguments, ModelArguments, RunArguments
from recipes.data.encoders import Encoder

if TYPE_CHECKING:
    from recipes.run.job import Job


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    config: type[TrainingArguments]
    arguments: type  # a dataclass of the recipe's own settings
    encoder: type[Encoder]
    make_trainer: Callable[["Job"], Trainer]
    learning_rates: tuple[float, float]  # for full training, and for LoRA
    in_short_help: tuple[str, ...] = ()
    defaults: dict[str, Any] = field(default_factory=dict)
    scores: bool = False  # the model gives one score, not tokens

    @property
    def dataclasses(self) -> tuple[type, ...]:
        return ModelArguments, DataArguments, RunArguments, self.arguments, self.config
