"""The model card: a run's report, with no training rows, secrets or local paths."""

import json
import re
import shlex
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from matplotlib.figure import Figure
from transformers import TrainerState

from recipes.core.job import Job
from recipes.run.best import kept_sentence, kept_step
from recipes.run.progress import comparison
from recipes.run.public import without_folders
from recipes.task.record import remembered_system_prompt
from trainers.models.heads import SCORE_HEAD
from trainers.runtime.console import printable

_LIBRARIES = ("finetune-recipes", "transformers", "trl", "peft", "datasets", "accelerate", "torch")
_NOT_IN_COMMAND = (
    "push_to_hub",
    "push_each_evaluation",
    "push_system_prompt",
    "push_private_text",
    "cache_dir",
    "report_to",
)


def write_card(folder: Path, job: Job, report: dict[str, Any], state: TrainerState, before: dict, after: dict) -> None:
    settings, source, args = job.settings, job.models.source, job.settings.training
    name, dataset = args.hub_model_id or Path(args.output_dir).resolve().name, settings.data.dataset_name
    asked_with = job.data.main.counts.thinking_kwargs | (settings.data.chat_template_kwargs or {})
    system_prompt = remembered_system_prompt(settings, job.data.main)
    system = json.dumps(system_prompt, ensure_ascii=False) if system_prompt else None
    command = _command(job)
    metadata = ModelCardData(
        base_model=source.base if _is_hub_id(source.base) and not settings.loading.from_scratch else None,
        datasets=[dataset] if dataset and _is_hub_id(dataset) else None,
        library_name="peft" if settings.model.use_peft else "transformers",
        pipeline_tag="image-text-to-text" if job.data.has_images else job.models.head.pipeline_tag,
        tags=["finetune-recipes", "trl", settings.recipe],
    )
    card = ModelCard.from_template(
        metadata,
        template_str=Path(__file__).with_name("card_template.md").read_text(encoding="utf-8"),
        title=_code(name.rpartition("/")[2]),
        name_literal=json.dumps(name),
        settings=settings,
        source=source,
        report=report,
        steps=f"{state.global_step:,}",
        kept=kept_sentence(args, state),
        system=system,
        start=_code(without_folders(settings.model.model_name_or_path)),
        model=settings.model,
        gives_score=job.models.head is SCORE_HEAD,
        auto=source.auto_class(job.models.head).__name__,
        results=comparison(job, before, after) if after else [],
        has_curves=_draw_curves(job, state.log_history, kept_step(args, state), folder / "curves.png"),
        splits=[_data_row(split, report[split]) for split in ("train", "eval") if split in report],
        template_kwargs=asked_with,
        command=command,
        fence=_fence(f"{name} {command} {asked_with} {system}", 3),
        versions=", ".join(f"{library} {version(library)}" for library in _LIBRARIES),
    )
    (folder / "README.md").write_text(printable(str(card)), encoding="utf-8")


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


def _data_row(split: str, entry: dict[str, Any]) -> list[str]:
    def listed(reasons: dict[str, Any]) -> str:
        return ", ".join(f"{rows['count']:,} {reason}" for reason, rows in reasons.items()) or "0"

    source = _code(" + ".join(map(without_folders, entry["source"].split(" + ")))).replace("|", "\\|")
    counts = [f"{entry['rows_read']:,}", f"{entry['rows_kept']:,}", listed(entry["cut"]), listed(entry["dropped"])]
    return [split, source, *counts]


def _command(job: Job) -> str:
    processes, name = job.settings.training.world_size, job.settings.recipe
    is_shipped = name.isidentifier() and find_spec(f"recipes.{name}")
    alone, launched = (f"recipes {name}", f"-m recipes.{name}") if is_shipped else (f"python {name}.py", f"{name}.py")
    lines = [f"torchrun --nproc_per_node {processes} {launched}" if processes > 1 else alone]
    # The snippet has the system prompt, so that there is one place to leave it out of.
    values = without_folders(job.settings.main_values())
    if job.settings.data.system_text:
        values |= {"system_prompt": None, "system_prompt_file": "system_prompt.txt"}
    for flag, value in values.items():
        if flag in _NOT_IN_COMMAND or flag.startswith("hub_") or value in (None, []):
            continue
        words = value if isinstance(value, list) and all(isinstance(item, str | float) for item in value) else [value]
        lines.append(f"--{flag} {shlex.join(word if isinstance(word, str) else json.dumps(word) for word in words)}")
    return " \\\n  ".join(lines)


def _draw_curves(job: Job, history: list[dict], kept: int, path: Path) -> bool:
    names = [job.objective.name, *(f"eval_{metric.name}" for metric in job.metrics if metric.shown == "curve")]
    logged = {name: {entry["step"]: entry[name] for entry in history if name in entry} for name in names}
    series = {name: points for name, points in logged.items() if points}
    if not series:
        return False
    figure = Figure(figsize=(4 * len(series), 3), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(series), squeeze=False)[0], series.items(), strict=True):
        title, colour = (f"training {name}", "C0") if name == names[0] else (name.replace("_", " "), "C1")
        axes.plot(list(points), list(points.values()), marker="o" if len(points) < 15 else None, color=colour)
        if kept < history[-1]["step"]:
            axes.axvline(kept, color="grey", linestyle="--", label=f"step {kept}, kept")
            axes.legend(frameon=False)
        axes.set(title=title, xlabel="step")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
    return True


def _fence(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.split())
    padding = " " if "`" in text else ""
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"
