"""Time the preparation of seeded synthetic chats against TRL's own, with cold caches, each in its own process.

python benchmarks/preparation.py --rows 10000 100000
python benchmarks/preparation.py --large      # the peak memory for a large file, and for a large row
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from recipes import clm, sft
from recipes.config.command import set_library_log_level
from recipes.core.resolve import resolve_settings
from recipes.data.load import load_data
from trainers.runtime.console import table
from trainers.runtime.files import checksum

from speed import peak_resident_bytes


def write_chats(path, count):
    draw = random.Random(0)
    words = "the a of seven apples train river because twice remains green window sum after each".split()
    with path.open("w") as file:
        for _ in range(count):
            roles = ("user", "assistant") * draw.randint(1, 3)
            chat = [{"role": role, "content": " ".join(draw.choices(words, k=draw.randint(5, 40)))} for role in roles]
            file.write(json.dumps({"messages": chat}) + "\n")


def measure(contender, name, path, cache):
    set_library_log_level(40)
    tokenizer = AutoTokenizer.from_pretrained(name)
    values = {
        "model_name_or_path": name,
        "dataset_name": path,
        "output_dir": cache,
        "cache_dir": cache,
        "use_cpu": True,
    }
    settings = resolve_settings(sft.RECIPE, values)
    # TRL prepares data only as a trainer is made, so it gets a model too small to matter.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_embd=8, n_head=1, n_layer=1))
    start = time.perf_counter()
    if contender == "ours":
        load_data(settings.data, sft.RECIPE.format(tokenizer, len(tokenizer), max_length=1024), seed=42)
    else:
        rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache)
        config = SFTConfig(cache, use_cpu=True, assistant_only_loss=True)
        SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return time.perf_counter() - start, peak_resident_bytes()


def write_large_files(folder):
    """Each with a description, its recipe, and the rows to read."""
    write_chats(chats := folder / "chats.jsonl", 10_000)
    rows = ",".join(chats.read_text().splitlines())
    with (folder / "array.json").open("w") as file:
        file.write("[" + rows)
        while file.tell() < 300e6:
            file.write("," + rows)
        file.write("]")
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmf", k=draw.randint(1, 9))) for _ in range(20_000)]
    paragraphs = (" ".join(draw.choices(words, k=100)) + ".\n\n" for _ in range(30_000))
    (folder / "book.md").write_text("".join(paragraphs)[:15_000_000])
    return [
        ("a 300 MB JSON array, the first 100 rows", sft, folder / "array.json", {"dataset_train_split": "train[:100]"}),
        ("the same, the last 100 rows", sft, folder / "array.json", {"dataset_train_split": "train[-100:]"}),
        ("one document of 15 MB", clm, folder / "book.md", {}),
    ]


def prepare(recipe_name, name, path, options):
    set_library_log_level(40)
    recipe, tokenizer = {"sft": sft, "clm": clm}[recipe_name].RECIPE, AutoTokenizer.from_pretrained(name)
    values = {"model_name_or_path": name, "dataset_name": path, "cache_dir": path.parent, "use_cpu": True}
    settings, start = recipe.resolve(values | options | {"output_dir": path.parent}), time.perf_counter()
    load_data(settings.data, recipe.format(tokenizer, len(tokenizer), max_length=1024), seed=42)
    return time.perf_counter() - start, peak_resident_bytes()


def measure_large_files(name):
    rows = [["", "seconds", "peak GB"]]
    with tempfile.TemporaryDirectory() as folder:
        for description, module, path, options in write_large_files(Path(folder)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(prepare, module.RECIPE.name, name, path, options).result()
            rows.append([description, f"{seconds:.1f}", f"{peak / 1e9:.2f}"])
        (stored := Path(folder, "stored")).write_bytes(random.randbytes(100_000_000) * 20)
        start = time.perf_counter()
        checksum(stored)
        rows.append(["the checksum of 2 GB that were just written", f"{time.perf_counter() - start:.2f}", "-"])
    print(table(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contenders", nargs="+", choices=("ours", "TRL"), default=("ours", "TRL"))
    parser.add_argument("--large", action="store_true", help="large files in place of chats")
    args = parser.parse_args()
    if args.large:
        return measure_large_files(args.model)
    rows = [["", "rows", "seconds", "rows/s", "peak GB"]]
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_chats(path := Path(folder, "chats.jsonl"), count)
            for contender in args.contenders:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(
                        measure, contender, args.model, str(path), f"{folder}/{contender}"
                    ).result()
                rows.append([contender, f"{count:,}", f"{seconds:.1f}", f"{count / seconds:,.0f}", f"{peak / 1e9:.2f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
