"""Keep the number of PyTorch's CPU threads within a container's CPU quota.

OpenMP reads that number from the environment as PyTorch is imported, so this must run before that.
"""

import math
import os
import sys

from trainers.runtime.cgroups import cpu_limits


def limit_threads_to_quota() -> None:
    """Set OMP_NUM_THREADS if a quota calls for that, unless the user has chosen a number or PyTorch is imported."""
    if "torch" in sys.modules or os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    threads = _threads_within_quota()
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)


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
