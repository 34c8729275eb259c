"""Declare settings with `setting()`, and look up the fields of settings dataclasses."""

import dataclasses
import os
import typing
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, TypeVar

from trainers.runtime.errors import Refusal

T = TypeVar("T")

# "positive": the value must be above 0.
# "may_change": the setting doesn't affect the weights, so a run may resume with another value.
# "needs_eval_data": the setting is refused in a run without eval rows.
Rule = Literal["positive", "may_change", "needs_eval_data"]
# The rules can't be in a field's metadata, since `HfArgumentParser` passes all of that on to argparse.
_RULES_BY_FIELD: dict[dataclasses.Field, tuple[Rule, ...]] = {}

FROM_PYTHON = "rows from Python"  # what run.yaml and messages show in place of the name of such data
_SETTINGS_THAT_TAKE_ROWS = ("dataset_name", "eval_dataset_name")
SETTINGS_THAT_TAKE_FUNCTIONS = ("metrics", "reward_funcs", "tools", "environment", "map")


def setting(default: Any, description: str, *rules: Rule) -> Any:
    """Return a dataclass field with this default, this text for --help, and these rules."""
    # argparse, and so `HfArgumentParser`, takes a single percent sign for the start of a placeholder.
    field = dataclasses.field(default=default, metadata={"help": description.replace("%", "%%")})
    _RULES_BY_FIELD[field] = rules
    return field


def description_of(field: dataclasses.Field) -> str:
    """Return the text that describes a setting, as it is to be shown. It is empty if the field has none."""
    return (field.metadata.get("help") or "").replace("%%", "%")


def with_rule(classes: Iterable[type], rule: Rule) -> list[str]:
    """Return the names of the settings in these dataclasses that have a rule.

    A library's field can't be declared with `setting()`. A class gives it a rule by listing its name in a class
    attribute that is named after the rule, as in `positive = ("beta",)`.
    """
    classes = tuple(classes)
    names = [name for name, field in fields_of(classes).items() if rule in _RULES_BY_FIELD.get(field, ())]
    for cls in classes:
        for base in cls.__mro__:
            listed = vars(base).get(rule, ())
            if isinstance(listed, str):
                raise Refusal(f"A recipe's `{rule}` attribute must be a tuple of names, not a string.")
            names += listed
    return names


def fields_of(classes: Iterable[type]) -> dict[str, dataclasses.Field]:
    """Return the fields of all these dataclasses by name. Where two have the same name, the later one wins."""
    return {field.name: field for cls in classes for field in dataclasses.fields(cls) if field.init}


def defaults_of(classes: Iterable[type]) -> dict[str, Any]:
    """Return the default value of each field of these dataclasses."""
    return {
        name: field.default_factory() if callable(field.default_factory) else field.default
        for name, field in fields_of(classes).items()
    }


@cache
def field_types(classes: tuple[type, ...]) -> dict[str, Any]:
    """Return the type annotation of each field of these dataclasses."""
    hints = {name: hint for cls in classes for name, hint in typing.get_type_hints(cls).items()}
    return {name: hints[name] for name in fields_of(classes)}


def instantiate(cls: type[T], values: Mapping[str, Any]) -> T:
    """Create a dataclass from those of `values` that it has a field for."""
    return cls(**{name: values[name] for name in fields_of([cls]) if name in values})


class PythonValue(str):
    """Rows or a function that a Python caller passed where the flag takes a name.

    It is a string, so that it passes through the settings and shows in files and messages. `value` is the object.
    """

    value: Any

    def __new__(cls, text: str, value: Any = None) -> "PythonValue":
        instance = super().__new__(cls, text)
        instance.value = value
        return instance


def as_model_name(model: object, position: int = 1) -> str:
    """Return a model's path or hub id as text, and a model object as a `PythonValue`.

    `position` is the model's place among a command's models, by which the names of several objects differ.
    """
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return PythonValue("model in memory" if position == 1 else f"model {position} in memory", model)


def with_python_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with each data set and function among them wrapped in a `PythonValue`."""
    wrapped = dict(values)
    for name, value in values.items():
        if name in _SETTINGS_THAT_TAKE_ROWS and not isinstance(value, str | os.PathLike | None):
            wrapped[name] = PythonValue(FROM_PYTHON, value)
        elif name in SETTINGS_THAT_TAKE_FUNCTIONS and isinstance(value, list | tuple):
            wrapped[name] = [_wrap_if_callable(item) for item in value]
        elif name in SETTINGS_THAT_TAKE_FUNCTIONS:
            wrapped[name] = _wrap_if_callable(value)
    return wrapped


def _wrap_if_callable(value: object) -> object:
    """Return a function or class as a `PythonValue` whose text is its dotted name, and any other value as it is."""
    if not callable(value):
        return value
    module = getattr(value, "__module__", "")
    name = getattr(value, "__qualname__", type(value).__name__)
    return PythonValue(f"{module}.{name}", value)
