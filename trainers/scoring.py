"""Score rows of tokens with a model that isn't being trained."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from trl.trainer.utils import add_fused_lm_head, pad

from trainers.compact.path import CompactPath
from trainers.compact.support import mismatch_reason, unsupported_reason
from trainers.models.loading import expose_head_bias
from trainers.runtime.errors import Refusal

Rows = Sequence[Sequence[int]]
_STATISTICS = ("entropy", "is_top1")


class Scorer:
    def __init__(self, model: PreTrainedModel | PeftModel, pad_id: int, batch_size: int, scores: bool) -> None:
        self.model, self.pad_id, self.batch_size = model.eval(), pad_id, batch_size
        if isinstance(model.get_output_embeddings(), LoraLayer):  # the fused head would leave the adapter out
            raise Refusal("An adapter on the LM head can't be scored as it is. Merge it first, with `recipes merge`.")
        if not scores:
            add_fused_lm_head(
                model.get_base_model() if isinstance(model, PeftModel) else model, outputs=("log_probs", *_STATISTICS)
            )
        expose_head_bias(model)
        self._path = None
        if unsupported_reason(model) is None:
            path = CompactPath(model, () if scores else _STATISTICS, autocast=False)
            self._path = None if mismatch_reason(path, model, autocast=False) else path

    def rewards(self, rows: Rows) -> list[float]:
        return [score for output in self._outputs(rows, None) for score in output.logits[:, 0].tolist()]

    def token_sums(self, rows: Rows, labels: Rows) -> list[dict[str, float]]:
        """For each row, sums over its scored tokens."""
        names = {"tokens": "label_mask", "log_prob": "log_probs", "correct_tokens": "is_top1", "entropy": "entropy"}
        return [
            dict(zip(names, sums, strict=True))
            for output in self._outputs(rows, labels)
            for sums in zip(*(output[field].sum(1).tolist() for field in names.values()), strict=True)
        ]

    def _outputs(self, rows: Rows, labels: Rows | None) -> Iterator[Any]:
        def padded(values: Rows, filler: int) -> torch.Tensor:
            return pad([torch.tensor(row) for row in values], filler).to(self.model.device)

        for start in tqdm(range(0, len(rows), self.batch_size), "scoring", leave=False, delay=1):
            batch = slice(start, start + self.batch_size)
            mask = padded([[1] * len(row) for row in rows[batch]], 0)
            inputs = {"input_ids": padded(rows[batch], self.pad_id), "attention_mask": mask, "use_cache": False}
            if labels is not None:
                inputs |= {"labels": padded(labels[batch], -100), "fused_lm_head": True}
            with torch.no_grad(), self._path.active() if self._path else nullcontext():
                output = self.model(**inputs)
            yield output
