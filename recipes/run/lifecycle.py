"""One run, from its settings to the hub. `run` has all the steps, and is the same for every recipe.

It is safe to kill a run at any point and to start the same command again.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.config.command import answer_without_imports, command
from recipes.config.flags import parse_flags
from recipes.core.recipe import Recipe
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback

# These act before or after training, so they do nothing on the trainer that `build()` returns.
_SETTINGS_OF_A_WHOLE_RUN = (
    "push_to_hub", "dry_run", "dump_tokens", "merge_adapter", "overwrite_output_dir", "resume_with_changed_data",
)  # fmt: skip


class FinishedDespiteSignal(SystemExit):
    """A signal came after the last step. The run has finished, and a program that has more to do should stop now."""


def run(
    recipe: Recipe, settings: Mapping[str, Any] | None = None, /, *, part_of: Path | None = None, **overrides: Any
) -> dict[str, Any]:
    """Do all that the recipe's command does, and return the metrics. The settings have the names of the flags.

    Data may also be a list of rows, a DataFrame or a Dataset, and a scorer may be a function. `callbacks` are added to
    the trainer. Raises `trainers.Refusal` for settings or data that can't be used, and `trainers.RunFailure` if the
    run can't continue. After a signal, raises `SystemExit` once a checkpoint or the result is saved.

    `part_of` is the folder of a larger job, such as a sweep, that has this run as a subfolder. The model card is then
    titled after that folder, and it is left to the caller to print the result and the next commands.
    """
    # These import PyTorch and TRL, which takes seconds. At the top of the file they would delay --help.
    from recipes.core.resolve import resolve_settings
    from recipes.run.building import load_trainer
    from recipes.run.closing import say_result_and_next_commands
    from recipes.run.delivery import merge_if_asked, push_if_asked, read_metrics
    from recipes.run.evaluate_only import evaluate_only
    from recipes.run.failures import failures_explained, remove_partial_files_on_error
    from recipes.run.outputs import run_folder_of
    from recipes.run.plan import plan_job
    from recipes.run.preview import dry_run_result, show_plan
    from recipes.run.resume import find_saved_run
    from recipes.run.start import find_start
    from recipes.run.training import Attempt

    values, callbacks = _separate_callbacks({**(settings or {}), **overrides})

    # 1. Settings: flags, YAML and defaults become dataclasses.
    resolved = resolve_settings(recipe, values, find_saved_run)

    # 2. Data: the rows are read and tokenised, and checked against the model's config. No weights are loaded yet.
    job = plan_job(recipe, resolved, callbacks)
    show_plan(job)
    if resolved.run.dry_run:
        return dry_run_result(job)

    folder = run_folder_of(job)
    if not resolved.training.do_train:
        return evaluate_only(recipe, job, folder)

    late_signal = None
    with folder.claimed():  # No other run can use the folder meanwhile.
        # The folder is looked at before the weights are loaded, since it may hold another run, or this one finished.
        job, start, publisher = find_start(recipe, values, job, folder)
        job = replace(job, part_of=Path(part_of) if part_of else None)
        if start.state.finished:
            say(f"The run in {folder.path} is already finished, so there is nothing to train.")
            if job.data.eval:
                say("Its metrics are from the eval data that the run had when it finished.")
        else:
            with failures_explained(folder), remove_partial_files_on_error(folder):
                # 3. Trainer: the recipe's factory loads the weights and builds TRL's trainer.
                attempt = Attempt(load_trainer(recipe, job), job, folder, start)

                # 4. Resume: from the newest valid checkpoint, if there is one.
                attempt.resume(publisher)

                with attempt.closing():
                    # 5. Train, with checkpoints and evaluations on the way.
                    train_metrics = attempt.train()

                    # 6. Save the model, its metrics and its model card.
                    attempt.save(train_metrics)
                late_signal = attempt.late_signal
                del attempt  # Merging needs the memory.

        # 7. Merge and push. These are also done for a finished run, if an earlier call didn't get that far.
        merge_if_asked(job, folder)
        push_if_asked(publisher, folder)
        metrics = read_metrics(folder)
    if not part_of:
        say_result_and_next_commands(job, metrics)

    if late_signal:
        raise FinishedDespiteSignal(128 + late_signal)
    return metrics


def entry_points(recipe: Recipe) -> tuple[Callable[..., Trainer], Callable[..., None]]:
    """Return the functions `build` and `main` of a recipe's module."""
    return partial(build_trainer, recipe), partial(run_command, recipe)


def run_function(recipe: Recipe) -> Callable[..., dict[str, Any]]:
    """Return the function `run` of a recipe's module, which takes the model first, as the other commands' does."""

    def run_recipe(model: str | os.PathLike | None = None, /, **settings: Any) -> dict[str, Any]:
        """Do all that the recipe's command does, and return the metrics. The settings have the names of the flags."""
        if model is not None:
            settings = {"model_name_or_path": model} | settings
        return run(recipe, settings)

    return run_recipe


def run_command(recipe: Recipe, argv: Sequence[str] | None = None) -> None:
    """Run a recipe from the command line. Errors end it with a message and an exit status."""
    argv = sys.argv[1:] if argv is None else argv
    help_text = recipe.short_help()
    answer_without_imports(argv or ["--help"], help_text)
    # A command has nothing more to do once its run has finished, so a late signal doesn't make it fail.
    with command(), suppress(FinishedDespiteSignal):
        run(recipe, parse_flags(recipe.dataclasses, argv, help_text))


def build_trainer(recipe: Recipe, settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> Trainer:
    """Do the first three steps of `run`, and return the trainer. The settings have the names of the flags."""
    from recipes.core.resolve import resolve_settings
    from recipes.run.building import load_trainer
    from recipes.run.plan import plan_job

    values, callbacks = _separate_callbacks({**(settings or {}), **overrides})
    resolved = resolve_settings(recipe, values)
    for name in _SETTINGS_OF_A_WHOLE_RUN:
        if resolved.given.get(name):
            raise Refusal(f"{name} has no effect on the trainer that build() returns. Use run() instead.")

    job = plan_job(recipe, resolved, callbacks)
    if job.why_no_fast_path and resolved.run.compact != "off":  # `run` prints this in its header.
        notice(
            f"The fast path is off, because {job.why_no_fast_path}. The trainer is built without this speed-up "
            "(--compact)."
        )
    return load_trainer(recipe, job)


def _separate_callbacks(values: dict[str, Any]) -> tuple[dict[str, Any], list[TrainerCallback]]:
    """Return the settings without `callbacks`, which is not a flag, and the list of callbacks."""
    callbacks = values.pop("callbacks", None) or []
    if not isinstance(callbacks, list | tuple):
        raise Refusal("`callbacks` must be a list of TrainerCallback objects.")
    return values, list(callbacks)
