"""Kill runs with SIGKILL at random moments, run the same command again, and compare the final weights bit for bit.

    python benchmarks/soak.py --kills 300

The models are the tests' tiny ones with a checkpoint at every step, so that many kills land inside a save. Sharding is
on CPU processes, as in the tests.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

from support import tiny
from support.processes import spawn
from support.sharding import launcher

LORA = {"use_peft": True, "lora_dropout": 0.1}
# The settings, the number of processes, and a launcher config.
VARIANTS = {
    "full": ({}, 1, None),
    "LoRA, merged": (LORA | {"merge_adapter": True}, 1, None),
    "streaming": ({"streaming": True}, 1, None),
    "two processes": (LORA, 2, None),
    "rows held out": ({"eval_fraction": 0.25}, 2, None),
    "FSDP2": ({}, 2, "fsdp2"),
    "ZeRO-2": (LORA, 2, "zero2"),
    "ZeRO-3": ({}, 2, "zero3"),
}
MOST_KILLS_A_RUN = 12


def soak(recipe, variant, folder, draw):
    """The number of kills that one run took, what it printed, and how often it set files aside."""
    options, processes, config = VARIANTS[variant]
    (folder / "data").mkdir()
    values = options | {
        "model_name_or_path": tiny.save_model(folder / "model"),
        "dataset_name": tiny.save_data(folder / "data", recipe),
        "per_device_train_batch_size": 4 // processes,
        "max_length": 64,
        "max_steps": 20,
        "save_steps": 1,
        "eval_steps": 7,
        "learning_rate": 1e-3,
        "bf16": False,
    }
    if "eval_fraction" in options:
        values["dataset_name"] /= "train.jsonl"
    if recipe in tiny.REWARDED:  # most checkpoints then lie inside a generation batch
        values |= {"reward_funcs": "support.tiny.letters", "num_generations": 2, "steps_per_generation": 3, "beta": 0.1}
    if recipe == "distill":
        values["teacher_model_name_or_path"] = tiny.save_model(folder / "teacher", seed=1)
    if recipe in tiny.SAMPLING:
        values["max_completion_length"] = 6
    environment = config and launcher(config, folder)

    def attempt(name, kill_after=None):
        places = {"output_dir": folder / name, "cache_dir": folder / f"{name}-cache"}
        statuses, printed = spawn(recipe, values | places, processes, launcher=environment, kill_after=kill_after)
        # A process that loses its peer may fail before its own kill arrives.
        if (is_killed := -signal.SIGKILL in statuses) or not any(statuses):
            return is_killed, printed
        sys.exit(f"{recipe}, {variant} ended with {statuses}:\n{printed[-3000:]}")

    start = time.perf_counter()
    attempt("whole")
    seconds, log = time.perf_counter() - start, ""
    for kills in itertools.count():
        is_killed, printed = attempt("killed", draw.uniform(0.02, 0.55) * seconds if kills < MOST_KILLS_A_RUN else None)
        log += printed
        if not is_killed:
            break
    for part in (".", "merged") if options.get("merge_adapter") else (".",):
        tiny.assert_same_weights(folder / "whole" / part, folder / "killed" / part)
    left = [path for pattern in ("*.partial", "staging", ".tmp*") for path in folder.glob(f"killed*/**/{pattern}")]
    checkpoints = list(folder.glob("killed/checkpoint-*"))
    assert not left and len(checkpoints) == 2, (left + checkpoints, log[-3000:])
    return kills, log, len(list(folder.glob("killed/kept-*")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="at least; every case is run once")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, cases = random.Random(args.seed), list(itertools.product(tiny.RECIPES, VARIANTS))
    spawn("sft", {})  # starts the server that does the imports, so that the first run is timed without them
    kills = runs = set_aside = 0
    printed = ""
    for recipe, variant in itertools.cycle(cases):
        if kills >= args.kills and runs >= len(cases):
            break
        with tempfile.TemporaryDirectory() as name:
            own_kills, log, kept = soak(recipe, variant, Path(name), draw)
        kills, runs, printed, set_aside = kills + own_kills, runs + 1, printed + log, set_aside + kept
        print(
            f"{recipe}, {variant}: {own_kills} kills, identical",
            *(line for line in log.splitlines() if "moved to" in line),
            flush=True,
        )
    print(
        f"{kills} kills in {runs} runs, all identical; {printed.count('Resuming from')} resumes, "
        f"{printed.count('passing over')} partial checkpoints passed over, {set_aside} times a file set aside"
    )


if __name__ == "__main__":
    main()
