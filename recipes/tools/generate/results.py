"""Write the results of `recipes generate` to --output_file, and print them."""

import json

from recipes.data.read.cells import UnreadableCell
from recipes.data.read.sources import Source
from recipes.data.types import Columns, normalised_column_name
from recipes.inference.model import Result
from recipes.storage.outputs import OutputFile, csv_lines
from trainers.runtime.console import gist, notice, say
from trainers.runtime.errors import Refusal


def open_output_file(name: str | None, source: Source | None, is_best_of_n: bool) -> OutputFile | None:
    """Return the file that --output_file names, or None without that flag.

    It is refused now, before any slow work, if it can't be written or would replace a data file of `source`.
    """
    if not name:
        return None
    data_files = source.labels() if source else []
    first_keys = ("row",)  # An earlier output of this command is recognised by the key that its lines start with.
    output = OutputFile("--output_file", name, first_keys, data_files, keeps_earlier=True)
    output.check_folder()
    if output.is_table and is_best_of_n:
        raise Refusal(
            "With --num_samples, --reward_funcs or --keep, the results can only be written as JSON Lines, and not as "
            "CSV. Give --output_file a name that ends in .jsonl."
        )
    return output


def write_results(output: OutputFile, results_by_row: list[list[Result]], input_columns: list[Columns]) -> None:
    """Write a line for each result: as JSON, or in a CSV file after the columns of the input row that it is for."""
    if not output.is_table:
        results = (result for row_results in results_by_row for result in row_results)
        output.write(json.dumps(result, ensure_ascii=False) + "\n" for result in results)
        return

    csv_rows = []
    for columns, row_results in zip(input_columns, results_by_row, strict=True):
        csv_rows += [_csv_row(columns, result) for result in row_results]
    output.write(csv_lines(csv_rows))


def _csv_row(input_columns: Columns, result: Result) -> Columns:
    """Return a row of the CSV output: the input's columns, followed by the result's fields.

    A field whose name the input already uses gets a prefix, so that "answer" becomes "model_answer".
    """
    row = {name: cell.value if isinstance(cell, UnreadableCell) else cell for name, cell in input_columns.items()}
    for name, value in result.items():
        # The answer that a reward model scored comes from the input, as the prompt does.
        repeats_input = name in ("row", "prompt") or (name == "answer" and "score" in result)
        if repeats_input:
            continue
        while any(normalised_column_name(column) == name for column in row):
            name = f"model_{name}"
        row[name] = value
    return row


def print_results(results: list[Result]) -> None:
    """Print each answer or reward model's score, and then warnings about answers that may not be usable."""
    for result in results:
        if "score" in result:
            say(f"{result['score']:+.4f}  {gist(result['answer'])}")
        elif len(results) == 1:
            say("\n".join(_answer_lines(result)))
        else:
            say("\n".join([f"> {gist(result['prompt'] or result['row'])}", *_answer_lines(result), ""]))

    unmatched_count = sum(result.get("probability", 0) is None and not result["answer"] for result in results)
    if unmatched_count:
        notice(
            f"{unmatched_count:,} of the server's replies match none of the choices, so the answers for those rows "
            "are left empty."
        )

    unreadable_count = sum("unreadable_call" in result for result in results)
    if unreadable_count:
        notice(
            f"{unreadable_count:,} of {len(results):,} answers contain a tool call that can't be parsed. Those answers "
            "stay in the results."
        )

    # In a reward model's result, "cut" is instead a text that says how the input was truncated.
    truncated_count = sum(result.get("cut") is True for result in results)
    if truncated_count and len(results) > 1:
        notice(
            f"{truncated_count:,} of {len(results):,} answers were truncated at --max_new_tokens. Raise that limit to "
            "get complete answers."
        )


def _answer_lines(result: Result) -> list[str]:
    """Return the lines to print for a language model's answer: its reasoning, its text and its tool calls."""
    lines = []
    if "reasoning" in result:
        lines.append(f"<think>\n{result['reasoning']}\n</think>")
    if "unsure_label" in result:
        lines.append(f"(no label: the likeliest, {result['unsure_label']}, has only {result['probability']:.3f})")
    elif result.get("probability"):
        lines.append(f"{result['answer']} ({result['probability']:.3f})")
    elif result["answer"]:
        lines.append(result["answer"])
    if "missing" in result:
        lines.append(f"(no answer: {result['missing']})")
    for call in result.get("tool_calls", ()):
        lines.append(json.dumps(call, ensure_ascii=False))
    return lines
