"""Train each recipe with its default settings, and count how many answers end properly before and after training.

    python benchmarks/defaults.py outputs/defaults

A recipe gets only a model, data, an output folder, and any flags that it can't run without.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from trainers.runtime.console import table

Row = dict[str, str]

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLE_DATA = Path(__file__).parent.parent / "recipes/data/sample"
MAX_ANSWER_TOKENS = 256


class Case(NamedTuple):
    model: str
    rows: list[Row]
    required_flags: tuple[str, ...] = ()


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def cases_by_recipe() -> dict[str, Case]:
    """Return what each recipe is trained with. All the rows are made from the bundled sample data."""
    rows = read_jsonl(SAMPLE_DATA / "train.jsonl")
    # The rejected answer is the answer to another question.
    pairs = [
        {"question": row["question"], "chosen": row["answer"], "rejected": other["answer"]}
        for row, other in zip(rows, reversed(rows), strict=True)
        if row["answer"] != other["answer"]
    ]
    # The documents are repeated because one step of clm takes 8,192 tokens.
    documents = [{"text": f"{row['question']}\n{row['answer']}"} for row in rows] * 8
    reward_flags = ("--reward_funcs", "get_soft_overlong_punishment", "exact_match")
    return {
        "sft": Case(BASE_MODEL, rows),
        "clm": Case(BASE_MODEL, documents),
        "dpo": Case(INSTRUCT_MODEL, pairs[:32]),
        "kto": Case(INSTRUCT_MODEL, pairs[:32]),
        "grpo": Case(INSTRUCT_MODEL, rows[:4], reward_flags),
        "rloo": Case(INSTRUCT_MODEL, rows[:4], reward_flags),
        "distill": Case(INSTRUCT_MODEL, rows[:8], ("--teacher_model_name_or_path", TEACHER_MODEL)),
    }


def train(recipe: str, case: Case, folder: Path) -> Path:
    """Run the recipe's command, with its data and its output in `folder`. Return the trained model's folder."""
    data_file = folder / f"{recipe}.jsonl"
    data_file.write_text("".join(json.dumps(row) + "\n" for row in case.rows))
    output_dir = folder / recipe
    flags = ["--dataset_name", str(data_file), "--output_dir", str(output_dir), *case.required_flags]
    subprocess.run([sys.executable, "-m", f"recipes.{recipe}", case.model, *flags], check=True)
    return output_dir


def format_prompt(question: str, tokenizer: PreTrainedTokenizerBase) -> str:
    if not tokenizer.chat_template:
        return question + "\n"
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def count_ended_answers(model_name: str | Path) -> str:
    """Return how many of the model's greedy answers to the test questions end within the limit, as in "11 of 12".

    This uses only transformers, and the end tokens that the model's own generation config names.
    """
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    prompts = [format_prompt(row["question"], tokenizer) for row in read_jsonl(SAMPLE_DATA / "test.jsonl")]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=MAX_ANSWER_TOKENS, do_sample=False)
    answers = output[:, inputs.input_ids.shape[1] :].tolist()

    eos_token_id = model.generation_config.eos_token_id
    end_ids = set(eos_token_id) if isinstance(eos_token_id, list) else {eos_token_id}
    ended_count = sum(not end_ids.isdisjoint(answer) for answer in answers)
    return f"{ended_count} of {len(prompts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="The folder for the data and the trained models.")
    parser.add_argument("--recipes", nargs="+", help="Train only these recipes.")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    results = [["recipe", "model", "rows", "stop before", "stop after"]]
    ended_before: dict[str, str] = {}  # by model, since several recipes start from the same one
    for recipe, case in cases_by_recipe().items():
        if args.recipes and recipe not in args.recipes:
            continue
        trained_model = train(recipe, case, args.folder)
        if case.model not in ended_before:
            ended_before[case.model] = count_ended_answers(case.model)
        ended_after = count_ended_answers(trained_model)
        results.append([recipe, case.model, str(len(case.rows)), ended_before[case.model], ended_after])
        print(table(results), flush=True)


if __name__ == "__main__":
    main()
