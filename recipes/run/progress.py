"""What a run prints: a header with its plan, one line each time that the trainer logs, and a table of its results.

recipes sft
  model      my/model: LoRA of rank 16
  device     cpu x 1, float32 weights, computing in float32
  fast path  on, if the model passes a check once it is loaded
  ...
step 10: loss 1.52, grad_norm 0.81, learning_rate 0.0001, 5,120 tokens/s, 0:03:20 left
"""

import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from recipes.config.settings import Settings
from recipes.core.job import Job, MemoryPlan
from trainers.runtime.console import say, shows_bars, table
from trainers.runtime.processes import sum_across_processes
from trainers.runtime.sharding import sharding_of
from trainers.runtime.wrapping import Batch, wrap_method

_FAST_PATH_ON = "on, if the model passes a check once it is loaded"
_NEW_TOKENS_SHOWN = 8
_SHORTEST_INTERVAL_SECONDS = 1e-3  # This keeps the token rate from being divided by zero.


def header(job: Job) -> str:
    """Return the lines that a run prints first, which describe its model, hardware, schedule and output."""
    settings = job.settings
    lines = {
        "model": f"{settings.model.model_name_or_path}: {_describe_method(job)}",
        "device": _describe_hardware(settings),
        "fast path": f"off, because {job.why_no_fast_path}" if job.why_no_fast_path else _FAST_PATH_ON,
    }
    if job.models.new_token_ids:
        shown_ids = job.models.new_token_ids[:_NEW_TOKENS_SHOWN]
        lines["new tokens"] = " ".join(job.models.tokenizer.convert_ids_to_tokens(shown_ids))
    if settings.training.do_train:
        lines["schedule"] = _describe_schedule(job)
        lines["memory"] = describe_memory(job.memory, settings)
        lines["output"] = _describe_output(settings)
    indented_lines = [f"  {label:10} {text}" for label, text in lines.items()]
    return "\n".join([f"recipes {settings.recipe}", *indented_lines])


def _describe_method(job: Job) -> str:
    """Return which weights the job trains, such as "all weights" or "LoRA of rank 16"."""
    settings = job.settings
    options = settings.model
    if not settings.training.do_train:
        return "evaluation only"
    if not options.use_peft:
        return "all weights, from scratch" if settings.loading.from_scratch else "all weights"

    if options.use_dora:
        kind = "DoRA"
    elif options.use_rslora:
        kind = "rsLoRA"
    else:
        kind = "LoRA"
    description = f"{kind} of rank {options.lora_r}"
    if job.models.source.adapter:
        description += ", continuing its adapter"
    return description


def _describe_hardware(settings: Settings) -> str:
    """Return the header's line about the devices, the precision and any sharding."""
    args = settings.training
    options = settings.model
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type

    weight_precision: str | None
    if options.load_in_4bit:
        weight_precision = "4-bit"
    elif options.load_in_8bit:
        weight_precision = "8-bit"
    else:
        weight_precision = options.dtype

    compute_precision: str | None
    if args.bf16:
        compute_precision = "bfloat16"
    elif args.fp16:
        compute_precision = "float16"
    else:
        compute_precision = options.dtype

    description = f"{device} x {args.world_size}, {weight_precision} weights, computing in {compute_precision}"
    sharding = sharding_of(args)
    if sharding.name:
        description += f", sharded by {sharding.name}"
    return description


def _describe_schedule(job: Job) -> str:
    args = job.settings.training
    examples_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    learning_rate = _mark_if_automatic(f"{args.learning_rate:g}", "learning_rate", job.settings)
    max_length = job.data.main.format.max_length
    return (
        f"{job.steps:,} steps of {examples_per_step} examples, learning rate {learning_rate}, max_length {max_length}"
    )


def describe_memory(plan: MemoryPlan, settings: Settings) -> str:
    """Return the header's line about memory."""
    on_or_off = "on" if plan.activation_checkpointing else "off"
    checkpointing = _mark_if_automatic(on_or_off, "activation_checkpointing", settings)
    return (
        f"about {plan.peak_bytes / 1e9:.1f} GB per process for batches of up to {plan.positions:,} positions, "
        f"activation checkpointing {checkpointing}"
    )


def _describe_output(settings: Settings) -> str:
    args = settings.training
    save_strategy = args.save_strategy.value
    if save_strategy == "steps":
        when = f"every {args.save_steps:g} steps"
    elif save_strategy == "no":
        when = "only when stopped"
    else:
        when = f"by {save_strategy}"
    output_dir = settings.given.get("output_dir") or "none given"
    return f"{output_dir}, checkpoints {when}"


def _mark_if_automatic(shown_value: str, setting_name: str, settings: Settings) -> str:
    if setting_name in settings.given:
        return shown_value
    return f"{shown_value} (chosen automatically)"


def comparison_rows(job: Job, before: dict[str, Any], after: dict[str, Any]) -> list[list[str]]:
    """Return the rows of the table of eval metrics before and after training. The first row holds the headings.

    If `before` is empty, the table has a single column of values.
    """
    columns = {"before": before, "after": after} if before else {"value": after}
    rows = [["metric", *columns]]
    for metric in job.metrics:
        name = f"eval_{metric.name}"
        if metric.shown in ("table", "curve") and name in after:
            cells = [f"{values[name]:.4f}" if name in values else "-" for values in columns.values()]
            rows.append([name, *cells])
    return rows


def say_comparison(job: Job, before: dict[str, Any], after: dict[str, Any]) -> None:
    """Print the table of eval metrics before and after training, if the run was evaluated."""
    if after:
        say("\n" + table(comparison_rows(job, before, after)) + "\n")


class Progress(ProgressCallback):
    """Sums the loss and the tokens of training, and prints one short line each time that the trainer logs.

    It takes the place of the trainer's own callback for printing. Progress bars are shown only in a terminal or a
    notebook.
    """

    def __init__(self, job: Job, trainer: Trainer) -> None:
        """Add this callback to `trainer`, in place of the trainer's own progress output."""
        super().__init__()
        # These two sums cover this process only. They become tensors, so that adding to them never waits for the GPU.
        self.process_loss_sum: float | torch.Tensor = 0.0  # of all steps of the run so far
        self._own_tokens: int | torch.Tensor = 0  # of this attempt's steps
        self.has_all_losses = True  # False after resuming from another tool's checkpoint, which has no sum of losses
        self.evaluated_step: int | None = None  # the step of this attempt's latest evaluation
        self._start_clock(step=0, tokens_seen=0)

        metric_names = [metric.name for metric in job.metrics if metric.shown != "never"]
        self._printed_names = list(dict.fromkeys(["loss", "grad_norm", "learning_rate", *metric_names]))
        self._has_bars = shows_bars() and not job.settings.training.disable_tqdm
        # In a notebook, the default is not `ProgressCallback`, but a callback that draws an HTML table.
        trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        trainer.add_callback(self)

    def watch_training_steps(self, trainer: Trainer) -> None:
        """Patch the trainer to add each micro-batch's loss and tokens to this callback's sums."""

        @wrap_method(trainer)
        def training_step(original: Callable, model: torch.nn.Module, inputs: Batch, *args: Any) -> torch.Tensor:
            loss = original(model, inputs, *args)
            if isinstance(inputs, Mapping) and "input_ids" in inputs:
                mask = inputs.get("attention_mask")
                self._own_tokens += inputs["input_ids"].numel() if mask is None else mask.sum()
            self.process_loss_sum += loss.to(torch.float64 if trainer.args.use_cpu else torch.float32)
            return loss

    def correct_train_loss(self, trainer: Trainer) -> None:
        """Patch the trainer to log and return a train_loss that is the mean over all steps of the run."""

        @wrap_method(trainer)
        def log(original: Callable, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            if "train_loss" in logs and self.has_all_losses and trainer.state.global_step > 0:
                # This dict is also the one that `train()` returns.
                logs["train_loss"] = self.loss_sum() / trainer.state.global_step
            original(logs, *args, **kwargs)

    def loss_sum(self) -> float:
        """Return the sum of all steps' losses, averaged over the processes. All processes must call this together."""
        sum_over_processes = float(sum_across_processes(torch.as_tensor(self.process_loss_sum)))
        return sum_over_processes / PartialState().num_processes

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Start measuring the speed from the current step, and open the progress bar if bars are shown."""
        self._start_clock(state.global_step, state.num_input_tokens_seen)
        if self._has_bars:
            super().on_train_begin(args, state, control)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        """Advance the training bar, if bars are shown."""
        if self._has_bars:
            super().on_step_end(*args, **kwargs)

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        """Advance the evaluation bar, if bars are shown."""
        if self._has_bars:
            super().on_prediction_step(*args, **kwargs)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Close the training bar, if bars are shown."""
        if self._has_bars:
            super().on_train_end(*args, **kwargs)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Close the evaluation bar, and remember which step was evaluated."""
        super().on_evaluate(args, state, control)
        self.evaluated_step = state.global_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        """Print one line with the step and its metrics. A training step's line also has the speed and the time left."""
        is_final_summary = "train_runtime" in logs
        if is_final_summary:
            return
        parts = []
        for name in self._printed_names:
            for key in (name, f"eval_{name}"):
                if key in logs:
                    parts.append(f"{key} {logs[key]:.4g}")
        if not parts:
            return
        if "loss" in logs:
            parts += self._speed_and_time_left(state)
        say(f"step {state.global_step}: {', '.join(parts)}")

    def _start_clock(self, step: int, tokens_seen: int) -> None:
        """Start to measure speed from now. The arguments are the trainer's counts, which resuming has restored."""
        self._start_time = time.monotonic()
        self._start_step = step
        self._tokens_seen_at_start = tokens_seen
        self._last_log_time = self._start_time
        self._tokens_at_last_log = 0

    def _speed_and_time_left(self, state: TrainerState) -> list[str]:
        """Return the tokens per second since the last log, if they are known, and the estimated time left, as texts.

        Both include the time spent on evaluating and saving. All processes must call this together.
        """
        tokens = int(sum_across_processes(torch.as_tensor(self._own_tokens)))
        if not tokens:  # A trainer that samples its answers gets no tokens in its batches, and counts them itself.
            tokens = state.num_input_tokens_seen - self._tokens_seen_at_start
        now = time.monotonic()

        parts = []
        if tokens:
            seconds_since_log = max(now - self._last_log_time, _SHORTEST_INTERVAL_SECONDS)
            parts.append(f"{(tokens - self._tokens_at_last_log) / seconds_since_log:,.0f} tokens/s")
        self._last_log_time = now
        self._tokens_at_last_log = tokens

        steps_done = max(state.global_step - self._start_step, 1)
        seconds_per_step = (now - self._start_time) / steps_done
        seconds_left = seconds_per_step * (state.max_steps - state.global_step)
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        return parts
