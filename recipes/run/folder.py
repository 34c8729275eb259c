"""`RunFolder`: a run's --output_dir, with its lock, its checkpoints and its run_state.json.

    folder = RunFolder("outputs/sft")
    with folder.claimed():      # No other command can use the folder meanwhile.
        state = folder.state()  # how far the run got, or None for a new folder

Files are written and removed through `folder.files`, which never destroys a file that the run didn't write.
"""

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
from recipes.storage.written import WrittenFiles, name_beside_input, settings_file
from trainers.models.source import KEPT_BASE_FOLDER, quick_digest
from trainers.models.towers import PROCESSOR_FILES
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION, write_json
from trainers.runtime.processes import on_main_process

MERGED_FOLDER = "merged"  # the subfolder that --merge_adapter writes
COMPLETION_TABLES = "completions/completions_*.parquet"  # what TRL writes for --log_completions
# The logs, samples and caches that the trainer and its callbacks add to during training.
GROWING_FILES = (
    "samples.jsonl",
    "reference_log_probs/*.safetensors",
    "runs/*/events.out.tfevents.*",
    COMPLETION_TABLES,
)
# The files and subfolders that a run writes besides its checkpoints and its result.
_SIDE_OUTPUTS = (
    "run.yaml",
    name_beside_input("run.yaml"),
    "data_report.json",
    *(pattern.partition("/")[0] for pattern in GROWING_FILES),
)
# If an earlier model left one of these files in a folder, `from_pretrained` would read it along with a new model.
MODEL_FILES = (
    "config.json", "adapter_config.json", "model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors",
    "model.safetensors.index.json", "chat_template.jinja", "generation_config.json", "tokenizer.json",
    "tokenizer_config.json",
)  # fmt: skip
# The files that the trainers, PEFT, FSDP and DeepSpeed put into a checkpoint, including their temporary files.
CHECKPOINT_FILES = (
    *MODEL_FILES, *PROCESSOR_FILES, MANIFEST, "README.md", "recipe.json", "trainer_state.json", "training_args.bin",
    "optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "pytorch_model_fsdp*.bin",
    "*.distcp", ".metadata*", "*_states.pt", "latest", "zero_to_*.py", "entropy_ctrl_state.json", "rollouts_*.pt",
    FINGERPRINTS_FILE, "latest.tmp.*", ".tmp*", ".*.partial",
)  # fmt: skip
_WOULD_BE_REPLACED = ("config.json", "adapter_config.json", "tokenizer_config.json", "README.md", "*.safetensors")


@dataclass(frozen=True)
class RunState:
    """The content of run_state.json: which run a folder holds, and how far it got. The field names are stored."""

    identity: dict[str, Any]  # everything that decides the run's weights; see identity.py
    steps: int  # the number of optimizer steps in the whole run
    origin: dict[str, Any] = field(default_factory=dict)  # the fields of the run's `Origin`
    finished: bool = False  # Training has ended, and the complete result is in the folder.
    resumed_from: str | None = None  # the checkpoint that the user named, or another program's that was found
    results: list[str] = field(default_factory=list)  # the names of the files that were saved after training
    hub: dict[str, Any] = field(default_factory=dict)  # the repository to push the result to, and how to push it
    pushed_to: list[Any] | None = None  # [repository, revision], once the result has been pushed
    trackers: dict[str, str] = field(default_factory=dict)  # the run's id in each experiment tracker
    slurm_job: str | None = None  # the id of the last Slurm job that trained the run
    release: str = __version__  # the last release that trained the run
    data_digest: str | None = None  # a digest of the files that the train rows are made from
    split_key: str | None = None  # a digest of the data and the share by which rows were last held out
    headline: dict[str, Any] | None = None  # the names of its main score and its curves; see headline.py
    format_version: int = FORMAT_VERSION


class RunFolder:
    """The output folder of a run. `inputs` are files that the run reads, which it therefore never moves or replaces."""

    def __init__(self, path: str | Path, inputs: Iterable[str] = ()) -> None:
        self.path = Path(path).expanduser()
        self.files = WrittenFiles(self.path, inputs)
        self.staging = self.files.private / "staging"  # A model is written here before it is moved into place.
        self.upload = self.files.private / "upload"  # The files for a push are prepared here.

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for this block. If the folder is new and nothing is written to it, remove it afterwards."""
        is_new = not self.path.exists()
        holds_lock = False  # It becomes true on the main process only.

        def take_lock() -> None:
            nonlocal holds_lock
            stack.enter_context(locked(self.path / LOCK_FILE, self.path))
            holds_lock = True
            # A command that was killed may have left these behind.
            shutil.rmtree(self.staging, ignore_errors=True)
            shutil.rmtree(self.upload, ignore_errors=True)

        with ExitStack() as stack:
            on_main_process(take_lock)
            try:
                yield
            finally:
                if holds_lock and is_new and self._has_no_outputs():  # The command was refused.
                    shutil.rmtree(self.path, ignore_errors=True)

    def _has_no_outputs(self) -> bool:
        """Return whether the folder holds nothing but the lock file and this package's private folder."""
        return set(os.listdir(self.path)) <= {LOCK_FILE, self.files.private.name}

    def upgrade(self) -> None:
        """Convert an older release's files to the current format.

        Call this with the lock held, and only once the command has been accepted.
        """
        upgrade(self.path, holds_lock=True)

    def state(self) -> RunState | None:
        """Read run_state.json, or return None if the folder has none."""
        path = self.path / STATE_FILE
        if not path.is_file():
            return None
        try:
            return RunState(**current_state(self.path))
        except (json.JSONDecodeError, TypeError) as error:
            raise Refusal(
                f"{path} is damaged, or was written by another program. Move it out of the folder. A run can resume "
                "from its checkpoints without it."
            ) from error

    def write_state(self, state: RunState) -> None:
        write_json(self.path / STATE_FILE, asdict(state))

    def update_state(self, **changes: Any) -> None:
        """Change these fields in run_state.json. Do nothing if the folder has no such file."""
        state = self.state()
        if state:
            self.write_state(replace(state, **changes))

    def checkpoints(self) -> list[Path]:
        """Return the subfolders checkpoint-N that hold any of a checkpoint's files, valid or not, oldest first."""
        return [path for path in checkpoints_in(self.path) if _has_checkpoint_files(path)]

    def own_checkpoints(self) -> list[Path]:
        """Return the checkpoints that are recorded as written by this run, even if half removed, oldest first."""
        names = [name for name in self.files.subfolders() if is_checkpoint_name(name)]
        return sorted((self.path / name for name in names), key=checkpoint_step)

    def settings_file(self) -> Path:
        """Return the path of the run's stored settings: run.yaml, or run.used.yaml if run.yaml is the user's own."""
        return settings_file(self.path)

    def files_a_run_would_replace(self) -> list[Path]:
        """Return the model files and README.md that a run would replace. Call this for a folder that no run wrote."""
        return [path for pattern in _WOULD_BE_REPLACED for path in self.path.glob(pattern)]

    def clear(self) -> None:
        """Remove the checkpoints, results and logs of the folder's run, to make way for a new run."""
        self.update_state(finished=False)
        state = self.state()
        results = state.results if state else []
        own_checkpoint_names = [path.name for path in self.own_checkpoints()]
        self.files.discard(*own_checkpoint_names, *results, MERGED_FOLDER, *_SIDE_OUTPUTS)
        # Any checkpoint that is left was written by someone else. The new run would take it for its own.
        self.files.set_aside(path.name for path in self.checkpoints())

    def keep_copy_of_base(self, base: Path | None) -> None:
        """Keep a copy of an adapter's base model in this folder, if the base lies in another run's folder.

        The other run may delete that checkpoint, or train its model further. For any other base, or None, an earlier
        copy is removed.
        """
        copy_of_base = self.path / KEPT_BASE_FOLDER
        if base and copy_of_base.is_dir() and quick_digest(copy_of_base) == quick_digest(base):
            return
        shutil.rmtree(copy_of_base, ignore_errors=True)
        if base is None or not _is_in_run_folder(base):
            return

        with scratch(self.staging):
            for file in base.iterdir():
                if file.is_file() and matches_any(file.name, (*MODEL_FILES, *PROCESSOR_FILES, RECORD_FILE, "*.py")):
                    _link_or_copy(file, self.staging / file.name)
            (self.staging / "origin").write_text(str(base))
            self.staging.rename(copy_of_base)

    def move_result_into_place(self, state: RunState) -> None:
        """Move the final result from the staging folder into place, and only then mark the run as finished.

        `state.results` lists the files of the run's previous result. Those that the new result lacks are removed.
        """
        staged_names = sorted(os.listdir(self.staging))
        # The merged model stays, since another adapter may have been trained on it.
        obsolete_names = set(state.results) - {*staged_names, MERGED_FOLDER}
        self.update_state(finished=False, pushed_to=None, results=[*staged_names, *obsolete_names])
        self.files.discard(*obsolete_names)
        self.move_model_into_place()
        self.update_state(finished=True, results=staged_names)

    def move_model_into_place(self, subfolder: str = "") -> None:
        """Move the staged model into the run's folder or a subfolder, and clear away any other model's files there."""
        staged_files = {}  # by their future names, relative to the run's folder
        for path in sorted(self.staging.rglob("*")):
            if path.is_file():
                name = Path(subfolder, path.relative_to(self.staging)).as_posix()
                staged_files[name] = path

        present_names: set[str] = set()
        for pattern in MODEL_FILES:
            for path in (self.path / subfolder).glob(pattern):
                present_names.add(path.relative_to(self.path).as_posix())

        names_of_other_model = present_names - staged_files.keys()
        self.files.make_room(*names_of_other_model)
        self.files.move_in(staged_files)
        shutil.rmtree(self.staging)


def is_checkpoint_name(name: str) -> bool:
    return re.fullmatch(r"checkpoint-\d+", name) is not None


def matches_any(file_name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(file_name, pattern) for pattern in patterns)


def _has_checkpoint_files(folder: Path) -> bool:
    """Return whether the folder holds any file that a checkpoint would have, other than a README.md."""
    patterns = (*CHECKPOINT_FILES, "*model*.bin")
    names = [path.name for path in folder.rglob("*") if path.name != "README.md"]
    return any(matches_any(name, patterns) for name in names)


def _is_in_run_folder(model_folder: Path) -> bool:
    """Return whether the folder is a run's output folder, or lies at most two levels inside one."""
    candidates = (model_folder, *model_folder.parents[:2])
    return any((folder / STATE_FILE).is_file() for folder in candidates)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # A hard link can't reach another file system.
        shutil.copyfile(source, target)
