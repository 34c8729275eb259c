"""Migrations, which convert what earlier releases stored to the current format. No other module knows those releases.

| module       | what it does for a run of an earlier release                                         |
| ------------ | ------------------------------------------------------------------------------------ |
| `folders`    | migrates run_state.json and each checkpoint.json                                     |
| `settings`   | migrates run.yaml                                                                    |
| `tasks`      | completes recipe.json                                                                |
| `headlines`  | names its main score and its curves                                                  |
| `best_of_n`  | finds the finished part of an output file that `generate` was appending to           |
| `data_files` | judges whether the data files have changed, although the run has no digest of them   |
| `prompts`    | finds which rows the run held out and trained on, once its data is given again       |
"""

from typing import TYPE_CHECKING

from trainers.runtime.lazy import import_on_first_use

if TYPE_CHECKING:
    from recipes.compat.folders import upgrade

__all__ = ["upgrade"]

__getattr__ = import_on_first_use({"upgrade": "recipes.compat.folders:upgrade"})
