"""Turn a full disk and a lack of memory into what the user can do about them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from recipes.run.folder import RunFolder
from recipes.storage.files import full_disk_explained
from trainers.runtime.console import is_main_process
from trainers.runtime.errors import RunFailure

_MEMORY_ERRORS = ("allocate memory", "out of memory")


@contextmanager
def failures_explained(folder: RunFolder) -> Iterator[None]:
    try:
        with full_disk_explained("a checkpoint or the result", folder.path):
            yield
    except RunFailure:
        raise
    except (OSError, RuntimeError, MemoryError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in text for sign in _MEMORY_ERRORS):
            raise RunFailure(
                "Out of memory. These help, in this order: --activation_checkpointing (the run resumes with it); a "
                "lower --per_device_train_batch_size with a higher --gradient_accumulation_steps; a lower "
                "--max_length; --use_peft; --load_in_4bit."
            ) from error
        raise


@contextmanager
def remove_partial_files_on_error(folder: RunFolder) -> Iterator[None]:
    """After a failure, give back the room that half a checkpoint or result takes."""
    try:
        yield
    except Exception:
        if is_main_process():
            shutil.rmtree(folder.staging, ignore_errors=True)
            with suppress(OSError):
                folder.files.discard_unfinished()
        raise
