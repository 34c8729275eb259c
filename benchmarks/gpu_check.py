"""Test the recipes on a GPU, and time them against the fastest TRL set-up that runs there. No model is downloaded.

    python benchmarks/gpu_check.py              # all parts, with a 1B model that has random weights
    python benchmarks/gpu_check.py sft dpo      # some parts; each is meant to take less than ten minutes
    python benchmarks/gpu_check.py --tiny       # to try the script itself, on any machine

A set-up is a combination of the optional speed flags of speed.py: --flash, --liger and --compile.
"""

import argparse
import gc
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import TrainerCallback
from transformers.models.llama import modeling_llama

from recipes.config.command import set_library_log_level
from trainers.runtime.console import gist

import speed

Flags = tuple[str, ...]


class Workload(NamedTuple):
    command: str  # the recipe and the flags for speed.py
    goal: float  # the speed-up over TRL that the recipe should reach


class Side(NamedTuple):
    """One of the trainers that are compared on a workload."""

    contender: str  # one of speed.CONTENDERS
    flags: Flags = ()


ROOT = Path(__file__).parent.parent
WORKLOADS = {
    "sft": Workload("sft --batch_size 8", goal=1.3),
    "sft_large": Workload("sft --batch_size 32", goal=1.3),
    "full": Workload("sft --batch_size 8 --full", goal=1.3),
    "dpo": Workload("dpo --batch_size 8", goal=2),
    "long_pairs": Workload("dpo --batch_size 4 --prompt_words 1500", goal=3),
    "kto": Workload("kto --batch_size 8", goal=1),
    "reward": Workload("reward --batch_size 4 --prompt_words 1500", goal=3),
    "clm": Workload("clm --batch_size 4", goal=1),
    "grpo": Workload("grpo --batch_size 8 --prompt_words 600 --new_tokens 16", goal=2),
}
SIDES = {"TRL": Side("TRL tuned"), "compact": Side("ours", ("--compact", "on")), "auto": Side("ours")}
TEST_FILTERS = {"tests": "not killed", "resume": "killed"}  # pytest's -k for each part that runs CUDA tests
PARTS = (*TEST_FILTERS, *WORKLOADS, "profile")
COLUMNS = ("work", "side", "set-up", "s a step (range)", "speed-up (range)", "goal", "peak GB", "mean loss")
# The packages that provide flash attention, the preferred one first, each with its `attn_implementation`.
FLASH_PACKAGES = {"flash_attn": "flash_attention_2", "kernels": "kernels-community/flash-attn2"}


def flash_flags() -> Flags:
    """Return the flags that give TRL flash attention, or none if no package for that is installed."""
    for package, implementation in FLASH_PACKAGES.items():
        if find_spec(package):
            return ("--flash", implementation)
    return ()


def available_set_ups(is_recipe: bool, may_compile: bool) -> list[Flags]:
    """Return the set-ups that this machine has the packages for: the plain one, then the likeliest to be fastest."""
    on_gpu = speed.DEVICE == "cuda"
    flash = flash_flags() if on_gpu and not is_recipe else ()
    liger = ("--liger",) if on_gpu and find_spec("liger_kernel") else ()
    compiled = ("--compile",) if may_compile else ()

    set_ups: list[Flags] = [()]
    for attention in (flash, ()):
        for layers in (compiled, liger, (), liger + compiled):
            if attention + layers not in set_ups:
                set_ups.append(attention + layers)
    return set_ups


def median_and_range(values: Sequence[float], decimals: int) -> str:
    return f"{statistics.median(values):.{decimals}f} ({min(values):.{decimals}f} to {max(values):.{decimals}f})"


def verdict(speed_ups: Sequence[float], goal: float) -> str:
    """Return "met" if every repeat reached the goal, "missed" if none did, and otherwise "unclear"."""
    if min(speed_ups) >= goal:
        return "met"
    if max(speed_ups) < goal:
        return "missed"
    return "unclear"


class Report:
    """Prints lines and appends them to a Markdown file at once, so that a crash keeps the results before it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        with self.path.open("a") as file:
            print(*lines, sep="\n", file=file)

    def write_row(self, *cells: str) -> None:
        self.write(f"| {' | '.join(cells)} |")


class AdvanceProfiler(TrainerCallback):
    """Tells a profiler where each training step ends, so that it can follow its schedule."""

    def __init__(self, profiler: torch.profiler.profile) -> None:
        self.profiler = profiler

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.profiler.step()


class GpuCheck:
    """Runs the parts of the check on one model, and writes their results to the report."""

    def __init__(self, options: Namespace, model: str, report: Report) -> None:
        self.options = options
        self.model = model
        self.report = report
        self.steps = 3 if options.tiny else 16
        self.warm_up_steps = 1 if options.tiny else 4
        # TRL and the recipe each get a quarter of the time to try set-ups. The other half is for the repeats, and for
        # the set-up that is still running when a side's time is up.
        self.search_seconds = 60 * options.minutes / 4

    def run(self, part: str) -> bool:
        """Run one of `PARTS`, and return whether it passed. Missing the goal for speed is not a failure."""
        self.report.write("", f"## {part}", "")
        torch.compiler.reset()
        if part in TEST_FILTERS:
            return self.run_tests(TEST_FILTERS[part])
        with tempfile.TemporaryDirectory() as folder:
            if part == "profile":
                self.profile(Path(folder))
                return True
            return self.compare(WORKLOADS[part], Path(folder))

    def run_tests(self, test_filter: str) -> bool:
        """Run the CUDA tests that match the filter, and return whether they passed."""
        workers = 0 if self.options.tiny else self.options.workers
        flags = ["-q", "--tb=short", "-n", str(workers), "-k", test_filter]
        command = [
            sys.executable,
            "-m",
            "pytest",
            *flags,
            "tests/trainers/test_cuda.py",
            "tests/trainers/test_plans.py",
        ]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

        passed = process.returncode == 0
        lines = process.stdout.splitlines() or [process.stderr]
        if passed:
            self.report.write(lines[-1])
        else:
            self.report.write(*lines)
        return passed

    def compare(self, workload: Workload, folder: Path) -> bool:
        """Time each side in its fastest set-up, and report a table. Return False if a side fails in all set-ups."""
        self.report.write_row(*COLUMNS)
        self.report.write_row(*["---"] * len(COLUMNS))
        speed.write_rows(self.speed_args(workload), folder)

        trl_set_up = self.fastest_set_up(SIDES["TRL"], workload, folder)
        recipe_set_up = self.fastest_set_up(SIDES["compact"], workload, folder)
        if trl_set_up is None or recipe_set_up is None:
            return False
        set_ups = {"TRL": trl_set_up, "compact": recipe_set_up, "auto": recipe_set_up}
        # The side "auto" took no part in the search, so it hasn't warmed up yet.
        self.measure(SIDES["auto"].contender, self.speed_args(workload, *recipe_set_up), folder)

        runs: dict[str, list[speed.Measurement]] = {name: [] for name in SIDES}
        order = list(SIDES)
        for _ in range(self.options.repeats):
            for name in order:
                side = SIDES[name]
                args = self.speed_args(workload, *side.flags, *set_ups[name])
                runs[name].append(self.measure(side.contender, args, folder))
            order.reverse()  # No side should always run first.

        for name in SIDES:
            self.report_side(workload, name, set_ups[name], runs[name], trl_runs=runs["TRL"])
        return True

    def fastest_set_up(self, side: Side, workload: Workload, folder: Path) -> Flags | None:
        """Try set-ups until the time is up, and return the side's fastest one, or None if all of them fail."""
        seconds_by_set_up: dict[Flags, float] = {}
        deadline = time.time() + self.search_seconds
        for set_up in available_set_ups(side.contender == "ours", self.options.compile):
            args = self.speed_args(workload, *side.flags, *set_up)
            first_cells = (workload.command, side.contender, " ".join(set_up))
            if seconds_by_set_up and time.time() > deadline:
                self.report.write_row(*first_cells, "not tried in the time")
                continue
            try:
                # The first run compiles, and chooses kernels for every shape, so only the second one counts.
                self.measure(side.contender, args, folder)
                seconds_by_set_up[set_up] = self.seconds_per_step(self.measure(side.contender, args, folder))
            except Exception as error:
                self.report.write_row(*first_cells, f"failed: {gist(error)}")
        return min(seconds_by_set_up, key=lambda set_up: seconds_by_set_up[set_up], default=None)

    def report_side(
        self,
        workload: Workload,
        side_name: str,
        set_up: Flags,
        runs: list[speed.Measurement],
        trl_runs: list[speed.Measurement],
    ) -> None:
        """Write a side's row of the table. Each of its runs is compared with TRL's run of the same repeat."""
        label = side_name
        if side_name == "auto":
            label = "auto: compact" if runs[0].used_fast_path else "auto: stock"

        seconds = [self.seconds_per_step(run) for run in runs]
        comparison = ["", ""]
        if side_name != "TRL":
            speed_ups = [self.seconds_per_step(trl_run) / own for trl_run, own in zip(trl_runs, seconds, strict=True)]
            comparison = [median_and_range(speed_ups, 2), f"{workload.goal}: {verdict(speed_ups, workload.goal)}"]

        self.report.write_row(
            workload.command,
            label,
            " ".join(set_up) or "plain",
            median_and_range(seconds, 3),
            *comparison,
            f"{runs[-1].peak_bytes / 1e9:.1f}",
            f"{runs[-1].mean_loss:.3f}",
        )

    def profile(self, folder: Path) -> None:
        """Profile the last step of sft in TRL and in the recipe, and report the operations that take the most time."""
        args = self.speed_args(WORKLOADS["sft"], "--compact", "on")
        speed.write_rows(args, folder)
        sort_key = "self_device_time_total" if speed.DEVICE == "cuda" else "self_cpu_time_total"
        for contender in ("TRL tuned", "ours"):
            schedule = torch.profiler.schedule(wait=self.steps - 2, warmup=1, active=1)
            with torch.profiler.profile(schedule=schedule) as profiler:
                run = self.measure(contender, args, folder, [AdvanceProfiler(profiler)])

            events = profiler.key_averages()
            gpu_events = [event for event in events if event.device_type.name == "CUDA"]
            busy_seconds = sum(event.self_device_time_total for event in gpu_events) / 1e6
            step_seconds = statistics.median(run.step_seconds[self.warm_up_steps :])
            summary = f"{contender}: the GPU is busy for {busy_seconds:.3f} s of a step of {step_seconds:.3f} s"
            operations = events.table(sort_by=sort_key, row_limit=15, max_name_column_width=40)
            self.report.write(summary, "", "```", operations, "```", "")

    def speed_args(self, workload: Workload, *flags: str) -> Namespace:
        """Return the parsed arguments of speed.py for the workload with further flags. --tiny shrinks the batches."""
        fixed_flags = ["--model", self.model, "--steps", str(self.steps), "--max_length", "2048"]
        args = speed.parse_args([*workload.command.split(), *flags, *fixed_flags])
        if self.options.tiny:
            vars(args).update(batch_size=2, prompt_words=30, new_tokens=2, max_length=256)
        return args

    def measure(
        self, contender: str, args: Namespace, folder: Path, callbacks: Sequence[TrainerCallback] = ()
    ) -> speed.Measurement:
        """Clear what the previous run left behind, and measure one training run.

        All runs share this process, which saves the imports and keeps what was compiled.
        """
        gc.collect()
        if speed.DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        with patch.dict(vars(modeling_llama)):  # Liger replaces this module's classes for the whole process.
            return speed.measure(contender, args, folder, callbacks)

    def seconds_per_step(self, run: speed.Measurement) -> float:
        """Return the mean seconds of a step after the warm-up, plus a step's share of the reference pass.

        The recipe scores the reference before the first step, and TRL during each step. No other start-up is counted.
        """
        return statistics.mean(run.step_seconds[self.warm_up_steps :]) + run.reference_seconds / self.steps


def parse_args() -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"The parts to run (default: all): {', '.join(PARTS)}.")
    parser.add_argument("--tiny", action="store_true", help="Use a tiny model and tiny batches. This needs no GPU.")
    parser.add_argument(
        "--report", type=Path, default=Path("outputs/gpu-check.md"), help="The file that the results are appended to."
    )
    parser.add_argument(
        "--minutes", type=float, default=8, help="The time for each timed part. With less, it tries fewer set-ups."
    )
    parser.add_argument("--repeats", type=int, default=3, help="How often each side is timed in its fastest set-up.")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=speed.DEVICE == "cuda",
        help="Try set-ups with torch.compile. This is the default on a GPU.",
    )
    parser.add_argument("--workers", type=int, default=8, help="The number of processes that run the tests.")
    options = parser.parse_args()

    unknown_parts = [part for part in options.parts if part not in PARTS]
    if unknown_parts:
        parser.error(f"There is no part called {unknown_parts[0]!r}. The parts are {', '.join(PARTS)}.")
    if speed.DEVICE != "cuda" and not options.tiny:
        parser.error("No CUDA GPU was found. To try the script without one, pass --tiny.")
    return options


def write_heading(report: Report, is_tiny: bool) -> None:
    """Report the model's size, the device, the libraries' versions, and the optional packages that are missing."""
    model_size = "A tiny" if is_tiny else "A 1B"
    device = torch.cuda.get_device_name() if speed.DEVICE == "cuda" else "a CPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    missing = [name for name in (*FLASH_PACKAGES, "liger_kernel") if not find_spec(name)]
    report.write(f"# {model_size} model on {device}", "", f"{versions}. Not installed: {missing}")


def main() -> None:
    options = parse_args()
    set_library_log_level(logging.ERROR)
    report = Report(options.report)
    write_heading(report, options.tiny)

    all_passed = True
    with tempfile.TemporaryDirectory() as folder:
        model = speed.save_random_model(Path(folder), options.tiny)
        check = GpuCheck(options, model, report)
        for part in options.parts or PARTS:
            start = time.time()
            all_passed &= check.run(part)
            report.write("", f"That took {time.time() - start:.0f} s.")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
