"""Store which rows a run is evaluated on, so that `recipes evaluate RUN` needs no data flags.

They are in .recipes/eval_data.json, which is never pushed, merged or exported, since it names the user's files:

    {"settings": {"dataset_name": "/data/tickets.csv", "eval_fraction": 0.1}, "digests": [DIGEST_OF_EACH_FILE, ...],
     "held_out_rows": [HASH_OF_A_ROWS_COLUMNS, ...], "started_from": {"name": "Qwen/Qwen3-0.6B", "revision": "c189..."}}

`held_out_rows` is null if the run had separate eval data.
"""

import glob
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from recipes.compat.folders import stored_data_report
from recipes.config.arguments import DataArguments, size_to_hold_out
from recipes.config.settings import Settings
from recipes.config.values import FROM_PYTHON, instantiate
from recipes.data.load import Data
from recipes.data.read.sources import Source
from recipes.data.source_settings import find_eval_sources, find_train_sources
from recipes.storage.written import WrittenFiles
from recipes.task.held_out_rows import TrainedRun, row_hash
from recipes.task.run_map import map_remedy, stored_map_name
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION, read_versioned, write_json

# The settings that say where the eval rows are, and how their files are read.
_LOCATING_SETTINGS = (
    "dataset_name", "dataset_config", "dataset_train_split", "datasets", "dataset_mixture", "eval_dataset_name",
    "eval_dataset_config", "dataset_eval_split", "eval_fraction", "eval_rows", "eval_fold", "max_eval_samples",
    "sample_rows", "streaming", "encoding", "txt_rows", "table_quotes", "skip_bad_rows", "max_dropped_fraction",
    "fetch_image_urls", "image_dir", "column_names",
)  # fmt: skip
# In these settings, and in a mixture's parts, a text under one of these keys may be a local path.
_KEYS_OF_PATHS = ("dataset_name", "eval_dataset_name", "image_dir", "path", "id", "data_files")


@dataclass(frozen=True)
class EvalData:
    """Where a run's eval rows are."""

    settings: dict[str, Any]  # the data settings that lead to them
    digests: list[str] | None  # of the files that they are read from. None if an earlier release stored none.
    held_out_rows: list[str] | None  # None if they are not held out of the train data, or are not listed.
    started_from: dict[str, Any] | None  # the model before training. None if that had random weights.
    # For a run of an earlier release, the number of eval rows that it read. Only that can show a change in its data.
    row_count: int | None = None
    map: str | None = None  # The run's --map is not among the settings, since only the user's own flag may run code.
    mapped_digests: list[str | None] | None = None  # of the rows that this function returned

    def check_map(self, run: TrainedRun, given_map: str | None) -> None:
        """Raise `Refusal` unless --map is given exactly if the run had one, and returns the rows that it did then."""
        if self.map and not given_map:
            raise Refusal(f"The rows of the run in {run.folder} were converted by a function. {map_remedy(self.map)}")
        if not given_map:
            return
        digests = [source.mapped_rows_digest for source in _eval_sources({**self.settings, "map": given_map})]
        if digests != self.mapped_digests:
            as_then = f"Pass --map {shlex.quote(self.map)} as it was then" if self.map else "Remove --map"
            raise Refusal(
                f"This --map gives other rows than the run in {run.folder} had, so its eval rows can't be found. "
                f"{as_then}, or name the data to evaluate on with --dataset_name."
            )

    def check_unchanged(self, run: TrainedRun) -> None:
        """Raise `Refusal` if the data is gone or has changed, since the rows would not be the run's own."""
        remedy = "To evaluate on other data, name it with --dataset_name."
        if FROM_PYTHON in (self.settings.get("dataset_name"), self.settings.get("eval_dataset_name")):
            raise Refusal(
                f"The rows of the run in {run.folder} were passed from Python, and are not saved with it. Pass the "
                "same rows as dataset_name. Those that it was trained on are then left out."
            )
        try:
            files, digests = _files_and_digests(self.settings)
        except Refusal as error:
            raise Refusal(f"The data of the run in {run.folder} can't be opened any more. {error} {remedy}") from None
        if self.digests not in (None, digests):
            raise changed_data_refusal(files, run)


def changed_data_refusal(files: list[str], run: TrainedRun) -> Refusal:
    return Refusal(
        f"{', '.join(files)} has changed since the run in {run.folder} was trained, so its eval rows can't be found. "
        "Restore the data. Or name the data to evaluate on with --dataset_name, and the rows that the model was "
        "trained on are left out."
    )


def store_eval_data(run_folder: Path, settings: Settings, source: ModelSource, data: Data) -> None:
    """Record in a run's folder which rows it holds out or is evaluated on. Remove that record if there are none."""
    path = _eval_data_file(run_folder)
    rows = data.eval_rows
    if rows is None:
        path.unlink(missing_ok=True)
        return

    held_out_rows = None
    if rows.split and rows.can_read_in_advance:
        held_out_rows = sorted({row_hash(example) for example in rows.split.held_out_examples()})
    started_from = None if settings.loading.from_scratch else {"name": source.name, "revision": source.commit()}
    record = EvalData(_locating_settings(vars(settings.data)), rows.file_digests(), held_out_rows, started_from)
    if settings.data.map:
        mapped_digests = [source.mapped_rows_digest for source in rows.sources]
        record = replace(record, map=stored_map_name(settings.data.map), mapped_digests=mapped_digests)
    path.parent.mkdir(exist_ok=True)
    write_json(path, {"format_version": FORMAT_VERSION} | asdict(record))


def find_eval_data(run: TrainedRun) -> EvalData | None:
    """Return where a run's eval rows are, or None if it had none."""
    if run.folder is None:
        return None
    with suppress(OSError, ValueError, TypeError):
        stored = instantiate(EvalData, read_versioned(_eval_data_file(run.folder)))
        # The folder may be someone else's, and must not be able to set a flag that runs code.
        settings = {name: value for name, value in dict(stored.settings).items() if name in _LOCATING_SETTINGS}
        return replace(stored, settings=settings)

    # An earlier release wrote no such file. Its run.yaml names the data, from the folder that it was started in.
    eval_report = stored_data_report(run.folder).get("eval")
    if not (eval_report or size_to_hold_out(run.settings)):
        return None
    settings = run.settings.get("defaults", {}) | run.settings
    return EvalData(
        settings=_locating_settings(settings),
        digests=None,
        held_out_rows=None,
        started_from=starting_model_in_settings(run),
        row_count=eval_report["rows_read"] if eval_report else None,
    )


def starting_model_in_settings(run: TrainedRun) -> dict[str, Any] | None:
    """Return the name and revision of the model that a run's run.yaml starts from, or None if it had random weights."""
    settings = run.settings.get("defaults", {}) | run.settings
    if settings.get("from_scratch"):
        return None
    return {"name": settings.get("model_name_or_path"), "revision": settings.get("model_revision")}


def _eval_data_file(run_folder: Path) -> Path:
    return WrittenFiles(run_folder).private / "eval_data.json"


def _locating_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that lead to the eval rows, with absolute paths."""
    chosen = {name: settings[name] for name in _LOCATING_SETTINGS if settings.get(name) is not None}
    if chosen.get("eval_dataset_name"):  # The train data isn't needed then, and may be removed.
        if chosen.get("eval_dataset_name") == chosen.get("dataset_name") or not chosen.get("dataset_name"):
            chosen.setdefault("eval_dataset_config", chosen.get("dataset_config"))
        for name in ("dataset_name", "dataset_config", "datasets", "dataset_mixture"):
            chosen.pop(name, None)
    return _with_absolute_paths(chosen, is_path=False)


def _with_absolute_paths(value: Any, is_path: bool) -> Any:
    """Return a setting's value with each name of local data made absolute. A hub id stays as it is."""
    if isinstance(value, dict):
        return {key: _with_absolute_paths(item, is_path or key in _KEYS_OF_PATHS) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(item, is_path) for item in value]
    if not (is_path and isinstance(value, str)):
        return value
    path = os.path.expanduser(value)
    if os.path.exists(path):
        return os.path.abspath(path)
    if glob.has_magic(path):
        return os.path.join(glob.escape(os.getcwd()), path)
    return str(value)  # Rows from Python are stored by their name alone.


def _eval_sources(settings: Mapping[str, Any]) -> list[Source]:
    """Return the sources that the eval rows are read from now."""
    args = instantiate(DataArguments, settings)
    sources = find_train_sources(args)
    return sources if size_to_hold_out(settings) else find_eval_sources(args, sources, finds_eval_split=True)


def _files_and_digests(settings: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the names and the digests of the files that the eval rows are read from now."""
    sources = _eval_sources(settings)
    files = [file for source in sources for file in source.labels()]
    digests = [digest for source in sources for digest in source.file_digests()]
    return files or [str(settings.get("dataset_name"))], digests
