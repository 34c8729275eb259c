"""Read the limits that a container or a Slurm job has set on this process, in its Linux control groups.

This module imports no library, as the number of threads must be chosen before PyTorch is imported.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield each memory limit on this process, in bytes. `root` is the folder that holds `proc/` and `sys/`."""
    for folder in _group_folders("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):  # These are the names in cgroup v2 and in v1.
            # A container may not see the group's folder, and the file says "max" if the group has no limit.
            with suppress(OSError, ValueError):
                yield int((folder / name).read_text())


def cpu_limits(root: Path = Path("/")) -> Iterator[float]:
    """Yield each CPU quota on this process, as a number of cores. `docker run --cpus 1.5` gives 1.5."""
    for folder in _group_folders("cpu", root):
        with suppress(OSError, ValueError):  # In cgroup v2, the quota is "max" if the group has none.
            quota, period = (folder / "cpu.max").read_text().split()
            yield int(quota) / int(period)
        with suppress(OSError, ValueError):  # In cgroup v1, it is -1.
            quota = (folder / "cpu.cfs_quota_us").read_text()
            period = (folder / "cpu.cfs_period_us").read_text()
            if int(quota) > 0:
                yield int(quota) / int(period)


def _group_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folder of this process's group for a controller, such as "cpu", and of each group above it."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return
    for line in listing.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2 has one hierarchy for all controllers.
            hierarchy = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            hierarchy = root / "sys/fs/cgroup" / controller
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            yield Path(hierarchy, *level.parts[1:])
