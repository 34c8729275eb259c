"""Give a run that starts from an earlier run's model the settings of that model's task.

    recipes sft outputs/tickets --dataset_name more.csv

This gets the template, the columns, the system prompt, the tools and the LoRA of outputs/tickets, without their flags.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from recipes.config.arguments import DataArguments
from recipes.config.values import instantiate
from recipes.data.formats.base import Format
from recipes.data.rows.columns import possible_columns
from recipes.data.rows.compose import Composer
from recipes.data.rows.shapes import FIELDS, SHAPELESS_FIELDS, field_named
from recipes.data.source_settings import find_train_sources
from recipes.data.types import normalised_column_name
from recipes.storage.files import RECORD_FILE
from recipes.task.record import QUANTIZATION_SETTINGS, Task
from recipes.task.run_map import refuse_rows_that_need_map
from trainers.models.source import find_file
from trainers.runtime.errors import Refusal


def inherited_settings(given: Mapping[str, Any], format: type[Format]) -> dict[str, Any]:
    """Return the settings that a run takes from its model's task, where the user has `given` none.

    `format` is the kind of row that the run trains on. The result is empty if this package didn't train the model.
    """
    task_file = _find_task_file(given)
    if task_file is None:
        return {}
    task = Task.from_file(task_file)

    if task.map and given.get("map") is None:
        refuse_rows_that_need_map(task, given["model_name_or_path"], _first_row(task, given))

    inherited = _adapter_settings(task, given)
    if format.has_prompts:
        inherited |= _prompt_settings(task, task_file, given)
        inherited |= _column_settings(task, given, format)

    # Text that may not be pushed with the earlier model may not be pushed with this one either.
    if task.text_is_private and "push_private_text" not in given:
        inherited["push_private_text"] = False
    if task.system_prompt_is_private and "system_prompt" in inherited and "push_system_prompt" not in given:
        inherited["push_system_prompt"] = False
    return inherited


def _find_task_file(given: Mapping[str, Any]) -> str | None:
    """Return the local path of the recipe.json of the model to train, or None if it has none."""
    name = given.get("model_name_or_path")
    if not name:
        return None
    try:
        return find_file(os.path.expanduser(name), RECORD_FILE, given.get("model_revision"), given.get("cache_dir"))
    except (OSError, ValueError):  # The model can't be opened. That is reported when the run looks for its weights.
        return None


def _adapter_settings(task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return --use_peft and the base model's quantization, if the model is an adapter that is trained further."""
    name = os.path.expanduser(given["model_name_or_path"])
    is_adapter = task.base and find_file(
        name, "adapter_config.json", given.get("model_revision"), given.get("cache_dir")
    )
    if not is_adapter or not given.get("use_peft", True):
        return {}

    settings: dict[str, Any] = {} if "use_peft" in given else {"use_peft": True}
    if given.keys() & QUANTIZATION_SETTINGS:
        return settings
    if task.base.get("load_in_8bit"):
        settings["load_in_8bit"] = True
    if task.base.get("load_in_4bit"):
        settings |= {name: task.base[name] for name in QUANTIZATION_SETTINGS if task.base.get(name)}
    return settings


def _prompt_settings(task: Task, task_file: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the system prompt, the tools and the chat template's arguments."""
    settings: dict[str, Any] = {}
    if task.system_prompt and not given.keys() & {"system_prompt", "system_prompt_file"}:
        settings["system_prompt"] = task.system_prompt
    if task.tools and not given.keys() & {"tools", "environment"}:
        settings["tools"] = [os.path.abspath(task_file)]  # --tools reads a JSON object's entry "tools".

    keeps_chat_template = not given.keys() & {"chat_template", "chat_template_path"}
    if task.chat_template_kwargs and keeps_chat_template and "chat_template_kwargs" not in given:
        settings["chat_template_kwargs"] = task.chat_template_kwargs
    return settings


def _column_settings(task: Task, given: Mapping[str, Any], format: type[Format]) -> dict[str, Any]:
    """Return the template and the columns' names, as far as the first row of the new data has those columns."""
    row = _first_row(task, given) if task.has_column_settings else None
    if row is None:
        return {}
    settings = task.column_settings(given, row, needs_answers=not format.is_pair)

    # A field of another recipe's rows, such as `margin`, would make every row of this recipe unknown.
    fields = {field for shape in format.shapes for field in (*shape.required, *shape.optional)} | set(SHAPELESS_FIELDS)
    given_columns = given.get("columns") or {}
    columns = settings.pop("columns", {})
    columns = {name: column for name, column in columns.items() if name in given_columns or field_named(name) in fields}
    if columns != given_columns and columns:
        settings["columns"] = columns

    if "label_column" in settings:  # It names the answers' column too.
        del settings["answer_columns"]
    was_trained_without_chat_template = task.prompt_format == "question"
    if settings and was_trained_without_chat_template and not given.keys() & {"chat_template", "chat_template_path"}:
        settings["chat_template"] = "messages"  # Only rows that have roles become chats.
    return settings


def _first_row(task: Task, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the columns of the first readable train row, or None if there is no such row."""
    composer = Composer(task.prompt_template, task.answer_columns)
    names_in_task = [*composer.prompt_columns, *composer.answer_columns, *task.columns.values()]
    known_names = {column for name in names_in_task for column in possible_columns(name)}
    known_names.update(name for names in FIELDS.values() for name in names)

    def is_known(column: str) -> bool:
        return normalised_column_name(column) in known_names

    with suppress(Refusal):  # What is wrong with the data is reported when the run reads all of it.
        for source in find_train_sources(instantiate(DataArguments, given)):
            for row in source.rows(set(), is_known):
                if isinstance(row.fields, dict):
                    return row.fields
    return None
