"""Pieces of a template in Go's language, which is Ollama's."""

from collections.abc import Iterable, Sequence
from itertools import groupby


def choice(condition: str, then: str, otherwise: str = "") -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + ("{{ else }}" + otherwise if otherwise else "") + "{{ end }}"


def go_text(text: str) -> str:
    """Braces, quotes and what isn't printable go into a Go string, where neither Go nor the Modelfile touches them."""

    def is_plain(character: str) -> bool:
        return character in "\n\t" or (character.isprintable() and character not in '{}"')

    def escaped(run: Iterable[str]) -> str:
        return '{{ "' + "".join(f"\\U{ord(character):08x}" for character in run) + '" }}'

    return "".join("".join(run) if plain else escaped(run) for plain, run in groupby(text, is_plain))


class JsonWriter:
    """Writes JSON with Python's spaces, where Go's `json` leaves them out. `level` is the depth of the value."""

    def __init__(self, indent: int | None) -> None:
        self.indent = indent

    def string(self, value: str) -> str:
        return '{{ printf "%q" ' + value + " }}"

    def value(self, value: str, level: int, depth: int = 2) -> str:
        """Of any type. What lies more than `depth` levels inside it is left to Go."""
        plain = choice(f'eq (printf "%T" {value}) "string"', self.string(value), "{{ json " + value + " }}")
        if not depth:
            return plain
        item = self.value(f"$value{level}", level + 1, depth - 1)
        is_list, is_map = (f'eq (printf "%T" {value}) "{kind}interface {{}}"' for kind in ("[]", "map[string]"))
        return choice(
            is_list, self.each(value, item, level, "[]"), choice(is_map, self.each(value, item, level), plain)
        )

    def each(self, values: str, item: str, level: int, brackets: str = "{}") -> str:
        """A map or a list. In `item`, each of its values is `$value` with the level's number."""
        key = self.string(f"$key{level}") + ": " if brackets == "{}" else ""
        gap = choice(f"$has{level}", self._comma(level), self._line(level + 1)) + f"{{{{ $has{level} = true }}}}"
        loop = f"{{{{ $has{level} := false }}}}{{{{ range $key{level}, $value{level} := {values} }}}}"
        items = loop + gap + key + item + "{{ end }}" + choice(f"$has{level}", self._line(level))
        return go_text(brackets[0]) + items + go_text(brackets[1])

    def fields(self, fields: Sequence[tuple[str, str, str]], level: int) -> str:
        """An object, from each field's name, its value, and a condition for writing it. The first needs none."""
        written: list[str] = []
        for name, value, condition in fields:
            text = (self._comma(level) if written else self._line(level + 1)) + go_text(f'"{name}": ') + value
            written.append(choice(condition, text) if condition else text)
        return go_text("{") + "".join(written) + self._line(level) + go_text("}")

    def _line(self, level: int) -> str:
        return "\n" + " " * self.indent * level if self.indent else ""

    def _comma(self, level: int) -> str:
        return "," + (self._line(level + 1) or " ")
