"""A callback that adds metrics to each evaluation, wherever the trainer's own metrics go."""

from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainers.runtime.console import say


class MetricCallback(TrainerCallback):
    _runs_first = False

    def measure(self, args: TrainingArguments, **kwargs: Any) -> dict[str, float]:
        """The metrics for the evaluation that just ended. All processes call this together."""
        raise NotImplementedError

    def attach(self, trainer: Trainer) -> None:
        """Add this ahead of the trainer's loggers, so that all of them get its metrics with their own."""
        self._runs_first = True
        trainer.callback_handler.callbacks.insert(0, self)
        self.on_init_end(trainer.args, trainer.state, trainer.control, model=trainer.model)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict, **kwargs: Any
    ) -> None:
        runtime = next((key for key in logs if key.endswith("_runtime") and key != "train_runtime"), None)
        if runtime is None:
            return
        prefix = runtime.removesuffix("runtime")
        metrics = {prefix + name: value for name, value in self.measure(args, state=state, **kwargs).items()}
        # `logs` is the very dict that `evaluate()` returns and that the best checkpoint is chosen from.
        logs.update(metrics)
        state.log_history[-1].update(metrics)
        if state.is_world_process_zero and not self._runs_first:
            say(", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
            if "tensorboard" in args.report_to:
                with tensorboard_writer(args) as writer:
                    for name, value in metrics.items():
                        writer.add_scalar(name.replace("_", "/", 1), value, state.global_step)


def tensorboard_writer(args: TrainingArguments) -> SummaryWriter:
    return SummaryWriter(Path(args.output_dir, "runs", "callbacks"))
