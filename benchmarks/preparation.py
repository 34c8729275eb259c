"""Time how fast this package and TRL read and tokenise seeded synthetic chats.

    python benchmarks/preparation.py --rows 10000 100000
    python benchmarks/preparation.py --large      # the time and peak memory for a large file, and for a large row

Each measurement has its own process, and starts with empty caches.
"""

import argparse
import json
import logging
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import datasets
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from recipes import clm, sft
from recipes.config.command import set_library_log_level
from recipes.core.resolve import resolve_settings
from recipes.data.load import load_data
from trainers.runtime.console import table
from trainers.runtime.files import checksum

from fresh_process import in_new_process
from speed import WORDS, peak_resident_bytes

CONTENDERS = ("ours", "TRL")  # "ours" is this package.
RECIPES = {"sft": sft.RECIPE, "clm": clm.RECIPE}
MAX_LENGTH = 1024
SEED = 42


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


class LargeFileCase(NamedTuple):
    description: str
    recipe_name: str
    path: Path
    settings: dict[str, str]  # further settings, which select the rows to read


def write_chats(path: Path, count: int) -> None:
    """Write chats of one to three exchanges of random words, as JSON Lines."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for role in ("user", "assistant") * rng.randint(1, 3):
                words = rng.choices(WORDS, k=rng.randint(5, 40))
                messages.append({"role": role, "content": " ".join(words)})
            file.write(json.dumps({"messages": messages}) + "\n")


def prepare_chats(contender: str, model_name: str, path: str, cache_dir: str) -> Cost:
    """Let one of `CONTENDERS` read and tokenise a file of chats for sft, and return the cost."""
    set_library_log_level(logging.ERROR)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    values = {
        "model_name_or_path": model_name,
        "dataset_name": path,
        "output_dir": cache_dir,
        "cache_dir": cache_dir,
        "use_cpu": True,
    }
    settings = resolve_settings(sft.RECIPE, values)
    # TRL prepares data only while a trainer is being built, so it gets a model that is too small to matter.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_embd=8, n_head=1, n_layer=1))

    start = time.perf_counter()
    if contender == "ours":
        load_data(settings.data, sft.RECIPE.format(tokenizer, len(tokenizer), max_length=MAX_LENGTH), seed=SEED)
    else:
        rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache_dir)
        config = SFTConfig(cache_dir, use_cpu=True, assistant_only_loss=True)
        SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return Cost(time.perf_counter() - start, peak_resident_bytes())


def measure_chats(model_name: str, row_counts: Sequence[int], contenders: Sequence[str]) -> None:
    """Print a table of each contender's time and memory for each number of chats."""
    rows = [["", "rows", "seconds", "rows/s", "peak GB"]]
    for count in row_counts:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            write_chats(path, count)
            for contender in contenders:
                cost = in_new_process(prepare_chats, contender, model_name, str(path), f"{folder}/{contender}")
                rows.append([
                    contender,
                    f"{count:,}",
                    f"{cost.seconds:.1f}",
                    f"{count / cost.seconds:,.0f}",
                    f"{cost.peak_bytes / 1e9:.2f}",
                ])  # fmt: skip
    print(table(rows))


def write_large_array(folder: Path) -> Path:
    """Write a JSON array of 300 MB that repeats the same 10,000 chats, and return its path."""
    chats = folder / "chats.jsonl"
    write_chats(chats, 10_000)
    items = ",".join(chats.read_text().splitlines())

    path = folder / "array.json"
    with path.open("w") as file:
        file.write("[" + items)
        while file.tell() < 300e6:
            file.write("," + items)
        file.write("]")
    return path


def write_large_document(folder: Path) -> Path:
    """Write a Markdown document of 15 MB in made-up words, and return its path."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmf", k=rng.randint(1, 9))) for _ in range(20_000)]
    paragraphs = (" ".join(rng.choices(words, k=100)) + ".\n\n" for _ in range(30_000))
    path = folder / "book.md"
    path.write_text("".join(paragraphs)[:15_000_000])
    return path


def prepare_large_file(case: LargeFileCase, model_name: str) -> Cost:
    """Let this package read and tokenise a large file, and return the cost."""
    set_library_log_level(logging.ERROR)
    recipe = RECIPES[case.recipe_name]
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    values = {
        "model_name_or_path": model_name,
        "dataset_name": case.path,
        "output_dir": case.path.parent,
        "cache_dir": case.path.parent,
        "use_cpu": True,
        **case.settings,
    }
    settings = resolve_settings(recipe, values)

    start = time.perf_counter()
    load_data(settings.data, recipe.format(tokenizer, len(tokenizer), max_length=MAX_LENGTH), seed=SEED)
    return Cost(time.perf_counter() - start, peak_resident_bytes())


def checksum_seconds(folder: Path) -> float:
    """Write a file of 2 GB, and return how long its checksum takes."""
    path = folder / "stored"
    path.write_bytes(random.randbytes(100_000_000) * 20)
    start = time.perf_counter()
    checksum(path)
    return time.perf_counter() - start


def measure_large_files(model_name: str) -> None:
    """Print a table of this package's time and memory for single large files."""
    rows = [["", "seconds", "peak GB"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        array = write_large_array(folder)
        document = write_large_document(folder)
        first_rows = {"dataset_train_split": "train[:100]"}
        last_rows = {"dataset_train_split": "train[-100:]"}
        cases = [
            LargeFileCase("a 300 MB JSON array, the first 100 rows", "sft", array, first_rows),
            LargeFileCase("the same, the last 100 rows", "sft", array, last_rows),
            LargeFileCase("one document of 15 MB", "clm", document, {}),
        ]
        for case in cases:
            cost = in_new_process(prepare_large_file, case, model_name)
            rows.append([case.description, f"{cost.seconds:.1f}", f"{cost.peak_bytes / 1e9:.2f}"])
        rows.append(["the checksum of 2 GB that were just written", f"{checksum_seconds(folder):.2f}", "-"])
    print(table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000], help="The numbers of chats to time.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer is used.")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help='What to time. "ours" is this package.'
    )
    parser.add_argument("--large", action="store_true", help="Measure single large files instead of chats.")
    args = parser.parse_args()
    if args.large:
        measure_large_files(args.model)
    else:
        measure_chats(args.model, args.rows, args.contenders)


if __name__ == "__main__":
    main()
