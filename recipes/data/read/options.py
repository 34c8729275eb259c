"""The settings for reading files, and the limits on a row's size and nesting that apply to every format."""

from dataclasses import dataclass
from typing import Any, TypeVar

from recipes.data.types import BadRow

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters. Split it into several rows"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it"

Fields = TypeVar("Fields", bound=dict | list)


@dataclass(frozen=True)
class ReadOptions:
    """The flags that change how a file is read. Each field has the name of its flag."""

    encoding: str | None = None
    txt_rows: str = "auto"  # `Source` replaces "auto" by its choice for each file.
    table_quotes: str = "auto"
    column_names: list[str] | None = None
    skip_bad_rows: bool = False

    def identity(self) -> list[str]:
        """Return the values that change the text of the rows, without those that are at their defaults.

        A streamed run stores this list in its checkpoints. Omitting the defaults keeps those checkpoints valid when a
        new option is added.
        """
        values = [self.encoding, self.txt_rows, self.table_quotes]
        defaults = ("lines", "auto")
        return [value for value in values if value and value not in defaults] + (self.column_names or [])


def fields_or_bad_row(fields: Fields) -> Fields | BadRow:
    """Return a row's fields unchanged, or a `BadRow` if they are too large or nested too deeply.

    The size is the number of characters in all strings, plus one for each item of a list or dict.
    """
    max_size = MAX_ROW_CHARACTERS + len(fields)  # The row's own columns don't count as items.
    size = 0
    containers: list[dict | list] = [fields]
    for _ in range(MAX_DEPTH):
        nested_containers = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            size += len(items)
            # Lists of token ids are long, and this check is much faster than the two passes below.
            is_list_of_numbers = not isinstance(container, dict) and set(map(type, items)) <= {int, float}
            if not is_list_of_numbers:
                size += sum(len(item) for item in items if isinstance(item, str))
                nested_containers += [item for item in items if isinstance(item, dict | list)]
        if size > max_size:
            return BadRow(TOO_LARGE)
        if not nested_containers:
            return fields
        containers = nested_containers
    return BadRow(TOO_DEEP)


def without_null_keys(value: Any) -> Any:
    """Return a JSON-like value without the dict keys whose value is None, at any depth.

    Arrow gives all dicts in a column the same keys, and fills the keys that a dict didn't have with nulls.
    """
    if isinstance(value, dict):
        return {key: without_null_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_null_keys(item) for item in value]
    return value
