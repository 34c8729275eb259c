"""Verify checkpoints, so that training never resumes from one that is incomplete or damaged.

    trainer.add_callback(VerifiedCheckpoints())
    trainer.train(resume_from_checkpoint=last_verified_checkpoint(args.output_dir))

Once all processes have written a checkpoint, it gets a manifest, checkpoint.json, with the size and checksum of each
file. A checkpoint is valid only if it has a manifest and its files match it.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainers.runtime.console import notice
from trainers.runtime.files import (
    FORMAT_VERSION,
    checksum,
    find_damaged_file,
    flush_to_disk,
    read_versioned,
    write_json,
)
from trainers.runtime.processes import on_main_process, wait_for_all

MANIFEST = "checkpoint.json"
NOT_NEEDED_TO_RESUME = (
    "training_args.bin",
    "README.md",
    MANIFEST,
)  # Resuming doesn't need these, so the manifest omits them.


class VerifiedCheckpoints(TrainerCallback):
    """Writes a manifest with checksums for each checkpoint, and only then removes older checkpoints.

    It applies `save_total_limit` in place of the trainer, which would remove them before the new one is verified.
    """

    def __init__(self) -> None:
        self._save_total_limit: int | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Take over `save_total_limit` from the trainer, and verify the best checkpoint of a resumed run."""
        self._save_total_limit = args.save_total_limit or self._save_total_limit
        args.save_total_limit = None

        # Trainer would load the best checkpoint when training ends, whether it is damaged or not.
        if state.best_global_step:
            self._verify_best_checkpoint(Path(args.output_dir, f"checkpoint-{state.best_global_step}"), state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Give `save_total_limit` back to the trainer."""
        args.save_total_limit = self._save_total_limit

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Write the manifest of the checkpoint that was just saved, and then remove older checkpoints."""
        wait_for_all()  # Every process must have written its part of the checkpoint.
        extra_entries = self.extra_manifest_entries(state)
        on_main_process(lambda: self._complete_checkpoint(Path(args.output_dir), state, extra_entries))

    def remove_old_checkpoints(self, folder: Path, state: TrainerState) -> None:
        """Remove the oldest checkpoints in `folder` beyond `save_total_limit`, but never the current or the best."""
        limit = self._save_total_limit
        if not limit or limit < 0:
            return

        older = [path for path in self.removable_checkpoints(folder) if checkpoint_step(path) < state.global_step]
        total_count = len(older) + 1  # The current step's checkpoint counts too.
        excess_count = max(0, total_count - limit)

        best_name = Path(state.best_model_checkpoint or "").name
        candidates = [path for path in older if path.name != best_name]
        for checkpoint in candidates[:excess_count]:
            self.remove(checkpoint)

    def _verify_best_checkpoint(self, best: Path, state: TrainerState) -> None:
        """Point the trainer's state at the best checkpoint so far, or make it forget that one if it isn't valid."""
        problem = on_main_process(lambda: self.why_unusable(best))
        if problem is None:
            state.best_model_checkpoint = str(best)  # The stored path is wrong if the run's folder has been moved.
            return

        notice(
            f"The best checkpoint so far, {best.name}, can't be used: {problem}. Training continues, and the best "
            "model will be chosen among the later checkpoints."
        )
        state.best_metric = None
        state.best_global_step = None
        state.best_model_checkpoint = None

    def _complete_checkpoint(self, output_dir: Path, state: TrainerState, extra_entries: dict[str, Any]) -> None:
        """Flush the current step's checkpoint to disk, write its manifest, and then remove older checkpoints."""
        checkpoint = output_dir / f"checkpoint-{state.global_step}"
        flush_to_disk(checkpoint)

        checksums = {
            name: value for name, value in self.checksums(checkpoint).items() if name not in NOT_NEEDED_TO_RESUME
        }
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": state.global_step,
            "files": {name: (checkpoint / name).stat().st_size for name in checksums},
            "checksums": checksums,
            **extra_entries,
        }
        self.write_manifest(checkpoint, manifest)
        self.remove_old_checkpoints(output_dir, state)

    # The recipes override the methods below, because a run keeps a record of which files it wrote.

    def why_unusable(self, checkpoint: Path) -> str | None:
        """Return why the checkpoint can't be used, or None if it can.

        A checkpoint without a manifest is accepted, since it may have been saved without this callback.
        """
        if not checkpoint.is_dir():
            return "its folder is missing"
        manifest = read_manifest(checkpoint)
        if not manifest:
            return None
        return manifest_problem(checkpoint, manifest)

    def extra_manifest_entries(self, state: TrainerState) -> dict[str, Any]:
        """Return further entries for the manifest of the checkpoint being saved. All processes call this together."""
        return {}

    def checksums(self, checkpoint: Path) -> dict[str, str]:
        """Return the checksum of each completely written file in the checkpoint, by its path within that folder."""
        files = (path for path in checkpoint.rglob("*") if path.is_file() and path.suffix != ".partial")
        return {path.relative_to(checkpoint).as_posix(): checksum(path) for path in files}

    def write_manifest(self, checkpoint: Path, manifest: dict[str, Any]) -> None:
        write_json(checkpoint / MANIFEST, manifest)

    def removable_checkpoints(self, folder: Path) -> list[Path]:
        """Return the checkpoints in `folder` that `save_total_limit` may remove, oldest first."""
        return checkpoints_in(folder)

    def remove(self, checkpoint: Path) -> None:
        shutil.rmtree(checkpoint, ignore_errors=True)


def last_verified_checkpoint(folder: str | Path) -> str | None:
    """Return the path of the newest checkpoint in `folder` whose files match its checksums, or None if there is none.

    Pass the result as `resume_from_checkpoint`. Each newer checkpoint that is skipped is reported with the reason.
    """
    for checkpoint in reversed(checkpoints_in(Path(folder).expanduser())):
        problem = manifest_problem(checkpoint, read_manifest(checkpoint))
        if problem is None:
            return str(checkpoint)

        message = f"Skipping the checkpoint {checkpoint}: {problem}."
        if not (checkpoint / MANIFEST).exists():
            message += (
                " If it is complete and was saved without VerifiedCheckpoints, pass its path as resume_from_checkpoint."
            )
        notice(message)
    return None


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoint-N folders in `folder`, from the lowest step to the highest."""
    checkpoints = [
        path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()
    ]
    return sorted(checkpoints, key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    """Return N for a folder named checkpoint-N."""
    return int(path.name.rpartition("-")[2])


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return the content of the checkpoint's checkpoint.json, or {} if that is missing, damaged or not a manifest."""
    try:
        manifest = read_versioned(checkpoint / MANIFEST)
    except (OSError, json.JSONDecodeError, UnicodeError):
        return {}
    is_manifest = "files" in manifest and "step" in manifest
    return manifest if is_manifest else {}


def manifest_problem(checkpoint: Path, manifest: dict[str, Any]) -> str | None:
    """Compare a checkpoint's files with its manifest. Return what is wrong, as part of a message, or else None."""
    has_all_checksums = bool(manifest) and manifest.get("checksums", {}).keys() == manifest["files"].keys()
    if not has_all_checksums:
        return f"{MANIFEST} is missing or incomplete, so the checkpoint was not saved completely"
    return find_damaged_file(checkpoint, manifest["checksums"])
