"""Perplexity over all scored tokens of an evaluation, whatever their batches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from trl import DPOConfig, KTOConfig

from callbacks.metric import MetricCallback
from trainers.images import image_inputs
from trainers.runtime.processes import random_state_kept, summed, without_repeats
from trainers.runtime.wrapping import Batch, wrap_method
from trainers.tokens import label_log_probs


class PerplexityCallback(MetricCallback):
    """Adds `eval_perplexity`, the exp of the summed loss over the summed scored tokens, and `eval_token_accuracy`.

    It reads them off the evaluation's own forward passes and keeps only sums. Only where those passes didn't show it
    the labels does it make a pass of its own. Under DPO it scores the chosen answers, and under KTO the good ones.
    Unless `sets_direction` is off, a `metric_for_best_model` that ends in "perplexity" is better when lower.
    """

    def __init__(self, sets_direction: bool = True) -> None:
        self.sets_direction = sets_direction
        self._batch: Mapping[str, Any] = {}  # the one that is being evaluated, which Trainer doesn't show to callbacks
        self._hook: Any = None
        self._rows: list[torch.Tensor] = []  # for each batch, each row's loss, correct tokens and tokens
        self._batch_ids: torch.Tensor | None = None
        self._batch_sums: torch.Tensor | None = None
        self._missed_a_batch = False
        self.example_values: dict[str, torch.Tensor] = {}  # of the latest evaluation: see `EvaluationDump`

    def attach(self, trainer: Trainer) -> None:
        @wrap_method(trainer)
        def prediction_step(
            original: Callable, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any
        ) -> Any:
            self._batch = inputs
            try:
                return original(model, inputs, *args, **kwargs)
            finally:
                self._batch = {}

        super().attach(trainer)

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._hook is not None:
            self._hook.remove()

        def watch(model: torch.nn.Module, _: tuple, inputs: dict[str, Any], output: Any) -> None:
            # A reference passes over the same batch again, or asks the head for log-probabilities alone.
            is_reference = inputs.get("input_ids") is self._batch_ids or getattr(output, "is_top1", True) is None
            batch = self._batch if self._runs_first else inputs
            labels = inputs.get("labels")
            if model.training or is_reference or labels is None or not batch:
                return
            # A pass with other rows is none of the batch's, such as the compact path's check at a sharded run's start.
            if len(labels) == len(batch.get("input_ids", labels)):
                labels = self._scored_labels(args, labels, batch)
                self._batch_ids, self._batch_sums = inputs.get("input_ids"), _token_sums(labels, output, inputs)

        self._hook = kwargs["model"].register_forward_hook(watch, with_kwargs=True)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.on_init_end(args, state, control, **kwargs)
        if self.sets_direction and (args.metric_for_best_model or "").endswith("perplexity"):
            args.greater_is_better = False  # Trainer assumes that of any name but "loss"

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._batch_sums is None:
            self._missed_a_batch = True
        else:
            self._rows.append(self._batch_sums)
        self._batch_ids = self._batch_sums = None

    def on_predict(self, *_: Any, **__: Any) -> None:
        self._reset()

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        found = self._own_pass(args, kwargs["model"], kwargs["eval_dataloader"]) if self._missed_a_batch else self._rows
        rows = torch.cat([torch.zeros(0, 3, dtype=torch.float64), *found])
        self.example_values = {"perplexity": rows[:, [0, 2]], "token_accuracy": rows[:, [1, 2]]}
        sums = rows.sum(0)
        loss, correct, tokens = summed(sums.float() if args.device.type == "mps" else sums)
        self._reset()
        if not tokens:
            return {}
        return {"perplexity": float((loss / tokens).exp()), "token_accuracy": float(correct / tokens)}

    def _reset(self) -> None:
        self._rows = []
        self._batch_ids, self._batch_sums, self._missed_a_batch = None, None, False

    def _own_pass(self, args: TrainingArguments, model: torch.nn.Module, batches: DataLoader) -> list[torch.Tensor]:
        sums = []
        with torch.no_grad(), random_state_kept():
            for batch in batches:
                inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
                inputs |= image_inputs(batch)
                labels = batch.get("labels", batch["input_ids"])
                mask = batch.get("completion_mask", batch.get("attention_mask"))
                if "labels" not in batch and mask is not None:
                    labels = labels.masked_fill(mask == 0, -100)
                output = model(**inputs, use_cache=False)  # with a cache, packed examples would attend to each other
                sums.append(_token_sums(self._scored_labels(args, labels, batch), output, inputs))
        return sums

    def _scored_labels(self, args: TrainingArguments, labels: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
        if isinstance(args, KTOConfig) and "label" in batch:
            labels = labels.masked_fill(~batch["label"].bool().to(labels.device)[:, None], -100)
        elif isinstance(args, DPOConfig):  # its batches hold the chosen rows, then the rejected ones
            labels = labels[: len(labels) // 2]
        return without_repeats(labels, batch.get("position_ids"), args.per_device_eval_batch_size)[:, 1:]


def _token_sums(labels: torch.Tensor, output: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Each example's loss, correct tokens and tokens."""
    rows, length = labels.shape
    scored = labels != -100
    if getattr(output, "log_probs", None) is not None:  # TRL's fused head
        log_probs, correct = output.log_probs[:rows, -length:][scored], output.is_top1[:rows, -length:][scored]
    else:
        pieces = [
            (label_log_probs(logits, targets), logits.argmax(-1) == targets)
            for row, row_labels, mask in zip(output.logits[:rows, -length - 1 : -1], labels, scored, strict=True)
            for logits, targets in zip(row[mask].split(256), row_labels[mask].split(256), strict=True)
        ]
        log_probs, correct = (torch.cat(piece) for piece in zip(*pieces, strict=True))
    example = torch.arange(rows)[:, None].expand(rows, length)
    if rows == 1 and inputs.get("attention_mask") is None and inputs.get("position_ids") is not None:
        example = (inputs["position_ids"].cpu() == 0).cumsum(-1)[:, 1:] - 1  # padding-free: they lie end to end
    values = torch.stack([-log_probs.detach().float(), correct.float(), torch.ones_like(correct).float()], 1).cpu()
    sums = torch.zeros(int(example.max()) + 1, 3, dtype=torch.float64)
    return sums.index_add(0, example[scored.cpu()], values.double())
