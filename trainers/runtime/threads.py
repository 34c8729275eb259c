"""Choose how PyTorch's CPU threads behave on a machine that they share with other programs.

OpenMP reads its settings from the environment once, as PyTorch is imported, so this must run before that.
"""

import math
import os
import sys

from trainers.runtime.cgroups import cpu_limits

# How often a thread that has no work checks for more before it sleeps. With GNU OpenMP's default of 300,000, it keeps
# its core busy while the thread that it waits for has none. With 0, every small operation has to wake it.
_SPINS_BEFORE_SLEEPING = 1000


def choose_thread_defaults() -> None:
    """Set OpenMP's waiting and its number of threads, each unless the user has set it or PyTorch is imported."""
    if "torch" in sys.modules:
        return
    if not _is_any_set("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        os.environ["GOMP_SPINCOUNT"] = str(_SPINS_BEFORE_SLEEPING)
    if not _is_any_set("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        threads = _threads_within_quota()
        if threads:
            os.environ["OMP_NUM_THREADS"] = str(threads)


def _is_any_set(*variables: str) -> bool:
    return any(os.environ.get(name) for name in variables)


def _threads_within_quota() -> int | None:
    """Return how many threads a container's CPU quota can keep running, or None if it allows as many as PyTorch starts.

    PyTorch starts one for each physical core of the host. Too many use the quota up at once, and are then all paused.
    """
    quota = min(cpu_limits(), default=None)
    if quota is None:
        return None

    import psutil  # Only a process with a quota has to wait for this import.

    usable_cores = len(os.sched_getaffinity(0))
    default_threads = min(psutil.cpu_count(logical=False) or usable_cores, usable_cores)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = math.ceil(quota / processes)
    return threads if threads < default_threads else None
