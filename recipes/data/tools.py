'''Load the user's tools from --tools and --environment, and build the JSON schemas that the model is shown.

--tools names Python functions, which can be run, or JSON files of schemas, which can only be shown. A function needs
type hints and a docstring, since its schema is made from those:

    def add(a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: The first number.
            b: The second number.
        """
        return a + b

--environment names a class for TRL's `environment_factory`. Its public methods are the tools.
'''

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
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from recipes.config.code import awaited, described, load_callable, load_module, without_exit
from recipes.config.values import PythonValue
from recipes.data.rows.tool_calls import as_tools
from recipes.data.types import BadRow
from trainers.runtime.errors import Refusal, RunFailure, Stopped

_MODULE_AND_NAME = re.compile(r"(.+):(\w+)")  # This matches FILE.py:NAME and package.module:NAME.
_METHODS_THAT_TRL_CALLS = ("reset", "get_reward")


class Tools(NamedTuple):
    schemas: list[dict[str, Any]]
    functions: list[Callable]  # This is empty if --tools names only files of schemas.


class _Environment(Protocol):
    """An instance of the user's environment class. Its wrapped `reset` notes the current row for error messages."""

    _row_location: str


# --tools.


def load_tools(names: Sequence[str] | None) -> Tools:
    """Load the values of --tools, which are either all Python functions or all JSON files of schemas."""
    names = [name for name in names or () if name]
    schema_files = [name for name in names if name.lower().endswith(".json") and not isinstance(name, PythonValue)]
    if not schema_files:
        functions = [function for name in names for function in _load_functions(name)]
        return Tools(schemas_of(functions), functions)

    if len(schema_files) < len(names):
        raise Refusal(
            "--tools names both Python functions and JSON schemas, but either all tools must be runnable or none. "
            "Pass only functions or only schemas."
        )
    schemas = [schema for file in schema_files for schema in _read_schemas(file)]
    return Tools(schemas, functions=[])


def schemas_of(functions: Sequence[Callable]) -> list[dict[str, Any]]:
    """Return each function's JSON schema, made from its type hints and docstring. Refuse duplicate names."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    schemas = []
    for function in functions:
        try:
            schemas.append(get_json_schema(wrap_tool_function(function)))
        except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError) as error:
            name = getattr(function, "__name__", function)  # A callable object may have no name.
            reason = str(error).rstrip(".!")
            raise Refusal(
                f"Can't build a schema for the tool {name}: {reason}. Give the function type hints, and a docstring "
                "with a line under `Args:` for each argument. If it isn't meant as a tool, start its name with an "
                "underscore."
            ) from error

    for name, count in Counter(function.__name__ for function in functions).items():
        if count > 1:
            raise Refusal(f"Two tools are named {name}. Rename or remove one of them.")
    return schemas


def wrap_tool_function(function: Callable) -> Callable:
    """Wrap a tool's function, whether async or not, so that it is safe to call for a model.

    - The result is converted to a string, since TRL would take a list to be image and text parts.
    - `sys.exit()` raises a `RuntimeError`, since it would otherwise end the run as if the run had finished.
    - The function gets a copy of its keyword arguments, since the call that holds them has yet to be scored.
    """

    @functools.wraps(function)
    async def async_wrapper(*args: Any, **kwargs: Any) -> str:
        result = await without_exit(function(*args, **copy.deepcopy(kwargs)))
        return _result_as_text(result)

    @functools.wraps(function)
    def sync_wrapper(*args: Any, **kwargs: Any) -> str:
        try:
            result = function(*args, **copy.deepcopy(kwargs))
            return _result_as_text(result)
        except Stopped:  # This `SystemExit` comes from a signal, and not from the tool.
            raise
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error

    wrapper = async_wrapper if inspect.iscoroutinefunction(function) else sync_wrapper
    # transformers would put the return type into the schema, but the schemas that servers send don't have one.
    wrapper.__annotations__ = {name: hint for name, hint in wrapper.__annotations__.items() if name != "return"}
    return wrapper


def _result_as_text(result: object) -> str:
    """Convert a tool's result to a string, with "?" for undecodable bytes such as a file name may contain."""
    return str(result).encode(errors="replace").decode()


def _load_functions(name: str) -> list[Callable]:
    """Return the functions that one value of --tools names.

    FILE.py:NAME gives that one function. FILE.py gives all public functions that the file defines.
    """
    if isinstance(name, PythonValue):
        return [name.value]

    match = _MODULE_AND_NAME.fullmatch(name)
    if match:
        module_name, function_name = match.groups()
        return [load_callable(module_name, function_name)]

    if not name.endswith(".py"):
        raise Refusal(f"--tools takes FILE.py, FILE.py:NAME or FILE.json, but got {name}.")
    functions = _public_functions_defined_in(load_module(name))
    if not functions:
        raise Refusal(
            f"The --tools file {name} defines no public function. Add one, or to use a function that the file "
            f"imports, pass {name}:NAME."
        )
    return functions


def _public_functions_defined_in(module: ModuleType) -> list[Callable]:
    """Return the module's public functions, including decorated ones, but not imported functions or aliases."""
    functions = []
    for name, value in vars(module).items():
        is_function = callable(value) and inspect.isfunction(inspect.unwrap(value))
        if not is_function or name.startswith("_"):
            continue
        if value.__module__ == module.__name__ and value.__name__ == name:
            functions.append(value)
    return functions


def _read_schemas(file: str) -> list[dict[str, Any]]:
    """Read tool schemas from a JSON file, which holds a list of tools, a single tool, or an object with "tools"."""
    try:
        content = json.loads(Path(file).expanduser().read_bytes())
        if isinstance(content, dict):
            content = content.get("tools", [content])
        schemas = as_tools(content, "tools") or []
    except (OSError, ValueError, BadRow) as error:
        raise Refusal(
            f"Can't read the --tools file {file}: {described(error)}. It must be a JSON list of tools, in UTF-8."
        ) from None

    functions = [schema.get("function") for schema in schemas]
    all_have_names = all(isinstance(function, dict) and function.get("name") for function in functions)
    if not functions or not all_have_names:
        raise Refusal(f"The --tools file {file} must hold a list of tools, each with a name and parameters.")
    return schemas


# --environment.


def load_environment(name: str) -> type:
    """Load the class that --environment names, and return a subclass of it to pass as TRL's `environment_factory`.

    In the subclass, the tools return text, and a failure in `reset` or `get_reward` is reported with its row.
    """
    user_class = _load_environment_class(name)

    namespace: dict[str, object] = {"__module__": user_class.__module__}
    for method in environment_tools(user_class):
        is_static = isinstance(inspect.getattr_static(user_class, method.__name__), staticmethod)
        if not is_static:  # Its wrapper would be an ordinary method, and would be passed `self`.
            namespace[method.__name__] = wrap_tool_function(method)
    namespace["reset"] = _with_reset_checks(user_class.reset)  # type: ignore[attr-defined]
    if hasattr(user_class, "get_reward"):
        namespace["get_reward"] = _with_reward_checks(user_class.get_reward)
    return type(user_class.__name__, (user_class,), namespace)


def environment_tools(kind: type) -> list[Callable]:
    """Return the methods of an environment class that TRL offers as tools: all public ones but reset and get_reward."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    return [method for name, method in methods if name not in _METHODS_THAT_TRL_CALLS and not name.startswith("_")]


def _load_environment_class(name: str) -> type:
    """Return the class that --environment names. Refuse anything that isn't a class with a `reset` method."""
    if isinstance(name, PythonValue):
        loaded = name.value
    else:
        match = _MODULE_AND_NAME.fullmatch(name)
        if not match:
            raise Refusal(f"--environment takes FILE.py:CLASS, but got {name}.")
        module_name, class_name = match.groups()
        loaded = load_callable(module_name, class_name, "class")

    if not (inspect.isclass(loaded) and inspect.isfunction(getattr(loaded, "reset", None))):
        raise Refusal(f"--environment {name} must be a class with a method reset(self, **row).")
    return loaded


def _with_reset_checks(reset: Callable) -> Callable:
    """Wrap an environment's `reset`, which may be async, to note the current row and to check the returned value."""

    def checked_reset(environment: _Environment, **row: Any) -> str | None:
        environment._row_location = row["stored_row"]["location"]
        with _reporting_failure_with_row(environment, "reset(self, **row)"):
            text_for_prompt = awaited(reset(environment, **row))
            if not isinstance(text_for_prompt, str | None):
                raise TypeError(f"it must return a string or None, but returned {text_for_prompt!r:.80}")
        return text_for_prompt

    return checked_reset


def _with_reward_checks(get_reward: Callable) -> Callable:
    """Wrap an environment's `get_reward`, whether async or not, to report an error or invalid reward with its row."""

    async def async_wrapper(environment: _Environment) -> float | None:
        with _reporting_failure_with_row(environment, "get_reward"):
            return _require_finite_or_none(await get_reward(environment))

    def sync_wrapper(environment: _Environment) -> float | None:
        with _reporting_failure_with_row(environment, "get_reward"):
            return _require_finite_or_none(get_reward(environment))

    return async_wrapper if inspect.iscoroutinefunction(get_reward) else sync_wrapper


def _require_finite_or_none(reward: float | None) -> float | None:
    """Return an environment's reward unchanged, or raise `ValueError` if it is NaN or infinite."""
    if reward is not None and not math.isfinite(reward):
        raise ValueError(f"it must return a finite number or None, but returned {reward}")
    return reward


@contextmanager
def _reporting_failure_with_row(environment: _Environment, method: str) -> Iterator[None]:
    """Turn an error or `sys.exit()` in an environment's method into a `RunFailure` that names the method and row."""
    try:
        yield
    except Stopped:  # This `SystemExit` comes from a signal, and not from the environment.
        raise
    except (Exception, SystemExit) as error:
        raise RunFailure(
            f"The environment's {method} failed on {environment._row_location}: {described(error)}. Fix that method "
            "in the --environment class."
        ) from error
