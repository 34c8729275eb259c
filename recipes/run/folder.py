"""The run folder: who holds it, what a run wrote there, and how far that run got."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from callbacks.checkpoints import MANIFEST, checkpoint_step, checkpoints_in
from recipes import __version__
from recipes.compat.folders import current_state, upgrade
from recipes.storage.files import FINGERPRINTS_FILE, LOCK_FILE, RECORD_FILE, STATE_FILE, locked, scratch
from recipes.storage.written import WrittenFiles, beside_input, settings_file
from trainers.models.source import KEPT_BASE, quick_digest
from trainers.models.towers import PROCESSOR_FILES
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION, write_json
from trainers.runtime.processes import on_main_process

MERGED = "merged"
COMPLETIONS = "completions/completions_*.parquet"  # of --log_completions
GROWING_FILES = ("samples.jsonl", "reference_log_probs/*.safetensors", "runs/*/events.out.tfevents.*", COMPLETIONS)
_SIDE_OUTPUTS = (
    "run.yaml",
    beside_input("run.yaml"),
    "data_report.json",
    *(n.partition("/")[0] for n in GROWING_FILES),
)
# A loader would read these together with a new model in the same folder.
MODEL_FILES = (
    "config.json", "adapter_config.json", "model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors",
    "model.safetensors.index.json", "chat_template.jinja", "generation_config.json", "tokenizer.json",
    "tokenizer_config.json",
)  # fmt: skip
# What the trainers, PEFT, FSDP and DeepSpeed put into a checkpoint, with their temporary files.
CHECKPOINT_FILES = (
    *MODEL_FILES, *PROCESSOR_FILES, MANIFEST, "README.md", "recipe.json", "trainer_state.json", "training_args.bin",
    "optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "pytorch_model_fsdp*.bin",
    "*.distcp", ".metadata*", "*_states.pt", "latest", "zero_to_*.py", "entropy_ctrl_state.json", "rollouts_*.pt",
    FINGERPRINTS_FILE, "latest.tmp.*", ".tmp*", ".*.partial",
)  # fmt: skip
_WOULD_BE_REPLACED = ("config.json", "adapter_config.json", "tokenizer_config.json", "README.md", "*.safetensors")


@dataclass(frozen=True)
class RunState:
    identity: dict[str, Any]  # see identity.py
    steps: int
    origin: dict[str, Any] = field(default_factory=dict)  # the fields of its `Origin`
    finished: bool = False
    resumed_from: str | None = None
    results: list[str] = field(default_factory=list)  # the files of the final save
    hub: dict[str, Any] = field(default_factory=dict)  # where the result is to go
    pushed_to: list[Any] | None = None
    trackers: dict[str, str] = field(default_factory=dict)  # the ids of its run in them
    slurm_job: str | None = None  # the last that trained it
    release: str = __version__  # the last that trained it
    data_digest: str | None = None  # of the files that its train rows are made from
    split_key: str | None = None  # a digest of the data and the share that it last held rows out by
    format_version: int = FORMAT_VERSION


class RunFolder:
    def __init__(self, path: str | Path, inputs: Iterable[str] = ()) -> None:
        self.path = Path(path).expanduser()
        self.files = WrittenFiles(self.path, inputs)
        self.staging, self.upload = self.files.private / "staging", self.files.private / "upload"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder's lock."""
        is_new, is_held = not self.path.exists(), False

        def claim() -> None:
            nonlocal is_held
            stack.enter_context(locked(self.path / LOCK_FILE, self.path))
            is_held = True
            for left_by_a_kill in (self.staging, self.upload):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)

        with ExitStack() as stack:
            on_main_process(claim)
            try:
                yield
            finally:
                if is_held and is_new and set(os.listdir(self.path)) <= {LOCK_FILE, self.files.private.name}:
                    shutil.rmtree(self.path, ignore_errors=True)  # refused before anything was written

    def upgrade(self) -> None:
        """Call it with the lock held, once the command is sure to go on."""
        upgrade(self.path, holds_lock=True)

    def state(self) -> RunState | None:
        path = self.path / STATE_FILE
        try:
            return RunState(**current_state(self.path)) if path.is_file() else None
        except (json.JSONDecodeError, TypeError) as error:
            raise Refusal(
                f"{path} is damaged, or not ours. Move it away; a run resumes from its checkpoints."
            ) from error

    def write_state(self, state: RunState) -> None:
        write_json(self.path / STATE_FILE, asdict(state))

    def update_state(self, **changes: Any) -> None:
        state = self.state()
        if state:
            self.write_state(replace(state, **changes))

    def checkpoints(self) -> list[Path]:
        """Oldest first. A folder that has such a name and only other files is none."""
        return list(filter(_has_checkpoint_files, checkpoints_in(self.path)))

    def own_checkpoints(self) -> list[Path]:
        """Those on record, whole or half removed. Oldest first."""
        names = [name for name in self.files.subfolders() if re.fullmatch(r"checkpoint-\d+", name)]
        return sorted((self.path / name for name in names), key=checkpoint_step)

    def settings_file(self) -> Path:
        return settings_file(self.path)

    def foreign_files(self) -> list[Path]:
        """The files that a run would replace, in a folder that no run wrote."""
        return [path for pattern in _WOULD_BE_REPLACED for path in self.path.glob(pattern)]

    def clear(self) -> None:
        """Make way for a new run. A checkpoint that isn't ours would be taken for that run's, so it moves aside."""
        self.update_state(finished=False)
        state = self.state()
        checkpoints = [path.name for path in self.own_checkpoints()]
        self.files.discard(*checkpoints, *(state.results if state else ()), MERGED, *_SIDE_OUTPUTS)
        self.files.set_aside(path.name for path in self.checkpoints())

    def keep_base(self, base: Path | None) -> None:
        """Link the files of an adapter's base that lies in another run, which may rotate it away or train it on."""
        kept = self.path / KEPT_BASE
        if base and kept.is_dir() and quick_digest(kept) == quick_digest(base):
            return
        shutil.rmtree(kept, ignore_errors=True)
        if not (base and any((up / STATE_FILE).is_file() for up in (base, *base.parents[:2]))):
            return
        with scratch(self.staging):
            for file in filter(Path.is_file, base.iterdir()):
                if any(
                    fnmatch(file.name, pattern) for pattern in (*MODEL_FILES, *PROCESSOR_FILES, RECORD_FILE, "*.py")
                ):
                    try:
                        os.link(file, self.staging / file.name)
                    except OSError:  # another file system
                        shutil.copyfile(file, self.staging / file.name)
            (self.staging / "origin").write_text(str(base))
            self.staging.rename(kept)

    def adopt_staged(self, state: RunState) -> None:
        """Move a whole result into place. The run counts as finished only once all of it is there."""
        staged = sorted(os.listdir(self.staging))
        stale = set(state.results) - {*staged, MERGED}  # an adapter may have been trained on the merged model
        self.update_state(finished=False, pushed_to=None, results=[*staged, *stale])
        self.files.discard(*stale)
        self.adopt_model()
        self.update_state(finished=True, results=staged)

    def adopt_model(self, subfolder: str = "") -> None:
        """From the staging folder. No file of another model stays beside it."""
        staged = {
            (subfolder / path.relative_to(self.staging)).as_posix(): path
            for path in sorted(self.staging.rglob("*"))
            if path.is_file()
        }
        present = (path for pattern in MODEL_FILES for path in (self.path / subfolder).glob(pattern))
        self.files.make_room(*{path.relative_to(self.path).as_posix() for path in present} - staged.keys())
        self.files.move_in(staged)
        shutil.rmtree(self.staging)


def _has_checkpoint_files(folder: Path) -> bool:
    names = [path.name for path in folder.rglob("*") if path.name != "README.md"]
    return any(fnmatch(name, pattern) for name in names for pattern in (*CHECKPOINT_FILES, "*model*.bin"))
