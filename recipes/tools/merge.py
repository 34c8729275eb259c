"""The work of `recipes merge`.

The model is written to a hidden folder beside --output_dir, which is then renamed. So a kill never leaves half a model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.inference.names import best_run_if_sweep
from recipes.run.card_merged import write_merged_card
from recipes.storage.files import RECORD_FILES, full_disk_explained, locked, refusing_if_unwritable, scratch
from recipes.task.privacy import record_withheld_text, withheld_text_of_model
from recipes.task.record import base_model_arguments
from trainers.models.merging import write_merged
from trainers.models.source import find_model
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal
from trainers.runtime.files import flush_to_disk

if TYPE_CHECKING:
    from recipes.merge import MergeArguments


def merge(options: MergeArguments) -> None:
    """Merge the adapter into its base model, save that to --output_dir, and print how closely their outputs agree."""
    destination = _destination_folder(options.output_dir)
    source = find_model(best_run_if_sweep(options.model_name_or_path), trust_remote_code=options.trust_remote_code)

    staging = destination.with_name(f".{destination.name}.merging")
    with _temporary_lock(staging.with_name(f"{staging.name}.lock"), destination):
        _refuse_unless_new_or_empty(destination)
        with full_disk_explained("the merged model", destination.parent), scratch(staging):
            accuracy_sentence = write_merged(source, staging, base_model_arguments(source), RECORD_FILES, options.dtype)
            record_withheld_text(staging, withheld_text_of_model(Path(source.name)))
            write_merged_card(staging, source, title=destination.name, name=destination.name)
            flush_to_disk(staging)
            with refusing_if_unwritable(destination):
                staging.replace(destination)  # This fails if files were put into the destination in the meantime.
    say(f"Merged into {options.output_dir}. {accuracy_sentence}")


def _destination_folder(output_dir: str) -> Path:
    """Return --output_dir as an absolute path. Refuse it if it is missing, or is the working directory."""
    if not output_dir:
        raise Refusal("No output folder was given. Name a folder for the merged model with --output_dir.")
    destination = Path(output_dir).expanduser().resolve()
    if destination == Path.cwd():
        raise Refusal(
            "--output_dir can't be the working directory, because the merged model's folder would replace it. Name a "
            "folder inside the working directory."
        )
    return destination


@contextmanager
def _temporary_lock(lock_file: Path, destination: Path) -> Iterator[None]:
    """Keep other commands from writing `destination`. Remove the lock file afterwards, as it is in a user's folder."""
    with locked(lock_file, destination):
        try:
            yield
        finally:
            lock_file.unlink(missing_ok=True)


def _refuse_unless_new_or_empty(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir() or any(destination.iterdir()):
        raise Refusal(f"{destination} already exists, and is not an empty folder. Choose another --output_dir.")
