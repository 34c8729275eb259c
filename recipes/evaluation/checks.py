"""Refuse the flags of `recipes evaluate` that are missing, conflict, or would have no effect."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recipes.config.arguments import DataArguments
from recipes.config.data_files import refuse_missing_data
from recipes.config.given import DATA_SOURCES
from recipes.data.tools import load_tools
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.scoring.judge import Judge
from recipes.scoring.settings import JudgeArguments
from recipes.storage.evaluations import GENERAL
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments


_SETTINGS_ABOUT_A_MODEL = (
    "metrics",
    "choices",
    "min_probability",
    "ref_model_name_or_path",
    "keep_train_rows",
    "regression_sets",
)
_SETTINGS_ABOUT_THE_MAIN_DATA = (
    "metrics", "choices", "min_probability", "ref_model_name_or_path", "system_prompt", "system_prompt_file", "tools",
    "map", "columns", "prompt_template", "label_column", "answer_columns",
)  # fmt: skip


def names_data(data: DataArguments) -> bool:
    return any(getattr(data, name) for name in (*DATA_SOURCES, "eval_dataset_name"))


def check_settings(
    options: EvaluateArguments,
    data: DataArguments,
    labels: LabelArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> None:
    """Refuse missing or conflicting flags, as far as that is possible without opening a model or reading the data."""
    if options.judge_grades:
        if not names_data(data):
            raise Refusal("--judge_grades needs the answers that you graded. Name their file with --dataset_name.")
        for name in _SETTINGS_ABOUT_A_MODEL:
            if (vars(options) | vars(labels))[name]:
                raise Refusal(f"--{name} has no effect with --judge_grades, which evaluates no model. Remove it.")

    if options.max_tool_calling_iterations:
        has_functions = bool(load_tools(data.tools).functions)
        if not (has_functions and options.metrics):
            raise Refusal(
                "--max_tool_calling_iterations needs Python functions to run, in --tools, and a scorer for the final "
                "answer, in --metrics. Pass both."
            )

    regression_sets = options.regression_sets or []
    for name in set(regression_sets) - {GENERAL}:
        refuse_missing_data(name)
    if options.regression_max_new_tokens and not regression_sets:
        raise Refusal("--regression_max_new_tokens has no effect without --regression_sets. Add that, or remove it.")
    if options.regression_metrics and not set(regression_sets) - {GENERAL}:
        raise Refusal("--regression_metrics scores your own --regression_sets. Name such a set, or remove the flag.")

    scorer_names = [*(options.metrics or ()), *(options.regression_metrics or ())]
    if options.judge_grades:
        scorer_names = [Judge.name]
    judge.check_judge(scorer_names, has_served_model=bool(server.base_url))


def check_settings_without_main_data(
    options: EvaluateArguments, inference: InferenceArguments, data: DataArguments, labels: LabelArguments
) -> None:
    """Refuse a command that has no data at all, and flags that would have no effect on its regression sets."""
    if not options.regression_sets:
        raise Refusal(
            "No data set was given, and no model is the folder of a run that had eval rows. Name the data to evaluate "
            "on with --dataset_name."
        )
    given = vars(options) | vars(labels) | vars(data)
    for name in _SETTINGS_ABOUT_THE_MAIN_DATA:
        if given[name]:
            raise Refusal(f"--{name} doesn't apply to --regression_sets. Add --dataset_name, or remove --{name}.")
    if inference.max_new_tokens != InferenceArguments.max_new_tokens:
        raise Refusal("--max_new_tokens doesn't apply to --regression_sets. Pass --regression_max_new_tokens instead.")
