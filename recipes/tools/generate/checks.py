"""Refuse flags of `recipes generate` that conflict with each other, or with the kind of model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from recipes.config.arguments import RowArguments
from recipes.tools.generate.settings import BestOfArguments
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.generate import GenerateArguments

_UNSUPPORTED_OUTPUT_SUFFIXES = (".xlsx", ".xls", ".tsv", ".parquet")


def check_settings(
    options: GenerateArguments, data: RowArguments, best_of: BestOfArguments, is_reward_model: bool
) -> None:
    """Raise `Refusal` for the first flag that is missing, out of range, or in conflict with another or the model."""
    _check_input_flags(options, data)
    if data.dataset_name and options.answer:
        raise Refusal(
            "--answer works only with --prompt. With --dataset_name, put the answers in a column of the data."
        )
    if not data.dataset_name:
        _check_answer_flag(options.prompt or [], options.answer, is_reward_model)

    if options.temperature < 0:
        raise Refusal("--temperature can't be negative. Pass 0 for greedy answers, or a higher number to sample.")
    if is_reward_model and options.temperature:
        raise Refusal("--temperature applies only to a language model, and this is a reward model. Remove it.")
    if is_reward_model and best_of.is_requested:
        raise Refusal(
            "--num_samples, --reward_funcs and --keep apply only to a language model, and this is a reward model. "
            "Remove them."
        )
    if Path(options.output_file or "").suffix.lower() in _UNSUPPORTED_OUTPUT_SUFFIXES:
        raise Refusal(
            "--output_file can only be written as JSON Lines or CSV. Give it a name that ends in .jsonl or .csv."
        )


def _check_input_flags(options: GenerateArguments, data: RowArguments) -> None:
    """Require either --dataset_name, or --prompt or --image, and refuse flags that belong to the other way."""
    if options.prompt and data.dataset_name:
        raise Refusal("--prompt and --dataset_name can't be used together. Give the prompts with only one of them.")
    if options.image is not None:
        names_files = bool(options.image) and all(options.image)
        if data.dataset_name or not names_files:
            raise Refusal(
                "--image needs one or more file names, and can't be used with --dataset_name. There, put the images in "
                "a column of the data instead."
            )
    if not (options.prompt or options.image or data.dataset_name):
        raise Refusal("No prompts were given. Pass them with --prompt, or name a file of them with --dataset_name.")
    if data.answer_columns and not (data.dataset_name or data.label_column):
        raise Refusal("--answer_columns names a column of --dataset_name, and has no effect with --prompt. Remove it.")


def _check_answer_flag(prompts: list[str], answers: list[str] | None, is_reward_model: bool) -> None:
    """Require one --prompt and some --answer for a reward model, and refuse --answer for a language model."""
    if is_reward_model and (not answers or len(prompts) != 1):
        raise Refusal("A reward model scores answers. Give it exactly one --prompt, and one or more --answer.")
    if not is_reward_model and answers:
        raise Refusal(
            "--answer gives answers for a reward model to score, but this is a language model, which takes only "
            "--prompt. Remove --answer."
        )
