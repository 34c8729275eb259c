"""The inputs of `commands.py`: for each case, a function that writes its files and returns the command's settings.

`factor` is 1 for the small input and 10 for the large one. The rows are the first ones of public data sets.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]

MODELS = {1: "HuggingFaceTB/SmolLM2-135M-Instruct", 10: "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
MODEL = MODELS[1]
ROWS_TO_READ = 700
NEW_TOKENS = 32
MAP_FUNCTION = """
def to_chat(row):
    question = {"role": "user", "content": row["question"]}
    answer = {"role": "assistant", "content": row["answer"]}
    return {"messages": [question, answer]}
"""


class Call(NamedTuple):
    command: str
    target: str | None  # the command's positional argument: a model or a folder
    settings: dict[str, Any]
    size: str  # a description of the input
    prompts: tuple[str, ...] = ()  # what `serve` is asked


class Inputs(NamedTuple):
    data: Path  # the folder of public data
    folder: Path  # where a case writes its input files
    factor: int
    writer_url: str  # a server that answers as `answer_as_writer` does


def first_rows(path: Path, count: int) -> list[Row]:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())[:count]
    return [json.loads(line) for line in path.read_bytes().splitlines()[:count]]


def write_rows(path: Path, rows: list[Row]) -> str:
    """Write the rows in the format that the path's extension names, and return the path."""
    import pandas as pd

    table = pd.DataFrame(rows)
    writers = {
        ".jsonl": partial(table.to_json, orient="records", lines=True),
        ".json": partial(table.to_json, orient="records"),
        ".csv": partial(table.to_csv, index=False),
        ".xlsx": partial(table.to_excel, index=False),
        ".parquet": table.to_parquet,
        ".arrow": table.to_feather,
    }
    writers[path.suffix](path)
    return str(path)


def instructions(inputs: Inputs, count: int) -> list[Row]:
    return first_rows(inputs.data / "formats/alpaca.json", count * inputs.factor)


def read(extension: str, uses_map: bool, inputs: Inputs) -> Call:
    rows = first_rows(inputs.data / "gsm8k/train.jsonl", ROWS_TO_READ * inputs.factor)
    settings = {"dataset_name": write_rows(inputs.folder / f"rows.{extension}", rows), "dry_run": True}
    if uses_map:
        (inputs.folder / "convert.py").write_text(MAP_FUNCTION)
        settings["map"] = f"{inputs.folder / 'convert.py'}:to_chat"
    return Call("sft", MODEL, settings, f"{len(rows):,} rows")


def write_documents(inputs: Inputs) -> tuple[str, str]:
    """Write web pages as a folder of text files, and return its path and a description of its size."""
    rows = first_rows(inputs.data / "formats/c4.jsonl", 30 * inputs.factor)
    folder = inputs.folder / "documents"
    folder.mkdir()
    for number, row in enumerate(rows):
        (folder / f"{number}.txt").write_text(row["text"])
    return str(folder), f"{len(rows):,} documents"


def read_documents(inputs: Inputs) -> Call:
    folder, size = write_documents(inputs)
    return Call("clm", MODEL, {"dataset_name": folder, "dry_run": True}, size)


def dry_run(inputs: Inputs) -> Call:
    rows = first_rows(inputs.data / "qa_pairs/train.jsonl", 200 * inputs.factor)
    settings = {"dataset_name": write_rows(inputs.folder / "pairs.jsonl", rows), "max_length": 2048, "dry_run": True}
    return Call("dpo", MODEL, settings, f"{len(rows):,} long pairs")


def audit(inputs: Inputs) -> Call:
    rows = first_rows(inputs.data / "gsm8k/train.jsonl", ROWS_TO_READ * inputs.factor)
    settings = {"dataset_name": write_rows(inputs.folder / "rows.jsonl", rows), "output_dir": "audit"}
    return Call("audit", None, settings, f"{len(rows):,} rows")


def evaluate_choices(inputs: Inputs) -> Call:
    rows = first_rows(inputs.data / "piqa/validation.jsonl", 30 * inputs.factor)
    settings = {"dataset_name": write_rows(inputs.folder / "choices.jsonl", rows), "output_dir": "evaluation"}
    return Call("evaluate", MODEL, settings, f"{len(rows):,} rows")


def evaluate_answers(inputs: Inputs) -> Call:
    rows = instructions(inputs, 10)
    settings = {
        "dataset_name": write_rows(inputs.folder / "rows.jsonl", rows),
        "metrics": "exact_match",
        "max_new_tokens": NEW_TOKENS,
        "output_dir": "evaluation",
    }
    return Call("evaluate", MODEL, settings, f"{len(rows):,} rows")


def generate(inputs: Inputs) -> Call:
    rows = instructions(inputs, 16)
    settings = {
        "dataset_name": write_rows(inputs.folder / "rows.jsonl", rows),
        "max_new_tokens": NEW_TOKENS,
        "output_file": "answers.jsonl",
    }
    return Call("generate", MODEL, settings, f"{len(rows):,} prompts")


def serve(inputs: Inputs) -> Call:
    prompts = tuple(row["instruction"] for row in instructions(inputs, 16))
    return Call("serve", MODEL, {"max_new_tokens": NEW_TOKENS}, f"{len(prompts):,} requests", prompts)


def synthesize(inputs: Inputs) -> Call:
    folder, size = write_documents(inputs)
    settings = {"dataset_name": folder, "base_url": inputs.writer_url, "output_dir": "rows"}
    return Call("synthesize", "writer", settings, size)


def answer_as_writer(messages: list[Row]) -> str:
    """Return at once what a model would write for `synthesize`, so that only this package's own work is timed."""
    request = json.loads(messages[-1]["content"])
    if "question" in request:
        return "\n".join(json.dumps({"question": f"Wording {number}: {request['question']}"}) for number in range(7))

    facts = []
    for sentence in re.findall(r"[A-Z][^.\n]{40,200}\.", request["passage"])[:3]:
        start, _, last_word = sentence.rstrip(".").rpartition(" ")
        facts.append({"quote": sentence, "question": f"Which word follows '{start}'?", "answer": last_word})
    return "\n".join(json.dumps(fact) for fact in facts)


def report(inputs: Inputs) -> Call:
    import recipes

    evaluation = evaluate_choices(inputs)
    folder = str(inputs.folder / "evaluation")
    recipes.evaluate.run(MODEL, **evaluation.settings | {"output_dir": folder})
    return Call("report", folder, {"output_file": "report.html"}, evaluation.size)


def save_adapter(inputs: Inputs) -> tuple[str, str]:
    """Train a LoRA adapter for one step, and return its folder and a description of its base model's size."""
    import recipes

    model = MODELS[inputs.factor]
    folder = str(inputs.folder / "adapter")
    rows = [{"question": "What is 2 + 3?", "answer": "5"}]
    recipes.sft.run(model, dataset_name=rows, use_peft=True, max_steps=1, output_dir=folder)
    return folder, f"{model.split('-')[1]} parameters"


def merge(inputs: Inputs) -> Call:
    adapter, size = save_adapter(inputs)
    return Call("merge", adapter, {"output_dir": "merged"}, size)


def export(inputs: Inputs) -> Call:
    adapter, size = save_adapter(inputs)
    return Call("export", adapter, {"output_dir": "gguf"}, size)


CASES: dict[str, Callable[[Inputs], Call]] = {}
for extension in ("jsonl", "json", "csv", "xlsx", "parquet", "arrow"):
    CASES[f"read_{extension}"] = partial(read, extension, False)
    CASES[f"map_{extension}"] = partial(read, extension, True)
OTHER_CASES = (
    read_documents, dry_run, audit, evaluate_choices, evaluate_answers, generate, synthesize, serve, report, merge,
    export,
)  # fmt: skip
CASES |= {case.__name__: case for case in OTHER_CASES}
