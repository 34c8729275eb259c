"""Measure perplexity and token accuracy over all scored tokens of an evaluation, however they are batched."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import ModelOutput
from trl import DPOConfig, KTOConfig

from callbacks.metric import MetricCallback
from trainers.images import image_inputs
from trainers.runtime.processes import mask_repeated_labels, preserve_random_state, sum_across_processes
from trainers.runtime.wrapping import Batch, wrap_method
from trainers.tokens import label_log_probs

_IGNORED_LABEL = -100
_TOKENS_PER_CHUNK = 256  # Logits are turned into log-probabilities in chunks, to limit the memory that this takes.

# The columns of a tensor of sums, which has one row for each example.
_LOSS = 0
_CORRECT_TOKENS = 1
_SCORED_TOKENS = 2
_COLUMN_COUNT = 3


class PerplexityCallback(MetricCallback):
    """Adds `eval_perplexity` and `eval_token_accuracy` to each evaluation.

    Perplexity is exp(total loss / number of scored tokens). Under DPO the chosen answers are scored, and under KTO the
    desirable ones. The callback reads the evaluation's own forward passes, and keeps only sums. If it couldn't see the
    labels of some batch that way, it runs the model over the eval data once more.

    Unless `sets_direction` is False, it tells Trainer that lower is better for a `metric_for_best_model` that ends in
    "perplexity".
    """

    def __init__(self, sets_direction: bool = True) -> None:
        self.sets_direction = sets_direction
        # For each metric, each example's sum and token count in the latest evaluation. `EvaluationDump` reads this.
        self.example_values: dict[str, torch.Tensor] = {}
        self._forward_hook: RemovableHandle | None = None

        # These describe the batch that is being evaluated.
        self._current_batch: Mapping[str, Any] = {}  # Trainer doesn't show it to callbacks, so only `attach` sets it.
        self._current_input_ids: torch.Tensor | None = None
        self._current_sums: torch.Tensor | None = None

        # These describe the evaluation so far.
        self._sums_per_batch: list[torch.Tensor] = []
        self._missed_a_batch = False

    def attach(self, trainer: Trainer) -> None:
        """Add this callback ahead of the trainer's loggers, and patch the trainer to show it each eval batch."""

        @wrap_method(trainer)
        def prediction_step(
            original: Callable, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any
        ) -> object:
            self._current_batch = inputs
            try:
                return original(model, inputs, *args, **kwargs)
            finally:
                self._current_batch = {}

        super().attach(trainer)

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Hook the model, so that this callback sees its forward passes. Any earlier hook of its own is removed."""
        if self._forward_hook is not None:
            self._forward_hook.remove()

        def after_forward(model: torch.nn.Module, _: tuple, inputs: dict[str, Any], output: ModelOutput) -> None:
            if not model.training:
                self._score_forward_pass(args, inputs, output)

        self._forward_hook = kwargs["model"].register_forward_hook(after_forward, with_kwargs=True)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Hook the model that is about to train. If perplexity selects the best model, make lower count as better."""
        self.on_init_end(args, state, control, **kwargs)
        selects_by_perplexity = (args.metric_for_best_model or "").endswith("perplexity")
        if self.sets_direction and selects_by_perplexity:
            args.greater_is_better = False  # Trainer assumes that greater is better for any metric but a loss.

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """Keep the sums of the eval batch that just ended, or note that none of its forward passes could be scored."""
        if self._current_sums is None:
            self._missed_a_batch = True
        else:
            self._sums_per_batch.append(self._current_sums)
        self._current_input_ids = None
        self._current_sums = None

    def on_predict(self, *_: Any, **__: Any) -> None:
        """Discard what was collected during `trainer.predict()`, so that it doesn't count in the next evaluation."""
        self._forget_batches()

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        """Return the evaluation's perplexity and token accuracy over all processes, or {} if no token was scored."""
        sums_per_batch = self._sums_per_batch
        if self._missed_a_batch:
            sums_per_batch = _score_in_extra_pass(args, kwargs["model"], kwargs["eval_dataloader"])
        no_examples = torch.zeros(0, _COLUMN_COUNT, dtype=torch.float64)  # `torch.cat` refuses an empty list.
        example_sums = torch.cat([no_examples, *sums_per_batch])
        self.example_values = {
            "perplexity": example_sums[:, [_LOSS, _SCORED_TOKENS]],
            "token_accuracy": example_sums[:, [_CORRECT_TOKENS, _SCORED_TOKENS]],
        }

        totals = example_sums.sum(0)
        if args.device.type == "mps":  # Apple's GPUs have no float64.
            totals = totals.float()
        loss, correct_tokens, scored_tokens = sum_across_processes(totals)
        self._forget_batches()

        if not scored_tokens:
            return {}
        return {
            "perplexity": float((loss / scored_tokens).exp()),
            "token_accuracy": float(correct_tokens / scored_tokens),
        }

    def _score_forward_pass(self, args: TrainingArguments, inputs: dict[str, Any], output: ModelOutput) -> None:
        """Store each example's sums from a forward pass, if it is the trained model's pass over the eval batch."""
        # A pass for the reference model repeats the same inputs, or asks TRL's fused head for log-probabilities alone.
        repeats_inputs = inputs.get("input_ids") is self._current_input_ids
        has_only_log_probs = getattr(output, "is_top1", True) is None
        if repeats_inputs or has_only_log_probs:
            return

        batch = self._current_batch if self._is_attached else inputs
        labels = inputs.get("labels")
        if labels is None or not batch:
            return

        # A pass with another number of rows isn't over this batch. The fast path's check of a sharded run is one.
        if len(labels) != len(batch.get("input_ids", labels)):
            return

        self._current_sums = _sums_per_example(_labels_to_score(args, labels, batch), output, inputs)
        self._current_input_ids = inputs.get("input_ids")

    def _forget_batches(self) -> None:
        """Discard what was collected from the batches so far, so that the next evaluation starts afresh."""
        self._current_input_ids = None
        self._current_sums = None
        self._sums_per_batch = []
        self._missed_a_batch = False


def _score_in_extra_pass(args: TrainingArguments, model: torch.nn.Module, batches: DataLoader) -> list[torch.Tensor]:
    """Run the model over the eval batches, and return for each batch the tensor that `_sums_per_example` gives."""
    sums_per_batch = []
    with torch.no_grad(), preserve_random_state():
        for batch in batches:
            inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
            inputs |= image_inputs(batch)
            labels = _labels_of_batch(batch)
            output = model(**inputs, use_cache=False)  # With a cache, packed examples would attend to each other.
            sums_per_batch.append(_sums_per_example(_labels_to_score(args, labels, batch), output, inputs))
    return sums_per_batch


def _labels_of_batch(batch: Mapping[str, Any]) -> torch.Tensor:
    """Return the batch's labels. If it has none, make them from its tokens, ignoring the prompts and the padding."""
    if "labels" in batch:
        return batch["labels"]
    mask = batch.get("completion_mask", batch.get("attention_mask"))
    if mask is None:
        return batch["input_ids"]
    return batch["input_ids"].masked_fill(mask == 0, _IGNORED_LABEL)


def _labels_to_score(args: TrainingArguments, labels: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """Return the labels that count for perplexity, without the first position, which no logits predict.

    KTO's undesirable answers, DPO's rejected answers, and rows that only fill up the last batch don't count.
    """
    if isinstance(args, KTOConfig) and "label" in batch:
        is_desirable = batch["label"].bool().to(labels.device)
        labels = labels.masked_fill(~is_desirable[:, None], _IGNORED_LABEL)
    elif isinstance(args, DPOConfig):  # Its batches hold the chosen rows, and then the rejected ones.
        labels = labels[: len(labels) // 2]
    labels = mask_repeated_labels(labels, batch.get("position_ids"), args.per_device_eval_batch_size)
    return labels[:, 1:]


def _sums_per_example(labels: torch.Tensor, output: ModelOutput, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Return a CPU tensor with a row for each example: its total loss, correctly predicted tokens and scored tokens.

    `labels` lacks the first position. `output` is the model's result for `inputs`, and may have further rows.
    """
    is_scored = labels != _IGNORED_LABEL
    log_probs, is_correct = _score_tokens(labels, is_scored, output)
    example_of_token = _example_of_each_position(labels, inputs)

    columns = [-log_probs.detach().float(), is_correct.float(), torch.ones_like(is_correct).float()]
    token_values = torch.stack(columns, 1).cpu()
    example_count = int(example_of_token.max()) + 1
    sums = torch.zeros(example_count, _COLUMN_COUNT, dtype=torch.float64)
    return sums.index_add(0, example_of_token[is_scored.cpu()], token_values.double())


def _score_tokens(
    labels: torch.Tensor, is_scored: torch.Tensor, output: ModelOutput
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two flat tensors over the scored labels: their log-probabilities, and whether each was the likeliest."""
    row_count, length = labels.shape
    if getattr(output, "log_probs", None) is not None:  # TRL's fused head returns these in place of logits.
        log_probs = output.log_probs[:row_count, -length:][is_scored]
        is_correct = output.is_top1[:row_count, -length:][is_scored]
        return log_probs, is_correct

    logits = output.logits[:row_count, -length - 1 : -1]  # The logits at one position predict the next one's label.
    log_prob_chunks = []
    is_correct_chunks = []
    for row_logits, row_labels, row_is_scored in zip(logits, labels, is_scored, strict=True):
        for chunk_logits, chunk_labels in zip(
            row_logits[row_is_scored].split(_TOKENS_PER_CHUNK),
            row_labels[row_is_scored].split(_TOKENS_PER_CHUNK),
            strict=True,
        ):
            log_prob_chunks.append(label_log_probs(chunk_logits, chunk_labels))
            is_correct_chunks.append(chunk_logits.argmax(-1) == chunk_labels)
    return torch.cat(log_prob_chunks), torch.cat(is_correct_chunks)


def _example_of_each_position(labels: torch.Tensor, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Return a CPU tensor in the shape of `labels`, with the index of the example that each label belongs to."""
    row_count, length = labels.shape
    position_ids = inputs.get("position_ids")
    if row_count == 1 and inputs.get("attention_mask") is None and position_ids is not None:
        # In a padding-free batch the examples lie end to end in one row, and each one starts at position 0.
        starts_example = position_ids.cpu() == 0
        return starts_example.cumsum(-1)[:, 1:] - 1
    return torch.arange(row_count)[:, None].expand(row_count, length)
