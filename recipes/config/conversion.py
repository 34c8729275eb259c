"""Convert a setting's value to the type of its field, in the same way for a flag, YAML and Python.

coerce("lora_r", "8", int)                    -> 8
coerce("metrics", "exact_match", list[str])   -> ["exact_match"]
coerce("columns", "question=frage", dict)     -> {"question": "frage"}
"""

import enum
import json
import math
import os
import types
import typing
from typing import Any, Literal

from recipes.config.values import PythonValue
from trainers.runtime.errors import Refusal

Annotation = Any  # a type as it is written in a dataclass, such as `list[str] | None`

_BOOLEANS = {"true": True, "yes": True, "1": True, "on": True, "false": False, "no": False, "0": False, "off": False}
_WORDS_FOR_NONE = ("None", "null", "none")
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a JSON object or KEY=VALUE pairs",
}


def coerce(name: str, value: Any, annotation: Annotation) -> Any:
    """Return `value` as the first type in `annotation` that it fits, or raise `Refusal` naming the setting `name`."""
    accepted = list(_members_of_union(annotation))
    if type(None) in accepted:
        accepted.remove(type(None))
        if value is None or (value in _WORDS_FOR_NONE and str not in accepted):
            return None

    takes_list = any(typing.get_origin(option) is list for option in accepted)
    takes_one_word = str in accepted or bool in accepted
    if isinstance(value, list) and len(value) == 1 and takes_one_word and not takes_list:
        value = value[0]

    # The libraries write a choice as `SomeEnum | str`, where `str` would let a misspelt choice through.
    if any(isinstance(option, enum.EnumMeta) for option in accepted):
        accepted = [option for option in accepted if option is not str]

    is_plain_text = isinstance(value, str) and not value.lstrip().startswith("{")
    if is_plain_text and str in accepted and int not in accepted:
        return value

    text_last = sorted(accepted, key=lambda option: option is str)  # Almost any value can be converted to text.
    for option in text_last:
        try:
            return _convert(name, value, option)
        except (ValueError, TypeError, KeyError, RecursionError):
            continue
    descriptions = dict.fromkeys(_describe(option) for option in accepted)
    raise Refusal(f"--{name} takes {' or '.join(descriptions)}, not {value!r}.")


def _members_of_union(annotation: Annotation) -> tuple[Annotation, ...]:
    """Return the types in a union such as `int | None`, or the annotation alone if it is no union."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)
    return (annotation,)


def _choices(annotation: Annotation) -> list[Any]:
    """Return the values that an enum or a `Literal` allows, or [] for any other type."""
    if isinstance(annotation, enum.EnumMeta):
        return [member.value for member in annotation.__members__.values()]  # type: ignore[var-annotated]
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return []


def _convert(name: str, value: Any, annotation: Annotation) -> Any:
    """Return `value` as one type that is not a union. Raises ValueError, TypeError or KeyError if it doesn't fit."""
    choices = _choices(annotation)
    if choices:
        return _to_choice(value, choices)

    cls: Annotation = typing.get_origin(annotation) or annotation
    if cls is bool:
        return _BOOLEANS[str(value).lower()]
    if cls is float:
        return _to_float(value)
    if cls is int:
        return _to_int(value)
    if cls is str:
        if name == "fsdp" and isinstance(value, bool):  # transformers annotates it as text, and also takes a boolean.
            return value
        return _to_text(value)
    if cls is list:
        [item_type] = typing.get_args(annotation)
        return [_convert(name, item, item_type) for item in _to_items(value)]

    # What is left is a dict, or a nested config that is made from one.
    if isinstance(value, str):
        value = _parse_mapping(value)
    return value if isinstance(value, cls) else cls(**value)


def _to_choice(value: Any, choices: list[Any]) -> Any:
    """Return the one of `choices` that `value` stands for, or raise `ValueError`."""
    if isinstance(value, bool):  # YAML reads the choices `no`, `on` and `off` as booleans.
        spellings = [word for word, truth in _BOOLEANS.items() if truth is value]
    else:
        spellings = [getattr(value, "value", value)]  # It may be an enum's member already.
    for choice in choices:
        if choice in spellings:
            return choice
    raise ValueError(value)


def _to_float(value: Any) -> float:
    """Return `value` as a float. Raise `ValueError` for a boolean, an infinity or NaN."""
    number = float(value)
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError(value)
    return number


def _to_int(value: Any) -> int:
    """Return a whole number, which may also be written as 1e4 or 8.0."""
    number = _to_float(value)
    if not number.is_integer():
        raise ValueError(value)
    if str(value).lstrip("-").isdigit():
        return int(value)  # A large seed would lose digits as a float.
    return int(number)


def _to_text(value: object) -> str:
    """Return `value` as a string. Raise `TypeError` for a dict, a list, a boolean or None."""
    if isinstance(value, dict | list | bool | None):
        raise TypeError(value)
    if isinstance(value, PythonValue):
        return value
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _to_items(value: object) -> list[Any]:
    """Return the items of a list setting. A single value is one item, unless it is a list written in JSON."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) == 1 and isinstance(items[0], str) and items[0].startswith(("[{", '["')):
        return json.loads(items[0])
    return items


def _parse_mapping(text: str) -> dict[str, Any]:
    """Return the dict that a text gives as a JSON object, or as KEY=VALUE pairs with commas between them."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    mapping = {}
    for pair in text.split(","):
        key, value = pair.split("=", 1)
        mapping[key.strip()] = value.strip()
    return mapping


def _describe(annotation: Annotation) -> str:
    """Return what a type accepts, in words for an error message."""
    choices = _choices(annotation)
    if choices:
        return "one of " + ", ".join(map(str, choices))
    cls: Annotation = typing.get_origin(annotation) or annotation
    if cls is not list:
        return _TYPE_DESCRIPTIONS.get(cls, "a JSON object")
    [item_type] = typing.get_args(annotation)
    if _choices(item_type):
        return f"any of: {', '.join(_choices(item_type))}"
    return f"a list of {_describe(item_type)}"
