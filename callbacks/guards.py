"""Callbacks that stop training: cleanly on a signal, and with an error before broken weights are saved."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainers.runtime.errors import Diverged, RunFailure
from trainers.runtime.processes import on_any_process, sum_across_processes
from trainers.runtime.signals import STOP_SIGNALS

_SignalHandler: TypeAlias = Callable[[int, FrameType | None], object] | int | None

# A launcher that gets SIGTERM too forwards it at once. A repeat within this time therefore isn't a second request.
_FORWARDED_SIGNAL_SECONDS = 1
_SIGNAL_EXIT_STATUS_BASE = 128  # By convention, a process that a signal ends exits with this plus the signal's number.
_STDERR = 2

_MAX_ZERO_GRADIENT_STEPS = 5
_MAX_FP16_OVERFLOW_STEPS = 30  # fp16 halves its loss scale at each overflow, so by then no scale is left to try.
_NEGLIGIBLE_LOSS = 1e-4


class StopOnSignal(TrainerCallback):
    """On SIGTERM, SIGUSR1 or Ctrl-C, all processes finish the step and save a checkpoint, and `train()` returns.

    `received` then holds the signal's number. A second Ctrl-C ends the process at once, and so does a second SIGTERM
    that comes while the step still hasn't ended.
    """

    def __init__(self) -> None:
        self.received: int | None = None  # The signal that stopped training. It is the same on all processes.
        self.last_signal: int | None = None  # The last signal that this process got, even if training was over by then.
        self._first_sigterm_time = math.inf
        self._training_has_ended = False  # The result is then being saved.
        self._last_saved_step: int | None = None
        self._previous_handlers: dict[int, _SignalHandler] = {}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Forget the signals of any earlier call of `train()`, and start catching signals."""
        self.received = None
        self.last_signal = None
        self._first_sigterm_time = math.inf
        self._training_has_ended = False
        self._last_saved_step = None
        self.catch_signals()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Stop training on all processes, with a checkpoint, if any one of them has got a signal."""
        processes_per_signal = sum_across_processes(
            torch.tensor([int(self.last_signal == number) for number in STOP_SIGNALS])
        )
        if processes_per_signal.any():
            self.received = int(STOP_SIGNALS[int(processes_per_signal.argmax())])
            control.should_training_stop = True
            self._save_without_delay(args, state, control)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Remember the step at which the latest checkpoint was saved."""
        self._last_saved_step = state.global_step

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """After a signal, keep Trainer from saving the same step twice, and from evaluating an unfinished epoch."""
        if self.received:
            epoch_is_complete = float(state.epoch).is_integer()
            control.should_evaluate &= epoch_is_complete
            self._save_without_delay(args, state, control)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Note that training is over, and restore the previous signal handlers."""
        self._training_has_ended = True
        self.restore_handlers()

    def catch_signals(self) -> None:
        """Install this callback's signal handlers. Python allows that only on the main thread, so others do nothing."""
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._handle_signal) for number in STOP_SIGNALS}

    def restore_handlers(self) -> None:
        """Put back the signal handlers that `catch_signals` replaced, if that hasn't been done yet."""
        while self._previous_handlers:
            number, handler = self._previous_handlers.popitem()
            signal.signal(number, handler)

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        """Note a signal, for `on_step_end` to act on. Exit at once on a second Ctrl-C or a second SIGTERM."""
        is_second_ctrl_c = number == signal.SIGINT and self.last_signal == signal.SIGINT
        if is_second_ctrl_c:
            os._exit(_SIGNAL_EXIT_STATUS_BASE + number)

        is_already_saving = self.received or self._training_has_ended
        if number == signal.SIGTERM and not is_already_saving:
            now = time.monotonic()
            is_second_request = now > self._first_sigterm_time + _FORWARDED_SIGNAL_SECONDS
            if is_second_request:
                os._exit(_SIGNAL_EXIT_STATUS_BASE + number)
            self._first_sigterm_time = min(self._first_sigterm_time, now)

        self.last_signal = number
        message = f"Received {signal.Signals(number).name}. Finishing the current step and saving before stopping."
        if number == signal.SIGINT:
            message += " Press Ctrl-C again to stop at once, without saving."
        os.write(_STDERR, f"\n{message}\n".encode())  # `print` isn't safe inside a signal handler.

    def _save_without_delay(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        """Ask Trainer for a checkpoint of this step, unless it has one, and cancel an evaluation that can wait."""
        # The choice of the best model, and some learning rate schedules, depend on this metric.
        needs_evaluation = args.metric_for_best_model is not None
        control.should_evaluate &= needs_evaluation
        control.should_save = self._last_saved_step != state.global_step


class DivergenceGuard(TrainerCallback):
    """Raises `RunFailure` on a non-finite loss, gradient or weight, and on a gradient that stays exactly zero.

    `loss_sum` is a function that returns the sum of all training losses so far. With it, the guard checks the loss at
    every step. Without it, the guard sees the loss only when that is logged.
    """

    def __init__(self, loss_sum: Callable[[], float] | None = None) -> None:
        self._loss_sum = loss_sum
        self._previous_loss_sum = 0.0
        # Both count consecutive steps, up to the current one.
        self._zero_gradient_steps = 0
        self._non_finite_gradient_steps = 0

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        """Turn off Trainer's filter that would log a NaN as an ordinary loss, and note the sum of earlier losses."""
        args.logging_nan_inf_filter = False
        self._previous_loss_sum = self._loss_sum() if self._loss_sum else 0.0

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Raise an error on all processes if this step's loss or gradient shows that the run can't learn."""
        step = state.global_step + 1
        loss = self._loss_since_last_call()
        if args.deepspeed_plugin:
            gradient_norm = _deepspeed_gradient_norm(kwargs["optimizer"].optimizer)
        else:
            gradients = [parameter.grad for parameter in kwargs["model"].parameters() if parameter.grad is not None]
            gradient_norm = _total_norm(gradients)

        # Each finding is summed over the processes, so that they all come to the same decision.
        findings = [
            not math.isfinite(loss),
            not math.isfinite(gradient_norm),
            gradient_norm != 0,
            abs(loss) > _NEGLIGIBLE_LOSS,
        ]
        has_bad_loss, has_bad_gradient, has_gradient, has_loss = sum_across_processes(
            torch.tensor(findings).int()
        ).tolist()

        self._non_finite_gradient_steps = self._non_finite_gradient_steps + 1 if has_bad_gradient else 0
        # A loss of zero, which a hinge loss can reach, rightly has no gradient.
        lacks_gradient = has_loss and not has_gradient
        self._zero_gradient_steps = self._zero_gradient_steps + 1 if lacks_gradient else 0

        if has_bad_loss:
            raise _divergence_error("loss", step)
        self._raise_if_gradient_stays_non_finite(args, step)
        self._raise_if_gradient_stays_zero(state, step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: torch.nn.Module, **_: Any
    ) -> None:
        """Raise `Diverged` if a trained weight isn't finite and the model is about to be saved or evaluated."""
        if not (control.should_save or control.should_evaluate or control.should_training_stop):
            return
        # Under DeepSpeed ZeRO-3 a parameter is empty, and this process's shard of it is in `ds_tensor`.
        weights = [
            getattr(parameter, "ds_tensor", parameter).detach()
            for parameter in model.parameters()
            if parameter.requires_grad
        ]
        if on_any_process(not math.isfinite(_total_norm(weights))):
            raise _divergence_error("norm of the weights", state.global_step)

    on_epoch_end = on_step_end

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        """Raise `Diverged` if the logged training loss or eval loss isn't finite."""
        for name in ("loss", "eval_loss"):
            if not math.isfinite(logs.get(name, 0)):
                raise _divergence_error(name, state.global_step)

    def _loss_since_last_call(self) -> float:
        """Return the current step's loss. Without `loss_sum` it is unknown, and 1.0 stands for an ordinary loss."""
        if not self._loss_sum:
            return 1.0
        loss_sum = self._loss_sum()
        loss = loss_sum - self._previous_loss_sum
        self._previous_loss_sum = loss_sum
        return loss

    def _raise_if_gradient_stays_non_finite(self, args: TrainingArguments, step: int) -> None:
        """Raise `Diverged` on a non-finite gradient. fp16's loss scaler skips such steps, so it gets several tries."""
        uses_loss_scaling = args.fp16 and args.device.type != "cpu"
        tolerated_steps = _MAX_FP16_OVERFLOW_STEPS if uses_loss_scaling else 0
        if self._non_finite_gradient_steps > tolerated_steps:
            raise _divergence_error("gradient", step)

    def _raise_if_gradient_stays_zero(self, state: TrainerState, step: int) -> None:
        """Raise `RunFailure` after several steps in a row with a loss but no gradient. A short run needs fewer."""
        step_limit = min(_MAX_ZERO_GRADIENT_STEPS, max(2, state.max_steps))
        if self._zero_gradient_steps >= step_limit:
            raise RunFailure(
                f"The model is not learning: the gradient was exactly zero for {self._zero_gradient_steps} steps in a "
                f"row, up to step {step}, although the loss was not zero. Check that the model's forward pass uses "
                "the layers that are trained (--lora_target_modules)."
            )


def _total_norm(tensors: list[torch.Tensor]) -> float:
    """Return the L2 norm over all the tensors together. For tensors that FSDP2 has sharded, it covers all shards."""
    norm = torch.nn.utils.get_total_norm(tensors)
    if hasattr(norm, "full_tensor"):
        norm = norm.full_tensor()
    return float(norm)


def _deepspeed_gradient_norm(optimizer: object) -> float:
    """Return the gradient norm that DeepSpeed's optimizer recorded: infinity on overflow, and 1.0 if it is unknown.

    DeepSpeed has already applied and freed the gradients when callbacks run. Only its engine offers their norm
    publicly, and callbacks don't get the engine.
    """
    norm = getattr(optimizer, "_global_grad_norm", None)
    if getattr(optimizer, "overflow", False):
        return math.inf
    if norm is None:
        return 1.0
    if norm < 0:  # DeepSpeed records -1 for a norm that isn't finite.
        return math.inf
    return float(norm)


def _divergence_error(quantity: str, step: int) -> Diverged:
    """Return the error for a `quantity`, such as the loss, that became NaN or infinite at this step."""
    return Diverged(
        f"Training diverged: the {quantity} is not finite at step {step} (it is NaN or infinite). The weights of this "
        "step were not saved, and earlier checkpoints are kept. Start a new run with a lower --learning_rate, with "
        "some --warmup_steps, or with bf16 in place of fp16."
    )
