"""Handle a run's failures: say what to do about a full disk or a lack of memory, and remove half-written files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from recipes.run.folder import RunFolder
from recipes.storage.files import full_disk_explained
from trainers.runtime.console import is_main_process
from trainers.runtime.errors import RunFailure

# An OSError or a RuntimeError means that memory ran out if its message contains one of these.
_OUT_OF_MEMORY_PHRASES = ("allocate memory", "out of memory")


@contextmanager
def failures_explained(folder: RunFolder) -> Iterator[None]:
    """Turn the errors of a full disk and of a lack of memory into a `RunFailure` that says what to do."""
    try:
        with full_disk_explained("a checkpoint or the result", folder.path):
            yield
    except RunFailure:
        raise
    except (OSError, RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise RunFailure(
            "Out of memory. Try these, in this order: --activation_checkpointing (the run can resume with it); a lower "
            "--per_device_train_batch_size with a higher --gradient_accumulation_steps; a lower --max_length; "
            "--use_peft; --load_in_4bit."
        ) from error


@contextmanager
def remove_partial_files_on_error(folder: RunFolder) -> Iterator[None]:
    """If the block raises an error, remove any half-written checkpoint or result, to free the disk space."""
    try:
        yield
    except Exception:
        if is_main_process():
            shutil.rmtree(folder.staging, ignore_errors=True)
            with suppress(OSError):
                folder.files.discard_unfinished()
        raise


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    message = str(error).lower()
    return any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)
