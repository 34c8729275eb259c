"""How files are read, and the limits that hold for every format."""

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
    """The fields are the settings of their names."""

    encoding: str | None = None
    txt_rows: str = "lines"
    table_quotes: str = "auto"
    skip_bad_rows: bool = False

    def identity(self) -> list[str]:
        """Checkpoints of a stream hold this, so a setting joins only when it is used."""
        chosen = [self.encoding, self.txt_rows, self.table_quotes]
        return [value for value in chosen if value and value not in ("lines", "auto")]


def within_limits(fields: Fields) -> Fields | BadRow:
    """An item of a list counts as one character."""
    level: list[Any] = [fields]
    size = 0
    for _ in range(MAX_DEPTH):
        below = []
        for holder in level:
            items = holder.values() if isinstance(holder, dict) else holder
            size += len(items)
            if isinstance(holder, dict) or not set(map(type, items)) <= {int, float}:  # token ids are many
                size += sum(len(item) for item in items if isinstance(item, str))
                below += [item for item in items if isinstance(item, dict | list)]
        if size > MAX_ROW_CHARACTERS + len(fields):
            return BadRow(TOO_LARGE)
        if not below:
            return fields
        level = below
    return BadRow(TOO_DEEP)


def without_filler(value: Any) -> Any:
    """Arrow gives each nested object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_filler(item) for item in value]
    return value
