"""Remember the task of a model that a recipe has built, so that `recipes.load(trainer.model)` needs no saved folder."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from recipes.data.splits.base import Split
from recipes.task.record import Task
from trainers.compact.path import unwrap_peft_model
from trainers.models.source import ModelSource


class BuiltModel(NamedTuple):
    """What a saved model's folder would say about a model that is still in memory."""

    source: ModelSource  # the model that training started from
    tokenizer: PreTrainedTokenizerBase
    task: Callable[[], Task]  # It is a function, because a stream shows more of its rows as training goes on.
    train_rows: Split  # Its fingerprints tell which rows the model is trained on.


# This isn't an attribute of the model, since it would then be copied and pickled with the weights.
_built_models: WeakKeyDictionary[PreTrainedModel, BuiltModel] = WeakKeyDictionary()


def remember_built_model(model: PreTrainedModel, built: BuiltModel) -> None:
    _built_models[unwrap_peft_model(model)] = built


def find_built_model(model: PreTrainedModel) -> BuiltModel | None:
    """Return what was remembered about a model, or None if no recipe has built it."""
    return _built_models.get(unwrap_peft_model(model))
