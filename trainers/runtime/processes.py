"""What several processes must agree on."""

import itertools
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate.state import GradientState, PartialState
from accelerate.utils import broadcast_object_list, gather_object

from trainers.runtime.errors import Refusal, RunFailure

T = TypeVar("T")
LONGEST_SILENCE = 600  # seconds, after which a process counts as dead
_meetings = itertools.count()  # all processes come to them in the same order


def launcher_flag(name: str) -> bool:
    """`accelerate launch` passes its config on in environment variables."""
    return os.environ.get(name, "").lower() in ("true", "1")


def start_heartbeat() -> None:
    """Show the other processes that this one is alive, so that they can tell slow work from a crash."""

    def beat(store: dist.Store, key: str) -> None:
        with suppress(dist.DistError):  # the store goes with the main process
            while store.add(key, 1):
                time.sleep(LONGEST_SILENCE / 20)

    if not dist.is_initialized():
        return
    key = f"recipes/alive/{dist.get_rank()}"
    if not _store().add(key, 0):
        threading.Thread(target=beat, args=(_store(), key), daemon=True).start()
        wait_for_all()  # or a quick refusal could end the main process, and its store, before the others get here


def _store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def wait_for_all() -> None:
    """Wait for as long as all are alive. A collective would time out on slow work, such as tokenising."""
    if not dist.is_initialized():
        return
    store, key = _store(), f"recipes/{next(_meetings)}"
    store.add(key, 1)
    beats, next_check, pause = [-1] * dist.get_world_size(), time.monotonic() + 1, 0.001
    while store.add(key, 0) < dist.get_world_size():
        if time.monotonic() > next_check:
            earlier, beats = beats, [store.add(f"recipes/alive/{rank}", 0) for rank in range(len(beats))]
            silent = [rank for rank, count in enumerate(beats) if count == earlier[rank]]
            if silent:
                raise RunFailure(f"Process {silent[0]} has failed or was killed. Run the same command again.")
            next_check = time.monotonic() + LONGEST_SILENCE
        pause = min(2 * pause, 0.5)
        time.sleep(pause)
    summed(torch.zeros(1))  # the store may live in the main process, which mustn't leave while others ask it


def summed(values: torch.Tensor) -> torch.Tensor:
    """The element-wise sum over all processes, on the CPU."""
    if dist.is_initialized():
        values = values.to(PartialState().device, copy=True)
        dist.all_reduce(values)
    return values.cpu()


def on_any_process(condition: bool) -> bool:
    return bool(summed(torch.tensor(int(condition))))


def on_main_process(work: Callable[[], T]) -> T:
    """Do `work` once, however long it takes. Every process gets its result or its error."""
    if not dist.is_initialized():
        return work()
    try:
        result = work() if dist.get_rank() == 0 else None
    except Exception as error:
        is_explained = isinstance(error, Refusal | RunFailure)
        wait_for_all()
        broadcast_object_list([None, error if is_explained else RunFailure(f"The main process failed: {error}")])
        raise
    wait_for_all()
    shared, failure = broadcast_object_list([result, None])
    if failure is not None:
        raise failure
    return shared


def on_each_process(work: Callable[[], T]) -> T:
    """Each does its own `work`, however long that takes. If it fails on one, all get that error."""
    if not dist.is_initialized():
        return work()
    failure = None
    try:
        result = work()
    except (Refusal, RunFailure) as error:
        failure = error
    wait_for_all()
    failures = [error for error in gather_object([failure]) if error is not None]
    if failures:
        raise failures[0]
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
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
