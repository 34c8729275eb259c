"""Time sft and dpo on pictures of receipts against TRL's own trainers, or measure the memory that images take.

    python examples/make_receipts.py data/receipts
    python benchmarks/images.py data/receipts/train sft dpo
    python benchmarks/images.py data/receipts/train --memory 1000 10000

Each measurement has its own process.
"""

import argparse
import contextlib
import importlib
import io
import json
import resource
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoProcessor, Trainer

from recipes import sft

from fresh_process import in_new_process
from peers import use_default_kernel_caches

Row = dict[str, Any]
TrainerFactory = Callable[[str, list[Row], str], Trainer]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR_KWARGS = {"do_image_splitting": False}
SHARED_SETTINGS: dict[str, object] = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 1,
    "learning_rate": 1e-4,
    "bf16": False,
    "use_cpu": True,
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
    "activation_checkpointing": False,
    "train_sampling_strategy": "sequential",
}
RECIPE_SETTINGS = SHARED_SETTINGS | {
    "model_name_or_path": MODEL,
    "processor_kwargs": PROCESSOR_KWARGS,
    "use_peft": True,
}
BATCHES_TO_LOAD = 100  # for --memory


def read_rows(folder: Path, recipe: str, count: int) -> list[Row]:
    """Return the folder's first receipts as TRL's conversational rows for sft or dpo, each with its image's path."""

    def answer_turn(text: str) -> list[Row]:
        return [{"role": "assistant", "content": text}]

    rows = []
    for line in (folder / "metadata.jsonl").read_text().splitlines()[:count]:
        receipt = json.loads(line)
        row: Row = {
            "images": [str((folder / receipt["file_name"]).resolve())],
            "prompt": [{"role": "user", "content": receipt["question"]}],
        }
        if recipe == "dpo":
            row["chosen"] = answer_turn(receipt["answer"])
            row["rejected"] = answer_turn(receipt["answer"].replace("-", "/"))  # The date is in the wrong format.
        else:
            row["completion"] = answer_turn(receipt["answer"])
        rows.append(row)
    return rows


def recipe_trainer(recipe: str, rows: list[Row], output_dir: str) -> Trainer:
    module = importlib.import_module(f"recipes.{recipe}")
    return module.build(RECIPE_SETTINGS, dataset_name=rows, output_dir=output_dir)


def trl_trainer(recipe: str, rows: list[Row], output_dir: str) -> Trainer:
    """Build the unmodified TRL trainer that corresponds to the recipe, with LoRA on the language model only."""
    use_default_kernel_caches()
    config_class = getattr(trl, f"{recipe.upper()}Config")
    trainer_class = getattr(trl, f"{recipe.upper()}Trainer")
    rows_with_images = [row | {"images": [Image.open(path) for path in row["images"]]} for row in rows]
    return trainer_class(
        MODEL,
        args=config_class(output_dir, max_length=None, **SHARED_SETTINGS),
        train_dataset=Dataset.from_list(rows_with_images),
        processing_class=AutoProcessor.from_pretrained(MODEL, **PROCESSOR_KWARGS),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r"model\.text_model\..*_proj"),
    )


def epoch_seconds(make_trainer: TrainerFactory, recipe: str, rows: list[Row]) -> float:
    """Return how long one epoch over the rows takes, including any pass of the reference model."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = make_trainer(recipe, rows, folder)
        start = time.perf_counter()
        trainer.train()
        return time.perf_counter() - start


def write_distinct_copies(row: Row, count: int, folder: Path) -> Path:
    """Write `count` copies of a row, each with its number drawn onto its image. Return the file of the rows."""
    path = folder / "rows.jsonl"
    with path.open("w") as file:
        for number in range(count):
            image = Image.open(row["images"][0])
            ImageDraw.Draw(image).text((0, 0), str(number), "black")
            image.save(folder / f"{number}.jpg")
            file.write(json.dumps(row | {"images": [f"{number}.jpg"]}) + "\n")
    return path


def peak_megabytes(folder: Path, image_count: int) -> float:
    """Prepare so many different images for sft, load some batches, and return the peak memory, weights included."""
    [row] = read_rows(folder, "sft", 1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        data_file = write_distinct_copies(row, image_count, Path(scratch))
        trainer = sft.build(RECIPE_SETTINGS, dataset_name=str(data_file), output_dir=f"{scratch}/run")
        for _ in islice(trainer.get_train_dataloader(), BATCHES_TO_LOAD):
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="A folder of receipts, with a metadata.jsonl.")
    parser.add_argument("recipes", nargs="*", help="The recipes to time: sft, dpo or both.")
    parser.add_argument("--rows", type=int, default=8, help="The number of receipts in the timed epoch.")
    parser.add_argument("--repeats", type=int, default=2, help="How often TRL and the recipe are timed, in turns.")
    parser.add_argument(
        "--memory", type=int, nargs="+", default=[], help="Measure the peak memory for these numbers of images."
    )
    args = parser.parse_args()

    for recipe in args.recipes:
        rows = read_rows(args.folder, recipe, args.rows)
        for _ in range(args.repeats):
            trl_seconds = in_new_process(epoch_seconds, trl_trainer, recipe, rows)
            recipe_seconds = in_new_process(epoch_seconds, recipe_trainer, recipe, rows)
            speed_up = trl_seconds / recipe_seconds
            print(f"{recipe}: TRL {trl_seconds:.1f} s, ours {recipe_seconds:.1f} s, {speed_up:.2f}x", flush=True)
    for image_count in args.memory:
        megabytes = in_new_process(peak_megabytes, args.folder, image_count)
        print(f"{image_count:,} images: {megabytes:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
