"""Let a package offer a name without importing its module until the name is used.

Importing PyTorch and TRL takes seconds, and every command imports these packages before it even reads its flags.
"""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any


def import_on_first_use(locations: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`. `locations` maps each name to "module:attribute", or to "module:"."""

    def get_attribute(name: str) -> Any:
        if name not in locations:
            raise AttributeError(name)
        return pkgutil.resolve_name(locations[name])

    return get_attribute
