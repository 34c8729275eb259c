"""Write a run's model card, README.md, and the plot of its training curves.

The card has the results, the data, Python snippets that use the model and a command that reproduces the run. It has
no training rows, secrets or local paths. `public_card.py` removes more from the copy that goes to a public repository.
"""

import json
import shlex
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from transformers import TrainerState

from recipes.core.job import Job
from recipes.run.best import describe_kept_model, step_of_kept_model
from recipes.run.card_parts import backtick_fence, code_cell, inline_code, is_hub_id, labels_section, usage_section
from recipes.run.headline import curve_names
from recipes.run.progress import comparison_rows
from recipes.storage.files import RECORD_FILE
from recipes.storage.local_paths import shortened_data_name, with_paths_shortened
from trainers.runtime.console import printable

_TEMPLATE = Path(__file__).with_name("card_template.md")
_LIBRARIES = ("finetune-recipes", "transformers", "trl", "peft", "datasets", "accelerate", "torch")
# These settings don't affect the trained model. Neither do those that start with "hub_".
_NOT_IN_COMMAND = (
    "push_to_hub",
    "push_each_evaluation",
    "push_system_prompt",
    "push_private_text",
    "cache_dir",
    "report_to",
)
_FEWEST_POINTS_WITHOUT_MARKERS = 15


def write_card(
    folder: Path,
    job: Job,
    report: dict[str, Any],
    state: TrainerState,
    before: dict[str, Any],
    after: dict[str, Any],
) -> None:
    """Write the model card, README.md, and the plot that it shows, curves.png, into `folder`.

    `report` is the run's data report. `before` and `after` are the eval metrics before and after training, or {}.
    """
    settings = job.settings
    args = settings.training
    source = job.models.source

    task = job.task()
    title, folder_name = title_and_folder_name(job)
    command = _reproduce_command(job)
    images = bool(report["train"].get("images"))
    has_curves = _draw_curves(job, state.log_history, step_of_kept_model(args, state), folder / "curves.png")

    card = ModelCard.from_template(
        _hub_metadata(job),
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        settings=settings,
        model=settings.model,
        task=task,
        report=report,
        title=inline_code(title),
        steps=f"{state.global_step:,}",
        starting_model=inline_code(with_paths_shortened(settings.model.model_name_or_path)),
        which_model_is_kept=describe_kept_model(args, state),
        result_rows=comparison_rows(job, before, after) if after else [],
        has_curves=has_curves,
        data_rows=[_data_table_row(split, report[split]) for split in ("train", "eval") if split in report],
        labels=labels_section(task),
        accuracy=_describe_accuracy(job, after) if task.is_classifier else None,
        usage=usage_section(task, args.hub_model_id or folder_name, source, job.models.head, settings.model, images),
        fence=backtick_fence(command, shortest=3),
        command=command,
        versions=", ".join(f"{library} {version(library)}" for library in _LIBRARIES),
    )
    (folder / "README.md").write_text(printable(str(card)), encoding="utf-8")


def title_and_folder_name(job: Job) -> tuple[str, str]:
    """Return the title of the run's card, and the name by which its snippets find the run's folder.

    A run that is part of a larger job has that job's name as its title. The folder of a sweep's trial, for example, is
    named after its settings, which say nothing about the model.
    """
    args = job.settings.training
    title = Path(args.output_dir).resolve().name
    folder_name = title
    if job.part_of:
        title = job.part_of.resolve().name
        folder_name = f"{title}/{folder_name}"
    if args.hub_model_id:
        title = args.hub_model_id.rpartition("/")[2]
    return title, folder_name


def _describe_accuracy(job: Job, metrics: dict[str, Any]) -> str | None:
    """Return a sentence with a classifier's accuracy, or None if that wasn't measured."""
    accuracy = metrics.get("eval_accuracy")
    if accuracy is None or not job.data.eval:
        return None
    rows = "held-out rows" if job.data.prompt_split else "eval rows"
    return f"Its accuracy is **{accuracy:.1%}** on {job.data.eval.counts.kept:,} {rows}."


def _hub_metadata(job: Job) -> ModelCardData:
    """Return the card's YAML header. It names the base model and the dataset only if they are on the hub."""
    settings = job.settings
    base_model = job.models.source.base
    dataset = settings.data.dataset_name
    starts_from_hub_weights = is_hub_id(base_model) and not settings.loading.from_scratch
    return ModelCardData(
        base_model=base_model if starts_from_hub_weights else None,
        datasets=[dataset] if dataset and is_hub_id(dataset) else None,
        library_name="peft" if settings.model.use_peft else "transformers",
        pipeline_tag="image-text-to-text" if job.data.has_images else job.models.head.pipeline_tag,
        tags=["finetune-recipes", "trl", settings.recipe],
    )


def _data_table_row(split: str, split_report: dict[str, Any]) -> list[str]:
    """Return the cells for one split in the card's data table: its source, and its counts of rows."""
    return [
        split,
        code_cell(shortened_data_name(split_report["source"])),
        f"{split_report['rows_read']:,}",
        f"{split_report['rows_kept']:,}",
        _counts_by_reason(split_report["cut"]),
        _counts_by_reason(split_report["dropped"]),
    ]


def _counts_by_reason(rows_by_reason: dict[str, Any]) -> str:
    """Return a section of the data report as text, such as "3 too long, 1 equal sides", or "0" if it is empty."""
    counts = [f"{rows['count']:,} {reason}" for reason, rows in rows_by_reason.items()]
    return ", ".join(counts) or "0"


def _reproduce_command(job: Job) -> str:
    """Return the shell command that trains the same model again, with one flag on each line."""
    values = with_paths_shortened(job.settings.main_values())
    if job.settings.data.system_text:
        # The card has the system prompt only in its Python snippet, so that there is one place to redact it.
        values |= {"system_prompt": None, "system_prompt_file": "system_prompt.txt"}
    if _inherits_tools(job):  # The command inherits them again, and without its folder that file would not be found.
        del values["tools"]

    lines = [_launch_command(job.settings.recipe, job.settings.training.world_size)]
    for name, value in values.items():
        is_irrelevant = name in _NOT_IN_COMMAND or name.startswith("hub_")
        is_unset = value in (None, [])
        if not (is_irrelevant or is_unset):
            lines.append(f"--{name} {_shell_words(value)}")
    return " \\\n  ".join(lines)


def _inherits_tools(job: Job) -> bool:
    """Return whether the run's --tools is only the recipe.json of the model that it started from."""
    tools = job.settings.data.tools or []
    if len(tools) != 1 or not isinstance(tools[0], str):
        return False
    task_file = job.models.source.file(RECORD_FILE)
    return task_file is not None and Path(tools[0]).resolve() == Path(task_file).resolve()


def _launch_command(recipe_name: str, process_count: int) -> str:
    """Return the start of the command, before the flags, that runs a built-in recipe or the user's own script."""
    is_built_in = recipe_name.isidentifier() and find_spec(f"recipes.{recipe_name}")
    if process_count > 1:
        target = f"-m recipes.{recipe_name}" if is_built_in else f"{recipe_name}.py"
        return f"torchrun --nproc_per_node {process_count} {target}"
    return f"recipes {recipe_name}" if is_built_in else f"python {recipe_name}.py"


def _shell_words(value: object) -> str:
    """Return a setting's value as it is typed after its flag, quoted for the shell.

    A list of strings or floats becomes one word for each item. Any other value that isn't a string is written as JSON.
    """
    items = [value]
    if isinstance(value, list) and all(isinstance(item, str | float) for item in value):
        items = value
    return shlex.join(item if isinstance(item, str) else json.dumps(item) for item in items)


def _draw_curves(job: Job, log_history: list[dict[str, Any]], saved_step: int, path: Path) -> bool:
    """Plot the training objective and the main eval metrics by step into `path`. Return False if none was logged.

    `saved_step` is the step whose weights the run saves. It is marked if it isn't the last step.
    """
    objective = job.objective.name
    curves = {}
    for name in curve_names(job):
        value_by_step = {entry["step"]: entry[name] for entry in log_history if name in entry}
        if value_by_step:
            curves[name] = value_by_step
    if not curves:
        return False

    marked_step = saved_step if saved_step < log_history[-1]["step"] else None
    figure = Figure(figsize=(4 * len(curves), 3), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (name, value_by_step) in zip(panels, curves.items(), strict=True):
        if name == objective:
            _draw_curve(axes, value_by_step, f"training {name}", "C0", marked_step)
        else:
            _draw_curve(axes, value_by_step, name.replace("_", " "), "C1", marked_step)
    figure.savefig(path, dpi=110)
    return True


def _draw_curve(axes: Axes, value_by_step: dict[int, float], title: str, colour: str, saved_step: int | None) -> None:
    """Plot one metric by step, with a dashed vertical line at `saved_step` if that is given."""
    marker = "o" if len(value_by_step) < _FEWEST_POINTS_WITHOUT_MARKERS else None
    axes.plot(list(value_by_step), list(value_by_step.values()), marker=marker, color=colour)
    if saved_step is not None:
        axes.axvline(saved_step, color="grey", linestyle="--", label=f"saved model (step {saved_step})")
        axes.legend(frameon=False)

    axes.set(title=title, xlabel="step")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
