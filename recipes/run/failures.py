"""Turn a full disk and a lack of memory into what the user can do about them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError

from recipes.files import remove
from recipes.run.checkpoints import checkpoint_problem
from recipes.run.folder import RunFolder
from trainers.runtime.console import is_main_process
from trainers.runtime.errors import Refusal, RunFailure

_MEMORY_ERRORS = ("allocate memory", "out of memory")
_WRITE_ERRORS = ("no space left", "file too large", "quota", "write failed", "unexpected pos", "iostream error")


@contextmanager
def failures_explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (Refusal, RunFailure):
        raise
    except (OSError, RuntimeError, MemoryError, SafetensorError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in text for sign in _MEMORY_ERRORS):
            raise RunFailure(
                "Out of memory. These help, in this order: --activation_checkpointing (the run resumes with it); a "
                "lower --per_device_train_batch_size with a higher --gradient_accumulation_steps; a lower "
                "--max_length; --use_peft; --load_in_4bit."
            ) from error
        if not any(sign in text for sign in _WRITE_ERRORS):
            raise
        failure = folder.write_failure("a checkpoint or the result", error)
        if is_main_process():  # give the room back
            remove(folder.staging)
            for checkpoint in folder.checkpoints()[-1:]:
                if checkpoint_problem(checkpoint, may_be_stock=True):
                    remove(checkpoint)
        raise failure from error
