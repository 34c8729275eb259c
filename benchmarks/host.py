"""Count the host's work in a training step beside TRL's: operations and Python calls. It needs no GPU.

python benchmarks/host.py sft dpo

A narrow model of 16 layers takes the GPU's branches on the CPU: the flash kernel is a stand-in that computes nothing.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from transformers import TrainerCallback

from recipes.config.command import set_library_log_level
from trainers.compact import layout, path
from trainers.runtime.console import table

import speed

KERNELS = ("_flash_attention_forward", "_flash_attention_backward")


def forward_kernel(query, *_, **__):
    return torch.zeros_like(query), *[torch.zeros(1)] * 4


def backward_kernel(grad, query, key, value, *_, **__):
    return tuple(map(torch.zeros_like, (query, key, value)))


class Counts(TrainerCallback):
    """The second step's Python calls, and the third's operations, which are those that no other has called."""

    def __init__(self):
        self.calls, self.operations = 0, Counter()

    def count_call(self, frame, event, _):
        self.calls += event in ("call", "c_call") and not frame.f_code.co_name.endswith("_kernel")

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            sys.setprofile(self.count_call)
        if state.global_step == 2:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]).__enter__()

    def on_step_end(self, args, state, control, **_):
        sys.setprofile(None)
        if state.global_step == 3:
            self.profile.__exit__(None, None, None)
            self.operations.update(event.name for event in self.profile.events() if is_outermost(event))


def is_outermost(event):
    parent = event.cpu_parent
    while parent and not parent.name.startswith("aten::"):
        parent = parent.cpu_parent
    return event.name.startswith("aten::") and parent is None


def main():
    set_library_log_level(40)
    speed.PRECISION.update(bf16=True, dtype="bfloat16")
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in zip(KERNELS, (forward_kernel, backward_kernel), strict=True):
        library.impl(name, kernel, "CPU")
    # The GPU's branches: the kernel, TRL's own head, and TRL's padding. The stand-in can't pass the start-up check.
    layout.flash_kernel_dtypes = path.flash_kernel_dtypes = lambda _: (torch.float32, torch.bfloat16)
    path._LOGIT_TRANSFORMS = ("vocab_size",)
    sys.modules["trainers.speed"].mismatch_reason = lambda *_, **__: None
    rows = [["", "operations", "Python calls"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = speed.save_random_model(folder / "model", is_tiny=True, layers=16)
        for recipe in sys.argv[1:]:
            args = speed.parse([recipe, "--model", model, "--batch_size", "4", "--steps", "3", "--padded"])
            speed.write_rows(args, folder)
            for contender in ("ours", "TRL tuned"):
                trainer, counts = speed.make_trainer(contender, args, folder), Counts()
                trainer.add_callback(counts)
                trainer.train()
                rows.append([f"{recipe}, {contender}", f"{counts.operations.total():,}", f"{counts.calls:,}"])
    print(table(rows))


if __name__ == "__main__":
    main()
