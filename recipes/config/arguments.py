"""The settings that are ours. All others are the fields of TRL's ModelConfig and of the trainer's config."""

import codecs
import io
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal

from recipes.config.given import DATA_SOURCES
from recipes.config.values import setting
from trainers.runtime.errors import Refusal

DEFAULT_SEED = 42  # that of `TrainingArguments`, for commands that read rows without importing PyTorch
PUSH_PRIVATE_TEXT = "Push your prompts, rows and local names. By default, only to a private repository."
PUSH_SYSTEM_PROMPT = "The same for the system prompt alone."
_TEXT_FILE_ENDINGS = (".txt", ".md", ".yaml", ".yml", ".json", ".jinja")
_ONE_WORD_WITH_AN_ENDING = re.compile(r"\S+\.[a-z][a-z0-9]*")  # such as prompts/system.prompt


@dataclass
class AskArguments:
    """How a model is asked."""

    system_prompt: str | None = setting(None, 'Text, for rows without one. A model remembers it; "" is none.')
    system_prompt_file: str | None = setting(None, "A file that holds the system prompt.")
    chat_template: str = setting("auto", "auto, none, tokenizer, chatml, zephyr, a Jinja file or the template itself.")
    chat_template_kwargs: dict | None = setting(None, 'Arguments for the template: {"enable_thinking": false}.')
    tools: list[str] | None = setting(
        None, "FILE.py, FILE.py:NAME or schemas in FILE.json, for rows without their own."
    )
    processor_kwargs: dict | None = setting(
        None, 'Settings of the image processor: {"do_image_splitting": false}. A model remembers them.'
    )

    def __post_init__(self) -> None:
        if self.chat_template_kwargs:  # as KEY=VALUE, "false" would be text, and so true
            words = {"true": True, "false": False}
            self.chat_template_kwargs = {k: words.get(str(v).lower(), v) for k, v in self.chat_template_kwargs.items()}
        if self.processor_kwargs:
            self.processor_kwargs = {name: _as_json(value) for name, value in self.processor_kwargs.items()}
        self.system_text = text_or_file(self.system_prompt, self.system_prompt_file, "--system_prompt")


@dataclass
class RowArguments(AskArguments):
    """Which rows are read, and how."""

    dataset_name: str | None = setting(None, "A file, folder, glob or hub id.")
    dataset_eval_split: str | None = setting(None, "The split to evaluate on. By default validation or test, if any.")
    max_eval_samples: int | None = setting(
        None, "Use a sample of N eval rows. `generate` takes the first N.", "positive"
    )
    columns: dict | None = setting(None, "Columns that aren't recognised: question=frage,answer=antwort.")
    prompt_template: str | None = setting(None, 'The user\'s turn, from any columns: "Subject: {Subject}\\n{Body}".')
    answer_columns: list[str] | None = setting(None, "The answer: one column's text, or a JSON object of several.")
    fetch_image_urls: bool = setting(False, "Download the images that rows name by a URL, and keep them in the cache.")
    encoding: str | None = setting(None, "The encoding of text files that aren't UTF-8, such as cp1251.")
    txt_rows: Literal["lines", "files"] = setting("lines", "files: each .txt file is one row, as a .md file is.")
    table_quotes: Literal["auto", "csv", "text"] = setting(
        "auto", 'csv: a " in a table quotes a cell. text: it is text.'
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            io.TextIOWrapper(io.BytesIO(), codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise Refusal(f"--encoding {self.encoding} is unknown. Name one such as utf-8, cp1251 or gbk.") from None


@dataclass
class DataArguments(RowArguments):
    dataset_config: str | None = setting(None, "A hub data set's configuration.")
    dataset_train_split: str = setting("train", "The split to train on, or a slice such as train[:10%].")
    eval_dataset_name: str | None = setting(None, "A separate file, folder, glob or hub id to evaluate on.")
    eval_dataset_config: str | None = setting(None, "The configuration of that hub data set.")
    eval_fraction: float | None = setting(None, "Hold out this share of the rows, by prompt.", "positive")
    eval_rows: int | None = setting(None, "Hold out this number of rows, in place of a share.", "positive")
    eval_fold: int | None = setting(None, "For cross-validation: which such share is held out, from 1.", "positive")
    datasets: list[dict] | None = setting(None, "A mixture in TRL's form.")
    dataset_mixture: dict | None = setting(None, "A mixture in alignment-handbook's form.")
    template_date: str | None = setting(None, "YYYY-MM-DD, for a template that writes today's date. By default today.")
    max_train_samples: int | None = setting(None, "Use a seeded sample of N train rows.", "positive")
    sanity_check: bool = setting(False, "Use only 50 rows of each.")
    sample_rows: Literal["random", "first"] = setting("random", "first: samples and streams start at the first row.")
    cut_long_rows: bool = setting(False, "Cut a row that exceeds --max_length. By default it is dropped.")
    streaming: bool = setting(False, "Read rows as training needs them. Needs --max_steps or --max_train_samples.")
    shuffle_buffer_size: int = setting(10_000, "Rows among which a stream is shuffled.")
    skip_bad_rows: bool = setting(False, "Count rows that can't be parsed and go on.")
    max_dropped_fraction: float = setting(0.2, "Stop if a greater share of the rows would be dropped.")
    cache_dir: str | None = setting(None, "Where downloads and tokenised data are kept.")

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = [name for name in DATA_SOURCES if vars(self)[name]]
        if len(sources) > 1:
            raise Refusal(f"Give only one of {' and '.join(sources)}.")
        if not 0 <= self.max_dropped_fraction <= 1:
            raise Refusal("--max_dropped_fraction takes a share from 0 to 1.")
        self._check_held_out_rows()
        try:
            self.template_date = self.template_date and date.fromisoformat(self.template_date).isoformat()
        except ValueError:
            raise Refusal(f"--template_date takes a day as YYYY-MM-DD, not {self.template_date!r}.") from None
        if self.sanity_check:
            self.max_train_samples = min(self.max_train_samples or 50, 50)
            self.max_eval_samples = min(self.max_eval_samples or 50, 50)

    @property
    def held_out_size(self) -> float | None:
        """How much to hold out for evaluation: a value below 1 is a share of the rows, and any other their number."""
        return self.eval_fraction or self.eval_rows

    def _check_held_out_rows(self) -> None:
        fraction = self.eval_fraction
        if fraction and fraction >= 1:
            message = f"--eval_fraction takes a share below 1, and not {fraction:g}."
            if fraction < 100:
                message += f" For {fraction:g}% of the rows, pass --eval_fraction {fraction / 100:g}."
            if fraction == int(fraction):
                message += f" For that number of rows, pass --eval_rows {fraction:.0f}."
            raise Refusal(message)
        if fraction and self.eval_rows:
            raise Refusal("Give only one of --eval_fraction and --eval_rows.")
        if self.eval_rows and self.streaming:
            raise Refusal("A stream's rows aren't counted. Give a share with --eval_fraction, in place of --eval_rows.")
        if self.held_out_size and (self.eval_dataset_name or self.dataset_eval_split):
            flag = "--eval_fraction" if fraction else "--eval_rows"
            raise Refusal(f"{flag} holds out train rows, and eval data is named too. Give only one of them.")
        if self.eval_fold and not 0 < (fraction or 0) * self.eval_fold < 1 + 1e-6:
            raise Refusal("--eval_fold needs an --eval_fraction of which there are that many, such as 0.2 for up to 5.")


def size_to_hold_out(settings: Mapping[str, Any]) -> float | None:
    """Return how much the flags or a mixture ask to hold out: a share of the rows below 1, or else their number."""
    mixture = settings.get("dataset_mixture") or {}
    return mixture.get("test_split_size") or settings.get("eval_fraction") or settings.get("eval_rows")


def _as_json(value: Any) -> Any:
    """As KEY=VALUE, numbers and switches come as text."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value


def text_or_file(text: str | None, file: str | None, flag: str) -> str | None:
    """Return the text that `flag` gives, or the content of the file that `flag`_file names, or None for neither."""
    if text is not None and file is not None:
        raise Refusal(f"{flag} and {flag}_file are both given. Give only one of them.")
    if file is not None:
        return _read_text(file, f"{flag}_file")
    if text and _looks_like_a_file_name(text):
        raise Refusal(
            f"{flag} takes the text itself, and {text!r} looks like a file's name. Name a file with {flag}_file. "
            "If that really is the text, put it into a file."
        )
    return text


def _looks_like_a_file_name(text: str) -> bool:
    line = text.strip()
    has_file_ending = "\n" not in line and line.lower().endswith(_TEXT_FILE_ENDINGS)
    return has_file_ending or bool(_ONE_WORD_WITH_AN_ENDING.fullmatch(line)) or os.path.isfile(os.path.expanduser(text))


def _read_text(file: str, flag: str) -> str:
    path = os.path.expanduser(file)
    if not os.path.isfile(path):  # a pipe won't do, as a command reads its settings more than once
        raise Refusal(f"{flag}: there is no file {file}. Correct the name.")
    try:
        content = Path(path).read_bytes()
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").strip()
    except OSError as error:
        raise Refusal(f"{flag}: can't read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise Refusal(f"{flag}: {file} is not in UTF-8. Save it as that.") from None


@dataclass
class RunArguments:
    dry_run: bool = setting(False, "Show what would be trained on, and stop.")
    dump_tokens: str | None = setting(None, "Write each training example's tokens to this JSON Lines file.")
    dump_evaluations: str | None = setting(
        None, "Write each eval prompt's part of the metrics to this folder, at each evaluation.", "needs_eval_data"
    )
    compact: Literal["auto", "on", "off"] = setting("auto", "The fast path. `on` refuses where it can't be exact.")
    overwrite_output_dir: bool = setting(False, "Remove the run in the output folder and start anew.")
    resume_with_changed_data: bool = setting(False, "Resume although the run's train or eval data has changed.")
    hold_out_like: str | None = setting(None, "A run's folder. Given its data and its share, hold out the same rows.")
    expected_weights: dict | None = setting(
        None, "Set by run.yaml: the weights that the run began from. Other weights under the same name are refused."
    )
    merge_adapter: bool = setting(False, "Also write the merged model, to merged/ in the output folder.")
    push_each_evaluation: bool = setting(
        False, "Push the model to the branch step<N> at each evaluation.", "needs_eval_data"
    )
    push_private_text: bool | None = setting(None, PUSH_PRIVATE_TEXT)
    push_system_prompt: bool | None = setting(None, PUSH_SYSTEM_PROMPT)
    early_stopping_patience: int | None = setting(
        None, "Stop after N evaluations without a new best, and keep the best.", "positive", "needs_eval_data"
    )


@dataclass(frozen=True)
class LoadingOptions:
    """A view of the settings that the core honours, and that only some recipes have."""

    trust_remote_code: bool = False
    model_init_kwargs: dict[str, Any] | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    tokenizer_name: str | None = None
    from_scratch: bool = False
    load_states_in_eval_from_model_path: bool = False
    dataset_num_proc: int | None = None
