"""Run `recipes generate`: open the model, read the rows, get a result for each, and write and print the results.

A result is a dict. Its keys depend on the model and the flags:

    a language model    {"row": "in.jsonl, line 1", "prompt": ..., "answer": "42"}
    a classifier        {"row": ..., "prompt": ..., "answer": "billing", "probability": 0.93}
    a reward model      {"row": ..., "prompt": ..., "answer": "42", "cut": None, "score": 1.7}
    an unusable row     {"row": ..., "prompt": "", "answer": "", "missing": "empty prompt"}

With --num_samples, --reward_funcs or --keep, best_of_n.py makes the results instead.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from recipes.config.arguments import RowArguments
from recipes.config.hardware import device_type
from recipes.data.encode import json_digest
from recipes.data.read.hub import cache_folder
from recipes.data.rows import expected_calls
from recipes.data.types import Example
from recipes.inference.local import LocalModel
from recipes.inference.model import Model, Result
from recipes.inference.opening import check_labels, open_models
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.scoring.settings import JudgeArguments
from recipes.storage.journal import Journal, open_journal
from recipes.storage.outputs import OutputFile
from recipes.storage.written import WrittenFiles
from recipes.tools.generate.best_of_n import best_of_n, sampling_temperature
from recipes.tools.generate.checks import check_settings
from recipes.tools.generate.inputs import columns_to_copy, open_data_set, read_input, with_earlier_turns
from recipes.tools.generate.results import open_output_file, print_results, write_results
from recipes.tools.generate.settings import BestOfArguments
from trainers.runtime.console import notice, say

if TYPE_CHECKING:
    from recipes.generate import GenerateArguments


def generate(
    options: GenerateArguments,
    data: RowArguments,
    labels: LabelArguments,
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

    [model] = open_models([options.model_name_or_path], inference, data, labels, server)
    check_settings(options, data, best_of, is_reward_model=not model.writes_text)
    check_labels(model)
    temperature = sampling_temperature(options.temperature, best_of.num_samples)
    if isinstance(model, LocalModel):
        _choose_dtype(model, is_sampling=bool(temperature))

    source = open_data_set(data)
    output = open_output_file(options.output_file, source, is_best_of_n=best_of.is_requested)
    examples, rows = read_input(model, source, options, needs_answers=bool(scorer_names))
    input_columns = columns_to_copy(rows, source) if output and output.is_table else []
    model.notice_missing_tools(examples)
    if expected_calls.SCORER in scorer_names:
        examples = with_earlier_turns(model, examples)

    with _answers_journal(model, examples, output) as journal:
        model.journal = journal
        if best_of.is_requested:
            results = best_of_n(model, examples, best_of, temperature, judge, output)
        else:
            model_results = model.results(examples, temperature)
            results_by_row = [_rows_of_output(*pair) for pair in zip(examples, model_results, strict=True)]
            results = [result for row_results in results_by_row for result in row_results]
            if output:
                write_results(output, results_by_row, input_columns)
            print_results(results)
            if output and output.path.is_file():  # Any other output, such as a pipe, may be the console itself.
                say(f"Saved to {output.path}")
        _keep_journal_if_answers_broke_off(model)
    return results


def _choose_dtype(model: LocalModel, is_sampling: bool) -> None:
    """Set the model's precision unless --dtype gives it, and tell the user if the choice is not float32.

    Greedy answers and scores use float32 if it fits in memory, since in half precision they change with the batch.
    """
    model.pick_dtype(wants_exact=not is_sampling)
    was_chosen_here = model.may_be_patched and not model.args.dtype
    if was_chosen_here and model.options.dtype != "float32":
        device = device_type(model.args.use_cpu)
        notice(f"The model is computing in {model.options.dtype} on {device}. Pass --dtype to use another precision.")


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


def _rows_of_output(example: Example, result: Result) -> list[Result]:
    """Return what is written for one input row. That is one result, or a reward model's two for a preference pair."""
    asked = {"row": example.location, "prompt": example.prompt}
    if "rejected_score" not in result:
        return [asked | result]
    chosen = {name: result[name] for name in ("answer", "cut", "score")}
    rejected = chosen | {"answer": result["rejected"], "score": result["rejected_score"]}
    return [asked | chosen, asked | rejected]


def _keep_journal_if_answers_broke_off(model: Model) -> None:
    if model.has_broken_off_answers():
        model.journal.is_needed_again = True
        notice(
            "Some answers are missing, because the server failed to finish them on every try. Run the same command "
            "again to request only the missing answers."
        )
