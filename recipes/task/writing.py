"""Make the `Task` of a model that is being trained, and save it beside the model's weights."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from recipes.config.arguments import size_to_hold_out
from recipes.config.settings import Settings
from recipes.data.load import Data
from recipes.data.rows.compose import Composer
from recipes.data.splits.base import Split
from recipes.storage.files import FINGERPRINTS_FILE, RECORD_FILE, read_fingerprints
from recipes.task.record import QUANTIZATION_SETTINGS, Task
from recipes.task.run_map import stored_map_name
from trainers.batching.samplers import data_seed
from trainers.models.endings import end_token_ids
from trainers.models.source import ModelSource
from trainers.runtime.files import FORMAT_VERSION, write_json

_LITTLE_ENDIAN_UINT64 = "<u8"
_STORED_EVEN_IF_EMPTY = ("max_length",)


def task_of_run(settings: Settings, source: ModelSource, data: Data) -> Task:
    """Return the task that a run teaches. `source` is the model that the run starts from."""
    split = data.main
    format = split.format
    earlier = Task.read(source)
    system_prompt = split.counts.shared_system_prompt or settings.data.system_text or None
    is_only_limited_by_model = format.max_length == source.positions and "max_length" not in settings.given

    seed = data_seed(settings.training)
    has_own_held_out_seed = size_to_hold_out(vars(settings.data)) and seed != type(settings.training).seed

    task = Task(
        release=settings.origin.release,
        recipe=settings.recipe,
        map=stored_map_name(settings.data.map),
        map_columns=_columns_before_map(data),
        prompt_template=settings.data.prompt_template or None,
        columns=settings.data.columns or {},
        answer_columns=settings.data.answer_columns,
        system_prompt=system_prompt,
        tools=split.counts.shared_tools or None,
        uses_tools=bool(split.counts.with_tools) or earlier.uses_tools,
        uses_images=bool(split.counts.with_images) or earlier.uses_images,
        processor_kwargs=earlier.processor_kwargs | (settings.data.processor_kwargs or {}),
        prompt_format=split.counts.prompt_format,
        max_length=None if is_only_limited_by_model else format.max_length,
        chat_template_kwargs=format.chat_template_kwargs or {},
        thinking_kwargs=split.counts.thinking_kwargs,
        template_date=format.template_date,
        end_tokens=format.tokenizer.convert_ids_to_tokens(end_token_ids(format.tokenizer)),
        label_column=settings.data.label_column or None,
        labels=labels_of_run(settings, earlier, data),
        held_out_seed=seed if has_own_held_out_seed else None,
        system_prompt_is_private=bool(system_prompt) and _keeps_system_prompt_private(settings, earlier, system_prompt),
        # A flag that allows the push applies only to its own command, so it doesn't lift an earlier stage's ban.
        text_is_private=earlier.text_is_private or settings.run.push_private_text is False,
    )
    if settings.model.use_peft:
        base = {name: getattr(settings.model, name) for name in ("dtype", *QUANTIZATION_SETTINGS)}
        task = replace(task, base=base, base_weights=source.base_digest)
    if _has_prompts_in_earlier_form(settings, earlier, data):
        task = _with_earlier_template(task, earlier, is_trained_on_pairs=format.is_pair)
    return task


def labels_of_run(settings: Settings, earlier: Task, data: Data) -> list[str] | None:
    """Return the labels of this stage together with those of the `earlier` one, or None if its answers are no labels.

    Without --label_column, answers are stored only if they are few and repeated, for a user who later asks for them
    with `--choices RUN`.
    """
    counts = data.main.counts
    if not settings.data.label_column:
        own_labels = counts.answer_labels
        return sorted({*own_labels, *(earlier.labels or ())}) if own_labels else None

    labels = {*(counts.answers or ()), *(earlier.labels or ())}
    if data.prompt_split and data.eval:  # All rows of a rare label may have been held out.
        labels.update(data.eval.counts.answers or ())
    return sorted(labels)


def write_task(folder: Path, task: Task, frozen: Mapping[str, tuple[ModelSource, str]]) -> None:
    """Write recipe.json into a trained model's folder. Empty and false entries are omitted.

    `frozen` has the run's other models by their role, such as "reference", each with a digest of its weights.
    """
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name, value in asdict(task).items():
        if value or name in _STORED_EVEN_IF_EMPTY:
            stored[name] = value
    if task.held_out_seed is not None:  # It may be 0.
        stored["held_out_seed"] = task.held_out_seed
    for role, (model, weights_digest) in frozen.items():
        stored[role] = model.name
        stored[f"{role}_revision"] = model.commit()
        stored[f"{role}_weights"] = weights_digest
    write_json(folder / RECORD_FILE, stored)


def write_fingerprints(folder: Path, source: ModelSource, split: Split) -> None:
    """Save the hashes of the split's prompts, together with those that earlier stages saved with the `source` model."""
    if len(split.fingerprints) == 0:
        return
    of_this_stage = np.asarray(split.fingerprints, _LITTLE_ENDIAN_UINT64)
    of_earlier_stages = read_fingerprints(Path(source.name))
    np.unique(np.concatenate([of_this_stage, of_earlier_stages])).tofile(folder / FINGERPRINTS_FILE)


def _columns_before_map(data: Data) -> list[str]:
    """Return the columns that the function of --map gets in the first row of each data set, or [] without --map."""
    sources = data.train_rows.sources if data.train_rows else []
    first_rows = [source.first_row_before_map() or {} for source in sources if source.row_map]
    return list(dict.fromkeys(column for row in first_rows for column in row))


def _keeps_system_prompt_private(settings: Settings, earlier: Task, system_prompt: str | None) -> bool:
    """Return whether the user has forbidden pushing this system prompt, now or in the stage that it comes from."""
    was_withheld = earlier.system_prompt_is_private and system_prompt == earlier.system_prompt
    return was_withheld or settings.run.push_system_prompt is False


def _has_prompts_in_earlier_form(settings: Settings, earlier: Task, data: Data) -> bool:
    """Return whether the run has no template, and its prompts are already written as the earlier stage's wrote them.

    That is so for preference pairs that `generate` has made with the earlier model.
    """
    if not earlier.prompt_template or settings.data.prompt_template is not None:
        return False
    return data.first_prompt is not None and Composer(earlier.prompt_template).has_written(data.first_prompt)


def _with_earlier_template(task: Task, earlier: Task, is_trained_on_pairs: bool) -> Task:
    """Return the task with the earlier stage's template and columns. Pairs also leave a classifier's labels valid."""
    task = replace(task, prompt_template=earlier.prompt_template, columns=earlier.columns | task.columns)
    if not is_trained_on_pairs:
        return task
    return replace(
        task, answer_columns=earlier.answer_columns, label_column=earlier.label_column, labels=earlier.labels
    )
