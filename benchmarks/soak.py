"""Kill runs with SIGKILL at random moments, run the same command again, and compare the final weights bit for bit.

    python benchmarks/soak.py --kills 300

The runs train the tests' tiny models and save a checkpoint at every step, so that many kills happen during a save.
Sharded runs use CPU processes, as in the tests.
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
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

from support import tiny
from support.processes import spawn
from support.sharding import launcher


class Variant(NamedTuple):
    """One way to run a recipe."""

    settings: dict[str, object]
    processes: int = 1
    launcher_config: str | None = None  # the name of a file in launch/accelerate/, without its suffix


LORA: dict[str, object] = {"use_peft": True, "lora_dropout": 0.1}
VARIANTS = {
    "full": Variant({}),
    "LoRA, merged": Variant(LORA | {"merge_adapter": True}),
    "streaming": Variant({"streaming": True}),
    "two processes": Variant(LORA, processes=2),
    "rows held out": Variant({"eval_fraction": 0.25}, processes=2),
    "FSDP2": Variant({}, processes=2, launcher_config="fsdp2"),
    "ZeRO-2": Variant(LORA, processes=2, launcher_config="zero2"),
    "ZeRO-3": Variant({}, processes=2, launcher_config="zero3"),
}
MAX_KILLS_PER_RUN = 12
KILL_WINDOW = (0.02, 0.55)  # when a kill comes, as a share of the time that the uninterrupted run took
LOG_TAIL = 3000  # how many characters of a run's output are shown after a failure

# These are parts of the messages that a run prints, by which the events are counted.
RESUMED = "Resuming from"
SKIPPED_CHECKPOINT = "skipping the unusable checkpoint"
SET_ASIDE = "moved to"


class Outcome(NamedTuple):
    """What happened on the way to the end of a run that was killed repeatedly."""

    kills: int
    log: str  # all that its attempts printed
    set_aside_count: int  # how often it moved files into a kept-N folder


def start_fork_server() -> None:
    """Start the server that each run is forked from, and let it do the imports.

    Otherwise the imports would count towards the time of a run, and many kills would happen before training starts.
    """
    spawn("sft", {})


def prepare_run(recipe: str, variant: Variant, folder: Path) -> dict[str, object]:
    """Save a tiny model and data in `folder`, and return the settings of a run that trains on them."""
    (folder / "data").mkdir()
    model = tiny.save_model(folder / "model")
    data = tiny.save_data(folder / "data", recipe)
    if "eval_fraction" in variant.settings:  # The folder has eval rows of its own, so only the train file is named.
        data /= "train.jsonl"

    settings = variant.settings | {
        "model_name_or_path": model,
        "dataset_name": data,
        "per_device_train_batch_size": 4 // variant.processes,
        "max_length": 64,
        "max_steps": 20,
        "save_steps": 1,
        "eval_steps": 7,
        "learning_rate": 1e-3,
        "bf16": False,
    }
    if recipe in tiny.REWARDED:
        settings["reward_funcs"] = "support.tiny.letters"
        settings["num_generations"] = 2
        settings["steps_per_generation"] = 3  # Most checkpoints then lie inside a generation batch.
        settings["beta"] = 0.1
    if recipe == "distill":
        settings["teacher_model_name_or_path"] = tiny.save_model(folder / "teacher", seed=1)
    if recipe in tiny.SAMPLING:
        settings["max_completion_length"] = 6
    return settings


def soak(recipe: str, variant_name: str, folder: Path, rng: random.Random) -> Outcome:
    """Train once without interruption and once with random kills, and fail unless the two results are identical."""
    variant = VARIANTS[variant_name]
    settings = prepare_run(recipe, variant, folder)
    environment = launcher(variant.launcher_config, folder) if variant.launcher_config else None

    def attempt(name: str, kill_after: float | None = None) -> tuple[bool, str]:
        """Run the command into the subfolder `name`. Return whether it was killed, and what it printed."""
        folders = {"output_dir": folder / name, "cache_dir": folder / f"{name}-cache"}
        statuses, printed = spawn(
            recipe, settings | folders, variant.processes, launcher=environment, kill_after=kill_after
        )
        # A process that loses its peer may fail before its own kill arrives, so one killed process is enough.
        was_killed = -signal.SIGKILL in statuses
        if any(statuses) and not was_killed:
            sys.exit(f"{recipe}, {variant_name} ended with {statuses}:\n{printed[-LOG_TAIL:]}")
        return was_killed, printed

    start = time.perf_counter()
    attempt("uninterrupted")
    uninterrupted_seconds = time.perf_counter() - start

    kills = 0
    log = ""
    while True:
        kill_after = rng.uniform(*KILL_WINDOW) * uninterrupted_seconds if kills < MAX_KILLS_PER_RUN else None
        was_killed, printed = attempt("killed", kill_after)
        log += printed
        if not was_killed:
            break
        kills += 1

    tiny.assert_same_weights(folder / "uninterrupted", folder / "killed")
    if variant.settings.get("merge_adapter"):
        tiny.assert_same_weights(folder / "uninterrupted/merged", folder / "killed/merged")
    assert_nothing_left_over(folder, log)
    return Outcome(kills, log, set_aside_count=len(list(folder.glob("killed/kept-*"))))


def assert_nothing_left_over(folder: Path, log: str) -> None:
    """Fail if the killed run or its cache has temporary files, or if the run has other than two checkpoints."""
    temporary_files: list[Path] = []
    for pattern in ("*.partial", "staging", ".tmp*"):
        temporary_files += folder.glob(f"killed*/**/{pattern}")
    checkpoints = list(folder.glob("killed/checkpoint-*"))
    assert not temporary_files and len(checkpoints) == 2, (temporary_files + checkpoints, log[-LOG_TAIL:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--kills", type=int, default=50, help="The minimum number of kills. Each recipe and variant runs at least once."
    )
    parser.add_argument("--seed", type=int, default=0, help="The seed for the moments of the kills.")
    args = parser.parse_args()

    rng = random.Random(args.seed)
    cases = list(itertools.product(tiny.RECIPES, VARIANTS))
    start_fork_server()

    outcomes: list[Outcome] = []
    kills = 0
    for recipe, variant_name in itertools.cycle(cases):
        if kills >= args.kills and len(outcomes) >= len(cases):
            break
        with tempfile.TemporaryDirectory() as folder:
            outcome = soak(recipe, variant_name, Path(folder), rng)
        outcomes.append(outcome)
        kills += outcome.kills
        set_aside_notices = [line for line in outcome.log.splitlines() if SET_ASIDE in line]
        print(f"{recipe}, {variant_name}: {outcome.kills} kills, identical", *set_aside_notices, flush=True)

    log = "".join(outcome.log for outcome in outcomes)
    set_aside_count = sum(outcome.set_aside_count for outcome in outcomes)
    print(
        f"{kills} kills in {len(outcomes)} runs, all identical; {log.count(RESUMED)} resumes, "
        f"{log.count(SKIPPED_CHECKPOINT)} partial checkpoints passed over, {set_aside_count} times a file set aside"
    )


if __name__ == "__main__":
    main()
