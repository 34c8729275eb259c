"""Turn an adapter into a standalone model, with its tokenizer, template and generation config."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from recipes.config.command import Command
from recipes.config.values import setting
from recipes.storage.files import RECORD_FILES, full_disk_explained, locked, scratch, writing_to
from recipes.task.record import as_trained
from trainers.models.merging import write_merged
from trainers.models.source import find_model
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal
from trainers.runtime.files import sync


@dataclass
class MergeArguments:
    model_name_or_path: str = setting("", "A run folder, a checkpoint, or an adapter's hub id.")
    output_dir: str = setting("", "A new folder.")
    dtype: Literal["float32", "bfloat16", "float16"] = setting("float32", "float32 (exact), bfloat16 or float16.")
    trust_remote_code: bool = setting(False, "Run the code that comes with the model.")


def _merge(args: MergeArguments) -> None:
    destination = Path(args.output_dir).expanduser().resolve()
    if not args.output_dir:
        raise Refusal("Name a folder for the merged model with --output_dir.")
    if destination == Path.cwd():
        raise Refusal("The merged model is moved into place whole. Name a folder inside the working directory.")
    source = find_model(args.model_name_or_path, trust_remote_code=args.trust_remote_code)
    staging = destination.with_name(f".{destination.name}.merging")
    lock_file = staging.with_name(f"{staging.name}.lock")
    with locked(lock_file, destination), ExitStack() as cleanup:
        cleanup.callback(lock_file.unlink, missing_ok=True)  # it lies among the user's files
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise Refusal(f"{destination} is not an empty folder. Choose another --output_dir.")
        with full_disk_explained("the merged model", destination.parent), scratch(staging):
            closeness = write_merged(source, staging, as_trained(source), RECORD_FILES, args.dtype)
            sync(staging)
            with writing_to(destination):
                staging.replace(destination)  # which fails if that has been filled in the meantime
    say(f"Merged into {args.output_dir}. {closeness}")


_EXAMPLE = "merge outputs/sft --output_dir outputs/merged"
COMMAND = Command("merge MODEL", __doc__, _EXAMPLE, (MergeArguments,), _merge)
main = COMMAND.main

if __name__ == "__main__":
    main()
