"""Time a recipe against TRL at its defaults, tuned, and with `speed_up`: each in its own process, on the same batches.

python benchmarks/speed.py dpo --data pairs.jsonl --batch_size 4
python benchmarks/speed.py dpo --data ranked.jsonl --prompts 4
python benchmarks/speed.py sft --system_words 1000
python benchmarks/speed.py grpo --prompt_words 570 --new_tokens 32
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
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

from recipes.config.command import set_library_log_level
from recipes.config.hardware import pick_precision
from recipes.run import run
from trainers import speed_up
from trainers.models.tokenizer import TEMPLATES
from trainers.runtime.console import table
from trainers.runtime.wrapping import wrap_method

CONTENDERS = ("ours", "TRL default", "TRL tuned", "TRL tuned + speed_up")
WORDS = "the a of seven apples train river because twice remains green window sum after each".split()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# What the product picks here, on all sides. Each side's process gets the same arguments.
PRECISION = pick_precision({"use_peft": True} | ({"bf16": False} if "--fp32" in sys.argv else {}), DEVICE, {})


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_train_begin(self, *_, **__):
        self.last = now()

    def on_step_end(self, *_, **__):
        self.seconds.append(now() - self.last)
        self.last = now()


def varied(completion_ids, **_):
    """A reward that no group ties on, so that no step is skipped."""
    return [float(sum(ids) % 1000) for ids in completion_ids]


def shared_settings(args, folder):
    settings = {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": args.batch_size,
        "num_train_epochs": args.epochs,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": PRECISION["bf16"],
        "fp16": PRECISION["fp16"],
        "learning_rate": 2e-5,  # the same on all sides, so that their losses can be compared
        "use_cpu": DEVICE == "cpu",
    }
    settings |= {"torch_compile": args.compile, "use_liger_kernel": args.liger}
    if args.recipe != "grpo":
        return settings | {"max_length": args.max_length, "train_sampling_strategy": "sequential"}
    lengths = {"max_completion_length": args.new_tokens, "generation_kwargs": {"min_new_tokens": args.new_tokens}}
    return settings | lengths | {"num_generations": args.batch_size, "beta": args.beta}


def our_settings(args, folder):
    settings = shared_settings(args, folder) | {"model_name_or_path": args.model, "use_peft": not args.full}
    settings["compact"] = args.compact
    if args.recipe == "grpo":
        settings["reward_funcs"] = varied
    if args.prompts:
        settings["train_sampling_strategy"] = "group_by_prompt"
        settings["per_device_train_batch_size"] = args.grouped_batch_size
    return settings | {"dataset_name": str(folder / "rows.jsonl")}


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
    if args.prompts:  # the same rows a step as ours, which wouldn't fit into one batch here
        settings["gradient_accumulation_steps"] = max(args.grouped_batch_size // args.batch_size, 1)
    if tuned:
        settings |= {"activation_checkpointing": False}
        settings["model_init_kwargs"]["dtype"] = "float32" if args.full else PRECISION["dtype"]
        if args.flash:
            settings["model_init_kwargs"]["attn_implementation"] = args.flash
        # On a GPU, SDPA would mask one long row with a dense matrix. So would a CPU's, which costs more only if long.
        if (args.flash or DEVICE == "cpu") and args.recipe == "sft" and not args.padded:
            settings["padding_free"] = True
    name = {"grpo": "GRPO", "dpo": "DPO", "kto": "KTO", "reward": "Reward"}.get(args.recipe, "SFT")
    task = "SEQ_CLS" if args.recipe == "reward" else "CAUSAL_LM"
    lora = None if args.full else LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)
    config = getattr(trl, f"{name}Config")(**settings)
    rewards = {"reward_funcs": varied} if args.recipe == "grpo" else {}
    return getattr(trl, f"{name}Trainer")(
        args.model, args=config, train_dataset=Dataset.from_list(rows), peft_config=lora, **rewards
    )


def make_trainer(contender, args, folder):
    if contender != "ours":
        return stock_trainer(args, folder, tuned=contender != "TRL default")
    trainer = importlib.import_module(f"recipes.{args.recipe}").build(our_settings(args, folder))
    if args.recipe == "clm":
        trainer.train_dataset = trainer.train_dataset.select(range(args.steps * args.batch_size))
    return trainer


def measure(contender, args, folder, callbacks=()):
    set_library_log_level(40)
    trainer, timer = make_trainer(contender, args, folder), StepTimer()
    for callback in (timer, *callbacks):
        trainer.add_callback(callback)
    reference = []  # the seconds of each table's scoring
    if hasattr(trainer, "tabulate_reference"):

        @wrap_method(trainer)
        def _fill(stock, *arguments):
            began = now()
            stock(*arguments)
            reference.append(now() - began)

    start = now()
    if contender.endswith("speed_up"):
        speed_up(trainer)
    loss = trainer.train().training_loss
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else peak_resident_bytes()
    return {
        "steps": timer.seconds,
        "reference": sum(reference),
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
        if args.prompts:
            chosen = list(dict.fromkeys(str(row["prompt"]) for row in rows))[: args.prompts]
            count = len(rows := [row for row in rows if str(row["prompt"]) in chosen])
    elif args.recipe == "grpo":
        rows = [{"prompt": [{"role": "user", "content": text(*[args.prompt_words] * 2)}]} for _ in range(args.steps)]
    elif args.recipe == "clm":
        rows = [{"text": text(args.max_length, 2 * args.max_length)} for _ in range(count)]
    else:
        sides = {"prompt": ("user", args.prompt_words // 3, args.prompt_words)}
        sides |= dict.fromkeys(("chosen", "rejected"), ("assistant", 30, 200))
        rows = [{k: [{"role": role, "content": text(*n)}] for k, (role, *n) in sides.items()} for _ in range(count)]
    if args.system_words:
        system = {"role": "system", "content": text(args.system_words, args.system_words)}
        rows = [row | {"prompt": [system, *row["prompt"]]} for row in rows]
    needed = {"clm": None, "kto": count // 2}.get(args.recipe, count)  # a pair is two of KTO's examples
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:needed]))
    recipe = importlib.import_module(f"recipes.{args.recipe}").RECIPE
    with contextlib.redirect_stdout(io.StringIO()):
        run(recipe, our_settings(args, folder), dry_run=True, dump_tokens=str(folder / "tokens.jsonl"))
    lines = (folder / "tokens.jsonl").read_text().splitlines(keepends=True)[:count]
    (folder / "tokens.jsonl").write_text("".join(lines))
    return [json.loads(line) for line in lines]


def save_random_model(folder, is_tiny=False, layers=None):
    """A Llama of the 1B shape, and a tokenizer with one token for each synthetic word."""
    width, depth, vocab_size = (64, 1, 256) if is_tiny else (2048, 16, 128256)
    shape = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers or depth,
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


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=("sft", "dpo", "kto", "reward", "clm", "grpo"))
    parser.add_argument("--data", help="JSON Lines of chat pairs, or of text for clm; by default seeded synthetic rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random_1b", action="store_true", help="random weights of a 1B Llama, for synthetic rows")
    parser.add_argument("--prompt_words", type=int, default=300, help="the most in a synthetic prompt")
    parser.add_argument("--system_words", type=int, default=0, help="in a system prompt that all rows share")
    parser.add_argument("--compact", choices=("auto", "on", "off"), default="auto")
    parser.add_argument("--compile", action="store_true", help="torch.compile, on all sides")
    parser.add_argument("--liger", action="store_true", help="Liger's layers, on all sides")
    parser.add_argument("--flash", help="TRL tuned's attention, such as flash_attention_2; sft is then padding-free")
    parser.add_argument("--padded", action="store_true", help="TRL tuned's sft is not padding-free")
    parser.add_argument("--fp32", action="store_true", help="also where the hardware has bf16")
    parser.add_argument("--full", action="store_true", help="train all weights, not LoRA of rank 16")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--prompts", type=int, help="an epoch over all rows of that many prompts, which ours groups")
    parser.add_argument("--grouped_batch_size", type=int, default=8, help="ours, with --prompts")
    parser.add_argument("--new_tokens", type=int, default=64, help="in each of grpo's answers; a batch is one group")
    parser.add_argument("--beta", type=float, default=0.04, help="grpo's; 0 has no reference pass")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max_length", type=int, default=1536)
    return parser.parse_args(argv)


def main():
    args = parse()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.random_1b:
            args.model = save_random_model(folder / "model")
        records, results = write_rows(args, folder), {}
        for contender in args.contenders:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[contender] = pool.submit(measure, contender, args, folder).result()
    rows = [["", "s/step (range)", "reference pass", "whole run", "peak GB", "mean loss", "ours: speed", "memory"]]
    for contender, result in results.items():
        steps, ours = result["steps"][1:] or result["steps"], results.get("ours", result)  # the first step warms up
        rows.append([
            contender,
            f"{statistics.median(steps):.2f} ({min(steps):.2f}-{max(steps):.2f})",
            f"{result['reference']:.1f}",
            f"{result['whole']:.1f}",
            f"{result['peak'] / 1e9:.2f}",
            f"{result['loss']:.4f}",
            f"{result['whole'] / ours['whole']:.2f} x",
            f"{ours['peak'] / result['peak']:.2f}",
        ])  # fmt: skip
    prompt = statistics.mean(len(record.get("prompt_ids", ())) for record in records)
    about = f"{len(records)} rows" + (f", with {prompt:.0f} tokens in a prompt" if prompt else "")
    print(f"\n{args.recipe} on {DEVICE} in {PRECISION['dtype']}: {about}\n{table(rows)}")


if __name__ == "__main__":
    main()
