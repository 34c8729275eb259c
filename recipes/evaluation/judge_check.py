"""The work of `recipes evaluate --judge_grades`: find out whether a judge grades answers as the user does."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from recipes.config.arguments import DataArguments
from recipes.evaluation.agreement import agreement, describe_agreement, graded_rows
from recipes.evaluation.evaluators import PromptEvaluator
from recipes.evaluation.measure import Measurement
from recipes.evaluation.planning import read_and_describe_rows
from recipes.evaluation.result_folder import ResultFolder
from recipes.inference.served import ServedModel
from recipes.inference.settings import InferenceArguments
from recipes.scoring.judge import Judge
from recipes.task.record import Task
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal
from trainers.runtime.files import FORMAT_VERSION

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments


def compare_judge_with_user(
    judge: Judge, options: EvaluateArguments, inference: InferenceArguments, data: DataArguments
) -> dict[str, Any]:
    """Have the judge grade the answers in the data, and compare that with the user's grades in --judge_grades.

    Print and save how well they agree. Return the content of evaluation.json, with the graded rows under "rows".
    """
    if options.model_name_or_path:
        raise Refusal(
            "--judge_grades has the judge grade the answers that are already in the data, so it takes no model. "
            "Remove the model from the command."
        )

    measurement = _read_rows(judge, inference, data)
    answered_examples = [example for example, _ in measurement.rows if example.removed_answer]
    if not answered_examples:
        raise Refusal(
            "--judge_grades needs the answers that you graded, but no row has an answer. Name the column that holds "
            "them with --answer_columns."
        )

    folder = ResultFolder(options.output_dir, measurement.files)
    with folder.answers_journal() as journal:
        judge.journal = journal
        rows = graded_rows(judge, answered_examples, str(options.judge_grades))
        summary = {"format_version": FORMAT_VERSION, "judge_agreement": agreement(rows)}
        evaluation = folder.save(summary, rows)
    say(f"\n{describe_agreement(evaluation['judge_agreement'])}\n\nSaved to {folder.path}")
    return evaluation


def _read_rows(judge: Judge, inference: InferenceArguments, data: DataArguments) -> Measurement:
    """Read the data as chats, in the way that it is read for any served model, and print the data report."""
    # An answer that the user graded 0 is needed too, so no column is read as a thumbs up or down, unless --columns
    # names one.
    data = replace(data, columns={"label": ""} | (data.columns or {}))
    judge_model = ServedModel(str(judge.options.judge_model), Task(), inference, data, judge.endpoint)
    return read_and_describe_rows(judge_model, [PromptEvaluator()])
