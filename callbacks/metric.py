"""The base class of callbacks that add their own metrics to each of a trainer's evaluations."""

from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainers.runtime.console import say


class MetricCallback(TrainerCallback):
    """Adds the metrics that a subclass's `measure` returns to the result of each evaluation.

    After `callback.attach(trainer)`, all of the trainer's loggers get these metrics. After the usual
    `trainer.add_callback(callback)`, the loggers run too early, so it writes to the console and TensorBoard itself.
    """

    _is_attached = False

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        """Return the metrics for the evaluation that just ended, named without the "eval_" prefix.

        `kwargs` has `state` and what Trainer passes to callbacks, such as `model`. All processes call this together.
        """
        raise NotImplementedError

    def attach(self, trainer: Trainer) -> None:
        """Add this callback to the trainer ahead of its loggers, so that they get its metrics with the trainer's."""
        self._is_attached = True
        trainer.callback_handler.callbacks.insert(0, self)
        self.on_init_end(trainer.args, trainer.state, trainer.control, model=trainer.model)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        """If `logs` is the result of an evaluation, add this callback's metrics to it and to the log history."""
        prefix = _evaluation_prefix(logs)
        if prefix is None:
            return
        measured = self.measure(args, state=state, **kwargs)
        metrics = {prefix + name: value for name, value in measured.items()}

        # `logs` is the very dict that `evaluate()` returns, and by which the best checkpoint is chosen.
        logs.update(metrics)
        state.log_history[-1].update(metrics)
        if state.is_world_process_zero and not self._is_attached:
            _report_metrics(metrics, args, state.global_step)


def tensorboard_writer(args: TrainingArguments) -> SummaryWriter:
    """Open a TensorBoard writer for a callback that can't use the trainer's. It logs to runs/callbacks/."""
    return SummaryWriter(Path(args.output_dir, "runs", "callbacks"))


def _evaluation_prefix(logs: dict[str, float]) -> str | None:
    """Return the prefix of an evaluation's metrics in `logs`, such as "eval_", or None if it isn't an evaluation's."""
    for name in logs:
        if name.endswith("_runtime") and name != "train_runtime":
            return name.removesuffix("runtime")
    return None


def _report_metrics(metrics: dict[str, float], args: TrainingArguments, step: int) -> None:
    """Print the metrics, and write them to TensorBoard if the trainer reports there."""
    say(", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    if "tensorboard" not in args.report_to:
        return
    with tensorboard_writer(args) as writer:
        for name, value in metrics.items():
            tag = name.replace("_", "/", 1)  # Trainer also logs eval_loss as eval/loss.
            writer.add_scalar(tag, value, step)
