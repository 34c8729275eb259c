"""A recipe's tokens for a trainer of your own.

rows = recipes.encode("pairs.jsonl", tokenizer, recipe="dpo")
DPOTrainer(model, train_dataset=rows, processing_class=tokenizer).train()
"""

import importlib
from datetime import date
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from recipes.config.arguments import DataArguments
from recipes.config.commands import RECIPES
from recipes.config.given import given_settings
from recipes.config.values import defaults_of, fields_of, instantiate
from recipes.data.encode import kept_examples
from recipes.data.load import load_data
from recipes.data.report import RowCounts, describe
from recipes.data.splits.cached import CachedSplit
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal

# These choose among a run's splits or batches, which here are the caller's.
_NOT_HERE = (
    "dataset_name", "dataset_eval_split", "eval_dataset_name", "eval_dataset_config", "eval_fraction", "streaming",
    "max_eval_samples", "shuffle_buffer_size", "datasets", "dataset_mixture", "shuffle_dataset", "padding_free",
    "train_sampling_strategy", "packing", "eval_packing", "packing_strategy", "min_eval_seq_length", "eval_fold",
    "eval_rows",
)  # fmt: skip


def encode(
    rows: Any, tokenizer: PreTrainedTokenizerBase, recipe: str = "sft", *, tokenize: bool = True, **data_settings: Any
) -> Dataset:
    """The tokens that the recipe's dry run shows, in the form that its stock trainer takes.

    `rows` is anything that `dataset_name` takes, and `data_settings` have the names of the flags. The data report is
    printed, and is the result's `report`. With `tokenize=False` the rows that are kept come back as TRL's messages.
    """
    if recipe not in RECIPES:
        raise Refusal(f"There is no recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise Refusal("encode() takes the tokenizer itself, as AutoTokenizer.from_pretrained returns it.")
    found = importlib.import_module(f"recipes.{recipe}").RECIPE
    given = given_settings(found.dataclasses, data_settings | {"dataset_name": rows}, recipe)
    known = fields_of([DataArguments, found.format]).keys() - _NOT_HERE
    for name in sorted(given.keys() - known - {"dataset_name"}):
        raise Refusal(f"{name} has no effect on the tokens that encode() gives. Leave it out.")
    values = defaults_of(found.dataclasses) | found.all_defaults | {"template_date": date.today().isoformat()} | given
    args = instantiate(DataArguments, values)
    if args.chat_template not in ("auto", "none", "tokenizer"):
        raise Refusal(
            "encode() doesn't change the tokenizer. Set its chat_template, and pass chat_template='tokenizer'."
        )
    values = {name: value for name, value in (values | vars(args)).items() if value is not None}
    values |= {"tokenizer": tokenizer, "vocab_size": len(tokenizer), "is_retokenised_by_trl": True}
    values["why_no_processor"] = "encode() takes only text. Use a recipe, or TRL's collators for images"
    values["text_field_is_given"] = "dataset_text_field" in given
    format = instantiate(found.format, values)
    format.check()
    data = load_data(args, format, seed=0, evaluates=False, finds_eval_split=False)
    split = data.main
    if not isinstance(split, CachedSplit):
        raise Refusal("A tokenised corpus gives other windows in each epoch. Train on it with the clm recipe.")
    say(describe(data.report()))
    if tokenize or format.model_writes_answers:  # prompts to be answered have their messages anyway
        encoded = split.format.for_own_trainer(split.examples)
    else:
        kept = kept_examples(split.selection.examples(set()), split.format, RowCounts(), skip_bad_rows=True)
        encoded = _as_dataset([row for example in kept for row in format.as_messages(example)])
    encoded.report = data.report()
    return encoded


def _as_dataset(rows: list[dict[str, Any]]) -> Dataset:
    names = dict.fromkeys(name for row in rows for name in row)
    # TRL unpacks a row's template arguments, so they can't be null.
    missing: dict[str, Any] = {"chat_template_kwargs": {}}
    columns = {name: [row.get(name, missing.get(name)) for row in rows] for name in names}
    return Dataset.from_dict(columns, on_mixed_types="use_json")
