"""Run `recipes generate`: open the model, read the rows, get a result for each, and write and print the results.

A result is a dict. Its keys depend on the model and the flags:

    a language model    {"row": "in.jsonl, line 1", "prompt": ..., "answer": "42"}
    with --choices      {"row": ..., "prompt": ..., "answer": "billing", "probability": 0.93}
    a reward model      {"row": ..., "prompt": ..., "answer": "42", "cut": None, "score": 1.7}

With --num_samples, --reward_funcs or --keep, sampling.py makes the results instead.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from recipes.config.arguments import RowArguments
from recipes.config.hardware import device_type
from recipes.data.encode import json_digest
from recipes.data.formats.base import Format
from recipes.data.formats.pairs import ScoredAnswers
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import question_from_prompt
from recipes.data.read.hub import cache_folder
from recipes.data.rows import calls
from recipes.data.types import Example
from recipes.evaluation.best_of_n import BestOf
from recipes.evaluation.settings import BestOfArguments
from recipes.inference.choices import read_labels
from recipes.inference.model import Choice, Model
from recipes.inference.saved_model import SavedModel
from recipes.inference.served_model import open_models
from recipes.inference.settings import InferenceArguments, ServerArguments
from recipes.scoring.settings import JudgeArguments
from recipes.storage.journal import Journal, open_journal
from recipes.storage.outputs import OutputFile
from recipes.storage.written import WrittenFiles
from recipes.tools.generate.checks import check_settings
from recipes.tools.generate.inputs import open_data_set, read_input, with_earlier_turns
from recipes.tools.generate.results import Result, open_output_file, print_results, write_results
from recipes.tools.generate.sampling import sample_answers, sampling_temperature
from trainers.runtime.console import notice

if TYPE_CHECKING:
    from recipes.generate import GenerateArguments


def generate(
    options: GenerateArguments,
    data: RowArguments,
    best_of: BestOfArguments,
    inference: InferenceArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> list[Result]:
    """Answer each prompt, or score each answer with a reward model. Write and print the results, and return them."""
    scorer_names = best_of.reward_funcs or []
    judge.check_judge(scorer_names, has_served_model=bool(server.base_url))
    if server.base_url:
        judge = judge.beside_served_model()
    if not scorer_names:
        # Only a scorer needs to know whether a row's own answer is labelled good, so no column is read as that label.
        data = replace(data, columns=(data.columns or {}) | {"label": ""})

    [model] = open_models([options.model_name_or_path], inference, data, server)
    check_settings(options, data, best_of, is_reward_model=not model.writes_text)
    if data.dataset_name:
        model.use_columns_of(model.record, needs_answers=bool(scorer_names), finds_eval_split=False)
    if isinstance(model, SavedModel):
        is_sampling = bool(options.temperature) or best_of.num_samples > 1
        _choose_dtype(model, inference, is_sampling)

    source = open_data_set(data)
    output = open_output_file(options.output_file, source, is_best_of_n=best_of.is_requested)
    row_format = _row_format(model)
    examples, input_columns = read_input(model, row_format, source, options)
    model.notice_missing_tools(examples)
    if calls.SCORER in scorer_names:
        examples = with_earlier_turns(model, row_format, examples)

    with _answers_journal(model, examples, output) as journal:
        model.journal = journal
        if best_of.is_requested:
            temperature = sampling_temperature(options.temperature, best_of.num_samples)
            return sample_answers(BestOf(model, examples, best_of, temperature, judge), output)

        if model.writes_text:
            results_by_row = [[result] for result in _answer_rows(model, examples, options)]
        else:
            results_by_row = _score_answers(model, row_format, examples)
        if output:
            write_results(output, results_by_row, input_columns)

    results = [result for row_results in results_by_row for result in row_results]
    print_results(results)
    return results


def _choose_dtype(model: SavedModel, inference: InferenceArguments, is_sampling: bool) -> None:
    """Set the model's precision unless --dtype gives it, and tell the user if the choice is not float32.

    Greedy answers use float32 if it fits in memory, since in half precision they change with the rest of the batch.
    """
    model.pick_dtype(wants_exact=model.writes_text and not is_sampling)
    if model.options.dtype != "float32" and not inference.dtype:
        device = device_type(inference.use_cpu)
        notice(f"The model is computing in {model.options.dtype} on {device}. Pass --dtype to use another precision.")


def _row_format(model: Model) -> Format:
    """Return the format to read rows in: answers for a reward model to score, or prompts for any other model."""
    if not model.writes_text:
        return model.format(ScoredAnswers)
    context_length = model.positions if isinstance(model, SavedModel) else None
    return model.format(Prompts, context_length)


def _answers_journal(
    model: Model, examples: list[Example], output: OutputFile | None
) -> AbstractContextManager[Journal]:
    """Open the journal that lets an interrupted command reuse the answers it has.

    The journal is kept beside the output file. If there is none, or it is a pipe, the journal is kept in the cache.
    """
    if output and (output.path.is_file() or not output.path.exists()):
        output_path = output.path.resolve()
        journal_path = WrittenFiles(output_path.parent).private / f"{output_path.name}.asked.answers"
        return open_journal(journal_path, output.path)

    key = json_digest([model.name, [example.prompt for example in examples]])
    journal_path = cache_folder(None) / "answers" / f"{key}.answers"
    return open_journal(journal_path, journal_path)


def _answer_rows(model: Model, examples: list[Example], options: GenerateArguments) -> list[Result]:
    """Return a result for each example, with the language model's answer.

    The answer is selected from the labels of --choices, or else from the row's own choices if every row has some and
    there is no --temperature. Otherwise it is generated freely.
    """
    labels = read_labels(options.choices, model.data.encoding) if options.choices else None
    all_rows_have_choices = bool(examples) and all(example.choices for example in examples)
    if labels or (all_rows_have_choices and not options.temperature):
        answers = _select_choices(model, examples, labels)
    else:
        questions = [question_from_prompt(example) for example in examples]
        answers = [answer.to_json() for answer in model.answers(questions, options.temperature)]

    return [
        {"row": example.location, "prompt": example.prompt, **answer}
        for example, answer in zip(examples, answers, strict=True)
    ]


def _select_choices(model: Model, examples: list[Example], labels: list[str] | None) -> list[Result]:
    """Have the model select one of `labels`, or else of each row's own choices, and return each answer's fields."""
    answers = [_choice_fields(choice) for choice in model.choose(examples, labels)]
    unmatched_count = sum(not answer["answer"] and "missing" not in answer for answer in answers)
    if unmatched_count:
        notice(
            f"{unmatched_count:,} of the server's replies match none of the choices, so the answers for those rows "
            "are left empty."
        )
    return answers


def _choice_fields(choice: Choice) -> Result:
    """Return a result's fields for a selected choice: "answer", and if they apply "cut", "missing", "probability"."""
    fields: Result = {"answer": choice.text.strip()}
    if choice.is_cut:
        fields["cut"] = True
    if choice.missing:
        fields["missing"] = choice.missing
    if choice.probability is not None:
        fields["probability"] = choice.probability
    return fields


def _score_answers(model: Model, row_format: Format, examples: list[Example]) -> list[list[Result]]:
    """Score each example's own answers with a reward model. Return, for each example, a result for each answer."""
    assert isinstance(model, SavedModel)  # A served model is never a reward model.
    scores_by_row = model.scores(row_format, [example.records[0] for example in examples])

    results_by_row = []
    for example, scores in zip(examples, scores_by_row, strict=True):
        row_results = [
            {"row": example.location, "prompt": example.prompt, "answer": answer, "cut": example.truncation, **score}
            for answer, score in zip(example.answers, scores, strict=False)
        ]
        results_by_row.append(row_results)
    return results_by_row
