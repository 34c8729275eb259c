"""Stop running the rows of a `generate` call whose answers have ended.

`generate` itself keeps feeding every row to the model until the last answer has ended.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from trainers.compact.inputs import find_cache
from trainers.compact.support import stateful_layer_types


@contextmanager
def ended_rows_dropped(model: PreTrainedModel, end_token_ids: list[int]) -> Iterator[None]:
    """Have one call of `generate` inside the block stop running each row once it has produced an end token.

    This does nothing for a model with recurrent or convolutional layers.
    """
    if stateful_layer_types(model):
        yield
        return
    hooks = _EndedRowHooks(end_token_ids)
    with (
        model.register_forward_pre_hook(hooks.drop_ended_rows, with_kwargs=True),
        model.register_forward_hook(hooks.restore_batch_size),
    ):
        yield


class _EndedRowHooks:
    """The hooks around a model's forward that shrink its batch to the rows which are still generating."""

    def __init__(self, end_token_ids: list[int]) -> None:
        self.end_token_ids = end_token_ids
        # These two are set at the first decoding step.
        self.batch_size = 0
        self.running_rows: torch.Tensor | None = None

    def drop_ended_rows(
        self, _model: torch.nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]] | None:
        """Remove the rows that have ended from a decoding step's inputs and from its cache.

        Return None, which leaves the inputs as they are, for the prompt's pass and for inputs of an unknown kind.
        """
        input_ids = kwargs.get("input_ids")
        cache = find_cache(kwargs)
        if input_ids is None or cache is None or type(cache) is not DynamicCache or not cache.get_seq_length():
            return None
        tensors = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        if any(value.dim() != 2 or len(value) != len(input_ids) for value in tensors.values()):
            return None

        if self.running_rows is None:
            self.batch_size = len(input_ids)
            self.running_rows = torch.arange(len(input_ids), device=input_ids.device)
        last_tokens = input_ids[self.running_rows, -1]
        is_still_running = torch.isin(last_tokens, input_ids.new_tensor(self.end_token_ids), invert=True)
        kept_cache_rows = is_still_running.nonzero()[:, 0]
        if 0 < len(kept_cache_rows) < len(self.running_rows):
            cache.batch_select_indices(kept_cache_rows)
            self.running_rows = self.running_rows[kept_cache_rows]
        return args, kwargs | {name: value[self.running_rows] for name, value in tensors.items()}

    def restore_batch_size(self, _model: torch.nn.Module, _args: tuple, output: ModelOutput) -> None:
        """Give the logits a row for each row of `generate`'s batch again. Ended rows get zeros, which it ignores."""
        if self.running_rows is not None and len(self.running_rows) < self.batch_size:
            all_logits = output.logits.new_zeros(self.batch_size, *output.logits.shape[1:])
            output.logits = all_logits.index_copy_(0, self.running_rows, output.logits)
