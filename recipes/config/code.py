"""Load the user's own Python: a scorer, tools or an environment."""

import asyncio
import importlib
import inspect
import sys
from collections.abc import Coroutine
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trainers.runtime.errors import Refusal, Stopped


def load_module(name: str) -> ModuleType:
    """From FILE.py, or by its name."""
    try:
        path = Path(name).expanduser().resolve()
        return _file_module(path, path.read_bytes()) if name.endswith(".py") else _module(name)
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        raise Refusal(f"Can't load {name}: {described(error)}.") from error


def load_callable(module: str, name: str, kind: str = "function") -> Any:
    found = getattr(load_module(module), name, None)
    if not callable(found):
        raise Refusal(f"{module} has no {kind} {name}.")
    return found


def awaited(result: Any) -> Any:
    """What a function gave, whether it is async or not."""
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(without_exit(result), _event_loop()).result()


async def without_exit(work: Coroutine) -> Any:
    """A `SystemExit` would end the event loop, and leave its caller waiting."""
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".: ")


def _module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:  # as under `python -m`
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


@cache
def _file_module(path: Path, content: bytes) -> ModuleType:
    """Once for each content, as it may load a model of its own."""
    sys.path.append(str(path.parent))  # for the files beside it
    module = sys.modules[f"scorer_{path.stem}"] = ModuleType(f"scorer_{path.stem}")
    module.__file__ = str(path)
    exec(compile(content, path, "exec"), vars(module))
    return module


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a function's client or semaphore stays bound to the first that it meets."""
    from trl.trainer.utils import start_event_loop_in_daemon

    _, loop, is_ready = start_event_loop_in_daemon()
    is_ready.wait()
    return loop
