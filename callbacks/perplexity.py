"""Perplexity over all scored tokens of an evaluation, whatever their batches."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import TrainerControl, TrainerState, TrainingArguments

from callbacks.metric import MetricCallback
from trainers.runtime.processes import random_state_kept, summed, without_repeats
from trainers.tokens import label_log_probs


class PerplexityCallback(MetricCallback):
    """Adds `eval_perplexity`, the exp of the summed loss over the summed scored tokens, and `eval_token_accuracy`.

    It reads them off the evaluation's own forward passes and keeps only sums. Only where those passes didn't show it
    the labels does it make a pass of its own. Under a DPO trainer it scores the chosen answers.
    """

    def __init__(self) -> None:
        self._hook: Any = None
        self._sums = torch.zeros(3, dtype=torch.float64)  # loss, correct tokens, tokens
        self._batch_ids: torch.Tensor | None = None
        self._batch_sums: torch.Tensor | None = None
        self._missed_a_batch = False

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._hook is not None:
            self._hook.remove()

        def watch(model: torch.nn.Module, _: tuple, inputs: dict[str, Any], output: Any) -> None:
            # DPO's reference passes over the same batch again, or asks the head for log-probabilities alone.
            is_reference = inputs.get("input_ids") is self._batch_ids or getattr(output, "is_top1", True) is None
            if not model.training and inputs.get("labels") is not None and not is_reference:
                self._batch_ids, self._batch_sums = inputs.get("input_ids"), _token_sums(args, inputs, output)

        self._hook = kwargs["model"].register_forward_hook(watch, with_kwargs=True)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.on_init_end(args, state, control, **kwargs)
        if (args.metric_for_best_model or "").endswith("perplexity"):
            args.greater_is_better = False  # Trainer assumes that of any name but "loss"

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._batch_sums is None:
            self._missed_a_batch = True
        else:
            self._sums += self._batch_sums
        self._batch_ids = self._batch_sums = None

    def on_predict(self, *_: Any, **__: Any) -> None:
        self._reset()

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        sums = _own_pass(args, kwargs["model"], kwargs["eval_dataloader"]) if self._missed_a_batch else self._sums
        loss, correct, tokens = summed(sums.float() if args.device.type == "mps" else sums)
        self._reset()
        return {"perplexity": float((loss / tokens).exp()), "token_accuracy": float(correct / tokens)}

    def _reset(self) -> None:
        self._sums = torch.zeros_like(self._sums)
        self._batch_ids, self._batch_sums, self._missed_a_batch = None, None, False


def _own_pass(args: TrainingArguments, model: torch.nn.Module, batches: DataLoader) -> torch.Tensor:
    sums = torch.zeros(3, dtype=torch.float64)
    with torch.no_grad(), random_state_kept():
        for batch in batches:
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids") if name in batch}
            if "labels" in batch:
                labels = batch["labels"]
            else:
                scored = batch.get("completion_mask", batch.get("attention_mask", torch.ones_like(batch["input_ids"])))
                labels = batch["input_ids"].masked_fill(scored == 0, -100)
            # With a cache, packed examples would attend to each other.
            sums += _token_sums(args, {**inputs, "labels": labels}, model(**inputs, use_cache=False))
    return sums


def _token_sums(args: TrainingArguments, inputs: Mapping[str, Any], output: Any) -> torch.Tensor:
    labels = inputs["labels"]
    if hasattr(args, "f_divergence_type"):  # DPO's batches hold the chosen rows, then the rejected ones
        labels = labels[: len(labels) // 2]
    labels = without_repeats(labels, inputs.get("position_ids"), args.per_device_eval_batch_size)[:, 1:]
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
    loss = -log_probs.detach().cpu().double().sum()
    return torch.tensor([loss, int(correct.sum()), len(correct)], dtype=torch.float64)
