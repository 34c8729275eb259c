"""Set the permissions of saved weights."""

import os
from contextlib import suppress
from pathlib import Path


def follow_umask(model_folder: Path) -> None:
    """Give a saved model's weight files the permissions that the umask gives any new file.

    safetensors ignores the umask, and writes files that only their owner can read.
    """
    umask = os.umask(0o022)  # The umask can only be read by setting it.
    os.umask(umask)
    for path in model_folder.glob("*model*.safetensors"):
        with suppress(OSError):  # Some network file systems don't support permissions.
            path.chmod(0o666 & ~umask)
