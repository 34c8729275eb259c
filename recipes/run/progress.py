"""What a run prints: its header, a line per log, and the closing table."""

import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from recipes.core.job import Job
from trainers.runtime.console import say, shows_bars, table
from trainers.runtime.processes import summed
from trainers.runtime.sharding import sharding_of
from trainers.runtime.wrapping import Batch, wrap_method


def header(job: Job) -> str:
    settings, model, args = job.settings, job.settings.model, job.settings.training

    def marked(name: str, text: str) -> str:
        return text if name in settings.given else f"{text} (picked)"

    method = "all weights, from scratch" if settings.loading.from_scratch else "all weights"
    if model.use_peft:
        method = f"{'DoRA' if model.use_dora else 'rsLoRA' if model.use_rslora else 'LoRA'} of rank {model.lora_r}"
        if job.models.source.adapter:
            method += ", continuing its adapter"
    weights = "4-bit" if model.load_in_4bit else "8-bit" if model.load_in_8bit else model.dtype
    compute = "bfloat16" if args.bf16 else "float16" if args.fp16 else model.dtype
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type
    lines = {
        "model": f"{model.model_name_or_path}: {method if args.do_train else 'evaluation only'}",
        "device": f"{device} x {args.world_size}, {weights} weights, computing in {compute}",
        "path": f"stock, because {job.why_no_fast_path}" if job.why_no_fast_path else "compact",
    }
    if sharding_of(args).name:
        lines["device"] += f", sharded by {sharding_of(args).name}"
    if job.models.new_token_ids:
        lines["new tokens"] = " ".join(job.models.tokenizer.convert_ids_to_tokens(job.models.new_token_ids[:8]))
    if args.do_train:
        rate, length = marked("learning_rate", f"learning rate {args.learning_rate:g}"), job.data.main.format.max_length
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        lines["schedule"] = f"{job.steps:,} steps of {batch} examples, {rate}, max_length {length}"
        checkpointing = marked("activation_checkpointing", "on" if job.activation_checkpointing else "off")
        lines["memory"] = f"about {job.peak_bytes / 1e9:.1f} GB a process, activation checkpointing {checkpointing}"
        when = {"steps": f"every {args.save_steps:g} steps", "no": "only when stopped"}
        saving = when.get(args.save_strategy.value, f"by {args.save_strategy.value}")
        lines["output"] = f"{settings.given.get('output_dir') or 'none given'}, checkpoints {saving}"
    return "\n".join([f"recipes {settings.recipe}", *(f"  {name:10} {text}" for name, text in lines.items())])


def comparison(job: Job, before: dict[str, Any], after: dict[str, Any]) -> list[list[str]]:
    """The rows of the before/after table, with its head."""
    columns = {"before": before, "after": after} if before else {"value": after}
    rows = [["metric", *columns]]
    for metric in job.metrics:
        name = f"eval_{metric.name}"
        if metric.shown in ("table", "curve") and name in after:
            rows.append([name, *(f"{values[name]:.4f}" if name in values else "-" for values in columns.values())])
    return rows


def say_comparison(job: Job, before: dict[str, Any], after: dict[str, Any]) -> None:
    if after:
        say("\n" + table(comparison(job, before, after)) + "\n")


class Progress(ProgressCallback):
    """Counts what the trainer has done, and prints one short line a log in place of its own."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        super().__init__()
        self.own_loss: Any = 0.0  # of all steps so far on this process, as a tensor once there is one
        self.evaluated_step: int | None = None
        self._own_tokens: Any = 0
        self._start = (time.monotonic(), 0)  # and its step
        self._last_log = (time.monotonic(), 0)  # and the tokens until then
        metrics = [metric.name for metric in job.metrics if metric.shown != "never"]
        self._logged = dict.fromkeys(["loss", "grad_norm", "learning_rate", *metrics])
        self._has_bars = shows_bars() and not job.settings.training.disable_tqdm
        if not self._has_bars:
            for event in ("on_step_end", "on_prediction_step", "on_train_end"):
                setattr(self, event, lambda *_, **__: None)
        trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else ProgressCallback)
        trainer.add_callback(self)

    def watch_training_steps(self, trainer: Trainer) -> None:
        """Patch the trainer to add each micro-batch's loss and tokens to this callback's sums."""

        @wrap_method(trainer)
        def training_step(original: Callable, model: torch.nn.Module, inputs: Batch, *args: Any) -> torch.Tensor:
            loss = original(model, inputs, *args)
            if isinstance(inputs, Mapping) and "input_ids" in inputs:
                mask = inputs.get("attention_mask")
                self._own_tokens += inputs["input_ids"].numel() if mask is None else mask.sum()
            self.own_loss += loss.to(torch.float64 if trainer.args.use_cpu else torch.float32)
            return loss

    def loss_sum(self) -> float:
        """Its mean over the processes, which all call this together."""
        return float(summed(torch.as_tensor(self.own_loss))) / PartialState().num_processes

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        super().on_evaluate(args, state, control)
        self.evaluated_step = state.global_step

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._start, self._last_log = (time.monotonic(), state.global_step), (time.monotonic(), 0)
        self._earlier_tokens = state.num_input_tokens_seen
        if self._has_bars:
            super().on_train_begin(args, state, control)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict, **_: Any
    ) -> None:
        names = [name for short in self._logged for name in (short, f"eval_{short}") if name in logs]
        if not names or "train_runtime" in logs:
            return
        parts = [f"{name} {logs[name]:.4g}" for name in names]
        if "loss" in logs:
            parts += self._pace(state)
        say(f"step {state.global_step}: {', '.join(parts)}")

    def _pace(self, state: TrainerState) -> list[str]:
        """Evaluating and saving count as time spent. All processes call this together."""
        # A trainer that samples gets no tokens in its batches, and counts its own.
        tokens = int(summed(torch.as_tensor(self._own_tokens))) or state.num_input_tokens_seen - self._earlier_tokens
        now = time.monotonic()
        (earlier, earlier_tokens), self._last_log = self._last_log, (now, tokens)
        started, first_step = self._start
        left = (now - started) / max(state.global_step - first_step, 1) * (state.max_steps - state.global_step)
        rate = [f"{(tokens - earlier_tokens) / max(now - earlier, 1e-3):,.0f} tokens/s"] if tokens else []
        return [*rate, f"{timedelta(seconds=round(left))} left"]
