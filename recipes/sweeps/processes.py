"""Train each trial in a process of its own, one at a time on each GPU.

If the system kills a trial that runs out of memory, the sweep then survives and goes on with the others.
"""

import os
import signal
import subprocess
import time
from contextlib import ExitStack

import torch

from recipes.sweeps.trials import Trial
from recipes.toolkit import say

_NO_GPU = ""
_POLL_INTERVAL = 0.1  # seconds


def visible_gpus() -> list[str]:
    """Return the ids of the usable GPUs, in the form that CUDA_VISIBLE_DEVICES takes."""
    count = torch.cuda.device_count()
    selected = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selected:
        return selected.split(",")[:count]
    return [str(index) for index in range(count)]


def train_in_processes(trials: list[tuple[Trial, list[str]]], gpus: list[str]) -> None:
    """Run the command that comes with each trial, and wait until all have ended. Without GPUs, run one at a time."""
    waiting = list(trials)
    running: dict[str, tuple[Trial, subprocess.Popen]] = {}  # by GPU
    with ExitStack() as open_logs:
        try:
            while waiting or running:
                for gpu in gpus or [_NO_GPU]:
                    if gpu in running:
                        trial, process = running[gpu]
                        if process.poll() is None:
                            continue
                        del running[gpu]
                        _record_exit(trial, process.returncode)
                    if waiting:
                        trial, command = waiting.pop(0)
                        running[gpu] = trial, _start(trial, command, gpu, open_logs if len(gpus) > 1 else None)
                time.sleep(_POLL_INTERVAL)
        finally:
            for _, process in running.values():
                process.terminate()  # It saves a checkpoint before it exits.
            for _, process in running.values():
                process.wait()


def _start(trial: Trial, command: list[str], gpu: str, open_logs: ExitStack | None) -> subprocess.Popen:
    """Start a trial's process. With `open_logs`, its output goes to its trial.log, which that stack later closes."""
    trial.folder.mkdir(parents=True, exist_ok=True)
    log = None
    if open_logs is None:
        say(f"\nTrial {trial.name}")
    else:
        log = open_logs.enter_context((trial.folder / "trial.log").open("a"))
        say(f"Trial {trial.name} is on GPU {gpu}; see {log.name}")

    environment = dict(os.environ)
    if gpu != _NO_GPU:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    return subprocess.Popen(command, stdout=log, stderr=log, env=environment)


def _record_exit(trial: Trial, status: int) -> None:
    """Record a failure that the trial's process couldn't record itself. If it was asked to stop, stop the sweep too."""
    if status > 128:  # It handled a signal, and exited with 128 plus the signal's number.
        raise SystemExit(status)
    if -status in (signal.SIGINT, signal.SIGTERM):  # A negative status is the signal that ended it.
        raise SystemExit(128 - status)

    if status == -signal.SIGKILL:
        trial.record_outcome("failed", "It was killed, which the system does when it is out of memory.")
    elif status != 0:
        trial.record_outcome("failed", f"Its process ended with status {status}.")
    say(f"Trial {trial.name}: {trial.outcome.get('status')}")
