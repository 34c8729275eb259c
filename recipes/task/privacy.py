"""Remember which text a user has forbidden to push, so that it stays off the hub for everything made from the model.

Training records that in recipe.json. `recipes push` leaves a run's results as they are, so it records its own flags in
the run's run_state.json. Both count.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipes.storage.files import RECORD_FILE, STATE_FILE, read_record, run_folder_of
from trainers.runtime.files import write_json

# The kinds of text that can be withheld, as a run's state names them, each with the key of recipe.json that says so.
RECORD_KEY_BY_KIND = {"private_text": "text_is_private", "system_prompt": "system_prompt_is_private"}


def withheld_text(permissions: Mapping[str, Any]) -> dict[str, bool]:
    """Return the entries of `permissions` that forbid pushing a kind of text, such as {"system_prompt": False}.

    Only these are remembered for later pushes. A permission to push text applies to one command.
    """
    return {kind: False for kind in RECORD_KEY_BY_KIND if permissions.get(kind) is False}


def withheld_text_of_model(model_folder: Path) -> dict[str, bool]:
    """Return `withheld_text` for a model, by its recipe.json and by the state of any run that it belongs to."""
    record = read_record(model_folder / RECORD_FILE)
    withheld = {kind: False for kind, key in RECORD_KEY_BY_KIND.items() if record.get(key)}

    run_folder = run_folder_of(model_folder)
    if run_folder is None:
        return withheld
    try:
        hub_state = read_record(run_folder / STATE_FILE).get("hub") or {}
    except ValueError:  # The state is damaged, and may have withheld any text.
        return dict.fromkeys(RECORD_KEY_BY_KIND, False)
    return withheld | withheld_text(hub_state)


def as_record_entries(withheld: Mapping[str, bool]) -> dict[str, bool]:
    """Return the entries of recipe.json for a result of `withheld_text`."""
    return {RECORD_KEY_BY_KIND[kind]: True for kind in withheld}


def record_withheld_text(model_folder: Path, withheld: Mapping[str, bool]) -> None:
    """Add a result of `withheld_text` to the recipe.json of a model that belongs to no run, if it has that file."""
    path = model_folder / RECORD_FILE
    record = read_record(path)
    updated = record | as_record_entries(withheld)
    if record and updated != record:
        write_json(path, updated)
