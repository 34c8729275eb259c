"""Plan --regression_sets: further data sets, which show whether a fine-tuned model has forgotten what its base knew.

    recipes evaluate BASE RUN --regression_sets general piqa.jsonl

These rows have nothing to do with the model's task. So every model is asked without its template, labels, system prompt
and tools, and the flags that describe the main data's columns don't apply.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from recipes.config.arguments import DataArguments
from recipes.evaluation import general
from recipes.evaluation.choice_evaluators import ChoiceEvaluator
from recipes.evaluation.evaluators import PromptEvaluator
from recipes.evaluation.measure import Measurement
from recipes.evaluation.planning import (
    EvaluationPlan,
    candidate_evaluators,
    leave_out_train_rows,
    make_local_models_comparable,
    read_and_describe_rows,
    set_up_reference_model,
)
from recipes.inference.model import Model
from recipes.inference.served import ServedModel
from recipes.inference.settings import InferenceArguments
from recipes.scoring.settings import JudgeArguments
from recipes.storage.evaluations import GENERAL
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.evaluate import EvaluateArguments

# Of the user's data settings, these apply to every regression set. They say nothing about the main data's columns.
_SHARED_SETTINGS = ("chat_template", "chat_template_kwargs", "template_date", "processor_kwargs", "cache_dir")
# These also apply to the user's own regression sets. The bundled set is always used whole.
_SETTINGS_FOR_OWN_SETS = ("max_eval_samples", "sample_rows", "encoding", "skip_bad_rows", "max_dropped_fraction")


def plan_regression_set(
    name: str, models: list[Model], options: EvaluateArguments, data: DataArguments, judge: JudgeArguments
) -> EvaluationPlan:
    """Read one regression set for each model, and set up its scorers. `data` has the user's own data settings."""
    args, set_data = _settings_for(name, models[0].args, options, data)
    plain_models = [model.without_task(args, set_data) for model in models]
    dtype = make_local_models_comparable(plain_models)

    if name == GENERAL:
        measurements = [_read_general_set(model) for model in plain_models]
    else:
        measurements = [_read_own_set(name, model, plain_models, options) for model in plain_models]
    _warn_of_different_prompt_formats(name, measurements)
    train_rows = leave_out_train_rows(measurements, options.keep_train_rows)

    for measurement in measurements:
        if name == GENERAL:
            measurement.plan_scoring([], judge, first_scorer=general.PassRate())
        else:
            _set_up_scorers(name, measurement, options, judge)
        set_up_reference_model(measurement, ref_model_name=None)
    return EvaluationPlan(measurements, dtype, train_rows)


def _settings_for(
    name: str, args: InferenceArguments, options: EvaluateArguments, data: DataArguments
) -> tuple[InferenceArguments, DataArguments]:
    """Return the settings with which the models answer a regression set, and those with which it is read."""
    settings = {setting: getattr(data, setting) for setting in _SHARED_SETTINGS}
    if name == GENERAL:
        settings["dataset_name"] = str(general.ROWS_FILE)
        args = replace(args, max_length=None, max_new_tokens=general.MAX_NEW_TOKENS)
    else:
        settings["dataset_name"] = name
        settings |= {setting: getattr(data, setting) for setting in _SETTINGS_FOR_OWN_SETS}
        args = replace(args, max_new_tokens=InferenceArguments.max_new_tokens)
    if options.regression_max_new_tokens:
        args = replace(args, max_new_tokens=options.regression_max_new_tokens)
    return args, DataArguments(**settings)


def _read_general_set(model: Model) -> Measurement:
    if not model.writes_text:
        raise Refusal(
            f"--regression_sets {GENERAL} needs models that write answers, but {model.name} is a reward model. Name "
            "a file of preference pairs instead."
        )
    measurement = Measurement(model, [PromptEvaluator()])
    measurement.summary["source"] = GENERAL
    return measurement


def _read_own_set(name: str, model: Model, all_models: list[Model], options: EvaluateArguments) -> Measurement:
    """Read a regression set of the user's for one model, and print its data report."""
    candidates = candidate_evaluators(model, all_models, has_scorers=bool(options.regression_metrics))
    try:
        measurement = read_and_describe_rows(model, candidates)
        if isinstance(measurement.evaluator, ChoiceEvaluator):
            measurement.evaluator.check([example for example, _ in measurement.rows])
    except Refusal as refusal:
        raise Refusal(
            f"The regression set {name} can't be used. {refusal}\nFlags such as --columns, --prompt_template and --map "
            "apply only to the main data. A regression set needs columns that are recognised without them, such as "
            "question and answer. Rows without an answer need --regression_metrics."
        ) from None
    return measurement


def _warn_of_different_prompt_formats(name: str, measurements: list[Measurement]) -> None:
    are_chats = {measurement.summary["prompt_format"] == "chat" for measurement in measurements}
    if len(are_chats) > 1:
        notice(
            f"On {name}, some models are prompted through a chat template and others are not, so a difference between "
            "them may come from that. To prompt them all in the same way, pass --chat_template."
        )


def _set_up_scorers(name: str, measurement: Measurement, options: EvaluateArguments, judge: JudgeArguments) -> None:
    """Apply --regression_metrics, unless the rows are documents or have choices. Refuse a served model without any."""
    model = measurement.model
    has_choices = isinstance(measurement.evaluator, ChoiceEvaluator)
    if has_choices or not (model.writes_text and measurement.format.has_prompts):
        return
    if options.regression_metrics:
        measurement.plan_scoring(options.regression_metrics, judge, flag="--regression_metrics")
    elif isinstance(model, ServedModel):
        raise Refusal(
            f"{model.name} is a served model, so only its answers to the regression set {name} can be scored. Name a "
            "scorer, such as --regression_metrics exact_match."
        )
