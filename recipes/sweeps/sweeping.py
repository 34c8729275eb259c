"""Run a sweep: check every trial with a dry run, train those that aren't done, and name the best."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from recipes.run import run
from recipes.sweeps import ranking
from recipes.sweeps.curves import draw_curves
from recipes.sweeps.grid import Grid, typed_grid
from recipes.sweeps.processes import train_in_processes, visible_gpus
from recipes.sweeps.trials import Trial, combinations, dry_run, have_same_eval_tokens, plan_trial, silenced
from recipes.toolkit import Recipe, WrittenFiles, given_settings, notice, say, size_to_hold_out, with_map_flag
from trainers import Refusal, RunFailure

_SETTINGS_OF_THE_SWEEP = ("output_dir", "dry_run", "overwrite_output_dir")
_SETTING_FOR_THE_BEST_TRIAL = re.compile(r"push_to_hub|hub_\w+|merge_adapter")
_SETTINGS_OF_A_SINGLE_RUN = ("resume_from_checkpoint", "dump_tokens", "dump_evaluations", "push_each_evaluation")


def sweep(
    recipe: Recipe, grid: Grid, flags: dict[str, Any], only_trial: int | None, trial_command: list[str] | None = None
) -> dict[str, Any]:
    """Run a sweep and return the content of sweep.json. With `only_trial`, train that one trial and return {}.

    `trial_command`, followed by a trial's number, trains it in a new process. Without it, trials run in this one.
    """
    callbacks = {"callbacks": flags.pop("callbacks")} if "callbacks" in flags else {}
    grid = typed_grid(recipe, grid)
    given = given_settings(recipe.dataclasses, flags, recipe.name)
    _check_settings(given)
    _check_grid(grid, given, flags)

    folder = Path(given.pop("output_dir", None) or "").expanduser()
    is_dry_run = given.pop("dry_run", False)
    overwrites = bool(given.pop("overwrite_output_dir", False))
    for_best_trial = {name: given.pop(name) for name in list(given) if _SETTING_FOR_THE_BEST_TRIAL.fullmatch(name)}
    if for_best_trial.get("push_to_hub"):
        for_best_trial.setdefault("hub_model_id", folder.resolve().name)
    shared = _shared_settings(given | callbacks, grid, folder, overwrites)

    all_values = combinations(recipe, shared, grid)
    if only_trial is not None:
        if not 0 <= only_trial < len(all_values):
            raise Refusal(f"There is no --trial {only_trial}. The grid has {len(all_values)} trials, counting from 0.")
        plan_trial(recipe, shared, all_values[only_trial], folder).train(overwrites)
        return {}

    trials = [plan_trial(recipe, shared, values, folder) for values in all_values]
    metric, higher_is_better = _ranking_metric(recipe, trials[0], grid)
    _check_that_trials_are_comparable(trials, metric, keeps_finished=not overwrites)
    if is_dry_run:
        return _show_trials(trials, metric, for_best_trial)
    if for_best_trial:  # Any trial may turn out to be the best, so it must be possible to merge or push each.
        for trial in trials:
            dry_run(recipe, trial.settings | for_best_trial)

    _train(trials, metric, folder, overwrites, trial_command)
    summary = _summarise(trials, metric, higher_is_better, folder)
    if for_best_trial.get("push_to_hub") or for_best_trial.get("merge_adapter"):
        best = next(trial for trial in trials if trial.name == summary["best"])
        best.run(**for_best_trial)
    _say_result_and_next_commands(summary, folder, given.get("map"))
    return summary


def _check_settings(given: dict[str, Any]) -> None:
    """Raise `Refusal` if a launcher is in use, or if the given settings don't suit a sweep."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise Refusal(
            "A sweep starts one trial on each GPU by itself. Run it without a launcher such as torchrun or accelerate "
            "launch."
        )
    output_dir = given.get("output_dir")
    if not (output_dir or given.get("dry_run")):
        raise Refusal("No output folder was given. Name one with --output_dir.")
    if output_dir and Path(output_dir, "run_state.json").expanduser().exists():
        raise Refusal(f"{output_dir} holds a single run, and not a sweep. Choose another --output_dir.")
    for name in _SETTINGS_OF_A_SINGLE_RUN:
        if given.get(name):
            raise Refusal(f"--{name} is for a single run, and can't be used in a sweep. Remove it.")
    if False in (given.get("do_train"), given.get("do_eval")):
        raise Refusal("A sweep always trains and evaluates each trial. Remove --do_train and --do_eval.")


def _check_grid(grid: Grid, given: dict[str, Any], flags: dict[str, Any]) -> None:
    """Raise `Refusal` if the grid varies a setting that is fixed, overridden, or also given as a flag.

    `given` has all settings that the user gave, and `flags` has those that were given as flags.
    """
    max_steps = grid.get("max_steps", [given.get("max_steps", -1)])
    if "num_train_epochs" in grid and max(max_steps) > 0:
        raise Refusal("--max_steps overrides the grid's values of num_train_epochs. Remove one of them.")
    same_for_all_trials = (*_SETTINGS_OF_THE_SWEEP, *_SETTINGS_OF_A_SINGLE_RUN, "metric_for_best_model")
    for name in grid:
        if name in flags:
            raise Refusal(f"--{name} is given both as a flag and in the grid. Remove one of them.")
        if name in same_for_all_trials or _SETTING_FOR_THE_BEST_TRIAL.fullmatch(name):
            raise Refusal(f"--{name} must be the same for the whole sweep. Remove it from the grid.")


def _shared_settings(given: dict[str, Any], grid: Grid, folder: Path, overwrites: bool) -> dict[str, Any]:
    """Return the settings that all trials have, with those that make them evaluate on the same rows and batches."""
    shared: dict[str, Any] = {"do_train": True, "do_eval": True}
    if "per_device_train_batch_size" in grid:
        shared["per_device_eval_batch_size"] = min(grid["per_device_train_batch_size"])
    shared |= given

    if any(name.endswith(("model_name_or_path", "model_revision")) for name in grid):
        shared.pop("expected_weights", None)  # They are from a run.yaml, whose models the grid replaces.

    # The remaining trials must hold out the same rows as those that have started, whichever release trains them.
    started_runs = sorted(folder.glob("*=*/run.yaml"))
    varies_seed = "seed" in grid or "data_seed" in grid
    if started_runs and size_to_hold_out(shared) and not overwrites and not varies_seed:
        shared.setdefault("hold_out_like", str(started_runs[0].parent))
    return shared


def _ranking_metric(recipe: Recipe, trial: Trial, grid: Grid) -> tuple[str, bool]:
    """Return the name of the metric that ranks the trials, and whether a higher value is better."""
    metrics = trial.plan["metrics"]
    scorers = [name for name, details in metrics.items() if details["is_scorer"]]
    default = scorers[0] if scorers else recipe.compared_by
    metric = (trial.settings.get("metric_for_best_model") or default).removeprefix("eval_")

    changing_its_meaning = [name for name in recipe.defining if name in grid]
    if metric == recipe.compared_by and changing_its_meaning:
        raise Refusal(
            f"--{changing_its_meaning[0]} changes the scale of {metric}, so that metric can't rank these trials. Rank "
            "them with --metrics, or pass --metric_for_best_model with a metric such as an accuracy."
        )
    higher_is_better = metric in metrics and metrics[metric]["higher_is_better"]
    return metric, trial.settings.get("greater_is_better", higher_is_better)


def _check_that_trials_are_comparable(trials: list[Trial], metric: str, keeps_finished: bool) -> None:
    """Refuse trials whose scores can't be compared. With `keeps_finished`, also check those trained earlier."""
    for trial in trials:
        _check_same_eval_data(trials[0], trial, metric)
        if keeps_finished and trial.outcome.get("status") == "finished":
            _check_finished_trial(trial, metric)


def _check_same_eval_data(first: Trial, other: Trial, metric: str) -> None:
    """Refuse two trials unless they have the same eval tokens, or `metric` scores their answers to the same rows."""
    if have_same_eval_tokens([first, other]):
        return
    is_scorer = first.plan["metrics"].get(metric, {}).get("is_scorer")
    if not is_scorer:
        raise Refusal(
            f"{first.name} and {other.name} would be evaluated on different tokens, so their {metric} can't be "
            "compared. To compare tokenizers or prompts, rank by a scorer of the answers: pass --metrics exact_match, "
            "for example, and no other --metric_for_best_model. To compare seeds, name the eval data instead of using "
            "--eval_fraction."
        )
    if first.plan["eval_rows_digest"] != other.plan["eval_rows_digest"]:
        raise Refusal(
            f"{first.name} and {other.name} would be evaluated on different rows or right answers, so their {metric} "
            "can't be compared. Name the eval data instead of using --eval_fraction, and choose a --max_length that "
            "drops no eval rows. Or run one sweep for each, and compare their best runs with `recipes evaluate`."
        )


def _check_finished_trial(trial: Trial, metric: str) -> None:
    """Refuse a finished trial whose result is not what training it with today's settings would give."""
    remedy = "Choose another --output_dir, or train all trials again with --overwrite_output_dir."
    # Extending it wouldn't do, as its learning rate has followed the schedule of a shorter run.
    if trial.outcome["steps"] != trial.plan["steps"]:
        raise Refusal(
            f"The finished trial {trial.folder} took {trial.outcome['steps']} steps, not {trial.plan['steps']} as the "
            f"current settings require. {remedy}"
        )
    if trial.outcome["measured"] != trial.evaluation_digest:
        raise Refusal(
            f"The finished trial {trial.folder} was evaluated on other rows, or with other settings, than this sweep "
            f"uses. {remedy}"
        )
    with silenced():
        metrics = trial.run()  # A finished run trains nothing, but it refuses other data or settings.
    if f"eval_{metric}" not in metrics:
        raise Refusal(f"The finished trial {trial.folder} has no result for {metric}. {remedy}")


def _show_trials(trials: list[Trial], metric: str, for_best_trial: dict[str, Any]) -> dict[str, Any]:
    """Print the first trial's dry run and the list of all trials, and return that list."""
    run(trials[0].recipe, trials[0].settings | for_best_trial, dry_run=True)
    say(f"\nThat was the first of {len(trials)} trials, to be ranked by {metric}:")
    say("\n".join(f"  {number}  {trial.name}" for number, trial in enumerate(trials)))
    return {"trials": [{"name": trial.name, "values": trial.values} for trial in trials]}


def _train(trials: list[Trial], metric: str, folder: Path, overwrites: bool, trial_command: list[str] | None) -> None:
    """Train the trials that aren't done yet."""
    remaining = {number: trial for number, trial in enumerate(trials) if overwrites or not trial.is_done}
    say(f"{len(trials)} trials, {len(remaining)} of them to train. They are ranked by {metric}.")
    try:
        WrittenFiles(folder).private.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error

    if trial_command:
        gpus = [] if trials[0].settings.get("use_cpu") else visible_gpus()
        train_in_processes([(trial, [*trial_command, str(number)]) for number, trial in remaining.items()], gpus)
        return
    for trial in remaining.values():
        say(f"\nTrial {trial.name}")
        trial.train(overwrites)


def _summarise(trials: list[Trial], metric: str, higher_is_better: bool, folder: Path) -> dict[str, Any]:
    """Rank the trials and print their table. Write sweep.json, curves.png and the link best/."""
    entries = ranking.rank(trials, metric, higher_is_better)
    best = entries[0]["name"] if "score" in entries[0] else None
    cautions = ranking.cautions(entries) if best else []
    summary = {"format_version": 2, "metric": metric, "best": best, "cautions": cautions, "trials": entries}
    files = WrittenFiles(folder)
    files.write_json("sweep.json", summary)

    metrics = trials[0].plan["metrics"]
    other_metrics = [name for name, details in metrics.items() if details["shown"] == "curve" and name != metric]
    if not have_same_eval_tokens(trials):  # Side by side, the other metrics would invite a false comparison.
        other_metrics = [name for name in other_metrics if metrics[name]["is_scorer"]]
    say("\n" + "\n".join([ranking.as_table(entries, metric, other_metrics), *cautions]))
    earlier_trials = {path.parent.name for path in folder.glob("*=*/trial.json")} - {trial.name for trial in trials}
    if earlier_trials:
        notice(f"These earlier trials are not in this grid, and are not ranked: {'; '.join(sorted(earlier_trials))}")
    if not best:
        raise RunFailure("No trial has finished. Fix what stopped them, and run the sweep again.")

    scored = {entry["name"] for entry in entries if "score" in entry}
    with files.writing("curves.png") as path:
        draw_curves([trial for trial in trials if trial.name in scored], best, metric, path)
    _link_to_best(files, folder, best)
    say(f"\n{folder / 'best'} is {best}. The curves are in {folder / 'curves.png'}")
    return summary


def _say_result_and_next_commands(summary: dict[str, Any], folder: Path, row_map: str | None) -> None:
    """Print the best trial's score, and the commands that use its model. They take the sweep's folder for it."""
    best = summary["trials"][0]
    say(f"\nResult: {summary['metric']} {best['score']:.3f}, with {best['name']}.")

    name = with_map_flag(shlex.quote(str(folder)), row_map)
    commands = {
        f"recipes evaluate {name} --dataset_name FILE": "measure the best run on rows that didn't choose it",
        f"recipes serve {name}": "answer HTTP requests with it",
    }
    width = max(len(command) for command in commands)
    say("Next:")
    for command, purpose in commands.items():
        say(f"  {command.ljust(width)}   # {purpose}")


def _link_to_best(files: WrittenFiles, folder: Path, best: str) -> None:
    """Point the link best/ at a trial's folder, replacing an earlier link in one step."""
    if not (folder / "best").is_symlink():
        files.set_aside(["best"])  # A file or folder of that name is the user's.
    new_link = files.private / "best"
    new_link.unlink(missing_ok=True)
    new_link.symlink_to(best, target_is_directory=True)
    new_link.replace(folder / "best")
