"""What every command does around its work: keep the libraries quiet, and turn failures into a message and a status."""

import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import datasets
import torch
import transformers

from callbacks.guards import STOP_SIGNALS
from trainers.runtime.console import is_main_process, printable
from trainers.runtime.errors import Refusal, RunFailure


def set_library_log_level(level: int) -> None:
    transformers.logging.set_verbosity(level)
    datasets.logging.set_verbosity(level)
    for name in ("trl", "peft", "accelerate", "bitsandbytes", "huggingface_hub", "math_verify"):
        logging.getLogger(name).setLevel(level)
    if level > logging.WARNING:
        warnings.filterwarnings("ignore", module=r"(transformers|trl|peft|accelerate|bitsandbytes|torch|openpyxl)\b")
        datasets.disable_progress_bars()
        if not sys.stderr.isatty() or not is_main_process():
            transformers.logging.disable_progress_bar()


@contextmanager
def command() -> Iterator[None]:
    """Exits with 2 for a refusal, with 128 + the signal when stopped, and with 1 for any other failure."""

    def stop(number: int, _: Any) -> NoReturn:
        raise SystemExit(128 + number)

    set_library_log_level(logging.ERROR)
    previous = {number: signal.signal(number, stop) for number in STOP_SIGNALS}
    status: Any = 0
    try:
        yield
    except (Refusal, RunFailure) as error:
        status = 2 if isinstance(error, Refusal) else 1
        if not is_main_process():
            time.sleep(5)  # the main process usually has the same to say, and the launcher then ends this one
        print(printable(f"error: {error}"), file=sys.stderr)
    except SystemExit as error:
        status = error.code or 0
    except Exception:
        traceback.print_exc()
        status = 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if torch.distributed.is_initialized():
        # All is written and closed by now, and tearing a process group down can hang.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    if status:
        raise SystemExit(status)
