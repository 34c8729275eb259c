"""Score rows of tokens with a language model or a reward model that isn't being trained.

A language model gives sums over each row's labelled tokens:

    scorer = SequenceScorer(model, LM_HEAD, pad_id, batch_size=None, may_compact=True)
    next(scorer(rows, labels))  # [{"tokens": 3, "log_prob": -4.2, "correct_tokens": 2, "entropy": 5.1}, ...]
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise

import torch
from peft import PeftModel
from transformers import PreTrainedModel
from transformers.utils import ModelOutput
from trl.data_utils import common_prefix_length
from trl.trainer.utils import FusedCausalLMOutput, add_fused_lm_head, pad

from trainers.compact.inputs import IGNORED_LABEL
from trainers.compact.path import ModelFastPath, unwrap_peft_model
from trainers.compact.support import slowdown_reason, unsupported_reason
from trainers.compact.trial import mismatch_reason
from trainers.compact.unmodified import has_plain_head, has_transformers_forward
from trainers.models.heads import LM_HEAD, Head
from trainers.models.images import NO_IMAGES, RowImages
from trainers.models.loading import expose_head_bias
from trainers.runtime.console import progress
from trainers.runtime.eval_mode import eval_mode
from trainers.runtime.wrapping import Batch
from trainers.tokens import compute_entropy, label_log_probs

Rows = Sequence[Sequence[int]]

_DEFAULT_BATCH_SIZE = 8
# On the fast path, a batch may have more rows than the default, as long as it stays within both of these limits.
_MAX_DISTINCT_TOKENS = 4096
_MAX_PADDED_TOKENS = 65_536
# Where attention is slower on the fast path, the rows take it only if this fraction of their tokens is shared.
_MIN_SHARED_FRACTION = 1 / 3
# Each result of a language model is a row's sum over this per-token field of `FusedCausalLMOutput`.
_FIELD_BY_RESULT = {"tokens": "label_mask", "log_prob": "log_probs", "correct_tokens": "is_top1", "entropy": "entropy"}


class SequenceScorer:
    """Scores rows of tokens in batches, with TRL's fused head and on the fast path wherever those are exact."""

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        head: Head,
        pad_id: int,
        batch_size: int | None,
        may_compact: bool,
        may_patch: bool = True,
    ) -> None:
        """Patch the model for scoring. `may_compact=False` rules out the fast path, and `may_patch=False` any patch."""
        self.model = model
        self.head = head
        self.pad_id = pad_id
        self.batch_size = batch_size

        # The fused head reads the LM head's weight directly. It would skip an adapter there, or a custom forward.
        unwrapped = unwrap_peft_model(model)
        can_fuse_head = head is LM_HEAD and has_plain_head(unwrapped) and has_transformers_forward(unwrapped)
        self._uses_fused_head = can_fuse_head and may_patch
        if self._uses_fused_head:
            add_fused_lm_head(unwrapped, outputs=("log_probs", "entropy", "is_top1"))
            expose_head_bias(model)

        needs_all_logits = head is LM_HEAD and not self._uses_fused_head
        self._fast_path = None
        if may_compact and may_patch and not needs_all_logits:
            self._fast_path = _add_fast_path_if_exact(model)
        # Without its GPU kernel, as in float32, the fast path pays only for a batch in which much is shared.
        self._has_slow_attention = slowdown_reason(model, model.device, model.dtype) is not None

    def __call__(self, rows: Rows, labels: Rows, images: RowImages = NO_IMAGES) -> Iterator[list[dict[str, float]]]:
        """Yield the results of one batch of rows after another, with a dict for each row.

        For a reward model, that has the row's `score`. For a language model, it has sums over the row's labelled
        tokens: `tokens`, `log_prob`, `correct_tokens` and `entropy`.
        """
        batches = self._split_into_batches(rows, images)
        if self.head is not LM_HEAD:
            for output in self._run_batches(rows, None, batches, images):
                yield [{"score": score} for score in output.logits[:, 0].tolist()]
            return

        for output in self._run_batches(rows, labels, batches, images):
            sums_by_field = [output[field].sum(1).tolist() for field in _FIELD_BY_RESULT.values()]
            sums_by_row = zip(*sums_by_field, strict=True)
            yield [dict(zip(_FIELD_BY_RESULT, row_sums, strict=True)) for row_sums in sums_by_row]

    def _split_into_batches(self, rows: Rows, images: RowImages) -> list[slice]:
        """Return the slice of `rows` for each batch. Batches may be larger where the fast path shares prefixes."""
        if self._takes_fast_path(rows) and not any(images.files) and not self.batch_size:
            return _batches_by_token_count(rows)
        size = self.batch_size or _DEFAULT_BATCH_SIZE
        return [slice(start, start + size) for start in range(0, len(rows), size)]

    def _takes_fast_path(self, rows: Rows) -> bool:
        """Return whether the fast path is available, and would be faster for these rows."""
        if self._fast_path is None:
            return False
        if not self._has_slow_attention:
            return True
        shared_tokens = sum(common_prefix_length(list(row), list(before)) for before, row in pairwise(rows))
        return shared_tokens >= _MIN_SHARED_FRACTION * sum(len(row) for row in rows)

    def _run_batches(
        self, rows: Rows, labels: Rows | None, batches: list[slice], images: RowImages
    ) -> Iterator[ModelOutput]:
        """Yield the model's output for each batch. With `labels`, the output has the form of TRL's fused head's."""
        takes_fast_path = self._takes_fast_path(rows)
        for batch in progress(batches, "scoring"):
            row_indices = range(len(rows))[batch]
            inputs = self._model_inputs(rows[batch], images.select_rows(row_indices))
            if labels is not None and self._uses_fused_head:
                inputs |= {"labels": self._padded(labels[batch], IGNORED_LABEL), "fused_lm_head": True}

            fast_path = self._fast_path.active(takes_fast_path) if self._fast_path else nullcontext()
            with eval_mode(self.model), torch.no_grad(), fast_path:
                output = self.model(**inputs)
            if labels is not None and not self._uses_fused_head:
                output = _fused_output_from_logits(output.logits, self._padded(labels[batch], IGNORED_LABEL))
            yield output

    def _model_inputs(self, rows: Rows, images: RowImages) -> Batch:
        """Return the model's inputs for one batch: the right-padded rows, their attention mask, and any images."""
        attention_mask = self._padded([[1] * len(row) for row in rows], 0)
        input_ids = self._padded(rows, self.pad_id)
        return {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False} | images.model_inputs(
            input_ids
        )

    def _padded(self, rows: Rows, padding_value: int) -> torch.Tensor:
        """Return the rows as one right-padded tensor on the model's device."""
        return pad([torch.tensor(row) for row in rows], padding_value).to(self.model.device)


def _add_fast_path_if_exact(model: PreTrainedModel | PeftModel) -> ModelFastPath | None:
    """Add the fast path to the model and return it, or return None if it would be inexact for this model."""
    if unsupported_reason(model):
        return None
    path = ModelFastPath(model)
    path.use_fast_layer_forwards()
    return None if mismatch_reason(path, model) else path


def _fused_output_from_logits(logits: torch.Tensor, labels: torch.Tensor) -> FusedCausalLMOutput:
    """Return what TRL's fused head would: values for each next token, which are zero where that token has no label."""
    logits = logits[:, -labels.shape[1] : -1]  # Prompt tuning puts its virtual tokens first.
    labels = labels[:, 1:]
    has_label = labels != IGNORED_LABEL

    # These go one row at a time, since each function makes several copies of the logits that it is given.
    log_probs = torch.stack(
        [label_log_probs(row_logits, row_labels) for row_logits, row_labels in zip(logits, labels, strict=True)]
    )
    entropy = torch.stack([compute_entropy(row_logits) for row_logits in logits])
    return FusedCausalLMOutput(
        log_probs=log_probs, entropy=entropy * has_label, is_top1=logits.argmax(-1) == labels, label_mask=has_label
    )


def _batches_by_token_count(rows: Rows) -> list[slice]:
    """Split rows into consecutive batches by how many tokens the fast path would run for them.

    The prefix that a row shares with the row before it doesn't count, so a long system prompt runs once for many rows.
    """
    batch_starts = [0]
    distinct_tokens = 0
    longest_row = 0
    for index, row in enumerate(rows):
        earlier_rows = index - batch_starts[-1]  # These are the rows that the current batch has so far.
        shared_tokens = common_prefix_length(list(row), list(rows[index - 1])) if earlier_rows else 0
        distinct_tokens += len(row) - shared_tokens
        longest_row = max(longest_row, len(row))

        padded_tokens = longest_row * (earlier_rows + 1)
        is_over_limit = distinct_tokens > _MAX_DISTINCT_TOKENS or padded_tokens > _MAX_PADDED_TOKENS
        if earlier_rows >= _DEFAULT_BATCH_SIZE and is_over_limit:
            batch_starts.append(index)
            distinct_tokens = len(row)
            longest_row = len(row)
    return [slice(start, stop) for start, stop in pairwise([*batch_starts, len(rows)]) if start < stop]
