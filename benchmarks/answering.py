"""Time `recipes generate` against transformers' batched `generate`, and compare their answers.

    python benchmarks/answering.py data/banking77/test.csv              # the 77 labels are in the system prompt
    python benchmarks/answering.py data/banking77/test.csv --unshared   # the questions alone, to a base model

Both are timed as complete commands, including their imports and loading the model.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The script that a user of transformers would write.
TRANSFORMERS_SCRIPT = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, input_file, output_file = sys.argv[1:4]
batch_size, max_new_tokens = map(int, sys.argv[4:])
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

prompts = [json.loads(line)["prompt"] for line in open(input_file)]
if tokenizer.chat_template:
    prompts = tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True)
with open(output_file, "w") as file:
    for start in range(0, len(prompts), batch_size):
        batch = tokenizer(prompts[start : start + batch_size], padding=True, return_tensors="pt")
        output = model.generate(**batch, max_new_tokens=max_new_tokens, do_sample=False)
        for answer in tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True):
            print(json.dumps({"answer": answer}), file=file)
"""
# `recipes.generate` itself imports little, so that its --help is quick. This module does the command's work.
IMPORTS_SCRIPT = "import recipes.tools.generate.answering"


def time_python(*arguments: object) -> float:
    """Run Python with these arguments in a new process, and return how many seconds that took."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def write_prompts(path: Path, banking77_file: str, count: int, has_system_prompt: bool) -> None:
    """Write a seeded sample of Banking77's questions, either as plain text or as chats that list all the labels."""
    with open(banking77_file, newline="") as file:
        rows = list(csv.DictReader(file))
    labels = sorted({row["category"] for row in rows})
    system_message = {"role": "system", "content": "Answer with one of these intents:\n" + "\n".join(labels)}

    with path.open("w") as file:
        for row in random.Random(0).sample(rows, count):
            question = row["text"].strip()
            prompt = [system_message, {"role": "user", "content": question}] if has_system_prompt else question
            file.write(json.dumps({"prompt": prompt}) + "\n")


def read_answers(path: Path) -> list[str]:
    return [json.loads(line)["answer"].strip() for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="Banking77's test.csv.")
    parser.add_argument("--unshared", action="store_true", help="Use no system prompt, so that no prefix is shared.")
    parser.add_argument("--rows", type=int, default=100, help="The number of questions.")
    parser.add_argument("--new_tokens", type=int, default=16, help="The most tokens in an answer.")
    parser.add_argument(
        "--batch_sizes", type=int, nargs="+", default=[8, 32], help="The batch sizes to time transformers with."
    )
    args = parser.parse_args()
    model = BASE_MODEL if args.unshared else INSTRUCT_MODEL

    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "rows.jsonl")
        recipes_output = Path(folder, "recipes.jsonl")
        transformers_output = Path(folder, "transformers.jsonl")
        write_prompts(prompts, args.data, args.rows, has_system_prompt=not args.unshared)

        flags = ["--dataset_name", prompts, "--output_file", recipes_output, "--max_new_tokens", args.new_tokens]
        recipes_seconds = time_python("-m", "recipes.generate", model, *flags, "--use_cpu")
        import_seconds = time_python("-c", IMPORTS_SCRIPT)
        print(f"ours: {recipes_seconds:.1f} s, of which {import_seconds:.1f} are imports")

        for batch_size in args.batch_sizes:
            arguments = [model, prompts, transformers_output, batch_size, args.new_tokens]
            transformers_seconds = time_python("-c", TRANSFORMERS_SCRIPT, *arguments)
            answer_pairs = zip(read_answers(recipes_output), read_answers(transformers_output), strict=False)
            same_count = sum(first == second for first, second in answer_pairs)
            print(
                f"batches of {batch_size}: {transformers_seconds:.1f} s, so ours takes "
                f"{recipes_seconds / transformers_seconds:.2f}. {same_count} answers are the same"
            )


if __name__ == "__main__":
    main()
