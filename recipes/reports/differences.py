"""Find the settings in which runs differ."""

import json
import re
from typing import Any

from recipes.reports.stored_runs import StoredRun

# These say where results go and how often, and have no effect on the model.
_BOOKKEEPING = re.compile(
    r"output_dir|run_name|project|report_to|cache_dir|hold_out_like|disable_tqdm|merge_adapter|do_train|do_eval"
    r"|greater_is_better|dataset_num_proc|save_(steps|strategy|total_limit|only_model)|(logging|log|hub|push|trackio)_\w+|\w+_api_key_env"
)
_DATA_CONTENT = "content of the data"  # This is listed if two runs read other rows from a file of the same name.
_DIGEST_LENGTH = 8


def differing_settings(runs: list[StoredRun]) -> list[dict[str, Any]]:
    """Return, for each run, its values of the settings in which any two runs differ.

    A setting that only one recipe has is compared among the runs that have it, and is missing for the others.
    """
    distinct_values: dict[str, set[str]] = {}
    for run in runs:
        for name, value in run.settings.items():
            if not _BOOKKEEPING.fullmatch(name):
                distinct_values.setdefault(name, set()).add(_comparable(value))
    names = sorted(name for name, values in distinct_values.items() if len(values) > 1)

    has_changed_data = _has_changed_data(runs)
    differences = []
    for run in runs:
        values = {name: run.settings[name] for name in names if name in run.settings}
        if has_changed_data and run.data_digest:
            values[_DATA_CONTENT] = run.data_digest[:_DIGEST_LENGTH]
        differences.append(values)
    return differences


def setting_as_text(value: object) -> str:
    """Return a setting's value as it is shown: a text as it is, and anything else as JSON."""
    if value is None:
        return "(not set)"
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _comparable(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # 3.0 epochs are the same as 3.
        value = int(value)
    return json.dumps(value, sort_keys=True, default=str)


def _has_changed_data(runs: list[StoredRun]) -> bool:
    digests_by_name: dict[str, set[str]] = {}
    for run in runs:
        if run.data_digest:
            digests_by_name.setdefault(run.data, set()).add(run.data_digest)
    return any(len(digests) > 1 for digests in digests_by_name.values())
