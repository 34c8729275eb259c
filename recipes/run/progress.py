"""What a run prints: its header, a line per log, and the closing table."""

from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from recipes.run.job import Job
from trainers.runtime.console import say, table

_HEADLINE = (
    "perplexity",
    "token_accuracy",
    "exact_match",
    "accuracy",
    "rewards/accuracies",
    "margin",
    "rewards/margins",
)
_LOGGED = ("loss", "grad_norm", "learning_rate", "entropy", *_HEADLINE)


def header(job: Job) -> str:
    settings, model, args = job.settings, job.settings.model, job.settings.training

    def marked(name: str, text: str) -> str:
        return text if name in settings.given else f"{text} (picked)"

    method = "all weights, from scratch" if settings.get("from_scratch") else "all weights"
    if model.use_peft:
        method = f"{'DoRA' if model.use_dora else 'rsLoRA' if model.use_rslora else 'LoRA'} of rank {model.lora_r}"
        method += ", continuing its adapter" * (job.origin.adapter is not None)
    weights = "4-bit" if model.load_in_4bit else "8-bit" if model.load_in_8bit else model.dtype
    compute = "bfloat16" if args.bf16 else "float16" if args.fp16 else model.dtype
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type
    lines = {
        "model": f"{settings.get('model_name_or_path')}: {method if settings.trains else 'evaluation only'}",
        "device": f"{device} x {args.world_size}, {weights} weights, computing in {compute}",
    }
    if job.new_token_ids:
        lines["new tokens"] = " ".join(job.tokenizer.convert_ids_to_tokens(job.new_token_ids[:8]))
    if settings.trains:
        lines["schedule"] = (
            f"{job.steps:,} steps of {job.examples_per_step} examples, "
            + marked("learning_rate", f"learning rate {args.learning_rate:g}")
            + f", max_length {args.max_length}"
        )
        checkpointing = marked(
            "activation_checkpointing", f"activation checkpointing {'on' if args.activation_checkpointing else 'off'}"
        )
        path = "compact" if job.is_compact else "stock"
        lines["memory"] = f"about {job.peak_bytes / 1e9:.1f} GB a process, {checkpointing}, {path} path"
        saving = {"steps": f"every {args.save_steps:g} steps", "no": "only when stopped"}.get(args.save_strategy.value)
        lines["output"] = (
            f"{settings.get('output_dir') or 'none given'}, checkpoints {saving or 'by ' + args.save_strategy.value}"
        )
    return "\n".join([f"recipes {settings.recipe.name}", *(f"  {name:10} {text}" for name, text in lines.items())])


def comparison(before: dict[str, Any], after: dict[str, Any]) -> list[list[str]]:
    """The rows of the before/after table, with its head."""
    names = [f"eval_{name}" for name in _HEADLINE if f"eval_{name}" in after]
    if "eval_token_accuracy" in names and "eval_accuracy" in names:
        names.remove("eval_accuracy")  # clm's second name for it
    if {"eval_margin", "eval_rewards/margins"} & after.keys():
        names.append("eval_loss")  # a language model's is a mean of batch means; its perplexity is the exact figure
    columns = {"before": before, "after": after} if before else {"value": after}
    cells = [
        [name, *(f"{values[name]:.4f}" if name in values else "-" for values in columns.values())] for name in names
    ]
    return [["metric", *columns], *cells]


def say_comparison(before: dict[str, Any], after: dict[str, Any]) -> None:
    if after:
        say("\n" + table(comparison(before, after)) + "\n")


class BriefProgress(ProgressCallback):
    """Trainer's bars, with one short line a log. TensorBoard and trainer_state.json have every figure."""

    def __init__(self, with_bars: bool) -> None:
        super().__init__()
        if not with_bars:
            for event in ("on_train_begin", "on_step_end", "on_prediction_step", "on_train_end"):
                setattr(self, event, lambda *_, **__: None)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict, **_: Any
    ) -> None:
        names = [name for short in _LOGGED for name in (short, f"eval_{short}") if name in logs]
        if names and "train_runtime" not in logs:
            say(f"step {state.global_step}: " + ", ".join(f"{name} {logs[name]:.4g}" for name in names))


def quiet_trainer(job: Job) -> Trainer:
    trainer = job.make_trainer()
    trainer.writes_model_card = False  # TRL would write its own over the run's at each checkpoint
    trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else ProgressCallback)
    trainer.add_callback(BriefProgress(with_bars=not trainer.args.disable_tqdm))
    return trainer


def close_loggers(trainer: Trainer) -> None:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback):
            callback.on_train_end(trainer.args, trainer.state, trainer.control)
