"""Remember a run's evaluations in its folder, so that `recipes runs`, `recipes report` and its card can show them.

They are in .recipes/evaluations.json, which is never pushed, merged or exported. It has scores, and no rows:

    {"evaluations": [{"date": "2027-01-02", "folders": [...], "scores": [{"data": "test.csv", ...}], ...}, ...]}

A run may be extended or overwritten, and an evaluation then no longer says anything about its model. So each one has
the digest of the run's result that it measured, and counts only while the run has that result.
"""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from recipes.storage.files import STATE_FILE
from recipes.storage.written import WrittenFiles
from trainers.runtime.files import FORMAT_VERSION, checksum, read_versioned, write_json

GENERAL = "general"  # the name of the bundled regression set


@dataclass(frozen=True)
class Score:
    """A run's main metric on one data set. The field names are stored."""

    data: str  # the data's name
    prompts: int
    metric: str
    estimate: dict[str, Any]  # its "value", "low" and "high"
    change_from_base: dict[str, Any] | None  # None unless the baseline was the model that the run started from
    key: str  # Two scores are on the same rows, by the same metric, if their keys are equal.
    is_regression_set: bool
    # False if the score isn't one to quote: it includes train rows, or --min_probability left rows unlabelled.
    is_quotable: bool
    is_sample: bool  # It is on a sample of the rows, as with --max_eval_samples.
    is_eval_rows_of_run: bool  # Training was evaluated on these rows, which may have chosen its checkpoint.
    has_other_prompt: bool  # The model wasn't prompted as it was trained.
    answers_cut: int  # the answers that were truncated at the length limit
    answers_missing: int  # the rows that are left out, because they got no answer

    @property
    def subject(self) -> tuple[str, bool]:
        """What was measured. A newer score on the same subject replaces this one."""
        return self.key, self.has_other_prompt

    @property
    def remarks(self) -> str:
        """What a reader must know about the score, such as "a sample, 3 answers truncated", or ""."""
        remarks = {
            "the eval rows of training": self.is_eval_rows_of_run,
            "a sample": self.is_sample,
            "another prompt than in training": self.has_other_prompt,
            f"{self.answers_cut:,} answers truncated": self.answers_cut,
            f"{self.answers_missing:,} rows got no answer": self.answers_missing,
        }
        return ", ".join(remark for remark, applies in remarks.items() if applies)


@dataclass(frozen=True)
class RememberedEvaluation:
    """One `recipes evaluate` that measured the run. The field names are stored."""

    date: str
    result: str  # the run's `result_digest` at that time
    model: str  # the run's name in that evaluation
    folders: list[str]  # the `paths_to` the evaluation's folder from the run's
    checksum: str  # that of its evaluation.json, which a later evaluation may have moved to a kept-N folder
    scores: list[Score]


@dataclass
class EvaluationRecord:
    evaluations: list[RememberedEvaluation] = field(default_factory=list)  # oldest first
    card_section: str = ""  # the text that was last written into the model card, to tell whether it has been edited

    def newest_scores(self) -> list[Score]:
        """Return the newest quotable score on each subject, oldest first. One on all rows hides any on a sample."""
        by_subject: dict[tuple[str, bool], Score] = {}
        for evaluation in self.evaluations:
            for score in evaluation.scores:
                if score.is_quotable:
                    by_subject.pop(score.subject, None)
                    by_subject[score.subject] = score

        scores = list(by_subject.values())
        complete = {(score.data, score.metric) for score in scores if not (score.is_sample or score.has_other_prompt)}
        return [score for score in scores if not (score.is_sample and (score.data, score.metric) in complete)]


def paths_to(target: Path, start: Path) -> list[str]:
    """Return a folder's absolute path, and its path from `start`. One still holds if `start`, or both, are moved."""
    return [str(target.resolve()), os.path.relpath(target.resolve(), start.resolve())]


def result_digest(run: Path) -> str | None:
    """Return a digest that changes whenever a run saves a new result, or None if the folder holds no finished run.

    It is that of the training's log, which ends with the time that training took, and is far smaller than the weights.
    """
    with suppress(OSError, ValueError):
        if read_versioned(run / STATE_FILE).get("finished"):
            return checksum(run / "trainer_state.json")
    return None


def read_evaluation_record(run: Path) -> EvaluationRecord:
    """Return the evaluations of the run's current result. There are none if their file is missing or damaged."""
    try:
        stored = read_versioned(record_file(run))
        evaluations = [
            RememberedEvaluation(**entry | {"scores": [Score(**score) for score in entry["scores"]]})
            for entry in stored["evaluations"]
        ]
    except (OSError, ValueError, KeyError, TypeError):
        return EvaluationRecord()
    current_result = result_digest(run)
    of_current_result = [evaluation for evaluation in evaluations if evaluation.result == current_result]
    return EvaluationRecord(of_current_result, stored.get("card_section", ""))


def write_evaluation_record(run: Path, record: EvaluationRecord) -> None:
    write_json(record_file(run), {"format_version": FORMAT_VERSION} | asdict(record))


def record_file(run: Path) -> Path:
    return WrittenFiles(run).private / "evaluations.json"
