"""List the runs in a folder, with their state, base model, data and scores, and the settings in which they differ."""

import json
from dataclasses import dataclass
from typing import Any

from recipes.config.command import Command
from recipes.config.values import setting
from recipes.reports.listing import describe_runs, listing_as_text
from recipes.reports.stored_runs import find_runs
from trainers.runtime.console import say


@dataclass
class RunsArguments:
    folder: str = setting(".", "The folder to search, with all its subfolders (default: the working directory).")
    json: bool = setting(False, "Print a JSON list with an object for each run, instead of a table.")


def work(options: RunsArguments) -> list[dict[str, Any]]:
    """Print the runs, oldest first, and return what --json prints."""
    runs = find_runs(options.folder)
    descriptions = describe_runs(runs)
    if options.json:
        say(json.dumps(descriptions, indent=2))
    elif runs:
        say(listing_as_text(runs))
    else:
        say(f"There are no runs in {options.folder}. A run is the --output_dir of a recipe such as `recipes sft`.")
    return descriptions


COMMAND = Command(
    usage="runs [FOLDER]",
    summary=__doc__,
    example="runs outputs",
    classes=(RunsArguments,),
    work=work,
    positional=("folder",),
    uses_libraries=False,
)
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
