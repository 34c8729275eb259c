"""Coordinate the processes of a distributed run. Each function also works in a run with a single process.

A function that waits or communicates must be called by all processes, and in the same order.
"""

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

HEARTBEAT_TIMEOUT_SECONDS = 600  # A process counts as dead after this many seconds without a heartbeat.
_HEARTBEATS_PER_TIMEOUT = 20
_SHORTEST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.5

_barrier_numbers = itertools.count()  # All processes reach the barriers in the same order, so their numbers agree.


def launcher_flag(name: str) -> bool:
    """Return whether an environment variable is true. `accelerate launch` passes its config on in such variables."""
    return os.environ.get(name, "").lower() in ("true", "1")


# Waiting for the other processes.


def start_heartbeat() -> None:
    """Start a thread that shows that this process is alive, so that `wait_for_all` can tell slow work from a crash."""
    if not dist.is_initialized():
        return
    store = _default_store()
    key = _heartbeat_key(dist.get_rank())
    is_running_already = _read_counter(store, key) != 0
    if is_running_already:
        return
    threading.Thread(target=_send_heartbeats, args=(store, key), daemon=True).start()
    # Otherwise an early refusal could end the main process, and with it the store, before the others get here.
    wait_for_all()


def wait_for_all() -> None:
    """Wait until all processes have got here, however long that takes. Raise `RunFailure` if one of them has died.

    torch's own barrier would time out during slow work, such as tokenising.
    """
    if not dist.is_initialized():
        return
    store = _default_store()
    arrivals_key = f"recipes/{next(_barrier_numbers)}"
    store.add(arrivals_key, 1)

    heartbeats = [-1] * dist.get_world_size()  # No counter is negative, so the first check only reads them.
    next_check = time.monotonic() + 1
    pause = _SHORTEST_POLL_SECONDS
    while _read_counter(store, arrivals_key) < dist.get_world_size():
        if time.monotonic() > next_check:
            heartbeats = _check_heartbeats(store, heartbeats)
            next_check = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
        pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        time.sleep(pause)

    # The store may live in the main process. This collective keeps that from exiting while others still poll the store.
    sum_across_processes(torch.zeros(1))


def _send_heartbeats(store: dist.Store, key: str) -> None:
    """Increase this process's heartbeat counter at regular intervals, for as long as the store exists."""
    with suppress(dist.DistError):  # The store disappears when the main process exits.
        while store.add(key, 1):
            time.sleep(HEARTBEAT_TIMEOUT_SECONDS / _HEARTBEATS_PER_TIMEOUT)


def _check_heartbeats(store: dist.Store, previous: list[int]) -> list[int]:
    """Return each process's heartbeat counter. Raise `RunFailure` if one hasn't changed since the previous check."""
    current = [_read_counter(store, _heartbeat_key(rank)) for rank in range(len(previous))]
    for rank, count in enumerate(current):
        if count == previous[rank]:
            raise RunFailure(
                f"Process {rank} no longer responds, so it has failed or was killed. Run the same command again."
            )
    return current


def _heartbeat_key(rank: int) -> str:
    """Return the key of the counter that this process increases to show that it is alive."""
    return f"recipes/alive/{rank}"


def _read_counter(store: dist.Store, key: str) -> int:
    return store.add(key, 0)  # `store.get` would block if the key doesn't exist yet.


def _default_store() -> dist.Store:
    """Return the key-value store that the processes of the default process group share."""
    return dist.distributed_c10d._get_default_store()


# Sharing values and errors.


def sum_across_processes(values: torch.Tensor) -> torch.Tensor:
    """Return the element-wise sum of a tensor over all processes, on the CPU."""
    if dist.is_initialized():
        values = values.to(PartialState().device, copy=True)
        dist.all_reduce(values)
    return values.cpu()


def on_any_process(condition: bool) -> bool:
    """Return True on all processes if the condition is true on at least one of them."""
    return bool(sum_across_processes(torch.tensor(int(condition))))


def on_main_process(work: Callable[[], T]) -> T:
    """Call `work` on the main process only, while the others wait. All processes get its result, or raise its error."""
    if not dist.is_initialized():
        return work()

    try:
        result = work() if dist.get_rank() == 0 else None
    except Exception as error:
        # An unexpected error keeps its traceback on the main process. The others only get its message.
        has_message_for_user = isinstance(error, Refusal | RunFailure)
        error_for_others = error if has_message_for_user else RunFailure(f"The main process failed: {error}")
        wait_for_all()
        broadcast_object_list([None, error_for_others])
        raise

    wait_for_all()
    main_result, main_error = broadcast_object_list([result, None])
    if main_error is not None:
        raise main_error
    return main_result


def on_each_process(work: Callable[[], T]) -> T:
    """Call `work` on every process, wait until all have finished, and return this process's own result.

    If `work` raises `Refusal` or `RunFailure` on any process, all processes raise that error.
    """
    if not dist.is_initialized():
        return work()

    own_error = None
    try:
        result = work()
    except (Refusal, RunFailure) as error:
        own_error = error

    wait_for_all()
    errors = [error for error in gather_object([own_error]) if error is not None]
    if errors:
        raise errors[0]
    return result


# The rows that accelerate repeats.


def count_unrepeated_rows(batch_size: int) -> int:
    """Return how many rows of the batch that this process has just loaded are not repeats.

    accelerate fills the last batch of an epoch with rows from the epoch's start, so that every process gets a full
    batch. These repeats come after the real rows.
    """
    loader_state = GradientState()
    is_filled_up = dist.is_initialized() and loader_state.end_of_dataloader and loader_state.remainder > 0
    if not is_filled_up:
        return batch_size
    # `remainder` is the number of real rows in the last batch, over all processes.
    rows_of_lower_ranks = dist.get_rank() * batch_size
    return min(batch_size, max(0, loader_state.remainder - rows_of_lower_ranks))


def mask_repeated_labels(labels: torch.Tensor, position_ids: torch.Tensor | None, batch_size: int) -> torch.Tensor:
    """Return the labels with -100 in the rows that accelerate has repeated to fill an epoch's last batch."""
    real_row_count = count_unrepeated_rows(batch_size)
    if real_row_count == batch_size:
        return labels

    row_numbers = torch.arange(len(labels), device=labels.device)[:, None]
    if len(labels) < batch_size and position_ids is not None:
        # A padding-free batch has its rows end to end in one sequence, and each of them starts at position 0.
        row_numbers = (position_ids == 0).cumsum(-1) - 1
    return labels.masked_fill(row_numbers >= real_row_count, -100)


# Random numbers.


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the random states of Python, NumPy and torch after the block, so that it can't affect training."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    device_type = accelerator.type if accelerator else "cuda"  # With no devices, only the CPU's state is restored.
    try:
        with torch.random.fork_rng(devices, device_type=device_type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
