"""Count the host's work in one training step, for a recipe and for TRL: PyTorch operations and Python calls.

    python benchmarks/host.py sft dpo

This needs no GPU. A narrow model of 16 layers runs the GPU's code on the CPU, where the flash attention kernel is
replaced by a stand-in that computes nothing.
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.profiler_util import FunctionEvent
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.config.command import set_library_log_level
from trainers.runtime.console import table

import speed


def forward_kernel(query: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    """Stand in for flash attention: return zeros as its output, and placeholders for its four other results."""
    placeholder = torch.zeros(1)
    return torch.zeros_like(query), placeholder, placeholder, placeholder, placeholder


def backward_kernel(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    """Stand in for flash attention's backward pass: return zeros as the gradients."""
    return torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value)


@contextmanager
def gpu_code_on_cpu() -> Iterator[None]:
    """Make the fast path take the branches that it takes on a GPU: the flash attention kernel, and TRL's own head."""
    library = torch.library.Library("aten", "IMPL")  # The stand-ins stay registered as long as this object exists.
    library.impl("_flash_attention_forward", forward_kernel, "CPU")
    library.impl("_flash_attention_backward", backward_kernel, "CPU")

    def flash_kernel_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
        return torch.float32, torch.bfloat16

    with (
        patch("trainers.compact.layout.flash_kernel_dtypes", flash_kernel_dtypes),
        patch("trainers.compact.path.flash_kernel_dtypes", flash_kernel_dtypes),
        # A model whose config sets one of these fields gets TRL's head, and every config sets `vocab_size`.
        patch("trainers.compact.path._LOGIT_TRANSFORMS", ("vocab_size",)),
        # The stand-in's zeros would fail the fast path's trials at start-up.
        patch("trainers.compact.rule.kernel_mismatch_reason", lambda *_: None),
        patch("trainers.compact.trainer.mismatch_reason", lambda *_, **__: None),
    ):
        yield


class HostWorkCounter(TrainerCallback):
    """Counts the Python calls in the second training step, and the outermost PyTorch operations in the third."""

    def __init__(self) -> None:
        self.python_calls = 0
        self.operations = 0

    def count_call(self, frame: FrameType, event: str, _: object) -> None:
        """Count one event of `sys.setprofile`, if it is a call. The stand-in kernels' own calls are left out."""
        if event in ("call", "c_call") and frame.f_code not in (forward_kernel.__code__, backward_kernel.__code__):
            self.python_calls += 1

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == 1:
            sys.setprofile(self.count_call)
        if state.global_step == 2:
            self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            self.profiler.start()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        sys.setprofile(None)
        if state.global_step == 3:
            self.profiler.stop()
            self.operations = sum(is_outermost_operation(event) for event in self.profiler.events())


def is_outermost_operation(event: FunctionEvent) -> bool:
    """Return whether a profiler's event is a PyTorch operation that no other operation called."""
    parent = event.cpu_parent
    while parent and not parent.name.startswith("aten::"):
        parent = parent.cpu_parent
    return event.name.startswith("aten::") and parent is None


def main() -> None:
    set_library_log_level(logging.ERROR)
    speed.PRECISION.update(bf16=True, dtype="bfloat16")
    rows = [["", "operations", "Python calls"]]
    with gpu_code_on_cpu(), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = speed.save_random_model(folder / "model", is_tiny=True, layers=16)
        for recipe in sys.argv[1:]:
            # With --padded, TRL pads its batches, as it does on a GPU.
            args = speed.parse_args([recipe, "--model", model, "--batch_size", "4", "--steps", "3", "--padded"])
            speed.write_rows(args, folder)
            for contender in ("ours", "TRL tuned"):
                trainer = speed.make_trainer(contender, args, folder)
                counter = HostWorkCounter()
                trainer.add_callback(counter)
                trainer.train()
                rows.append([f"{recipe}, {contender}", f"{counter.operations:,}", f"{counter.python_calls:,}"])
    print(table(rows))


if __name__ == "__main__":
    main()
