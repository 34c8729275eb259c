"""`--dump_evaluations`: each eval prompt's part of the metrics, by which two runs are compared on the same prompts.

step-40.json   {"metrics": {"perplexity": {"prompts": [KEY, ...], "sums": [...], "counts": [...]}, ...}}

A metric is its sums over its counts, and perplexity the exponential of that.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from callbacks.samples import AnswersCallback
from recipes.storage.written import WrittenFiles
from trainers.runtime.files import FORMAT_VERSION
from trainers.runtime.wrapping import wrap_method


class EvaluationDump(TrainerCallback):
    """The trainer and its callbacks leave `example_values`: by metric, each example's value, or its sum and count."""

    def __init__(self, trainer: Trainer, folder: str, prompt_keys: np.ndarray | None) -> None:
        self.trainer, self.files = trainer, WrittenFiles(Path(folder).expanduser())
        self._prompts: list[int] = []  # in the order in which they are evaluated
        self._prompt_keys = prompt_keys

    def watch_eval_order(self) -> None:
        """Patch the trainer to note which prompt each evaluated row has."""

        @wrap_method(self.trainer)
        def _get_eval_sampler(original: Callable, rows: Any) -> list[int]:
            order = list(original(rows))
            self._prompts = order if self._prompt_keys is None else self._prompt_keys[order].tolist()
            return order

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        metrics: dict[str, Any] = {}
        for source in (self.trainer, *self.trainer.callback_handler.callbacks):
            prompts, found = self._prompts, getattr(source, "example_values", {})
            if isinstance(source, AnswersCallback):
                prompts, found = list(source.prompt_keys), source.scores
            metrics |= {name: _parts(prompts, values) for name, values in found.items() if len(values) <= len(prompts)}
        self.files.write_json(f"step-{state.global_step}.json", {"format_version": FORMAT_VERSION, "metrics": metrics})


def _parts(prompts: Sequence[int], values: Any) -> dict[str, list]:
    values = torch.as_tensor(values, dtype=torch.float64)
    sums, counts = values.T if values.dim() == 2 else (values, torch.ones_like(values))
    kept = ((counts > 0) & ~sums.isnan()).nonzero()[:, 0].tolist()
    return {"prompts": [prompts[row] for row in kept], "sums": sums[kept].tolist(), "counts": counts[kept].tolist()}
