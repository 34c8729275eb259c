"""What a run reads, which it must never touch, and the files that grow in its folder as it goes."""

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from callbacks.samples import SAMPLES_FILE, SamplesCallback
from recipes.core.job import Job
from recipes.run.folder import CHECKPOINT_FILES, COMPLETIONS, GROWING_FILES, MERGED, RunFolder
from recipes.storage.written import WrittenFiles
from trainers.runtime.errors import Refusal

_SAVED_FILES = (*CHECKPOINT_FILES, "data_report.json", "train_results.json", "eval_results.json", "all_results.json")


def folder_of(job: Job) -> RunFolder:
    settings = job.settings
    named = [value for name, value in settings.given.items() if isinstance(value, str) and name != "dump_tokens"]
    inputs = [*job.data.files, *filter(_is_file, named)]
    if settings.config_file:
        folder, config = RunFolder(settings.training.output_dir), Path(settings.config_file).expanduser().resolve()
        # The settings that a run wrote are the run's to bring up to date, in the same file.
        is_unrecorded = settings.saved_settings and not folder.files.names()
        is_runs_own = config == folder.settings_file().resolve() and (is_unrecorded or folder.files.is_own(config.name))
        if not is_runs_own:
            inputs.append(str(config))
        elif config.name != "run.yaml":
            inputs.append(str(folder.path / "run.yaml"))
    return RunFolder(settings.training.output_dir, inputs)


def refuse_replacing_inputs(folder: RunFolder, job: Job, checkpoint: str | None) -> None:
    """Where neither the input nor the run's own file can give way."""
    root = folder.path.resolve()
    models = [job.models.source, *job.frozen_sources.values()]
    names = [name for model in models for name in (model.name, model.base)]
    for source in map(Path, filter(None, [*names, job.settings.loading.tokenizer_name, checkpoint])):
        if source.is_dir() and (source.resolve() == root or _is_in_a_model_folder(source.resolve(), root)):
            raise Refusal(f"This run starts from {source}, which it would replace. Choose another --output_dir.")
    # A template that is given is also the one that is saved.
    for file in folder.files.inputs - {root / "chat_template.jinja"}:
        is_saved_name = file.parent == root and any(fnmatch(file.name, pattern) for pattern in _SAVED_FILES)
        if is_saved_name or (_is_in_a_model_folder(file, root) and file.name != "chat_template.jinja"):
            raise Refusal(f"The input {file} lies where this run saves. Move it, or choose another --output_dir.")


class GrowingFiles(TrainerCallback):
    """Records the logs, samples and caches that a trainer and its callbacks write in place."""

    def __init__(self, files: WrittenFiles, trainer: Trainer) -> None:
        self.files = files
        self._not_ours: set[str] = set()
        self._adds_completions = getattr(trainer.args, "log_completions", False)
        self._adds_samples = any(isinstance(other, SamplesCallback) for other in trainer.callback_handler.callbacks)
        if self._adds_samples and files.is_input(SAMPLES_FILE):
            raise Refusal(
                f"--generate_during_eval would add to the data in {files.folder / SAMPLES_FILE}. Move that file, or "
                "choose another --output_dir."
            )

    def begin(self) -> None:
        if self._adds_samples and not self.files.is_own(SAMPLES_FILE):
            self.files.make_room(SAMPLES_FILE)
        if self._adds_completions:
            tables = (name for name in self._present() if fnmatch(name, COMPLETIONS))
            self.files.make_room(*(name for name in tables if not self.files.is_own(name)))
        self.files.discard(*(name for name in self._present() if _is_cache(name) and not self.files.is_own(name)))
        self._not_ours = {name for name in self._present() if not self.files.is_own(name)}

    def record(self) -> None:
        self.files.record(*(name for name in self._present() if name not in self._not_ours))

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            self.record()

    on_train_begin = on_save = on_evaluate

    def _present(self) -> list[str]:
        paths = (path for pattern in GROWING_FILES for path in self.files.folder.glob(pattern))
        return [path.relative_to(self.files.folder).as_posix() for path in paths]


def _is_cache(name: str) -> bool:
    return name.endswith(".safetensors")


def _is_in_a_model_folder(path: Path, root: Path) -> bool:
    first = path.relative_to(root).parts[:1] if path.is_relative_to(root) else ()
    return any(name == MERGED or re.fullmatch(r"checkpoint-\d+", name) for name in first)


def _is_file(text: str) -> bool:
    try:
        return Path(text).expanduser().is_file()
    except (OSError, RuntimeError):  # any text, such as a template
        return False
