"""A run's checkpoints: sealed with its identity, and removed only where they are on record as its own."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerControl, TrainerState, TrainingArguments

from callbacks.checkpoints import MANIFEST, NOT_NEEDED, VerifiedCheckpoints, manifest_problem
from recipes.compat.folders import current_manifest
from recipes.run.folder import RunFolder
from recipes.storage.files import unreadable
from recipes.storage.written import Fingerprint
from trainers.runtime.processes import on_main_process


class RunCheckpoints(VerifiedCheckpoints):
    def __init__(self, folder: RunFolder, describe: Callable[[], dict], is_resized: bool) -> None:
        """`is_resized` says that the run has another number of steps than the checkpoint that it resumes from."""
        super().__init__()
        self.folder, self.describe, self.is_resized = folder, describe, is_resized
        self.sealed_step = 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        super().on_train_begin(args, state, control)
        is_here = (self.folder.path / f"checkpoint-{state.global_step}" / MANIFEST).is_file()
        self.sealed_step = state.global_step if is_here else 0
        state.compute_steps(args, state.max_steps)  # a resumed state has the earlier attempt's intervals
        scheduler = getattr(kwargs["lr_scheduler"], "scheduler", kwargs["lr_scheduler"])
        if self.is_resized and isinstance(scheduler, LambdaLR):
            # The checkpoint holds the next step's rate under its own schedule, which is zero where that ended.
            scheduler.last_epoch -= 1
            scheduler.step()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Never write over a sealed checkpoint, and always end on one, so that the run can be lengthened.
        is_last = (state.global_step >= state.max_steps or control.should_training_stop) and args.save_strategy != "no"
        control.should_save = (control.should_save or is_last) and self.sealed_step != state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        super().on_save(args, state, control)
        self.sealed_step = state.global_step

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # An attempt may have been killed just after its last seal. All processes call, whatever their disks show.
        is_sealed = self.sealed_step == state.global_step
        on_main_process(lambda: self.remove_older(self.folder.path, state) if is_sealed else None)

    def problem(self, checkpoint: Path) -> str | None:
        return checkpoint_problem(checkpoint, may_be_stock=True)

    def details(self, state: TrainerState) -> dict[str, Any]:
        return self.describe()

    def checksums(self, checkpoint: Path) -> dict[str, str]:
        recorded = self.folder.files.record(checkpoint.name)
        return {name.partition("/")[2]: fingerprint.checksum for name, fingerprint in recorded.items()}

    def write_manifest(self, checkpoint: Path, listing: dict[str, Any]) -> None:
        self.folder.files.write_json(f"{checkpoint.name}/{MANIFEST}", listing)

    def removable(self, folder: Path) -> list[Path]:
        state = self.folder.state()
        chosen = state and state.resumed_from  # an input
        return [path for path in self.folder.own_checkpoints() if str(path.resolve()) != chosen]

    def remove(self, checkpoint: Path) -> None:
        self.folder.files.discard(checkpoint.name)


def recall_unrecorded(folder: RunFolder, identities: Iterable[dict[str, Any]] = ()) -> None:
    """Put on record what a run wrote where there is none, as in a copy of its folder.

    A checkpoint's manifest shows which of its files are unchanged. Nothing shows that for the results.
    """
    state = folder.state()
    identities = [*identities, *([state.identity] if state else [])]
    known: dict[str, Fingerprint | None] = {}
    for name in state.results if state else ():
        if not folder.files.names(name):
            known |= dict.fromkeys(folder.files.present(name))
    for checkpoint in set(folder.checkpoints()) - set(folder.own_checkpoints()):
        listing = manifest(checkpoint)
        if listing and listing["identity"] in identities:
            for name, size in listing["files"].items():
                known[f"{checkpoint.name}/{name}"] = Fingerprint(size, listing["checksums"].get(name, ""))
            sealed = (checkpoint / MANIFEST).stat().st_mtime
            for path in filter(Path.is_file, (checkpoint / name for name in NOT_NEEDED)):
                is_edited = path.name == "README.md" and path.stat().st_mtime > sealed + 1
                known[f"{checkpoint.name}/{path.name}"] = None if is_edited else Fingerprint.of(path)
    folder.files.recall(known)


def manifest(checkpoint: Path) -> dict[str, Any]:
    """Empty unless a run of ours sealed the checkpoint."""
    listing = current_manifest(checkpoint)
    return listing if listing.keys() >= {"steps", "identity", "checksums"} else {}


def checkpoint_problem(checkpoint: Path, may_be_stock: bool) -> str | None:
    if not checkpoint.is_dir():
        return "there is no such folder"
    if not may_be_stock or (checkpoint / MANIFEST).exists():
        return manifest_problem(checkpoint, current_manifest(checkpoint))
    # Trainer writes no manifest, so each file that resuming needs must be there and must open.
    needed = {"trainer_state.json": "trainer_state.json", "the weights file": "*model*", "rng_state.pth": "rng_state*"}
    if not any(checkpoint.glob("global_step*")):  # where DeepSpeed keeps both
        needed |= {"optimizer.pt": "optimizer*", "scheduler.pt": "scheduler.pt"}
    for name, pattern in needed.items():
        if not any(checkpoint.glob(pattern)):
            return f"{name} is missing"
    return next(filter(None, map(unreadable, sorted(checkpoint.iterdir()))), None)
