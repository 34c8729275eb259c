"""Read a YAML file of settings. Its size and depth are limited, also after its aliases are expanded."""

from pathlib import Path
from typing import Any

import yaml

from trainers.runtime.errors import Refusal

_MAX_SIZE = 500_000
_MAX_DEPTH = 64


def read_yaml(path: Path) -> Any:
    """Return a YAML file's content, or raise `Refusal` with the line of the problem."""
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_SIZE + 1)
    except OSError as error:
        raise Refusal(f"--config: can't read {path}: {error.strerror}.") from error
    if len(content) > _MAX_SIZE:
        raise Refusal(f"{path} is larger than {_MAX_SIZE:,} bytes, which is too large for a file of settings.")

    try:
        root = yaml.compose(content, yaml.SafeLoader)
        if root is not None:
            _check_node(root, depth=1, size_so_far=0)
        return yaml.safe_load(content)
    except RecursionError:
        raise Refusal(f"{path} is nested more than {_MAX_DEPTH} levels deep, which is too deep for settings.") from None
    except (yaml.YAMLError, ValueError) as error:  # A ValueError comes from a date such as 2024-13-01.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise Refusal(f"{path}{line}: not valid YAML ({problem}).") from error


def _check_node(node: yaml.Node, depth: int, size_so_far: int) -> int:
    """Check a node and all below it for the limits and for repeated keys. Return `size_so_far` plus the node's size.

    An alias is counted each time that it is used, so the limits also end an alias that refers to itself.
    """
    own_size = max(len(node.value), 1) if isinstance(node, yaml.ScalarNode) else 1
    size = size_so_far + own_size
    if size > _MAX_SIZE or depth > _MAX_DEPTH:
        problem = f"with its aliases expanded, it has over {_MAX_SIZE:,} characters or {_MAX_DEPTH} levels"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)

    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            size = _check_node(item, depth + 1, size)
    elif isinstance(node, yaml.MappingNode):
        seen_keys = set()
        for key, value in node.value:
            size = _check_node(key, depth + 1, size)
            size = _check_node(value, depth + 1, size)
            if str(key.value) in seen_keys:  # PyYAML would silently keep the last value.
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
    return size
