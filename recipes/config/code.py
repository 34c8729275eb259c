"""Load and call the user's own Python code: a scorer, a tool, an environment or the function of --map."""

import asyncio
import importlib
import inspect
import sys
from collections.abc import Callable, Coroutine
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from recipes.config.values import PythonValue
from trainers.runtime.errors import Refusal, Stopped


def load_module(name: str) -> ModuleType:
    """Import a file such as rewards.py, or a module by its dotted name. Any error in it becomes a `Refusal`."""
    try:
        if name.endswith(".py"):
            path = Path(name).expanduser().resolve()
            module = _run_file_as_module(path, path.read_bytes())
            sys.modules[module.__name__] = module  # A file of the same name in another folder may have been run since.
            return module
        return _import_from_working_directory(name)
    except Stopped:  # a signal
        raise
    except (Exception, SystemExit) as error:
        raise Refusal(f"Can't load {name}: {described(error)}.") from error


def load_callable(module: str, name: str, kind: str = "function") -> Callable:
    """Return the function or class `name` from a file or module. `kind` is the word for it in the error message."""
    found = getattr(load_module(module), name, None)
    if not callable(found):
        raise Refusal(f"{module} has no {kind} {name}.")
    return found


def load_function(name: str, flag: str) -> Callable:
    """Return the function that a flag names as FILE.py:FUNCTION or module:FUNCTION, or that was passed from Python."""
    if isinstance(name, PythonValue):
        return name.value
    module, _, function_name = name.rpartition(":")
    if not (module and function_name.isidentifier()):
        raise Refusal(f"{flag} takes FILE.py:FUNCTION, but got {name}.")
    return load_callable(module, function_name)


def awaited(result: Any) -> Any:
    """Return the result of a call. If the function was async, wait for its coroutine first."""
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(without_exit(result), _shared_event_loop()).result()


async def without_exit(coroutine: Coroutine) -> Any:
    """Await a coroutine, and turn a `sys.exit()` in it into an error. It would stop the event loop and hang the run."""
    try:
        return await coroutine
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


def described(error: BaseException) -> str:
    """Return an exception's type and text, without a final full stop, for use inside a message."""
    return f"{type(error).__name__}: {error}".rstrip(".: ")


def _import_from_working_directory(name: str) -> ModuleType:
    # `python -m` has the working directory on the path, and the `recipes` command should find the same modules.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


@cache
def _run_file_as_module(path: Path, content: bytes) -> ModuleType:
    """Run a Python file and return it as a module. It runs only once for each content, since it may load a model."""
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    name = f"scorer_{path.stem}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    exec(compile(content, path, "exec"), vars(module))
    return module


@cache
def _shared_event_loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop for all async calls. A client or a semaphore works only on the first that it meets."""
    from trl.trainer.utils import start_event_loop_in_daemon

    _, loop, is_ready = start_event_loop_in_daemon()
    is_ready.wait()
    return loop
