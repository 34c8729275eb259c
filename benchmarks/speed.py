"""Time a recipe against TRL at its defaults and TRL tuned: each in its own process, on the same batches.

python benchmarks/speed.py dpo --data pairs.jsonl --batch_size 4
python benchmarks/speed.py sft --random_1b      # on a GPU; nothing is downloaded
"""

import argparse
import contextlib
import importlib
import io
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from trl.trainer.utils import pad

from recipes.command import set_library_log_level
from recipes.run import run
from trainers.compact.layout import find_layout
from trainers.models.tokenizer import TEMPLATES
from trainers.runtime.console import table

CONTENDERS = ("ours", "TRL default", "TRL tuned")
WORDS = "the a of seven apples train river because twice remains green window sum after each".split()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_train_begin(self, *_, **__):
        self.loop_start = self.last = now()

    def on_step_end(self, *_, **__):
        self.seconds.append(now() - self.last)
        self.last = now()


def shared_settings(args, folder):
    return {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": args.batch_size,
        "max_length": args.max_length,
        "num_train_epochs": args.epochs,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": True,
        "learning_rate": 2e-5,  # the same on all sides, so that their losses can be compared
        "use_cpu": DEVICE == "cpu",
    }


def our_settings(args, folder, rows="rows.jsonl"):
    data = {"model_name_or_path": args.model, "dataset_name": str(folder / rows)}
    return shared_settings(args, folder) | data | {"use_peft": not args.full}


def stock_trainer(args, folder, tuned):
    settings = shared_settings(args, folder) | {"model_init_kwargs": {"use_kernels": False}}  # as ours: no download
    rows = [json.loads(line) for line in (folder / "rows.jsonl").open()]
    if args.recipe == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    elif args.recipe == "kto":  # split in our order, so that the same seed shuffles both alike
        sides = {"chosen": True, "rejected": False}
        rows = [
            {"prompt": row["prompt"], "completion": row[side], "label": sides[side]} for row in rows for side in sides
        ]
    elif args.recipe == "clm":
        rows = [{"input_ids": json.loads(line)["input_ids"]} for line in (folder / "tokens.jsonl").open()]
    if tuned:
        settings |= {"activation_checkpointing": False}
        settings["model_init_kwargs"]["dtype"] = "float32" if args.full else "bfloat16"
        # On a GPU, TRL's own padding spares cuDNN new shapes, and SDPA would mask one long row with a dense matrix.
        if DEVICE == "cpu" and args.recipe == "sft":
            settings["padding_free"] = True
    name = {"dpo": "DPO", "kto": "KTO", "reward": "Reward"}.get(args.recipe, "SFT")
    task = "SEQ_CLS" if args.recipe == "reward" else "CAUSAL_LM"
    lora = None if args.full else LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)
    config = getattr(trl, f"{name}Config")(**settings)
    return getattr(trl, f"{name}Trainer")(
        args.model, args=config, train_dataset=Dataset.from_list(rows), peft_config=lora
    )


def measure(contender, args, folder):
    set_library_log_level(40)
    if contender == "ours":
        trainer = importlib.import_module(f"recipes.{args.recipe}").build(our_settings(args, folder))
        if args.recipe == "clm":
            trainer.train_dataset = trainer.train_dataset.select(range(args.steps * args.batch_size))
    else:
        trainer = stock_trainer(args, folder, tuned=contender == "TRL tuned")
    trainer.add_callback(timer := StepTimer())
    start = now()
    loss = trainer.train().training_loss
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else peak_resident_bytes()
    return {
        "steps": timer.seconds,
        "before": timer.loop_start - start,
        "whole": now() - start,
        "peak": peak,
        "loss": loss,
        "path": "compact" if getattr(trainer, "compact", None) else "stock",
    }


def peak_resident_bytes():
    # Linux's ru_maxrss starts from the parent's peak, and VmHWM doesn't.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def write_rows(args, folder):
    """As many rows as the steps take, and their tokens."""
    draw, count = random.Random(0), args.steps * args.batch_size

    def text(low, high):
        return " ".join(draw.choices(WORDS, k=draw.randint(low, high)))

    if args.data:
        rows = [json.loads(line) for line in Path(args.data).read_bytes().splitlines()]
        draw.shuffle(rows)
    elif args.recipe == "clm":
        rows = [{"text": text(args.max_length, 2 * args.max_length)} for _ in range(count)]
    else:
        sides = {"prompt": ("user", args.prompt_words // 3, args.prompt_words)}
        sides |= dict.fromkeys(("chosen", "rejected"), ("assistant", 30, 200))
        rows = [{k: [{"role": role, "content": text(*n)}] for k, (role, *n) in sides.items()} for _ in range(count)]
    needed = {"clm": None, "kto": count // 2}.get(args.recipe, count)  # a pair is two of KTO's examples
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:needed]))
    recipe = importlib.import_module(f"recipes.{args.recipe}").RECIPE
    with contextlib.redirect_stdout(io.StringIO()):
        run(recipe, our_settings(args, folder), dry_run=True, dump_tokens=str(folder / "tokens.jsonl"))
    lines = (folder / "tokens.jsonl").read_text().splitlines(keepends=True)[:count]
    (folder / "tokens.jsonl").write_text("".join(lines))
    return [json.loads(line) for line in lines]


def useful_flops(args, records):
    """The products that no method can skip: each distinct prefix once, and the head where a token is scored."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config := AutoConfig.from_pretrained(args.model))
    body = sum(p.numel() for name, p in model.base_model.named_parameters() if "embed" not in name)
    if args.recipe == "kto":
        records = list(Dataset.from_list(records).shuffle(seed=42))
    totals = Counter()

    def forward_flops(rows, scored):
        ids = pad([torch.tensor(row) for row in rows], -1)
        positions = find_layout(ids, ids >= 0).position_ids
        totals.update(distinct=positions.numel(), padded=ids.numel())
        products = 2 * (body * positions.numel() + config.vocab_size * config.hidden_size * scored)
        return products, 4 * config.num_hidden_layers * config.hidden_size * int((positions + 1).sum())

    reference_passes = 1 if args.recipe in ("dpo", "kto") else 0
    for start in range(0, len(records), args.batch_size):
        batch = records[start : start + args.batch_size]
        if "labels" in batch[0]:
            rows = [record["input_ids"] for record in batch]
            scored = sum(label != -100 for record in batch for label in record["labels"][1:])
        else:
            sides = ["completion_ids"] if args.recipe == "kto" else ["chosen_ids", "rejected_ids"]
            rows = [record["prompt_ids"] + record[side] for record in batch for side in sides]
            scored = 0 if args.recipe == "reward" else sum(len(record[side]) for record in batch for side in sides)
        products, attention = forward_flops(rows, scored)
        totals["flops"] += args.epochs * (products * (3 if args.full else 2) + attention * 3)
        totals["flops"] += reference_passes * (products + attention)
        if args.recipe == "kto":  # each prompt with its neighbour's completion, without gradients
            rows = [record["prompt_ids"] + batch[index - 1]["completion_ids"] for index, record in enumerate(batch)]
            totals["flops"] += (args.epochs + reference_passes) * sum(forward_flops(rows, scored))
    return totals["flops"], totals["distinct"] / totals["padded"]


def matrix_rate():
    size = 8192 if DEVICE == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    best = float("inf")
    for _ in range(10):
        start = now()
        matrix @ matrix
        best = min(best, now() - start)
    return 2 * size**3 / best


def save_random_model(folder, is_tiny=False):
    """A Llama of the 1B shape, and a tokenizer with one token for each synthetic word."""
    width, layers, vocab_size = (64, 1, 256) if is_tiny else (2048, 16, 128256)
    shape = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "vocab_size": vocab_size,
    }
    config = LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokens = ["<unk>", "<|im_start|>", "<|im_end|>", "user", "assistant", *WORDS]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(tokens[:3])
    options = {"eos_token": "<|im_end|>", "chat_template": TEMPLATES["chatml"]}
    PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=("sft", "dpo", "kto", "reward", "clm"))
    parser.add_argument("--data", help="JSON Lines of chat pairs, or of text for clm; by default seeded synthetic rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random_1b", action="store_true", help="random weights of a 1B Llama, for synthetic rows")
    parser.add_argument("--prompt_words", type=int, default=300, help="the most in a synthetic prompt")
    parser.add_argument("--full", action="store_true", help="train all weights, not LoRA of rank 16")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max_length", type=int, default=1536)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.random_1b:
            args.model = save_random_model(folder / "model")
        flops, distinct = useful_flops(args, write_rows(args, folder))
        rows = [["", "s/step (range)", "reference pass", "whole run", "peak GB", "GFLOP/s", "useful", "mean loss"]]
        for contender in args.contenders:
            rate = matrix_rate()  # each time, as a shared machine's speed drifts
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(measure, contender, args, folder).result()
            steps = result["steps"][1:] or result["steps"]  # the first one warms up
            rows.append([
                contender,
                f"{statistics.median(steps):.2f} ({min(steps):.2f}-{max(steps):.2f})",
                f"{result['before']:.1f}",
                f"{result['whole']:.1f}",
                f"{result['peak'] / 1e9:.2f}",
                f"{rate / 1e9:.0f}",
                f"{flops / result['whole'] / rate:.0%}",
                f"{result['loss']:.4f}",
            ])  # fmt: skip
    print(f"\n{args.recipe} on {DEVICE}: {distinct:.0%} of the padded positions are distinct\n{table(rows)}")


if __name__ == "__main__":
    main()
