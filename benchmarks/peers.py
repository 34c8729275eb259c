"""Keep this package's settings for the whole process away from the programs that it is compared with."""

import os

from trainers.runtime.kernel_caches import CAPACITY_VARIABLES


def use_default_kernel_caches() -> None:
    """Undo the limit that importing this package sets. This process must not have multiplied matrices yet."""
    for variable in CAPACITY_VARIABLES:
        os.environ.pop(variable, None)
