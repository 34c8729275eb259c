"""`--dump_evaluations`: write each eval prompt's share of each metric, so that runs can be compared prompt by prompt.

step-40.json   {"metrics": {"perplexity": {"prompts": [KEY, ...], "sums": [...], "counts": [...]}, ...}}

A metric's value is the total of its sums divided by the total of its counts. Perplexity is the exponential of that.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from callbacks.scored_answers import ScoredAnswersCallback
from recipes.storage.written import WrittenFiles
from trainers.runtime.files import FORMAT_VERSION
from trainers.runtime.wrapping import wrap_method


class EvaluationDump(TrainerCallback):
    """Writes step-N.json into `folder` after each evaluation.

    The values come from the attribute `example_values` of the trainer and of its callbacks. For each metric, it holds
    either one value for each example, or a sum and a count for each example.

    `prompt_keys` identifies the prompt of each eval row. Without it, a row's index is its key.
    """

    def __init__(self, trainer: Trainer, folder: str, prompt_keys: np.ndarray | None) -> None:
        self.trainer = trainer
        self.files = WrittenFiles(Path(folder).expanduser())
        self._prompt_keys = prompt_keys
        self._keys_in_eval_order: list[int] = []

    def watch_eval_order(self) -> None:
        """Patch the trainer's eval sampler, to note the order in which the prompts are evaluated."""

        @wrap_method(self.trainer)
        def _get_eval_sampler(original: Callable, eval_dataset: Dataset) -> list[int]:
            row_order = list(original(eval_dataset))
            if self._prompt_keys is None:
                self._keys_in_eval_order = row_order
            else:
                self._keys_in_eval_order = self._prompt_keys[row_order].tolist()
            return row_order

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Write each metric's sums and counts for the eval prompts to step-N.json."""
        metrics = {}
        for source in (self.trainer, *self.trainer.callback_handler.callbacks):
            if isinstance(source, ScoredAnswersCallback):  # It generates answers to its own list of prompts.
                prompt_keys = list(source.prompt_keys)
                values_by_metric = source.scores
            else:
                prompt_keys = self._keys_in_eval_order
                values_by_metric = getattr(source, "example_values", {})
            for name, values in values_by_metric.items():
                has_prompt_for_each_value = len(values) <= len(prompt_keys)
                if has_prompt_for_each_value:
                    metrics[name] = _sums_and_counts(prompt_keys, values)
        self.files.write_json(f"step-{state.global_step}.json", {"format_version": FORMAT_VERSION, "metrics": metrics})


def _sums_and_counts(prompt_keys: Sequence[int], values: torch.Tensor | Sequence[float]) -> dict[str, list]:
    """Return one metric's entry in the dump: the prompt, sum and count of each example that the metric has scored.

    `values` holds one number for each example, or two: its sum and its count.
    """
    table = torch.as_tensor(values, dtype=torch.float64)
    if table.dim() == 2:
        sums, counts = table.T
    else:
        sums = table
        counts = torch.ones_like(table)
    is_scored = (counts > 0) & ~sums.isnan()
    scored_rows = is_scored.nonzero()[:, 0].tolist()
    return {
        "prompts": [prompt_keys[row] for row in scored_rows],
        "sums": sums[scored_rows].tolist(),
        "counts": counts[scored_rows].tolist(),
    }
