"""Keep the names of a `ClassLabel` column's classes, which `datasets` stores apart from the rows' numbers."""

from collections.abc import Mapping
from typing import Any


class ClassNumber(int):
    """The number of a class, which knows the class's name.

    It is the name where it is used as text, such as an answer. It stays a number as the index of a choice, as a
    verdict, and for the user's own functions.
    """

    name: str  # "" for -1, which marks a row without a label

    @classmethod
    def among(cls, number: int, names: list[str]) -> "ClassNumber":
        numbered = cls(number)
        numbered.name = names[number] if 0 <= number < len(names) else ""
        return numbered


def is_unlabelled(value: object) -> bool:
    return isinstance(value, ClassNumber) and not value.name


def columns_with_classes(features: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a data set's features that are a `ClassLabel`, or have one inside."""
    return {name: feature for name, feature in features.items() if "ClassLabel(" in repr(feature)}


def with_class_numbers(value: Any, feature: Any) -> Any:
    """Return a row or a cell with a `ClassNumber` wherever its `datasets` feature is a `ClassLabel`."""
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: with_class_numbers(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):  # It is one of the list types.
        return [with_class_numbers(item, feature.feature) for item in value]
    if isinstance(value, int) and hasattr(feature, "names"):
        return ClassNumber.among(value, feature.names)
    return value


def with_class_names(value: Any) -> Any:
    """Return a list or an object with each `ClassNumber` in it replaced by its name."""
    if isinstance(value, dict):
        return {key: with_class_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_class_names(item) for item in value]
    return value.name if isinstance(value, ClassNumber) else value
