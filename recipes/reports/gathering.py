"""Find what goes on a page, given the folders that the user has named.

    a run          its curves and settings, and its newest evaluation on each data set, beside that one's baseline
    an evaluation  all its models and rows, and the curves and settings of those models that are runs
    a sweep        its ranking, and all its trials as runs
    other folders  all the runs in them

All names in `Contents` are fit to be shown to others: they have no absolute paths.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from recipes.evaluation.stored import SUMMARY_FILE, Comparison, Evaluation, comparisons_in, read_evaluation
from recipes.evaluation.verdict import Finding, verdict
from recipes.reports.findings import Sweep, findings_on_runs, findings_on_sweep, have_comparable_scores, read_sweep
from recipes.reports.joining import join_comparisons
from recipes.reports.privacy import distinct_public_names, public_name
from recipes.reports.stored_runs import StoredRun, find_runs
from recipes.storage.evaluations import RememberedEvaluation, result_digest
from recipes.storage.files import STATE_FILE, run_folder_of
from trainers.runtime.errors import Refusal
from trainers.runtime.files import checksum


@dataclass
class Contents:
    runs: list[StoredRun]
    comparisons: list[Comparison]
    sweeps: list[Sweep] = field(default_factory=list)
    # The runs that the user wants ranked: those that were named, and are not a sweep's trials.
    runs_to_rank: list[StoredRun] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the page lacks, and why

    @cached_property
    def findings(self) -> list[Finding]:
        """The verdict. Its first sentence is about all that the user named, or else about the most that compares."""
        of_sweeps = [finding for sweep in self.sweeps for finding in findings_on_sweep(sweep)]
        of_evaluations = verdict(self.comparisons)
        finished = [run for run in self.runs_to_rank if run.state == "finished"]
        were_evaluated_together = bool(finished) and any(
            all(run.name in comparison.entries for run in finished)
            for comparison in self.comparisons
            if not comparison.is_regression_set
        )
        if not self.runs_to_rank or were_evaluated_together:
            return of_sweeps + of_evaluations
        if have_comparable_scores(finished):
            return of_sweeps + findings_on_runs(self.runs_to_rank) + of_evaluations
        return of_sweeps + of_evaluations + findings_on_runs(self.runs_to_rank)


class _Source(NamedTuple):
    """The stored results of one `recipes evaluate`, and which of them the report shows."""

    label: str  # It is added to a model's name if another evaluation has other results of that model.
    evaluation: Evaluation
    runs: dict[str, Path]  # the folders of those of its models that are runs, by the models' names
    # For an evaluation that was found through runs, the data sets to show for each of them. None shows everything.
    wanted: dict[str, set[str]] | None = None


def contents_of_evaluation(evaluation: Evaluation, folder: Path) -> Contents:
    """Return the contents of the report.html in an evaluation's own folder."""
    source = _Source("", evaluation, _runs_of_evaluation(evaluation, folder))
    runs = {run_folder: StoredRun.read(run_folder, name) for name, run_folder in source.runs.items()}
    return _with_public_names(runs, [source])


def gather_contents(folder_names: Sequence[str]) -> Contents:
    """Return the contents of a page about these runs, evaluations and sweeps."""
    named_runs: dict[Path, StoredRun] = {}
    sources: dict[Path, _Source] = {}
    sweeps = []
    for name in dict.fromkeys(folder_names):
        folder = Path(name).expanduser()
        if folder.name == SUMMARY_FILE and folder.is_file():
            folder = folder.parent
        is_evaluation = (folder / SUMMARY_FILE).is_file()
        if is_evaluation:
            evaluation = read_evaluation(folder)
            sources[folder.resolve()] = _Source(
                public_name(str(folder)), evaluation, _runs_of_evaluation(evaluation, folder)
            )

        runs = _runs_named_by(folder, is_evaluation)
        sweep = read_sweep(folder)
        if not (runs or is_evaluation or sweep):
            raise Refusal(f"{name} holds no run, evaluation or sweep. `recipes runs` lists your runs.")
        if sweep:
            sweeps.append(sweep)
        for run in runs:
            named_runs.setdefault(run.folder.resolve(), run)

    runs_by_folder = dict(named_runs)
    for source in sources.values():
        for name, folder in source.runs.items():
            if folder not in runs_by_folder:
                runs_by_folder[folder] = StoredRun.read(folder, name)
    runs_with_lost_rows = _add_remembered_evaluations(named_runs, sources)

    contents = _with_public_names(runs_by_folder, list(sources.values()))
    contents.sweeps = sweeps
    sweep_folders = {sweep.folder for sweep in sweeps}
    for folder, run in zip(runs_by_folder, contents.runs, strict=True):
        if folder in named_runs and folder.parent not in sweep_folders:
            contents.runs_to_rank.append(run)
        if folder in runs_with_lost_rows:
            contents.notes.append(f"An evaluation of {run.name} has been moved or deleted, so its rows are not shown.")
    for source in sources.values():
        contents.notes += _notes_on_lost_runs(source)
    return contents


def _notes_on_lost_runs(source: _Source) -> list[str]:
    """Return a sentence for each run that an evaluation measured and that can't be found, if the user named it."""
    if source.wanted is not None:
        return []
    lost_runs = source.evaluation.get("runs", {}).keys() - source.runs.keys()
    return [
        f"{public_name(name)} has been moved or trained again since it was evaluated, so its training is not shown."
        for name in sorted(lost_runs)
    ]


def _runs_named_by(folder: Path, is_evaluation: bool) -> list[StoredRun]:
    """Return the run that a folder is, or is a checkpoint of. Otherwise return the runs inside it."""
    if not folder.is_dir():
        raise Refusal(f"There is no folder {folder}. Name the folder of a run, an evaluation or a sweep.")
    if (folder / STATE_FILE).is_file():
        name = folder.resolve().name if folder == Path() else str(folder)
        return [StoredRun.read(folder, name)]
    if is_evaluation:
        return []
    run_folder = run_folder_of(folder)
    return [StoredRun.read(run_folder, str(run_folder))] if run_folder else find_runs(str(folder))


def _runs_of_evaluation(evaluation: Evaluation, folder: Path) -> dict[str, Path]:
    """Return the folders of an evaluation's runs, by model name, as far as they still hold the result it measured."""
    folders: dict[str, Path] = {}
    for name, run in evaluation.get("runs", {}).items():
        # The paths start at the folder above, if the evaluation has been set aside into a kept-N folder.
        for candidate in (start / path for start in (folder, folder / "..") for path in run["folders"]):
            if result_digest(candidate) == run["result"]:
                folders.setdefault(name, candidate.resolve())
    return folders


def _add_remembered_evaluations(runs: dict[Path, StoredRun], sources: dict[Path, _Source]) -> set[Path]:
    """Add each run's newest evaluation on each data set to `sources`. Return the runs of which one can't be found."""
    runs_with_lost_rows = set()
    for run_folder, run in runs.items():
        seen: set[tuple[str, bool]] = set()
        for remembered in reversed(run.record.evaluations):
            data_names = {score.data for score in remembered.scores if score.subject not in seen}
            seen |= {score.subject for score in remembered.scores}
            if not data_names:
                continue
            folder = _find_evaluation(run_folder, remembered)
            if folder is None:
                runs_with_lost_rows.add(run_folder)
                continue

            if folder not in sources:
                evaluation = read_evaluation(folder)
                label = f"evaluated on {remembered.date}"
                sources[folder] = _Source(label, evaluation, _runs_of_evaluation(evaluation, folder), wanted={})
            source = sources[folder]
            source.runs[remembered.model] = run_folder  # The run may have been renamed since.
            if source.wanted is not None:
                source.wanted[remembered.model] = data_names
    return runs_with_lost_rows


def _find_evaluation(run_folder: Path, remembered: RememberedEvaluation) -> Path | None:
    """Return the folder that has an evaluation now: its own, or a kept-N to which a later evaluation has moved it."""
    for stored_path in remembered.folders:
        folder = run_folder / stored_path
        for candidate in (folder, *sorted(folder.glob("kept-*"))):
            summary_file = candidate / SUMMARY_FILE
            if summary_file.is_file() and checksum(summary_file) == remembered.checksum:
                return candidate.resolve()
    return None


def _with_public_names(runs: dict[Path, StoredRun], sources: list[_Source]) -> Contents:
    """Return the contents, with one name for each run and model throughout the page."""
    labelled_comparisons = []
    for source in sources:
        for comparison in comparisons_in(source.evaluation):
            names = {}
            for model in _models_to_show(comparison, source):
                run = runs.get(source.runs[model]) if model in source.runs else None
                names[model] = run.name if run else _name_of_other_model(model, source, runs)
            if names:
                labelled_comparisons.append((source.label, comparison, names))

    model_names = [name for _, _, names in labelled_comparisons for name in names.values()]
    public_names = distinct_public_names([*(run.name for run in runs.values()), *model_names])
    renamed = []
    for label, comparison, names in labelled_comparisons:
        renamed.append((label, _renamed(comparison, {model: public_names[name] for model, name in names.items()})))
    return Contents(
        runs=[replace(run, name=public_names[run.name]) for run in runs.values()],
        comparisons=join_comparisons(renamed, [public_names[run.name] for run in runs.values()]),
    )


def _models_to_show(comparison: Comparison, source: _Source) -> list[str]:
    """Return all models of an evaluation that the user named. Of any other, return the baseline and the named runs."""
    if source.wanted is None:
        return list(comparison.entries)
    wanted = [model for model in comparison.entries if comparison.name in source.wanted.get(model, ())]
    return list(dict.fromkeys([comparison.baseline, *wanted])) if wanted else []


def _name_of_other_model(model: str, source: _Source, runs: dict[Path, StoredRun]) -> str:
    """Return the name for a model that is none of the page's runs. It must not pass for a run that has replaced it."""
    was_run = model in source.evaluation.get("runs", {})
    is_name_of_run = any(run.name == str(Path(model)) for run in runs.values())
    return f"{model} (earlier weights)" if was_run and is_name_of_run else model


def _renamed(comparison: Comparison, names: dict[str, str]) -> Comparison:
    """Return a comparison of only the models in `names`, under their new names."""
    # Two spellings of one run's folder have the same new name. The first is kept, since it may be the baseline.
    models = {new_name: model for model, new_name in reversed(names.items())}
    kept = [(new_name, model) for model, new_name in names.items() if models[new_name] == model]
    return replace(
        comparison,
        name=public_name(comparison.name),
        entries={name: comparison.entries[model] for name, model in kept},
        results={name: comparison.results[model] for name, model in kept if model in comparison.results},
        train_rows_scored={name: comparison.train_rows_scored.get(model, 0) for name, model in kept},
    )
