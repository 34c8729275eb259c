"""Stop PyTorch's idle CPU threads from spinning while other programs need the cores.

Between two operations, an OpenMP thread spins instead of sleeping. On a quiet machine that saves waking it. On a busy
one it holds a core that the thread which it waits for could use, and a training step takes four times as long.

No fixed setting suits both cases, and GNU OpenMP reads its settings only once. But its manual says that it stops
spinning while a process has more OpenMP threads than the machine has CPUs. So a watcher keeps a team of sleeping
threads for as long as the machine is busy. The work is still split among the same threads, so no result changes.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

_SECONDS_BETWEEN_CHECKS = 0.25
# The machine is busy if this process's threads wait for a core for this share of the time that they run. On two cores,
# the share is 0.01 when nothing else runs, and 0.5 beside one busy process.
_BUSY_WAITING_SHARE = 0.15
_THREADS_FOLDER = Path("/proc/self/task")
_OMP_PAUSE_SOFT = 1


class _CpuTime(NamedTuple):
    running: int
    waiting: int  # for a core, while ready to run


@functools.cache  # A process needs only one watcher.
def stop_spinning_when_busy() -> None:
    """Start the watcher, unless the user has chosen how threads wait, or this isn't Linux with GNU OpenMP."""
    if os.environ.get("OMP_WAIT_POLICY") or os.environ.get("GOMP_SPINCOUNT") or torch.get_num_threads() == 1:
        return
    if not Path("/proc/self/schedstat").exists():
        return
    openmp = ctypes.CDLL(torch._C.__file__)  # This finds the functions of the OpenMP library that PyTorch has loaded.
    is_gnu_openmp = hasattr(openmp, "GOMP_parallel") and not hasattr(openmp, "kmp_set_blocktime")
    if is_gnu_openmp and hasattr(openmp, "omp_pause_resource_all"):
        start_team = functools.partial(_start_sleeping_team, openmp)
        end_team = functools.partial(openmp.omp_pause_resource_all, _OMP_PAUSE_SOFT)  # It ends the caller's team.
        threading.Thread(target=_watch, args=(start_team, end_team), name="spinning", daemon=True).start()


def _watch(start_team: Callable[[], object], end_team: Callable[[], object]) -> None:
    """Call `start_team` whenever the machine becomes busy, and `end_team` whenever it becomes quiet again."""
    was_busy = False
    before = _cpu_time()
    while True:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        now = _cpu_time()
        is_busy = now.waiting - before.waiting > _BUSY_WAITING_SHARE * (now.running - before.running)
        if is_busy and not was_busy:
            start_team()
        if was_busy and not is_busy:
            end_team()
        was_busy = is_busy
        before = now


def _start_sleeping_team(openmp: ctypes.CDLL) -> None:
    """Start more OpenMP threads than there are CPUs. They make one call that does nothing, and then sleep."""
    harmless_function = ctypes.CDLL(None).getpid
    openmp.GOMP_parallel(harmless_function, None, len(os.sched_getaffinity(0)) + 1, 0)


def _cpu_time() -> _CpuTime:
    """Return the nanoseconds that the threads of this process have spent running and waiting, from Linux's counters."""
    running = 0
    waiting = 0
    for thread in _THREADS_FOLDER.iterdir():
        with suppress(OSError):  # The thread may have ended meanwhile.
            thread_running, thread_waiting, _ = (thread / "schedstat").read_text().split()
            running += int(thread_running)
            waiting += int(thread_waiting)
    return _CpuTime(running, waiting)
