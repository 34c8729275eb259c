"""Train a recipe with several values of some settings, compare the runs on the same eval rows, and find the best."""

import argparse
import importlib
import sys
from typing import Any

from recipes.sweeps.grid import Grid, parse_grid
from recipes.toolkit import RECIPES, Recipe, answer_without_imports, command, parse_flags
from trainers import Refusal

HELP = f"""usage: recipes sweep RECIPE [MODEL] [--grid NAME=A,B ...] [--name value ...]

{__doc__}

Example:
  recipes sweep sft HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name data.jsonl --eval_fraction 0.1 --use_peft \\
    --grid learning_rate=1e-4,3e-4,1e-3 lora_r=8,32 --output_dir outputs/sweep

Settings:
  --grid                    The values to try. Each combination is one trial (default: four learning rates).
  --output_dir              The folder for the trials, sweep.json, curves.png and best/. Run again to resume.
  --metric_for_best_model   The metric that ranks the trials (default: a classifier's accuracy, the first of --metrics,
                            or the recipe's own).
  --dry_run                 Check and list the combinations, without training.
  --trial                   Train only the trial with this number, counting from 0. This is for Slurm job arrays.

All other flags are the recipe's: see `recipes RECIPE --help`. Only the best trial is merged or pushed."""


def run(recipe: str | Recipe, grid: Grid | None = None, trial: int | None = None, **settings: Any) -> dict[str, Any]:
    """Train the trials one after another in this process, and return the content of sweep.json.

    `recipe` is a recipe's name or a `RECIPE`. The keyword arguments have the names of the flags.
    """
    from recipes.sweeps.sweeping import sweep  # It imports PyTorch, which --help shouldn't wait for.

    if isinstance(recipe, str):
        recipe = _find_recipe(recipe)
    return sweep(recipe, grid or {}, settings, only_trial=trial)


def main(argv: list[str] | None = None) -> None:
    """Run `recipes sweep` from the command line: all trials of the grid, or only the one that --trial names."""
    argv = sys.argv[1:] if argv is None else list(argv)
    # A grid may replace the data that a config file names, so that file's data need not exist.
    flag_names = {word.partition("=")[0] for word in argv}
    grid_may_replace_data = {"--grid", "--config"} <= flag_names
    answer_without_imports(argv or ["--help"], HELP, reads_data=not grid_may_replace_data)
    with command():
        from recipes.sweeps.sweeping import sweep

        parser = argparse.ArgumentParser("recipes sweep", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
        parser.add_argument("--grid", nargs="+", action="extend", default=[])
        parser.add_argument("--trial", type=int)
        own_flags, recipe_flags = parser.parse_known_args(argv[1:])

        recipe = _find_recipe(argv[0])
        grid = parse_grid(own_flags.grid)
        settings = parse_flags(recipe.dataclasses, recipe_flags, HELP)
        # Each trial gets a process of its own, which runs this command again with the trial's number.
        trial_command = [sys.executable, "-m", "recipes.sweep", *argv, "--trial"]
        sweep(recipe, grid, settings, only_trial=own_flags.trial, trial_command=trial_command)


def _find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise Refusal(f"The first argument must be a recipe, not {name!r}. Choose from {', '.join(RECIPES)}.")
    return importlib.import_module(f"recipes.{name}").RECIPE


if __name__ == "__main__":
    main()
