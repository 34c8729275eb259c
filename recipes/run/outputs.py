"""Keep a run's inputs and outputs apart: never replace a file that it reads, and record the logs that it writes."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from callbacks.samples import SAMPLES_FILE, SamplesCallback
from recipes.core.job import Job
from recipes.run.folder import (
    CHECKPOINT_FILES,
    COMPLETION_TABLES,
    GROWING_FILES,
    MERGED_FOLDER,
    RunFolder,
    is_checkpoint_name,
    matches_any,
)
from recipes.storage.written import WrittenFiles
from trainers.runtime.errors import Refusal

# The files that a run may save directly in its folder, under names that can't be changed.
_SAVED_FILES = (*CHECKPOINT_FILES, "data_report.json", "train_results.json", "eval_results.json", "all_results.json")
_CHAT_TEMPLATE_FILE = "chat_template.jinja"


def run_folder_of(job: Job) -> RunFolder:
    """Return the job's output folder, set up to protect the data files and any other file that a setting names."""
    settings = job.settings
    inputs = list(job.data.files)
    for name, value in settings.given.items():
        is_output = name == "dump_tokens"
        if isinstance(value, str) and not is_output and _is_existing_file(value):
            inputs.append(value)
    if settings.config_file:
        inputs += _config_files_to_protect(job, Path(settings.config_file).expanduser().resolve())
    return RunFolder(settings.training.output_dir, inputs)


def refuse_replacing_inputs(folder: RunFolder, job: Job, checkpoint: str | None) -> None:
    """Refuse a job that would save over a model, tokenizer or file that it reads.

    `checkpoint` is one more folder to protect: the one to resume from, when the output folder is to be overwritten.
    """
    root = folder.path.resolve()
    for source in _model_folders_read(job, checkpoint):
        if source.resolve() == root or _is_in_model_subfolder(source.resolve(), root):
            raise Refusal(
                f"This run starts from {source}, and saving its result would replace that model. Choose another "
                "--output_dir."
            )

    for file in folder.files.inputs:
        if file.name == _CHAT_TEMPLATE_FILE:  # A template that the user gives is also the one that is saved.
            continue
        has_name_of_result = file.parent == root and matches_any(file.name, _SAVED_FILES)
        if has_name_of_result or _is_in_model_subfolder(file, root):
            raise Refusal(
                f"The input file {file} is in a place where this run saves its own files. Move it, or choose another "
                "--output_dir."
            )


class GrowingFiles(TrainerCallback):
    """Records as the run's own the logs, samples and caches that the trainer and its callbacks write directly.

    A later command may remove or replace only files that are recorded, and unchanged since then.
    """

    def __init__(self, files: WrittenFiles, trainer: Trainer) -> None:
        """Note which files the trainer will write. Refuse to append samples to a file that the run reads."""
        self.files = files
        self._written_by_others: set[str] = set()
        self._writes_completions = getattr(trainer.args, "log_completions", False)
        callbacks = trainer.callback_handler.callbacks
        self._writes_samples = any(isinstance(callback, SamplesCallback) for callback in callbacks)
        if self._writes_samples and files.is_input(SAMPLES_FILE):
            raise Refusal(
                f"--generate_during_eval would append its samples to {files.folder / SAMPLES_FILE}, which this run "
                "reads as data. Move that file, or choose another --output_dir."
            )

    def begin(self) -> None:
        """Move aside any file that the run would write to but doesn't own, and note which files belong to others."""
        if self._writes_samples and not self.files.is_own(SAMPLES_FILE):
            self.files.make_room(SAMPLES_FILE)
        if self._writes_completions:
            tables = [name for name in self._present_names() if fnmatch(name, COMPLETION_TABLES)]
            self.files.make_room(*self._not_own(tables))
        # A cache of the reference's log-probabilities can't be trusted if it has changed since it was recorded.
        caches = [name for name in self._present_names() if name.endswith(".safetensors")]
        self.files.discard(*self._not_own(caches))
        self._written_by_others = set(self._not_own(self._present_names()))

    def record(self) -> None:
        """Record the current content of the run's logs, samples and caches as written by the run."""
        own_names = [name for name in self._present_names() if name not in self._written_by_others]
        self.files.record(*own_names)

    def _record_on_main_process(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.is_world_process_zero:
            self.record()

    on_train_begin = _record_on_main_process
    on_evaluate = _record_on_main_process
    on_save = _record_on_main_process

    def _present_names(self) -> list[str]:
        """Return the logs, samples and caches that are in the run's folder, as paths relative to it."""
        folder = self.files.folder
        return [path.relative_to(folder).as_posix() for pattern in GROWING_FILES for path in folder.glob(pattern)]

    def _not_own(self, names: list[str]) -> list[str]:
        """Return those of the files that the run didn't write, or that have changed since it recorded them."""
        return [name for name in names if not self.files.is_own(name)]


def _config_files_to_protect(job: Job, config_file: Path) -> list[str]:
    """Return the config files that the run must not replace, given the absolute path of its --config.

    A config that the user wrote is protected. The settings file that the run itself wrote is not, because the run
    brings that up to date.
    """
    folder = RunFolder(job.settings.training.output_dir)
    resumes_without_record = bool(job.settings.saved_settings) and not folder.files.names()
    is_settings_file = config_file == folder.settings_file().resolve()
    was_written_by_run = is_settings_file and (resumes_without_record or folder.files.is_own(config_file.name))
    if not was_written_by_run:
        return [str(config_file)]
    if config_file.name != "run.yaml":  # The run wrote run.used.yaml because run.yaml is the user's.
        return [str(folder.path / "run.yaml")]
    return []


def _model_folders_read(job: Job, checkpoint: str | None) -> list[Path]:
    """Return the local folders of the job's models, their base models and its tokenizer, and `checkpoint` if given."""
    names: list[str | None] = []
    for source in (job.models.source, *job.frozen_sources.values()):
        names += [source.name, source.base]
    names += [job.settings.loading.tokenizer_name, checkpoint]
    return [Path(name) for name in names if name and Path(name).is_dir()]


def _is_in_model_subfolder(path: Path, run_folder: Path) -> bool:
    """Return whether `path` is, or lies inside, a checkpoint or the merged model of `run_folder`."""
    if path == run_folder or not path.is_relative_to(run_folder):
        return False
    subfolder = path.relative_to(run_folder).parts[0]
    return subfolder == MERGED_FOLDER or is_checkpoint_name(subfolder)


def _is_existing_file(text: str) -> bool:
    try:
        return Path(text).expanduser().is_file()
    except (OSError, RuntimeError):  # A setting may hold any text, such as a template that is too long for a path.
        return False
