"""Run a command in real processes, one or several, and make something happen to one at an exact moment.

They are forked from a server that has done the imports, which saves each several seconds.
"""

import gc
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from recipes.__main__ import main
from recipes.data.report import RowCounts
from recipes.inference.client.endpoint import Endpoint
from recipes.storage.written import WrittenFiles
from trainers.models import merging
from trainers.runtime import processes as runtime

from support import sharding, tiny

# The imports may start CUDA, which a forked process then can't use.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_LATE_IMPORTS = """
    transformers.models.llama.modeling_llama deepspeed torch.distributed.fsdp torch.distributed.checkpoint
    torch.utils.tensorboard matplotlib.figure matplotlib.backends.backend_agg accelerate.commands.launch bitsandbytes
""".split()
_OWN_MODULES = """
    recipes.run.start recipes.run.training recipes.run.building recipes.run.delivery recipes.run.preview
    recipes.scoring.scorers trainers.distill trainers.dpo trainers.grpo trainers.kto trainers.language trainers.reward
    trainers.rloo
""".split()
# Each new process is forked from one that has imported these, which saves it several seconds.
_CONTEXT.set_forkserver_preload([*_OWN_MODULES, *_LATE_IMPORTS])
MOMENTS = {
    "tokenised": (RowCounts, "check"),
    "row": (RowCounts, "add"),
    "merging": (merging, "merge_adapter"),
    "merged": (merging, "follow_umask"),  # the weights are written, the rest is not
    "train": (transformers.Trainer, "train"),
    "step": (transformers.Trainer, "training_step"),
    "checkpoint": (transformers.Trainer, "_save_optimizer_and_scheduler"),  # the weights are written, the rest is not
    "removing": (WrittenFiles, "discard"),
    "removing a folder": (os, "rmdir"),
    "evaluation": (transformers.Trainer, "evaluation_loop"),
    "request": (Endpoint, "_reply"),
    "result": (transformers.TrainerState, "save_to_json"),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spawn(recipe, values, processes=1, fault=None, launcher=None, kill_after=None):
    """Run a recipe's command in new processes, and return each one's exit status and all that they printed.

    `fault` is (moment, nth, actions): when the last process reaches that entry of `MOMENTS` for the nth time, or every
    time if nth is None, the actions happen. An action is a signal, a function or "full disk". `launcher` is an
    environment from `sharding.launcher`. `kill_after` kills all processes after that many seconds.
    """
    group = {
        "WORLD_SIZE": processes,
        "LOCAL_WORLD_SIZE": processes,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    group = (launcher or {}) | group
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        children = [
            _CONTEXT.Process(
                target=_child,
                args=(
                    [recipe, *tiny.flags(values)],
                    group | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {},
                    log,
                    fault if rank == processes - 1 else None,
                ),
            )
            for rank in range(processes)
        ]
        for child in children:
            child.start()
        try:
            if kill_after:
                children[0].join(kill_after)
                for child in children:
                    child.kill()
            for child in children:
                child.join(120)
            statuses = [child.exitcode for child in children]
        finally:
            for child in children:
                child.kill()
        return statuses, log.read_text()


def kill_if_exists(path, *_):
    if path.exists():
        signal.raise_signal(signal.SIGKILL)


def flush_trackio(*_):
    """Make trackio store its logs now. It does that in a thread, which a kill would interrupt."""
    sys.modules["trackio"].finish()


def _perform(action, arguments):
    """Carry out one action of a fault. A function gets the arguments of the call that is interrupted."""
    if action == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    elif callable(action):
        action(*arguments)
    else:
        signal.raise_signal(action)


def _child(argv, environment, log, fault):
    gc.freeze()  # as in conftest.py
    os.environ.update({name: str(value) for name, value in environment.items()})
    runtime.HEARTBEAT_TIMEOUT_SECONDS = 10
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    if "ACCELERATE_MIXED_PRECISION" in environment:
        sharding.install()
    if fault:
        moment, nth, actions = fault
        owner, name = MOMENTS[moment]
        original, calls = getattr(owner, name), []

        def patched(*args, **kwargs):
            calls.append(None)
            if nth in (None, len(calls)):
                for action in actions:
                    _perform(action, args)
            return original(*args, **kwargs)

        setattr(owner, name, patched)
    sys.argv[1:] = argv
    main(argv)
