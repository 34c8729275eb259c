"""Tell a data set which epoch begins. Trainer tells only its samplers."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class AnnounceEpoch(TrainerCallback):
    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Pass the number of the epoch that is starting to `set_epoch`."""
        self.set_epoch(int(state.epoch or 0))
