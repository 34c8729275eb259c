"""What several processes must agree on."""

import os
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate.state import GradientState, PartialState
from accelerate.utils import broadcast_object_list

from trainers.runtime.errors import Refusal, RunFailure

T = TypeVar("T")
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def launched_with(backend: str) -> bool:
    """Whether `accelerate launch` asked for FSDP or DEEPSPEED, or to stay on the CPU."""
    return os.environ.get(f"ACCELERATE_USE_{backend}", "").lower() in ("true", "1")


def is_sharded(args: Any) -> bool:
    """Whether these `TrainingArguments` or the launcher spread the model or its states over the processes."""
    return bool(args.fsdp or args.deepspeed_plugin or launched_with("FSDP"))


def summed(values: torch.Tensor) -> torch.Tensor:
    """The element-wise sum over all processes, on the CPU."""
    if dist.is_initialized():
        values = values.to(PartialState().device, copy=True)
        dist.all_reduce(values)
    return values.cpu()


def on_any_process(condition: bool) -> bool:
    return bool(summed(torch.tensor(int(condition))))


def on_main_process(work: Callable[[], T]) -> T:
    """Do `work` once. Every process gets its result or its error, so none is left waiting."""
    if not dist.is_initialized():
        return work()
    outcome: list = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except (Refusal, RunFailure) as error:
            outcome[1] = error
        except Exception as error:
            broadcast_object_list([None, RunFailure(f"The main process failed: {error}")])
            raise
    result, failure = broadcast_object_list(outcome)
    if failure is not None:
        raise failure
    return result


def real_rows(batch_size: int) -> int:
    """How many rows of the batch just loaded are not repeats.

    Accelerate fills the last batch of a pass with rows from its start, so that all processes get as many.
    """
    loading = GradientState()
    if not dist.is_initialized() or not loading.end_of_dataloader or loading.remainder <= 0:
        return batch_size
    return min(batch_size, max(0, loading.remainder - dist.get_rank() * batch_size))


def without_repeats(labels: torch.Tensor, position_ids: torch.Tensor | None, batch_size: int) -> torch.Tensor:
    """`labels` with those of repeated rows (see `real_rows`) masked."""
    real = real_rows(batch_size)
    if real == batch_size:
        return labels
    row = torch.arange(len(labels), device=labels.device)[:, None]
    if len(labels) < batch_size and position_ids is not None:  # padding-free: the rows lie end to end
        row = (position_ids == 0).cumsum(-1) - 1
    return labels.masked_fill(row >= real, -100)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Side work inside this block doesn't change what training draws next."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.accelerator.current_device_index()] if torch.accelerator.is_available() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
