"""`Task`: the one record of what a model was trained to do. Every command gets its prompts and its answers from it.

It is saved as recipe.json beside the weights, so it stays with a model that is copied, merged, exported or pushed:

    {"format_version": 3, "recipe": "sft", "prompt_format": "chat", "prompt_template": "Ticket: {Body}",
     "label_column": "Category", "labels": ["billing", "bug"], "end_tokens": ["<|im_end|>"]}
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from recipes.compat.tasks import current_task
from recipes.config.model_arguments import ModelArguments
from recipes.config.values import instantiate
from recipes.data.rows.columns import has_column
from recipes.data.rows.compose import Composer
from recipes.data.rows.shapes import field_named
from recipes.storage.files import RECORD_FILE, read_record
from recipes.task.privacy import as_record_entries, withheld_text_of_model
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal

# The settings that say how a base model is quantized.
QUANTIZATION_SETTINGS = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
# What a client needs to ask a served model as it was trained. The server adds the system prompt by itself.
_SHOWN_TO_CLIENTS = ("prompt_template", "columns", "answer_columns", "label_column", "labels", "tools")


@dataclass(frozen=True)
class Task:
    """The content of a model's recipe.json. For a model that this package didn't train, all fields are the defaults."""

    release: str | None = None  # the release of this package that started the run
    recipe: str | None = None  # such as "sft"

    # How a row becomes a prompt and an answer.
    map: str | None = None  # the value of --map. It is only ever shown to the user, and never run (run_map.py).
    map_columns: list[str] = field(default_factory=list)  # the columns of the first row that this function got
    prompt_template: str | None = None
    columns: dict[str, str] = field(default_factory=dict)  # as --columns gave them
    answer_columns: list[str] | None = None
    system_prompt: str | None = None
    tools: list[dict[str, Any]] | None = None  # the JSON schemas of the tools that all rows were shown
    uses_tools: bool = False  # Some rows had tools, whether or not they all had the same.
    uses_images: bool = False
    processor_kwargs: dict[str, Any] = field(default_factory=dict)  # the settings of the image processor

    # How a prompt becomes tokens, and where an answer ends.
    prompt_format: str | None = None  # "chat", "question" or "plain"
    max_length: int | None = None  # None if only the model's context length limited the rows.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # as the user gave them
    # The chat template arguments that were chosen automatically for most train rows, by whether those had reasoning.
    thinking_kwargs: dict[str, Any] = field(default_factory=dict)
    template_date: str | None = None  # the date that the chat template was given as today's
    end_tokens: list[str] = field(default_factory=list)

    # A classifier has both of these. Another model may have `labels` alone, which only `--choices RUN` reads.
    label_column: str | None = None
    labels: list[str] | None = None  # the distinct answers of this stage and the earlier ones, in sorted order

    # The other models that it was trained with.
    base: dict[str, Any] = field(default_factory=dict)  # the dtype and quantization of an adapter's base model
    base_weights: str | None = None  # a digest of that base model's weights
    # The name, hub commit and weights' digest of the reference model, as in DPO or KTO.
    reference: str | None = None
    reference_revision: str | None = None
    reference_weights: str | None = None

    held_out_seed: int | None = None  # the seed that chose the held-out rows, unless it was the default seed
    # These two record that the user has forbidden pushing such text to the hub.
    system_prompt_is_private: bool = False
    text_is_private: bool = False

    @classmethod
    def read(cls, source: ModelSource) -> "Task":
        """Read a model's recipe.json. Return an empty task if the model has none."""
        return cls.from_file(source.file(RECORD_FILE))

    @classmethod
    def from_file(cls, path: str | Path | None) -> "Task":
        """Read the recipe.json at `path`, whichever release wrote it. Return an empty task if there is no such file."""
        stored = read_record(path)
        if not (path and stored):
            return cls()
        folder = Path(path).parent
        return instantiate(cls, current_task(stored, folder) | as_record_entries(withheld_text_of_model(folder)))

    @classmethod
    def from_server(cls, shown: Mapping[str, Any]) -> "Task":
        """Return the task that `recipes serve` lists with a model."""
        task = cls(**{name: shown[name] for name in _SHOWN_TO_CLIENTS if shown.get(name)})
        # A server that was started with --choices has labels, and no column for them.
        return replace(task, label_column=task.label_column or "label") if task.labels else task

    def for_clients(self) -> dict[str, Any]:
        """Return the parts of the task that `recipes serve` lists with the model."""
        return {name: getattr(self, name) for name in _SHOWN_TO_CLIENTS}

    @property
    def is_classifier(self) -> bool:
        """Whether the model was trained with --label_column, and so always answers with one of its `labels`."""
        return bool(self.label_column and self.labels)

    @property
    def has_column_settings(self) -> bool:
        return bool(self.prompt_template or self.answer_columns or self.columns)

    def column_settings(
        self, given: Mapping[str, Any], row: Mapping[str, Any] | None, needs_answers: bool = True
    ) -> dict[str, Any]:
        """Return those of the task's settings about columns that apply to a row, by the names of their flags.

        A setting applies if the row has the columns that it names, and the user has `given` none for the same purpose.
        With None as the row, all columns count as present. "columns" in the result includes the user's own.
        """
        given_columns = given.get("columns") or {}
        given_fields = {field_named(name) for name in given_columns}
        names_prompt = given.get("prompt_template") is not None or bool(given_fields & {"prompt", "messages"})
        names_answer = bool(given.get("answer_columns") or given.get("label_column")) or "completion" in given_fields
        if names_prompt:
            given_fields |= {"prompt", "messages", "input", "text"}
        if names_answer or not needs_answers:
            given_fields.add("completion")

        def has_all(names: list[str]) -> bool:
            return row is None or all(has_column(row, name) for name in names if name)

        settings: dict[str, Any] = {}
        if self.prompt_template and not names_prompt and has_all(Composer(self.prompt_template).prompt_columns):
            settings["prompt_template"] = self.prompt_template
        if self.answer_columns and "completion" not in given_fields and has_all(self.answer_columns):
            settings["answer_columns"] = self.answer_columns
            if [self.label_column] == self.answer_columns and given.get("label_column") is None:
                settings["label_column"] = self.label_column

        # The images or the choices of a row may be in several columns, which are joined by "+".
        columns = {
            name: column
            for name, column in self.columns.items()
            if field_named(name) not in given_fields and has_all(column.split("+"))
        }
        if columns:
            settings["columns"] = columns | given_columns
        return settings

    def base_options(self, dtype: str | None) -> dict[str, Any]:
        """Return the settings with which the adapter's base model was loaded. `dtype`, if given, overrides its own."""
        trained_dtype = self.base.get("dtype", "float32")
        return self.base | {"dtype": dtype or trained_dtype}


def base_model_arguments(source: ModelSource, dtype: str | None = None) -> ModelArguments:
    """Return arguments that load an adapter's base model with the dtype and quantization that it had in training.

    Raise `Refusal` if the base model's weights have changed since then.
    """
    task = Task.read(source) if source.adapter else Task()
    if task.base_weights and task.base_weights != source.base_digest:
        raise Refusal(
            f"The weights in {source.base} have changed since the adapter {source.name} was trained on them. Restore "
            "them, or set base_model_name_or_path in the adapter's adapter_config.json to a copy of the original."
        )
    return ModelArguments(**task.base_options(dtype), use_peft=True)
