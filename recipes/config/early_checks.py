"""Report a data file that doesn't exist before PyTorch and TRL are imported.

Those imports take several seconds. Nothing here needs them, and nothing here knows any of TRL's flags.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recipes.config.data_files import refuse_missing_data
from recipes.config.flags import flag_spellings, is_yaml_file
from recipes.config.given import DATA_SOURCES
from recipes.config.spellings import names_for
from recipes.config.values import FROM_PYTHON
from recipes.config.yaml_files import read_yaml

_DATA_FILE_SETTINGS = ("dataset_name", "eval_dataset_name")
_DATA_SETTINGS = (*DATA_SOURCES, "eval_dataset_name")


def refuse_missing_data_files(argv: Sequence[str]) -> None:
    """Raise `Refusal` if the flags or their config file name a data file that doesn't exist.

    Whatever else is wrong with the command line is left for the full parser to report.
    """
    if "--help-all" in argv:
        return
    flags = _parse_data_flags(argv)
    from_config = _data_settings_of_config(flags.pop("config", None))
    if any(source in flags for source in DATA_SOURCES):  # Train data on the command line replaces the config's.
        from_config.pop("dataset_name", None)

    settings = from_config | flags
    for setting in _DATA_FILE_SETTINGS:
        name = settings.get(setting)
        if name and isinstance(name, str) and name != FROM_PYTHON:
            refuse_missing_data(name)


def _parse_data_flags(argv: Sequence[str]) -> dict[str, Any]:
    """Return the values of `--config` and of the flags that name data, and ignore all other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", nargs="?")
    for setting in _DATA_SETTINGS:
        spellings = [flag for name in names_for(setting) for flag in flag_spellings(name)]
        parser.add_argument(*spellings, dest=setting, nargs="?")
    if argv and is_yaml_file(argv[0]):
        argv = ["--config", *argv]
    flags, _ = parser.parse_known_args(argv)
    return vars(flags)


def _data_settings_of_config(config_file: str | None) -> dict[str, Any]:
    """Return the config file's settings that name data files, under their current names."""
    # A pipe, as in `--config <(envsubst < run.yaml)`, can be read only once, and the full parser needs its content.
    if not config_file or not Path(config_file).expanduser().is_file():
        return {}
    config = read_yaml(Path(config_file))
    if not isinstance(config, dict):
        return {}
    return {setting: config[name] for setting in _DATA_FILE_SETTINGS for name in names_for(setting) if name in config}
