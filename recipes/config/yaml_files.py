"""Read YAML, within limits that also count what its aliases stand for."""

from pathlib import Path
from typing import Any

import yaml

from trainers.runtime.errors import Refusal

_MAX_SIZE, _MAX_DEPTH = 500_000, 64


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}  # each finished node's size and depth, aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it is nested more than {_MAX_DEPTH} levels deep", problem_mark=mark)
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            self._extents[id(node)] = self._extent(node)
        size, depth = self._extents.get(id(node), (_MAX_SIZE + 1, 0))  # an alias inside its own anchor has no end
        self._depth -= 1
        if size > _MAX_SIZE or self._depth + depth > _MAX_DEPTH:
            problem = f"with its aliases written out it has over {_MAX_SIZE:,} characters or {_MAX_DEPTH} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return max(len(node.value), 1), 1
        children = (
            [child for pair in node.value for child in pair] if isinstance(node, yaml.MappingNode) else node.value
        )
        extents = [self._extents[id(child)] for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_SIZE + 1)
        if len(content) > _MAX_SIZE:
            raise Refusal(f"{path} is larger than {_MAX_SIZE:,} bytes. Is it a file of settings?")
        return yaml.load(content, _Loader)
    except Refusal:
        raise
    except OSError as error:
        raise Refusal(f"--config: can't read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date such as 2024-13-01
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise Refusal(f"{path}{line}: not valid YAML ({problem}). Correct it there.") from error
