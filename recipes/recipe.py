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
    summary: str  # for --help
    config: type[TrainingArguments]  # the trainer's; each of its fields becomes a flag
    arguments: type  # a dataclass of the recipe's own settings
    encoder: type[Encoder]  # from rows to tokens
    make_trainer: Callable[["Job"], Trainer]
    learning_rates: tuple[float, float]  # for full training, and for LoRA
    metrics: tuple[str, ...]  # what its evaluations report beside the loss
    in_short_help: dict[str, str | None] = field(default_factory=dict)  # None takes the field's own description
    defaults: dict[str, Any] = field(default_factory=dict)  # where they differ from the config's
    scores: bool = False  # the model gives one score, not tokens
    has_reference: bool = False  # it is measured against a frozen model, as in DPO
    metric_aliases: dict[str, str] = field(default_factory=dict)  # further names in the results, and what they repeat
    switches_stand_alone: bool = False  # --do_train or --do_eval alone means only that

    @property
    def dataclasses(self) -> tuple[type, ...]:
        return ModelArguments, DataArguments, RunArguments, self.arguments, self.config
