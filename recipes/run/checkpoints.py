"""A checkpoint counts once it is sealed: all processes have written, and a manifest lists each file's size."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.files import FORMAT_VERSION, read_versioned, remove, sync_tree, write_json
from recipes.run.folder import RunFolder, checkpoint_step
from trainers.runtime.console import notice
from trainers.runtime.processes import on_main_process, wait_for_all

MANIFEST = "checkpoint.json"
_NOT_NEEDED = ("training_args.bin", "README.md", MANIFEST)


class CheckpointKeeper(TrainerCallback):
    """Seals each checkpoint, and only then removes older ones. It takes rotation over from the trainer."""

    def __init__(self, folder: RunFolder, limit: int | None, describe: Callable[[], dict[str, Any]]) -> None:
        self.folder, self.limit, self.describe = folder, limit, describe
        self.sealed_step = 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        args.save_total_limit = None
        is_here = (self.folder.path / f"checkpoint-{state.global_step}" / MANIFEST).is_file()
        self.sealed_step = state.global_step if is_here else 0
        state.compute_steps(args, state.max_steps)  # a resumed state has the earlier attempt's intervals

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Never write over a sealed checkpoint, and always end on one, so that the run can be lengthened.
        is_last = state.global_step >= state.max_steps and args.save_strategy != "no"
        control.should_save = (control.should_save or is_last) and self.sealed_step != state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        wait_for_all()  # until every process has written its part
        details = self.describe()
        on_main_process(lambda: self._seal(state, details))
        self.sealed_step = state.global_step

    def _seal(self, state: TrainerState, details: dict[str, Any]) -> None:
        path = self.folder.path / f"checkpoint-{state.global_step}"
        sync_tree(path)
        files = [file for file in path.rglob("*") if file.is_file() and file.name not in _NOT_NEEDED]
        sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in sorted(files)}
        write_json(
            path / MANIFEST, {"format_version": FORMAT_VERSION, "step": state.global_step, "files": sizes, **details}
        )
        if not self.limit or self.limit < 0:
            return
        best = Path(state.best_model_checkpoint or "").name
        older = [other for other in self.folder.checkpoints() if checkpoint_step(other) < state.global_step]
        older = [other for other in older if (other / MANIFEST).exists()]  # a stock Trainer's stay
        spare = [other for other in older if other.name != best]
        for other in spare[: max(0, len(older) + 1 - self.limit)]:
            remove(self.folder.staging)
            remove(other.replace(self.folder.staging))  # moved first, so that a kill leaves no half of it


class FindBestCheckpoint(TrainerCallback):
    """The state names the best checkpoint by a path, which moving the run folder leaves pointing nowhere."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.best_global_step:
            best = Path(args.output_dir, f"checkpoint-{state.best_global_step}")
            if best.is_dir():
                state.best_model_checkpoint = str(best)
            else:
                notice(f"the best checkpoint so far, {best.name}, is not here; the best is chosen among later ones")
                state.best_metric = state.best_global_step = None


def manifest(checkpoint: Path) -> dict[str, Any] | None:
    try:
        return read_versioned(checkpoint / MANIFEST)
    except (OSError, json.JSONDecodeError, UnicodeError):
        return None


def checkpoint_problem(checkpoint: Path, may_be_stock: bool) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    if (listing := manifest(checkpoint)) is None:
        is_stock = may_be_stock and not (checkpoint / MANIFEST).exists()
        return _stock_problem(checkpoint) if is_stock else f"it was never finished ({MANIFEST} is missing or cut short)"
    for name, size in listing["files"].items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if (checkpoint / name).stat().st_size != size:
            return f"{name} is cut short or changed"
    return None


def _stock_problem(checkpoint: Path) -> str | None:
    """Trainer writes no manifest, so each file that resuming needs must be there and must open."""
    needed = {
        "trainer_state.json": "trainer_state.json",
        "the weights file": "*model*",
        "rng_state.pth": "rng_state*.pth",
    }
    if not any(checkpoint.glob("global_step*")):  # where DeepSpeed keeps both
        needed |= {"optimizer.pt": "optimizer*", "scheduler.pt": "scheduler.pt"}
    for name, pattern in needed.items():
        if not any(checkpoint.glob(pattern)):
            return f"{name} is missing"
    for file in sorted(checkpoint.iterdir()):
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "pt")
            elif file.suffix in (".pt", ".pth", ".bin"):
                zipfile.ZipFile(file).close()
            elif file.suffix == ".json":
                content = json.loads(file.read_bytes())
                for shard in content["weight_map"].values() if file.name.endswith(".index.json") else ():
                    if not (checkpoint / shard).is_file():
                        return f"{shard} is missing"
        except (SafetensorError, zipfile.BadZipFile, ValueError):
            return f"{file.name} is cut short"
    return None
