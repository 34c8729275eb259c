"""The last lines that a run prints: its result, and the commands to use the model with."""

import shlex
from typing import Any

from recipes.core.job import Job
from recipes.run.headline import headline_metrics
from recipes.task.run_map import with_map_flag
from trainers.models.heads import LM_HEAD
from trainers.runtime.console import say


def say_result_and_next_commands(job: Job, metrics: dict[str, Any]) -> None:
    """Print the run's main metric, and then the commands that evaluate and use its model."""
    result = _describe_result(job, metrics)
    say(f"\nResult: {result}" if result else "")

    commands = _next_commands(job)
    width = max(len(command) for command in commands)
    say("Next:")
    for command, purpose in commands.items():
        say(f"  {command.ljust(width)}   # {purpose}")


def _describe_result(job: Job, metrics: dict[str, Any]) -> str | None:
    """Return the main metric in words, such as "accuracy 0.910 on 24 held-out rows.", or None if there is none."""
    for metric in headline_metrics(job):
        value = metrics.get(f"eval_{metric.name}")
        if value is not None and job.data.eval:
            rows = "held-out rows" if job.data.prompt_split else "eval rows"
            return f"{metric.name} {value:.3f} on {job.data.eval.counts.kept:,} {rows}."
    if "train_loss" in metrics:
        return f"a mean training loss of {metrics['train_loss']:.3f}. The run had no eval data."
    return None


def _next_commands(job: Job) -> dict[str, str]:
    """Return the commands that suit the trained model, each with what it is for."""
    folder = shlex.quote(str(job.settings.training.output_dir))
    is_language_model = job.models.head is LM_HEAD

    # These commands read rows, and run the user's function only if they are given it again.
    row_map = job.settings.data.map
    reading = with_map_flag(folder, row_map)

    commands = {}
    has_rows_from_python = job.data.eval_rows and job.data.eval_rows.is_from_python
    if job.data.eval_rows and not has_rows_from_python:
        purpose = "compare it with the model before training" if is_language_model else "measure it, with intervals"
        commands[f"recipes evaluate {reading}"] = purpose
    else:
        commands[f"recipes evaluate {reading} --dataset_name FILE"] = "measure it on rows that it wasn't trained on"

    task = job.task()
    if is_language_model and task.prompt_format == "chat" and not (task.is_classifier or task.uses_images):
        commands[f"recipes chat {folder}"] = "talk to it"
    commands[f"recipes serve {reading}"] = "answer HTTP requests with it"
    return commands
