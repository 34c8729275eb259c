"""Stop a run cleanly when asked to, and before it saves a broken model."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainers.runtime.errors import Diverged, RunFailure
from trainers.runtime.processes import on_any_process, summed
from trainers.runtime.signals import STOP_SIGNALS

_ECHO_SECONDS = 1  # a launcher that gets SIGTERM too passes it on at once


class StopOnSignal(TrainerCallback):
    """On SIGTERM, SIGUSR1 or Ctrl-C, all processes finish the step and save a checkpoint, and `train()` returns.

    `received` then holds the signal's number. A second Ctrl-C ends the process at once, and so does a later SIGTERM
    while the step still hasn't ended.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.pending: int | None = None  # the last signal that came, even if training was over by then
        self._terminated_at = math.inf
        self._is_over = False  # and the result is being saved
        self._saved_step: int | None = None
        self._previous: dict[int, Any] = {}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.received = self.pending = self._saved_step = None
        self._terminated_at, self._is_over = math.inf, False
        self.catch_signals()

    def catch_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}

    def _handle(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self.pending == signal.SIGINT:
            os._exit(128 + number)
        if number == signal.SIGTERM and not self.received and not self._is_over:
            if time.monotonic() > self._terminated_at + _ECHO_SECONDS:
                os._exit(128 + number)
            self._terminated_at = min(self._terminated_at, time.monotonic())
        self.pending = number
        hint = " Ctrl-C again stops at once." if number == signal.SIGINT else ""
        os.write(2, f"\n{signal.Signals(number).name}: saving after this step.{hint}\n".encode())

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        counts = summed(torch.tensor([int(self.pending == number) for number in STOP_SIGNALS]))
        if counts.any():
            self.received = int(STOP_SIGNALS[int(counts.argmax())])
            control.should_training_stop = True
            self._hurry(args, state, control)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._saved_step = state.global_step

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.received:
            control.should_evaluate &= float(state.epoch).is_integer()
            self._hurry(args, state, control)

    def _hurry(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        # An evaluation that is due is skipped, unless the best model or the schedule depends on it.
        control.should_evaluate &= args.metric_for_best_model is not None
        control.should_save = self._saved_step != state.global_step

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_over = True
        self.restore_handlers()

    def restore_handlers(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())


class DivergenceGuard(TrainerCallback):
    """Raises `RunFailure` on a non-finite loss, gradient or weight, and on a gradient that stays exactly zero.

    `loss_sum` returns the sum of all losses so far. Without it the guard sees the loss only when that is logged.
    """

    _ZERO_STEPS = 5
    _SKIPPED_STEPS = 30  # fp16 halves its loss scale at each skipped step, so by then no scale is left to try

    def __init__(self, loss_sum: Callable[[], float] | None = None) -> None:
        self._loss_sum = loss_sum
        self._last_loss_sum = 0.0
        self._zero_steps = self._skipped_steps = 0

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        args.logging_nan_inf_filter = False  # it would log a NaN as an ordinary loss
        self._last_loss_sum = self._loss_sum() if self._loss_sum else 0.0

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step = state.global_step + 1
        loss = 1.0
        if self._loss_sum:
            total = self._loss_sum()
            loss, self._last_loss_sum = total - self._last_loss_sum, total
        if args.deepspeed_plugin:
            norm = _deepspeed_norm(kwargs["optimizer"].optimizer)
        else:
            norm = _norm([p.grad for p in kwargs["model"].parameters() if p.grad is not None])
        flags = torch.tensor([not math.isfinite(loss), not math.isfinite(norm), norm != 0, abs(loss) > 1e-4])
        bad_loss, bad_gradient, has_gradient, has_loss = summed(flags.int()).tolist()
        self._skipped_steps = self._skipped_steps + 1 if bad_gradient else 0
        # A loss of zero, as a hinge loss reaches, rightly has no gradient.
        self._zero_steps = self._zero_steps + 1 if has_loss and not has_gradient else 0
        if bad_loss:
            raise _diverged("loss", step)
        if self._skipped_steps > (self._SKIPPED_STEPS if args.fp16 and args.device.type != "cpu" else 0):
            raise _diverged("gradient", step)
        if self._zero_steps >= min(self._ZERO_STEPS, max(2, state.max_steps)):
            raise RunFailure(
                f"The gradient was exactly zero for {self._zero_steps} steps up to step {step}, though the loss was "
                "not: nothing is being learnt. Check that the trained layers (--lora_target_modules) are in use."
            )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: torch.nn.Module, **_: Any
    ) -> None:
        if control.should_save or control.should_evaluate or control.should_training_stop:
            # Under ZeRO-3 a parameter is empty, and keeps this process's shard aside.
            weights = [getattr(p, "ds_tensor", p).detach() for p in model.parameters() if p.requires_grad]
            if on_any_process(not math.isfinite(_norm(weights))):
                raise _diverged("size of the weights", state.global_step)

    on_epoch_end = on_step_end

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict, **_: Any
    ) -> None:
        for name in ("loss", "eval_loss"):
            if not math.isfinite(logs.get(name, 0)):
                raise _diverged(name, state.global_step)


def _norm(tensors: list[torch.Tensor]) -> float:
    norm = torch.nn.utils.get_total_norm(tensors)
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def _deepspeed_norm(optimizer: Any) -> float:
    """DeepSpeed has used and freed the gradients by now. Only its engine, which callbacks don't get, shows the norm."""
    norm = getattr(optimizer, "_global_grad_norm", None)
    if getattr(optimizer, "overflow", False) or (norm is not None and norm < 0):  # -1 stands for not finite
        return math.inf
    return 1.0 if norm is None else float(norm)


def _diverged(what: str, step: int) -> Diverged:
    return Diverged(
        f"The run diverged: the {what} is not finite at step {step}. These weights were not saved, and earlier "
        "checkpoints are kept. Start anew with a lower --learning_rate or some --warmup_steps, or bf16 for fp16."
    )
