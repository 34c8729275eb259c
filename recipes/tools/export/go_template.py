"""Build pieces of a Go template, which is the kind of chat template that Ollama takes.

    if_else(".System", "a", "b")    {{ if .System }}a{{ else }}b{{ end }}
    literal("a{b")                  a{{ "\\U0000007b" }}b

Everything here returns template source code. Arguments such as ".System" are Go expressions, which Ollama evaluates.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple


def if_else(condition: str, then: str, otherwise: str = "") -> str:
    """Return an `if` with these branches, or only the branch if both are the same."""
    if then == otherwise:
        return then
    else_branch = "{{ else }}" + otherwise if otherwise else ""
    return "{{ if " + condition + " }}" + then + else_branch + "{{ end }}"


def literal(text: str) -> str:
    """Return the source that writes exactly `text`.

    Braces, quotes and unprintable characters are escaped in a Go string, so that neither Go nor the Modelfile's parser
    interprets them.
    """
    source = ""
    for is_safe, characters in groupby(text, _needs_no_escape):
        if is_safe:
            source += "".join(characters)
        else:
            escapes = "".join(f"\\U{ord(character):08x}" for character in characters)
            source += '{{ "' + escapes + '" }}'
    return source


def _needs_no_escape(character: str) -> bool:
    return character in "\n\t" or (character.isprintable() and character not in '{}"')


class JsonField(NamedTuple):
    """One key of a JSON object that a template writes."""

    name: str
    value: str  # This is the source that writes the value.
    condition: str = ""  # If this Go expression is given, the field is written only where it is true.


class JsonWriter:
    """Builds the source that writes JSON as Python's `json.dumps` does, and so as the model saw it in training.

    Ollama's own `json` function leaves out the spaces after commas and colons. In all methods, `level` is the number of
    lists and objects that the value is inside. It sets the indentation, and keeps nested loops' variables apart.
    """

    def __init__(self, indent: int | None) -> None:
        self.indent = indent

    def string(self, expression: str) -> str:
        return '{{ printf "%q" ' + expression + " }}"

    def value(self, expression: str, level: int, depth: int = 2) -> str:
        """Return the source that writes a value of any type.

        The source doubles with each level of nesting, so anything deeper than `depth` is left to Ollama's `json`.
        """
        written_by_ollama = "{{ json " + expression + " }}"
        scalar = if_else(_has_type(expression, "string"), self.string(expression), written_by_ollama)
        if depth == 0:
            return scalar

        item = self.value(f"$value{level}", level + 1, depth - 1)
        as_list = self.each(expression, item, level, brackets="[]")
        as_object = self.each(expression, item, level)
        object_or_scalar = if_else(_has_type(expression, "map[string]interface {}"), as_object, scalar)
        return if_else(_has_type(expression, "[]interface {}"), as_list, object_or_scalar)

    def each(self, collection: str, item: str, level: int, brackets: str = "{}") -> str:
        """Return a loop that writes a map as an object, or with `brackets="[]"`, a list.

        `item` is the source that writes one value, which it finds in `$value0` at level 0, `$value1` at 1, and so on.
        """
        has_items = f"$has{level}"
        loop_start = "{{ " + has_items + " := false }}{{ range " + f"$key{level}, $value{level} := {collection}" + " }}"
        separator = if_else(has_items, self._comma(level), self._new_line(level + 1))
        note_item = "{{ " + has_items + " = true }}"
        key = self.string(f"$key{level}") + ": " if brackets == "{}" else ""
        loop = loop_start + separator + note_item + key + item + "{{ end }}"
        before_closing = if_else(has_items, self._new_line(level))
        return literal(brackets[0]) + loop + before_closing + literal(brackets[1])

    def fields(self, fields: Sequence[JsonField], level: int) -> str:
        """Return the source that writes an object with these fields. The first field must have no condition."""
        source = literal("{")
        for index, field in enumerate(fields):
            separator = self._comma(level) if index > 0 else self._new_line(level + 1)
            entry = separator + literal(f'"{field.name}": ') + field.value
            source += if_else(field.condition, entry) if field.condition else entry
        return source + self._new_line(level) + literal("}")

    def _new_line(self, level: int) -> str:
        return "\n" + " " * self.indent * level if self.indent else ""

    def _comma(self, level: int) -> str:
        return "," + (self._new_line(level + 1) or " ")


def _has_type(expression: str, go_type: str) -> str:
    return f'eq (printf "%T" {expression}) "{go_type}"'
