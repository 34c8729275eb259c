"""Time a recipe against TRL at its defaults, tuned TRL, and tuned TRL with `speed_up`.

Each of these contenders trains in its own process, on the same batches.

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
import logging
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Trainer, TrainerCallback

from recipes.config.command import set_library_log_level
from recipes.config.hardware import pick_precision
from recipes.run import run
from trainers import speed_up
from trainers.models.tokenizer import TEMPLATES
from trainers.runtime.console import table
from trainers.runtime.wrapping import wrap_method

import peak
from fresh_process import in_new_process
from peers import use_default_kernel_caches
from ranges import span

Row = dict[str, Any]
Settings = dict[str, Any]

CONTENDERS = ("ours", "TRL default", "TRL tuned", "TRL tuned + speed_up")  # "ours" is this package's recipe.
# How the names of TRL's config and trainer classes start, for each recipe.
TRL_PREFIXES = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward": "Reward", "clm": "SFT", "grpo": "GRPO"}
WORDS = "the a of seven apples train river because twice remains green window sum after each".split()
ANSWER_WORDS = (30, 200)  # the fewest and the most words in a synthetic answer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# All contenders use the precision that a recipe would choose on this machine. Each contender's process inherits the
# command line, and so finds the same precision when it imports this module.
PRECISION = pick_precision({"use_peft": True} | ({"bf16": False} if "--fp32" in sys.argv else {}), DEVICE, {})


class Measurement(NamedTuple):
    """The result of one contender's training run."""

    step_seconds: list[float]
    reference_seconds: float  # the recipe's pass of the reference model, which comes before the first step
    total_seconds: float
    peak_bytes: int
    mean_loss: float
    used_fast_path: bool
    share_of_peak: str  # how near the recipe's steps come to a CPU's best rate, as a sentence. It is empty otherwise.


# Measuring.


def now() -> float:
    """Return the time in seconds, after waiting for the GPU to finish its queued work."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_resident_bytes() -> int:
    """Return the most RAM that this process has used so far."""
    # On Linux, ru_maxrss starts from the parent process's peak, and VmHWM doesn't.
    status = Path("/proc/self/status")
    if status.exists():
        kilobytes = status.read_text().partition("VmHWM:")[2].split()[0]
        return int(kilobytes) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class StepTimer(TrainerCallback):
    """Records how many seconds each training step takes, including the loading of its batch."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.step_start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self.step_start)
        self.step_start = now()


def time_reference_passes(trainer: Trainer) -> list[float]:
    """Return a list that receives the seconds of each pass in which the trainer fills a table of reference scores.

    The list stays empty for a trainer without such tables.
    """
    seconds: list[float] = []
    if hasattr(trainer, "tabulate_reference"):

        @wrap_method(trainer)
        def _fill(original: Callable[..., None], *args: Any) -> None:
            start = now()
            original(*args)
            seconds.append(now() - start)

    return seconds


def measure(contender: str, args: Namespace, folder: Path, callbacks: Sequence[TrainerCallback] = ()) -> Measurement:
    """Train one contender on the rows that `write_rows` saved in `folder`. Building the trainer isn't timed."""
    set_library_log_level(logging.ERROR)
    shutil.rmtree(folder / "run", ignore_errors=True)  # A recipe would reuse an earlier run's reference scores.
    if contender in ("TRL default", "TRL tuned"):
        use_default_kernel_caches()
    trainer = make_trainer(contender, args, folder)
    timer = StepTimer()
    for callback in (timer, *callbacks):
        trainer.add_callback(callback)
    reference_passes = time_reference_passes(trainer)

    start = now()
    if contender.endswith("speed_up"):
        speed_up(trainer)
    mean_loss = trainer.train().training_loss
    total_seconds = now() - start
    peak_bytes = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else peak_resident_bytes()
    return Measurement(
        step_seconds=timer.seconds,
        reference_seconds=sum(reference_passes),
        total_seconds=total_seconds,
        peak_bytes=peak_bytes,
        mean_loss=mean_loss,
        used_fast_path=bool(getattr(trainer, "compact", None)),
        share_of_peak=describe_share_of_peak(trainer, args, folder, timer.seconds) if contender == "ours" else "",
    )


def describe_share_of_peak(trainer: Trainer, args: Namespace, folder: Path, step_seconds: list[float]) -> str:
    """Return a sentence that compares the steps after the first with their matrix products at the CPU's best rate."""
    has_known_batches = args.recipe in ("sft", "clm") and not args.prompts and args.epochs == 1
    if DEVICE != "cpu" or not has_known_batches or len(step_seconds) < 2:
        return ""
    records = read_jsonl(folder / "tokens.jsonl")
    batches = [records[start : start + args.batch_size] for start in range(0, len(records), args.batch_size)]
    operations = statistics.mean(peak.operations_in_step(trainer.model, batch) for batch in batches[1:])
    rate = peak.peak_operations_per_second(torch.bfloat16 if PRECISION["bf16"] else torch.float32)
    mean_seconds = statistics.mean(step_seconds[1:])
    return (
        f"A step takes {mean_seconds:.2f} s, and its matrix products would take {operations / rate:.2f} s at this "
        f"CPU's {rate / 1e9:.0f} GFLOPS: {operations / rate / mean_seconds:.0%} of the peak."
    )


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    """Keep one core busy inside the block, as another program on a laptop would."""
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


# The contenders' trainers.


def varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Return arbitrary rewards that differ within a group, so that no step is skipped for lack of advantages."""
    return [float(sum(ids) % 1000) for ids in completion_ids]


def shared_settings(args: Namespace, folder: Path) -> Settings:
    """Return the settings that all contenders get."""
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
        "learning_rate": 2e-5,  # With the same rate, the contenders' losses can be compared.
        "use_cpu": DEVICE == "cpu",
        "torch_compile": args.compile,
        "use_liger_kernel": args.liger,
    }
    if args.recipe != "grpo":
        return settings | {"max_length": args.max_length, "train_sampling_strategy": "sequential"}
    return settings | {
        "max_completion_length": args.new_tokens,
        "generation_kwargs": {"min_new_tokens": args.new_tokens},
        "num_generations": args.batch_size,
        "beta": args.beta,
    }


def recipe_settings(args: Namespace, folder: Path) -> Settings:
    """Return the settings of this package's recipe."""
    settings = shared_settings(args, folder) | {
        "model_name_or_path": args.model,
        "dataset_name": str(folder / "rows.jsonl"),
        "use_peft": not args.full,
        "compact": args.compact,
    }
    if args.recipe == "grpo":
        settings["reward_funcs"] = varied_reward
    if args.prompts:
        settings["train_sampling_strategy"] = "group_by_prompt"
        settings["per_device_train_batch_size"] = args.grouped_batch_size
    return settings


def trl_settings(args: Namespace, folder: Path, is_tuned: bool) -> Settings:
    """Return the arguments for the config of TRL's trainer."""
    model_kwargs: Settings = {"use_kernels": False}  # As in the recipes, no kernels are downloaded.
    settings = shared_settings(args, folder) | {"model_init_kwargs": model_kwargs}
    if args.prompts:  # A step gets as many rows as the recipe's, although here they wouldn't fit into one batch.
        settings["gradient_accumulation_steps"] = max(args.grouped_batch_size // args.batch_size, 1)
    if not is_tuned:
        return settings

    settings["activation_checkpointing"] = False
    model_kwargs["dtype"] = "float32" if args.full else PRECISION["dtype"]
    if args.flash:
        model_kwargs["attn_implementation"] = args.flash
    # Without padding, a batch is one long row, which SDPA masks with a dense matrix. So a GPU needs flash attention.
    # On a CPU, the dense mask costs more than padding only if the row is long.
    padding_free_pays_off = args.flash or DEVICE == "cpu"
    if args.recipe == "sft" and padding_free_pays_off and not args.padded:
        settings["padding_free"] = True
    return settings


def trl_rows(recipe: str, folder: Path) -> list[Row]:
    """Return the rows that `write_rows` saved in `folder`, in the form that TRL's trainer for the recipe takes."""
    if recipe == "clm":
        return [{"input_ids": record["input_ids"]} for record in read_jsonl(folder / "tokens.jsonl")]

    rows = read_jsonl(folder / "rows.jsonl")
    if recipe == "sft":
        return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    if recipe == "kto":  # Each pair is split in the recipe's order, so that the same seed shuffles both data alike.
        examples = []
        for row in rows:
            examples.append({"prompt": row["prompt"], "completion": row["chosen"], "label": True})
            examples.append({"prompt": row["prompt"], "completion": row["rejected"], "label": False})
        return examples
    return rows


def trl_trainer(args: Namespace, folder: Path, is_tuned: bool) -> Trainer:
    """Build the unmodified TRL trainer that corresponds to the recipe."""
    prefix = TRL_PREFIXES[args.recipe]
    config_class = getattr(trl, f"{prefix}Config")
    trainer_class = getattr(trl, f"{prefix}Trainer")

    lora = None
    if not args.full:
        task_type = "SEQ_CLS" if args.recipe == "reward" else "CAUSAL_LM"
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task_type)
    reward_kwargs = {"reward_funcs": varied_reward} if args.recipe == "grpo" else {}
    return trainer_class(
        args.model,
        args=config_class(**trl_settings(args, folder, is_tuned)),
        train_dataset=Dataset.from_list(trl_rows(args.recipe, folder)),
        peft_config=lora,
        **reward_kwargs,
    )


def make_trainer(contender: str, args: Namespace, folder: Path) -> Trainer:
    """Build the trainer of one of `CONTENDERS`. It is `measure` that applies `speed_up`, so that this is timed."""
    if contender != "ours":
        return trl_trainer(args, folder, is_tuned=contender != "TRL default")
    trainer = importlib.import_module(f"recipes.{args.recipe}").build(recipe_settings(args, folder))
    if args.recipe == "clm":  # The documents fill more blocks than the steps need.
        trainer.train_dataset = trainer.train_dataset.select(range(args.steps * args.batch_size))
    return trainer


# The data and the model.


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def random_text(rng: random.Random, min_words: int, max_words: int) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(min_words, max_words)))


def synthetic_rows(args: Namespace, rng: random.Random) -> list[Row]:
    """Return rows of random words: prompts for grpo, documents for clm, and preference pairs for the other recipes."""

    def one_turn(role: str, min_words: int, max_words: int) -> list[Row]:
        return [{"role": role, "content": random_text(rng, min_words, max_words)}]

    if args.recipe == "grpo":  # A step's batch is the answers to one prompt.
        return [{"prompt": one_turn("user", args.prompt_words, args.prompt_words)} for _ in range(args.steps)]

    row_count = args.steps * args.batch_size
    if args.recipe == "clm":
        return [{"text": random_text(rng, args.max_length, 2 * args.max_length)} for _ in range(row_count)]
    return [
        {
            "prompt": one_turn("user", args.prompt_words // 3, args.prompt_words),
            "chosen": one_turn("assistant", *ANSWER_WORDS),
            "rejected": one_turn("assistant", *ANSWER_WORDS),
        }
        for _ in range(row_count)
    ]


def write_rows(args: Namespace, folder: Path) -> list[Row]:
    """Write the rows that the steps need to rows.jsonl, and their tokens to tokens.jsonl. Return the tokenised rows."""
    rng = random.Random(0)
    example_count = args.steps * args.batch_size
    if args.data:
        rows = read_jsonl(Path(args.data))
        rng.shuffle(rows)
        if args.prompts:
            distinct_prompts = list(dict.fromkeys(str(row["prompt"]) for row in rows))
            kept_prompts = distinct_prompts[: args.prompts]
            rows = [row for row in rows if str(row["prompt"]) in kept_prompts]
            example_count = len(rows)
    else:
        rows = synthetic_rows(args, rng)

    if args.system_words:
        system = {"role": "system", "content": random_text(rng, args.system_words, args.system_words)}
        rows = [row | {"prompt": [system, *row["prompt"]]} for row in rows]

    if args.recipe == "kto":  # A pair makes two of KTO's examples.
        rows = rows[: example_count // 2]
    elif args.recipe != "clm":  # In clm, an example is a block of tokens, and not a row.
        rows = rows[:example_count]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return write_tokens(args, folder, example_count)


def write_tokens(args: Namespace, folder: Path, example_count: int) -> list[Row]:
    """Tokenise rows.jsonl with a dry run of the recipe. Write the first examples to tokens.jsonl, and return them."""
    path = folder / "tokens.jsonl"
    recipe = importlib.import_module(f"recipes.{args.recipe}").RECIPE
    with contextlib.redirect_stdout(io.StringIO()):
        run(recipe, recipe_settings(args, folder), dry_run=True, dump_tokens=str(path))
    lines = path.read_text().splitlines(keepends=True)[:example_count]
    path.write_text("".join(lines))
    return [json.loads(line) for line in lines]


def save_random_model(folder: Path, is_tiny: bool = False, layers: int | None = None) -> str:
    """Save a Llama with random weights and its tokenizer, and return their path. It has 1B parameters, unless tiny."""
    width = 64 if is_tiny else 2048
    default_layers = 1 if is_tiny else 16
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers or default_layers,
        vocab_size=256 if is_tiny else 128256,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    synthetic_tokenizer().save_pretrained(folder)
    return str(folder)


def synthetic_tokenizer() -> PreTrainedTokenizerFast:
    """Return a ChatML tokenizer that has one token for each word of the synthetic rows."""
    special_tokens = ["<unk>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special_tokens, "user", "assistant", *WORDS]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special_tokens)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATES["chatml"])


# The command.


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=tuple(TRL_PREFIXES))
    parser.add_argument(
        "--data", help="A JSON Lines file of chat pairs, or of text for clm. The default is seeded synthetic rows."
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--random_1b", action="store_true", help="Train a 1B Llama with random weights. It needs synthetic rows."
    )
    parser.add_argument("--prompt_words", type=int, default=300, help="The most words in a synthetic prompt.")
    parser.add_argument("--system_words", type=int, default=0, help="Give all rows one system prompt of so many words.")
    parser.add_argument("--compact", choices=("auto", "on", "off"), default="auto", help="The recipe's fast path.")
    parser.add_argument("--compile", action="store_true", help="Use torch.compile in all contenders.")
    parser.add_argument("--liger", action="store_true", help="Use Liger's layers in all contenders.")
    parser.add_argument(
        "--flash", help="The attention of tuned TRL, such as flash_attention_2. Its sft is then padding-free."
    )
    parser.add_argument("--padded", action="store_true", help="Don't use padding_free in tuned TRL's sft.")
    parser.add_argument("--fp32", action="store_true", help="Train in float32, even if the hardware has bf16.")
    parser.add_argument("--full", action="store_true", help="Train all weights, instead of LoRA of rank 16.")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help='What to time. "ours" is the recipe.'
    )
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument(
        "--prompts", type=int, help="Train on all rows of this many prompts in --data. The recipe groups them."
    )
    parser.add_argument("--grouped_batch_size", type=int, default=8, help="The recipe's batch size with --prompts.")
    parser.add_argument(
        "--new_tokens", type=int, default=64, help="The length of each answer in grpo, where a batch is one group."
    )
    parser.add_argument("--beta", type=float, default=0.04, help="grpo's KL weight. With 0, no reference model runs.")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=1, help="Train each contender so many times, in turns.")
    parser.add_argument("--busy", action="store_true", help="Run one busy process beside each contender.")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max_length", type=int, default=1536)
    return parser.parse_args(argv)


def results_table(results: dict[str, list[Measurement]]) -> str:
    """Return a table with the range over each contender's runs. The last column compares the runs of the same turn."""
    rows = [["", "s a step", "reference pass", "whole run", "peak GB", "mean loss", "speed-up of ours"]]
    for contender, runs in results.items():
        turns = zip(runs, results.get("ours", runs), strict=True)
        rows.append([
            contender,
            span((statistics.median(run.step_seconds[1:] or run.step_seconds) for run in runs), 2),  # without warm-up
            span((run.reference_seconds for run in runs), 1),
            span((run.total_seconds for run in runs), 1),
            span((run.peak_bytes / 1e9 for run in runs), 1),
            span((run.mean_loss for run in runs), 4),
            span((run.total_seconds / recipe_run.total_seconds for run, recipe_run in turns), 2),
        ])  # fmt: skip
    return table(rows)


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.random_1b:
            args.model = save_random_model(folder / "model")
        records = write_rows(args, folder)
        results: dict[str, list[Measurement]] = {contender: [] for contender in args.contenders}
        with busy_process() if args.busy else contextlib.nullcontext():
            for _ in range(args.repeats):
                for contender in args.contenders:
                    results[contender].append(in_new_process(measure, contender, args, folder))

    heading = f"{args.recipe} on {DEVICE} in {PRECISION['dtype']}: {len(records)} rows"
    mean_prompt_tokens = statistics.mean(len(record.get("prompt_ids", ())) for record in records)
    if mean_prompt_tokens:
        heading += f", with {mean_prompt_tokens:.0f} tokens in a prompt"
    print(f"\n{heading}\n{results_table(results)}")
    for recipe_run in results.get("ours", []):
        if recipe_run.share_of_peak:
            print(recipe_run.share_of_peak)


if __name__ == "__main__":
    main()
