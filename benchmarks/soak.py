"""Kill runs with SIGKILL at random moments, run the same command again, and compare the final weights bit for bit.

    python benchmarks/soak.py --kills 50

The models are the tests' tiny ones with a checkpoint at every step, so that many kills land inside a save.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from recipes.__main__ import main as command

from support import tiny

VARIANTS = {"full": {}, "LoRA": {"use_peft": True, "lora_dropout": 0.1}, "streaming": {"streaming": True}}


def logged_command(argv, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    command(argv)


def attempt(context, recipe, values, log, kill_after=None):
    """Whether the run was killed, and the seconds that it ran."""
    process = context.Process(target=logged_command, args=([recipe, *tiny.flags(values)], log))
    process.start()
    start = time.perf_counter()
    process.join(kill_after)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"{recipe} ended with status {process.exitcode}:\n{log.read_text()[-3000:]}")
    return process.exitcode != 0, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw = random.Random(args.seed)
    context = multiprocessing.get_context("forkserver")  # so that kills land in the run, and not in its imports
    context.set_forkserver_preload(
        [*(f"recipes.{name}" for name in tiny.RECIPES), "transformers.models.llama.modeling_llama"]
    )
    kills = runs = passed_over = resumed = 0
    cases = list(itertools.product(VARIANTS, tiny.RECIPES))
    for variant, recipe in itertools.cycle(cases):
        if kills >= args.kills and runs >= len(cases):
            break
        with tempfile.TemporaryDirectory() as name:
            folder, log = Path(name), Path(name, "log")
            (folder / "data").mkdir()
            values = VARIANTS[variant] | {
                "model_name_or_path": tiny.save_model(folder / "model"),
                "dataset_name": tiny.save_data(folder / "data", recipe),
                "cache_dir": folder / "cache",
                "per_device_train_batch_size": 4,
                "max_length": 64,
                "max_steps": 30,
                "save_steps": 1,
                "eval_steps": 7,
                "learning_rate": 1e-3,
            }
            _, seconds = attempt(context, recipe, values | {"output_dir": folder / "whole"}, log)
            values["output_dir"], own_kills = folder / "killed", 0
            while attempt(context, recipe, values, log, draw.uniform(0.05, 0.6) * seconds if own_kills < 5 else None)[
                0
            ]:
                own_kills += 1
            tiny.assert_same_weights(folder / "whole", folder / "killed")
            printed = log.read_text()
        kills, runs = kills + own_kills, runs + 1
        passed_over, resumed = passed_over + printed.count("passing over"), resumed + printed.count("Resuming from")
        print(f"{recipe}, {variant}: {own_kills} kills, identical", flush=True)
    print(
        f"{kills} kills in {runs} runs, all identical; {resumed} resumes, {passed_over} partial checkpoints passed over"
    )


if __name__ == "__main__":
    main()
