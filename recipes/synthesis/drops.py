"""Count what is left out of the rows, by its reason."""

from dataclasses import dataclass
from typing import Literal

from recipes.toolkit import gist

Kind = Literal["documents", "replies", "pairs", "wordings"]


@dataclass
class Drop:
    kind: Kind
    reason: str
    count: int
    first: str  # the source and the text of the first one


class Drops:
    def __init__(self) -> None:
        self._by_reason: dict[tuple[Kind, str], Drop] = {}

    def add(self, kind: Kind, reason: str, source: str, text: str) -> None:
        first = f"{source}: {gist(text)}" if text.strip() else source
        drop = self._by_reason.setdefault((kind, reason), Drop(kind, reason, 0, first))
        drop.count += 1

    def listed(self) -> list[Drop]:
        return list(self._by_reason.values())

    def lines(self) -> list[str]:
        return [f"Dropped {drop.kind}, {drop.reason}: {drop.count:,}. First: {drop.first}" for drop in self.listed()]
