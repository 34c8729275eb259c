"""The settings that are ours. All others are the fields of TRL's ModelConfig and of the trainer's config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trl import ModelConfig


def setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class ModelArguments(ModelConfig):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = setting(
        None, "The weights' type. By default float32, and bfloat16 under LoRA where the hardware has it."
    )
    lora_dropout: float = setting(0.0, "Dropout on the adapters' inputs.")


@dataclass
class DataArguments:
    dataset_name: str | None = setting(None, "A file, folder, glob or hub id.")
    dataset_config: str | None = setting(None, "A hub data set's configuration.")
    dataset_train_split: str = setting("train", "The split to train on, or a slice such as train[:10%].")
    dataset_eval_split: str | None = setting(None, "The split to evaluate on. By default validation or test, if any.")
    eval_dataset_name: str | None = setting(None, "A separate file, folder, glob or hub id to evaluate on.")
    eval_dataset_config: str | None = setting(None, "The configuration of that hub data set.")
    eval_fraction: float | None = setting(None, "Hold out this share of the rows, by prompt.")
    datasets: list[dict] | None = setting(None, "A mixture in TRL's form.")
    dataset_mixture: dict | None = setting(None, "A mixture in alignment-handbook's form.")
    columns: dict | None = setting(None, "Columns that aren't recognised: question=frage,answer=antwort.")
    chat_template: str = setting("auto", "auto, none, tokenizer, chatml, zephyr, a Jinja file or the template itself.")
    max_train_samples: int | None = setting(None, "Read only the first N train rows.")
    max_eval_samples: int | None = setting(None, "Read only the first N eval rows.")
    sanity_check: bool = setting(False, "Read only the first 50 rows of each.")
    streaming: bool = setting(False, "Read rows as training needs them. Needs --max_steps or --max_train_samples.")
    shuffle_buffer_size: int = setting(10_000, "Rows among which a stream is shuffled.")
    skip_bad_rows: bool = setting(False, "Count rows that can't be parsed and go on.")
    max_dropped_fraction: float = setting(0.2, "Stop if a greater share of the rows would be dropped.")
    cache_dir: str | None = setting(None, "Where downloads and tokenised data are kept.")


@dataclass
class RunArguments:
    dry_run: bool = setting(False, "Show what would be trained on, and stop.")
    dump_tokens: str | None = setting(None, "Write each training example's tokens to this JSON Lines file.")
    compact: Literal["auto", "on", "off"] = setting("auto", "The fast path. `on` refuses where it can't be exact.")
    overwrite_output_dir: bool = setting(False, "Remove the run in the output folder and start anew.")
    merge_adapter: bool = setting(False, "Also write the merged model, to merged/ in the output folder.")
    push_each_evaluation: bool = setting(False, "Push the model to the branch step<N> at each evaluation.")


@dataclass
class SampleArguments:
    generate_during_eval: bool = setting(False, "Answer a few eval prompts at each evaluation.")
    max_new_tokens: int | None = setting(None, "The longest answer: by default 64 for samples, 256 for exact match.")


@dataclass
class AnswerArguments(SampleArguments):
    metrics: list[Literal["exact_match"]] | None = setting(None, "exact_match: answer and check every eval prompt.")


@dataclass
class PairArguments:
    max_prompt_length: int | None = setting(None, "Cut prompts to this. By default, only as far as a pair needs.")
