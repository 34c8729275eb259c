"""Draw a sweep's curves.png: each trial's training curve on the left, and its eval metric on the right."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from recipes.sweeps.trials import Trial

_MOST_POINTS_WITH_MARKERS = 14


def draw_curves(trials: list[Trial], best: str, metric: str, path: Path) -> None:
    """Save the picture to `path`. The trial named `best` gets a thicker line."""
    # In some recipes, such as grpo, the loss says nothing about progress, and another metric replaces it.
    replacements = [name for name, details in trials[0].plan["metrics"].items() if details["replaces_loss"]]
    objective = replacements[0] if replacements else "loss"

    figure = Figure(figsize=(10, 4 + 0.1 * len(trials)), layout="constrained")
    train_axes, eval_axes = figure.subplots(1, 2, sharex=True)
    for trial in trials:
        history = trial.trainer_state()["log_history"]
        width = 3 if trial.name == best else 1.2
        _plot(train_axes, history, objective, width, label=trial.name)
        _plot(eval_axes, history, f"eval_{metric}", width, label=None)
    _style(train_axes, f"training {objective}")
    _style(eval_axes, f"eval {metric.replace('_', ' ')}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110, format="png")


def _plot(axes: Axes, history: list[dict[str, float]], name: str, width: float, label: str | None) -> None:
    """Draw one line, through the values that a trial logged under `name`."""
    values_by_step = {entry["step"]: entry[name] for entry in history if name in entry}
    marker = "o" if len(values_by_step) <= _MOST_POINTS_WITH_MARKERS else None
    axes.plot(list(values_by_step), list(values_by_step.values()), label=label, linewidth=width, marker=marker)


def _style(axes: Axes, title: str) -> None:
    """Give a plot its title, an axis of whole steps and a light grid."""
    axes.set(title=title, xlabel="step")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
