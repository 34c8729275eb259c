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
from recipes.compat.prompts import align_evaluations
from recipes.evaluation import intervals
from recipes.storage.written import WrittenFiles
from trainers.runtime.files import FORMAT_VERSION, read_versioned
from trainers.runtime.wrapping import around


class EvaluationDump(TrainerCallback):
    """The trainer and its callbacks leave `example_values`: by metric, each example's value, or its sum and count."""

    def __init__(self, trainer: Trainer, folder: str, prompt_keys: np.ndarray | None) -> None:
        self.trainer, self.files = trainer, WrittenFiles(Path(folder).expanduser())
        self._prompts: list[int] = []  # in the order in which they are evaluated

        @around(trainer)
        def _get_eval_sampler(stock: Callable, rows: Any) -> list[int]:
            order = list(stock(rows))
            self._prompts = order if prompt_keys is None else prompt_keys[order].tolist()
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


def paired_interval(first: Path, second: Path, metric: str) -> tuple[float, float] | None:
    """The 95% interval of the metric in one such file less that in another. None where they can't give one."""
    if not (first.is_file() and second.is_file()):
        return None
    dumps = [read_versioned(first), read_versioned(second)]
    align_evaluations(*dumps)
    sides = [dump["metrics"].get(metric) for dump in dumps]
    if not (sides[0] and sides[1] and sides[0]["prompts"]) or set(sides[0]["prompts"]) != set(sides[1]["prompts"]):
        return None
    estimates = []
    for side in filter(None, sides):
        if metric == "perplexity":
            estimates.append(intervals.perplexity(side["sums"], side["counts"], side["prompts"], 0))
        elif set(side["counts"]) == {1}:
            estimates.append(intervals.mean(side["sums"], side["prompts"], 0))
        else:
            estimates.append(intervals.ratio(side["sums"], side["counts"], side["prompts"], 0))
    _, low, high, pulls, _ = estimates[0].minus(estimates[1], 0)
    if low is None or high is None:
        return (0.0, 0.0) if len(pulls) >= intervals.LEAST_PROMPTS and sides[0] == sides[1] else None
    return low, high
