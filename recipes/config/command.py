"""What every command does around its own work: read the flags, quieten the libraries, and report errors."""

import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from recipes.config.dependents import effective_settings
from recipes.config.early_checks import refuse_missing_data_files
from recipes.config.flags import parse_flags
from recipes.config.given import given_settings
from recipes.config.help import exit_if_help_is_asked, short_help
from recipes.config.values import as_model_name, fields_of, instantiate
from trainers.runtime.console import is_main_process, printable
from trainers.runtime.errors import Refusal, RunFailure, Stopped
from trainers.runtime.signals import STOP_SIGNALS

_OTHER_LIBRARIES = ("trl", "peft", "accelerate", "bitsandbytes", "huggingface_hub", "math_verify")
_LIBRARIES_THAT_WARN = r"(transformers|trl|peft|accelerate|bitsandbytes|torch|openpyxl)\b"


@dataclass(frozen=True)
class Command:
    """A command that is not a recipe, such as `evaluate` or `merge`.

    Its module should import PyTorch and the Hugging Face libraries only inside `work`, so that --help is quick.
    """

    usage: str  # its name and its positional arguments, such as "merge MODEL"
    summary: str
    example: str
    classes: tuple[type, ...]  # its settings dataclasses
    work: Callable[..., Any]  # is called with one instance of each of those
    also_shown: tuple[str, ...] = ()  # settings that --help lists after the fields of the first dataclass
    positional: tuple[str, ...] = ("model_name_or_path",)
    in_place_of_model: str = ""  # a setting that makes the model optional
    uses_libraries: bool = True  # False keeps it from importing the Hugging Face libraries, which takes seconds.

    def main(self, argv: list[str] | None = None) -> None:
        """Run the command from the command line."""
        argv = sys.argv[1:] if argv is None else argv
        reads_data = "dataset_name" in fields_of(self.classes)
        answer_without_imports(argv, self.short_help(), reads_data)
        with command(self.uses_libraries):
            self.work(*self.parse(argv))

    def run(self, *arguments: object, **settings: Any) -> Any:
        """Run the command from Python, and return its results. The settings have the names of the flags.

        The positional `arguments` are those of the command line: its models, or else its folders.
        """
        if "model_name_or_path" in self.positional:
            named = settings.pop("model_name_or_path", None)
            if named is not None:
                arguments = tuple(named) if isinstance(named, list | tuple) else (named,)
            arguments = tuple(as_model_name(model, position) for position, model in enumerate(arguments, 1))
        if arguments:
            settings[self.positional[0]] = list(arguments)
        return self.work(*self._make_dataclasses(settings))

    def parse(self, argv: Sequence[str]) -> list[Any]:
        """Return one instance of each of the command's dataclasses, filled from the flags."""
        flags = parse_flags(self.classes, argv, self.short_help(), self.positional)
        return self._make_dataclasses(flags)

    def short_help(self) -> str:
        """Return the text that --help prints for this command."""
        listed_settings = dict.fromkeys([*fields_of(self.classes[:1]), *self.also_shown])
        return short_help(
            usage=f"{self.usage} [--name value ...]",
            summary=self.summary,
            example=self.example,
            classes=self.classes,
            sections={"Settings": listed_settings},
            footer="--help-all lists the other settings." if self.also_shown else "",
        )

    def _make_dataclasses(self, values: dict[str, Any]) -> list[Any]:
        """Return one instance of each settings dataclass, filled from `values`. Refuse a missing model."""
        command_name = self.usage.split()[0]
        given = given_settings(self.classes, values, command_name)
        given = effective_settings(self.classes, given, {})
        has_model = given.get("model_name_or_path") or given.get(self.in_place_of_model)
        if "model_name_or_path" in self.positional and not has_model:
            raise Refusal("No model was given. Pass it as the first argument, or with --model_name_or_path.")
        return [instantiate(cls, given) for cls in self.classes]


def answer_without_imports(argv: Sequence[str], help_text: str, reads_data: bool = True) -> None:
    """Exit at once for --help, or for a data file that doesn't exist. Call this before importing the libraries."""
    exit_if_help_is_asked(argv, help_text)
    if not reads_data:
        return
    try:
        refuse_missing_data_files(argv)
    except Refusal as error:
        _print_error(error)
        raise SystemExit(2) from None


@contextmanager
def command(uses_libraries: bool = True) -> Iterator[None]:
    """Run a command's work with quiet libraries, and turn its errors into a message and an exit status.

    The status is 2 for bad settings or data, 128 plus the signal's number after a signal, and 1 for any other failure.
    """
    with _errors_as_exit_status(), _signals_as_exceptions():
        if uses_libraries:
            set_library_log_level(logging.ERROR)
        yield


def set_library_log_level(level: int) -> None:
    """Set how much the Hugging Face libraries log. Above WARNING, also hide their warnings and progress bars."""
    import datasets
    import transformers

    transformers.logging.set_verbosity(level)
    datasets.logging.set_verbosity(level)
    for name in _OTHER_LIBRARIES:
        logging.getLogger(name).setLevel(level)
    if level > logging.WARNING:
        warnings.filterwarnings("ignore", module=_LIBRARIES_THAT_WARN)
        datasets.disable_progress_bars()
        if not sys.stderr.isatty() or not is_main_process():
            transformers.logging.disable_progress_bar()


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """Turn each of `STOP_SIGNALS` into a `Stopped` exception while the block runs."""

    def raise_stopped(number: int, frame: FrameType | None) -> NoReturn:
        raise Stopped(128 + number)

    previous_handlers = {number: signal.signal(number, raise_stopped) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def _errors_as_exit_status() -> Iterator[None]:
    """Print any error, and exit with 2 for a `Refusal` or 1 for a failure. A distributed process always exits."""
    status: Any = 0  # whatever `sys.exit` accepts
    try:
        yield
    except (Refusal, RunFailure) as error:
        status = 2 if isinstance(error, Refusal) else 1
        _print_error(error)
    except SystemExit as error:
        status = error.code or 0
    except Exception:
        traceback.print_exc()
        status = 1

    if _has_process_group():
        # All files are written and closed by now, and shutting a process group down can hang, so that is skipped.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    if status:
        raise SystemExit(status)


def _print_error(error: Exception) -> None:
    """Print the error to stderr. A process other than the main one waits five seconds first."""
    if not is_main_process():
        # The main process usually has the same error. Once it exits, the launcher ends this one before it prints.
        time.sleep(5)
    print(printable(f"error: {error}"), file=sys.stderr)


def _has_process_group() -> bool:
    torch = sys.modules.get("torch")  # A command that didn't need PyTorch shouldn't import it just to exit.
    return torch is not None and hasattr(torch, "distributed") and torch.distributed.is_initialized()
