"""--tools and --environment: the user's functions, and the schemas that a model is shown."""

import copy
import functools
import inspect
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from recipes.config.code import awaited, described, load_callable, load_module, without_exit
from recipes.config.values import PythonValue
from recipes.data.rows.messages import as_tools
from recipes.data.types import BadRow
from trainers.runtime.errors import Refusal, RunFailure, Stopped


class Tools(NamedTuple):
    schemas: list[dict[str, Any]]
    functions: list[Callable]  # none where the schemas came alone


def load_tools(names: Sequence[str] | None) -> Tools:
    names = names or ()
    files = [name for name in names if name.lower().endswith(".json") and not isinstance(name, PythonValue)]
    if files and len(files) < len(names):
        raise Refusal("--tools takes either functions or schemas, as all tools must run or none. Give one kind.")
    functions = [function for name in names if name not in files for function in _functions(name)]
    return Tools([*(schema for file in files for schema in _read_schemas(file)), *schemas_of(functions)], functions)


def schemas_of(functions: Sequence[Callable]) -> list[dict[str, Any]]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    schemas = []
    for function in functions:
        try:
            schemas.append(get_json_schema(giving_text(function)))
        except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError) as error:
            raise Refusal(
                f"The tool {getattr(function, '__name__', function)} can't be shown to a model: "
                f"{str(error).rstrip('.!')}. Give it type hints, and a docstring with a line under `Args:` for each "
                "argument. A function whose name starts with _ is no tool."
            ) from error
    for name, count in Counter(function.__name__ for function in functions).items():
        if count > 1:
            raise Refusal(f"Two tools are named {name}. Rename one, or leave it out.")
    return schemas


def load_environment(name: str) -> type:
    """TRL's `environment_factory`."""
    match = re.fullmatch(r"(.+):(\w+)", name)
    if not (match or isinstance(name, PythonValue)):
        raise Refusal(f"--environment takes FILE.py:CLASS, not {name}.")
    kind = name.value if isinstance(name, PythonValue) else load_callable(*match.groups(), "class")  # type: ignore
    if not (inspect.isclass(kind) and inspect.isfunction(getattr(kind, "reset", None))):
        raise Refusal(f"--environment {name} must be a class with a method reset(self, **row).")
    methods: dict[str, Any] = {
        method.__name__: giving_text(method)
        for method in environment_tools(kind)
        if not isinstance(inspect.getattr_static(kind, method.__name__), staticmethod)
    }
    methods["reset"] = _checked_reset(kind.reset)  # type: ignore[attr-defined]
    if hasattr(kind, "get_reward"):
        methods["get_reward"] = _checked_reward(kind.get_reward)
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def environment_tools(kind: type) -> list[Callable]:
    """By TRL's rule."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    return [method for name, method in methods if name not in ("reset", "get_reward") and not name.startswith("_")]


def giving_text(function: Callable) -> Callable:
    """TRL would take a list for pictures and texts, and `sys.exit()` would end the run as if it were done.

    The function gets a copy of its arguments, as the call that holds them is still to be scored.
    """

    def text(result: Any) -> str:
        return str(result).encode(errors="replace").decode()  # a file's name may hold bytes that are no text

    @functools.wraps(function)
    async def awaiting(*args: Any, **kwargs: Any) -> str:
        return text(await without_exit(function(*args, **copy.deepcopy(kwargs))))

    @functools.wraps(function)
    def calling(*args: Any, **kwargs: Any) -> str:
        try:
            return text(function(*args, **copy.deepcopy(kwargs)))
        except Stopped:
            raise
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error

    wrapper = awaiting if inspect.iscoroutinefunction(function) else calling
    # transformers would put the result's type into the schema, where no server sends it.
    wrapper.__annotations__ = {name: kind for name, kind in wrapper.__annotations__.items() if name != "return"}
    return wrapper


def _checked_reset(reset: Callable) -> Callable:
    def checked(environment: Any, **row: Any) -> str | None:
        environment._row_location = row["stored_row"]["location"]
        with _failing_on_row(environment, "reset(self, **row)"):
            added = awaited(reset(environment, **row))
            if not isinstance(added, str | None):
                raise TypeError(f"it must return text or None, and returned {added!r:.80}")
        return added

    return checked


def _checked_reward(get_reward: Callable) -> Callable:
    def number(reward: Any) -> float | None:
        if reward is not None and not math.isfinite(reward):
            raise ValueError(f"it must return a finite number or None, and returned {reward}")
        return reward

    async def awaiting(environment: Any) -> float | None:
        with _failing_on_row(environment, "get_reward"):
            return number(await get_reward(environment))

    def calling(environment: Any) -> float | None:
        with _failing_on_row(environment, "get_reward"):
            return number(get_reward(environment))

    return awaiting if inspect.iscoroutinefunction(get_reward) else calling


@contextmanager
def _failing_on_row(environment: Any, method: str) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        raise RunFailure(
            f"The environment's {method} failed on {environment._row_location}: {described(error)}. Correct it."
        ) from error


def _functions(name: str) -> list[Callable]:
    """A file alone stands for the public functions that it defines, and none that it imports."""
    if isinstance(name, PythonValue):
        return [name.value]
    match = re.fullmatch(r"(.+):(\w+)", name)
    if match:
        return [load_callable(*match.groups())]
    if not name.endswith(".py"):
        raise Refusal(f"--tools takes FILE.py, FILE.py:NAME or FILE.json, not {name}.")
    module = load_module(name)
    found = [
        value
        for key, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value) if callable(value) else None)
        and (value.__module__, value.__name__) == (module.__name__, key)
        and not key.startswith("_")
    ]
    if not found:
        raise Refusal(f"--tools: {name} defines no function. Write one, or name an imported one as {name}:NAME.")
    return found


def _read_schemas(file: str) -> list[dict[str, Any]]:
    try:
        listed = json.loads(Path(file).expanduser().read_bytes())
        listed = listed.get("tools", [listed]) if isinstance(listed, dict) else listed
        schemas = as_tools(listed, "tools") or []
    except (OSError, ValueError, BadRow) as error:
        raise Refusal(
            f"--tools: can't read {file}: {described(error)}. It is a JSON list of tools, in UTF-8."
        ) from None
    functions = [schema.get("function") for schema in schemas]
    if not functions or not all(isinstance(function, dict) and function.get("name") for function in functions):
        raise Refusal(f"--tools: {file} must hold a list of tools, each with a name and parameters.")
    return schemas
