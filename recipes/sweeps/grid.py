"""The grid of a sweep: the values to try for each of some settings."""

from typing import Any

from recipes.toolkit import Recipe, given_settings
from trainers import Refusal

Grid = dict[str, list[Any]]


def parse_grid(words: list[str]) -> Grid:
    """Return the grid for words such as "lora_r=8,32". A value with spaces in it is a list, and all are still text."""
    grid: Grid = {}
    for word in words:
        name, _, text = word.lstrip("-").partition("=")
        values = [value.strip() for value in text.split(",")]
        if not all(values):
            raise Refusal(f"--grid takes NAME=A,B, such as learning_rate=1e-4,1e-3, and not {word!r}.")
        items = [value.split() if " " in value else value for value in values]
        grid.setdefault(name.replace("-", "_"), []).extend(items)
    return grid


def typed_grid(recipe: Recipe, grid: Grid) -> Grid:
    """Return the grid sorted by setting, with each value in its setting's type. 1e-3 and 0.001 are then equal."""
    typed: Grid = {}
    for name, values in grid.items():
        if not (isinstance(values, list | tuple) and values):
            raise Refusal(f"In the grid, {name} must have a list of values.")
        for value in values:
            translated = given_settings(recipe.dataclasses, {name: value}, recipe.name)
            if len(translated) != 1 or name == "config":
                raise Refusal(f"--grid {name}={value} must set exactly one setting. Name one that --help-all lists.")
            [(setting, typed_value)] = translated.items()
            typed_values = typed.setdefault(setting, [])
            if typed_value not in typed_values:
                typed_values.append(typed_value)
    return dict(sorted(typed.items()))


def value_as_text(value: object) -> str:
    """Return a value of the grid as it appears in a trial's name: 8.0 as "8", and a list with + between its items."""
    if isinstance(value, list):
        return "+".join(value_as_text(item) for item in value)
    return str(value).removesuffix(".0")
