"""Try settings for a recipe on one held-out split, and keep the best run."""

import argparse
import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from recipes.run import run as run_recipe
from recipes.sweeps import ranking
from recipes.sweeps.processes import train_in_processes, visible_gpus
from recipes.sweeps.trials import Trial, checked_trial, combinations, dry_run, quiet, shared_settings
from recipes.toolkit import RECIPES, WrittenFiles, command, given_settings, notice, parse_flags, say, size_to_hold_out
from trainers import Refusal, RunFailure

HELP = f"""usage: recipes sweep RECIPE [MODEL] [--grid NAME=A,B ...] [--name value ...]

{__doc__}

Example:
  recipes sweep sft HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name data.jsonl --eval_fraction 0.1 --use_peft \\
    --grid learning_rate=1e-4,3e-4,1e-3 lora_r=8,32 --output_dir outputs/sweep

Settings:
  --grid                    Each combination is a trial. By default, four learning rates around the recipe's.
  --output_dir              Gets a folder for each trial, sweep.json, curves.png and best/. Run again to resume.
  --metric_for_best_model   What ranks the trials. By default the first of --metrics, or else the recipe's own.
  --dry_run                 Check every combination, list them, and stop.
  --trial                   Train only the trial with this number, from 0, as a task of a job array does.

Any other setting is the recipe's: see `recipes RECIPE --help`. Only the best trial is merged or pushed."""

_OF_THE_SWEEP = ("output_dir", "dry_run", "overwrite_output_dir")
_FOR_THE_BEST = re.compile(r"push_to_hub|hub_\w+|merge_adapter")
_REFUSED = ("resume_from_checkpoint", "dump_tokens", "dump_evaluations", "push_each_evaluation")


def run(recipe: Any, grid: dict[str, list] | None = None, trial: int | None = None, **settings: Any) -> dict[str, Any]:
    """`recipe` is a name or a `RECIPE`. The trials run in this process, in turn. Returns the content of sweep.json."""
    return _sweep(_recipe(recipe), grid or {}, trial, settings, None)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else list(argv)
    with command():
        if not argv or {"-h", "--help"} & set(argv):
            return print(HELP)
        parser = argparse.ArgumentParser("recipes sweep", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
        parser.add_argument("--grid", nargs="+", action="extend", default=[])
        parser.add_argument("--trial", type=int)
        own, rest = parser.parse_known_args(argv[1:])
        recipe, grid = _recipe(argv[0]), dict[str, list]()
        for word in own.grid:
            name, _, values = word.lstrip("-").partition("=")
            if not all(map(str.strip, values.split(","))):
                raise Refusal(f"--grid takes NAME=A,B, such as learning_rate=1e-4,1e-3, and not {word!r}.")
            items = [value.split() if " " in value.strip() else value.strip() for value in values.split(",")]
            grid.setdefault(name.replace("-", "_"), []).extend(items)
        settings = parse_flags(recipe.dataclasses, rest, HELP)
        _sweep(recipe, grid, own.trial, settings, [sys.executable, "-m", "recipes.sweep", *argv, "--trial"])


def _recipe(recipe: Any) -> Any:
    if isinstance(recipe, str) and recipe not in RECIPES:
        raise Refusal(f"Name the recipe first, and not {recipe!r}. Choose from {', '.join(RECIPES)}.")
    return importlib.import_module(f"recipes.{recipe}").RECIPE if isinstance(recipe, str) else recipe


def _sweep(
    recipe: Any, grid: dict[str, list], number: int | None, flags: dict[str, Any], trial_command: list[str] | None
) -> dict[str, Any]:
    callbacks = {"callbacks": flags.pop("callbacks")} if "callbacks" in flags else {}
    grid, given = _typed(recipe, grid), given_settings(recipe.dataclasses, flags, recipe.name)
    _refuse_unfit(given, grid, flags)
    folder, is_dry, overwrites = (given.pop(name, None) for name in _OF_THE_SWEEP)
    folder = Path(folder or "").expanduser()
    for_best = {name: given.pop(name) for name in list(given) if _FOR_THE_BEST.fullmatch(name)}
    if any(name.endswith(("model_name_or_path", "model_revision")) for name in grid):
        given.pop("expected_weights", None)  # of a run.yaml, whose models the grid replaces
    started_runs = sorted(folder.glob("*=*/run.yaml"))
    if started_runs and size_to_hold_out(given) and not overwrites and not grid.keys() & {"seed", "data_seed"}:
        # The remaining trials must hold out the same rows, whichever release trains them.
        given.setdefault("hold_out_like", str(started_runs[0].parent))
    settings = shared_settings(given | callbacks, grid)
    combined = combinations(recipe, settings, grid)
    if number is not None:
        if not 0 <= number < len(combined):
            raise Refusal(f"There is no --trial {number}: the grid has {len(combined)}, counted from 0.")
        checked_trial(recipe, settings, combined[number], folder).train(bool(overwrites))
        return {}
    trials = [checked_trial(recipe, settings, values, folder) for values in combined]
    metric, higher_is_better = _metric(recipe, trials, grid)
    _refuse_unlike(trials, metric, checks_finished=not overwrites)
    if for_best.get("push_to_hub"):
        for_best.setdefault("hub_model_id", folder.resolve().name)
    if is_dry:
        run_recipe(recipe, trials[0].settings | for_best, dry_run=True)
        say(f"\nThat was the first of {len(trials)} trials, to be ranked by {metric}:")
        say("\n".join(f"  {index}  {trial.name}" for index, trial in enumerate(trials)))
        return {"trials": [{"name": trial.name, "values": trial.values} for trial in trials]}
    for trial in trials if for_best else ():
        dry_run(recipe, trial.settings | for_best)
    left = [(index, trial) for index, trial in enumerate(trials) if overwrites or not trial.is_settled]
    say(f"{len(trials)} trials, {len(left)} of them to train. They are ranked by {metric}.")
    _make_folder(folder)
    if trial_command:
        gpus = [] if given.get("use_cpu") else visible_gpus()
        train_in_processes([(trial, [*trial_command, str(index)]) for index, trial in left], gpus)
    else:
        for _, trial in left:
            say(f"\nTrial {trial.name}")
            trial.train(bool(overwrites))
    summary = _conclude(trials, metric, higher_is_better, folder)
    if for_best.get("push_to_hub") or for_best.get("merge_adapter"):
        next(trial for trial in trials if trial.name == summary["best"]).run(**for_best)
    return summary


def _typed(recipe: Any, grid: dict[str, list]) -> dict[str, list]:
    """Under today's names and in the settings' types, so that 1e-3 and 0.001 are one trial."""
    typed: dict[str, list] = {}
    for name, values in grid.items():
        if not (isinstance(values, list | tuple) and values):
            raise Refusal(f"The grid's {name} takes a list of values.")
        for value in values:
            found = given_settings(recipe.dataclasses, {name: value}, recipe.name)
            if len(found) != 1 or name == "config":
                raise Refusal(f"--grid {name}={value} doesn't stand for one setting. Name one that --help-all lists.")
            [(setting, converted)] = found.items()
            if converted not in typed.setdefault(setting, []):
                typed[setting].append(converted)
    return dict(sorted(typed.items()))


def _refuse_unfit(given: dict[str, Any], grid: dict[str, list], flags: dict[str, Any]) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise Refusal("A sweep gives each GPU a trial by itself. Start it without a launcher.")
    if not (given.get("output_dir") or given.get("dry_run")):
        raise Refusal("Name the sweep's folder with --output_dir.")
    if given.get("output_dir") and Path(given["output_dir"], "run_state.json").expanduser().exists():
        raise Refusal(f"{given['output_dir']} holds a single run. Choose another --output_dir.")
    for name in filter(given.get, _REFUSED):
        raise Refusal(f"--{name} is for a single run. Leave it out.")
    if False in (given.get("do_train"), given.get("do_eval")):
        raise Refusal("A sweep trains and evaluates each trial. Leave --do_train and --do_eval out.")
    if "num_train_epochs" in grid and max(grid.get("max_steps", [given.get("max_steps", -1)])) > 0:
        raise Refusal("--max_steps overrules the grid's num_train_epochs. Leave one of them out.")
    for name in grid:
        if name in flags:
            raise Refusal(f"--{name} is in the grid too. Leave one of them out.")
        if name in (*_OF_THE_SWEEP, *_REFUSED, "metric_for_best_model") or _FOR_THE_BEST.fullmatch(name):
            raise Refusal(f"--{name} is the same for the whole sweep. Take it out of the grid.")


def _metric(recipe: Any, trials: list[Trial], grid: dict[str, list]) -> tuple[str, bool]:
    """With whether more is better."""
    metrics, settings = trials[0].plan["metrics"], trials[0].settings
    scorer = next((name for name, about in metrics.items() if about["is_scorer"]), None)
    metric = (settings.get("metric_for_best_model") or scorer or recipe.compared_by).removeprefix("eval_")
    for name in grid.keys() & recipe.defining if metric == recipe.compared_by else ():
        raise Refusal(
            f"--{name} changes what {metric} means. Rank the trials by a scorer, with --metrics, or by a metric that "
            "it doesn't scale, such as an accuracy, with --metric_for_best_model."
        )
    return metric, settings.get("greater_is_better", metric in metrics and metrics[metric]["higher_is_better"])


def _refuse_unlike(trials: list[Trial], metric: str, checks_finished: bool) -> None:
    for trial in trials:
        if trial.plan["eval_digest"] != trials[0].plan["eval_digest"]:
            raise Refusal(
                f"{trials[0].name} and {trial.name} would be measured on different tokens. Give that setting one "
                "value for each sweep, and compare their best runs with `recipes evaluate`. For seeds, name the eval "
                "data in place of --eval_fraction."
            )
        if not (checks_finished and trial.outcome.get("status") == "finished"):
            continue
        anew = "Choose another --output_dir, or train all trials anew with --overwrite_output_dir."
        if trial.outcome["steps"] != trial.plan["steps"]:  # a lengthened run has had another schedule than a new one
            raise Refusal(f"{trial.folder} took {trial.outcome['steps']} steps, not {trial.plan['steps']}. {anew}")
        if trial.outcome["measured"] != trial.measured:
            raise Refusal(f"{trial.folder} was measured on other eval rows, or in another way. {anew}")
        with quiet():
            metrics = trial.run()  # it trains nothing, and refuses other data or settings
        if f"eval_{metric}" not in metrics:
            raise Refusal(f"{trial.folder} has no result for {metric}. {anew}")


def _make_folder(folder: Path) -> None:
    try:
        WrittenFiles(folder).private.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error


def _conclude(trials: list[Trial], metric: str, higher_is_better: bool, folder: Path) -> dict[str, Any]:
    files, entries = WrittenFiles(folder), ranking.ranked(trials, metric, higher_is_better)
    best = entries[0]["name"] if "score" in entries[0] else None
    cautions = ranking.cautions(entries) if best else []
    summary = {"format_version": 2, "metric": metric, "best": best, "cautions": cautions, "trials": entries}
    files.write_json("sweep.json", summary)
    others = [name for name, about in trials[0].plan["metrics"].items() if about["shown"] == "curve" and name != metric]
    say("\n" + "\n".join([ranking.describe(entries, metric, others), *cautions]))
    earlier = {path.parent.name for path in folder.glob("*=*/trial.json")} - {trial.name for trial in trials}
    if earlier:
        notice(f"not in this grid, and so not ranked: {'; '.join(sorted(earlier))}")
    if not best:
        raise RunFailure("No trial has finished. Mend what stopped them, and run the sweep again.")
    with files.writing("curves.png") as path:
        scored = {entry["name"] for entry in entries if "score" in entry}
        ranking.draw_curves([trial for trial in trials if trial.name in scored], best, metric, path)
    if not (folder / "best").is_symlink():
        files.set_aside(["best"])
    link = files.private / "best"
    link.unlink(missing_ok=True)
    link.symlink_to(best, target_is_directory=True)
    link.replace(folder / "best")
    say(f"\n{folder / 'best'} is {best}. The curves are in {folder / 'curves.png'}")
    return summary


if __name__ == "__main__":
    main()
