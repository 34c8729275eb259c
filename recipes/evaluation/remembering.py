"""Note an evaluation's scores in the folders and on the model cards of the runs that it measured."""

from datetime import date
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from recipes.data.encode import json_digest
from recipes.evaluation.metrics import column, definition_of, main_metric, scored
from recipes.evaluation.stored import SUMMARY_FILE, Comparison
from recipes.inference.in_memory import ModelInMemory
from recipes.inference.local import LocalModel
from recipes.inference.model import Model
from recipes.run.card_scores import scores_section, update_card
from recipes.storage.evaluations import (
    RememberedEvaluation,
    Score,
    paths_to,
    read_evaluation_record,
    record_file,
    result_digest,
    write_evaluation_record,
)
from recipes.task.held_out_rows import TrainedRun
from trainers.runtime.console import notice
from trainers.runtime.files import checksum


class MeasuredRun(NamedTuple):
    """A finished run that is one of an evaluation's models."""

    folder: Path
    result: str  # its `result_digest` from before it was measured
    started_from_baseline: bool  # whether the evaluation's first model is the one that the run started from


def find_measured_runs(models: list[Model]) -> dict[str, MeasuredRun]:
    """Return the models that are finished runs, by name.

    A checkpoint, a served model and a model in memory are left out, since their weights may not be the run's result.
    """
    from_files = [model for model in models if isinstance(model, LocalModel) and not isinstance(model, ModelInMemory)]
    runs = {}
    for model in from_files:
        folder = Path(model.source.name)
        result = result_digest(folder)
        if result:
            has_baseline = model is not models[0] and models[0] in from_files
            runs[model.name] = MeasuredRun(folder, result, has_baseline and _started_from(folder, models[0]))
    return runs


def remember_with_runs(runs: dict[str, MeasuredRun], comparisons: list[Comparison], folder: Path) -> None:
    """Add the evaluation in `folder` to each run's record and card. A run that can't be written to is skipped."""
    for name, run in runs.items():
        scores = [_score(name, run, comparison) for comparison in comparisons if name in comparison.entries]
        evaluation = RememberedEvaluation(
            date=date.today().isoformat(),
            result=run.result,
            model=name,
            folders=paths_to(folder, run.folder),
            checksum=checksum(folder / SUMMARY_FILE),
            scores=[score for score in scores if score],
        )
        try:
            _add_to_run(run.folder, evaluation)
        except OSError as error:
            notice(f"The scores can't be noted in {name} ({error.strerror}), so its card and `recipes runs` lack them.")


def _started_from(run_folder: Path, model: Model) -> bool:
    run = TrainedRun.find(str(run_folder))
    return run is not None and run.starting_weights == model.identity()


def _score(name: str, run: MeasuredRun, comparison: Comparison) -> Score | None:
    """Return a run's own main metric on one data set. Its baseline may lack that metric, as in DPO."""
    entry = comparison.entries[name]
    metric = main_metric([entry])
    if metric is None:
        return None
    # With another tokenizer, a perplexity is on another scale.
    tokens = column(scored(metric, comparison.results[name]), "tokens") if metric == "perplexity" else None
    change = entry.get("difference_from_first", {}).get(metric)
    is_change_from_base = run.started_from_baseline and comparison.can_compare(name, comparison.baseline)
    return Score(
        data=comparison.name,
        prompts=entry["prompts"],
        metric=metric,
        estimate=entry["metrics"][metric],
        change_from_base=change if is_change_from_base else None,
        key=json_digest([entry["rows_digest"], metric, definition_of(metric, entry), tokens]),
        is_regression_set=comparison.is_regression_set,
        is_quotable=not (comparison.train_rows_scored.get(name) or "labelled" in entry["metrics"]),
        is_sample=entry["is_sample"],
        is_eval_rows_of_run=entry["is_eval_rows_of_run"],
        has_other_prompt=entry["has_other_prompt"],
        answers_cut=entry.get("answers_cut", 0),
        answers_missing=entry.get("answers_missing", 0),
    )


def _add_to_run(run: Path, evaluation: RememberedEvaluation) -> None:
    lock_file = record_file(run).with_suffix(".lock")
    lock_file.parent.mkdir(exist_ok=True)
    with FileLock(lock_file):  # Two evaluations of one run may end at the same time.
        if result_digest(run) != evaluation.result:  # The run was trained further while it was being measured.
            return
        record = read_evaluation_record(run)
        others = [earlier for earlier in record.evaluations if earlier.checksum != evaluation.checksum]
        record.evaluations = [*others, evaluation]

        section = scores_section(record.newest_scores())
        if update_card(run, section, record.card_section):
            record.card_section = section
        write_evaluation_record(run, record)
