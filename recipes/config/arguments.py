"""The settings that this package adds for all recipes. Each field is a flag, and a key in a YAML config file.

All other flags are the fields of TRL's `ModelConfig`, of the trainer's config, and of the recipe's own dataclass.
"""

import codecs
import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

from recipes.config.given import DATA_SOURCES
from recipes.config.text_files import text_or_file
from recipes.config.values import setting
from trainers.runtime.errors import Refusal

DEFAULT_SEED = 42  # that of `TrainingArguments`, for commands that read rows without importing PyTorch
PUSH_PRIVATE_TEXT = (
    "Also upload your prompts, example rows and local file names. By default, they are uploaded only to a private "
    "repository."
)
PUSH_SYSTEM_PROMPT = "Upload the system prompt with the model. The default is the value of --push_private_text."
MAP_HELP = (
    "Your own function, as FILE.py:FUNCTION. It gets each row as a dict, and returns a row, a list of rows, or None "
    "to drop it."
)
_SANITY_CHECK_ROWS = 50


@dataclass
class AskArguments:
    """The settings that decide how a model is prompted."""

    system_prompt: str | None = setting(
        None,
        'The system prompt for rows that have none, or "" for no system prompt. Training saves it with the model, and '
        "the other commands then use it by default.",
    )
    system_prompt_file: str | None = setting(None, "A text file that contains the system prompt.")
    chat_template: str = setting(
        "auto", "The chat template: auto, none, tokenizer, chatml, zephyr, a Jinja file, or the template's text."
    )
    chat_template_kwargs: dict | None = setting(
        None, 'Arguments for the chat template, such as {"enable_thinking": false}.'
    )
    tools: list[str] | None = setting(
        None,
        "The tools for rows that list none: Python functions as FILE.py or FILE.py:NAME, or JSON schemas as FILE.json. "
        'Training saves their schemas with the model. Pass "" for no tools.',
    )
    processor_kwargs: dict | None = setting(
        None, 'Settings of the image processor, such as {"do_image_splitting": false}. They are saved with the model.'
    )

    def __post_init__(self) -> None:
        """Parse the values of the two `_kwargs` settings, and read the system prompt into `system_text`."""
        # Written as KEY=VALUE, the values arrive as text, and a template would take the text "false" for true.
        if self.chat_template_kwargs:
            self.chat_template_kwargs = {name: _parse_bool(value) for name, value in self.chat_template_kwargs.items()}
        if self.processor_kwargs:
            self.processor_kwargs = {name: _parse_json(value) for name, value in self.processor_kwargs.items()}
        self.system_text = text_or_file(self.system_prompt, self.system_prompt_file, "--system_prompt")


@dataclass
class PromptArguments(AskArguments):
    """The settings that decide how a row's columns become a prompt and an answer."""

    map: str | None = setting(None, MAP_HELP)
    columns: dict | None = setting(
        None,
        "Name your columns, if they aren't recognised: question=frage,answer=antwort. A dotted path reaches inside a "
        "column, as in question=ticket.text.",
    )
    prompt_template: str | None = setting(
        None, 'Build each prompt from the row\'s columns, such as "Subject: {Subject}\\n{Body}".'
    )
    answer_columns: list[str] | None = setting(
        None, "The column that has the answer. With several columns, the answer is a JSON object of them."
    )
    label_column: str | None = setting(
        None,
        "The column that has each row's label. The model is then a classifier, and always answers with a label and its "
        'probability. Pass "" to use a classifier as a model that writes any text.',
    )
    image_dir: str | None = setting(
        None, "The folder at which the paths of the rows' images start. The default is the data file's folder."
    )
    fetch_image_urls: bool = setting(False, "Download the images that rows name by a URL, and keep them in the cache.")

    def __post_init__(self) -> None:
        """Make --label_column the column of the answers, and refuse an --image_dir that doesn't exist."""
        super().__post_init__()
        if self.image_dir and not os.path.isdir(os.path.expanduser(self.image_dir)):
            raise Refusal(f"--image_dir {self.image_dir}: no such folder.")
        if self.label_column:
            if self.answer_columns not in (None, [self.label_column]):
                raise Refusal("--label_column and --answer_columns both name the answers. Pass only one of them.")
            self.answer_columns = [self.label_column]


@dataclass
class RowArguments(PromptArguments):
    """The settings that decide which rows are read, and how."""

    dataset_name: str | None = setting(None, "The data: a file, a folder, a glob pattern or a dataset id on the hub.")
    dataset_eval_split: str | None = setting(
        None, "The split that has the eval rows. The default is validation or test, if the data has one."
    )
    max_eval_samples: int | None = setting(
        None, "Use only a random sample of N eval rows. `generate` uses the first N rows.", "positive"
    )
    encoding: str | None = setting(None, "The encoding of text files that aren't UTF-8, such as cp1251.")
    txt_rows: Literal["auto", "lines", "files"] = setting(
        "auto",
        "Whether each line of a .txt file is a row (lines), or each whole file is one row (files). By default, a .txt "
        "file is one row if it is among other documents.",
    )
    column_names: list[str] | None = setting(None, "The names of the columns of a CSV or Excel file without a header.")
    table_quotes: Literal["auto", "csv", "text"] = setting(
        "auto", 'Whether a " in a CSV or TSV file quotes a cell (csv), or is an ordinary character (text).'
    )

    def __post_init__(self) -> None:
        """Refuse an unknown --encoding."""
        super().__post_init__()
        if self.encoding and not _is_text_encoding(self.encoding):
            raise Refusal(f"--encoding {self.encoding} is unknown. Use a name such as utf-8, cp1251 or gbk.")


@dataclass
class DataArguments(RowArguments):
    """The settings of a run's train and eval data."""

    dataset_config: str | None = setting(None, "The configuration (subset) of a data set on the hub.")
    dataset_train_split: str = setting("train", "The split to train on, or a slice of it such as train[:10%].")
    eval_dataset_name: str | None = setting(None, "Separate eval data: a file, a folder, a glob pattern or a hub id.")
    eval_dataset_config: str | None = setting(None, "The configuration (subset) of --eval_dataset_name on the hub.")
    eval_fraction: float | None = setting(
        None, "Hold out this fraction of the rows for evaluation. Rows with the same prompt stay together.", "positive"
    )
    eval_rows: int | None = setting(None, "Hold out this number of rows, instead of a fraction.", "positive")
    eval_fold: int | None = setting(
        None, "For cross-validation: which part of size --eval_fraction is held out, counting from 1.", "positive"
    )
    datasets: list[dict] | None = setting(None, "A mixture of several data sets, as in TRL's config files.")
    dataset_mixture: dict | None = setting(None, "A mixture of several data sets, as in alignment-handbook's configs.")
    template_date: str | None = setting(
        None, "The date (YYYY-MM-DD) for a chat template that writes today's date. The default is the run's first day."
    )
    max_train_samples: int | None = setting(None, "Use only a random sample of N train rows.", "positive")
    sanity_check: bool = setting(False, "Use only 50 train rows and 50 eval rows, for a quick test.")
    sample_rows: Literal["random", "first"] = setting(
        "random", "Whether --max_train_samples, --max_eval_samples and streams take random rows or the first ones."
    )
    cut_long_rows: bool = setting(False, "Truncate rows that exceed --max_length. By default they are dropped.")
    streaming: bool = setting(
        False, "Read the rows as training needs them, instead of all at once. Needs --max_steps or --max_train_samples."
    )
    shuffle_buffer_size: int = setting(10_000, "The number of rows that a stream holds in memory to shuffle them.")
    skip_bad_rows: bool = setting(False, "Skip and count rows that can't be parsed, instead of stopping with an error.")
    max_dropped_fraction: float = setting(
        0.2, "Stop with an error if more than this fraction of the rows would be dropped."
    )
    cache_dir: str | None = setting(None, "The folder for downloads and tokenised data.")

    def __post_init__(self) -> None:
        """Refuse invalid data settings, normalise --template_date, and apply the row limits of --sanity_check."""
        super().__post_init__()
        sources = [name for name in DATA_SOURCES if getattr(self, name)]
        if len(sources) > 1:
            raise Refusal(f"The train data is named more than once. Give only one of {' and '.join(sources)}.")
        if not 0 <= self.max_dropped_fraction <= 1:
            raise Refusal("--max_dropped_fraction must be between 0 and 1.")
        if self.label_column and self.streaming:
            raise Refusal("--label_column needs to read every row's label before it starts. Remove --streaming.")
        self._check_held_out_rows()

        if self.template_date:
            try:
                self.template_date = date.fromisoformat(self.template_date).isoformat()
            except ValueError:
                raise Refusal(f"--template_date must be written as YYYY-MM-DD, not {self.template_date!r}.") from None
        if self.sanity_check:
            self.max_train_samples = min(self.max_train_samples or _SANITY_CHECK_ROWS, _SANITY_CHECK_ROWS)
            self.max_eval_samples = min(self.max_eval_samples or _SANITY_CHECK_ROWS, _SANITY_CHECK_ROWS)

    @property
    def held_out_size(self) -> float | None:
        """How much to hold out for evaluation: a fraction of the rows if it is below 1, or else their number."""
        return self.eval_fraction or self.eval_rows

    def _check_held_out_rows(self) -> None:
        """Refuse an --eval_fraction, --eval_rows or --eval_fold that is out of range or conflicts with other flags."""
        fraction = self.eval_fraction
        if fraction and fraction >= 1:
            message = f"--eval_fraction must be below 1, but is {fraction:g}."
            if fraction < 100:
                message += f" For {fraction:g}% of the rows, pass --eval_fraction {fraction / 100:g}."
            if fraction == int(fraction):
                message += f" For that number of rows, pass --eval_rows {fraction:.0f}."
            raise Refusal(message)
        if fraction and self.eval_rows:
            raise Refusal("Give only one of --eval_fraction and --eval_rows.")
        if self.eval_rows and self.streaming:
            raise Refusal("--eval_rows can't be used with --streaming, where rows aren't counted. Use --eval_fraction.")
        if self.held_out_size and (self.eval_dataset_name or self.dataset_eval_split):
            flag = "--eval_fraction" if fraction else "--eval_rows"
            raise Refusal(f"{flag} holds out train rows, but separate eval data is named too. Give only one of them.")

        end_of_fold = (fraction or 0) * (self.eval_fold or 0)
        if self.eval_fold and not 0 < end_of_fold < 1 + 1e-6:
            raise Refusal(
                "--eval_fold needs an --eval_fraction that divides the data into at least that many parts. For "
                "example, --eval_fraction 0.2 allows the folds 1 to 5."
            )


@dataclass
class RunArguments:
    """The settings of what a run does besides training."""

    dry_run: bool = setting(False, "Show the data and which tokens would be trained, without loading any weights.")
    dump_tokens: str | None = setting(None, "Write each training example's tokens to this JSON Lines file.")
    dump_evaluations: str | None = setting(
        None, "At each evaluation, write the metrics of every single eval prompt to this folder.", "needs_eval_data"
    )
    compact: Literal["auto", "on", "off"] = setting(
        "auto",
        "Use the fast path, which skips padding and repeated prompts. auto uses it where it is exact and faster. on "
        "stops with an error where it can't be exact.",
    )
    overwrite_output_dir: bool = setting(False, "Delete the run in the output folder and start again.")
    resume_with_changed_data: bool = setting(False, "Resume even though the run's train or eval data has changed.")
    hold_out_like: str | None = setting(
        None, "The folder of another run on the same data. This run holds out the same eval rows as that one."
    )
    expected_weights: dict | None = setting(
        None, "Set in run.yaml: hashes of the models that the run began from. A model that has changed is refused."
    )
    merge_adapter: bool = setting(False, "Also save the model with the adapter merged in, to merged/ in --output_dir.")
    push_each_evaluation: bool = setting(
        False, "At each evaluation, push the model to a branch named step<N>.", "needs_eval_data"
    )
    push_private_text: bool | None = setting(None, PUSH_PRIVATE_TEXT)
    push_system_prompt: bool | None = setting(None, PUSH_SYSTEM_PROMPT)
    early_stopping_patience: int | None = setting(
        None,
        "Stop after N evaluations in a row without improvement, and keep the best model.",
        "positive",
        "needs_eval_data",
    )


@dataclass(frozen=True)
class LoadingOptions:
    """The settings about loading that only some recipes have. In the other recipes, they have these defaults."""

    trust_remote_code: bool = False
    model_init_kwargs: dict[str, Any] | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    tokenizer_name: str | None = None
    from_scratch: bool = False
    load_states_in_eval_from_model_path: bool = False
    dataset_num_proc: int | None = None


def size_to_hold_out(settings: Mapping[str, Any]) -> float | None:
    """Return how much the flags or a mixture ask to hold out: a fraction of the rows below 1, or else their number."""
    mixture = settings.get("dataset_mixture") or {}
    return mixture.get("test_split_size") or settings.get("eval_fraction") or settings.get("eval_rows")


def _parse_bool(value: object) -> object:
    """Return True or False for the text "true" or "false", and any other value unchanged."""
    return {"true": True, "false": False}.get(str(value).lower(), value)


def _parse_json(value: object) -> object:
    """Return the number, boolean or object that a text spells in JSON, and any other value unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower())
    except ValueError:
        return value


def _is_text_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), codecs.lookup(name).name)  # This also rejects codecs such as base64.
    except LookupError:
        return False
    return True
