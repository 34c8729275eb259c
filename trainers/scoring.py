"""Score rows of tokens with a model that isn't being trained."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel
from trl.data_utils import common_prefix_length
from trl.trainer.utils import FusedCausalLMOutput, add_fused_lm_head, pad

from trainers.compact.path import CompactPath, language_model
from trainers.compact.support import mismatch_reason, slower_reason, unsupported_reason
from trainers.compact.unmodified import has_plain_head, has_transformers_forward
from trainers.models.heads import LM_HEAD, Head
from trainers.models.images import NO_IMAGES, RowImages
from trainers.models.loading import expose_head_bias
from trainers.runtime.console import progress
from trainers.tokens import compute_entropy, label_log_probs

Rows = Sequence[Sequence[int]]
_ROWS = 8
_MOST_DISTINCT, _MOST_PADDED = 4096, 65_536  # tokens in a batch of more rows than that


class SequenceScorer:
    def __init__(
        self, model: PreTrainedModel | PeftModel, head: Head, pad_id: int, batch_size: int | None, may_compact: bool
    ) -> None:
        self.model, self.head, self.pad_id, self.batch_size = model.eval(), head, pad_id, batch_size
        # The fused head reads the head's weight, and would leave out an adapter on it, or a forward of the model's own.
        inner = language_model(model)
        self._fuses_head = head is LM_HEAD and has_plain_head(inner) and has_transformers_forward(inner)
        if self._fuses_head:
            add_fused_lm_head(inner, outputs=("log_probs", "entropy", "is_top1"))
            expose_head_bias(model)
        self._path = None
        may_compact = may_compact and (self._fuses_head or head is not LM_HEAD)
        if may_compact and not (unsupported_reason(model) or slower_reason(model, model.device, model.dtype)):
            path = CompactPath(model)
            self._path = None if mismatch_reason(path, model) else path

    def __call__(
        self, rows: Rows, labels: Rows, together: bool = False, images: RowImages = NO_IMAGES
    ) -> list[dict[str, float]]:
        """For each row, a reward model's `score`, or a language model's sums over the labelled tokens.

        Rows that are scored `together` are one batch where that runs their common start once.
        """
        shares = self._path and not any(images.files)
        if shares and (together or not self.batch_size):
            batches = [slice(len(rows))] if together else _batches_by_tokens(rows)
        else:
            size = self.batch_size or _ROWS
            batches = [slice(start, start + size) for start in range(0, len(rows), size)]
        if self.head is not LM_HEAD:
            outputs = self._outputs(rows, None, batches, images)
            return [{"score": score} for output in outputs for score in output.logits[:, 0].tolist()]
        fields = {"tokens": "label_mask", "log_prob": "log_probs", "correct_tokens": "is_top1", "entropy": "entropy"}
        results = []
        for output in self._outputs(rows, labels, batches, images):
            columns = [output[field].sum(1).tolist() for field in fields.values()]
            results += [dict(zip(fields, sums, strict=True)) for sums in zip(*columns, strict=True)]
        return results

    def _outputs(self, rows: Rows, labels: Rows | None, batches: list[slice], images: RowImages) -> Iterator[Any]:
        def padded(values: Rows, filler: int) -> torch.Tensor:
            return pad([torch.tensor(row) for row in values], filler).to(self.model.device)

        for batch in progress(batches, "scoring"):
            mask = padded([[1] * len(row) for row in rows[batch]], 0)
            inputs: dict[str, Any] = {
                "input_ids": padded(rows[batch], self.pad_id),
                "attention_mask": mask,
                "use_cache": False,
            }
            inputs |= images.of(range(len(rows))[batch]).inputs(inputs["input_ids"])
            if labels is not None and self._fuses_head:
                inputs |= {"labels": padded(labels[batch], -100), "fused_lm_head": True}
            with torch.no_grad(), self._path.active() if self._path else nullcontext():
                output = self.model(**inputs)
            if labels is not None and not self._fuses_head:
                output = _from_logits(output.logits, padded(labels[batch], -100))
            yield output


def _from_logits(logits: torch.Tensor, labels: torch.Tensor) -> FusedCausalLMOutput:
    """Return what TRL's fused head would: a value for each next token, and zero where it has no label."""
    logits = logits[:, -labels.shape[1] : -1]  # Prompt tuning puts tokens of its own first.
    labels = labels[:, 1:]
    is_scored = labels != -100
    # One row at a time, since each of these makes several copies of the logits.
    log_probs = torch.stack([label_log_probs(*row) for row in zip(logits, labels, strict=True)])
    entropy = torch.stack([compute_entropy(row) for row in logits])
    return FusedCausalLMOutput(
        log_probs=log_probs, entropy=entropy * is_scored, is_top1=logits.argmax(-1) == labels, label_mask=is_scored
    )


def _batches_by_tokens(rows: Rows) -> list[slice]:
    """Neighbours that open alike add few tokens to a batch, so a long system prompt runs once for many of them."""
    starts, distinct, longest = [0], 0, 0
    for index, row in enumerate(rows):
        count = index - starts[-1]
        distinct += len(row) - (common_prefix_length(list(row), list(rows[index - 1])) if count else 0)
        longest = max(longest, len(row))
        if count >= _ROWS and (distinct > _MOST_DISTINCT or longest * (count + 1) > _MOST_PADDED):
            starts.append(index)
            distinct = longest = len(row)
    return [slice(start, stop) for start, stop in pairwise([*starts, len(rows)]) if start < stop]
