"""Migrations, which bring what earlier releases stored into today's form. No other module knows those releases.

| module            | migrates                                                                |
| ----------------- | ----------------------------------------------------------------------- |
| `folders`         | run_state.json and each checkpoint.json                                 |
| `data_files`      | whether a run's files have changed, of which it stored no digest        |
| `settings`        | run.yaml                                                                |
| `prompts`         | which rows a run held out and trained on, once its data is given again  |
"""

from recipes.compat.folders import upgrade

__all__ = ["upgrade"]
