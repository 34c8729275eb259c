"""Time `recipes generate` against transformers' batched `generate`, as whole commands, and compare their answers.

python benchmarks/answering.py data/banking77/test.csv              # the 77 labels are in the system prompt
python benchmarks/answering.py data/banking77/test.csv --unshared   # the questions alone, to a base model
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

STOCK = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, folder, size, longest = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
prompts = [json.loads(line)["prompt"] for line in open(f"{folder}/rows.jsonl")]
if tokenizer.chat_template:
    prompts = tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True)
with open(f"{folder}/stock.jsonl", "w") as file:
    for start in range(0, len(prompts), int(size)):
        batch = tokenizer(prompts[start : start + int(size)], padding=True, return_tensors="pt")
        output = model.generate(**batch, max_new_tokens=int(longest), do_sample=False)
        for answer in tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True):
            print(json.dumps({"answer": answer}), file=file)
"""


def seconds(*command):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="Banking77's test.csv")
    parser.add_argument("--unshared", action="store_true")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--new_tokens", type=int, default=16)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[8, 32], help="transformers'")
    args = parser.parse_args()
    model = "HuggingFaceTB/SmolLM2-135M" + ("" if args.unshared else "-Instruct")
    with open(args.data, newline="") as file:
        rows = list(csv.DictReader(file))
    system = "Answer with one of these intents:\n" + "\n".join(sorted({row["category"] for row in rows}))
    prompts = [row["text"].strip() for row in random.Random(0).sample(rows, args.rows)]
    if not args.unshared:
        prompts = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in prompts]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

        def answers(name):
            return [json.loads(line)["answer"].strip() for line in Path(folder, name).read_text().splitlines()]

        flags = ["--dataset_name", f"{folder}/rows.jsonl", "--output_file", f"{folder}/ours.jsonl"]
        ours = seconds("-m", "recipes.generate", model, *flags, "--max_new_tokens", args.new_tokens, "--use_cpu")
        print(
            f"ours: {ours:.1f} s, of which {seconds('-c', 'import recipes.tools.generate.answering'):.1f} are imports"
        )
        for size in args.batch_sizes:
            stock = seconds("-c", STOCK, model, folder, size, args.new_tokens)
            same = sum(map(str.__eq__, answers("ours.jsonl"), answers("stock.jsonl")))
            print(f"batches of {size}: {stock:.1f} s, so ours takes {ours / stock:.2f}. {same} answers are the same")


if __name__ == "__main__":
    main()
