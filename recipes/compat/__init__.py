"""Migrations, which bring what earlier releases stored into today's form. No other module knows those releases.

| module            | migrates                                                                |
| ----------------- | ----------------------------------------------------------------------- |
| `folders`         | run_state.json and each checkpoint.json                                 |
| `data_files`      | whether a run's files have changed, of which it stored no digest        |
| `settings`        | run.yaml                                                                |
| `prompts`         | which rows a run held out and trained on, once its data is given again  |
"""

from typing import TYPE_CHECKING

from trainers.runtime.lazy import import_on_first_use

if TYPE_CHECKING:
    from recipes.compat.folders import upgrade

__all__ = ["upgrade"]

__getattr__ = import_on_first_use({"upgrade": "recipes.compat.folders:upgrade"})
